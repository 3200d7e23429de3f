//! The proxy before an upstream that generates a million varied pods.

mod memory;
mod pauses;
mod queries;
mod reads;
mod scan;
mod upstream;

use anyhow::Result;
use clap::{Args, ValueEnum, builder::RangedU64ValueParser};
use kubeveil_local::ControlPlane;

use self::upstream::Upstream;
use crate::{
    arguments::name_of,
    population::{Form, MOST_PODS, Population, Samples, WORKLOADS},
    report::{Mode, Report},
    session::Session,
};

const PODS: usize = 1_000_000;
/// The most that Kubernetes supports in a cluster.
const SUPPORTED_PODS: usize = 150_000;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// How many pods are generated
    #[arg(long, default_value_t = PODS, value_parser = RangedU64ValueParser::<usize>::new().range(WORKLOADS as u64..=MOST_PODS as u64))]
    pods: usize,
    /// Parts to run, joined by commas [default: all]
    #[arg(long, value_delimiter = ',', value_name = "PARTS")]
    only: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Memory and CPU of a fill, in JSON and in protobuf
    Memory,
    /// CPU of reads and of a change, and the size of a gzipped WatchList
    Reads,
    /// A bystander's longest waits during index builds, a verification, a refill and a fill
    Pauses,
    /// A fill that cannot fit in cache.maxMemory
    TooLarge,
    /// 150,000 pods in JSON, protobuf and Tables, within the chart's cache.maxMemory
    AllForms,
}

fn describe(report: &mut Report, population: &Population) {
    let pods = population.all().len();
    let mean = |form| {
        population
            .all()
            .map(|pod| population.size(pod, form))
            .sum::<usize>()
            / pods
    };
    let (json, protobuf) = (mean(Form::Json), mean(Form::Protobuf));
    let text = format!(
        "{pods} pods of {WORKLOADS} workloads, {json} bytes in JSON and {protobuf} in protobuf on average"
    );
    report.describe("objects", text);
    if pods != PODS {
        report
            .warnings
            .push(format!("The targets are set for {PODS} pods."));
    }
}

pub async fn run(session: &mut Session, plane: &ControlPlane, options: &Options) -> Result<()> {
    let samples = Samples::create(session.loader()).await?;
    let mut upstream = Upstream::start(session, plane, &samples, options.pods).await?;
    describe(&mut session.report, &upstream.population);
    let chosen = |part: &&Part| options.only.is_empty() || options.only.contains(part);
    for &part in Part::value_variants().iter().filter(chosen) {
        if part == Part::AllForms && options.pods > SUPPORTED_PODS {
            upstream = Upstream::start(session, plane, &samples, SUPPORTED_PODS).await?;
        }
        // In `reads` they all run at once.
        let builds = if part == Part::Reads { 1 } else { usize::MAX };
        for server in session.builds(Mode::Default).into_iter().take(builds) {
            let what = format!("{} on {server}", name_of(&part));
            session.progress.say(&what);
            let outcome = match part {
                Part::Memory => memory::stores(session, &upstream, server).await,
                Part::Reads => reads::run(session, &upstream).await,
                Part::Pauses => pauses::run(session, &upstream, server).await,
                Part::TooLarge => memory::too_large(session, &upstream, server).await,
                Part::AllForms => memory::all_forms(session, &upstream, server).await,
            };
            session.survive(what, outcome);
        }
    }
    Ok(())
}
