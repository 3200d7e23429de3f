//! A write on its way through the filters.
//!
//! Its body is opened, and the stored object read, only when a filter asks. A body that no filter
//! edits goes upstream byte for byte.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderValue;
use http::header::CONTENT_TYPE;
use kubeveil_filters::{BadManifest, Manifest, Payload};

use crate::call::RequestContext;
use crate::error::Result;
use crate::read::Negotiated;
use crate::request::{Query, Verb};
use crate::upstream::{JSON, Reply, UpstreamRequest};

/// The object as it is stored.
pub struct Stored {
    pub json: Bytes,
    pub manifest: Manifest,
}

pub struct WriteRequest<'a> {
    pub call: &'a RequestContext,
    /// A filter made the write depend on the version that it read, so a conflict is the proxy's
    /// to resolve, by starting over.
    pub added_precondition: bool,
    /// One of kubeveil's own initializers, which the new object waits for before all others.
    pub built_in_initializer: Option<&'static str>,
    /// An apply that a filter added fields to, which it must take from their manager.
    pub is_forced: bool,
    negotiated: Option<&'a Negotiated>,
    body: Bytes,
    payload: Option<Payload>,
    is_edited: bool,
    stored: Option<Option<Arc<Stored>>>,
    warnings: Vec<String>,
}

impl<'a> WriteRequest<'a> {
    pub fn new(call: &'a RequestContext, body: Bytes, negotiated: Option<&'a Negotiated>) -> Self {
        Self {
            call,
            added_precondition: false,
            built_in_initializer: None,
            is_forced: false,
            negotiated,
            body,
            payload: None,
            is_edited: false,
            stored: None,
            warnings: Vec::new(),
        }
    }

    pub fn original_body(&self) -> &Bytes {
        &self.body
    }

    fn content_type(&self) -> &'a str {
        let header = self.call.head.headers.get(CONTENT_TYPE);
        header.map_or("", |value| value.to_str().unwrap_or("?"))
    }

    /// Whether it is a server-side apply, in any encoding.
    pub fn is_apply(&self) -> bool {
        self.call.target.verb == Verb::Patch
            && self.content_type().starts_with("application/apply-patch+")
    }

    fn open(&mut self) -> Result<&mut Payload> {
        let payload = match self.payload.take() {
            Some(payload) => payload,
            None => Payload::parse(self.content_type(), &self.body)?,
        };
        // A patch sent by POST would be applied here for someone who may only create.
        if matches!(payload, Payload::Object(_)) == (self.call.target.verb == Verb::Patch) {
            return Err(BadManifest::MediaType(self.content_type().to_owned()).into());
        }
        Ok(self.payload.insert(payload))
    }

    pub fn payload(&mut self) -> Result<&Payload> {
        Ok(self.open()?)
    }

    pub fn payload_mut(&mut self) -> Result<&mut Payload> {
        self.is_edited = true;
        self.open()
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
        if self.stored.is_none() && !self.call.target.name.is_empty() {
            self.stored = Some(self.read().await?.map(Arc::new));
        }
        Ok(self.stored.clone().flatten())
    }

    /// The object that the write names, as it is now.
    pub async fn read(&self) -> Result<Option<Stored>> {
        let target = &self.call.target;
        let ask = UpstreamRequest::get(target.resource.path(&target.namespace, &target.name));
        let Some(reply) = self.call.look_up(ask).await?.found()? else {
            return Ok(None);
        };
        Ok(Some(Stored {
            manifest: Manifest::Json(reply.json()?),
            json: reply.body,
        }))
    }

    /// The version of the object that the filters went by, if they read one.
    pub fn version_read(&self) -> Option<String> {
        let stored = self.stored.as_ref()?.as_ref()?;
        Some(stored.manifest.resource_version().to_owned())
    }

    /// Whether it would make a new object: a POST, or a PUT or an apply of a name that is free.
    pub async fn creates(&mut self) -> Result<bool> {
        let target = &self.call.target;
        Ok(match target.verb {
            _ if !target.subresource.is_empty() => false,
            Verb::Create => true,
            Verb::Update => self.stored().await?.is_none(),
            _ => self.is_apply() && self.stored().await?.is_none(),
        })
    }

    /// Adds a `Warning` header to the reply.
    pub fn warn(&mut self, text: String) {
        self.warnings.push(text);
    }

    pub fn warnings(&self) -> impl Iterator<Item = HeaderValue> {
        let header = |text: &String| format!("299 - \"{}\"", text.escape_default());
        (self.warnings.iter()).filter_map(move |text| header(text).try_into().ok())
    }

    /// The caller's request with `query` and no body, for a reply that can be shown to them.
    pub fn ask(&self, query: &Query) -> UpstreamRequest {
        match self.negotiated {
            Some(negotiated) => negotiated.ask(self.call, query),
            None => self.call.ask(query),
        }
    }

    /// `ask` with the body as it now stands.
    pub fn with_body(&self, mut ask: UpstreamRequest) -> UpstreamRequest {
        match self.payload.as_ref().filter(|_| self.is_edited) {
            Some(payload) => carrying(ask, payload),
            None => {
                ask.body = self.body.clone();
                ask
            }
        }
    }

    fn query(&self) -> Query {
        match self.is_forced {
            true => self.call.query.with("force", "true"),
            false => self.call.query.clone(),
        }
    }

    /// What the apiserver would make of the write as it now stands, in JSON.
    pub async fn dry_run(&self) -> Result<Reply> {
        let ask = self.call.ask(&self.query().with("dryRun", "All"));
        let ask = ask.accept(JSON);
        // Only the last filter turns this field into marks.
        let has_rule = self.call.resource_rules().has_initializers();
        let payload = self.payload.as_ref().filter(|_| has_rule);
        let ask = match payload.and_then(Payload::without_initializers) {
            Some(payload) => carrying(ask, &payload),
            None => self.with_body(ask),
        };
        self.call.fetch(ask).await
    }

    /// Sends the write, once.
    pub async fn send(&self) -> Result<Reply> {
        let ask = self.ask(&self.query());
        self.call.fetch(self.with_body(ask)).await
    }
}

fn carrying(ask: UpstreamRequest, payload: &Payload) -> UpstreamRequest {
    let (content_type, body) = payload.encode();
    ask.body(content_type, body)
}

pub fn is_dry_run(call: &RequestContext) -> bool {
    call.query.get("dryRun").is_some()
}
