//! Turns the runs into figures with their spread, and verdicts.

use super::{Case, FEW, NAME, agent::POLL_INTERVAL};
use crate::{
    cli::Fleet,
    meter::Cost,
    report::{Goal, MIB, Report, Server},
    servers::MAX_STALENESS,
    stats::median,
};

/// A run that takes this much longer than planned had the machine at its limit.
const OVERRUN: f64 = 1.2;

/// All that one run cost, the rollout's writes included.
pub struct Measured {
    pub case: Case,
    pub requests: f64,
    pub standing_per_second: f64,
    pub sent_bytes: f64,
    pub cost: Cost,
    /// Its length over the planned one.
    pub overrun: f64,
}

type Measure = fn(&Measured) -> f64;

const REQUESTS: Measure = |it| it.requests;
const STANDING: Measure = |it| it.standing_per_second;
const CPU: Measure = |it| it.cost.total();
const MEASURES: [(&str, Measure); 6] = [
    ("Requests at the apiserver", REQUESTS),
    ("Requests a second while the fleet stands", STANDING),
    ("MiB that the apiserver sent", |it| it.sent_bytes / MIB),
    ("CPU seconds of apiserver and etcd", |it| it.cost.upstream),
    ("CPU seconds of the proxy", |it| it.cost.front),
    ("CPU seconds in all", CPU),
];

/// For each round, what `case` cost beyond that round's run without agents.
fn net(rounds: &[Vec<Measured>], case: Case, measure: Measure) -> Vec<f64> {
    let of_round = |round: &Vec<Measured>| {
        let with = round.iter().find(|it| it.case == case)?;
        let without = round.iter().find(|it| it.case.agents == 0)?;
        Some(measure(with) - measure(without))
    };
    rounds.iter().filter_map(of_round).collect()
}

pub fn record(report: &mut Report, rounds: &[Vec<Measured>], options: &Fleet) {
    let &Fleet {
        pods,
        agents,
        phase,
        ..
    } = options;
    let bounded = Server::KubeveilMaxStaleness;
    report.note(
        NAME,
        format_args!(
            "{agents} agents among {pods} pods start over {phase:?}, stand for as long, and are \
             rolled out over twice that; each holds a WatchList and makes two gets every \
             {POLL_INTERVAL:?}; {bounded} has `cache.maxStaleness: {MAX_STALENESS}` and no etcd"
        ),
    );
    report.note(
        NAME,
        "each figure is less that of the same round's run without agents",
    );
    let whole = |server| Case { server, agents };
    let few = Case {
        server: bounded,
        agents: FEW,
    };
    for (what, measure) in MEASURES {
        for server in [Server::Apiserver, bounded, Server::KubeveilEtcd] {
            report.repeat(what.to_owned(), server, net(rounds, whole(server), measure));
        }
    }
    let what = format!("Requests a second while {FEW} agents stand");
    report.repeat(what, bounded, net(rounds, few, STANDING));
    let all = || rounds.iter().flatten();
    let alone = all().filter(|it| it.case.agents == 0).map(CPU).collect();
    let what = "CPU seconds of the run without agents".to_owned();
    report.repeat(what, Server::Apiserver, alone);
    for late in all().filter(|it| it.overrun > OVERRUN) {
        report.warnings.push(format!(
            "A run on {} took {:.1} times as long as planned. A longer --phase eases the load.",
            late.case.server, late.overrun
        ));
    }

    // A cost that is lost in the noise would pass for any saving.
    let typical = |case, measure| Some(median(net(rounds, case, measure))).filter(|it| *it > 0.0);
    let share = |measure| {
        Some(typical(whole(bounded), measure)? / typical(whole(Server::Apiserver), measure)?)
    };
    let claim = |what: &str| format!("`{NAME}`: {what} with {bounded}");
    let requests = share(REQUESTS).map(|it| 100.0 * it);
    report.judge(
        claim("requests, of those direct,"),
        requests,
        "%",
        Goal::AtMost(2.0),
    );
    for case in [few, whole(bounded)]
        .into_iter()
        .filter(|it| it.agents <= agents)
    {
        let what = format!("standing requests of {} agents", case.agents);
        report.judge(
            claim(&what),
            typical(case, STANDING),
            "a second",
            Goal::AtMost(4.0),
        );
    }
    report.judge(
        claim("less CPU"),
        share(CPU).map(f64::recip),
        "×",
        Goal::AtLeast(15.0),
    );
}
