//! The kinds of work that are measured, and the order in which they run.

mod delay;
pub mod everyday;
mod fanout;
pub mod fleet;
pub mod flood;
mod follow;
mod gzip_list;
mod idle_watch;
mod kubectl;
pub mod overload;
mod quiet_readers;
mod reads;
pub mod scale;
pub mod soak;
mod spread;
mod subjects;
mod webhooks;

use anyhow::Result;
use clap::ValueEnum;
use kubeveil_cache::wire::Encoding;

use self::subjects::Subjects;
use crate::{report::Report, session::Session};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Scenario {
    /// Every pod, JSON
    ListJson,
    /// Every pod, protobuf
    ListProtobuf,
    /// One node's pods, protobuf
    Node,
    /// A label query that returns 20 pods
    Label,
    /// The same with resourceVersion unset
    LabelFresh,
    /// The same pods by a field.kubeveil.io key (runs `label` too)
    DerivedField,
    /// The same pods by a configured derived label (runs `label` too)
    DerivedRule,
    /// A get at resourceVersion=0
    Get,
    /// A get with resourceVersion unset, 32 at once
    GetFresh,
    /// A get of each pod once, with resourceVersion unset
    GetSpread,
    /// Label queries with resourceVersion unset, while only another resource changes
    QuietReaders,
    /// kubectl get -A with a derived selector, against a full Table
    Kubectl,
    /// kubectl get pods -A, with gzip
    KubectlAll,
    /// Every pod, JSON and gzip, with 1% of them changed between lists
    ListGzipJson,
    /// The same in protobuf
    ListGzipProtobuf,
    /// Latency added to a forwarded get
    ForwardDelay,
    /// Latency that each admission webhook adds to a create
    WebhookDelay,
    /// Memory of an idle watch
    IdleWatch,
    /// Latency added to an event
    EventDelay,
    /// A change of a pod, while pods are cached in all five forms
    Follow,
    /// One event to one of many watchers
    Fanout,
}

impl Scenario {
    pub fn name(self) -> String {
        self.to_possible_value()
            .map(|value| value.get_name().to_owned())
            .unwrap_or_default()
    }

    /// Whether it writes or needs accounts of its own, which a user's cluster is spared.
    pub fn needs_own_cluster(self) -> bool {
        use Scenario::*;
        matches!(
            self,
            QuietReaders
                | Kubectl
                | KubectlAll
                | ListGzipJson
                | ListGzipProtobuf
                | WebhookDelay
                | IdleWatch
                | EventDelay
                | Follow
                | Fanout
        )
    }
}

/// Sizes that the targets are stated for, at 10,000 pods. They scale with the number of pods.
#[derive(Clone, Copy)]
pub struct Scale {
    pub pods: usize,
}

impl Scale {
    pub const FULL: usize = 10_000;

    /// The cluster's, with a warning if the targets are not stated for it.
    fn of(subjects: &Subjects, report: &mut Report) -> Self {
        if subjects.count != Self::FULL {
            let warning = format!("The targets are set for {} pods.", Self::FULL);
            report.warnings.push(warning);
        }
        Self {
            pods: subjects.count,
        }
    }

    pub fn nodes(self) -> usize {
        self.pods / crate::dataset::NODE_SIZE
    }

    fn watchers(self) -> usize {
        self.pods / 20
    }
}

/// Reads come first, while nothing changes.
pub async fn run(session: &mut Session, chosen: &[Scenario]) -> Result<()> {
    let subjects = Subjects::find(session).await?;
    let scale = Scale::of(&subjects, &mut session.report);
    let outcome = reads::pods(session, &subjects, chosen).await;
    session.survive("reads", outcome);

    let mut agents = Vec::new();
    for &scenario in chosen {
        use Scenario::*;
        if matches!(scenario, IdleWatch | Fanout) && agents.is_empty() {
            agents = session.loader().tokens(1..scale.watchers() + 1).await?;
        }
        let outcome = match scenario {
            GetSpread => spread::run(session, &subjects).await,
            QuietReaders => quiet_readers::run(session, &subjects).await,
            Kubectl => kubectl::derived(session, scale).await,
            KubectlAll => kubectl::all(session, scale).await,
            ListGzipJson => gzip_list::run(session, scenario, Encoding::Json, scale).await,
            ListGzipProtobuf => gzip_list::run(session, scenario, Encoding::Protobuf, scale).await,
            ForwardDelay => delay::forwarded_get(session, &subjects).await,
            WebhookDelay => webhooks::run(session).await,
            IdleWatch => idle_watch::run(session, &agents).await,
            EventDelay => delay::event(session).await,
            Follow => follow::run(session, scale).await,
            Fanout => fanout::run(session, &agents).await,
            _ => continue,
        };
        session.survive(scenario.name(), outcome);
    }
    Ok(())
}
