use serde_json::{Value, json};

use super::*;
use crate::Manifest;
use crate::config::Config;

fn profile(rest: Value) -> Profile {
    let mut profile = json!({"name": "p", "names": ["a-*"]});
    json_patch::merge(&mut profile, &rest);
    let config = json!({"namespaces": {"profiles": [profile]}}).to_string();
    Config::parse(config.as_bytes())
        .unwrap()
        .namespaces
        .profiles[0]
        .clone()
}

fn namespace(metadata: Value) -> Metadata {
    Metadata::of("a-1", &Manifest::Json(json!({"metadata": metadata})))
}

#[test]
fn a_fault_in_the_configuration_is_named_with_its_line() {
    let object =
        "objects:\n    - apiVersion: v1\n      kind: Secret\n      metadata:\n        name:";
    for (rest, line, cause) in [
        (
            "adopt: true\n  autoProvision:\n  - ok\n  - \"ci-[\"",
            8,
            "unclosed character class",
        ),
        (
            "adopt: true\n  autoProvision: [ci-.*]",
            6,
            "matches no name",
        ),
        (
            "labels:\n      a: b\n      c: \"{{ namespace.\"",
            7,
            "syntax error",
        ),
        (
            "labels:\n      c: \"{{ namespace.metadata.name | uper }}\"",
            6,
            "unknown filter",
        ),
        (&format!("{object} \"{{% if %}}\""), 9, "syntax error"),
        (
            &format!("{object} \"{{{{ projct.name }}}}\""),
            3,
            "projct is none of namespace",
        ),
        ("labels: {kubeveil.io/a: b}", 3, "kubeveil's own domain"),
        (
            "keepWhile: {resource: pods, field: a}",
            3,
            "needs requestedBy",
        ),
        (
            "objects:\n    - {apiVersion: v1, kind: Secret}",
            6,
            "needs metadata.name",
        ),
    ] {
        let text = format!("namespaces:\n  profiles:\n  - name: p\n    names: [a]\n    {rest}\n");
        let error = Config::parse(text.as_bytes()).unwrap_err().to_string();
        let has_line = error.contains(&format!("line {line}"));
        assert!(error.contains(cause) && has_line, "{text}\n{error}");
    }
}

#[test]
fn a_value_cannot_change_the_structure_of_a_manifest() {
    let hostile = "x\"}, \"kind\": \"ClusterRole\n---\nkind: {{ 7 * 7 }}";
    let data = json!({"a": "{{ namespace.metadata.annotations.note }}", "b": "{{ 1 + 1 }}\n"});
    let profile = profile(json!({"objects": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": data},
    ]}));
    let bindings = Bindings::new(&namespace(json!({"annotations": {"note": hostile}})), None);
    let object = bindings.object(
        &profile.objects[0],
        &profile,
        &ProfileStatus::default(),
        "a-1",
    );
    let metadata = json!({"name": "c", "labels": {MADE_BY: "p", MADE_FOR: "a-1"}});
    let data = json!({"a": hostile, "b": "2\n"});
    let expected =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
    assert_eq!(object.unwrap().0, expected);
}

#[test]
fn a_label_is_set_only_if_it_is_defined_legal_and_stable() {
    for (template, expected) in [
        (
            "{{ namespace.metadata.labels.tier | default('low') }}",
            Ok("low"),
        ),
        ("{{ namespace.metadata.labels.missing }}", Err("undefined")),
        ("two words", Err("no legal value")),
        (
            "{{ namespace.metadata.labels.tier | default('') }}x",
            Err("never settle"),
        ),
    ] {
        let profile = profile(json!({"labels": {"tier": template}}));
        let mut namespace = namespace(json!({}));
        let result = Bindings::new(&namespace, None).stamp(&profile, &mut namespace);
        assert_eq!(namespace.labels.get("tier").map(|it| &**it), expected.ok());
        if let Err(cause) = expected {
            assert!(result.unwrap_err().0.contains(cause), "{template}");
        }
    }
}

#[test]
fn a_namespace_goes_to_one_requester_and_to_another_only_by_adoption() {
    let requester = |name: &str, year: u32, wants: &str| {
        let metadata = json!({"name": name, "creationTimestamp": year.to_string()});
        Live(json!({"metadata": metadata, "wants": wants}))
    };
    let all = [
        requester("late", 2002, "a-1"),
        requester("older", 2001, "a-1"),
        requester("moved", 2000, "a-2"),
    ];
    let owned_by = |by: &str, state| {
        let mut status = ProfileStatus::created_for(format!("pods/{by}"));
        status.state = state;
        Some(ProfileStatuses::from([("p".to_owned(), status)]))
    };
    use Verdict::{Ignore, Leave, Provision};
    for (statuses, adopt, verdict, refused) in [
        (None, false, Provision(&all[1]), "late"),
        (Some(ProfileStatuses::new()), false, Ignore, "older late"),
        (
            Some(ProfileStatuses::new()),
            true,
            Provision(&all[1]),
            "late",
        ),
        (
            owned_by("late", State::Ready),
            true,
            Provision(&all[0]),
            "older",
        ),
        (
            owned_by("moved", State::Kept),
            true,
            Leave("a-2".into()),
            "older late",
        ),
        (
            owned_by("gone", State::Ready),
            true,
            Leave("".into()),
            "older late",
        ),
        (
            owned_by("moved", State::Retired),
            false,
            Ignore,
            "older late",
        ),
        (
            owned_by("moved", State::Retired),
            true,
            Provision(&all[1]),
            "late",
        ),
        (
            owned_by("late", State::Retired),
            false,
            Provision(&all[0]),
            "older",
        ),
    ] {
        let pointer = json!({"resource": "pods", "field": "wants"});
        let profile = profile(json!({"adopt": adopt, "requestedBy": pointer}));
        let pointer = profile.requested_by.as_ref().unwrap();
        let judged = judge(&profile, pointer, "a-1", statuses.as_ref(), &all);
        let names: Vec<_> = judged.1.iter().map(|it| it.0.name()).collect();
        assert_eq!(
            (judged.0, &*names.join(" ")),
            (verdict, refused),
            "{statuses:?}"
        );
    }
}
