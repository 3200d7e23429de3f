//! Each top-level module uses only those that `lib.rs` lists after it, and no files use each other
//! in a circle.

use std::{collections::BTreeMap, fs, path::Path};

/// The path of a module from the crate's root.
type Module = Vec<String>;

/// Adds the source of `module`, and that of every module in it.
fn read(root: &Path, module: Module, sources: &mut BTreeMap<Module, String>) {
    let path = root.join(module.join("/"));
    let source = fs::read_to_string(path.with_extension("rs"))
        .or_else(|_| fs::read_to_string(path.join("mod.rs")));
    let source = source.unwrap();
    for child in declared(&source) {
        read(root, [module.clone(), vec![child]].concat(), sources);
    }
    sources.insert(module, source);
}

fn declared(source: &str) -> Vec<String> {
    let lines = source.lines().map(|it| it.trim_start_matches("pub "));
    lines
        .filter_map(|it| Some(it.strip_prefix("mod ")?.strip_suffix(';')?.to_owned()))
        .collect()
}

/// Spells out a path such as `a::{b, c::{d, e}}` at the start of `text`, which follows `base`.
fn expand(base: &[String], text: &mut &str, paths: &mut Vec<Module>) {
    *text = text.trim_start();
    if let Some(group) = text.strip_prefix('{') {
        *text = group;
        while !text.starts_with('}') {
            expand(base, text, paths);
            let end = text.find([',', '}']).unwrap();
            *text = text[end..].trim_start_matches(',').trim_start();
        }
        *text = &text[1..];
        return;
    }
    let end = text.find(|it: char| !it.is_alphanumeric() && it != '_');
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    let path = match name {
        "crate" => Vec::new(),
        "super" => base[..base.len() - 1].to_vec(),
        _ => [base, &[name.to_owned()]].concat(),
    };
    *text = rest.trim_start_matches("::");
    match rest.starts_with("::") {
        true => expand(&path, text, paths),
        false => paths.push(path),
    }
}

/// Every path into the crate that the code of `module` names. Its inline tests are left out.
fn named(module: &[String], source: &str) -> Vec<Module> {
    let code = source.split("\nmod tests {").next().unwrap();
    let mut paths: Vec<_> = declared(code)
        .into_iter()
        .map(|it| [module, &[it]].concat())
        .collect();
    for (at, _) in code
        .match_indices("crate::")
        .chain(code.match_indices("super::"))
    {
        if !code[..at].ends_with("::") {
            expand(module, &mut &code[at..], &mut paths);
        }
    }
    paths
}

/// The layers, and for each file the other files that it uses.
fn uses() -> (Vec<String>, BTreeMap<Module, Vec<Module>>) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let layers = declared(&fs::read_to_string(root.join("lib.rs")).unwrap());
    let mut sources = BTreeMap::new();
    for layer in &layers {
        read(&root, vec![layer.clone()], &mut sources);
    }
    let file_of = |mut path: Module| {
        while !sources.contains_key(&path) {
            path.pop().expect("it names an item of lib.rs");
        }
        path
    };
    let uses = sources.iter().map(|(module, source)| {
        let files = named(module, source).into_iter().map(file_of);
        (module.clone(), files.filter(|it| it != module).collect())
    });
    (layers, uses.collect())
}

#[test]
fn no_layer_uses_one_above_it() {
    let (layers, uses) = uses();
    let depth = |module: &Module| layers.iter().position(|it| *it == module[0]);
    assert!(uses.len() > layers.len());
    for (module, used) in &uses {
        let above = used.iter().find(|it| depth(it) < depth(module));
        assert_eq!(above, None, "{module:?} uses it");
    }
}

#[test]
fn no_files_use_each_other_in_a_circle() {
    let (_, mut left) = uses();
    let is_lowest =
        |used: &[Module], left: &BTreeMap<_, _>| !used.iter().any(|it| left.contains_key(it));
    while let Some((lowest, _)) = left.iter().find(|(_, used)| is_lowest(used, &left)) {
        left.remove(&lowest.clone());
    }
    assert!(left.is_empty(), "in or above a circle: {:?}", left.keys());
}

#[test]
fn every_way_to_name_a_file_is_noticed() {
    let source = "mod a;\nuse crate::{b::{self, C}, d as e};\nuse super::F;\nfn g() { super::super::h::i() }";
    let paths = named(&["x".into(), "y".into()], source);
    let paths: Vec<_> = paths.iter().map(|it| it.join("::")).collect();
    assert_eq!(paths, ["x::y::a", "b::self", "b::C", "d", "x::F", "h::i"]);
}
