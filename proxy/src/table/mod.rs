//! The rows of a Table, as a store keeps them.
//!
//! The apiserver writes every cell. Only where a cell shows the time since something is its text
//! replaced by that time, so that it can be printed anew for each reply. That is done only if the
//! apiserver's text agrees with the time; otherwise reads of the row are forwarded.

mod age;
mod clocks;

use http::header::DATE;
use jiff::fmt::rfc2822::DateTimeParser;
use jiff::{SignedDuration, Timestamp};
use kubeveil_cache::wire::{Document, Encoding, List, Malformed, Shape, json};
use kubeveil_cache::{Ingest, Object};
use serde_json::Value;

use crate::request::Resource;
use crate::upstream::Reply;
use age::Age;
use clocks::TimeSource;

/// How long before it arrives a cell may have been printed, in microseconds.
const MAX_DELAY: i64 = 120_000_000;
/// The difference between the two machines' clocks that `Date`, in whole seconds, cannot show.
const MAX_SKEW: SignedDuration = SignedDuration::from_secs(2);
/// In [`Cells`], the bytes 0 and 1, which JSON never holds, stand for an age and for the end of
/// its string at that index here. The time that it counts from follows in eight bytes.
const ENDINGS: [&[u8]; 2] = [b"\"", b" ago)\""];

/// What the rows of one resource share.
pub struct Table {
    /// `columnDefinitions`, in JSON.
    pub columns: Vec<u8>,
    /// How the apiserver writes a Table without rows: `[]` or `null`.
    pub no_rows: Vec<u8>,
    /// The row of a bookmark, if the apiserver has shown one.
    pub bookmark: Option<Object>,
    clocks: Vec<Option<TimeSource>>,
    /// How far the apiserver's clock is ahead.
    skew: SignedDuration,
}

/// A row up to its object: a byte that says whether it can be reproduced, and then its text.
#[derive(Clone, Copy)]
pub struct Cells<'a>(&'a [u8]);

impl<'a> Cells<'a> {
    pub fn of(object: &'a Object) -> Self {
        Self(object.attachment())
    }

    /// If not, its text is the apiserver's, which is right only as its event arrives.
    pub fn are_reproducible(self) -> bool {
        self.0.first() == Some(&1)
    }

    /// Each stretch of text, with the age that follows it.
    fn parts(self, now: i64) -> impl Iterator<Item = (&'a [u8], Option<AgeText>)> {
        let mut rest = self.0.get(1..);
        std::iter::from_fn(move || {
            let all = rest.take()?;
            let Some(at) = memchr::memchr2(0, 1, all) else {
                return Some((all, None));
            };
            let (start, after) = all[at + 1..].split_first_chunk()?;
            rest = Some(after);
            let age = Age::of_micros(now.saturating_sub(i64::from_le_bytes(*start)));
            Some((
                &all[..at],
                Some(AgeText(age, ENDINGS[usize::from(all[at])])),
            ))
        })
    }

    pub fn ages(self, now: i64) -> impl Iterator<Item = AgeText> {
        self.parts(now).filter_map(|(_, age)| age)
    }

    /// Writes the row up to the value of `object`. With `leaves_gaps`, each age is as many zero
    /// bytes as its [width](AgeText::width).
    pub fn write(self, out: &mut Vec<u8>, now: i64, leaves_gaps: bool) {
        for (text, age) in self.parts(now) {
            out.extend_from_slice(text);
            match age {
                Some(age) if leaves_gaps => out.resize(out.len() + age.width(), 0),
                Some(age) => age.write(out),
                None => {}
            }
        }
    }
}

