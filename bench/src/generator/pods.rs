//! Gets, lists and watches of the generated pods.

use std::{ops::Range, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use async_stream::stream;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use http::{Response, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    task::yield_now,
    time::{Instant, timeout_at},
};
use tower::BoxError;

use super::wire::{self, Page};
use crate::population::{FIRST_VERSION, Form, Population};

const CHUNK: usize = 64 << 10;
/// A watch gets a bookmark when it has been quiet for so long.
const BOOKMARK_AFTER: Duration = Duration::from_secs(2);

pub type Body = UnsyncBoxBody<Bytes, BoxError>;

/// The pods' state, and what has been served of them.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct State {
    pub revision: u64,
    /// The revision at which the history begins.
    oldest: u64,
    cuts: u64,
    /// Those that were begun, and that hold pods.
    pub pages: u64,
    /// By [`Form`], those whose last page has been sent.
    pub lists: [u64; Form::ALL.len()],
    pub watches: u64,
}

pub struct Pods {
    pub population: Population,
    state: watch::Sender<State>,
}

pub fn whole(bytes: Vec<u8>) -> Body {
    Full::from(bytes).map_err(Into::into).boxed_unsync()
}

fn reply(
    media_type: &str,
    chunks: impl Stream<Item = Result<Vec<u8>, BoxError>> + Send + 'static,
) -> Result<Response<Body>> {
    let body = StreamBody::new(chunks.map_ok(|it| Frame::data(it.into())));
    Ok(Response::builder()
        .header(header::CONTENT_TYPE, media_type)
        .body(body.boxed_unsync())?)
}

impl Pods {
    pub fn new(population: Population) -> Self {
        Self {
            population,
            state: watch::Sender::default(),
        }
    }

    fn state(&self) -> State {
        *self.state.borrow()
    }

    fn update(&self, update: impl FnOnce(&mut State)) -> State {
        self.state.send_modify(update);
        self.state()
    }

    pub fn change(&self, count: u64, loses_history: bool) -> State {
        self.update(|state| {
            state.revision += count;
            if loses_history {
                state.oldest = state.revision;
            }
        })
    }

    pub fn cut(&self) -> State {
        self.update(|state| state.cuts += 1)
    }

    pub fn get(&self, form: Form, key: &str) -> Result<Response<Body>> {
        let pod = self.population.find(key).context("it has no such pod")?;
        let revision = self.state().revision;
        let object = wire::object(
            form,
            &self.population.item(pod, form, revision),
            FIRST_VERSION + revision,
        );
        reply(
            form.encoding().media_type(),
            futures::stream::iter([Ok(object)]),
        )
    }

    /// One page, at this revision or else the present one.
    pub fn list(
        self: &Arc<Self>,
        form: Form,
        at: Option<u64>,
        pods: Range<usize>,
        has_more: bool,
    ) -> Result<Response<Body>> {
        let state = self.update(|state| state.pages += u64::from(!pods.is_empty()));
        let (this, revision) = (self.clone(), at.unwrap_or(state.revision));
        ensure!(revision <= state.revision, "a version from the future");
        let chunks = stream! {
            let population = &this.population;
            let remaining = population.all().end - pods.end;
            let next = has_more.then(|| (format!("{revision}-{}", pods.end), remaining));
            let version = FIRST_VERSION + revision;
            let page = Page { form, version, next, columns: &population.columns };
            let mut chunk = page.head(pods.clone().map(|pod| population.size(pod, form)));
            for pod in pods.clone() {
                page.write_item(&mut chunk, &population.item(pod, form, revision), pod == pods.start);
                if chunk.len() >= CHUNK {
                    yield Ok(std::mem::replace(&mut chunk, Vec::with_capacity(2 * CHUNK)));
                    // Events must not wait for a list.
                    yield_now().await;
                }
            }
            chunk.extend(page.tail());
            this.update(|state| state.lists[form as usize] += u64::from(remaining == 0));
            yield Ok(chunk);
        };
        reply(form.encoding().media_type(), chunks)
    }

    pub fn watch(
        self: &Arc<Self>,
        form: Form,
        mut after: u64,
        seconds: u64,
        has_bookmarks: bool,
    ) -> Result<Response<Body>> {
        let (this, mut states) = (self.clone(), self.state.subscribe());
        let cuts = self.update(|state| state.watches += 1).cuts;
        let end = Instant::now() + Duration::from_secs(seconds);
        let chunks = stream! {
            while Instant::now() < end {
                let news = states.wait_for(|it| it.revision > after || it.cuts > cuts);
                let is_quiet = timeout_at(end.min(Instant::now() + BOOKMARK_AFTER), news).await.is_err();
                let state = this.state();
                if state.cuts > cuts {
                    yield Err("the watch is cut".into());
                    break;
                }
                if after < state.oldest {
                    yield Ok(wire::expired(form.encoding(), FIRST_VERSION + after, FIRST_VERSION + state.oldest));
                    break;
                }
                if is_quiet && has_bookmarks {
                    yield Ok(wire::bookmark(form, FIRST_VERSION + after));
                }
                while after < state.revision {
                    after += 1;
                    let item = this.population.item(this.population.changed_at(after), form, after);
                    let object = wire::object(form, &item, FIRST_VERSION + after);
                    yield Ok(wire::event(form.encoding(), "MODIFIED", &object));
                }
            }
        };
        reply(form.encoding().stream_media_type(), chunks)
    }
}
