//! `kubeveil top`: who loads the apiserver, summed over one or more proxies.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::bail;
use futures::future::join_all;
use http::uri::Authority;
use kubeveil_filters::config::rule_against;
use serde_json::{Value, json};

use super::replicas::Replicas;
use super::report::{
    Output, fetch, mebibytes, print_json, printable, remedy, rule_line, throttled_count,
};
use super::{print, table};
use crate::admin::{self, Freshness, Top};
use crate::server::CallerLoad;

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// The --admin-listen of the proxy to ask, on loopback; several are added up
    #[arg(long, value_name = "ADDR", default_value = admin::DEFAULT_ADDRESS, value_delimiter = ',')]
    admin_listen: Vec<Authority>,
    /// How to print the report; a table refreshes while it goes to a terminal
    #[arg(long, short, value_name = "FORMAT", default_value = "table")]
    output: Output,
    /// How many rows to show, up to 1000
    #[arg(long, value_name = "N", default_value = "20")]
    top: usize,
    #[command(flatten)]
    replicas: Replicas,
}

/// The sum of the proxies that answered, and why the others did not.
struct Sum {
    callers: Vec<CallerLoad>,
    freshness: Freshness,
    /// Those that answered.
    proxies: Vec<String>,
    failures: Vec<String>,
    taken: Instant,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut sum = args.gather().await?;
    if args.output == Output::Table && std::io::stdout().is_terminal() {
        let mut earlier = None;
        loop {
            let table = rows(&sum, earlier.as_ref(), args.top)?;
            print([CLEAR_SCREEN.as_bytes(), &table].concat())?;
            sum.warn();
            tokio::time::sleep(REFRESH).await;
            // It is needed most while the apiserver is too busy to answer.
            match args.gather().await {
                Ok(next) => earlier = Some(std::mem::replace(&mut sum, next)),
                Err(error) => sum.failures = vec![format!("the latest report: {error:#}")],
            }
        }
    }
    sum.warn();
    if args.output == Output::Table {
        return Ok(print(rows(&sum, None, args.top)?)?);
    }
    let callers = sum.callers.iter().take(args.top).map(|row| {
        let mut object = json!(row);
        object["advice"] = advice(row, sum.freshness).into();
        object["rule"] = rule(row).into();
        object
    });
    let mut report = json!(sum.freshness);
    report["callers"] = callers.collect();
    Ok(print_json(&report)?)
}

impl Sum {
    fn warn(&self) {
        for failure in &self.failures {
            eprintln!("kubeveil: left out: {}", printable(failure));
        }
    }
}

