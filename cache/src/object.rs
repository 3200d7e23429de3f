//! An object in the form in which it is kept and served, and how bytes become one.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use crate::Pairs;
use crate::fields::Fields;
use crate::selector::SelectableField;
use crate::wire::{Document, Encoding, FieldPath, Found, Malformed};

/// How many computed labels a store indexes.
pub(crate) const MAX_INDEXED: usize = 8;
/// How many the watchers of one namespace select on, and how many those of the whole cluster do.
pub(crate) const MAX_WATCHED: usize = 16;
/// How many an object remembers: all that an event can need, so that it works out each once.
const MAX_COMPUTED: usize = MAX_INDEXED + 2 * MAX_WATCHED;

/// Changes how objects look on read. It runs once per change of an object.
pub trait Derive: Debug + Send + Sync {
    /// The paths whose values [`derive`](Self::derive) gets, in the same order.
    fn paths(&self) -> Vec<&FieldPath>;

    /// The changes for one object, whose stored labels are `labels`.
    fn derive<'a>(&'a self, found: &[Found<'_>], labels: &Pairs, object: Document<'_>) -> Edit<'a>;
}

/// What a [`Derive`] changes.
#[derive(Debug, Default)]
pub struct Edit<'a> {
    /// Labels to set, or with `None` to drop. Sorted by key.
    pub labels: Vec<(&'a str, Option<String>)>,
    /// A member to add to the metadata of a JSON object: its name, and its value as JSON.
    pub json_member: Option<(&'static str, String)>,
}

/// A label that is worked out from an object only when a request names it.
pub trait Computed: Debug + Send + Sync {
    /// The label's key. Equal keys must compute equal values.
    fn key(&self) -> &Arc<str>;

    /// The label's value for one object.
    fn compute(&self, object: Document<'_>) -> ComputedValue;
}

/// The result of a [`Computed`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ComputedValue {
    /// The object has no such label.
    Absent,
    /// A legal label value.
    Label(Arc<str>),
    /// The source is a map or a list, which no label can stand for.
    Composite,
}

impl ComputedValue {
    /// The label's value, if there is one.
    pub fn label(&self) -> Option<&str> {
        match self {
            Self::Label(value) => Some(value),
            Self::Absent | Self::Composite => None,
        }
    }
}

/// One version of one object.
#[derive(Debug)]
pub struct Object {
    key: Arc<str>,
    name_start: usize,
    version: u64,
    encoding: Encoding,
    item: Box<[u8]>,
    attachment: Box<[u8]>,
    labels: Pairs,
    shadowed: Pairs,
    fields: Fields,
    computed: Mutex<Vec<(Arc<str>, ComputedValue)>>,
    /// Its part of [`live_bytes`].
    counted: usize,
}

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// About how much memory all objects take, whoever holds them: a store, a fill or a slow reader.
pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Ordering::Relaxed)
}

impl Drop for Object {
    fn drop(&mut self) {
        LIVE_BYTES.fetch_sub(self.counted, Ordering::Relaxed);
    }
}

pub(crate) fn key(namespace: &str, name: &str) -> String {
    match namespace {
        "" => name.to_owned(),
        _ => [namespace, "/", name].concat(),
    }
}

impl Object {
    /// `namespace/name`, or `name`. Lists are in the byte order of keys, as in etcd.
    pub fn key(&self) -> &Arc<str> {
        &self.key
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        &self.key[self.name_start..]
    }

    /// The object's namespace; empty if it has none.
    pub fn namespace(&self) -> &str {
        &self.key[..self.name_start.saturating_sub(1)]
    }

