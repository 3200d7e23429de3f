//! Reading JSON as the apiserver does, keys that occur twice included.

use std::cell::Cell;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::{BadManifest, syntax};

/// What becomes of a key that occurs twice in a JSON object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DuplicateKeys {
    /// As in a custom resource or a patch, which the apiserver reads into maps.
    LastWins,
    /// As in a built-in object: Go reads the second value into what the first has filled.
    Merge,
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    duplicates: DuplicateKeys,
    found: &'a Cell<bool>,
}

/// Also returns whether any key occurs twice.
pub(super) fn parse(body: &[u8], duplicates: DuplicateKeys) -> Result<(Value, bool), BadManifest> {
    let (text, found) = (String::from_utf8_lossy(body), &Cell::new(false));
    let mut source = serde_json::Deserializer::from_str(&text);
    let value = Reader { duplicates, found }
        .deserialize(&mut source)
        .map_err(syntax)?;
    source.end().map_err(syntax)?;
    Ok((value, found.get()))
}

fn merge(old: &mut Value, new: Value) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, value) in new {
                merge(old.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            old.resize(new.len(), Value::Null);
            old.iter_mut()
                .zip(new)
                .for_each(|(old, new)| merge(old, new));
        }
        (old, new) => *old = new,
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, source: D) -> Result<Value, D::Error> {
        source.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut members = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            let value = entries.next_value_seed(self)?;
            let Some(old) = members.get_mut(&key) else {
                members.insert(key, value);
                continue;
            };
            self.found.set(true);
            match self.duplicates {
                DuplicateKeys::LastWins => *old = value,
                // These are structs, which `null` leaves as they are.
                DuplicateKeys::Merge if value.is_null() && matches!(&*key, "metadata" | "spec") => {
                }
                DuplicateKeys::Merge => merge(old, value),
            }
        }
        Ok(members.into())
    }
}
