//! Whether an object has been pending since it was created.
//!
//! Anyone who may patch an object at the apiserver can give it the marks, and must not get it
//! deleted that way. No field of an object is safe from such a patch, so its history decides.

use std::time::Duration;

use http::StatusCode;
use kubeveil_filters::initializers::{PendingObject, has_gate};
use moka::future::Cache;
use serde_json::Value;

use super::ObjectRef;
use crate::controllers::Result;
use crate::request::{Query, View, name_selector};
use crate::upstream::{Upstream, UpstreamRequest};

/// The most versions of one object that are read.
const MAX_VERSIONS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Birth {
    Pending,
    /// It got the marks later.
    Released,
    /// Its first version cannot be read any more.
    Unknown,
}

/// By uid.
pub struct Births(Cache<String, Birth>);

impl Default for Births {
    fn default() -> Self {
        let cache = Cache::builder().max_capacity(100_000);
        Self(cache.time_to_idle(Duration::from_secs(3600)).build())
    }
}

fn metadata<'a>(object: &'a Value, key: &str) -> &'a str {
    object["metadata"][key].as_str().unwrap_or("")
}

impl Births {
    /// What has been found out about `object`, if anything has.
    pub(super) async fn known(&self, object: &Value) -> Option<Birth> {
        self.0.get(metadata(object, "uid")).await
    }

    pub(super) async fn find(
        &self,
        upstream: &Upstream,
        at: ObjectRef<'_>,
        object: &Value,
    ) -> Result<Birth> {
        if let Some(known) = self.known(object).await {
            return Ok(known);
        }
        // A pod can get a scheduling gate only as it is created.
        let birth = match at.resource.name() == "pods" && has_gate(object) {
            true => Birth::Pending,
            false => read_history(upstream, at, object).await?,
        };
        self.0
            .insert(metadata(object, "uid").to_owned(), birth)
            .await;
        Ok(birth)
    }
}

async fn read_history(upstream: &Upstream, at: ObjectRef<'_>, object: &Value) -> Result<Birth> {
    let version_of = |object: &Value| metadata(object, "resourceVersion").parse::<u64>().ok();
    let mut version = version_of(object);
    for _ in 0..MAX_VERSIONS {
        let Some(later @ 2..) = version else {
            break;
        };
        let query = Query::default()
            .with_field_term(&name_selector(at.name))
            .at_exactly(later - 1);
        let outgoing = UpstreamRequest::get(query.on(&at.resource.path(at.namespace, "")));
        let reply = upstream
            .fetch_own(outgoing.accept_view(View::MetadataList))
            .await?;
        if reply.status == StatusCode::GONE {
            break;
        }
        let list: Value = reply.success()?.json()?;
        // An aggregated API may keep no history, and answer with the present.
        if version_of(&list) != Some(later - 1) {
            break;
        }
        let mut items = list["items"].as_array().into_iter().flatten();
        match items.find(|it| metadata(it, "uid") == metadata(object, "uid")) {
            None => return Ok(Birth::Pending),
            Some(earlier) if PendingObject::of(earlier).is_none() => return Ok(Birth::Released),
            Some(earlier) => version = version_of(earlier),
        }
    }
    Ok(Birth::Unknown)
}
