//! Order statistics.

use std::time::Duration;

use serde::Serialize;

/// The nearest-rank quantile, or NaN of nothing, which meets no goal.
pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let rank = (values.len() as f64 * share).ceil() as usize;
    values
        .get(rank.saturating_sub(1))
        .copied()
        .unwrap_or(f64::NAN)
}

pub fn median(values: Vec<f64>) -> f64 {
    quantile(values, 0.5)
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Latency {
    pub p50_seconds: f64,
    /// The maximum, when there are fewer than 100 samples.
    pub p99_seconds: f64,
    pub samples: usize,
}

impl Latency {
    pub fn of(samples: &[Duration]) -> Self {
        let seconds: Vec<_> = samples.iter().map(Duration::as_secs_f64).collect();
        Self {
            p50_seconds: median(seconds.clone()),
            p99_seconds: quantile(seconds, 0.99),
            samples: samples.len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_by_nearest_rank() {
        let latency = Latency::of(&(1..=200).rev().map(Duration::from_secs).collect::<Vec<_>>());
        assert_eq!((latency.p50_seconds, latency.p99_seconds), (100.0, 198.0));
        assert_eq!(quantile(vec![3.0, 9.0, 1.0], 0.99), 9.0);
        assert!(median(Vec::new()).is_nan());
    }
}
