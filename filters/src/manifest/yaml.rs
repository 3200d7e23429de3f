//! Reading YAML as the apiserver does.
//!
//! Its reader follows YAML 1.1 with Go's numbers, and no Rust crate gives the same types. So only
//! the syntax is left to a parser: `on` is true even as a key, `0644` is octal, and `123e4567` is a
//! string because no float holds it.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Tag};

use super::{BadManifest, MAX_DEPTH, syntax};

/// How many bytes anchors and aliases may copy, which is as much as a body may have.
const MAX_COPIED: usize = 3 << 20;
/// What a node counts for besides its text.
const NODE_BYTES: usize = 32;
const YAML_TAGS: &str = "tag:yaml.org,2002:";
const MERGE_KEY: &str = "<<";

struct Reader<I> {
    events: I,
    anchors: HashMap<usize, Value>,
    copied: usize,
    is_ambiguous: bool,
}

/// The first document, and whether the apiserver might read it otherwise: if a key occurs twice, or
/// it has a tag, or a character that only YAML 1.1 takes for a line break.
pub(super) fn parse(body: &[u8]) -> Result<(Value, bool), BadManifest> {
    let text = std::str::from_utf8(body).map_err(syntax)?;
    let events = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    let mut reader = Reader {
        events: events.map(|it| it.map(|(event, _)| event).map_err(syntax)),
        anchors: HashMap::new(),
        copied: 0,
        is_ambiguous: text.contains(['\u{85}', '\u{2028}', '\u{2029}']),
    };
    let root = reader.next()?.ok_or_else(|| syntax("it is empty"))?;
    Ok((reader.node(root, 0)?, reader.is_ambiguous))
}

/// The size of `value` in bytes, roughly, and its depth.
fn measure(value: &Value) -> (usize, usize) {
    let add = |(bytes, depth): (usize, usize), (key, child): (usize, &Value)| {
        let (more, below) = measure(child);
        (bytes + key + more, depth.max(below + 1))
    };
    match value {
        Value::Array(items) => items.iter().map(|it| (0, it)).fold((NODE_BYTES, 0), add),
        Value::Object(members) => members
            .iter()
            .map(|(key, it)| (key.len(), it))
            .fold((NODE_BYTES, 0), add),
        scalar => (NODE_BYTES + scalar.as_str().map_or(0, str::len), 0),
    }
}

