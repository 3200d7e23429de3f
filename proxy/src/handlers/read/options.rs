//! The parameters of a read, as far as the cache is sure of their meaning.
//!
//! Every mix that the apiserver would refuse is left to it, so its wording reaches the client.

use std::time::Duration;

use kubeveil_cache::ContinueToken;
use kubeveil_cache::selector::{NAME_FIELD, Term, parse_fields};

use super::Bypass;
use crate::request::{Query, RequestInfo, ShardSelector, Verb};

const OF_GET: &[&str] = &[
    "resourceVersion",
    "timeout",
    "pretty",
    "includeUninitialized",
    "includeObject",
];
const OF_COLLECTION: &[&str] = &[
    "labelSelector",
    "fieldSelector",
    "shardSelector",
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

/// What `resourceVersion`, its match, `limit` and `continue` ask for together. The cached and the
/// forwarded path both go by this one reading.
#[derive(Clone, Debug)]
pub struct VersionAndPaging {
    pub version: Version,
    pub limit: Option<usize>,
    /// The key after which a paged list goes on.
    pub after: Option<String>,
    /// Whether it is how an informer lists again: a version and a limit, with no match.
    pub is_relist: bool,
}

/// The other parameters.
#[derive(Debug)]
pub struct Options {
    pub fields: Vec<Term>,
    pub shard: Option<ShardSelector>,
    pub wants_bookmarks: bool,
    /// Whether `sendInitialEvents` was given.
    pub is_watch_list: bool,
    pub timeout: Option<Duration>,
}

fn number<T: std::str::FromStr>(query: &Query, key: &str) -> Result<Option<T>, Bypass> {
    let parsed = query.get(key).map(|text| text.parse());
    parsed.transpose().map_err(|_| Bypass::Parameter)
}

impl VersionAndPaging {
    /// `None` for a mix that the apiserver would refuse, or a token that only it can read.
    pub fn parse(info: &RequestInfo, query: &Query) -> Option<Self> {
        let named = match &*query.text("resourceVersion") {
            "" => None,
            text => Some(text.parse::<u64>().ok()?),
        };
        let limit = number::<i64>(query, "limit").ok()?;
        let mut limit = limit.and_then(|it| usize::try_from(it).ok().filter(|it| *it > 0));
        let (matching, token) = (query.text("resourceVersionMatch"), query.text("continue"));
        let (not_older, mut after) = (named.map_or(Version::Fresh, Version::AtLeast), None);
        let version = match (info.verb, &*matching, named) {
            (Verb::Watch, _, Some(version @ 1..))
                if query.flag("sendInitialEvents") != Some(true) =>
            {
                Version::Exactly(version)
            }
            (Verb::Watch | Verb::Get, ..) => not_older,
            (_, "", None | Some(0)) if !token.is_empty() => {
                let token = ContinueToken::decode(&token, &info.namespace)?;
                after = Some(token.after);
                Version::Exactly(token.version)
            }
            _ if !token.is_empty() => return None,
            (_, "", Some(version @ 1..)) if limit.is_some() => Version::Exactly(version),
            (_, "Exact", Some(version @ 1..)) => Version::Exactly(version),
            (_, "", _) | (_, "NotOlderThan", Some(_)) => not_older,
            _ => return None,
        };
        // At version 0 the apiserver ignores the limit.
        limit.take_if(|_| version == Version::AtLeast(0) || info.verb != Verb::List);
        let is_relist = info.verb == Verb::List && matching.is_empty() && token.is_empty();
        Some(Self {
            version,
            limit,
            after,
            is_relist,
        })
    }
}

impl Options {
    pub fn parse(info: &RequestInfo, query: &Query) -> Result<Self, Bypass> {
        let require = |holds: bool| holds.then_some(()).ok_or(Bypass::Parameter);
        let is_get = info.verb == Verb::Get;
        require(query.has_only(if is_get { OF_GET } else { OF_COLLECTION }))?;
        require(!query.is_true("pretty"))?;
        require(query.text("timeout").is_empty() || query.timeout().is_some())?;
        let version = query.text("resourceVersion");
        let is_plain = !version.starts_with(['0', '+', '-']) && version.parse::<i64>().is_ok();
        require(is_plain || matches!(&*version, "" | "0"))?;
        let seconds = number::<u32>(query, "timeoutSeconds")?.filter(|seconds| *seconds > 0);
        let shard = ShardSelector::of(info, query);
        require(shard.is_some() || query.text("shardSelector").is_empty())?;
        let mut options = Self {
            shard,
            fields: parse_fields(&query.text("fieldSelector")).map_err(|_| Bypass::Selector)?,
            wants_bookmarks: query.flag("allowWatchBookmarks") == Some(true),
            is_watch_list: false,
            timeout: (seconds.map(|seconds| Duration::from_secs(seconds.into())))
                // The apiserver sets no deadline on a watch.
                .or(query
                    .timeout()
                    .filter(|it| !it.is_zero() && info.verb != Verb::Watch)),
        };
        let initial_events = query.flag("sendInitialEvents");
        if info.verb != Verb::Watch {
            return require(initial_events.is_none()).map(|()| options);
        }
        require(query.text("continue").is_empty())?;
        options.is_watch_list = match (initial_events, &*query.text("resourceVersionMatch")) {
            (None, "") => false,
            (Some(true), "NotOlderThan") if options.wants_bookmarks => true,
            _ => return Err(Bypass::Parameter),
        };
        if !info.name.is_empty() {
            require(options.fields.is_empty())?;
            options.fields.push(Term::equals(NAME_FIELD, &info.name));
        }
        Ok(options)
    }
}
