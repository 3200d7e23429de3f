//! `limits.forwarded`: what each user may send to the apiserver.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::USER_AGENT;
use http::request::Parts;
use http::{Method, Response};
use kubeveil_filters::config::ForwardedRule;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::Tunnel;
use super::error::{ApiError, Result};
use crate::auth::{Authenticator, Caller, Fingerprint};
use crate::body::{self, Body};
use crate::request::RequestInfo;
use crate::services::Services;

const MAX_ACCOUNTS: u64 = 30_000;
/// As long as a watch lasts, and as the slowest rate takes to allow another request.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// Counts as one request in flight until its last clone is dropped.
pub type InFlight = Arc<dyn Send + Sync>;

/// What one user has used of one rule.
#[derive(Default)]
struct Usage {
    in_flight: Arc<()>,
    /// The requests that its rate has not yet made up for, as of that time.
    owed: Option<(f64, Instant)>,
}

impl Usage {
    /// Counts a request, or fails with the seconds after which to try again.
    fn take(&mut self, rule: &ForwardedRule, now: Instant) -> Result<InFlight, i32> {
        if (rule.in_flight).is_some_and(|it| Arc::strong_count(&self.in_flight) > it) {
            return Err(1);
        }
        match rule.per_second.map(|it| it.0) {
            Some(0.0) => return Err(1),
            Some(rate) => {
                let (owed, since) = self.owed.unwrap_or((0.0, now));
                // A reload may have lowered the rate.
                let burst = rate.max(1.0);
                let owed = (owed.min(burst) - (now - since).as_secs_f64() * rate).max(0.0) + 1.0;
                if owed > burst {
                    return Err(((owed - burst) / rate).ceil() as i32);
                }
                self.owed = Some((owed, now));
            }
            None => {}
        }
        Ok(Arc::new(self.in_flight.clone()))
    }
}

pub struct ForwardedLimits {
    services: Arc<Services>,
    authenticator: Arc<Authenticator>,
    /// By the rule's name, so that a reload keeps the count.
    usage: Cache<(String, Fingerprint), Arc<Mutex<Usage>>>,
}

impl ForwardedLimits {
    pub fn new(services: Arc<Services>, authenticator: Arc<Authenticator>) -> Self {
        let usage = Cache::builder().eviction_policy(EvictionPolicy::lru());
        Self {
            services,
            authenticator,
            usage: usage
                .time_to_idle(FORGET_AFTER)
                .max_capacity(MAX_ACCOUNTS)
                .build(),
        }
    }

    /// Has `forward` answer the request, unless a rule refuses it.
    pub async fn apply(
        &self,
        caller: &Caller,
        request: (&Parts, Option<&RequestInfo>),
        forward: impl Future<Output = Result<Response<Body>>>,
    ) -> Result<Response<Body>> {
        let Some(in_flight) = self.admit(caller, request).await? else {
            return forward.await;
        };
        let mut response = forward.await?;
        if let Some(tunnel) = response.extensions_mut().get_mut::<Tunnel>() {
            tunnel.in_flight = Some(in_flight.clone());
        }
        Ok(response.map(|it| body::holding(it, in_flight)))
    }

