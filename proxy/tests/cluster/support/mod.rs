//! What every test stands on. A test module starts with `use crate::support::*`.
//!
//! ```ignore
//! let (cluster, proxy) = shared().await;                // or: cluster().await.proxy("CONFIG").await
//! let ns = cluster.namespace().await;
//! cluster.create(ns.pods(), pod("a").labelled("app", "web")).await;        // bypasses the proxy
//! let list = Request::get(ns.pods()).at("0").labels("app=web");
//! assert_eq!(names(&proxy.agree(&list, Hit).await), ["a"]);                // both servers, compared
//! let mut events = proxy.watch(list).await;                                // through the proxy
//! events.expect("ADDED", "a").await;
//! ```
//!
//! [`Cluster`] and [`Veil`] both dereference to an [`Api`] that calls as `admin`. Helpers panic
//! on whatever a test would only unwrap, and every wait ends at [`WAIT_TIMEOUT`].
//!
//! Tests run side by side on the shared control plane, so each keeps to namespaces, users and
//! custom resources of its own. One that needs controllers or breaks a server takes a
//! [`Cluster::private`]. A [`Relay`] slows, cuts or silences the network, a [`Tap`] tampers with one
//! resource's lists and watches, and an [`OrderedConnection`] makes requests arrive in order.
//!
//! These are the usual races:
//!
//! - A read at `resourceVersion=0` may miss the last write on both servers alike, and `agree` then
//!   passes on the old state. Wait with `lists` or `answers` first.
//! - A store's history starts when it is filled. `warm` it before the write whose version a watch
//!   starts from.
//! - To show that something sends no event, make a visible change after it and `expect` that.

mod api;
mod cluster;
mod differential;
mod fussy;
mod kubectl;
mod objects;
mod ordered;
mod paths;
mod relay;
mod stub;
mod tap;
mod tls;
mod tokens;
mod traffic;
mod veil;
mod wait;
mod widgets;
mod wire;

pub use api::{Api, Event, Events};
pub use cluster::{Caller, Cluster, cluster, rule, unique};
pub use differential::Source::{self, Either, Forwarded, Hit};
pub use differential::{BOUNDED, Pair};
pub use fussy::{FUSSY_STREAMS, Fussy, fussy};
pub use http::{Method, StatusCode};
pub use kubectl::{Kubectl, Output, run};
pub use kubeveil_local::{
    Binaries, Client, Credential, Endpoint, Options, Process, Protocol, ProxyOptions, Reply,
    Request, User,
};
pub use objects::{Object, config_map, deployment, named, pod};
pub use ordered::OrderedConnection;
pub use paths::{Crd, Namespace};
pub use relay::Relay;
pub use serde_json::{Value, json};
pub use stub::Stub;
pub use tap::Tap;
pub use tokens::{DaemonSet, Signer, claims};
pub use traffic::{Tally, Traffic};
pub use veil::{FRESH, KUBEVEIL, Veil, kubeveil, shared, shared_with_etcd};
pub use wait::{WAIT_TIMEOUT, eventually, in_time, same};
pub use widgets::Widgets;
pub use wire::{JSON, PROTOBUF, TABLE, decode, items, names};
