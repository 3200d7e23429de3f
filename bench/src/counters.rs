//! Reads the Prometheus counters of kubeveil and kube-apiserver.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kubeveil_cache::wire::Encoding;

use crate::{client::Endpoint, session::Target};

/// One series, such as `requests_total{verb="get",code="200"}`.
#[derive(Clone, Copy)]
pub struct Series<'a>(&'a str);

impl<'a> Series<'a> {
    /// Empty if it has no such label.
    pub fn label(self, name: &str) -> &'a str {
        let labels = self.0.split(['{', ',', '}']);
        let value = { labels }.find_map(|label| label.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_default().trim_matches('"')
    }
}

/// The value of a metric that has no labels.
pub async fn gauge(endpoint: &Endpoint, name: &str) -> Result<f64> {
    let reply = endpoint
        .connect()
        .await?
        .fetch("/metrics", Encoding::Json)
        .await?;
    let mut lines = str::from_utf8(reply.body())?.lines();
    let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    Ok(value
        .with_context(|| format!("/metrics lacks {name}"))?
        .parse()?)
}

/// Every labelled counter of a server, by series.
#[derive(Default)]
pub struct Counters(BTreeMap<String, u64>);

impl Counters {
    pub async fn read(endpoint: &Endpoint) -> Result<Self> {
        let mut connection = endpoint.connect().await?;
        let reply = connection.fetch("/metrics", Encoding::Json).await?;
        let counters = Self::parse(str::from_utf8(reply.body())?)?;
        ensure!(!counters.0.is_empty(), "/metrics has no counters");
        Ok(counters)
    }

    /// Empty unless the target is kubeveil.
    pub async fn of_proxy(target: &Target) -> Result<Self> {
        match target.admin() {
            Some(admin) => Self::read(admin).await,
            None => Ok(Self::default()),
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let sample = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            // Go writes large counts with an exponent.
            Some((series.to_owned(), value.parse::<f64>().ok()? as u64))
        };
        text.lines()
            .filter(|line| !line.starts_with('#') && line.contains("_total{"))
            .map(|line| sample(line).with_context(|| format!("/metrics has the line {line:?}")))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn since(mut self, earlier: &Self) -> Self {
        self.0.retain(|series, count| {
            *count = count.saturating_sub(earlier.0.get(series).copied().unwrap_or_default());
            *count > 0
        });
        self
    }

    /// Sums a counter by the key of each series, and leaves out those without one.
    pub fn sums<'a, K: Ord>(
        &'a self,
        name: &str,
        key: impl Fn(Series<'a>) -> Option<K>,
    ) -> BTreeMap<K, u64> {
        let mut sums = BTreeMap::new();
        for (series, count) in &self.0 {
            if series.split('{').next() == Some(name)
                && let Some(key) = key(Series(series))
            {
                *sums.entry(key).or_default() += count;
            }
        }
        sums
    }

    /// How many of the requests that kube-apiserver has ended `counts` picks.
    pub fn apiserver_requests(&self, counts: impl Fn(Series) -> bool) -> u64 {
        let picked = |series| counts(series).then_some(());
        self.sums("apiserver_request_total", picked).values().sum()
    }

    /// The share of hits among those of kubeveil's requests that `counts` picks, if there are any.
    pub fn hit_share(&self, counts: impl Fn(Series) -> bool) -> Option<f64> {
        let by_hit = self.sums("kubeveil_requests_total", |series| {
            counts(series).then(|| series.label("source") == "cache")
        });
        let all: u64 = by_hit.values().sum();
        (all > 0).then(|| by_hit.get(&true).copied().unwrap_or_default() as f64 / all as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_counts_only_what_came_since_the_earlier_reading() {
        let before = r#"kubeveil_requests_total{verb="get",source="upstream"} 1e+06"#;
        let after = r#"# TYPE kubeveil_requests counter
kubeveil_requests_total{verb="get",source="upstream"} 1000001
kubeveil_requests_total{verb="get",source="cache"} 3
kubeveil_requests_total{verb="patch",source="upstream"} 5
kubeveil_other_total{verb="get",source="cache"} 9"#;
        let [before, after] = [before, after].map(|text| Counters::parse(text).unwrap());
        let counters = after.since(&before);
        let share = |verb: &str| counters.hit_share(|series| series.label("verb") == verb);
        assert_eq!(
            ["get", "patch", "list"].map(share),
            [Some(0.75), Some(0.0), None]
        );
    }

    #[test]
    fn a_label_is_matched_by_its_whole_name() {
        let series = Series(r#"a_total{subresource="status",resource_kind="x",resource="pods"}"#);
        assert_eq!(
            [series.label("resource"), series.label("verb")],
            ["pods", ""]
        );
    }
}
