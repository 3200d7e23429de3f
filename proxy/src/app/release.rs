//! `kubeveil release-namespaces`.

use std::fmt::Write;

use anyhow::ensure;

use crate::controllers::profiles::release_all;
use crate::upstream::{KubeconfigArgs, Upstream};

#[derive(clap::Args)]
pub struct Args {
    /// Only say which namespaces carry the finalizer
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    upstream: KubeconfigArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let upstream = Upstream::new(&args.upstream).await?;
    let outcomes = release_all(&upstream, args.dry_run).await?;
    let verb = if args.dry_run {
        "would release"
    } else {
        "released"
    };
    let (mut report, mut failures) = (String::new(), Vec::new());
    for (name, outcome) in &outcomes {
        match outcome {
            Ok(outside) if outside.is_empty() => writeln!(report, "{verb} {name}")?,
            Ok(outside) => writeln!(report, "{verb} {name}, leaving {}", outside.join(", "))?,
            Err(error) => failures.push(format!("{name}: {error}")),
        }
    }
    if outcomes.is_empty() {
        writeln!(report, "no namespace carries the token")?;
    }
    super::print(report)?;
    ensure!(
        failures.is_empty(),
        "cannot release {}",
        failures.join("; ")
    );
    Ok(())
}
