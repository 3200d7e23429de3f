//! What Linux says about a running process.

use std::{collections::HashMap, fs, time::Duration};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Process(pub u32);

/// A reading of a process's CPU clocks.
pub struct CpuClock {
    /// Nanoseconds by thread id. Exact, but a thread takes its count with it when it ends.
    threads: HashMap<String, u64>,
    /// The whole process, ended threads included, in ticks of usually 10 ms.
    ticks: u64,
}

impl CpuClock {
    pub fn since(&self, earlier: &Self) -> Duration {
        let exact = self.threads.iter().map(|(id, now)| {
            now.saturating_sub(earlier.threads.get(id).copied().unwrap_or_default())
        });
        // User and system time are each rounded, so this is a lower bound. It is the larger
        // only when threads that did work have ended.
        let ticks = self.ticks.saturating_sub(earlier.ticks + 2);
        let coarse = ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second());
        Duration::from_nanos(exact.sum::<u64>().max(coarse))
    }
}

impl Process {
    fn read(self, file: &str) -> Result<String> {
        let path = format!("/proc/{}/{file}", self.0);
        fs::read_to_string(&path).with_context(|| format!("reading {path}; has the process ended?"))
    }

    pub fn cpu(self) -> Result<CpuClock> {
        let ticks = parse_ticks(&self.read("stat")?).context("no CPU time in /proc/PID/stat")?;
        let mut threads = HashMap::new();
        for thread in fs::read_dir(format!("/proc/{}/task", self.0))? {
            let id = thread?.file_name().to_string_lossy().into_owned();
            // A thread may end between the listing and the read.
            if let Ok(line) = self.read(&format!("task/{id}/schedstat")) {
                threads.insert(id, line.split(' ').next().unwrap_or_default().parse()?);
            }
        }
        Ok(CpuClock { threads, ticks })
    }

    /// To sockets and files alike.
    pub fn written_bytes(self) -> Result<u64> {
        let counters = self.read("io")?;
        let written = counters.lines().find_map(|it| it.strip_prefix("wchar: "));
        Ok(written.context("no wchar in /proc/PID/io")?.parse()?)
    }

    pub fn resident_bytes(self) -> Result<u64> {
        self.status_bytes("VmRSS:")
    }

    /// The highest resident size since [`Self::reset_peak`].
    pub fn peak_bytes(self) -> Result<u64> {
        self.status_bytes("VmHWM:")
    }

    pub fn reset_peak(self) -> Result<()> {
        fs::write(format!("/proc/{}/clear_refs", self.0), "5").context("resetting peak memory")
    }

    pub fn sockets(self) -> Result<usize> {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.0))?;
        let links = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        Ok(links
            .filter(|link| link.to_string_lossy().starts_with("socket:"))
            .count())
    }

    fn status_bytes(self, key: &str) -> Result<u64> {
        kibibytes(&self.read("status")?, key)
            .with_context(|| format!("no {key} in /proc/PID/status"))
    }
}

/// The bytes that a line such as `VmRSS:  12 kB` stands for.
pub fn kibibytes(text: &str, key: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

fn parse_ticks(stat: &str) -> Option<u64> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    Some(fields.next()?.parse::<u64>().ok()? + fields.next()?.parse::<u64>().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock(threads: &[(&str, u64)], ticks: u64) -> CpuClock {
        CpuClock {
            threads: threads
                .iter()
                .map(|&(id, ns)| (id.to_owned(), ns))
                .collect(),
            ticks,
        }
    }

    #[test]
    fn cpu_is_exact_while_threads_come_and_go() {
        let before = clock(&[("1", 1_000), ("2", 9_000_000)], 7);
        let after = clock(&[("1", 31_000), ("3", 500)], 9);
        assert_eq!(after.since(&before), Duration::from_nanos(30_500));
    }

    #[test]
    fn the_work_of_an_ended_thread_still_counts() {
        let second = rustix::param::clock_ticks_per_second();
        let spent = clock(&[("1", 10)], second + 2).since(&clock(&[("1", 0)], 0));
        assert_eq!(spent, Duration::from_secs(1));
    }

    #[test]
    fn a_process_name_may_hold_spaces_and_brackets() {
        assert_eq!(
            parse_ticks("9 (a) b) S 1 2 3 4 5 6 7 8 9 10 200 30 4 5"),
            Some(230)
        );
    }
}
