//! Real informers on derived selectors, through random changes and cut connections.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{reflector, watcher};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::filters::{on_both_paths, proxy_for};
use crate::support::*;

const COLOURS: [&str; 3] = ["red", "green", "blue"];
const TEAMS: [&str; 3] = ["a", "b", "c"];

on_both_paths!(informers_end_equal_to_a_fresh_list_and_to_a_model);

/// By `namespace/name`: the resourceVersion, the colour and the team.
type State = BTreeMap<String, [String; 3]>;

fn state_of(objects: impl IntoIterator<Item = Value>) -> State {
    let entry = |it: Value| {
        let key = format!(
            "{}/{}",
            it["metadata"]["namespace"].as_str().unwrap(),
            it.name()
        );
        let shown = [Some(it.version()), it.label("colour"), it.label("team")];
        (key, shown.map(|value| value.unwrap_or("").to_owned()))
    };
    objects.into_iter().map(entry).collect()
}

type Informer = Box<dyn Fn() -> State>;

async fn kube_rs(kubeconfig: &std::path::Path, selector: &str) -> Informer {
    let kubeconfig = Kubeconfig::read_from(kubeconfig).unwrap();
    let config =
        kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
    let api = kube::Api::<ConfigMap>::all(config.unwrap().try_into().unwrap());
    let (store, writer) = reflector::store();
    let events = reflector(
        writer,
        watcher(api, watcher::Config::default().labels(selector)),
    );
    tokio::spawn(events.for_each(async |_| tokio::task::yield_now().await));
    Box::new(move || state_of(store.state().iter().map(|it| json!(it))))
}

fn python(kubeconfig: &std::path::Path, selector: &str) -> Informer {
    let mut command = tokio::process::Command::new(kubeveil_local::python().unwrap());
    command.args(["-c", include_str!("informer.py"), selector]);
    let child = command
        .env("KUBECONFIG", kubeconfig)
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    let mut child = child.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let latest = Arc::new(Mutex::new(None));
    let written = latest.clone();
    tokio::spawn(async move {
        let _child = child;
        while let Ok(Some(line)) = lines.next_line().await {
            *written.lock().unwrap() =
                Some(state_of(serde_json::from_str::<Vec<Value>>(&line).unwrap()));
        }
    });
    Box::new(move || latest.lock().unwrap().clone().unwrap_or_default())
}

async fn informers_end_equal_to_a_fresh_list_and_to_a_model(source: Source) {
    let cluster = cluster().await;
    let run = unique("informers");
    let rules = json!({"derivedLabels": [
        {"resources": ["configmaps"], "key": "colour", "field": "data.colour"},
        {"resources": ["configmaps"], "key": "team", "namespaceLabel": "team"},
    ]});
    let proxy = proxy_for(source, "configmaps", rules).await;
    let mut namespaces = Vec::new();
    for team in TEAMS {
        namespaces.push((
            cluster
                .namespace_from(named(&unique(&run)).labelled("team", team))
                .await,
            team,
        ));
    }
    let relay = Relay::to(proxy.endpoint()).await;
    let kubeconfig = cluster
        .plane
        .write_kubeconfig(relay.endpoint(), &cluster.plane.admin())
        .unwrap();
    type Holds = fn(&str, &str) -> bool;
    let selectors: [(&str, Holds); 3] = [
        ("colour in (red,green)", |colour, _| colour != "blue"),
        (
            "team!=c,field.kubeveil.io/data.colour!=red",
            |colour, team| team != "c" && colour != "red",
        ),
        ("namespace.kubeveil.io/team=a", |_, team| team == "a"),
    ];
    let mut informers = Vec::new();
    for (selector, holds) in selectors {
        let selector = format!("run={run},{selector}");
        let both = [
            kube_rs(&kubeconfig, &selector).await,
            python(&kubeconfig, &selector),
        ];
        informers.push((selector, holds, both));
    }

    let mut random = fastrand::Rng::with_seed(5);
    let mut objects = BTreeMap::<(usize, String), (String, &str)>::new();
    for round in 0..3 {
        for _ in 0..40 {
            let (place, name) = (random.usize(..3), format!("o{}", random.u8(..5)));
            let path = namespaces[place].0.path(&format!("configmaps/{name}"));
            match random.u8(..20) {
                0 => relay.cut(),
                action @ (1 | 2) => {
                    // Some relabels fall while the informers are away.
                    if action == 2 {
                        relay.cut();
                    }
                    let (ns, team) = &mut namespaces[place];
                    *team = TEAMS[random.usize(..3)];
                    cluster
                        .patch(ns.itself(), json!({}).labelled("team", *team))
                        .await;
                }
                3..6 if objects.remove(&(place, name.clone())).is_some() => {
                    drop(cluster.delete(path).await)
                }
                _ => {
                    let colour = COLOURS[random.usize(..3)];
                    let object = config_map(&name)
                        .labelled("run", &*run)
                        .with("data.colour", colour);
                    let stored = cluster.json(Request::apply(path, "test", &object)).await;
                    objects.insert((place, name), (stored.version().to_owned(), colour));
                }
            }
        }
        for (selector, holds, both) in &informers {
            let model = objects
                .iter()
                .filter_map(|((place, name), (version, colour))| {
                    let (ns, team) = &namespaces[*place];
                    let shown = [version, *colour, *team].map(str::to_owned);
                    holds(colour, team).then(|| (format!("{}/{name}", ns.name), shown))
                });
            let model: State = model.collect();
            assert!(round > 0 || selector.contains("team") || !model.is_empty());
            let fresh = proxy
                .send(Request::get("/api/v1/configmaps").labels(selector))
                .await;
            assert_eq!(state_of(items(&fresh)), model, "{selector}");
            for (client, informer) in ["kube-rs", "Python"].iter().zip(both) {
                let what = format!("{client} on {selector} in round {round}");
                eventually(what, async || same(informer(), model.clone())).await;
            }
        }
    }
}
