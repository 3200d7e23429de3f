//! Each top-level module of the proxy uses only those that `lib.rs` lists after it.

use std::path::{Path, PathBuf};

fn sources(module: &Path) -> Vec<PathBuf> {
    if !module.is_dir() {
        return vec![module.with_extension("rs")];
    }
    let entries = module.read_dir().unwrap().map(|it| it.unwrap().path());
    entries.flat_map(|path| sources(&path)).collect()
}

/// The paths in `source` that lead anywhere but into `allowed`. `depth` counts the modules from
/// the crate's root to that of the file.
fn violations(source: &str, depth: usize, allowed: &[&str]) -> Vec<String> {
    let named = source.split("crate::").skip(1).map(|rest| {
        let end = rest.find(|c: char| !c.is_alphanumeric() && c != '_');
        &rest[..end.unwrap_or(rest.len())]
    });
    let upward = named.filter(|name| !allowed.contains(name));
    let mut found: Vec<_> = upward.map(|name| format!("crate::{name}")).collect();
    // Inline tests are one module deeper.
    let (code, tests) = source.split_once("\nmod tests {").unwrap_or((source, ""));
    for (text, depth) in [(code, depth), (tests, depth + 1)] {
        let to_root = "super::".repeat(depth);
        found.extend(text.contains(&to_root).then_some(to_root));
    }
    found
}

#[test]
fn no_layer_uses_one_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let lib = std::fs::read_to_string(root.join("lib.rs")).unwrap();
    let declared = lib.lines().filter_map(|it| it.strip_prefix("mod "));
    let layers: Vec<_> = declared.map(|it| it.trim_end_matches(';')).collect();
    assert_eq!(layers.first().zip(layers.last()), Some((&"app", &"config")));
    for (position, layer) in layers.iter().enumerate() {
        for file in sources(&root.join(layer)) {
            let inside = file.strip_prefix(&root).unwrap();
            let depth = inside.iter().count() - usize::from(inside.ends_with("mod.rs"));
            let source = std::fs::read_to_string(&file).unwrap();
            let found = violations(&source, depth, &layers[position..]);
            assert!(found.is_empty(), "{} uses {found:?}", inside.display());
        }
    }
}

#[test]
fn every_way_to_name_a_higher_layer_is_noticed() {
    for source in [
        "use crate::server::Peer;",
        "use crate::{body, server};",
        "let _ = super::super::server::bind;",
    ] {
        assert_eq!(
            violations(source, 2, &["auth", "body"]).len(),
            1,
            "{source}"
        );
    }
    assert!(violations("use crate::body::Body; use super::Caller;", 2, &["body"]).is_empty());
}
