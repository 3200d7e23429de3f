//! A write on its way through the filters.
//!
//! Its body is opened, and the stored object read, only when a filter asks. A body that no filter
//! changes goes upstream byte for byte, unless a filter has judged it and it is ambiguous: that
//! could show kubeveil one thing and the apiserver another.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderValue;
use http::header::{CONTENT_TYPE, WARNING};
use kubeveil_filters::{BadManifest, DuplicateKeys, Manifest, Payload};

use super::WriteHandler;
use super::admission::parsed_size;
use crate::handlers::context::RequestContext;
use crate::handlers::error::{ApiError, Result};
use crate::memory::Charge;
use crate::render::Negotiated;
use crate::request::{Query, Verb};
use crate::upstream::{JSON, Reply, UpstreamError, UpstreamRequest};

/// The object as it is stored.
pub struct Stored {
    pub json: Bytes,
    pub manifest: Manifest,
    _parsed: Charge,
}

pub struct WriteRequest<'a> {
    pub handler: &'a WriteHandler,
    pub request: &'a RequestContext,
    /// A filter made the write depend on the version that it read, so a conflict is the proxy's
    /// to resolve, by starting over.
    pub added_precondition: bool,
    /// One of kubeveil's own initializers, which the new object waits for before all others.
    pub built_in_initializer: Option<&'static str>,
    /// The caller's, unless a filter changed it.
    pub query: Query,
    /// Whether a filter must read the reply as a JSON object, whatever the caller accepts.
    pub needs_json_reply: bool,
    negotiated: Option<&'a Negotiated>,
    body: Bytes,
    payload: Option<Payload>,
    /// For the parsed body. It is there once the write has been admitted.
    parsed: &'a mut Option<Charge>,
    /// The payload before a filter took it to edit.
    original: Option<Payload>,
    is_ambiguous: bool,
    stored: Option<Option<Arc<Stored>>>,
    warnings: Vec<HeaderValue>,
}

impl<'a> WriteRequest<'a> {
    pub fn new(
        handler: &'a WriteHandler,
        request: &'a RequestContext,
        body: Bytes,
        negotiated: Option<&'a Negotiated>,
        parsed: &'a mut Option<Charge>,
    ) -> Self {
        Self {
            handler,
            request,
            added_precondition: false,
            built_in_initializer: None,
            query: request.query.clone(),
            needs_json_reply: false,
            negotiated,
            body,
            payload: None,
            parsed,
            original: None,
            is_ambiguous: false,
            stored: None,
            warnings: Vec::new(),
        }
    }

    pub fn original_body(&self) -> &Bytes {
        &self.body
    }

