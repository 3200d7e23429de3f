//! A caching, filtering proxy between Kubernetes clients and kube-apiserver.
//!
//! The interface is the command line. `docs/architecture.md` follows a request through the modules.

mod admin;
mod audit;
mod backoff;
mod body;
mod call;
mod cli;
mod error;
mod forward;
mod freshness;
mod identity;
mod initializers;
mod limits;
mod profiles;
mod proxy;
mod read;
mod reload;
mod request;
mod route;
mod server;
mod stores;
mod upstream;
mod write;

pub use cli::run;
