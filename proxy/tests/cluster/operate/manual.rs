//! The manual's examples are valid, and its reference pages leave nothing out.

use std::path::{Path, PathBuf};

use kubeveil_filters::config::Config;

use super::{read, words};
use crate::deploy::{checked_out, helm};
use crate::support::*;

/// The first line of an example of the chart's values.
const VALUES: &str = "# values.yaml";

fn files_under(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries
            .flat_map(|entry| files_under(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.to_owned()],
    }
}

/// A YAML file's text, or the YAML and JSON blocks of a page.
fn examples_in(file: &Path) -> Vec<String> {
    let text = || std::fs::read_to_string(file).unwrap();
    match file.extension().and_then(|it| it.to_str()) {
        Some("yaml" | "yml") if !file.starts_with(checked_out("deploy/chart/templates")) => {
            vec![text()]
        }
        Some("md") => (text().split("```").skip(1).step_by(2))
            .filter_map(|block| block.split_once('\n'))
            .filter(|(language, _)| ["yaml", "yml", "json"].contains(language))
            .map(|(_, body)| body.to_owned())
            .collect(),
        _ => Vec::new(),
    }
}

/// The configurations in a document: itself, the chart's `config`, or a ConfigMap's file.
fn configurations_in(document: &Value, sections: &Value) -> Vec<String> {
    let is_section = |key: &String| {
        !["apiVersion", "kind"].contains(&key.as_str()) && sections.get(key).is_some()
    };
    let has_section = document
        .as_object()
        .is_some_and(|it| it.keys().any(is_section));
    let itself = (has_section || document["kind"] == "Configuration").then_some(document);
    let inline = itself
        .into_iter()
        .chain(document.get("config"))
        .map(Value::to_string);
    let file = document["data"]["config.yaml"].as_str().map(str::to_owned);
    inline.chain(file).collect()
}

#[tokio::test]
async fn every_example_of_a_configuration_is_valid() {
    let sections = Config::schema()["properties"].take();
    let roots = ["README.md", "docs", "deploy"].map(checked_out);
    let mut checked = 0;
    for file in roots.iter().flat_map(|root| files_under(root)) {
        for example in examples_in(&file) {
            let place = format!("{}:\n{example}", file.display());
            let documents: Vec<Value> = serde_saphyr::from_multiple(&example).expect(&place);
            for config in documents
                .iter()
                .flat_map(|it| configurations_in(it, &sections))
            {
                Config::parse(config.as_bytes()).unwrap_or_else(|error| panic!("{place}\n{error}"));
                checked += 1;
            }
            if example.starts_with(VALUES) {
                helm::template(&documents[0]).await.ok();
            }
        }
    }
    assert!(checked >= 3, "only {checked} examples were found");
}

fn keys_of(schema: &Value) -> Vec<&str> {
    let inner: Vec<_> = match schema {
        Value::Object(map) => map.values().collect(),
        Value::Array(list) => list.iter().collect(),
        _ => Vec::new(),
    };
    let own = schema["properties"]
        .as_object()
        .into_iter()
        .flat_map(|it| it.keys());
    own.map(String::as_str)
        .chain(inner.into_iter().flat_map(keys_of))
        .collect()
}

#[tokio::test]
async fn the_configuration_page_has_every_command_flag_and_key() {
    let page = read("docs/configuration.md");
    let help = kubeveil(&["--help"]).await.ok();
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.map_while(|line| line.split_whitespace().next());
    let mut expected = Vec::new();
    for command in commands.filter(|it| *it != "help") {
        expected.push(format!("kubeveil {command}"));
        expected.extend(words(&kubeveil(&[command, "--help"]).await.ok(), "--").map(str::to_owned));
    }
    let schema: Value = serde_json::from_str(&kubeveil(&["schema"]).await.ok()).unwrap();
    expected.extend(keys_of(&schema).iter().map(|key| format!("{key}`")));
    assert!(
        ["--listen", "maxMemory`"]
            .iter()
            .all(|it| expected.contains(&it.to_string()))
    );
    expected.retain(|it| !page.contains(it));
    assert!(
        expected.is_empty(),
        "docs/configuration.md lacks {expected:?}"
    );
}

#[tokio::test]
async fn the_guide_to_initializers_works_as_it_is_written() {
    let cluster = Cluster::private(&[]).await;
    let page = read("docs/guides/initializer.md");
    let blocks = page.split("```").filter_map(|it| it.strip_prefix("sh\n"));
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(checked_out("deploy"), folder.path().join("deploy")).unwrap();
    // The default ports may be taken on this machine.
    let serve = "kubeveil() { [[ $1 != serve ]] || exec kubeveil \"$@\" --listen=127.0.0.1:0 --admin-listen=127.0.0.1:0; command kubeveil \"$@\"; }\n";
    let programs = [
        PathBuf::from(KUBEVEIL),
        cluster.plane.binaries().path("kubectl").unwrap(),
    ];
    let [own, kubectl] = programs.each_ref().map(|it| it.parent().unwrap().display());
    let mut bash = cluster
        .kubectl_with(cluster.kubeconfig(&cluster.plane.admin()))
        .client("unshare");
    // Its background jobs end with it, however it ends.
    bash.args(["--map-root-user", "--pid", "--kill-child", "bash", "-ec"])
        .arg(serve.to_owned() + &blocks.collect::<String>())
        .env(
            "PATH",
            format!("{own}:{kubectl}:{}", std::env::var("PATH").unwrap()),
        )
        .current_dir(&folder);
    let output = run(&mut bash, "").await;
    assert!(output.stderr.contains("No resources found"), "{output:?}");
    let printed = output.ok();
    let is_pending = |line: &str| line.contains(" first ") && line.ends_with("sidecar.example.com");
    assert!(
        printed.lines().any(is_pending) && printed.contains("sidecar nginx"),
        "{printed}"
    );
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let pages = [
        "README.md",
        "CHANGELOG.md",
        "CONTRIBUTING.md",
        "bench/README.md",
        "docs",
    ]
    .map(checked_out);
    let pages = pages.iter().flat_map(|it| files_under(it));
    for page in pages.filter(|it| it.extension().is_some_and(|it| it == "md")) {
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|it| it.split(')').next());
        for link in links.filter(|it| !it.starts_with("https:")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let is_heading = |line: &str| {
                let words = line.to_lowercase().replace(
                    |it: char| !it.is_alphanumeric() && it != ' ' && it != '-',
                    "",
                );
                line.starts_with('#') && words.trim().replace(' ', "-") == anchor
            };
            let has_anchor = || {
                std::fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(is_heading)
            };
            assert!(
                target.exists() && (anchor.is_empty() || has_anchor()),
                "{}: {link}",
                page.display()
            );
        }
    }
}

#[test]
fn the_operations_page_has_every_reason_to_forward() {
    let (page, source) = (
        read("docs/operations.md"),
        read("proxy/src/telemetry/cache_status.rs"),
    );
    let reasons = source
        .lines()
        .filter_map(|line| line.strip_suffix("\",")?.split_once(" = \""));
    let reasons: Vec<_> = reasons.map(|(_, name)| name).collect();
    assert!(reasons.contains(&"never"));
    for reason in reasons {
        assert!(
            page.contains(&format!("| `{reason}` |")),
            "docs/operations.md lacks {reason}"
        );
    }
}
