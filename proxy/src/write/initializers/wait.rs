//! Holding back the reply to a create until its object is released.
//!
//! Each waits on the apiserver's watch of that one name, from the version that it created. So it
//! misses nothing, whichever replica the initializers talk to, and needs no store.

use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT;
use http::{HeaderMap, StatusCode};
use kubeveil_cache::wire::{Encoding, EventType, Malformed};
use kubeveil_filters::initializers::Marks;
use kubeveil_filters::{Manifest, Status};
use tokio::time::Instant;

use super::WriteRequest;
use crate::backoff::Backoff;
use crate::call::RequestContext;
use crate::error::Result;
use crate::read::Events;
use crate::request::{Query, name_selector};
use crate::upstream::{Credentials, Reply, UpstreamRequest};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
/// The apiserver's limit on any request.
const MAX_PATIENCE: Duration = Duration::from_secs(60);

fn patience(query: &Query) -> Duration {
    let asked = query.timeout().filter(|it| !it.is_zero());
    asked.unwrap_or(DEFAULT_PATIENCE).min(MAX_PATIENCE)
}

enum End {
    /// With the object as it then was.
    Released(Bytes),
    Deleted,
}

struct Wait<'a> {
    call: &'a RequestContext,
    /// Those of the create, so that the object comes in the same form.
    headers: &'a HeaderMap,
    name: String,
    uid: String,
    version: String,
    marks: Marks,
}

fn open(encoding: Encoding, object: &[u8]) -> Result<Manifest, Malformed> {
    Manifest::parse(encoding, object).map_err(|_| Malformed("object"))
}

/// `created` is the apiserver's reply to a create that had `headers` and began at `started`.
pub(super) async fn until_released(
    draft: &mut WriteRequest<'_>,
    mut created: Reply,
    headers: &HeaderMap,
    started: Instant,
) -> Result<Reply> {
    let (call, proxy) = (draft.call, &draft.call.proxy);
    let object = created.encoding().and_then(|it| open(it, &created.body));
    // A webhook may have taken the marks off, and an aggregated API may have stored nothing.
    let stored = object.ok().filter(|it| !it.resource_version().is_empty());
    let Some((marks, object)) = stored.and_then(|it| Some((Marks::of(&it)?, it))) else {
        return Ok(created);
    };
    let mut wait = Wait {
        call,
        headers,
        name: object.name().to_owned(),
        uid: object.uid().to_owned(),
        version: object.resource_version().to_owned(),
        marks,
    };
    let shutdown = async {
        proxy.draining.cancelled().await;
        tokio::time::sleep(proxy.grace / 2).await;
    };
    let end = tokio::select! {
        end = wait.run() => Some(end),
        () = tokio::time::sleep_until(started + patience(&call.query)) => None,
        () = shutdown => None,
    };
    let (outcome, result) = match (end, wait.marks.refusal()) {
        (_, Some(error)) => ("failed", Err(error)),
        (Some(Ok(End::Released(body))), _) => ("released", Ok(Reply { body, ..created })),
        (Some(Ok(End::Deleted)), _) => {
            let message = "Internal error occurred: object deleted while waiting for creation";
            ("deleted", Err(Status::new(500, "InternalError", message)))
        }
        (Some(Err(status)), _) => {
            draft.warn(format!(
                "kubeveil cannot wait for the initializers: {status}"
            ));
            created.status = StatusCode::ACCEPTED;
            ("unwatched", Ok(created))
        }
        (None, _) => ("timeout", Err(wait.timed_out())),
    };
    proxy
        .metrics
        .initializers
        .count_wait(outcome, started.elapsed());
    Ok(result?)
}

impl Wait<'_> {
    /// Fails only if the proxy cannot watch this resource at all.
    async fn run(&mut self) -> Result<End, Status> {
        let mut backoff = Backoff::up_to(Duration::from_secs(2));
        let mut step = self.watch().await;
        loop {
            match step.map_err(|error| error.status()) {
                Ok(Some(end)) => return Ok(end),
                Err(status) if matches!(status.code, 403 | 405) => return Err(status),
                Ok(None) | Err(_) => backoff.pause().await,
            }
            step = self.resume().await;
        }
    }

    fn ask(&self, path: String) -> UpstreamRequest {
        let mut ask = UpstreamRequest::get(path);
        if let Some(accept) = self.headers.get(ACCEPT) {
            ask.headers.insert(ACCEPT, accept.clone());
        }
        ask
    }

    /// `None` if the watch ends first.
    async fn watch(&mut self) -> Result<Option<End>> {
        let (upstream, target) = (&self.call.proxy.upstream, &self.call.target);
        let query = (Query::default().with("watch", "true"))
            .with("resourceVersion", &self.version)
            .with_field_term(&name_selector(&self.name));
        let ask = self.ask(query.on(&target.resource.path(&target.namespace, "")));
        let mut events = Events::of(upstream.open(Credentials::OWN, ask).await?).await?;
        while let Some(frame) = events
            .next()
            .await?
            .filter(|it| it.kind != EventType::Error)
        {
            let end = self.see(events.encoding, frame.object)?;
            if frame.kind == EventType::Deleted {
                return Ok(Some(End::Deleted));
            }
            if end.is_some() {
                return Ok(end);
            }
        }
        Ok(None)
    }

    /// The history may be gone by now, so the object says whether there is more to wait for.
    async fn resume(&mut self) -> Result<Option<End>> {
        let (upstream, target) = (&self.call.proxy.upstream, &self.call.target);
        let ask = self.ask(target.resource.path(&target.namespace, &self.name));
        let Some(reply) = upstream.fetch_own(ask).await?.found()? else {
            return Ok(Some(End::Deleted));
        };
        match self.see(reply.encoding()?, reply.body)? {
            None => self.watch().await,
            end => Ok(end),
        }
    }

    /// A refusal alone ends nothing: its creator may try again only once the name is free.
    fn see(&mut self, encoding: Encoding, body: Bytes) -> Result<Option<End>> {
        let object = open(encoding, &body)?;
        if object.uid() != self.uid {
            return Ok(Some(End::Deleted));
        }
        object.resource_version().clone_into(&mut self.version);
        let marks = Marks::of(&object);
        let end = match &marks {
            _ if object.is_being_deleted() => Some(End::Deleted),
            Some(_) => None,
            None => Some(End::Released(body)),
        };
        if let Some(marks) = marks {
            self.marks = marks;
        }
        Ok(end)
    }

    /// It has no Retry-After, on which client-go would send the create again.
    fn timed_out(&self) -> Status {
        let (resource, name) = (self.call.resource(), &self.name);
        let message = format!(
            "Timeout: request did not complete within allowed duration: {resource} {name:?} was \
             created, and still waits for {}",
            self.marks.pending.join(", ")
        );
        Status::new(504, "Timeout", message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_create_waits_as_long_as_it_asks_for_up_to_a_minute() {
        let cases = [
            ("", 30),
            ("timeout=0s", 30),
            ("timeout=3s", 3),
            ("timeout=50s", 50),
            ("timeout=90s", 60),
        ];
        for (query, seconds) in cases {
            assert_eq!(patience(&Query::new(query)).as_secs(), seconds, "{query}");
        }
    }
}
