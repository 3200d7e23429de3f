//! Live reads and writes, with the proxy's own identity.

use http::Method;
use kubeveil_filters::profiles::Live;
use kubeveil_filters::{Manifest, Payload, Status};
use serde_json::Value;

use crate::error::{ApiError, Result};
use crate::initializers::{MERGE_PATCH, delete_unchanged};
use crate::request::{Query, Resource};
use crate::stores::{self, StoreKey};
use crate::upstream::{JSON, Upstream, UpstreamRequest};

pub const FIELD_MANAGER: &str = "kubeveil";

/// A fault that no request reported.
pub fn fault(message: impl ToString) -> ApiError {
    Status::new(422, "Invalid", message.to_string()).into()
}

#[derive(Clone, Copy)]
pub struct Api<'a>(pub &'a Upstream);

impl Api<'_> {
    pub async fn get(self, path: &str) -> Result<Option<Live>> {
        let reply = self
            .0
            .fetch_own(UpstreamRequest::get(path))
            .await?
            .found()?;
        Ok(reply.map(|reply| reply.json()).transpose()?)
    }

    pub async fn namespace(self, name: &str) -> Result<Option<Live>> {
        self.get(&Resource::namespaces().path("", name)).await
    }

    /// The resource that the configuration calls `name`.
    pub async fn resource(self, name: &str) -> Result<Resource> {
        match stores::preferred(self.0, name).await {
            Err(error) if error.status().code == 404 => {
                Err(fault(format!("the apiserver does not serve {name}")))
            }
            found => found,
        }
    }

    /// Every object, each with its kind, and the version of the list.
    pub async fn list(self, key: &StoreKey, query: &Query) -> Result<(Vec<Live>, u64)> {
        let mut all = Vec::new();
        let version = stores::list_pages(self.0, key, "", query, |_, page| {
            for item in &page.items {
                let mut item: serde_json::Map<_, _> =
                    serde_json::from_slice(item).map_err(fault)?;
                let kind = page.kind.strip_suffix("List").unwrap_or(&page.kind);
                item.entry("kind").or_insert(kind.into());
                item.entry("apiVersion")
                    .or_insert((*page.api_version).into());
                all.push(Live(item.into()));
            }
            Ok::<_, ApiError>(())
        });
        let version = version.await?;
        Ok((all, version))
    }

    /// Every object of `resource`, in all namespaces.
    pub async fn all(self, resource: Resource) -> Result<Vec<Live>> {
        let key = StoreKey::json(resource);
        Ok(self.list(&key, &Query::default()).await?.0)
    }

    async fn write(self, ask: UpstreamRequest) -> Result<Live> {
        Ok(self.0.fetch_own(ask).await?.success()?.json()?)
    }

    pub async fn create(self, collection: &str, object: &Value) -> Result<Live> {
        self.write(UpstreamRequest::new(Method::POST, collection).body(JSON, object.to_string()))
            .await
    }

    pub async fn put(self, path: &str, object: &Value) -> Result<Live> {
        self.write(UpstreamRequest::new(Method::PUT, path).body(JSON, object.to_string()))
            .await
    }

    /// Merges `metadata` into `object`, unless that has changed since it was read.
    pub async fn patch(self, path: &str, object: &Live, mut metadata: Value) -> Result<Live> {
        metadata["resourceVersion"] = object.meta("resourceVersion").into();
        let patch = serde_json::json!({"metadata": metadata}).to_string();
        self.write(UpstreamRequest::new(Method::PATCH, path).body(MERGE_PATCH, patch))
            .await
    }

    pub async fn apply(self, path: &str, object: Value) -> Result<Live> {
        let (content_type, body) = Payload::Apply(Manifest::Json(object)).encode();
        let path = format!("{path}?fieldManager={FIELD_MANAGER}&force=true&fieldValidation=Strict");
        self.write(UpstreamRequest::new(Method::PATCH, path).body(content_type, body))
            .await
    }

    /// Deletes `object`, unless it has changed since it was read.
    pub async fn delete(self, path: &str, object: &Live) -> Result<()> {
        let ask = delete_unchanged(path, &object.0);
        self.0.fetch_own(ask).await?.found().map(drop)
    }
}
