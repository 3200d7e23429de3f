//! Checks a reply of generated pods as it arrives, since it may not fit in memory.

use anyhow::{Context, Result, ensure};
use http::Response;
use hyper::body::Incoming;
use memchr::memmem;

use crate::{
    check::Source,
    client::next_chunk,
    gzip::Inflater,
    population::{CONTROLLER, Form, Population},
};

/// How many pods of a reply are compared in full. The others are known by their UIDs.
const SAMPLE: usize = 50;
const INITIAL_EVENTS_END: &[u8] = b"k8s.io/initial-events-end";

/// What a reply must hold.
pub struct Expected<'a> {
    pub population: &'a Population,
    pub form: Form,
    pub revision: u64,
    pub pods: Vec<usize>,
    /// Whether a sample must have the generator's bytes.
    pub is_exact: bool,
    pub is_watch_list: bool,
}

/// All of an item but the first byte, before which a get or an event in JSON has the pod's kind.
pub fn bytes_of(population: &Population, pod: usize, form: Form, revision: u64) -> Vec<u8> {
    population.item(pod, form, revision).split_off(1)
}

impl Expected<'_> {
    /// The reply must be a hit. Returns its size as sent.
    pub async fn check(&self, reply: Response<Incoming>) -> Result<usize> {
        Source::Hit.check(reply.status(), reply.headers())?;
        let step = self.pods.len().div_ceil(SAMPLE);
        let needles = self
            .pods
            .iter()
            .enumerate()
            .map(|(place, &pod)| match place % step {
                0 if self.is_exact => bytes_of(self.population, pod, self.form, self.revision),
                _ => self.population.uid(pod).into(),
            });
        let mut scan =
            Scan::new(needles.chain(self.is_watch_list.then(|| INITIAL_EVENTS_END.to_vec())));
        let (mut inflater, mut body, mut size) =
            (Inflater::of(reply.headers()), reply.into_body(), 0);
        while !(self.is_watch_list && scan.wanted.is_none())
            && let Some(chunk) = next_chunk(&mut body).await?
        {
            size += chunk.len();
            scan.read(&inflater.inflate(chunk)?);
        }
        let missing = self
            .pods
            .get(scan.found)
            .map(|&pod| self.population.key(pod));
        scan.finish(self.pods.len())
            .context(missing.unwrap_or("after the last pod".into()))?;
        Ok(size)
    }
}

/// Finds byte strings one after the other, and counts pods, however the reply is cut into pieces.
struct Scan<I> {
    wanted: Option<Vec<u8>>,
    later: I,
    found: usize,
    pods: usize,
    /// What may be the start of the wanted bytes, and of a pod's mark.
    unsearched: Vec<u8>,
    uncounted: Vec<u8>,
}

fn keep_last(bytes: &mut Vec<u8>, count: usize) {
    bytes.drain(..bytes.len().saturating_sub(count));
}

impl<I: Iterator<Item = Vec<u8>>> Scan<I> {
    fn new(mut needles: I) -> Self {
        Self {
            wanted: needles.next(),
            later: needles,
            found: 0,
            pods: 0,
            unsearched: Vec::new(),
            uncounted: Vec::new(),
        }
    }

    fn read(&mut self, piece: &[u8]) {
        self.uncounted.extend_from_slice(piece);
        self.pods += memmem::find_iter(&self.uncounted, CONTROLLER).count();
        keep_last(&mut self.uncounted, CONTROLLER.len() - 1);

        self.unsearched.extend_from_slice(piece);
        let mut rest = &self.unsearched[..];
        while let Some(wanted) = &self.wanted
            && let Some(at) = memmem::find(rest, wanted)
        {
            rest = &rest[at + wanted.len()..];
            self.found += 1;
            self.wanted = self.later.next();
        }
        let kept = rest.len().min(self.wanted.as_ref().map_or(0, Vec::len));
        keep_last(&mut self.unsearched, kept);
    }

    fn finish(self, pods: usize) -> Result<()> {
        ensure!(
            self.wanted.is_none(),
            "it is missing, altered or out of order"
        );
        ensure!(self.pods == pods, "{} pods, not {pods}", self.pods);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_altered_swapped_or_extra_pod_is_noticed_wherever_the_reply_is_cut() {
        for (pods, is_right) in [
            ("one two", true),
            ("one", false),
            ("one twa", false),
            ("two one", false),
            ("one two two", false),
        ] {
            let reply: String = pods
                .split(' ')
                .flat_map(|it| ["[", it, "]", CONTROLLER])
                .collect();
            for size in 1..=reply.len() {
                let mut scan = Scan::new(["[one]", "[two]"].map(Vec::from).into_iter());
                reply
                    .as_bytes()
                    .chunks(size)
                    .for_each(|piece| scan.read(piece));
                assert_eq!(
                    scan.finish(2).is_ok(),
                    is_right,
                    "{pods} in pieces of {size}"
                );
            }
        }
    }
}
