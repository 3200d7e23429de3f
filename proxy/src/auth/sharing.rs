//! Whether decisions are shared now: it must be safe, and it must save requests.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::chain::{AuthorizationArgs, Chain};
use super::recent::Recent;
use super::reviews::Reviews;
use super::{Caller, KEEP};
use crate::services::Services;

/// About how many requests it takes in each [`KEEP`] to prove what shared decisions rest on. With
/// fewer callers than that, a review for each costs less.
const STANDING_REQUESTS: u32 = 10;
/// Callers who come in bursts pay for the time between those, up to this long.
const MAX_PREPAID: Duration = Duration::from_secs(60);

/// Why each decision is for one credential.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unshared {
    #[error(
        "the apiserver refused {0}, which a shared decision allowed; restart kubeveil to try again"
    )]
    Disagreement(Arc<str>),
    #[error("a webhook authorizer comes before RBAC, and can deny what RBAC allows")]
    WebhookFirst,
    #[error(
        "there is a webhook authorizer, and the RoleBinding kubeveil-authorizer-order in the \
         namespace {0} is missing, which would show whether it comes after RBAC"
    )]
    Unordered(String),
    #[error("no SelfSubjectRulesReview has shown the chain of authorizers in a known form")]
    UnknownChain,
    #[error("the proxy is not watching RBAC")]
    RbacUnwatched,
    #[error("there are too few callers at present for it to save requests; it would be safe")]
    FewCallers,
}

pub(super) struct Sharing {
    services: Arc<Services>,
    reviews: Reviews,
    stated: Option<Chain>,
    /// With whether it contradicts `stated`.
    chain: Recent<(Chain, bool)>,
    /// Until when the reviews that callers would need pay for the standing requests.
    paid_until: Mutex<Instant>,
    /// Set by a sample on which the apiserver disagreed.
    pub disagreement: OnceLock<Unshared>,
}

/// `paid_until`, with one more review saved.
fn pay(paid_until: Instant, now: Instant) -> Instant {
    (paid_until.max(now) + KEEP / STANDING_REQUESTS).min(now + MAX_PREPAID)
}

fn is_paid(paid_until: Instant, now: Instant) -> bool {
    paid_until > now + KEEP
}

fn objection(chain: Chain, namespace: &str) -> Option<Unshared> {
    match chain {
        Chain::NoWebhook | Chain::RbacFirst => None,
        Chain::WebhookFirst => Some(Unshared::WebhookFirst),
        Chain::Unordered => Some(Unshared::Unordered(namespace.to_owned())),
        Chain::Unknown => Some(Unshared::UnknownChain),
    }
}

impl Sharing {
    pub fn new(args: &AuthorizationArgs, services: Arc<Services>, reviews: Reviews) -> Self {
        Self {
            services,
            reviews,
            stated: args.chain(),
            chain: Recent::default(),
            paid_until: Mutex::new(Instant::now()),
            disagreement: OnceLock::new(),
        }
    }

    pub fn is_trusted(&self) -> bool {
        self.disagreement.get().is_none()
    }

    /// Counts a verified caller once in each [`KEEP`], and returns whether there are enough.
    pub fn count(&self, caller: &Caller) -> bool {
        let (Some(known), Some(_)) = (&caller.known, &caller.identity) else {
            return false;
        };
        let (now, mut counted_at) = (Instant::now(), known.counted_at.lock());
        let mut paid_until = self.paid_until.lock();
        if counted_at.is_none_or(|it| now - it >= KEEP) {
            (*counted_at, *paid_until) = (Some(now), pay(*paid_until, now));
        }
        is_paid(*paid_until, now)
    }

    /// As it was within [`KEEP`]: a reload of the apiserver's configuration can change it.
    pub async fn chain(&self) -> Chain {
        self.chain_within(KEEP).await
    }

    pub fn last_chain(&self) -> Chain {
        self.chain.last().map_or(Chain::Unknown, |it| it.0)
    }

    pub async fn chain_within(&self, max_age: Duration) -> Chain {
        let review = || {
            let (reviews, stated, last) = (self.reviews.clone(), self.stated, self.chain.last());
            let namespace = self.services.upstream.default_namespace.clone();
            async move {
                let shown = Chain::of(&reviews.rules(&namespace).await.ok()?);
                let (chain, is_contradicted) = shown.with_statement(stated);
                let is_news = last != Some((chain, is_contradicted));
                if is_news && is_contradicted {
                    tracing::warn!("--authorization-mode is ignored: the apiserver contradicts it");
                }
                if let Some(cause) = objection(chain, &namespace).filter(|_| is_news) {
                    tracing::warn!("access decisions are not shared: {cause}");
                }
                Some((chain, is_contradicted))
            }
        };
        (self.chain.get(max_age, review).await).map_or(Chain::Unknown, |it| it.0)
    }

    /// So that a wrong `--authorization-mode` is logged at the start.
    pub async fn check_statement(&self) {
        if self.stated.is_some() {
            self.chain().await;
        }
    }

    /// By the chain as it was last seen.
    pub fn why_unshared(&self, is_rbac_watched: bool) -> Option<Unshared> {
        let chain = self.last_chain();
        let is_paid = is_paid(*self.paid_until.lock(), Instant::now());
        (self.disagreement.get().cloned())
            .or_else(|| objection(chain, &self.services.upstream.default_namespace))
            .or((!is_rbac_watched).then_some(Unshared::RbacUnwatched))
            .or((!is_paid).then_some(Unshared::FewCallers))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each of ten bursts of `callers`, whether its first and its last caller find sharing on.
    fn bursts(callers: usize, interval: Duration) -> Vec<[bool; 2]> {
        let start = Instant::now();
        let mut paid_until = start;
        let mut visit = |now| {
            paid_until = pay(paid_until, now);
            is_paid(paid_until, now)
        };
        let burst = |number| {
            let found: Vec<_> = (0..callers)
                .map(|_| visit(start + interval * number))
                .collect();
            [found[0], found[callers - 1]]
        };
        (0..10).map(burst).collect()
    }

    #[test]
    fn sharing_is_on_only_while_the_callers_pay_for_it() {
        assert_eq!(bursts(1, KEEP), [[false; 2]; 10]);
        assert_eq!(bursts(9, KEEP), [[false; 2]; 10]);
        assert_eq!(bursts(50, Duration::from_secs(15))[1..], [[true; 2]; 9]);
        assert_eq!(bursts(2000, 2 * MAX_PREPAID), [[false, true]; 10]);
    }
}