impl Args {
    async fn gather(&self) -> anyhow::Result<Sum> {
        let reports = match &self.replicas.namespace {
            Some(_) => self.replicas.ask(&self.admin_listen, "/top").await?,
            None => {
                let ask = async |it: &Authority| (it.to_string(), fetch::<Top>(it, "/top").await);
                join_all(self.admin_listen.iter().map(ask)).await
            }
        };
        let (mut proxies, mut answers, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for (proxy, report) in reports {
            match report {
                Ok(report) => {
                    proxies.push(proxy);
                    answers.push(report);
                }
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        let Some(first) = answers.first() else {
            bail!("{}", failures.join("; "));
        };
        Ok(Sum {
            freshness: first.freshness,
            callers: CallerLoad::merge(answers.into_iter().flat_map(|it| it.callers)),
            proxies,
            failures,
            taken: Instant::now(),
        })
    }
}

/// What would make hits of most of the row's forwarded requests. `None` if it has none.
fn advice(row: &CallerLoad, freshness: Freshness) -> Option<String> {
    Some(match row.reasons.iter().max_by_key(|(_, reads)| **reads) {
        _ if row.forwarded == 0 => return None,
        Some((reason, _)) if row.resource == "discovery" && reason == "filling" => {
            "nothing; this fetched the document for the cache".to_owned()
        }
        Some((reason, _)) => remedy(reason, &row.resource, &freshness)
            .unwrap_or_else(|| format!("nothing; the reason is {reason}")),
        None if matches!(&*row.verb, "get" | "list" | "watch") => return None,
        None => "nothing; only reads are cached".to_owned(),
    })
}

/// The rule of `limits.forwarded` that would hold the row's requests, if any reach the apiserver.
fn rule(row: &CallerLoad) -> Option<Value> {
    let user = row.user.as_ref()?;
    rule_against(user, &row.verb, &row.resource).filter(|_| row.forwarded + row.throttled > 0)
}

/// With an `earlier` sum of the same proxies, the rows that have cost most since then come first,
/// and each has the rate at which it is being forwarded.
fn rows(sum: &Sum, earlier: Option<&Sum>, count: usize) -> anyhow::Result<Vec<u8>> {
    let earlier = earlier.filter(|it| it.proxies == sum.proxies);
    let before: HashMap<_, _> = earlier
        .iter()
        .flat_map(|it| &it.callers)
        .map(|it| (it.key(), (it.forwarded, it.upstream_seconds)))
        .collect();
    let growth = |row: &CallerLoad| {
        let (forwarded, seconds) = before.get(&row.key()).copied().unwrap_or_default();
        (
            row.forwarded.saturating_sub(forwarded),
            (row.upstream_seconds - seconds).max(0.0),
        )
    };
    let mut rows: Vec<_> = sum.callers.iter().map(|row| (row, growth(row))).collect();
    rows.sort_by(|(_, a), (_, b)| b.1.total_cmp(&a.1));
    let costliest = rows.first().and_then(|(row, _)| rule(row));
    let rows = rows.into_iter().take(count).map(|(row, (more, _))| {
        let seconds = earlier.map(|it| (sum.taken - it.taken).as_secs_f64());
        let rate = seconds.map(|it| format!(" (+{:.0}/s)", more as f64 / it));
        let bytes = match row.bytes < 1 << 20 {
            true => format!("{}Ki", row.bytes.div_ceil(1 << 10)),
            false => mebibytes(row.bytes as usize),
        };
        format!(
            "{}\t{}\t{}\t{}\t{}\t{}{}\t{}\t{bytes}\t{:.2}s\t{}",
            printable(row.user.as_deref().unwrap_or("")),
            printable(&row.agent),
            row.verb,
            row.resource,
            row.hits,
            row.forwarded,
            rate.unwrap_or_default(),
            throttled_count(row),
            row.upstream_seconds,
            advice(row, sum.freshness).unwrap_or_else(|| "-".to_owned()),
        )
    });
    let heading =
        "USER\tAGENT\tVERB\tRESOURCE\tHITS\tFORWARDED\tTHROTTLED\tBYTES\tUPSTREAM\tFOR A HIT";
    let mut text = table(std::iter::once(heading.to_owned()).chain(rows))?;
    if let Some(rule) = costliest {
        let hint = "To hold the first row, add this to limits.forwarded:";
        text.extend(format!("\n{hint}\n{}\n", rule_line(&rule)).bytes());
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(proxies: &[&str], taken: Instant, forwarded: [u64; 2]) -> Sum {
        let row = |(user, forwarded): (&str, u64)| CallerLoad {
            user: Some(user.to_owned()),
            forwarded,
            upstream_seconds: forwarded as f64,
            reasons: [("unproven".to_owned(), forwarded)].into(),
            ..CallerLoad::default()
        };
        Sum {
            callers: ["steady", "sudden"]
                .into_iter()
                .zip(forwarded)
                .map(row)
                .collect(),
            freshness: Freshness::default(),
            proxies: proxies.iter().map(|it| (*it).to_owned()).collect(),
            failures: Vec::new(),
            taken,
        }
    }

    fn first_row(sum: &Sum, earlier: Option<&Sum>) -> String {
        let table = String::from_utf8(rows(sum, earlier, 1).unwrap()).unwrap();
        table.lines().nth(1).unwrap().to_owned()
    }

    #[test]
    fn a_refresh_shows_who_costs_most_now_unless_other_proxies_answered() {
        let start = Instant::now();
        let later = sum(&["a", "b"], start + REFRESH, [1002, 20]);
        let row = first_row(&later, Some(&sum(&["a", "b"], start, [1000, 0])));
        assert!(
            row.starts_with("sudden") && row.contains("20 (+10/s)"),
            "{row}"
        );
        let row = first_row(&later, Some(&sum(&["a"], start, [10, 0])));
        assert!(row.starts_with("steady") && !row.contains("/s)"), "{row}");
    }

    #[test]
    fn no_setting_is_advised_that_is_in_force() {
        let mut sum = sum(&["a"], Instant::now(), [1, 0]);
        assert!(first_row(&sum, None).contains("set cache.maxStaleness"));
        sum.freshness.max_staleness_seconds = 5.0;
        assert!(first_row(&sum, None).ends_with("nothing; the reason is unproven"));
    }

    #[test]
    fn the_rule_that_is_printed_is_valid_and_holds_that_user_alone() {
        for user in [
            "system:serviceaccount:logging:agent",
            "https://idp/#a*b {c}",
            "名前",
        ] {
            let mut sum = sum(&["a"], Instant::now(), [9, 0]);
            let row = &mut sum.callers[0];
            (row.user, row.verb, row.resource) =
                (Some(user.into()), "list".into(), "secrets".into());
            let text = String::from_utf8(rows(&sum, None, 1).unwrap()).unwrap();
            let file = format!("limits:\n  forwarded:\n  {}", text.lines().last().unwrap());
            let config = kubeveil_filters::config::Config::parse(file.as_bytes()).unwrap();
            let rule = &config.limits.forwarded[0];
            assert!(rule.matches_request("", "list", "secrets") && rule.matches_user(Some(user)));
            assert!(!rule.matches_user(Some("https://idp/#axb c")));
        }
    }

    #[test]
    fn no_preload_is_advised_for_discovery() {
        let mut sum = sum(&["a"], Instant::now(), [1, 0]);
        sum.callers[0].resource = "discovery".to_owned();
        sum.callers[0].reasons = [("filling".to_owned(), 1)].into();
        assert!(first_row(&sum, None).ends_with("fetched the document for the cache"));
    }
}
