//! An object in the form in which it is kept and served.

use std::borrow::Cow;
use std::sync::Arc;

use lz4_flex::block;
use parking_lot::Mutex;

use crate::memory::Counted;
use crate::wire::{Document, Encoding, Malformed};
use crate::{Computed, ComputedValue, Pairs, SharedPairs};

/// How many computed labels a store indexes.
pub(crate) const MAX_INDEXED: usize = 8;
/// How many the watchers of one namespace select on, and how many those of the whole cluster do.
pub(crate) const MAX_WATCHED: usize = 16;
/// How many an object remembers: all that an event can need, so that it works out each once.
const MAX_COMPUTED: usize = MAX_INDEXED + 2 * MAX_WATCHED;

/// One version of one object.
#[derive(Debug)]
pub struct Object {
    key: Arc<str>,
    name_start: u8,
    version: u64,
    encoding: Encoding,
    /// The item, or with a dictionary its LZ4 block.
    bytes: Box<[u8]>,
    item_size: u32,
    /// Always a whole object.
    dictionary: Option<Arc<Object>>,
    attachment: Box<[u8]>,
    labels: Pairs,
    fields: Pairs,
    /// Whether it holds only those that differ from its dictionary's.
    shares_labels: bool,
    shares_fields: bool,
    /// The stored values of the labels that were derived. `=` tells an empty value from none.
    shadowed: Option<Box<Pairs>>,
    computed: Mutex<ComputedValues>,
    size: Counted,
}

type ComputedValues = Box<[(Arc<str>, ComputedValue)]>;

/// An object as it is served, in the form that it has inside a list.
#[derive(Debug, PartialEq, Eq)]
pub struct Item<'a>(Encoding, Cow<'a, [u8]>);

impl Item<'_> {
    /// For reading and splicing it.
    pub fn document(&self) -> Document<'_> {
        Document::new(self.0, &self.1)
    }

    /// Its bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.1
    }
}

pub(crate) fn key(namespace: &str, name: &str) -> String {
    match namespace {
        "" => name.to_owned(),
        _ => [namespace, "/", name].concat(),
    }
}

/// Lengths are kept narrow, since every byte of the header counts a million times.
fn length<T: TryFrom<usize>>(bytes: usize) -> Result<T, Malformed> {
    T::try_from(bytes).or(Err(Malformed("object")))
}

impl Object {
    pub(crate) fn new(
        (namespace, name, version): (&str, &str, u64),
        (encoding, item): (Encoding, Vec<u8>),
        (labels, shadowed): (Pairs, Option<Pairs>),
        fields: Pairs,
    ) -> Result<Self, Malformed> {
        let object = Self {
            key: key(namespace, name).into(),
            name_start: length(namespace.len() + usize::from(!namespace.is_empty()))?,
            version,
            encoding,
            item_size: length(item.len())?,
            bytes: item.into(),
            dictionary: None,
            attachment: Box::default(),
            labels,
            fields,
            shares_labels: false,
            shares_fields: false,
            shadowed: shadowed.map(Box::new),
            computed: Mutex::default(),
            size: Counted::default(),
        };
        Ok(object.recounted())
    }

    /// `namespace/name`, or `name`. Lists are in the byte order of keys, as in etcd.
    pub fn key(&self) -> &Arc<str> {
        &self.key
    }

    /// The object's name.
    pub fn name(&self) -> &str {
        &self.key[self.name_start as usize..]
    }

    /// The object's namespace; empty if it has none.
    pub fn namespace(&self) -> &str {
        &self.key[..self.name_start.saturating_sub(1) as usize]
    }

    /// Its resourceVersion; 0 if it has none that is a number.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// How its item is encoded.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// How many bytes its item has.
    pub fn item_size(&self) -> usize {
        self.item_size as usize
    }