/// An age and the rest of its cell, up to the closing quote.
#[derive(Clone, Copy)]
pub struct AgeText(Age, &'static [u8]);

impl AgeText {
    /// Room for its text, which stays the same as it ticks.
    pub fn width(self) -> usize {
        self.0.max_length() + self.1.len()
    }

    pub fn write(self, out: &mut Vec<u8>) {
        self.0.write(out);
        out.extend_from_slice(self.1);
    }
}

/// Where `part`, which is a slice of `whole`, begins.
fn offset(whole: &[u8], part: &[u8]) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

impl Table {
    /// Learns the columns from the `reply` to an empty list that was `sent` then. `None` if its rows
    /// cannot be reproduced.
    pub fn of(
        resource: &Resource,
        printer_columns: Option<&[Value]>,
        reply: &Reply,
        sent: Timestamp,
    ) -> Option<Self> {
        let date =
            (reply.headers.get(DATE)).and_then(|it| DateTimeParser::new().parse_timestamp(it).ok());
        let skew = date.map_or(SignedDuration::ZERO, |date| {
            date.duration_since(date.max(sent).min(Timestamp::now()))
        });

        let table: Value = reply.json().ok()?;
        let columns = table["columnDefinitions"].as_array()?;
        let names = Vec::from_iter(columns.iter().filter_map(|it| it["name"].as_str()));
        let clocks = match printer_columns {
            Some(printer_columns) => clocks::of_custom(printer_columns),
            None if resource.is_built_in() => clocks::of_built_in(resource.plural(), &names),
            None => None,
        };
        let member = |key| json::member(&reply.body, key).ok()?;
        let has_null_rows = member("rows")? == b"null";
        Some(Self {
            columns: member("columnDefinitions")?.to_vec(),
            no_rows: if has_null_rows { "null" } else { "[]" }.into(),
            bookmark: None,
            clocks: clocks.filter(|it| it.len() >= columns.len())?,
            skew: Some(skew)
                .filter(|it| it.abs() > MAX_SKEW)
                .unwrap_or_default(),
        })
    }

    pub fn with_bookmark(self, bookmark: Option<Object>) -> Self {
        Self { bookmark, ..self }
    }

    /// The apiserver's time, in microseconds.
    pub fn now(&self) -> i64 {
        Timestamp::now().as_microsecond() + self.skew.as_micros() as i64
    }

    /// The one row of an event.
    pub fn row_of_event(event: &[u8]) -> Result<&[u8], Malformed> {
        match List::parse(Encoding::Json, event)?.items[..] {
            [row] => Ok(row),
            _ => Err(Malformed("event of a Table")),
        }
    }

    /// The object of `row` as a plain list has it, so that one store serves both, with its cells.
    pub fn object_of_row(
        &self,
        (ingest, shape): (&Ingest, &Shape),
        row: &[u8],
    ) -> Result<Object, Malformed> {
        let member = |key| json::member(row, key)?.ok_or(Malformed("row"));
        let (cells, object) = (json::elements(member("cells")?)?, member("object")?);
        let end = offset(row, object);
        if row[end + object.len()..].trim_ascii() != b"}" {
            return Err(Malformed("row"));
        }
        let document = Document::new(Encoding::Json, object);
        let kept = self.with_times(&row[..end], &cells, document);
        let kept = kept.unwrap_or_else(|| [&[0], &row[..end]].concat());
        Ok(ingest.object(&shape.item(object)?)?.with_attachment(&kept))
    }

    /// `text` as [`Cells`]. `None` if a cell is not what its object's times give.
    fn with_times(&self, text: &[u8], cells: &[&[u8]], object: Document<'_>) -> Option<Vec<u8>> {
        let (now, mut kept, mut copied) = (self.now(), vec![1], 0);
        for (cell, source) in cells.iter().zip(&self.clocks) {
            let Some(source) = source else { continue };
            let Ok(shown) = serde_json::from_slice::<String>(cell) else {
                continue;
            };
            let (before, shown, ending) = match (source, shown.split_once('(')) {
                (TimeSource::PodRestart, Some((count, rest))) => {
                    (count.len() + 1, rest.strip_suffix(" ago)")?, 1)
                }
                (TimeSource::PodRestart, None) => continue,
                _ => (0, shown.as_str(), 0),
            };
            let start = match (source.start(object), Age::parse(shown)) {
                (Some(start), Some(shown)) => {
                    let (start, skew) = (start.as_microsecond(), MAX_SKEW.as_micros() as i64);
                    let [least, most] =
                        [-MAX_DELAY, 2 * skew].map(|it| Age::of_micros(now - start + it));
                    (least..=most).contains(&shown).then_some(start)?
                }
                // A finished Job's duration, and the text for what is no time, stay as they are.
                (None, age)
                    if age.is_none()
                        || shown == "<invalid>"
                        || matches!(source, TimeSource::JobStart) =>
                {
                    continue;
                }
                _ => return None,
            };
            let at = offset(text, cell);
            kept.extend_from_slice(text.get(copied..at + 1 + before)?);
            kept.push(ending);
            kept.extend(start.to_le_bytes());
            copied = at + cell.len();
        }
        kept.extend_from_slice(text.get(copied..)?);
        (cells.len() == self.clocks.len() && memchr::memchr2(0, 1, text).is_none()).then_some(kept)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn table_of(plural: &str, columns: &[&str]) -> Table {
        Table {
            columns: Vec::new(),
            no_rows: Vec::new(),
            bookmark: None,
            clocks: clocks::of_built_in(plural, columns).unwrap(),
            skew: SignedDuration::ZERO,
        }
    }

    fn object_of(table: &Table, created: Timestamp, cells: &[&str]) -> Object {
        let object = json!({"metadata": {"name": "a", "creationTimestamp": created}});
        let row = json!({"cells": cells, "object": object}).to_string();
        let ingest = Ingest::new(Encoding::Json, Vec::new(), None);
        let shape = Shape::metadata_only(Encoding::Json);
        (table.object_of_row((&ingest, &shape), row.as_bytes())).unwrap()
    }

    #[test]
    fn a_row_of_a_newer_kind_is_reproduced_unless_it_has_an_age_of_unknown_origin() {
        let table = table_of("evictionrequests", &["Name", "Status", "Age"]);
        let created = Timestamp::now() - SignedDuration::from_hours(9);
        for (status, is_reproducible) in [("Pending", true), ("5m", false)] {
            let object = object_of(&table, created, &["a", status, "9h"]);
            assert_eq!(Cells::of(&object).are_reproducible(), is_reproducible);
        }
    }

    #[test]
    fn a_cell_ticks_only_if_it_agrees_with_its_objects_time() {
        let table = table_of("configmaps", &["Name", "Age"]);
        let created = Timestamp::now() - SignedDuration::from_hours(9);
        let tomorrow = table.now() + SignedDuration::from_hours(24).as_micros() as i64;
        for (shown, ticks, later) in [
            ("9h", true, "33h"),
            ("4h", false, "4h"),
            ("soon", false, "soon"),
        ] {
            let object = object_of(&table, created, &["a", shown]);
            let (cells, mut written) = (Cells::of(&object), Vec::new());
            cells.write(&mut written, tomorrow, false);
            assert_eq!(cells.are_reproducible(), ticks);
            assert_eq!(
                written,
                format!(r#"{{"cells":["a","{later}"],"object":"#).as_bytes()
            );
        }
    }
}
