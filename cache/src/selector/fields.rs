//! The grammar of field selectors.

use super::BadSelector::{self, Syntax, TooLarge};
use super::{MAX_TERMS, Operator, Term};

/// Reads a field selector. Whether a resource supports its fields is not checked here.
pub fn parse_fields(selector: &str) -> Result<Vec<Term>, BadSelector> {
    let mut escaped = false;
    let is_separator = |c| {
        let was_escaped = escaped;
        escaped = !was_escaped && c == '\\';
        !was_escaped && c == ','
    };
    let parts = selector.split(is_separator).filter(|part| !part.is_empty());
    let terms: Vec<_> = parts
        .take(MAX_TERMS + 1)
        .map(term)
        .collect::<Result<_, _>>()?;
    match terms.len() {
        0..=MAX_TERMS => Ok(terms),
        _ => Err(TooLarge),
    }
}

fn term(part: &str) -> Result<Term, BadSelector> {
    let (key, value) = part.split_once('=').ok_or(Syntax("expected = or !="))?;
    Ok(match key.strip_suffix('!') {
        Some(key) => Term {
            key: key.to_owned(),
            operator: Operator::NotIn(vec![unescape(value)?]),
        },
        None => Term::equals(key, &unescape(value.strip_prefix('=').unwrap_or(value))?),
    })
}

fn unescape(value: &str) -> Result<String, BadSelector> {
    let mut chars = value.chars();
    let mut plain = String::with_capacity(value.len());
    while let Some(c) = chars.next() {
        plain.push(match c {
            '=' => return Err(Syntax("unescaped = in a value")),
            '\\' => (chars.next())
                .filter(|c| matches!(c, '\\' | ',' | '='))
                .ok_or(Syntax("invalid escape in a value"))?,
            _ => c,
        });
    }
    Ok(plain)
}
