//! `kubeveil status`: a running proxy's report, as tables or JSON.

use std::iter::once;

use super::mode::Mode;
use super::report::{Output, fetch, mebibytes, printable, remedy};
use super::{print, table};
use crate::admin::{self, Report};

#[derive(clap::Args)]
pub struct Args {
    /// The --admin-listen of the proxy to ask, on loopback
    #[arg(long, value_name = "ADDR", default_value = admin::DEFAULT_ADDRESS)]
    admin_listen: http::uri::Authority,
    /// How to print the report
    #[arg(long, short, value_name = "FORMAT", default_value = "table")]
    output: Output,
    /// How many reasons and callers to show, up to 100
    #[arg(long, value_name = "N", default_value = "10")]
    top: usize,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut report: Report = fetch(&args.admin_listen, "/status").await?;
    report.reasons.truncate(args.top);
    report.callers.truncate(args.top);
    match args.output {
        Output::Json => print(serde_json::to_string_pretty(&report)? + "\n")?,
        Output::Table => print(tables(&report)?)?,
    }
    Ok(())
}

fn summary(report: &Report) -> impl Iterator<Item = String> {
    let (reads, used) = (&report.reads, report.stores.iter().map(|it| it.bytes).sum());
    let rate = reads
        .hit_rate
        .map_or("-".to_owned(), |rate| format!("{:.1}%", rate * 100.0));
    let mode = Mode::from(report.freshness);
    let remedies: Vec<_> = (report.reasons.iter())
        .filter(|it| matches!(&*it.reason, "proxy-forbidden" | "max-memory" | "max-stores"))
        .filter_map(|it| remedy(&it.reason, &it.resource, &mode))
        .collect();
    let rejection = (report
        .config_error
        .iter()
        .flat_map(|it| it.lines())
        .enumerate())
    .map(|(number, line)| match number {
        0 => format!(
            "Configuration:\trejected, and the older rules apply: {}",
            printable(line)
        ),
        _ => format!("\t{}", printable(line)),
    });
    let advice = mode.advice().into_iter().chain(remedies);
    let freshness = mode.freshness();
    [
        format!(
            "Proxy:\tkubeveil {} in front of {}",
            report.version, report.upstream
        ),
        format!(
            "Ready:\t{}",
            report
                .unready_cause
                .as_ref()
                .map_or("yes".into(), |why| format!("no, {}", printable(why)))
        ),
        format!("Freshness:\t{freshness}"),
        format!(
            "Memory:\t{} of {}",
            mebibytes(used),
            mebibytes(report.max_memory_bytes)
        ),
        format!(
            "Hit rate:\t{rate} ({} hits, {} forwarded)",
            reads.hits, reads.forwarded
        ),
    ]
    .into_iter()
    .chain(rejection)
    .chain((report.unmatched_rules.iter()).map(|it| format!("Unmatched rule:\t{}", printable(it))))
    .chain(advice.map(|it| format!("For more hits:\t{it}")))
}

fn tables(report: &Report) -> anyhow::Result<Vec<u8>> {
    let stores = report.stores.iter().map(|it| {
        let scope = if it.namespace.is_empty() { "" } else { " in " };
        let name = printable(&format!(
            "{}/{}{scope}{}",
            it.resource, it.version, it.namespace
        ));
        let cause = it
            .cause
            .as_ref()
            .map(|cause| format!(": {}", printable(cause)));
        format!(
            "{name}\t{}\t{}\t{}\t{}\t{:.1}s\t{}\t{}{}",
            it.representation,
            it.objects,
            mebibytes(it.bytes),
            it.watchers,
            it.lag_seconds,
            (it.proof_age_seconds).map_or("-".into(), |it| format!("{it:.1}s ago")),
            it.state,
            cause.unwrap_or_default(),
        )
    });
    let reasons = (report.reasons.iter()).map(|it| {
        format!(
            "{}\t{}\t{}\t{}",
            it.reads, it.resource, it.reason, it.meaning
        )
    });
    let callers = report.callers.iter().map(|it| {
        let (user, agent) = (
            printable(it.user.as_deref().unwrap_or("")),
            printable(&it.agent),
        );
        let address = it.address.map(|it| it.to_string()).unwrap_or_default();
        format!(
            "{}\t{}\t{}\t{user}\t{agent}\t{address}",
            it.reads, it.resource, it.reason
        )
    });
    let heading = |text: &str| once(text.to_owned());
    let tables = [
        table(summary(report))?,
        table(heading("STORE\tFORM\tOBJECTS\tMEMORY\tWATCHERS\tLAG\tPROVEN\tSTATE").chain(stores))?,
        table(heading("FORWARDED\tRESOURCE\tREASON\tMEANING").chain(reasons))?,
        table(heading("FORWARDED\tRESOURCE\tREASON\tUSER\tAGENT\tFROM").chain(callers))?,
    ];
    Ok(tables.join(&b'\n'))
}
