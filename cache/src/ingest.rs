//! How the apiserver's bytes become an object.

use std::sync::Arc;

use crate::selector::SelectableField;
use crate::wire::{Document, Encoding, FieldPath, Malformed};
use crate::{Derive, Edit, Object, Pairs};

/// Turns the items of one resource into [`Object`]s.
#[derive(Debug)]
pub struct Ingest {
    encoding: Encoding,
    identity: [FieldPath; 3],
    fields: Vec<SelectableField>,
    derive: Option<Arc<dyn Derive>>,
}

impl Ingest {
    /// Objects will be selectable by `fields`, and look as `derive` says.
    pub fn new(
        encoding: Encoding,
        mut fields: Vec<SelectableField>,
        derive: Option<Arc<dyn Derive>>,
    ) -> Self {
        // Once here, so that the sort for each object has nothing to do.
        fields.sort_by(|a, b| a.name().cmp(b.name()));
        let identity = ["namespace", "name", "resourceVersion"];
        Self {
            encoding,
            identity: identity.map(|key| FieldPath::of(["metadata", key])),
            fields,
            derive,
        }
    }

    /// Reads an item, and keeps a copy of it with derived labels spliced in.
    pub fn object(&self, item: &[u8]) -> Result<Object, Malformed> {
        let document = Document::new(self.encoding, item);
        let mut paths = self.derive.as_ref().map_or_else(Vec::new, |d| d.paths());
        let derived_paths = paths.len();
        paths.extend(&self.identity);
        paths.extend(self.fields.iter().flat_map(SelectableField::paths));
        let found = document.read_all(&paths)?;
        let (for_derive, rest) = found.split_at(derived_paths);
        let mut rest = rest.iter().map(|found| found.scalar().unwrap_or(""));
        let [namespace, name, version] = [(); 3].map(|()| rest.next().unwrap_or(""));
        let fields = (self.fields.iter()).map(|field| (field.name(), field.value(&mut rest)));

        let stored = document.labels()?;
        let edit = match &self.derive {
            Some(derive) => derive.derive(for_derive, &stored, document),
            None => Edit::default(),
        };
        let (labels, shadowed) = relabel(stored, &edit);
        let item = splice(document, shadowed.is_some().then_some(&labels), &edit)?;
        Object::new(
            (namespace, name, version.parse().unwrap_or(0)),
            (self.encoding, item),
            (labels, shadowed),
            fields.collect(),
        )
    }
}

/// The labels to serve and, if any differ, the stored values of those.
fn relabel(stored: Pairs, edit: &Edit<'_>) -> (Pairs, Option<Pairs>) {
    let changes = || {
        let all = edit.labels.iter();
        all.map(|(key, value)| (*key, value.as_deref()))
            .filter(|(key, value)| stored.get(key) != *value)
    };
    if changes().next().is_none() {
        return (stored, None);
    }
    let marked = |key| stored.get(key).map(|value| format!("={value}"));
    let shadowed = changes().map(|(key, _)| (key, marked(key).unwrap_or_default()));
    let labels = stored.over(None).changed(changes());
    (labels.collect(), Some(shadowed.collect()))
}

fn splice(
    stored: Document<'_>,
    labels: Option<&Pairs>,
    edit: &Edit<'_>,
) -> Result<Vec<u8>, Malformed> {
    let mut item = Vec::with_capacity(stored.bytes.len() + labels.map_or(0, Pairs::heap_size));
    match labels {
        Some(labels) => stored.write_with_labels(&mut item, labels.iter())?,
        None => item.extend_from_slice(stored.bytes),
    }
    if let Some((name, value)) = &edit.json_member
        && stored.encoding == Encoding::Json
    {
        let labelled = std::mem::take(&mut item);
        let labelled = Document::new(stored.encoding, &labelled);
        labelled.write_with_json_member(&mut item, name, Some(value.as_bytes()))?;
    }
    Ok(item)
}
