//! One decision for all of a caller's reads of a resource in a namespace, or in the cluster.
//!
//! An authorizer may deny single names or selectors, and no sample of reviews shows that. So a wide
//! decision must not give anyone an object that they could not read anyway:
//!
//! - Whoever may list or watch without a selector sees every object in that scope.
//! - Reads by name are widened for a caller who may read a name that no rule can list, and may also
//!   list or watch them all. If the operator states that no authorizer denies, the first is enough.

use std::sync::Arc;
use std::time::Instant;

use moka::future::Cache;
use parking_lot::Mutex;

use super::authorizer::Breadth::{self, AnyName, Denied, Exact, Unnamed};
use super::authorizer::KEEP;
use super::reviews::OnFailure::GoOn;
use super::{Attributes, Authorizer, Caller, Fingerprint};
use crate::memory::expiring;
use crate::upstream::Result;

/// A scope is reviewed for the request that is different from this many before it. A caller with
/// fewer would pay more for that than for exact reviews.
const EXACT_REVIEWS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
enum Mode {
    AlwaysAllow,
    AlwaysDeny,
    #[value(name = "ABAC")]
    Abac,
    Webhook,
    #[value(name = "RBAC")]
    Rbac,
    Node,
}

#[derive(Clone, Debug, clap::Args)]
pub struct AuthorizationArgs {
    /// The apiserver's whole chain of authorizers. Without Webhook, one review can cover all gets
    /// of a caller who may not list
    #[arg(long, value_name = "MODE,...", value_delimiter = ',', action = clap::ArgAction::Set)]
    authorization_mode: Vec<Mode>,
}

pub(super) struct Widening {
    /// Only a webhook can deny what another authorizer allows, or allow all names but some.
    may_deny_names: bool,
    /// By caller and scope, the first few different requests in the time that a decision lasts.
    requests: Cache<Fingerprint, Arc<Mutex<Vec<Fingerprint>>>>,
}

impl Widening {
    pub fn new(args: &AuthorizationArgs) -> Self {
        let modes = &args.authorization_mode;
        Self {
            may_deny_names: modes.is_empty() || modes.contains(&Mode::Webhook),
            requests: expiring(50_000, KEEP),
        }
    }

    /// Notes a request that needs a review, and returns whether its scope is worth one.
    async fn is_worthwhile(&self, scope: Fingerprint, request: Fingerprint) -> bool {
        let requests = self.requests.entry(scope).or_default().await.into_value();
        let mut requests = requests.lock();
        if requests.len() <= EXACT_REVIEWS && !requests.contains(&request) {
            requests.push(request);
        }
        requests.len() > EXACT_REVIEWS
    }
}

/// The scopes that hold `read` and more, the cluster first.
fn scopes<'a>(read: &Attributes<'a>) -> impl Iterator<Item = Attributes<'a>> + Clone {
    let in_namespace = Attributes {
        name: "",
        field_selector: "",
        label_selector: "",
        ..*read
    };
    let in_cluster = Attributes {
        namespace: "",
        ..in_namespace
    };
    // A Namespace is alone in itself.
    let has_namespace = !read.namespace.is_empty() && read.resource != "namespaces";
    let scopes = [Some(in_cluster), has_namespace.then_some(in_namespace)];
    scopes
        .into_iter()
        .flatten()
        .filter(move |it| it != read && read.path.is_empty())
}

fn breadth_of_scopes(read: &Attributes<'_>) -> Breadth {
    if read.name.is_empty() {
        Unnamed
    } else {
        AnyName
    }
}

impl Authorizer {
    /// Whether the cache may answer a get, a list or a watch. After no or an error, it is forwarded.
    pub async fn allows_read(&self, caller: &Caller, read: &Attributes<'_>) -> Result<bool> {
        if !self.can_be_reviewed(caller, GoOn).await? {
            return Ok(false);
        }
        if self.has_allowed(caller, read).await {
            return Ok(true);
        }
        for scope in scopes(read) {
            if self.kept(caller, &scope, breadth_of_scopes(read)).await == Some(true) {
                return Ok(true);
            }
        }
        Box::pin(self.review_read(caller, read)).await
    }

    async fn review_read(&self, caller: &Caller, read: &Attributes<'_>) -> Result<bool> {
        // The apiserver has lately refused this very read.
        if self.kept(caller, read, Denied).await.is_some() {
            return Ok(false);
        }
        let (request, mut worthwhile) = (read.key(caller, Exact), Vec::new());
        let breadth = breadth_of_scopes(read);
        for scope in scopes(read) {
            let key = scope.key(caller, breadth);
            if self.widening.is_worthwhile(key, request).await {
                worthwhile.push(scope);
            }
        }
        for scope in &worthwhile {
            if self.decide(caller, scope, breadth, GoOn).await? {
                return Ok(true);
            }
        }
        self.decide(caller, read, Exact, GoOn).await
    }

    /// When the first review was sent, and whether its verb is allowed for any name in `scope`.
    pub(super) async fn review_any_name(
        &self,
        caller: &Caller,
        scope: &Attributes<'_>,
    ) -> Result<(Instant, bool)> {
        // A rule can list the empty name or `*`, but not one that nobody knows.
        let name = &uuid::Uuid::new_v4().to_string();
        let any_name = Attributes { name, ..*scope };
        let (sent, may_read) = self.reviews.access(caller, &any_name, GoOn).await?;
        if !(may_read && self.widening.may_deny_names) {
            return Ok((sent, may_read));
        }
        let verb = match scope.verb {
            "get" => "list",
            verb => verb,
        };
        let all = Attributes { verb, ..*scope };
        Ok((sent, self.reviews.access(caller, &all, GoOn).await?.1))
    }
}
