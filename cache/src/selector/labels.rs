//! The grammar of label selectors.

use std::iter::Peekable;

use super::BadSelector::{self, Syntax, TooLarge};
use super::{MAX_TERMS, MAX_VALUES, Operator, Term};

const SYMBOLS: [&str; 9] = ["!=", "==", "=", "!", "(", ")", ",", ">", "<"];
const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(SPACE);
        let word = rest.find(|c| SPACE.contains(&c) || "=!(),><".contains(c));
        let length = match word.unwrap_or(rest.len()) {
            0 => SYMBOLS.iter().find(|s| rest.starts_with(**s))?.len(),
            length => length,
        };
        let (token, after) = rest.split_at(length);
        rest = after;
        Some(token)
    })
}

/// Reads a label selector. An empty one has no terms.
pub fn parse_labels(selector: &str) -> Result<Vec<Term>, BadSelector> {
    let mut parser = Parser {
        tokens: tokens(selector).peekable(),
        values: 0,
    };
    let mut terms = Vec::new();
    while parser.tokens.peek().is_some() {
        if !terms.is_empty() && !parser.eat(",") {
            return Err(Syntax("expected a comma between terms"));
        }
        if terms.len() == MAX_TERMS {
            return Err(TooLarge);
        }
        terms.push(parser.term()?);
    }
    Ok(terms)
}

struct Parser<I: Iterator> {
    tokens: Peekable<I>,
    values: usize,
}

impl<'a, I: Iterator<Item = &'a str>> Parser<I> {
    fn eat(&mut self, symbol: &str) -> bool {
        self.tokens.next_if(|token| *token == symbol).is_some()
    }

    fn word(&mut self) -> Option<&'a str> {
        self.tokens.next_if(|token| !SYMBOLS.contains(token))
    }

    fn term(&mut self) -> Result<Term, BadSelector> {
        let negated = self.eat("!");
        let key = self.word().filter(|key| is_label_key(key));
        let key = key.ok_or(Syntax("expected a label key"))?.to_owned();
        let operator = match self.tokens.next_if(|token| *token != ",") {
            None if negated => Operator::Absent,
            None => Operator::Exists,
            Some(_) if negated => return Err(Syntax("a negated key takes no operator")),
            Some("=" | "==") => Operator::In(vec![self.value()?]),
            Some("!=") => Operator::NotIn(vec![self.value()?]),
            Some("in") => Operator::In(self.set()?),
            Some("notin") => Operator::NotIn(self.set()?),
            Some(">") => Operator::Greater(self.integer()?),
            Some("<") => Operator::Less(self.integer()?),
            Some(_) => return Err(Syntax("expected in, notin, =, ==, !=, > or <")),
        };
        Ok(Term { key, operator })
    }

    fn value(&mut self) -> Result<String, BadSelector> {
        self.values += 1;
        match self.word().unwrap_or("") {
            _ if self.values > MAX_VALUES => Err(TooLarge),
            value if is_label_value(value) => Ok(value.to_owned()),
            _ => Err(Syntax("expected a label value")),
        }
    }

    fn integer(&mut self) -> Result<i64, BadSelector> {
        let value = self.value()?;
        value.parse().map_err(|_| Syntax("expected an integer"))
    }

    fn set(&mut self) -> Result<Vec<String>, BadSelector> {
        if !self.eat("(") {
            return Err(Syntax("expected ("));
        }
        let mut set = vec![self.value()?];
        while self.eat(",") {
            set.push(self.value()?);
        }
        if !self.eat(")") {
            return Err(Syntax("expected , or )"));
        }
        // Versions of the apiserver disagree on `(a,,)`, so leave it to the one that runs.
        if set.len() > 2 && set.ends_with(&[String::new(), String::new()]) {
            return Err(Syntax("expected a value after two commas"));
        }
        set.sort_unstable();
        set.dedup();
        Ok(set)
    }
}

fn is_word(text: &str, is_edge: fn(&u8) -> bool, inside: &[u8]) -> bool {
    let bytes = text.as_bytes();
    bytes.first().is_some_and(is_edge)
        && bytes.last().is_some_and(is_edge)
        && bytes.iter().all(|b| is_edge(b) || inside.contains(b))
}

/// Whether Kubernetes accepts `value` as the value of a label.
pub fn is_label_value(value: &str) -> bool {
    value.is_empty() || (value.len() <= 63 && is_word(value, u8::is_ascii_alphanumeric, b"-_."))
}

/// Whether Kubernetes accepts `key` as the key of a label.
pub fn is_label_key(key: &str) -> bool {
    let is_dns_edge = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    let is_subdomain = |prefix: &str| {
        prefix.len() <= 253 && prefix.split('.').all(|p| is_word(p, is_dns_edge, b"-"))
    };
    let name = match key.split_once('/') {
        Some((prefix, name)) if is_subdomain(prefix) => name,
        Some(_) => return false,
        None => key,
    };
    !name.is_empty() && is_label_value(name)
}
