//! The scenarios that `--only` can name.

use clap::ValueEnum;

use crate::arguments::name_of;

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
        name_of(&self)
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
