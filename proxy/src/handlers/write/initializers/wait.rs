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
use crate::handlers::context::RequestContext;
use crate::handlers::error::Result;
use crate::request::{Query, name_selector};
use crate::tasks::backoff::Backoff;
use crate::upstream::high_water::Shown;
use crate::upstream::{Events, Reply, UpstreamError, UpstreamRequest};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// The apiserver's limit on any request.
const MAX_TIMEOUT: Duration = Duration::from_secs(60);

fn time_limit(query: &Query) -> Duration {
    let asked = query.timeout().filter(|it| !it.is_zero());
    asked.unwrap_or(DEFAULT_TIMEOUT).min(MAX_TIMEOUT)
}

enum End {
    /// With the object as it then was.
    Released(Bytes),
    Deleted,
}

struct Wait<'a> {
    request: &'a RequestContext,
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

/// `created` is the apiserver's reply to a create that began at `started`.
pub(super) async fn until_released(
    write: &mut WriteRequest<'_>,
    mut created: Reply,
    started: Instant,
) -> Result<Reply> {
    let (request, handler, headers) = (write.request, write.handler, &write.head().headers);
    let object = created.encoding().and_then(|it| open(it, &created.body));
    // A webhook may have taken the marks off, and an aggregated API may have stored nothing.
    let stored = object.ok().filter(|it| !it.resource_version().is_empty());
    let Some((marks, object)) = stored.and_then(|it| Some((Marks::of(&it)?, it))) else {
        return Ok(created);
    };
    let mut wait = Wait {
        request,
        headers,
        name: object.name().to_owned(),
        uid: object.uid().to_owned(),
        version: object.resource_version().to_owned(),
        marks,
    };
    let shutdown = async {
        handler.services.shutdown.draining.cancelled().await;
        tokio::time::sleep(handler.services.shutdown.grace / 2).await;
    };
    let end = tokio::select! {
        end = wait.run() => Some(end),
        () = tokio::time::sleep_until(started + time_limit(&request.query)) => None,
        () = shutdown => None,
    };
    let (outcome, result) = match (end, wait.marks.refusal()) {
        (_, Some(refusal)) => ("failed", Err(refusal)),
        (Some(Ok(End::Released(body))), _) => ("released", Ok(Reply { body, ..created })),
        (Some(Ok(End::Deleted)), _) => {
            let message = "Internal error occurred: object deleted while waiting for creation";
            ("deleted", Err(Status::new(500, "InternalError", message)))
        }
        (Some(Err(error)), _) => {
            write.warn(format!(
                "kubeveil cannot wait for the initializers: {error}"
            ));
            created.status = StatusCode::ACCEPTED;
            ("unwatched", Ok(created))
        }
        (None, _) => ("timeout", Err(wait.timed_out())),
    };
    handler
        .services
        .metrics
        .initializers
        .count_wait(outcome, started.elapsed());
    Ok(result?)
}

impl Wait<'_> {
    /// Fails only if the proxy cannot watch this resource at all.
    async fn run(&mut self) -> Result<End, UpstreamError> {
        let mut backoff = Backoff::up_to(Duration::from_secs(2));
        let mut step = self.watch().await;
        loop {
            match step {
                Ok(Some(end)) => return Ok(end),
                Err(error) if matches!(error.code(), Some(403 | 405)) => return Err(error),
                Ok(None) | Err(_) => backoff.pause().await,
            }
            step = self.resume().await;
        }
    }

    fn to_upstream(&self, path: String) -> UpstreamRequest {
        let mut outgoing = UpstreamRequest::get(path);
        if let Some(accept) = self.headers.get(ACCEPT) {
            outgoing.headers.insert(ACCEPT, accept.clone());
        }
        outgoing
    }

    /// `None` if the watch ends first.
    async fn watch(&mut self) -> Result<Option<End>, UpstreamError> {
        let (upstream, info) = (&self.request.upstream, &self.request.info);
        let query = (Query::default().with("watch", "true"))
            .with("resourceVersion", &self.version)
            .with_field_term(&name_selector(&self.name));
        let outgoing = self.to_upstream(query.on(&info.resource.path(&info.namespace, "")));
        let mut events = Events::of(upstream.open_own(outgoing).await?).await?;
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
    async fn resume(&mut self) -> Result<Option<End>, UpstreamError> {
        let (upstream, info) = (&self.request.upstream, &self.request.info);
        let outgoing = self.to_upstream(info.resource.path(&info.namespace, &self.name));
        let Some(reply) = upstream.fetch_own(outgoing).await?.found()? else {
            return Ok(Some(End::Deleted));
        };
        match self.see(reply.encoding()?, reply.body)? {
            None => self.watch().await,
            end => Ok(end),
        }
    }

    /// A refusal alone ends nothing: its creator may try again only once the name is free.
    fn see(&mut self, encoding: Encoding, body: Bytes) -> Result<Option<End>, UpstreamError> {
        let object = open(encoding, &body)?;
        if object.uid() != self.uid {
            return Ok(Some(End::Deleted));
        }
        object.resource_version().clone_into(&mut self.version);
        // The creator learns of this version, whoever wrote it.
        let (request, shown) = (self.request, self.version.parse());
        request.record_shown(shown.map_or(Shown::Unknown, Shown::Version));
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
        let (resource, name) = (self.request.resource(), &self.name);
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
            assert_eq!(time_limit(&Query::new(query)).as_secs(), seconds, "{query}");
        }
    }
}
