//! The report as Markdown.

use itertools::Itertools;

use super::{
    findings::{Goal, Outcome, Report, Row, Verdict, ratio},
    overload,
    server::Server,
    units::{MIB, figure, time},
};
use crate::stats::quantile;

fn times(value: f64) -> String {
    format!("{}×", figure(value))
}

fn cell<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}

fn table(head: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows = rows
        .map(|cells| format!("| {} |", cells.join(" | ")))
        .join("\n");
    if rows.is_empty() {
        return rows;
    }
    format!(
        "| {} |\n|{}\n{rows}",
        head.join(" | "),
        "---|".repeat(head.len())
    )
}

fn target(verdict: &Verdict) -> Vec<String> {
    let amount = |value| {
        format!("{} {}", figure(value), verdict.unit)
            .trim_end()
            .to_owned()
    };
    let goal = match verdict.goal {
        Goal::AtLeast(bound) => format!("≥ {}", amount(bound)),
        Goal::AtMost(bound) => format!("≤ {}", amount(bound)),
        Goal::Under(bound) => format!("< {}", amount(bound)),
    };
    let outcome = match verdict.outcome {
        Outcome::Met => "met",
        Outcome::Missed => "**missed**",
        Outcome::NotMeasured => "not measured",
    };
    vec![
        verdict.claim.clone(),
        cell(verdict.measured, amount),
        goal,
        outcome.to_owned(),
    ]
}

const MEASUREMENT_HEAD: [&str; 15] = [
    "Scenario",
    "Server",
    "Count",
    "CPU each",
    "of it upstream",
    "Saving",
    "Over floor",
    "Over baselines",
    "Most a second",
    "p50",
    "p99",
    "Latency samples",
    "Peak MiB",
    "Reply bytes",
    "Hits",
];

fn measurement(report: &Report, row: &Row) -> Vec<String> {
    let proxied = !matches!(row.server, Server::Apiserver | Server::Floor);
    let if_proxied = |value: Option<f64>| value.filter(|_| proxied);
    let baselines = report.over_baselines(&row.scenario, row.server);
    let rate = cell(row.paced_per_second, |rate| {
        format!(" at {}/s", figure(rate))
    });
    vec![
        row.scenario.clone(),
        row.server.to_string(),
        row.count.to_string(),
        cell(row.cpu_seconds, time),
        cell(if_proxied(row.upstream_cpu_seconds), time),
        cell(if_proxied(report.saving(&row.scenario, row.server)), times),
        cell(
            if_proxied(ratio(
                row.cpu_seconds,
                report.cpu(&row.scenario, Server::Floor),
            )),
            times,
        ),
        baselines.iter().map(|it| cell(it.1, times)).join(", "),
        cell(row.per_second, figure),
        cell(row.latency, |latency| time(latency.p50_seconds)),
        cell(row.latency, |latency| time(latency.p99_seconds)),
        cell(row.latency, |latency| format!("{}{rate}", latency.samples)),
        cell(row.peak_bytes, |bytes| figure(bytes as f64 / MIB)),
        cell(row.reply_bytes, |bytes| bytes.to_string()),
        cell(if_proxied(row.hit_share), |share| {
            format!("{:.0}%", share * 100.0)
        }),
    ]
}

/// A line for each measure, and a column for each server.
fn by_server(title: &str, cells: Vec<(&str, Server, String)>) -> String {
    let servers = cells.iter().map(|it| it.1).unique().collect_vec();
    let names = servers.iter().map(Server::to_string).collect_vec();
    let head = [title].into_iter().chain(names.iter().map(String::as_str));
    let lines = cells.iter().map(|it| it.0).unique().map(|what| {
        let line = servers.iter().map(|&server| {
            let found = cells.iter().find(|it| (it.0, it.1) == (what, server));
            cell(found, |it| it.2.clone())
        });
        [what.to_owned()].into_iter().chain(line).collect()
    });
    table(&head.collect_vec(), lines)
}

fn requests(report: &Report) -> String {
    let counts = report.requests.iter().sorted_by_key(|it| &it.what);
    let cells = counts.map(|it| (&*it.what, it.server, it.count.to_string()));
    by_server("Requests", cells.collect())
}

fn repeated(report: &Report) -> String {
    let measured = report.repeated.iter().filter(|it| !it.runs.is_empty());
    let cells = measured.map(|it| {
        let [least, median, most] = [0.0, 0.5, 1.0].map(|at| figure(quantile(it.runs.clone(), at)));
        let mut text = match it.runs.len() {
            1 => median,
            _ => format!("{median} ({least} to {most})"),
        };
        let mut all = report.repeated.iter();
        if let Some(new) =
            all.find(|new| new.what == it.what && it.server.is_baseline_of(new.server))
        {
            let over = quantile(new.runs.clone(), 0.5) / quantile(it.runs.clone(), 0.5);
            text += &cell(over.is_finite().then_some(over), |over| {
                format!("; kubeveil has {}", times(over))
            });
        }
        (&*it.what, it.server, text)
    });
    by_server(
        "Measure: of several runs, the median and the range",
        cells.collect(),
    )
}

pub fn render(report: &Report) -> String {
    let list = |lines: &[String]| lines.iter().map(|line| format!("- {line}")).join("\n");
    let setup = report
        .setup
        .iter()
        .map(|(what, value)| format!("- {what}: {}", value.as_str().unwrap_or_default()));
    let sections = [
        ("Setup", { setup }.join("\n")),
        ("Warnings", list(&report.warnings)),
        ("Faults", list(&report.faults)),
        (
            "Targets",
            table(
                &["Target", "Measured", "Goal", "Result"],
                report.targets.iter().map(target),
            ),
        ),
        (
            "Measurements",
            table(
                &MEASUREMENT_HEAD,
                report.rows.iter().map(|row| measurement(report, row)),
            ),
        ),
        ("Requests", requests(report)),
        ("Runs", repeated(report)),
        (
            "Overload",
            table(&overload::HEAD, report.overload.iter().map(overload::cells)),
        ),
        ("Notes", list(&report.notes)),
    ];
    let filled = sections.iter().filter(|(_, text)| !text.is_empty());
    filled
        .map(|(title, text)| format!("## {title}\n\n{text}\n"))
        .join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_has_one_column_however_its_counts_are_ordered() {
        let mut report = Report::default();
        for what in ["a", "b"] {
            report.count(what.into(), Server::Apiserver, 2);
            report.count(what.into(), Server::KUBEVEIL, 1);
        }
        assert!(requests(&report).ends_with("| a | 2 | 1 |\n| b | 2 | 1 |"));
    }
}
