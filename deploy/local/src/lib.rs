//! A real Kubernetes control plane on loopback, for the demo, the tests and the benchmark.
//!
//! ```no_run
//! use kubeveil_local::{ControlPlane, Options, ProxyOptions};
//!
//! # async fn example() -> anyhow::Result<()> {
//! let plane = ControlPlane::start(Options::default()).await?;
//! let proxy = plane.spawn_proxy("target/debug/kubeveil", ProxyOptions::default())?;
//! proxy.ready().await?;
//! let pods = proxy.endpoint().client(&plane.admin()).send("/api/v1/pods").await?;
//! println!("{}", pods.json()?);
//! # Ok(())
//! # }
//! ```
//!
//! Every process and file goes when its owner is dropped, or when this process ends, however it ends.

mod binaries;
mod client;
mod demo;
mod endpoint;
mod etcd;
mod pki;
mod plane;
mod ports;
mod process;
mod proxy;
mod request;
mod scratch;
mod watch;

pub use binaries::{Binaries, etcd_3_5, helm, python};
pub use client::{Client, Protocol, Reply};
pub use demo::{Demo, Step};
pub use endpoint::{Credential, Endpoint};
pub use etcd::Etcd;
pub use pki::{Authority, Certificate};
pub use plane::{ApiServer, ControlPlane, Options, User};
pub use ports::free_port;
pub use process::Process;
pub use proxy::{Proxy, ProxyOptions};
pub use request::Request;
pub use scratch::Scratch;
pub use watch::Watch;
