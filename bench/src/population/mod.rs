//! The pods of a large cluster. Each is stamped from its workload's sample whenever it is wanted.
//!
//! Pods are numbered in the order of their keys. They change in a fixed order, so the count of
//! changes so far, the *revision*, says all about their state.

mod manifest;
mod samples;
mod template;
mod workload;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use jiff::Timestamp;

pub use self::{
    samples::{CONTROLLER, Form, Samples},
    workload::{MOST_PODS, WORKLOADS},
};
use self::{
    template::{Assigned, Slot, Template, encoded_time},
    workload::{ALPHABET, Kind, Workload, write_digits},
};

/// The resourceVersion of revision 0. Pods that have not changed are within the half below it.
pub const FIRST_VERSION: u64 = 2_000_000_000;
const PODS_A_NODE: usize = 30;
const DECIMAL: &[u8] = b"0123456789";
const HOUR: i64 = 3600;

pub struct Population {
    workloads: Vec<Workload>,
    /// By workload, and then by form.
    templates: Vec<Vec<Template>>,
    sample_names: Vec<String>,
    starts: Vec<usize>,
    /// The order in which pods change, again and again. The last one never does.
    order: Vec<u32>,
    /// Each pod's place in `order`.
    turns: Vec<u32>,
    pub columns: String,
    time: i64,
}

/// The same numbers for the same arguments, and unrelated ones for any others.
fn random(slot: Slot, number: usize, salt: u64) -> Rng {
    let seed = Rng::with_seed((number as u64) << 8 | slot as u64).u64(..);
    Rng::with_seed(seed ^ Rng::with_seed(salt).u64(..))
}

fn write_hex(out: &mut [u8], rng: &mut Rng) {
    for part in out.chunks_mut(16) {
        let bits = rng.u64(..);
        for (place, digit) in part.iter_mut().enumerate() {
            *digit = b"0123456789abcdef"[(bits >> (4 * place)) as usize & 15];
        }
    }
}

/// Writes the last three parts of an address over the same of a placeholder.
fn write_octets(out: &mut [u8], mut number: u64) {
    for octet in out.chunks_mut(4).take(3) {
        write_digits(&mut octet[..3], 100 + number % 155, DECIMAL);
        number /= 155;
    }
}

impl Population {
    pub fn new(samples: &Samples, pods: usize) -> Result<Self> {
        ensure!(
            (WORKLOADS..=MOST_PODS).contains(&pods),
            "{pods} pods cannot be generated"
        );
        let workloads = Workload::all();
        let (mut templates, mut sample_names) = (Vec::new(), Vec::new());
        for (number, workload) in workloads.iter().enumerate() {
            let assigned = Assigned::of(samples.item(Form::JsonMetadata, number))?;
            ensure!(
                assigned.name.starts_with(&workload.name),
                "{} is out of order",
                assigned.name
            );
            let template = |form| {
                Template::new(samples.item(form, number), form, workload, &assigned)
                    .with_context(|| format!("the sample {} in {form:?}", assigned.name))
            };
            templates.push(Form::ALL.map(template).into_iter().collect::<Result<_>>()?);
            sample_names.push(assigned.name);
        }
        let mut order: Vec<_> = (0..pods as u32).collect();
        Rng::with_seed(0).shuffle(&mut order);
        let mut turns = vec![0; pods];
        for (turn, &pod) in order.iter().enumerate() {
            turns[pod as usize] = turn as u32;
        }
        Ok(Self {
            starts: Workload::starts(&workloads, pods),
            workloads,
            templates,
            sample_names,
            order,
            turns,
            columns: samples.columns.clone(),
            time: samples.time,
        })
    }

    pub fn all(&self) -> Range<usize> {
        0..self.order.len()
    }

    fn workload_of(&self, pod: usize) -> usize {
        self.starts.partition_point(|&start| start <= pod) - 1
    }

    /// The name and the pods of the workload whose size is nearest to `size`.
    pub fn workload_near(&self, size: usize) -> (&str, Range<usize>) {
        let pods = |it: usize| self.starts[it]..self.starts[it + 1];
        let nearest = (0..WORKLOADS).min_by_key(|&it| pods(it).len().abs_diff(size));
        let nearest = nearest.unwrap_or_default();
        (&self.workloads[nearest].name, pods(nearest))
    }

    pub fn has_namespace(&self, namespace: &str) -> bool {
        self.workloads.iter().any(|it| it.namespace == namespace)
    }

    /// The pod that the change to `revision` is made to.
    pub fn changed_at(&self, revision: u64) -> usize {
        self.order[(revision as usize - 1) % (self.order.len() - 1)] as usize
    }

    pub fn never_changed(&self) -> usize {
        self.order[self.order.len() - 1] as usize
    }

    fn version(&self, pod: usize, revision: u64) -> u64 {
        let (first, cycle) = (u64::from(self.turns[pod]) + 1, self.order.len() as u64 - 1);
        if first <= revision.min(cycle) {
            return FIRST_VERSION + revision - (revision - first) % cycle;
        }
        let step = FIRST_VERSION / 2 / (cycle + 1);
        FIRST_VERSION - first * step + random(Slot::Version, pod, 0).u64(..step)
    }

