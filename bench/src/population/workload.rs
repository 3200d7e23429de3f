//! The workloads of a large cluster: their names, kinds and sizes.

use fastrand::Rng;

pub const WORKLOADS: usize = 2000;
/// The ordinals of a workload have as many digits as it needs among so many pods.
pub const MOST_PODS: usize = 2_000_000;
/// What Kubernetes makes random suffixes and hashes of, in the order of keys.
pub const ALPHABET: &[u8; 27] = b"2456789bcdfghjklmnpqrstvwxz";
const SEED: u64 = 1;
const NAMESPACES: usize = 200;

pub const NOUNS: &str = "account ads audit auth billing cart catalog checkout content coupon delivery email \
    feed fraud geo identity image inventory invoice ledger loyalty media metrics order partner payment pricing \
    profile ranking refund report review risk search session shipping support tax video wallet";
pub const ROLES: &str = "api backend cache consumer db exporter frontend gateway importer indexer \
    notifier processor queue router scheduler server sync web worker writer";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    ReplicaSet,
    StatefulSet,
    /// An indexed one.
    Job,
    DaemonSet,
}

pub struct Workload {
    pub namespace: String,
    /// Also its ServiceAccount, and the value of its label `app`.
    pub name: String,
    pub kind: Kind,
    /// For all that its pods have in common.
    pub seed: u64,
    /// Of the pods beyond each workload's first.
    share: f64,
}

pub fn word(rng: &mut Rng, words: &'static str) -> &'static str {
    let words: Vec<_> = words.split_whitespace().collect();
    words[rng.usize(..words.len())]
}

/// Writes the last digits of `number`, where `alphabet` holds the digits.
pub fn write_digits(out: &mut [u8], mut number: u64, alphabet: &[u8]) {
    for digit in out.iter_mut().rev() {
        *digit = alphabet[(number % alphabet.len() as u64) as usize];
        number /= alphabet.len() as u64;
    }
}

impl Workload {
    /// In the order of their pods' keys. The largest has a twentieth of the pods.
    pub fn all() -> Vec<Self> {
        let mut rng = Rng::with_seed(SEED);
        let namespaces: Vec<_> = (0..NAMESPACES)
            .map(|n| {
                format!(
                    "{}-{}-{n}",
                    word(&mut rng, NOUNS),
                    word(&mut rng, "prod staging dev")
                )
            })
            .collect();
        let weight = |rank: usize| (rank as f64 + 10.0).powf(-1.5);
        let total: f64 = (0..WORKLOADS).map(weight).sum();
        let workload = |rank| {
            // It makes names unique, and keeps one from being the start of another.
            let mut tag = [0; 3];
            write_digits(&mut tag, rank as u64 * 7, ALPHABET);
            let (noun, role) = (word(&mut rng, NOUNS), word(&mut rng, ROLES));
            Self {
                namespace: namespaces[rng.usize(..NAMESPACES)].clone(),
                name: format!("{noun}-{role}-{}", tag.escape_ascii()),
                kind: match rng.u8(..100) {
                    ..70 => Kind::ReplicaSet,
                    70..82 => Kind::StatefulSet,
                    82..96 => Kind::Job,
                    _ => Kind::DaemonSet,
                },
                seed: rng.u64(..),
                share: weight(rank) / total,
            }
        };
        let mut all: Vec<_> = (0..WORKLOADS).map(workload).collect();
        all.sort_by_cached_key(|it| format!("{}/{}", it.namespace, it.name));
        all
    }

    /// Where the pods of each workload begin among `pods`, and last where all end.
    pub fn starts(all: &[Self], pods: usize) -> Vec<usize> {
        let (mut starts, mut share) = (vec![0], 0.0);
        for (before, workload) in all.iter().enumerate() {
            share += workload.share;
            starts.push(before + 1 + (share * (pods - all.len()) as f64).round() as usize);
        }
        starts
    }

    pub fn has_ordinals(&self) -> bool {
        matches!(self.kind, Kind::StatefulSet | Kind::Job)
    }

    /// Ordinals start at a power of ten, so that all of one workload have this many digits.
    pub fn ordinal_digits(&self) -> u32 {
        let most = self.share * MOST_PODS as f64 + 2.0;
        (most / 0.9).log10() as u32 + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_workload_has_a_pod_and_room_for_its_ordinals() {
        let all = Workload::all();
        for pods in [WORKLOADS, 150_001, MOST_PODS] {
            let starts = Workload::starts(&all, pods);
            assert_eq!(starts.last(), Some(&pods));
            for (workload, ends) in all.iter().zip(starts.windows(2)) {
                let room = 9 * 10usize.pow(workload.ordinal_digits() - 1);
                assert!((1..=room).contains(&(ends[1] - ends[0])));
            }
        }
    }
}
