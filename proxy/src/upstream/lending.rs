//! Finding out whether a server lends an identity to callers who have none.
//!
//! `kubectl proxy` does, and so does a gateway that trusts the proxy's address. So before a
//! caller's request goes to a server, the proxy sends one as a stranger with that kind of credential.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use moka::future::Cache;
use serde_json::Value;

use super::send::{Failure, USER_REVIEWS};
use super::servers::Server;
use super::transport::Transport;
use super::{Credentials, JSON, Reply, UpstreamRequest};

const ANONYMOUS: &str = "system:anonymous";
/// For an unclear answer, and for anonymous requests, which are few.
const KEEP_BRIEFLY: Duration = Duration::from_secs(10);
const KEEP: Duration = Duration::from_secs(600);

/// Why a caller's request is not passed on.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Unauthenticated {
    #[error("kubeveil sends no caller's request to an http:// server; use --write-kubeconfig")]
    ClearText,
    #[error("kubeveil's upstream would lend you its own identity; use --write-kubeconfig")]
    Lent,
}

/// How a request says whom it is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Anonymous,
    Token,
    Impersonation,
}

impl Kind {
    /// `None` for the proxy itself. A gateway may take an unusual `Authorization` for none.
    fn of(credentials: &Credentials) -> Option<Self> {
        let is_token = |(name, value): &(HeaderName, HeaderValue)| {
            let token = value.as_bytes().strip_prefix(b"Bearer ");
            name == AUTHORIZATION
                && token.is_some_and(|it| it.first().is_some_and(u8::is_ascii_graphic))
        };
        match credentials.is_own {
            true => (!credentials.headers.is_empty()).then_some(Self::Impersonation),
            false if credentials.headers.iter().any(is_token) => Some(Self::Token),
            false => Some(Self::Anonymous),
        }
    }

    /// Credentials of this kind that the apiserver takes for nobody's.
    fn stranger(self) -> Credentials {
        let header = match self {
            Self::Anonymous => None,
            Self::Token => Some(("authorization", "Bearer kubeveil-probe")),
            Self::Impersonation => Some(("impersonate-user", ANONYMOUS)),
        };
        let header = header.map(|(name, value)| {
            (
                HeaderName::from_static(name),
                HeaderValue::from_static(value),
            )
        });
        Credentials {
            is_own: self == Self::Impersonation,
            headers: Vec::from_iter(header),
            share: None,
        }
    }
}

/// For each kind of credential, whether one server lends its identity.
pub(super) struct Lending {
    lasting: Cache<Kind, bool>,
    brief: Cache<Kind, bool>,
}

impl Default for Lending {
    fn default() -> Self {
        Self {
            lasting: Cache::builder().time_to_live(KEEP).build(),
            brief: Cache::builder().time_to_live(KEEP_BRIEFLY).build(),
        }
    }
}

impl Server {
    /// Fails unless a request with `credentials` is safe with this server, and is judged by them.
    pub(super) async fn ensure_authenticates(
        &self,
        transport: &Transport,
        credentials: &Credentials,
    ) -> Result<(), Failure> {
        let Some(kind) = Kind::of(credentials) else {
            return Ok(());
        };
        if !credentials.is_own && self.base.starts_with("http://") {
            return Err(Failure::new(Unauthenticated::ClearText));
        }
        let Lending { lasting, brief } = &self.lending;
        let lends = match lasting.get(&kind).await {
            Some(lends) => Ok(lends),
            None => Box::pin(brief.try_get_with(kind, self.lends(transport, kind))).await,
        };
        match lends.map_err(Arc::unwrap_or_clone)? {
            true => Err(Failure::new(Unauthenticated::Lent)),
            false => Ok(()),
        }
    }

    async fn lends(&self, transport: &Transport, kind: Kind) -> Result<bool, Failure> {
        let stranger = kind.stranger();
        let ask = async |outgoing| {
            let reply = self.fetch(transport, &stranger, outgoing).await?;
            match reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS {
                true => Err(Failure::new(reply.failure())),
                false => Ok(reply),
            }
        };
        // Every authenticated user may read this. It is a GET, since a gateway may refuse writes.
        let read = ask(UpstreamRequest::get("/api")).await?;
        let lends = match read.status.is_success() {
            // A cluster may open it to anonymous callers too.
            true => {
                let review = UpstreamRequest::new(Method::POST, USER_REVIEWS).body(JSON, "{}");
                !names_anonymous(&ask(review).await?)
            }
            // An apiserver that is starting refuses everyone, but names whom.
            false => read.failure().message.contains("cannot get path") && !names_anonymous(&read),
        };
        if kind != Kind::Anonymous && matches!(read.status.as_u16(), 200 | 401 | 403) {
            self.lending.lasting.insert(kind, lends).await;
        }
        if lends {
            tracing::warn!(
                "{} gives an identity to strangers, so callers of this kind get 401: {kind:?}",
                self.base
            );
        }
        Ok(lends)
    }
}

fn names_anonymous(reply: &Reply) -> bool {
    let review: Value = reply.json().unwrap_or_default();
    review["status"]["userInfo"]["username"] == ANONYMOUS
        || (reply.failure().message).contains(&format!("User {ANONYMOUS:?}"))
}