    fn content_type(&self) -> &'a str {
        let header = self.request.head.headers.get(CONTENT_TYPE);
        header.map_or("", |value| value.to_str().unwrap_or("?"))
    }

    /// Whether it is a server-side apply, in any encoding.
    pub fn is_apply(&self) -> bool {
        self.request.info.verb == Verb::Patch
            && self.content_type().starts_with("application/apply-patch+")
    }

    fn open(&mut self) -> Result<&mut Payload> {
        if self.parsed.is_none() {
            let mut charge = self.request.charge();
            if !self.handler.writers.contains(self.request)
                || charge.try_grow(parsed_size(&self.body)).is_err()
            {
                return Err(ApiError::Unadmitted);
            }
            *self.parsed = Some(charge);
        }
        let payload = match self.payload.take() {
            Some(payload) => payload,
            None => {
                let duplicates = match self.request.info.resource.is_built_in() {
                    true => DuplicateKeys::Merge,
                    false => DuplicateKeys::LastWins,
                };
                let payload;
                (payload, self.is_ambiguous) =
                    Payload::read(self.content_type(), &self.body, duplicates)?;
                payload
            }
        };
        // A patch sent by POST would be applied here for someone who may only create.
        if matches!(payload, Payload::Object(_)) == (self.request.info.verb == Verb::Patch) {
            return Err(BadManifest::MediaType(self.content_type().to_owned()).into());
        }
        Ok(self.payload.insert(payload))
    }

    pub fn payload(&mut self) -> Result<&Payload> {
        Ok(self.open()?)
    }

    /// Whether the body has `text`, which is cheaper to find out than to open it.
    pub fn mentions(&self, text: &str) -> bool {
        memchr::memmem::find(&self.body, text.as_bytes()).is_some()
    }

    pub fn payload_mut(&mut self) -> Result<&mut Payload> {
        if self.original.is_none() {
            self.original = Some(self.open()?.clone());
        }
        self.open()
    }

    /// The payload, unless the body can go on as it came.
    fn rewritten(&self) -> Option<&Payload> {
        let is_edited = self.original.is_some() && self.original != self.payload;
        self.payload
            .as_ref()
            .filter(|_| self.is_ambiguous || is_edited)
    }

    /// A rewritten body repeats no key, so a dry run of the original gets the caller the apiserver's
    /// warnings about those, or its refusal under `fieldValidation=Strict`.
    pub async fn report_duplicates(&mut self) -> Result<()> {
        if !self.is_ambiguous || self.rewritten().is_none() {
            return Ok(());
        }
        let mut outgoing = self.to_upstream(&self.request.query.with("dryRun", "All"));
        outgoing.body = self.body.clone();
        let reply = self.request.fetch(outgoing).await?;
        let is_about_them =
            |text: &str| text.contains("duplicate field") || text.contains("already set in map");
        if !reply.status.is_success() && is_about_them(&reply.failure().message) {
            return Err(UpstreamError::from(reply).into());
        }
        let warnings = reply.headers.get_all(WARNING).into_iter();
        self.warnings.extend(
            warnings
                .filter(|it| it.to_str().is_ok_and(is_about_them))
                .cloned(),
        );
        Ok(())
    }

    /// Comes before a filter judges the outcome of a patch; see [`Payload::spelled_out`].
    pub async fn spell_out(&mut self) -> Result<()> {
        let stored = self.stored().await?;
        if let Some(Manifest::Json(stored)) = stored.as_ref().map(|it| &it.manifest)
            && let Some(plain) = self.payload()?.spelled_out(stored)?
        {
            *self.payload_mut()? = plain;
            self.added_precondition = true;
        }
        Ok(())
    }

    /// The object that the write names, as it was when first asked for. `None` if there is none.
    pub async fn stored(&mut self) -> Result<Option<Arc<Stored>>> {
        if self.stored.is_none() && !self.request.info.name.is_empty() {
            self.stored = Some(self.read().await?.map(Arc::new));
        }
        Ok(self.stored.clone().flatten())
    }

    /// The object that the write names, as it is now.
    pub async fn read(&self) -> Result<Option<Stored>> {
        let info = &self.request.info;
        let outgoing = UpstreamRequest::get(info.resource.path(&info.namespace, &info.name));
        let Some(reply) = self.request.look_up(outgoing).await?.found()? else {
            return Ok(None);
        };
        let mut charge = self.request.charge();
        charge.grow(super::parsed_size(&reply.body)).await?;
        Ok(Some(Stored {
            manifest: Manifest::Json(reply.json()?),
            json: reply.body,
            _parsed: charge,
        }))
    }

    /// The version of the object that the filters went by, if they read one.
    pub fn version_read(&self) -> Option<String> {
        let stored = self.stored.as_ref()?.as_ref()?;
        Some(stored.manifest.resource_version().to_owned())
    }

    /// Whether it would make a new object: a POST, or a PUT or an apply of a name that is free.
    pub async fn creates(&mut self) -> Result<bool> {
        let info = &self.request.info;
        Ok(match info.verb {
            _ if !info.subresource.is_empty() => false,
            Verb::Create => true,
            Verb::Update => self.stored().await?.is_none(),
            _ => self.is_apply() && self.stored().await?.is_none(),
        })
    }

    /// Adds a `Warning` header to the reply.
    pub fn warn(&mut self, text: String) {
        let header = format!("299 - \"{}\"", text.escape_default());
        self.warnings.extend(HeaderValue::try_from(header));
    }

    pub fn warnings(&self) -> impl Iterator<Item = HeaderValue> {
        self.warnings.iter().cloned()
    }

    /// The caller's request with `query` and no body, for a reply that can be shown to them.
    pub fn to_upstream(&self, query: &Query) -> UpstreamRequest {
        match self.negotiated {
            Some(negotiated) => self.request.negotiated(negotiated, query),
            None => self.request.to_upstream(query),
        }
    }

    /// `outgoing` with the body as it now stands.
    pub fn with_body(&self, mut outgoing: UpstreamRequest) -> UpstreamRequest {
        match self.rewritten() {
            Some(payload) => carrying(outgoing, payload),
            None => {
                outgoing.body = self.body.clone();
                outgoing
            }
        }
    }

    /// What the apiserver would make of the write as it now stands, in JSON.
    pub async fn dry_run(&self) -> Result<Reply> {
        let outgoing = self.request.to_upstream(&self.query.with("dryRun", "All"));
        let outgoing = outgoing.accept(JSON);
        // Only the last filter turns this field into marks.
        let has_rule = self.request.resource_rules().has_initializers();
        let payload = self.payload.as_ref().filter(|_| has_rule);
        let outgoing = match payload.and_then(Payload::without_initializers) {
            Some(payload) => carrying(outgoing, &payload),
            None => self.with_body(outgoing),
        };
        self.request.fetch(outgoing).await
    }

    /// The write as it now stands, without its body.
    pub fn head(&self) -> UpstreamRequest {
        match self.needs_json_reply {
            true => self.to_upstream(&self.query).accept(JSON),
            false => self.to_upstream(&self.query),
        }
    }

    /// Sends the write, once.
    pub async fn send(&self) -> Result<Reply> {
        self.request.fetch(self.with_body(self.head())).await
    }
}

fn carrying(outgoing: UpstreamRequest, payload: &Payload) -> UpstreamRequest {
    let (content_type, body) = payload.encode();
    outgoing.body(content_type, body)
}

pub fn is_dry_run(request: &RequestContext) -> bool {
    request.query.get("dryRun").is_some()
}
