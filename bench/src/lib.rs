//! Measures kubeveil beside kube-apiserver. The method is in `bench/README.md`.
//!
//! Each module is a layer, and uses only those that are listed after it here.

mod cli;

mod scenarios;

mod read;

mod counters;

mod session;

mod setup;

mod servers;

mod cluster;

mod generator;

mod floor;

mod https;

mod population;

pub mod synthetic;

mod changes;

mod agent;

mod watch;

mod load;

mod check;

mod dataset;

mod gzip;

mod client;

mod report;

mod meter;

mod cgroup;

mod process;

mod stats;

mod progress;

mod arguments;

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use clap::Parser;
use kubeveil_local::ControlPlane;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Builder;

use crate::{
    cgroup::Hierarchy,
    cli::{Cli, Command, Common, Compare, Soak, SoakPart},
    cluster::Cluster,
    progress::Progress,
    report::Report,
    scenarios::{
        Sizes,
        estimate::{self, AuditLog},
        everyday, fleet,
    },
    session::Session,
};

// The proxy's allocator, so that the floor is comparable with it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const KEPT_FILE: &str = "kept-control-plane.json";

/// Runs the command line.
pub fn main() -> Result<ExitCode> {
    let cli = Cli::parse();
    // Concurrent clients need more sockets than the usual soft limit allows. The servers inherit this.
    let files = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: files.maximum,
            ..files
        },
    )?;
    // The client keeps to one thread and leaves the other cores to the servers.
    let mut runtime = match cli.command {
        Some(Command::Floor(_) | Command::Generator(_)) => Builder::new_multi_thread(),
        _ => Builder::new_current_thread(),
    };
    let passed = runtime.enable_all().build()?.block_on(run(cli))?;
    Ok(if passed {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

async fn run(
    Cli {
        command,
        compare: options,
        common,
    }: Cli,
) -> Result<bool> {
    let publish = |report: &Report, name| {
        report
            .publish(&common.out, name)
            .map(|()| report.faults.is_empty())
    };
    let has_baselines = matches!(command, None | Some(Command::Fleet(_) | Command::Scale(_)));
    ensure!(
        has_baselines || common.baseline.is_empty(),
        "this command measures no --baseline"
    );
    match command {
        None => publish(&compare(options, &common).await?, "compare"),
        Some(Command::Fleet(options)) => {
            let (mut session, _plane) = own_cluster(&common, Vec::new()).await?;
            let outcome = fleet::run(&mut session, &options).await;
            session.survive("fleet", outcome);
            publish(&session.report, "fleet")
        }
        Some(Command::Scale(options)) => {
            let (mut session, plane) = own_cluster(&common, Vec::new()).await?;
            let outcome = scenarios::scale::run(&mut session, &plane, &options).await;
            session.survive("scale", outcome);
            publish(&session.report, "scale")
        }
        Some(Command::Everyday { pods, day, only }) => {
            let (mut session, plane) = loaded_cluster(Sizes { pods }, &common, Vec::new()).await?;
            let outcome = everyday::run(&mut session, &plane, day, only).await;
            session.survive("everyday", outcome);
            session.progress.say("done");
            publish(&session.report, "everyday")
        }
        Some(Command::Estimate(options)) => {
            publish(&estimate(&options, &common).await?, "estimate")
        }
        Some(Command::Keep { pods }) => keep(Sizes { pods }, &common).await.map(|()| true),
        Some(Command::Soak(options)) => {
            let report = soak(options, &common).await?;
            Ok(publish(&report, "soak")? && report.all_met())
        }
        Some(Command::Generator(options)) => generator::serve(options).await.map(|()| true),
        Some(Command::Floor(options)) => floor::serve(options).await.map(|()| true),
    }
}

async fn own_cluster(common: &Common, flags: Vec<String>) -> Result<(Session, ControlPlane)> {
    let (settings, progress) = (common.settings()?, Progress::start());
    let (cluster, plane) = Cluster::start(common.etcd.clone(), flags, &progress).await?;
    Ok((Session::open(cluster, settings, progress).await?, plane))
}

async fn loaded_cluster(
    sizes: Sizes,
    common: &Common,
    flags: Vec<String>,
) -> Result<(Session, ControlPlane)> {
    let (session, plane) = own_cluster(common, flags).await?;
    session
        .loader()
        .pods(sizes.pods, Some(sizes.nodes()))
        .await?;
    Ok((session, plane))
}

async fn compare(options: Compare, common: &Common) -> Result<Report> {
    let chosen = options.scenarios()?;
    let pods = options.pods.unwrap_or(Sizes::FULL);
    let attach =
        async |cluster| Session::open(cluster, common.settings()?, Progress::start()).await;
    let (mut session, _plane) = match options.kubeconfig {
        Some(kubeconfig) => (attach(Cluster::of_user(kubeconfig)).await?, None),
        None if options.kept => (
            attach(Cluster::kept(&common.out.join(KEPT_FILE))?).await?,
            None,
        ),
        None => {
            let (session, plane) = loaded_cluster(Sizes { pods }, common, Vec::new()).await?;
            (session, Some(plane))
        }
    };
    if options.load {
        let undo = format!("kubectl delete namespaces -l {}", dataset::HOME);
        session
            .progress
            .say(format_args!("loading your cluster; undo it with `{undo}`"));
        session.loader().pods(pods, None).await?;
    }
    session.calibrate().await?;
    scenarios::run(&mut session, &chosen).await?;
    session.progress.say("done");
    Ok(session.report)
}

/// Each kind of work loads a cluster of its own.
async fn estimate(options: &estimate::Options, common: &Common) -> Result<Report> {
    let log = AuditLog::new()?;
    let sizes = Sizes {
        pods: fleet::Options::SMALL.pods,
    };
    let (mut session, plane) = loaded_cluster(sizes, common, log.apiserver_flags()).await?;
    everyday::check_estimate(&mut session, &plane, sizes, &log).await?;
    drop(plane);

    let (report, log) = (session.report, AuditLog::new()?);
    let (mut session, _plane) = own_cluster(common, log.apiserver_flags()).await?;
    session.report = report;
    fleet::check_estimate(&mut session, &log).await?;
    log.time(&mut session, options).await?;
    Ok(session.report)
}

async fn soak(options: Soak, common: &Common) -> Result<Report> {
    let cases = options.cases()?;
    // Before any child is started, and so that a want of rights shows at once.
    let cgroups = options.memory_cap.then(Hierarchy::open).transpose()?;
    let (mut session, _plane) = own_cluster(common, Vec::new()).await?;
    if options.has(SoakPart::Churn) {
        let outcome = scenarios::soak::run(&mut session, options.objects, options.minutes).await;
        session.survive("soak", outcome);
    }
    if options.has(SoakPart::Flood) {
        let time = Duration::from_secs(options.case_seconds);
        let outcome = scenarios::flood::run(&mut session, time).await;
        session.survive("flood", outcome);
    }
    if !cases.is_empty() {
        let settings = scenarios::overload::Settings {
            time: Duration::from_secs(options.case_seconds),
            small_objects: options.selector_objects.max(options.objects),
            cgroups: cgroups.as_ref(),
        };
        let outcome = scenarios::overload::run(&mut session, &cases, &settings).await;
        session.survive("overload", outcome);
    }
    Ok(session.report)
}

async fn keep(sizes: Sizes, common: &Common) -> Result<()> {
    std::fs::create_dir_all(&common.out)?;
    let (session, _plane) = loaded_cluster(sizes, common, Vec::new()).await?;
    let file = common.out.join(KEPT_FILE);
    session.cluster.keep(&file)?;
    session.progress.say(format_args!(
        "ready for `bench/run --kept`, until Ctrl-C; KUBECONFIG={}",
        session.cluster.kubeconfig.display()
    ));
    tokio::signal::ctrl_c().await?;
    Ok(std::fs::remove_file(file)?)
}
