//! Numbered changes of pods, sent straight to the apiserver.

use std::{ops::Range, time::Duration};

use anyhow::Result;
use futures::future::try_join_all;
use http::Method;
use kubeveil_cache::wire::Encoding;
use memchr::memmem;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::{
    client::{Endpoint, succeeded},
    dataset::{self, CHECKSUM},
};

const WRITERS: usize = 16;
/// A prime, so that changes are scattered over the list and reach every pod in turn.
const STRIDE: usize = 7919;
/// Half of the annotation. A pod keeps its size, which other scenarios rely on.
const DIGITS: usize = 32;

/// A run of changes. Each writes its number into one pod, so a reply shows which ones it holds.
pub struct Changes {
    pods: usize,
    /// Tells these changes from all others.
    prefix: String,
    pub numbers: Range<usize>,
}

impl Changes {
    /// Changes of `percent` in a hundred pods, starting from a random one.
    pub fn new(pods: usize, percent: usize) -> Self {
        Self::counted(pods, pods * percent / 100)
    }

    pub fn counted(pods: usize, count: usize) -> Self {
        let first = fastrand::usize(..pods);
        Self {
            pods,
            prefix: format!("{:0DIGITS$x}", fastrand::u128(..)),
            numbers: first..first + count,
        }
    }

    /// The index of the pod that a change is made to.
    pub fn pod(&self, number: usize) -> usize {
        number * STRIDE % self.pods
    }

    fn mark(&self, number: usize) -> String {
        format!("{}{number:0DIGITS$}", self.prefix)
    }

    /// The numbers of the changes that encoded pods hold.
    pub fn found_in(&self, bytes: &[u8]) -> Vec<usize> {
        let number = |at: usize| {
            let digits = bytes.get(at + DIGITS..at + 2 * DIGITS)?;
            str::from_utf8(digits).ok()?.parse().ok()
        };
        memmem::find_iter(bytes, &self.prefix)
            .filter_map(number)
            .collect()
    }

    /// Makes them at an even rate over `time`, or as fast as the apiserver allows.
    pub async fn make(&self, admin: &Endpoint, time: Duration) -> Result<()> {
        let (start, count) = (Instant::now(), self.numbers.len());
        let writer = async |lane: usize| {
            let mut connection = admin.connect().await?;
            for (turn, number) in self.numbers.clone().enumerate().skip(lane).step_by(WRITERS) {
                sleep_until(start + time.mul_f64(turn as f64 / count as f64)).await;
                let path = dataset::pod_path(self.pod(number));
                let patch = json!({"metadata": {"annotations": {CHECKSUM: self.mark(number)}}});
                let reply = connection
                    .exchange(Method::PATCH, &path, Encoding::Protobuf, Some(&patch))
                    .await?;
                succeeded(&path, reply)?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..WRITERS.min(count)).map(writer)).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn no_pod_changes_twice_before_all_have_changed() {
        let changes = Changes::new(300, 100);
        let pods = changes.numbers.clone().map(|number| changes.pod(number));
        assert_eq!(pods.unique().count(), 300);
    }

    #[test]
    fn only_its_own_marks_are_found() {
        let (ours, theirs) = (Changes::new(100, 1), Changes::new(100, 1));
        let text = [ours.mark(7), theirs.mark(8), ours.mark(90)].join(",");
        assert_eq!(ours.found_in(text.as_bytes()), [7, 90]);
    }
}
