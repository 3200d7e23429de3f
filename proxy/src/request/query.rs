//! Query strings, read as Go reads them and rewritten without touching other parameters.

use std::borrow::Cow;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

pub(super) const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Clone, Debug, Default)]
pub struct Query {
    raw: String,
    /// Whether some key has escapes, or some pair is one that Go skips. A request looks up a
    /// dozen keys, which is quick otherwise.
    is_unusual: bool,
}

pub fn has_valid_escapes(text: &str) -> bool {
    let is_hex = |digits: &[u8]| digits.iter().all(u8::is_ascii_hexdigit);
    (text.split('%').skip(1)).all(|rest| rest.as_bytes().get(..2).is_some_and(is_hex))
}

fn unescape(text: &str) -> Cow<'_, str> {
    if !text.bytes().any(|byte| matches!(byte, b'%' | b'+')) {
        return Cow::Borrowed(text);
    }
    if !text.contains('+') {
        return percent_decode_str(text).decode_utf8_lossy();
    }
    let spaced = text.replace('+', " ");
    Cow::Owned(percent_decode_str(&spaced).decode_utf8_lossy().into_owned())
}

/// The key and the still escaped value. Go skips a pair with a semicolon or a bad escape.
fn pair(part: &str) -> Option<(Cow<'_, str>, &str)> {
    let (key, value) = part.split_once('=').unwrap_or((part, ""));
    (!part.contains(';') && has_valid_escapes(part)).then(|| (unescape(key), value))
}

impl Query {
    pub fn new(raw: impl Into<String>) -> Self {
        let raw = raw.into();
        let has_escaped_key = |part: &[u8]| {
            let mut key = part.iter().take_while(|byte| **byte != b'=');
            key.any(|byte| matches!(byte, b'%' | b'+'))
        };
        let is_unusual = raw.contains(';')
            || !has_valid_escapes(&raw)
            || (raw.as_bytes().split(|byte| *byte == b'&')).any(has_escaped_key);
        Self { raw, is_unusual }
    }

    fn parts(&self) -> impl Iterator<Item = &str> {
        self.raw.split('&').filter(|part| !part.is_empty())
    }

    /// The first value of `key`, which is the one that the apiserver uses.
    pub fn get(&self, key: &str) -> Option<Cow<'_, str>> {
        if self.is_unusual {
            let mut pairs = self.parts().filter_map(pair);
            return pairs.find_map(|(name, value)| (name == key).then(|| unescape(value)));
        }
        let value = self.parts().find_map(|part| match part.strip_prefix(key)? {
            "" => Some(""),
            rest => rest.strip_prefix('='),
        });
        value.map(unescape)
    }

    /// The value of `key`; empty if there is none.
    pub fn text(&self, key: &str) -> Cow<'_, str> {
        self.get(key).unwrap_or_default()
    }

    /// A boolean of the API: any value but `0` and `false` is true, even none.
    pub fn flag(&self, key: &str) -> Option<bool> {
        (self.get(key)).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    /// A boolean that must be spelled out, as `pretty` is.
    pub fn is_true(&self, key: &str) -> bool {
        matches!(&*self.text(key), "1" | "t" | "T" | "true" | "True" | "TRUE")
    }

    /// The `timeout` parameter, if it is there and well formed.
    pub fn timeout(&self) -> Option<Duration> {
        let text = self.get("timeout")?;
        let is_go_syntax = (text.bytes()).all(|b| b.is_ascii_digit() || b".hmsun".contains(&b));
        let parsed = text.parse::<jiff::SignedDuration>().ok()?;
        is_go_syntax.then(|| parsed.unsigned_abs())
    }

    /// Whether every parameter is well formed and one of `known`.
    pub fn has_only(&self, known: &[&str]) -> bool {
        (self.parts()).all(|part| pair(part).is_some_and(|(key, _)| known.contains(&&*key)))
    }

    /// The query with `key` set to `value` alone.
    #[must_use]
    pub fn with(&self, key: &str, value: &str) -> Self {
        let mut query = self.without(&[key]);
        if !query.raw.is_empty() {
            query.raw.push('&');
        }
        query.raw.extend([key, "="]);
        query.raw.extend(utf8_percent_encode(value, ESCAPED));
        query
    }

    #[must_use]
    pub fn without(&self, keys: &[&str]) -> Self {
        let is_kept = |part: &&str| pair(part).is_some_and(|(key, _)| !keys.contains(&&*key));
        let raw = self.parts().filter(is_kept).collect::<Vec<_>>().join("&");
        Self::new(raw)
    }

    /// The query with one more term in its field selector.
    #[must_use]
    pub fn with_field_term(&self, term: &str) -> Self {
        match &*self.text("fieldSelector") {
            "" => self.with("fieldSelector", term),
            // First, so that no dangling escape in the caller's text can swallow it.
            others => self.with("fieldSelector", &format!("{term},{others}")),
        }
    }

    /// The query of a list of the state at exactly `version`.
    #[must_use]
    pub fn at_exactly(&self, version: u64) -> Self {
        (self.with("resourceVersion", &version.to_string())).with("resourceVersionMatch", "Exact")
    }

    /// `path` with this query.
    pub fn on(&self, path: &str) -> String {
        match self.raw.as_str() {
            "" => path.to_owned(),
            raw => [path, "?", raw].concat(),
        }
    }
}

/// The field selector for one name.
pub fn name_selector(name: &str) -> String {
    let mut selector = "metadata.name=".to_owned();
    for c in name.chars() {
        if matches!(c, '\\' | ',' | '=') {
            selector.push('\\');
        }
        selector.push(c);
    }
    selector
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_parameters_as_the_apiserver_does() {
        let query = Query::new("limit=%zz&limit=1;x=1&l%69mit=2&limit=3&a=b+c%2B&watch");
        assert_eq!(query.text("limit"), "2");
        assert_eq!(query.text("a"), "b c+");
        assert_eq!(query.flag("watch"), Some(true));
        assert_eq!(Query::new("watch=FALSE").flag("watch"), Some(false));
        assert!(!query.has_only(&["limit", "a", "watch"]));
    }

    #[test]
    fn a_plain_query_is_read_as_an_unusual_one_is() {
        let plain = "watchful=1&limit&watch=&a=b+c%2B=&&limit=3&=x";
        let unusual = Query::new(format!("{plain}&;"));
        assert!(!Query::new(plain).is_unusual && unusual.is_unusual);
        for key in ["watch", "watchful", "limit", "a", "x", "lim"] {
            assert_eq!(Query::new(plain).get(key), unusual.get(key), "{key}");
        }
    }

    #[test]
    fn setting_a_parameter_replaces_every_spelling_of_it() {
        let query =
            Query::new("label%53elector=a&x=%2f&labelSelector=b").with("labelSelector", "!c");
        assert_eq!(query.on("/p"), "/p?x=%2f&labelSelector=%21c");
    }

    #[test]
    fn reads_the_durations_that_client_go_sends() {
        let timeout = |text| Query::new("").with("timeout", text).timeout();
        assert_eq!(timeout("5m30s"), Some(Duration::from_secs(330)));
        assert_eq!(timeout("1.5s"), Some(Duration::from_millis(1500)));
        assert_eq!(timeout("5 minutes"), None);
    }
}