    pub fn node_number(&self, pod: usize) -> u64 {
        let node = random(Slot::Node, pod, 0).u64(..(self.order.len() / PODS_A_NODE) as u64);
        // A prime scatters the nodes over the addresses, and gives no two the same.
        node * 1_000_003 % 155u64.pow(3)
    }

    pub fn node(&self, pod: usize) -> String {
        self.text(Slot::Node, pod, manifest::NODE)
    }

    pub fn uid(&self, pod: usize) -> String {
        self.text(Slot::Uid, pod, &"-".repeat(36))
    }

    /// Its namespace and its name, with a slash between.
    pub fn key(&self, pod: usize) -> String {
        let number = self.workload_of(pod);
        let (workload, mut name) = (&self.workloads[number], self.sample_names[number].clone());
        if workload.has_ordinals() {
            let ordinal = self.text(Slot::Ordinal, pod, &manifest::ordinal(workload));
            name.replace_range(
                workload.name.len() + 1..workload.name.len() + 1 + ordinal.len(),
                &ordinal,
            );
        }
        if workload.kind != Kind::StatefulSet {
            name.replace_range(
                name.len() - manifest::SUFFIX.len()..,
                &self.text(Slot::Suffix, pod, manifest::SUFFIX),
            );
        }
        format!("{}/{name}", workload.namespace)
    }

    pub fn path(&self, pod: usize) -> String {
        format!(
            "/api/v1/namespaces/{}",
            self.key(pod).replace('/', "/pods/")
        )
    }

    pub fn find(&self, key: &str) -> Option<usize> {
        let Range { mut start, mut end } = self.all();
        while start < end {
            let middle = start.midpoint(end);
            match self.key(middle).as_str().cmp(key) {
                std::cmp::Ordering::Less => start = middle + 1,
                std::cmp::Ordering::Equal => return Some(middle),
                std::cmp::Ordering::Greater => end = middle,
            }
        }
        None
    }

    pub fn size(&self, pod: usize, form: Form) -> usize {
        self.templates[self.workload_of(pod)][form as usize]
            .bytes
            .len()
    }

    /// The pod as an item of a list.
    pub fn item(&self, pod: usize, form: Form, revision: u64) -> Vec<u8> {
        let workload = self.workload_of(pod);
        let template = &self.templates[workload][form as usize];
        let (mut bytes, version) = (template.bytes.clone(), self.version(pod, revision));

        // Pods are whole days and under 12 hours old, so no age ticks during a run.
        let days = random(Slot::Age, workload, 0).i64(10..95) + random(Slot::Age, pod, 1).i64(0..5);
        let created =
            self.time - days * 24 * HOUR - random(Slot::Created, pod, 0).i64(0..12 * HOUR);
        let started = created + random(Slot::Started, pod, 0).i64(1..60);
        let ready = started + random(Slot::Ready, pod, version).i64(1..120);
        let [created, started, ready] = [created, started, ready].map(|it| {
            encoded_time(
                Timestamp::from_second(it).unwrap_or_default(),
                form.encoding(),
            )
        });
        let mut containers = random(Slot::ContainerId, pod, version);
        for (slot, place) in &template.slots {
            let out = &mut bytes[place.clone()];
            match slot {
                Slot::Created => out.copy_from_slice(&created),
                Slot::Started => out.copy_from_slice(&started),
                Slot::Ready => out.copy_from_slice(&ready),
                Slot::Age => write_digits(&mut out[..2], days as u64, DECIMAL),
                Slot::Version => write_digits(out, version, DECIMAL),
                Slot::ContainerId => write_hex(out, &mut containers),
                _ => self.write_identity(*slot, pod, out),
            }
        }
        bytes
    }

    fn text(&self, slot: Slot, pod: usize, placeholder: &str) -> String {
        let mut bytes = placeholder.as_bytes().to_vec();
        self.write_identity(slot, pod, &mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Writes a value that no change alters over its placeholder.
    fn write_identity(&self, slot: Slot, pod: usize, out: &mut [u8]) {
        let mut rng = random(slot, pod, 0);
        let among_siblings = || {
            let workload = self.workload_of(pod);
            let (start, end) = (self.starts[workload], self.starts[workload + 1]);
            ((pod - start) as u64, (end - start) as u64)
        };
        match slot {
            Slot::Suffix => {
                // Random within its own stretch of all suffixes, so that names ascend.
                let (place, siblings) = among_siblings();
                let stretch = (ALPHABET.len() as u64).pow(out.len() as u32) / siblings;
                write_digits(out, place * stretch + rng.u64(..stretch), ALPHABET);
            }
            Slot::Ordinal => write_digits(
                out,
                10u64.pow(out.len() as u32 - 1) + among_siblings().0,
                DECIMAL,
            ),
            Slot::Uid => {
                write_hex(out, &mut rng);
                [out[8], out[13], out[14], out[18], out[23]] = *b"--4--";
                out[19] = b"89ab"[rng.usize(..4)];
            }
            Slot::VolumeSuffix => write_digits(out, rng.u64(..), ALPHABET),
            Slot::Node => write_octets(&mut out["ip-10-".len()..], self.node_number(pod)),
            Slot::HostIp => write_octets(&mut out["10.".len()..], self.node_number(pod)),
            Slot::PodIp => write_octets(&mut out["10.".len()..], rng.u64(..)),
            _ => unreachable!("{slot:?} is no part of a pod's identity"),
        }
    }
}
