//! An upstream that generates pods, and relays all else to a real kube-apiserver.
//!
//! It serves what the proxy needs to keep a store. It evaluates no selector, so a query that the
//! proxy forwards fails.

mod pods;
mod wire;

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use prost::Message;

pub use self::pods::State;
use self::pods::{Body, Pods, whole};
use crate::{
    client::{Endpoint, Protocol},
    https,
    population::{FIRST_VERSION, Form, Population, Samples},
};

/// The name that the proxy asks for when it wants an empty list.
const PROBE: &str = "kubeveil-probe";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    listener: https::Options,
    /// A kubeconfig without credentials, as each relayed request has its own
    #[arg(long)]
    apiserver: PathBuf,
    #[arg(long)]
    samples: PathBuf,
    #[arg(long)]
    pods: usize,
}

/// What the harness can ask of it. Each is answered with the [`State`] after it.
#[derive(Clone, Copy)]
pub enum Action {
    /// So many pods change.
    Change(u64),
    /// So many change, and the history is lost: watches get 410.
    Expire(u64),
    /// The open watches break off.
    Cut,
}

impl Action {
    pub fn path(self) -> String {
        match self {
            Self::Change(count) => format!("/generator/change/{count}"),
            Self::Expire(count) => format!("/generator/expire/{count}"),
            Self::Cut => "/generator/cut".to_owned(),
        }
    }
}

struct Generator {
    pods: Arc<Pods>,
    apiserver: Endpoint,
}

pub async fn serve(options: Options) -> Result<()> {
    let samples = Samples::decode(Bytes::from(std::fs::read(options.samples)?))?;
    let generator = Arc::new(Generator {
        pods: Arc::new(Pods::new(Population::new(&samples, options.pods)?)),
        apiserver: Endpoint::from_kubeconfig(&options.apiserver, Protocol::Http2).await?,
    });
    https::serve(options.listener, move |request| {
        let generator = generator.clone();
        async move {
            generator.answer(request).await.unwrap_or_else(|error| {
                let mut reply = Response::new(whole(format!("the generator: {error:#}").into()));
                *reply.status_mut() = StatusCode::NOT_IMPLEMENTED;
                reply
            })
        }
    })
    .await
}

/// The form that the first media type of `Accept` asks for.
fn accepted<B>(request: &Request<B>) -> Form {
    let accept = request
        .headers()
        .get(header::ACCEPT)
        .and_then(|it| it.to_str().ok());
    let first = accept
        .and_then(|it| it.split(',').next())
        .unwrap_or_default();
    match (
        first.contains("protobuf"),
        first.contains("as=PartialObjectMetadata"),
    ) {
        _ if first.contains("as=Table") => Form::Table,
        (false, false) => Form::Json,
        (false, true) => Form::JsonMetadata,
        (true, false) => Form::Protobuf,
        (true, true) => Form::ProtobufMetadata,
    }
}

/// The revision that a resourceVersion names, unless it stands for any.
fn revision(version: Option<&&str>) -> Result<Option<u64>> {
    let Some(version) = version.filter(|it| !matches!(**it, "" | "0")) else {
        return Ok(None);
    };
    let revision = version.parse::<u64>()?.checked_sub(FIRST_VERSION);
    revision
        .context("a version from before the start")
        .map(Some)
}

impl Generator {
    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Body>> {
        let (uri, form) = (request.uri().clone(), accepted(&request));
        let segments: Vec<_> = uri.path().split('/').skip(1).collect();
        let namespace = match (request.method(), &segments[..]) {
            (&Method::POST, ["generator", action @ ..]) => return self.act(action),
            (&Method::GET, ["api", "v1", "pods"]) => None,
            (&Method::GET, ["api", "v1", "namespaces", namespace, "pods"]) => Some(*namespace),
            (&Method::GET, ["api", "v1", "namespaces", namespace, "pods", name]) => {
                return self.pods.get(form, &format!("{namespace}/{name}"));
            }
            _ => return self.relay(request).await,
        };
        let pairs = uri.query().unwrap_or_default().split('&');
        let query: HashMap<_, _> = pairs.filter_map(|it| it.split_once('=')).collect();
        let is_watch = query.contains_key("watch");

        let is_probe = query
            .get("fieldSelector")
            .is_some_and(|it| it.contains(PROBE));
        if is_probe {
            // The apiserver knows which fields there are, and how it ends a WatchList's initial events.
            let reply = self.relay(request).await?;
            if is_watch || !reply.status().is_success() {
                return Ok(reply);
            }
        }
        let is_empty = namespace.is_some_and(|it| !self.pods.population.has_namespace(it));
        if is_probe || (is_empty && !is_watch) {
            return self.pods.list(form, None, 0..0, false);
        }
        let selects = ["labelSelector", "fieldSelector", "sendInitialEvents"]
            .map(|it| query.contains_key(it));
        ensure!(
            namespace.is_none() && !selects.contains(&true),
            "it cannot select pods for {uri}"
        );

        let named = revision(query.get("resourceVersion"))?;
        if is_watch {
            let after = named.context("a watch needs a version")?;
            let seconds = query
                .get("timeoutSeconds")
                .map_or(Ok(3600), |it| it.parse())?;
            return self.pods.watch(
                form,
                after,
                seconds,
                query.contains_key("allowWatchBookmarks"),
            );
        }
        let (at, start) = match query.get("continue").and_then(|it| it.split_once('-')) {
            Some((revision, start)) => (Some(revision.parse()?), start.parse()?),
            None => (
                named.filter(|_| query.get("resourceVersionMatch") == Some(&"Exact")),
                0,
            ),
        };
        let all = self.pods.population.all().end;
        let limit = query.get("limit").map_or(Ok(all), |it| it.parse())?;
        let end = all.min(limit.saturating_add(start));
        self.pods.list(form, at, start..end, end < all)
    }

    fn act(&self, action: &[&str]) -> Result<Response<Body>> {
        let state = match action {
            ["change", count] => self.pods.change(count.parse()?, false),
            ["expire", count] => self.pods.change(count.parse()?, true),
            ["cut"] => self.pods.cut(),
            _ => bail!("it has no action {action:?}"),
        };
        Ok(Response::new(whole(serde_json::to_vec(&state)?)))
    }

    async fn relay(&self, request: Request<Incoming>) -> Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, Full::new(body.collect().await?.to_bytes()));
        let reply = self.apiserver.connect().await?.relay(request).await?;
        Ok(reply.map(|body| body.map_err(Into::into).boxed_unsync()))
    }
}
