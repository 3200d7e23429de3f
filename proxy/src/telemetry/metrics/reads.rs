//! How the reads of each resource were answered, and which resources get a label in the metrics.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::telemetry::cache_status::{Bypass, Source};

const MAX_RESOURCES: usize = 512;
/// Stands for every resource that has no label of its own.
const OTHER: &str = "other";

/// Gets, lists and watches since the proxy started.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Totals {
    pub hits: u64,
    pub forwarded: u64,
    pub hit_rate: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Reason {
    pub resource: String,
    pub reason: String,
    pub reads: u64,
    pub meaning: String,
}

#[derive(Default)]
struct Counts {
    hits: AtomicU64,
    forwarded: Mutex<HashMap<Bypass, u64>>,
}

impl Counts {
    fn count(&self, source: Option<Source>) {
        match source {
            Some(it) if it.is_hit() => drop(self.hits.fetch_add(1, Ordering::Relaxed)),
            Some(Source::Forwarded(why)) => *self.forwarded.lock().entry(why).or_default() += 1,
            _ => {}
        }
    }
}

/// Whether `text` is spelled as Kubernetes spells resources and versions. The encoder of metrics
/// does not escape label values, so nothing else may become one.
pub fn is_plain(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    text.len() <= 320 && text.bytes().all(is_allowed)
}

#[derive(Default)]
pub struct Reads(DashMap<&'static str, Counts>);

impl Reads {
    /// Counts a request if it is a read, and returns its resource's label. A resource gets one of
    /// its own once the apiserver has shown that it `exists`.
    pub fn count(&self, resource: &str, exists: bool, source: Option<Source>) -> &'static str {
        if let Some(counts) = self.0.get(resource) {
            counts.count(source);
            return counts.key();
        }
        // Leaked, a bounded number of times, so that no later request copies it.
        let label = match exists && is_plain(resource) && self.0.len() < MAX_RESOURCES {
            true => String::leak(resource.to_owned()),
            false => OTHER,
        };
        self.0.entry(label).or_default().count(source);
        label
    }

    /// Whether a request for `resource` has succeeded.
    pub fn knows(&self, resource: &str) -> bool {
        self.0.contains_key(resource)
    }

    /// All reads so far, and the forwarded ones by resource and reason.
    pub fn summary(&self) -> (Totals, Vec<Reason>) {
        let (mut hits, mut reasons) = (0, Vec::new());
        for counts in &self.0 {
            hits += counts.hits.load(Ordering::Relaxed);
            let forwarded = counts.forwarded.lock();
            let resource = Some(*counts.key()).filter(|it| !it.is_empty());
            reasons.extend(forwarded.iter().map(|(reason, reads)| Reason {
                resource: resource.unwrap_or("discovery").to_owned(),
                reason: reason.name().to_owned(),
                reads: *reads,
                meaning: reason.meaning().to_owned(),
            }));
        }
        let forwarded = reasons.iter().map(|it| it.reads).sum();
        let all = hits + forwarded;
        let totals = Totals {
            hits,
            forwarded,
            hit_rate: (all > 0).then(|| hits as f64 / all as f64),
        };
        (totals, reasons)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_resources_get_a_label() {
        let reads = Reads::default();
        assert_eq!(reads.count("a\"b", true, None), OTHER);
        assert_eq!(reads.count("pods", false, None), OTHER);
        assert_eq!(reads.count("pods", true, None), "pods");
        for number in 0..2 * MAX_RESOURCES {
            reads.count(&format!("r{number}"), true, Some(Source::Hit));
        }
        assert_eq!(reads.0.len(), MAX_RESOURCES);
        assert_eq!(reads.count("pods", false, None), "pods");
        assert_eq!(reads.summary().0.hits, 2 * MAX_RESOURCES as u64);
    }
}