    /// Its item, decompressed if need be.
    pub fn item(&self) -> Item<'_> {
        if self.dictionary.is_none() {
            return Item(self.encoding, Cow::Borrowed(&self.bytes));
        }
        let mut buffer = Vec::new();
        self.document(&mut buffer);
        Item(self.encoding, buffer.into())
    }

    /// As [`item`](Self::item), with a `buffer` that can serve many objects.
    pub fn document<'a>(&'a self, buffer: &'a mut Vec<u8>) -> Document<'a> {
        let Some(dictionary) = &self.dictionary else {
            return Document::new(self.encoding, &self.bytes);
        };
        buffer.resize(self.item_size(), 0);
        let written = block::decompress_into_with_dict(&self.bytes, buffer, &dictionary.bytes);
        // The block was made here, against these very bytes.
        assert_eq!(written.ok(), Some(buffer.len()), "a block is corrupt");
        Document::new(self.encoding, buffer)
    }

    /// Whether both have the same item and attachment.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.version == other.version
            && self.attachment == other.attachment
            && self.item() == other.item()
    }

    /// The LZ4 block of `item`, with this whole object as its dictionary.
    pub(crate) fn compress<'a>(&self, item: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
        buffer.resize(block::get_maximum_output_size(item.len()), 0);
        let written = block::compress_into_with_dict(item, buffer, &self.bytes);
        &buffer[..written.expect("the buffer has room for any block")]
    }

    /// This whole object, held as the `block` that `dictionary` made of it.
    pub(crate) fn compressed(mut self, block: &[u8], dictionary: Arc<Self>) -> Self {
        self.shares_labels = self.labels.share(&dictionary.labels);
        self.shares_fields = self.fields.share(&dictionary.fields);
        (self.bytes, self.dictionary) = (block.into(), Some(dictionary));
        self.recounted()
    }

    /// The whole object that it keeps alive, if it is compressed.
    pub fn dictionary(&self) -> Option<&Self> {
        self.dictionary.as_deref()
    }

    /// The same object, with bytes that the store keeps beside it and does not read.
    #[must_use]
    pub fn with_attachment(mut self, attachment: &[u8]) -> Self {
        self.attachment = attachment.into();
        self.recounted()
    }

    /// What [`with_attachment`](Self::with_attachment) gave it, such as the cells of its row.
    pub fn attachment(&self) -> &[u8] {
        &self.attachment
    }

    /// Its labels as served, derived ones included.
    pub fn labels(&self) -> SharedPairs<'_> {
        let shared = self.dictionary().filter(|_| self.shares_labels);
        self.labels.over(shared.map(|it| &it.labels))
    }

    /// The value that etcd holds for a label, whatever was derived in its place.
    pub fn stored_label(&self, key: &str) -> Option<&str> {
        match self.shadowed.as_ref().and_then(|it| it.get(key)) {
            Some(marked) => marked.strip_prefix('='),
            None => self.labels().get(key),
        }
    }

    pub(crate) fn fields(&self) -> SharedPairs<'_> {
        let shared = self.dictionary().filter(|_| self.shares_fields);
        self.fields.over(shared.map(|it| &it.fields))
    }

    /// The value of a computed label. It is worked out once, for all readers.
    pub fn computed(&self, label: &dyn Computed) -> ComputedValue {
        let mut known = self.computed.lock();
        if let Some((_, value)) = known.iter().find(|(key, _)| key == label.key()) {
            return value.clone();
        }
        let value = label.compute(self.item().document());
        let kept = known.iter().skip(usize::from(known.len() == MAX_COMPUTED));
        *known = (kept.cloned())
            .chain([(label.key().clone(), value.clone())])
            .collect();
        value
    }

    /// Frees the value of the computed label `key`.
    pub(crate) fn forget(&self, key: &str) {
        let mut known = self.computed.lock();
        *known = (known.iter().filter(|it| *it.0 != *key).cloned()).collect();
    }

    /// About how much memory it takes in a store, without its dictionary.
    pub fn size(&self) -> usize {
        self.size.get()
    }

    fn recounted(mut self) -> Self {
        /// Its entry in a half-full tree, and the counts of its two `Arc`s.
        const OVERHEAD: usize = 2 * 24 + 2 * 16;
        let shadowed = self.shadowed.as_deref();
        let asked = size_of::<Self>()
            + OVERHEAD
            + self.key.len()
            + self.bytes.len()
            + self.attachment.len()
            + self.labels.heap_size()
            + self.fields.heap_size()
            + shadowed.map_or(0, |it| size_of::<Pairs>() + it.heap_size());
        // The allocator rounds each size up, by an eighth on average.
        self.size.set(asked + asked / 8);
        self
    }

    /// The same object at the version of the event that took it out of a watch.
    pub fn at_version(&self, version: u64) -> Result<Self, Malformed> {
        let item = self.item().document().with_version(version)?;
        let object = Self {
            key: self.key.clone(),
            version,
            item_size: length(item.len())?,
            bytes: match &self.dictionary {
                Some(dictionary) => dictionary.compress(&item, &mut Vec::new()).into(),
                None => item.into(),
            },
            dictionary: self.dictionary.clone(),
            attachment: self.attachment.clone(),
            labels: self.labels.clone(),
            fields: self.fields.clone(),
            shadowed: self.shadowed.clone(),
            computed: Mutex::new(self.computed.lock().clone()),
            size: Counted::default(),
            ..*self
        };
        Ok(object.recounted())
    }
}
