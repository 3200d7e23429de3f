//! The checks of the seeded property tests, for the fuzzer. The parsers of requests and tokens are
//! private to the proxy, so their source is compiled in here.

#[path = "../../filters/tests/properties/checks.rs"]
mod checks;
#[path = "../src/request/mod.rs"]
pub mod request;
#[path = "../src/request/checks.rs"]
mod request_checks;
#[path = "../src/auth/token.rs"]
pub mod token;
#[path = "../src/auth/token_checks.rs"]
mod token_checks;

pub use checks::{configuration, object, reply, store, text, write};
use request::{Accept, Query, RequestInfo, ShardSelector, name_selector};
pub use request_checks::request;
pub use token_checks::token;
