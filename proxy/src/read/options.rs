//! The parameters of a read, as far as the cache is sure of their meaning.
//!
//! Every mix that the apiserver would refuse is left to it, so its wording reaches the client.

use std::time::Duration;

use kubeveil_cache::ContinueToken;
use kubeveil_cache::selector::{NAME_FIELD, Term, parse_fields};

use super::Bypass;
use crate::request::{Query, RequestInfo, Verb};

const OF_GET: &[&str] = &[
    "resourceVersion",
    "timeout",
    "pretty",
    "includeUninitialized",
];
const OF_COLLECTION: &[&str] = &[
    "labelSelector",
    "fieldSelector",
    "resourceVersion",
    "resourceVersionMatch",
    "limit",
    "continue",
    "watch",
    "allowWatchBookmarks",
    "sendInitialEvents",
    "timeoutSeconds",
    "timeout",
    "pretty",
    "includeUninitialized",
    "includeObject",
];

/// Which state a read is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// With every write that finished before the read began.
    Fresh,
    /// `AtLeast(0)` is any state.
    AtLeast(u64),
    /// For a watch: no initial state, only the changes after it.
    Exactly(u64),
}

#[derive(Debug)]
pub struct Options {
    pub version: Version,
    pub fields: Vec<Term>,
    pub limit: Option<usize>,
    /// The key after which a paged list goes on.
    pub after: Option<String>,
    pub wants_bookmarks: bool,
    /// Whether `sendInitialEvents` was given.
    pub is_watch_list: bool,
    pub timeout: Option<Duration>,
}

fn number<T: std::str::FromStr>(query: &Query, key: &str) -> Result<Option<T>, Bypass> {
    let parsed = query.get(key).map(|text| text.parse());
    parsed.transpose().map_err(|_| Bypass::Parameter)
}

fn named_version(query: &Query) -> Result<Option<u64>, Bypass> {
    match &*query.text("resourceVersion") {
        "" => Ok(None),
        "0" => Ok(Some(0)),
        text if text.starts_with(['0', '+', '-']) => Err(Bypass::Parameter),
        _ => Ok(number::<i64>(query, "resourceVersion")?.map(i64::cast_unsigned)),
    }
}

fn limit(query: &Query) -> Result<Option<usize>, Bypass> {
    let limit = number::<i64>(query, "limit")?.and_then(|it| usize::try_from(it).ok());
    Ok(limit.filter(|limit| *limit > 0))
}

impl Version {
    /// What a list asks for, unless it has a continue token or the apiserver would refuse it.
    pub fn of_first_page(query: &Query) -> Option<Self> {
        if !query.text("continue").is_empty() {
            return None;
        }
        let (named, limit) = (named_version(query).ok()?, limit(query).ok()?);
        Self::of(&query.text("resourceVersionMatch"), named, limit)
    }

    fn of(matching: &str, named: Option<u64>, limit: Option<usize>) -> Option<Self> {
        match (matching, named) {
            ("", None) => Some(Self::Fresh),
            ("", Some(version @ 1..)) if limit.is_some() => Some(Self::Exactly(version)),
            ("" | "NotOlderThan", Some(version)) => Some(Self::AtLeast(version)),
            ("Exact", Some(version @ 1..)) => Some(Self::Exactly(version)),
            _ => None,
        }
    }
}

impl Options {
    pub fn parse(target: &RequestInfo, query: &Query) -> Result<Self, Bypass> {
        let require = |holds: bool| holds.then_some(()).ok_or(Bypass::Parameter);
        let is_get = target.verb == Verb::Get;
        require(query.has_only(if is_get { OF_GET } else { OF_COLLECTION }))?;
        require(!query.is_true("pretty"))?;
        require(query.text("timeout").is_empty() || query.timeout().is_some())?;
        let named = named_version(query)?;
        let seconds = number::<u32>(query, "timeoutSeconds")?.filter(|seconds| *seconds > 0);
        let mut options = Self {
            version: named.map_or(Version::Fresh, Version::AtLeast),
            fields: parse_fields(&query.text("fieldSelector")).map_err(|_| Bypass::Selector)?,
            limit: limit(query)?,
            after: None,
            wants_bookmarks: query.flag("allowWatchBookmarks") == Some(true),
            is_watch_list: false,
            timeout: (seconds.map(|seconds| Duration::from_secs(seconds.into())))
                .or(query.timeout().filter(|it| !it.is_zero())),
        };
        let (matching, token) = (query.text("resourceVersionMatch"), query.text("continue"));
        let initial_events = query.flag("sendInitialEvents");
        if target.verb == Verb::Watch {
            require(token.is_empty())?;
            match (initial_events, &*matching, named) {
                (None, "", None | Some(0)) => {}
                (None, "", Some(version)) => options.version = Version::Exactly(version),
                (Some(true), "NotOlderThan", _) if options.wants_bookmarks => {
                    options.is_watch_list = true;
                }
                _ => return Err(Bypass::Parameter),
            }
            if !target.name.is_empty() {
                require(options.fields.is_empty())?;
                options.fields.push(Term::equals(NAME_FIELD, &target.name));
            }
            return Ok(options);
        }
        require(initial_events.is_none())?;
        if token.is_empty() {
            let version = Version::of(&matching, named, options.limit);
            options.version = version.ok_or(Bypass::Parameter)?;
            (options.limit).take_if(|_| options.version == Version::AtLeast(0));
        } else {
            require(matching.is_empty() && matches!(named, None | Some(0)))?;
            let token = ContinueToken::decode(&token, &target.namespace);
            let token = token.ok_or(Bypass::Parameter)?;
            (options.version, options.after) = (Version::Exactly(token.version), Some(token.after));
        }
        Ok(options)
    }
}
