//! A developer's kubectl commands, and what each must print.

use std::fs;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde_json::json;

use super::{
    day::{Clock, Day},
    fixtures::{SPARE_NODE, STANDING, TEAM},
};
use crate::dataset::{self, APP_SIZE, POD_PREFIX};

/// Every so many rounds begin with an empty discovery cache.
const COLD_EVERY: usize = 2;

enum Wanted {
    /// Exactly these of the dataset's pods, in any order.
    Pods(Vec<String>),
    /// Each of these texts.
    Texts(Vec<String>),
}

impl Wanted {
    fn texts(texts: &[&str]) -> Self {
        Self::Texts(texts.iter().map(|&text| text.to_owned()).collect())
    }

    fn check(&self, printed: &str) -> Result<()> {
        match self {
            Self::Pods(names) => {
                let words = printed.split_whitespace();
                let found = words.filter(|word| word.starts_with(POD_PREFIX));
                let found = found.sorted().collect_vec();
                ensure!(
                    found == *names,
                    "its {} pods are not the {} wanted",
                    found.len(),
                    names.len()
                );
            }
            Self::Texts(texts) => {
                for text in texts {
                    ensure!(printed.contains(text), "no {text:?} in {printed:?}");
                }
            }
        }
        Ok(())
    }
}

/// Each round looks at another app, and applies another value.
fn commands(day: &Day, round: usize) -> Result<Vec<(String, Wanted)>> {
    let (fixtures, first) = (day.fixtures, round * APP_SIZE);
    let (app, namespace) = (dataset::app(first), dataset::namespace(first));
    let pod = dataset::pod_name(first);
    let node = dataset::node(first % fixtures.sizes.nodes());
    let pods = |indexes: std::ops::Range<_>| Wanted::Pods(indexes.map(dataset::pod_name).collect());

    let value = format!("{}-{round}", day.mark);
    let manifest = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "applied"},
        "data": {"value": value},
    });
    fs::write(
        fixtures.folder.join(format!("{value}.json")),
        manifest.to_string(),
    )?;
    let standing = ["deployment.apps", "service", "configmap"];
    let standing = standing.map(|kind| format!("{kind}/{STANDING}"));

    Ok(vec![
        ("get namespaces".into(), Wanted::texts(&[&namespace, TEAM])),
        ("get nodes".into(), Wanted::texts(&[&node, SPARE_NODE])),
        ("get pods -A".into(), pods(0..fixtures.sizes.pods)),
        (
            format!("get pods -n {namespace} -o wide"),
            Wanted::Pods(fixtures.neighbours(first)),
        ),
        (
            format!("get pods -A -l app={app}"),
            pods(first..first + APP_SIZE),
        ),
        (
            format!("get pod {pod} -n {namespace}"),
            pods(first..first + 1),
        ),
        (
            format!("get pod {pod} -n {namespace} -o yaml"),
            Wanted::texts(&[&pod, &format!("nodeName: {node}")]),
        ),
        (
            format!("describe pod {pod} -n {namespace}"),
            Wanted::texts(&[&pod, &node, "Events:"]),
        ),
        (
            format!("get deployments,services,configmaps -n {TEAM}"),
            Wanted::Texts(standing.into()),
        ),
        (
            format!("apply -n {TEAM} -f {value}.json"),
            Wanted::texts(&["configmap/applied"]),
        ),
        (
            format!("get configmap applied -n {TEAM} -o jsonpath={{.data.value}}"),
            Wanted::texts(&[&value]),
        ),
    ])
}

pub async fn work(day: &Day<'_>, clock: Clock) -> Result<()> {
    let (kubectl, rounds) = (&day.session.cluster.kubectl, day.plan.kubectl_rounds);
    let mut home = day.fixtures.home();
    for round in 0..rounds {
        let commands = commands(day, round)?;
        for (step, (line, wanted)) in commands.iter().enumerate() {
            let steps = commands.len();
            clock
                .wait_for_step(round * steps + step, rounds * steps)
                .await;
            let printed = day.run(kubectl, line.split(' '), &day.developer, &home);
            let checked = printed.await.and_then(|printed| wanted.check(&printed));
            checked.with_context(|| format!("kubectl {line}"))?;
        }
        if (round + 1).is_multiple_of(COLD_EVERY) {
            home = day.fixtures.home();
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_repeated_pod_is_noticed() {
        let wanted = Wanted::Pods(vec!["pod-1".into(), "pod-2".into()]);
        assert!(wanted.check("NAME\npod-2 Pending\npod-1 Pending").is_ok());
        assert!(wanted.check("NAME\npod-1 Pending").is_err());
        assert!(wanted.check("NAME\npod-1 Pending\npod-1 Pending").is_err());
    }
}