    /// Its resourceVersion; 0 if it has none that is a number.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The object as it is served, in the form that it has inside a list.
    pub fn document(&self) -> Document<'_> {
        Document::new(self.encoding, &self.item)
    }

    /// The same object, with bytes that the store keeps beside it and does not read.
    #[must_use]
    pub fn with_attachment(mut self, attachment: Vec<u8>) -> Self {
        self.attachment = attachment.into();
        self.recounted()
    }

    fn recounted(mut self) -> Self {
        let size = self.size();
        LIVE_BYTES.fetch_add(size, Ordering::Relaxed);
        LIVE_BYTES.fetch_sub(
            std::mem::replace(&mut self.counted, size),
            Ordering::Relaxed,
        );
        self
    }

    /// What [`with_attachment`](Self::with_attachment) gave it, such as the cells of its row.
    pub fn attachment(&self) -> &[u8] {
        &self.attachment
    }

    /// Its labels as served, derived ones included.
    pub fn labels(&self) -> &Pairs {
        &self.labels
    }

    /// The value that etcd holds for a label, whatever was derived in its place.
    pub fn stored_label(&self, key: &str) -> Option<&str> {
        match self.shadowed.get(key) {
            Some(marked) => marked.strip_prefix('='),
            None => self.labels.get(key),
        }
    }

    pub(crate) fn fields(&self) -> &Fields {
        &self.fields
    }

    /// The value of a computed label. It is worked out once, for all readers.
    pub fn computed(&self, label: &dyn Computed) -> ComputedValue {
        let mut known = self.computed.lock();
        if let Some((_, value)) = known.iter().find(|(key, _)| key == label.key()) {
            return value.clone();
        }
        if known.len() == MAX_COMPUTED {
            known.remove(0);
        }
        let value = label.compute(self.document());
        known.reserve_exact(1);
        known.push((label.key().clone(), value.clone()));
        value
    }

    /// About how much memory it takes, with its entries in the indexes.
    pub fn size(&self) -> usize {
        const PER_INDEX_ENTRY: usize = 40;
        size_of::<Self>()
            + self.item.len()
            + self.attachment.len()
            + self.key.len()
            + self.labels.heap_size()
            + self.fields.heap_size()
            + PER_INDEX_ENTRY * (2 + self.labels.len() + self.fields.len())
    }

    /// The same object at the version of the event that took it out of a watch.
    pub fn at_version(&self, version: u64) -> Result<Self, Malformed> {
        Ok(Self {
            key: self.key.clone(),
            name_start: self.name_start,
            version,
            encoding: self.encoding,
            item: self.document().with_version(version)?.into(),
            attachment: self.attachment.clone(),
            labels: self.labels.clone(),
            shadowed: self.shadowed.clone(),
            fields: self.fields.clone(),
            computed: Mutex::new(self.computed.lock().clone()),
            counted: 0,
        }
        .recounted())
    }
}

/// Turns the items of one resource into [`Object`]s.
#[derive(Debug)]
pub struct Ingest {
    encoding: Encoding,
    identity: [FieldPath; 3],
    /// Sorted by name, as `field_names` is.
    fields: Vec<SelectableField>,
    field_names: Arc<[String]>,
    derive: Option<Arc<dyn Derive>>,
}

impl Ingest {
    /// Objects will be selectable by `fields`, and look as `derive` says.
    pub fn new(
        encoding: Encoding,
        mut fields: Vec<SelectableField>,
        derive: Option<Arc<dyn Derive>>,
    ) -> Self {
        fields.sort_by(|a, b| a.name().cmp(b.name()));
        fields.dedup_by(|a, b| a.name() == b.name());
        let identity = ["namespace", "name", "resourceVersion"];
        Self {
            encoding,
            identity: identity.map(|key| FieldPath::of(["metadata", key])),
            field_names: fields.iter().map(|it| it.name().to_owned()).collect(),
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
        let fields = self.fields.iter().map(|field| field.value(&mut rest));

        let mut object = Object {
            key: key(namespace, name).into(),
            name_start: namespace.len() + usize::from(!namespace.is_empty()),
            version: version.parse().unwrap_or(0),
            encoding: self.encoding,
            item: Box::default(),
            attachment: Box::default(),
            labels: document.labels()?,
            shadowed: Pairs::default(),
            fields: Fields::new(self.field_names.clone(), fields),
            computed: Mutex::default(),
            counted: 0,
        };
        let edit = match &self.derive {
            Some(derive) => derive.derive(for_derive, &object.labels, document),
            None => Edit::default(),
        };
        object.item = object.apply(&edit, document)?;
        Ok(object.recounted())
    }
}

impl Object {
    fn apply(&mut self, edit: &Edit<'_>, stored: Document<'_>) -> Result<Box<[u8]>, Malformed> {
        let changes = || {
            let all = edit.labels.iter();
            all.map(|(key, value)| (*key, value.as_deref()))
                .filter(|(key, value)| self.labels.get(key) != *value)
        };
        let mut item = Vec::new();
        if changes().next().is_none() {
            item.extend_from_slice(stored.bytes);
        } else {
            // `=` tells a stored empty value from none.
            let marked = |key| self.labels.get(key).map(|value| format!("={value}"));
            let shadowed = changes().map(|(key, _)| (key, marked(key).unwrap_or_default()));
            let (shadowed, labels) = (shadowed.collect(), self.labels.changed(changes()).collect());
            (self.shadowed, self.labels) = (shadowed, labels);
            item.reserve(stored.bytes.len() + self.labels.heap_size());
            stored.write_with_labels(&mut item, self.labels.iter())?;
        }
        if let Some((name, value)) = &edit.json_member
            && self.encoding == Encoding::Json
        {
            let labelled = std::mem::take(&mut item);
            let labelled = Document::new(self.encoding, &labelled);
            labelled.write_with_json_member(&mut item, name, Some(value.as_bytes()))?;
        }
        Ok(item.into())
    }
}
