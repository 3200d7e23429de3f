//! What must hold for any input to each parser and splicer: no panic, and valid output.
//!
//! The seeded tests beside this file and the fuzz targets in `proxy/fuzz` share these checks.

use std::collections::BTreeMap;
use std::sync::Arc;

use kubeveil_cache::selector::{SelectableField, is_label_value, parse_fields, parse_labels};
use kubeveil_cache::wire::{Document, Encoding, FieldPath, Frames, List, json};
use kubeveil_cache::{Compressor, ContinueToken, Ingest, Object, Snapshot};
use kubeveil_filters::config::Config;
use kubeveil_filters::derived::{DerivedKeys, label_value};
use kubeveil_filters::{Payload, Plan, Rules, Status};
use serde_json::Value;

const ENCODINGS: [Encoding; 2] = [Encoding::Json, Encoding::Protobuf];

pub fn rules() -> &'static Rules {
    static RULES: std::sync::OnceLock<Rules> = std::sync::OnceLock::new();
    let config = "
derivedLabels: [{resources: [pods], key: node, field: spec.nodeName}]
initializers: [{name: a.example.com, resources: [pods]}]";
    RULES.get_or_init(|| Rules::new(Arc::new(Config::parse(config.as_bytes()).unwrap()), false))
}

/// Selectors, field paths, continue tokens and label values.
pub fn text(text: &str) {
    if let Ok(terms) = parse_labels(text) {
        let written: Vec<_> = terms.iter().map(ToString::to_string).collect();
        assert_eq!(parse_labels(&written.join(",")).as_ref(), Ok(&terms));
        if let Ok(plan) = Plan::new(rules().of("pods"), "pods", terms) {
            let upstream = parse_labels(&plan.stored_selector()).unwrap();
            let derived = DerivedKeys(rules().of("pods"));
            assert!(upstream.iter().all(|term| !derived.contains(&term.key)));
        }
    }
    let _ = parse_fields(text);
    let _ = FieldPath::parse(text).map(|path| path.in_resource("pods").to_string());
    if let Some(token) = ContinueToken::decode(text, "a") {
        assert_eq!(ContinueToken::decode(&token.encode("a"), "a"), Some(token));
    }
    let value = label_value(text);
    assert!(is_label_value(&value), "{value}");
    assert!(
        value == text || label_value(&value) != value,
        "{text} can be posed as"
    );
}

/// An object as the apiserver might send it.
pub fn object(bytes: &[u8]) {
    for encoding in ENCODINGS {
        let document = Document::new(encoding, bytes);
        let _ = (document.controller(), document.annotations());
        let ingest = Ingest::new(encoding, Vec::new(), Some(rules().of("pods").clone()));
        let Ok(object) = ingest.object(bytes) else {
            continue;
        };
        let (item, mut cut, mut bare) = (object.item(), Vec::new(), Vec::new());
        let _ = item.document().write_metadata_only(&mut cut);
        let _ = (item.document()).write_with_labels(&mut bare, std::iter::empty());
        let mut outputs = vec![item.bytes().to_vec(), cut, bare];
        outputs.extend(object.at_version(9).map(|it| it.item().bytes().to_vec()));
        if encoding == Encoding::Json && serde_json::from_slice::<Value>(bytes).is_ok() {
            for output in outputs.into_iter().filter(|it| !it.is_empty()) {
                serde_json::from_slice::<Value>(&output).unwrap();
            }
        }
    }
}

/// Objects with a line break between them, which a store must give back as they came.
pub fn store(bytes: &[u8]) {
    for encoding in ENCODINGS {
        let fields = SelectableField::built_in("pods");
        let ingest = Ingest::new(encoding, fields, Some(rules().of("pods").clone()));
        let (compressor, mut snapshot) = (Compressor::default(), Snapshot::default());
        let mut expected = BTreeMap::new();
        for item in bytes.split(|it| *it == b'\n') {
            if let [Ok(kept), Ok(whole)] = [(); 2].map(|()| ingest.object(item)) {
                snapshot.insert(compressor.compress(kept));
                expected.insert(whole.key().clone(), whole);
            }
        }
        assert_eq!(snapshot.len(), expected.len());
        for (key, whole) in &expected {
            let kept = &**snapshot.by_key(key).unwrap();
            assert!(kept.is_same_as(whole) && kept.labels().iter().eq(whole.labels().iter()));
            assert_eq!(kept.stored_label("node"), whole.stored_label("node"));
            let [kept, whole] = [kept, whole].map(|it| it.at_version(9).ok());
            assert_eq!(
                kept.as_ref().map(Object::item),
                whole.as_ref().map(Object::item)
            );
        }
    }
}

/// A list, a Status or a watch stream as the apiserver might send it.
pub fn reply(bytes: &[u8]) {
    for encoding in ENCODINGS {
        let _ = Status::from_body(encoding, bytes);
        let is_valid =
            encoding == Encoding::Protobuf || serde_json::from_slice::<Value>(bytes).is_ok();
        if let Ok(list) = List::parse(encoding, bytes) {
            let items: Vec<_> = list.items.iter().skip(1).map(|it| it.to_vec()).collect();
            if let (true, Ok(rebuilt)) = (is_valid, list.rebuild(&list.meta, &items)) {
                List::parse(encoding, &rebuilt).unwrap();
            }
        }
        let cut = |size: usize| {
            let (mut frames, mut events) = (Frames::new(encoding), Vec::new());
            for chunk in bytes.chunks(size) {
                frames.push(chunk);
                loop {
                    match frames.pop() {
                        Ok(Some(event)) => events.push(event),
                        Ok(None) => break,
                        Err(_) => return events,
                    }
                }
            }
            events
        };
        assert_eq!(cut(3), cut(usize::MAX), "events depend on how chunks fall");
    }
    let _ = json::elements(bytes);
}

/// The body of a write as a client might send it.
pub fn write(bytes: &[u8]) {
    let keys = DerivedKeys(rules().of("pods"));
    for media_type in [
        "application/json",
        "application/yaml",
        "application/vnd.kubernetes.protobuf",
        "application/apply-patch+yaml",
        "application/merge-patch+json",
        "application/strategic-merge-patch+json",
        "application/json-patch+json",
    ] {
        let Ok(mut payload) = Payload::parse(media_type, bytes) else {
            continue;
        };
        if keys.are_touched_by(&payload) && keys.restore(&mut payload, &BTreeMap::new()).is_err() {
            continue;
        }
        let (content_type, body) = payload.encode();
        let sent = Payload::parse(content_type, &body).unwrap();
        if let Some(manifest) = sent.manifest() {
            assert!(
                keys.set_by(manifest).is_empty(),
                "a derived label would be stored"
            );
        }
    }
}

/// A configuration file.
pub fn configuration(bytes: &[u8]) {
    let _ = Config::parse(bytes).map(|config| Rules::new(Arc::new(config), true));
}
