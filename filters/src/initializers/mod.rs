//! Initializers: the marks that an uninitialized object carries, and who is shown it.

use kubeveil_cache::Pairs;
use kubeveil_cache::selector::{Operator, Term};
use kubeveil_cache::wire::Document;
use serde_json::json;

use crate::config::Config;

/// The label that hides an object.
pub const UNINITIALIZED: &str = "kubeveil.io/uninitialized";
/// The annotation that lists, in order, the initializers still to come.
pub const PENDING: &str = "kubeveil.io/pending-initializers";

/// The selector term that hides uninitialized objects. The cache and the apiserver both evaluate
/// it, so a release reaches watchers as ADDED by itself.
pub(crate) fn hiding_term() -> Term {
    Term {
        key: UNINITIALIZED.to_owned(),
        operator: Operator::Absent,
    }
}

/// Whether the marks act on `resource`.
pub(crate) fn has_rule(config: &Config, resource: &str) -> bool {
    let mut patterns = config.initializers.iter().flat_map(|rule| &rule.resources);
    patterns.any(|pattern| pattern.covers(resource))
}

/// `metadata.initializers` as JSON, for an object that is pending.
pub(crate) fn original_shape(labels: &Pairs, object: Document<'_>) -> Option<String> {
    labels.get(UNINITIALIZED)?;
    let annotations = object.annotations().ok()?;
    let names = annotations.get(PENDING)?.split(',');
    let pending: Vec<_> = names.map(|name| json!({"name": name.trim()})).collect();
    Some(json!({"pending": pending}).to_string())
}
