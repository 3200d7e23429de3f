//! The `shardSelector` of a list or a watch (KEP 5866).

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use kubeveil_cache::Object;
use kubeveil_cache::wire::FieldPath;

use super::{Query, RequestInfo, Verb};

const UID: &str = "object.metadata.uid";
const NAMESPACE: &str = "object.metadata.namespace";
/// It bounds the work for each object.
const MAX_RANGES: usize = 256;

/// The objects whose field hashes into one of some ranges. Neither field ever changes, so an
/// object is in one shard for life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardSelector {
    field: &'static str,
    ranges: Vec<Range<u128>>,
}

/// The 64-bit FNV-1a hash.
pub fn fnv1a(text: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}

fn bound(text: &str) -> Option<u128> {
    let unquoted = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    let digits = unquoted('\'')
        .or_else(|| unquoted('"'))?
        .strip_prefix("0x")?;
    let value = u128::from_str_radix(digits, 16).ok()?;
    (value <= 1 << 64 && format!("{value:016x}") == digits).then_some(value)
}

impl ShardSelector {
    /// That of a request for a collection. No other request has one.
    pub fn of(info: &RequestInfo, query: &Query) -> Option<Self> {
        let selector = matches!(info.verb, Verb::List | Verb::Watch | Verb::DeleteCollection)
            .then(|| query.get("shardSelector"));
        Self::parse(&selector??)
    }

    /// `None` for what is invalid or not plainly spelled, which is left to the apiserver.
    pub fn parse(selector: &str) -> Option<Self> {
        let (mut field, mut ranges) = (None, Vec::new());
        for range in selector.split("||") {
            let inside = range
                .trim()
                .strip_prefix("shardRange(")?
                .strip_suffix(')')?;
            let parts: Vec<_> = inside.splitn(3, ',').map(str::trim).collect();
            let [named, start, end] = parts[..] else {
                return None;
            };
            let named = [UID, NAMESPACE].into_iter().find(|it| *it == named)?;
            let range = bound(start)?..bound(end)?;
            if *field.get_or_insert(named) != named
                || range.is_empty()
                || ranges.len() == MAX_RANGES
            {
                return None;
            }
            ranges.push(range);
        }
        Some(Self {
            field: field?,
            ranges,
        })
    }

    pub fn contains(&self, object: &Object) -> bool {
        static PATH: LazyLock<FieldPath> = LazyLock::new(|| FieldPath::of(["metadata", "uid"]));
        let hash = match self.field {
            NAMESPACE => fnv1a(object.namespace()),
            _ => {
                let item = object.item();
                let uid = item.document().read(&PATH).ok();
                fnv1a(uid.as_ref().and_then(|it| it.scalar()).unwrap_or(""))
            }
        };
        self.ranges.iter().any(|it| it.contains(&hash.into()))
    }
}

/// As the apiserver prints it in `metadata.shardInfo`.
impl fmt::Display for ShardSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, Range { start, end }) in self.ranges.iter().enumerate() {
            let (or, field) = (if position == 0 { "" } else { " || " }, self.field);
            write!(
                f,
                "{or}shardRange({field}, '0x{start:016x}', '0x{end:016x}')"
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_gives_its_published_values() {
        assert_eq!(
            [fnv1a(""), fnv1a("foobar")],
            [0xcbf2_9ce4_8422_2325, 0x8594_4171_f739_67e8]
        );
    }

    #[test]
    fn only_valid_ranges_of_one_field_are_read() {
        let (low, half, end) = (
            "'0x0000000000000000'",
            "'0x8000000000000000'",
            "'0x10000000000000000'",
        );
        let range =
            |field: &str, start: &str, end: &str| format!("shardRange({field},{start},{end})");
        let both = [range(UID, low, half), range(UID, half, end)].join("||");
        let printed = both.replace(',', ", ").replace("||", " || ");
        assert_eq!(ShardSelector::parse(&both).unwrap().to_string(), printed);
        for invalid in [
            String::new(),
            range(UID, "'0x0'", half),
            range(UID, half, half),
            range(UID, low, "'0x10000000000000001'"),
            range(UID, low, "'0xFFFFFFFFFFFFFFFF'"),
            range("object.metadata.name", low, half),
            [range(UID, low, half), range(NAMESPACE, half, end)].join("||"),
        ] {
            assert_eq!(ShardSelector::parse(&invalid), None, "{invalid}");
        }
    }
}
