//! A model of one resource in a cluster: its objects, and every change that they have had.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use kubeveil_cache::wire::{Encoding, Shape};
use kubeveil_cache::{Ingest, Object, Snapshot};

use crate::gzip::Segments;
use crate::request::Resource;
use crate::resource::Description;
use crate::upstream::{Collection, Form};

/// By name, the version of each object and a number that no other write has, not even after a restore.
pub type Objects = BTreeMap<u8, (u64, u32)>;

#[derive(Clone, Copy)]
pub struct Write {
    pub version: u64,
    pub name: u8,
    pub serial: u32,
    pub is_deletion: bool,
    pub at: Instant,
}

pub struct Cluster {
    /// Other resources move it too.
    pub revision: u64,
    pub objects: Objects,
    pub log: Vec<Write>,
    /// Each state that the resource has had, and since when.
    pub states: Vec<(Instant, Objects)>,
    pub restores: u32,
    serial: u32,
}

impl Cluster {
    pub fn new(now: Instant) -> Self {
        Self {
            revision: 1,
            objects: Objects::new(),
            log: Vec::new(),
            states: vec![(now, Objects::new())],
            restores: 0,
            serial: 0,
        }
    }

    pub fn write(&mut self, name: u8, deletes: bool, at: Instant) -> Write {
        (self.revision, self.serial) = (self.revision + 1, self.serial + 1);
        let is_deletion = deletes && self.objects.remove(&name).is_some();
        if !is_deletion {
            self.objects.insert(name, (self.revision, self.serial));
        }
        let write = Write {
            version: self.revision,
            name,
            serial: self.serial,
            is_deletion,
            at,
        };
        self.log.push(write);
        self.states.push((at, self.objects.clone()));
        write
    }

    pub fn at(&self, version: u64) -> Objects {
        let mut objects = Objects::new();
        for write in self.log.iter().take_while(|it| it.version <= version) {
            match write.is_deletion {
                true => objects.remove(&write.name),
                false => objects.insert(write.name, (write.version, write.serial)),
            };
        }
        objects
    }

    pub fn after(&self, version: u64) -> &[Write] {
        &self.log[self.log.partition_point(|it| it.version <= version)..]
    }

    pub fn restore(&mut self, revision: u64, at: Instant) {
        (self.objects, self.revision) = (self.at(revision), revision);
        self.log.retain(|it| it.version <= revision);
        self.states.push((at, self.objects.clone()));
        self.restores += 1;
    }

    /// The index of the state that it had at `time`.
    pub fn state_at(&self, time: Instant) -> usize {
        (self.states.partition_point(|it| it.0 <= time)).saturating_sub(1)
    }
}

pub fn description(encoding: Encoding, form: Form) -> Arc<Description> {
    Arc::new(Description {
        key: Collection {
            encoding,
            ..Collection::json(Resource::new("", "v1", "nodes"))
        },
        form,
        is_namespaced: false,
        fields: Vec::new(),
        selects_namespace: false,
        has_watch_list: true,
        fails_watch_list: false,
        definition: None,
        rules: Arc::default(),
        warnings: Vec::new(),
        shape: Arc::new(Shape::metadata_only(Encoding::Json)),
        table: None,
        // The machine never reads an object's bytes, so both feeds get JSON.
        ingest: Ingest::new(Encoding::Json, Vec::new(), None),
        compressor: Default::default(),
        segments: Segments::new(0),
        indexing: Arc::default(),
    })
}

pub fn object(description: &Description, name: u8, (version, serial): (u64, u32)) -> Object {
    let spec = match description.form {
        Form::Metadata => "",
        _ => r#","spec":{}"#,
    };
    let json = format!(
        r#"{{"metadata":{{"name":"{name}","resourceVersion":"{version}","labels":{{"serial":"{serial}"}}}}{spec}}}"#
    );
    let object = description.object(json.as_bytes()).unwrap();
    match description.form {
        Form::Table => object.with_attachment(b"cells"),
        _ => object,
    }
}

pub fn form_of(object: &Object) -> Form {
    match object.attachment().is_empty() {
        true => Form::of(!object.item().bytes().ends_with(br#""spec":{}}"#)),
        false => Form::Table,
    }
}

pub fn entry_of(object: &Object) -> (u8, (u64, u32)) {
    let serial = object.labels().get("serial").unwrap().parse().unwrap();
    (object.name().parse().unwrap(), (object.version(), serial))
}

pub fn objects_of(state: &Snapshot) -> Objects {
    state.iter().map(|it| entry_of(it)).collect()
}