impl<'a, I: Iterator<Item = Result<Event<'a>, BadManifest>>> Reader<I> {
    /// The start of the next node, or `None` at the end of a collection.
    fn next(&mut self) -> Result<Option<Event<'a>>, BadManifest> {
        while let Some(event) = self.events.next().transpose()? {
            match event {
                Event::SequenceEnd | Event::MappingEnd => break,
                event if event.is_node() => return Ok(Some(event)),
                _ => {}
            }
        }
        Ok(None)
    }

    fn count_copy(&mut self, value: &Value, depth: usize) -> Result<(), BadManifest> {
        let (bytes, below) = measure(value);
        self.copied += bytes;
        match (self.copied > MAX_COPIED, depth + below > MAX_DEPTH) {
            (true, _) => Err(BadManifest::Limit(
                "bytes that YAML aliases copy",
                MAX_COPIED,
            )),
            (_, true) => Err(BadManifest::Limit("levels of nesting", MAX_DEPTH)),
            _ => Ok(()),
        }
    }

    fn node(&mut self, start: Event<'a>, depth: usize) -> Result<Value, BadManifest> {
        if depth > MAX_DEPTH {
            return Err(BadManifest::Limit("levels of nesting", MAX_DEPTH));
        }
        self.is_ambiguous |= start.tag().is_some();
        let anchor = start.anchor_id();
        let value = match start {
            Event::Scalar(text, style, _, tag) => scalar(&text, style, tag.as_deref())?,
            Event::SequenceStart(..) => {
                let mut items = Vec::new();
                while let Some(item) = self.next()? {
                    items.push(self.node(item, depth + 1)?);
                }
                items.into()
            }
            Event::MappingStart(..) => self.mapping(depth + 1)?.into(),
            alias => {
                let value = alias
                    .alias_id()
                    .and_then(|id| self.anchors.get(&id))
                    .cloned();
                let value = value.ok_or_else(|| syntax("an alias names no finished anchor"))?;
                self.count_copy(&value, depth)?;
                value
            }
        };
        if let Some(id) = anchor {
            self.count_copy(&value, depth)?;
            self.anchors.insert(id, value.clone());
        }
        Ok(value)
    }

    fn mapping(&mut self, depth: usize) -> Result<Map<String, Value>, BadManifest> {
        let mut members = Map::new();
        while let Some(key) = self.next()? {
            let is_tagged = key
                .tag()
                .is_some_and(|it| it.suffix_in_namespace(YAML_TAGS).as_deref() == Some("merge"));
            let merges = key.scalar().is_some_and(|(text, style)| {
                text == MERGE_KEY && (is_tagged || style == ScalarStyle::Plain)
            });
            let key = self.node(key, depth)?;
            let value = self.next()?.ok_or_else(|| syntax("a key has no value"))?;
            let entries = match (merges, self.node(value, depth)?, key) {
                // A merge overrides the keys before it, and of a list the first map wins.
                (true, Value::Array(maps), _) => maps.into_iter().rev().collect(),
                (true, map, _) => vec![map],
                (_, value, Value::String(key)) => vec![Map::from_iter([(key, value)]).into()],
                (_, value, key @ (Value::Bool(_) | Value::Number(_))) => {
                    vec![Map::from_iter([(key.to_string(), value)]).into()]
                }
                _ => return Err(syntax("a key is no string, number or boolean")),
            };
            for map in entries {
                let Value::Object(map) = map else {
                    return Err(syntax("only maps can be merged"));
                };
                for (key, value) in map {
                    self.is_ambiguous |= members.insert(key, value).is_some();
                }
            }
        }
        Ok(members)
    }
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, BadManifest> {
    match tag
        .map(|it| it.suffix_in_namespace(YAML_TAGS).unwrap_or_default())
        .as_deref()
    {
        None if style == ScalarStyle::Plain => plain(text),
        Some("null" | "bool" | "int" | "float") => plain(text),
        Some("binary") => {
            let bytes = BASE64_STANDARD
                .decode(text.replace(['\r', '\n'], ""))
                .map_err(syntax)?;
            Ok(String::from_utf8_lossy(&bytes).into())
        }
        _ => Ok(text.into()),
    }
}

fn plain(text: &str) -> Result<Value, BadManifest> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            false.into()
        }
        _ if matches!(text, ".nan" | ".NaN" | ".NAN")
            || matches!(
                text.strip_prefix(['+', '-']).unwrap_or(text),
                ".inf" | ".Inf" | ".INF"
            ) =>
        {
            return Err(syntax(format!("JSON has no number {text}")));
        }
        _ if text.starts_with(|it| matches!(it, '0'..='9' | '+' | '-' | '.')) => {
            let digits = text.replace('_', "");
            integer(&digits)
                .or_else(|| float(&digits))
                .unwrap_or_else(|| text.into())
        }
        _ => text.into(),
    })
}

fn integer(text: &str) -> Option<Value> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let size = u64::from_str_radix(digits, radix)
        .ok()
        .filter(|_| !digits.starts_with('+'))?;
    match text.starts_with('-') {
        true => 0_i64.checked_sub_unsigned(size).map(Into::into),
        false => Some(size.into()),
    }
}

fn float(text: &str) -> Option<Value> {
    let number = text.parse::<f64>().ok().filter(|it| it.is_finite())?;
    // Go writes a whole number without a point, so it fits a field for integers.
    Some(
        number
            .to_string()
            .parse::<i64>()
            .map_or(number.into(), Into::into),
    )
}
