//! What a run found, and whether that meets the targets.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{overload::Overload, server::Server};
use crate::{
    meter::{Cost, Usage},
    stats::Latency,
};

/// One server doing one kind of work. CPU is for one unit of that work.
#[derive(Debug, Serialize)]
pub struct Row {
    pub scenario: String,
    pub server: Server,
    pub count: usize,
    pub cpu_seconds: Option<f64>,
    /// The part of `cpu_seconds` spent in kube-apiserver and etcd.
    pub upstream_cpu_seconds: Option<f64>,
    pub per_second: Option<f64>,
    /// The arrival rate at which `latency` was taken.
    pub paced_per_second: Option<f64>,
    pub latency: Option<Latency>,
    pub peak_bytes: Option<u64>,
    pub reply_bytes: Option<usize>,
    pub hit_share: Option<f64>,
    /// For reads that start together, the time until the last is answered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_answer_seconds: Option<f64>,
}

impl Row {
    pub fn new(scenario: &str, server: Server, count: usize, usage: Option<Usage>) -> Self {
        let cost = usage
            .and_then(|usage| usage.cost)
            .map(|cost| cost.at_least_zero().per(count));
        Self {
            scenario: scenario.to_owned(),
            server,
            count,
            cpu_seconds: cost.map(Cost::total),
            upstream_cpu_seconds: cost.map(|cost| cost.upstream),
            per_second: None,
            paced_per_second: None,
            latency: None,
            peak_bytes: usage.and_then(|usage| usage.peak_bytes),
            reply_bytes: None,
            hit_share: None,
            last_answer_seconds: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Met,
    Missed,
    NotMeasured,
}

impl Goal {
    fn judge(self, measured: Option<f64>) -> Outcome {
        let Some(value) = measured.filter(|value| value.is_finite()) else {
            return Outcome::NotMeasured;
        };
        let met = match self {
            Self::AtLeast(bound) => value >= bound,
            Self::AtMost(bound) => value <= bound,
            Self::Under(bound) => value < bound,
        };
        if met { Outcome::Met } else { Outcome::Missed }
    }
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub claim: String,
    pub measured: Option<f64>,
    pub unit: &'static str,
    pub goal: Goal,
    pub outcome: Outcome,
}

/// How many requests of one kind there were, with one server.
#[derive(Debug, Serialize)]
pub struct Count {
    pub what: String,
    pub server: Server,
    pub count: u64,
}

/// One measure with one server, in each of several runs.
#[derive(Debug, Serialize)]
pub struct Repeated {
    pub what: String,
    pub server: Server,
    pub runs: Vec<f64>,
}

#[derive(Default, Serialize)]
pub struct Report {
    /// Hardware, versions and settings.
    pub setup: serde_json::Map<String, serde_json::Value>,
    /// Reasons to distrust the figures.
    pub warnings: Vec<String>,
    /// Wrong replies and other errors. Each voids the measurement that it happened in.
    pub faults: Vec<String>,
    pub targets: Vec<Verdict>,
    pub rows: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub requests: Vec<Count>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub repeated: Vec<Repeated>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub overload: Vec<Overload>,
    pub notes: Vec<String>,
}

pub fn ratio(over: Option<f64>, under: Option<f64>) -> Option<f64> {
    Some(over? / under?)
}

impl Report {
    pub fn describe(&mut self, what: &str, value: impl ToString) {
        self.setup.insert(what.to_owned(), value.to_string().into());
    }

    pub fn note(&mut self, scenario: &str, text: impl std::fmt::Display) {
        self.notes.push(format!("`{scenario}`: {text}"));
    }

    pub fn count(&mut self, what: String, server: Server, count: u64) {
        self.requests.push(Count {
            what,
            server,
            count,
        });
    }

    pub fn repeat(&mut self, what: String, server: Server, runs: Vec<f64>) {
        self.repeated.push(Repeated { what, server, runs });
    }

    /// A measure that is taken once. Only the build under test is held to its goal.
    pub fn figure(&mut self, what: String, server: Server, value: f64, goal: Option<Goal>) {
        if let Some(goal) = goal.filter(|_| server == Server::KUBEVEIL) {
            self.judge(&what, Some(value), "", goal);
        }
        self.repeat(what, server, vec![value]);
    }

    pub fn row(&self, scenario: &str, server: Server) -> Option<&Row> {
        self.rows
            .iter()
            .find(|row| row.scenario == scenario && row.server == server)
    }

    /// Passes on a row of events, unless they held fewer bytes than the apiserver's.
    pub fn no_shorter_than_direct(&self, row: Row) -> Result<Row> {
        let direct = self.row(&row.scenario, Server::Apiserver);
        if let (Some(size), Some(whole)) = (row.reply_bytes, direct.and_then(|row| row.reply_bytes))
        {
            ensure!(
                size >= whole,
                "{size} bytes, but the apiserver sent {whole}"
            );
        }
        Ok(row)
    }

    pub fn cpu(&self, scenario: &str, server: Server) -> Option<f64> {
        self.row(scenario, server)?.cpu_seconds
    }

    /// The apiserver's CPU over this server's.
    pub fn saving(&self, scenario: &str, server: Server) -> Option<f64> {
        ratio(
            self.cpu(scenario, Server::Apiserver),
            self.cpu(scenario, server),
        )
    }

    /// This server's CPU over that of each of its baselines.
    pub(super) fn over_baselines(
        &self,
        scenario: &str,
        server: Server,
    ) -> Vec<(Server, Option<f64>)> {
        let rows = self.rows.iter().filter(|row| row.scenario == scenario);
        let baselines = rows.filter(|row| row.server.is_baseline_of(server));
        let over = |row: &Row| ratio(self.cpu(scenario, server), row.cpu_seconds);
        baselines.map(|row| (row.server, over(row))).collect()
    }

    pub fn judge_over_baselines(&mut self, scenario: &str, times: f64) {
        for (baseline, over) in self.over_baselines(scenario, Server::KUBEVEIL) {
            let claim = format!("`{scenario}`: CPU over that of {baseline}");
            self.judge(claim, over, "×", Goal::AtMost(times));
        }
    }

    pub fn judge_over_floor(&mut self, scenario: &str, times: f64) {
        let [proxy, floor] = [Server::KUBEVEIL, Server::Floor].map(|it| self.cpu(scenario, it));
        let claim = format!("`{scenario}`: CPU over that of the floor");
        self.judge(claim, ratio(proxy, floor), "×", Goal::AtMost(times));
    }

    pub fn judge(
        &mut self,
        claim: impl Into<String>,
        measured: Option<f64>,
        unit: &'static str,
        goal: Goal,
    ) {
        let outcome = goal.judge(measured);
        self.targets.push(Verdict {
            claim: claim.into(),
            measured,
            unit,
            goal,
            outcome,
        });
    }

    pub fn judge_saving(&mut self, scenario: &str, server: Server, times: f64) {
        let claim = format!("`{scenario}`: less CPU with {server}");
        self.judge(
            claim,
            self.saving(scenario, server),
            "×",
            Goal::AtLeast(times),
        );
    }

    pub fn all_met(&self) -> bool {
        self.targets
            .iter()
            .all(|verdict| verdict.outcome == Outcome::Met)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::server::Mode;

    fn row(server: Server, count: usize, front: f64, upstream: f64) -> Row {
        let usage = Usage {
            cost: Some(Cost { front, upstream }),
            peak_bytes: None,
        };
        Row::new("get", server, count, Some(usage))
    }

    #[test]
    fn a_saving_counts_what_the_proxy_causes_upstream() {
        let rows = vec![
            row(Server::Apiserver, 4, 0.0, 8.0),
            row(Server::KUBEVEIL, 16, 1.0, 3.0),
        ];
        let mut report = Report {
            rows,
            ..Report::default()
        };
        report.judge_saving("get", Server::KUBEVEIL, 8.0);
        report.judge_saving("get", Server::KUBEVEIL, 8.1);
        report.judge_saving("get", Server::WITH_ETCD, 1.0);
        let outcomes: Vec<_> = report
            .targets
            .iter()
            .map(|verdict| verdict.outcome)
            .collect();
        assert_eq!(
            outcomes,
            [Outcome::Met, Outcome::Missed, Outcome::NotMeasured]
        );
    }

    #[test]
    fn a_build_is_set_against_each_baseline_of_its_own_mode() {
        let baseline = |build, mode| Server::Proxy { build, mode };
        let rows = vec![
            row(Server::KUBEVEIL, 1, 6.0, 0.0),
            row(baseline(1, Mode::Default), 1, 4.0, 0.0),
            row(baseline(1, Mode::Etcd), 1, 1.0, 0.0),
            row(baseline(2, Mode::Default), 1, 12.0, 0.0),
        ];
        let mut report = Report {
            rows,
            ..Report::default()
        };
        report.judge_over_baselines("get", 1.2);
        let verdicts: Vec<_> = report
            .targets
            .iter()
            .map(|it| (it.measured, it.outcome))
            .collect();
        assert_eq!(
            verdicts,
            [(Some(1.5), Outcome::Missed), (Some(0.5), Outcome::Met)]
        );
    }

    #[test]
    fn events_that_lost_bytes_void_their_row() {
        let sized = |server, size| Row {
            reply_bytes: Some(size),
            ..row(server, 1, 0.0, 0.0)
        };
        let report = Report {
            rows: vec![sized(Server::Apiserver, 100)],
            ..Report::default()
        };
        assert!(
            report
                .no_shorter_than_direct(sized(Server::KUBEVEIL, 100))
                .is_ok()
        );
        assert!(
            report
                .no_shorter_than_direct(sized(Server::KUBEVEIL, 99))
                .is_err()
        );
    }

    #[test]
    fn a_division_by_zero_meets_no_goal() {
        assert_eq!(
            Goal::AtLeast(1.0).judge(ratio(Some(1.0), Some(0.0))),
            Outcome::NotMeasured
        );
    }
}
