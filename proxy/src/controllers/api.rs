//! Live reads and writes, with the proxy's own identity.

use aws_lc_rs::digest::SHA256;
use futures::TryStreamExt;
use http::Method;
use kubeveil_filters::profiles::Live;
use kubeveil_filters::{Manifest, Payload};
use serde_json::Value;

use crate::controllers::initializers::delete_unchanged;
use crate::controllers::{ControllerError, Result};
use crate::request::{Query, Resource};
use crate::upstream::{Collection, Form, JSON, MERGE_PATCH, Part, Upstream, UpstreamRequest};

pub const FIELD_MANAGER: &str = "kubeveil";

pub fn digest(value: &Value) -> String {
    let digest = aws_lc_rs::digest::digest(&SHA256, value.to_string().as_bytes());
    let head = digest.as_ref().first_chunk().copied().unwrap_or_default();
    format!("{:016x}", u64::from_be_bytes(head))
}

#[derive(Clone, Copy)]
pub struct Api<'a>(pub &'a Upstream);

impl Api<'_> {
    pub async fn get(self, path: &str) -> Result<Option<Live>> {
        let reply = self.0.fetch_own(UpstreamRequest::get(path)).await?;
        Ok(reply.found()?.map(|reply| reply.json()).transpose()?)
    }

    pub async fn namespace(self, name: &str) -> Result<Option<Live>> {
        self.get(&Resource::namespaces().path("", name)).await
    }

    /// Every object, each with its kind.
    pub async fn list(self, resource: Resource, form: Form, query: Query) -> Result<Vec<Live>> {
        self.list_in("", (resource, form), query).await
    }

    /// The same in one namespace.
    pub async fn list_in(
        self,
        namespace: &str,
        (resource, form): (Resource, Form),
        query: Query,
    ) -> Result<Vec<Live>> {
        let collection = Collection {
            namespace: namespace.to_owned(),
            ..Collection::json(resource)
        };
        let (mut all, mut items) = (Vec::new(), Vec::new());
        let mut pages = (self.0).pages((collection, form), query, None);
        while let Some(part) = pages.try_next().await? {
            let (list_kind, api_version) = match part {
                Part::EndOfPage(_, type_meta) => type_meta,
                Part::Items(more) => {
                    items.extend(more);
                    continue;
                }
            };
            for item in items.drain(..) {
                let item = serde_json::from_slice::<serde_json::Map<_, _>>(&item);
                let mut item = item.map_err(ControllerError::invalid)?;
                let kind = list_kind.strip_suffix("List").unwrap_or(&list_kind);
                item.entry("kind").or_insert(kind.into());
                item.entry("apiVersion").or_insert((*api_version).into());
                all.push(Live(item.into()));
            }
        }
        Ok(all)
    }

    /// Every object of `resource`, in all namespaces.
    pub async fn all(self, resource: Resource) -> Result<Vec<Live>> {
        self.list(resource, Form::Whole, Query::default()).await
    }

    async fn write(self, outgoing: UpstreamRequest) -> Result<Live> {
        Ok(self.0.fetch_own(outgoing).await?.success()?.json()?)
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
        let outgoing = delete_unchanged(path, &object.0);
        Ok(self.0.fetch_own(outgoing).await?.found().map(drop)?)
    }
}
