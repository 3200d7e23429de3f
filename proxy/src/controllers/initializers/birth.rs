//! Whether an object has been pending since it was created.
//!
//! Anyone who may patch an object at the apiserver can give it the marks, and must not get it
//! deleted that way. No field of an object is safe from such a patch, so its history decides.

use std::time::Duration;

use http::StatusCode;
use kubeveil_filters::initializers::PendingObject;
use moka::future::Cache;
use serde_json::Value;

use super::ObjectRef;
use crate::base::request::{Query, View, name_selector};
use crate::client::{Upstream, UpstreamRequest};
use crate::controllers::Result;

/// An object that has been written more often than this is not taken to be born pending.
const MAX_VERSIONS: usize = 256;

/// By uid, whether the object was born pending.
pub struct Births(Cache<String, bool>);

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
    pub(super) async fn is_confirmed(&self, object: &Value) -> bool {
        self.0.get(metadata(object, "uid")).await == Some(true)
    }

    /// False if any version of `object` that the apiserver still has is not pending.
    pub(super) async fn was_born_pending(
        &self,
        upstream: &Upstream,
        at: ObjectRef<'_>,
        object: &Value,
    ) -> Result<bool> {
        let uid = metadata(object, "uid");
        if let Some(known) = self.0.get(uid).await {
            return Ok(known);
        }
        let is_born_pending = Self::read_history(upstream, at, object).await?;
        self.0.insert(uid.to_owned(), is_born_pending).await;
        Ok(is_born_pending)
    }

    async fn read_history(upstream: &Upstream, at: ObjectRef<'_>, object: &Value) -> Result<bool> {
        let uid = metadata(object, "uid");
        let version_of = |object: &Value| metadata(object, "resourceVersion").parse::<u64>().ok();
        let mut version = version_of(object);
        for _ in 0..MAX_VERSIONS {
            let Some(later @ 2..) = version else {
                return Ok(true);
            };
            let query = Query::default()
                .with_field_term(&name_selector(at.name))
                .at_exactly(later - 1);
            let outgoing = UpstreamRequest::get(query.on(&at.resource.path(at.namespace, "")));
            let reply = upstream
                .fetch_own(outgoing.accept_view(View::MetadataList))
                .await?;
            // Marks that are older than the history were looked into while they were new.
            if reply.status == StatusCode::GONE {
                return Ok(true);
            }
            let list: Value = reply.success()?.json()?;
            let earlier = &list["items"][0];
            if metadata(earlier, "uid") != uid {
                return Ok(true);
            }
            if PendingObject::of(earlier).is_none() {
                return Ok(false);
            }
            // An aggregated API may keep no history, and answer with the present.
            version = version_of(earlier).filter(|it| *it < later);
        }
        Ok(false)
    }
}
