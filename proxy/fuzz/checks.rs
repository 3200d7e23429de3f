//! The checks of the seeded property tests, for the fuzzer. The request parsers are private to the
//! proxy, so their source is compiled in here.

#[path = "../../filters/tests/properties/checks.rs"]
mod checks;
#[path = "../src/request/mod.rs"]
pub mod request;
#[path = "../src/request/checks.rs"]
mod request_checks;

pub use checks::{configuration, object, reply, text, write};
use request::{Accept, Query, RequestInfo, ShardSelector, name_selector};
pub use request_checks::request;