    /// `None` if no rule counts the request.
    pub async fn admit(
        &self,
        caller: &Caller,
        (head, info): (&Parts, Option<&RequestInfo>),
    ) -> Result<Option<InFlight>> {
        let rules = self.services.rules.get();
        let agent = head
            .headers
            .get(USER_AGENT)
            .map_or(&[][..], |it| it.as_bytes());
        let agent = String::from_utf8_lossy(agent);
        let (verb, resource) = match info {
            Some(info) => (info.verb.name(), info.resource.name()),
            None if head.method == Method::GET => ("get", ""),
            None => ("", ""),
        };
        let candidates = rules.config().limits.forwarded.iter();
        let candidates = candidates.filter(|it| it.matches_request(&agent, verb, resource));
        let candidates: Vec<_> = candidates.collect();
        if candidates.is_empty() {
            return Ok(None);
        }
        // Whoever impersonates spends their own share, since anyone can claim to.
        let sender = caller.impersonator.as_deref().unwrap_or(caller);
        let user = Box::pin(self.authenticator.user(sender)).await;
        let account = (user.as_ref().map(|it| it.account)).or(sender.charged_account());
        let first_for = |name: Option<&str>| candidates.iter().find(|it| it.matches_user(name));
        let own = first_for(user.as_ref().map(|it| &*it.user.username));
        // So a name that is only claimed can add a limit, and lifts none.
        let claimed =
            (caller.impersonator.as_ref()).and_then(|_| first_for(caller.name().as_deref()));
        let claimed = claimed.filter(|it| own.is_none_or(|own| own.name != it.name));
        let mut in_flight = Vec::new();
        for rule in own.into_iter().chain(claimed) {
            in_flight.extend(self.count(rule, account.unwrap_or_default(), caller)?);
        }
        Ok((!in_flight.is_empty()).then(|| Arc::new(in_flight) as InFlight))
    }

    /// `None` if only a dry run lets the request pass.
    fn count(
        &self,
        rule: &ForwardedRule,
        account: Fingerprint,
        caller: &Caller,
    ) -> Result<Option<InFlight>> {
        let usage = (self.usage).get_with((rule.name.to_string(), account), Arc::default);
        let taken = usage.lock().take(rule, Instant::now());
        let refusal = match taken {
            Ok(in_flight) => return Ok(Some(in_flight)),
            Err(retry_after) => ApiError::Rule(rule.name.to_string(), retry_after),
        };
        if !rule.dry_run {
            return Err(refusal);
        }
        if let (Some(share), Some(limit)) = (&caller.credentials.share, refusal.limit()) {
            self.services.metrics.count_throttled(&limit, true);
            drop(share.over_dry_run.set(limit));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use kubeveil_filters::config::Config;

    use super::*;

    fn rule(keys: &str) -> ForwardedRule {
        let text = format!("limits: {{forwarded: [{{name: a, {keys}}}]}}");
        Config::parse(text.as_bytes()).unwrap().limits.forwarded[0].clone()
    }

    /// What requests at these times get: 0, or the seconds to wait.
    fn outcomes<const N: usize>(keys: &str, millis: [u64; N]) -> [i32; N] {
        let (rule, mut usage, start) = (rule(keys), Usage::default(), Instant::now());
        let take = |it| usage.take(&rule, start + Duration::from_millis(it)).err();
        millis.map(take).map(Option::unwrap_or_default)
    }

    #[test]
    fn a_rate_allows_a_seconds_worth_at_once_and_a_refusal_costs_nothing() {
        let millis = [0, 0, 0, 400, 500, 500, 9000, 9000, 9000];
        assert_eq!(
            outcomes("perSecond: 2", millis),
            [0, 0, 1, 1, 0, 1, 0, 0, 1]
        );
        assert_eq!(outcomes("perSecond: 0.125", [0, 1000, 8000]), [0, 7, 0]);
        assert_eq!(outcomes("perSecond: 0", [0, 9000]), [1, 1]);
        assert_eq!(outcomes("inFlight: 0", [0]), [1]);
        assert_eq!(outcomes("dryRun: false", [0, 0, 0]), [0, 0, 0]);
    }

    #[test]
    fn a_request_is_in_flight_until_it_is_dropped() {
        let (rule, mut usage, now) = (rule("inFlight: 2"), Usage::default(), Instant::now());
        let first = usage.take(&rule, now).unwrap();
        let _second = (first.clone(), usage.take(&rule, now).unwrap());
        assert!(usage.take(&rule, now).is_err());
        drop((first, _second));
        assert!(usage.take(&rule, now).is_ok());
    }
}
