//! The figures of one overload case.

use serde::Serialize;

use super::units::{MIB, figure, time};
use crate::stats::Latency;

#[derive(Serialize)]
pub struct Overload {
    pub case: String,
    pub peak_bytes: u64,
    pub bound_bytes: u64,
    pub bystander: Bystander,
    pub requests: Endings,
}

/// How another user fared meanwhile.
#[derive(Serialize)]
pub struct Bystander {
    pub latency: Latency,
    /// Reads that were answered, but not from the cache.
    pub forwarded: usize,
    /// Of reads and probes together.
    pub failures: usize,
    pub livez_max_seconds: f64,
}

/// How the overloading client's requests ended.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Endings {
    pub answered: usize,
    pub too_many_requests: usize,
    pub gone: usize,
    pub cut: usize,
    pub unexpected: usize,
    /// Still in flight when the case ended.
    pub abandoned: usize,
}

pub const HEAD: [&str; 14] = [
    "Case",
    "Peak MiB",
    "Bound MiB",
    "Bystander p50",
    "p99",
    "forwarded",
    "failed",
    "Slowest /livez",
    "Load answered",
    "429",
    "410",
    "cut",
    "unexpected",
    "abandoned",
];

pub fn cells(row: &Overload) -> Vec<String> {
    let Overload {
        bystander,
        requests,
        ..
    } = row;
    vec![
        row.case.clone(),
        figure(row.peak_bytes as f64 / MIB),
        figure(row.bound_bytes as f64 / MIB),
        time(bystander.latency.p50_seconds),
        time(bystander.latency.p99_seconds),
        bystander.forwarded.to_string(),
        bystander.failures.to_string(),
        time(bystander.livez_max_seconds),
        requests.answered.to_string(),
        requests.too_many_requests.to_string(),
        requests.gone.to_string(),
        requests.cut.to_string(),
        requests.unexpected.to_string(),
        requests.abandoned.to_string(),
    ]
}
