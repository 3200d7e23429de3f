//! What must be done about a pending object so that it is not stranded.
//!
//! The answer depends only on the object, the rules and the time, so every replica gives the same
//! one, also after a restart.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kubeveil_cache::wire::Encoding;
use serde_json::Value;

use super::matching::rules_of;
use super::{Marks, is_built_in};
use crate::config::{Config, Initializer, OnTimeout};
use crate::{Manifest, Status};

/// As much of a hidden object as reconciling it needs.
#[derive(Clone, Debug)]
pub struct PendingObject {
    /// Its marks.
    pub marks: Marks,
    /// When the first initializer of its list got its turn.
    pub since: Timestamp,
    is_deleting: bool,
}

/// One step of reconciliation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReconcileAction {
    /// It is being deleted, so those who hold its finalizers must see it. Or its last initializer
    /// finished by a write that bypassed the proxy, and left the label.
    Unhide,
    /// It was refused.
    Delete,
    /// The initializer of this name took too long, and the object gets these marks.
    TimeOut(String, Marks),
}

impl PendingObject {
    /// `None` unless `object` is hidden. Its metadata is enough.
    pub fn of(object: &Value) -> Option<Self> {
        let metadata = &object["metadata"];
        let marks = Marks::of(&Manifest::Json(serde_json::json!({"metadata": metadata})))?;
        let created = metadata["creationTimestamp"].as_str();
        Some(Self {
            since: (marks.since.or_else(|| created?.parse().ok())).unwrap_or_default(),
            is_deleting: !metadata["deletionTimestamp"].is_null(),
            marks,
        })
    }

    /// What is due at `now`, for an object of `resource`.
    pub fn next_action(
        &self,
        config: &Config,
        resource: &str,
        now: Timestamp,
    ) -> Option<ReconcileAction> {
        if self.is_deleting || !self.marks.hide() {
            return Some(ReconcileAction::Unhide);
        }
        if self.marks.failure.is_some() {
            return Some(ReconcileAction::Delete);
        }
        let (name, timeout, on_timeout) = self.current_limit(config, resource)?;
        let marks = match on_timeout {
            _ if !self.time_left(config, resource, now)?.is_zero() => return None,
            OnTimeout::Ignore => self.marks.without(name, now),
            OnTimeout::Fail => self.marks.failed(too_slow(name, timeout)),
        };
        Some(ReconcileAction::TimeOut(name.to_owned(), marks))
    }

    /// How long after `now` the initializer whose turn it is times out; `None` if it never does.
    pub fn time_left(&self, config: &Config, resource: &str, now: Timestamp) -> Option<Duration> {
        let (_, timeout, _) = self.current_limit(config, resource)?;
        // A creationTimestamp is rounded down to the second.
        let rounding = SignedDuration::from_secs(self.marks.since.is_none().into());
        let waited = now.duration_since(self.since) - rounding;
        let left = SignedDuration::try_from(timeout)
            .ok()?
            .saturating_sub(waited);
        Some(left.try_into().unwrap_or(Duration::ZERO))
    }

    fn current_limit(
        &self,
        config: &Config,
        resource: &str,
    ) -> Option<(&str, Duration, OnTimeout)> {
        let name = self.marks.pending.first().filter(|it| !is_built_in(it))?;
        Some(
            match rules_of(config, resource).find(|rule| rule.name.0 == *name) {
                Some(rule) => (name, *rule.timeout, rule.on_timeout),
                // Nothing is deleted unless a rule says so.
                None => (name, Initializer::DEFAULT_TIMEOUT, OnTimeout::Ignore),
            },
        )
    }
}

fn too_slow(name: &str, timeout: Duration) -> String {
    let timeout = SignedDuration::try_from(timeout).unwrap_or(SignedDuration::MAX);
    let message = format!(
        "the initializer {name} did not finish within {timeout:#}, so the object is deleted"
    );
    let body = Status::new(504, "Timeout", message).to_body(Encoding::Json);
    String::from_utf8_lossy(&body).into_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::{PENDING, UNINITIALIZED};
    use super::*;

    fn after(seconds: i64) -> Timestamp {
        Timestamp::from_second(seconds).unwrap()
    }

    fn waiting(list: &str) -> Value {
        json!({"metadata": {
            "creationTimestamp": after(0).to_string(),
            "labels": {UNINITIALIZED: "true"},
            "annotations": {PENDING: list},
        }})
    }

    fn marks_at(object: &Value, seconds: i64) -> Option<Marks> {
        let config = "initializers:
          - {name: a.example.com, resources: [pods], timeout: 10s, onTimeout: Ignore}
          - {name: b.example.com, resources: [pods], timeout: 20s}";
        let config = Config::parse(config.as_bytes()).unwrap();
        match PendingObject::of(object)?.next_action(&config, "pods", after(seconds))? {
            ReconcileAction::TimeOut(_, marks) => Some(marks),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn each_initializer_gets_its_whole_time() {
        let mut object = waiting("a.example.com,b.example.com");
        assert_eq!(marks_at(&object, 10), None);
        let skipped = marks_at(&object, 11).unwrap();
        assert_eq!(skipped.pending, ["b.example.com"]);

        let patch = skipped.patch(&object);
        json_patch::merge(&mut object, &patch);
        assert_eq!(marks_at(&object, 30), None);
        assert_eq!(marks_at(&object, 31).unwrap().refusal().unwrap().code, 504);
    }

    #[test]
    fn a_name_without_a_rule_is_skipped_and_deletes_nothing() {
        assert_eq!(marks_at(&waiting("q.example.com"), 300), None);
        assert_eq!(
            marks_at(&waiting("q.example.com"), 301),
            Some(Marks::default())
        );
    }

    #[test]
    fn a_built_in_initializer_has_no_time_limit() {
        let object = waiting("profiles.kubeveil.io,b.example.com");
        assert_eq!(marks_at(&object, 1_000_000), None);
    }
}
