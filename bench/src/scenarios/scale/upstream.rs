//! A running generator, and the proxies that stand before it.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, Method};
use kubeveil_local::{ControlPlane, Credential};
use memchr::memmem;
use prost::Message;
use serde_json::json;
use tokio::time::sleep;

use super::scan::{Expected, bytes_of};
use crate::{
    check::is_hit,
    client::{Connection, Protocol},
    generator::{Action, State},
    population::{Form, Population, Samples},
    report::Server,
    servers::Launch,
    session::{Session, Target},
};

pub const ALL_PODS: &str = "/api/v1/pods?resourceVersion=0";
/// It opens a store, and is cheap while it is forwarded.
const NO_PODS: &str = "/api/v1/namespaces/default/pods?resourceVersion=0&includeObject=Object";
/// Room for every form of a pod in any build.
const AMPLE_BYTES_A_POD: usize = 32 << 10;
const PATIENCE: Duration = Duration::from_secs(300);
/// Often enough to time a fill, and too seldom to add to its CPU.
pub const POLL: Duration = Duration::from_millis(100);

pub struct Upstream {
    pub population: Population,
    kubeconfig: PathBuf,
    control: Connection,
    _generator: Target,
}

/// Asks again after each `pause`, until the answer is `Some`.
pub async fn until<T>(
    what: &str,
    pause: Duration,
    mut ask: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(answer) = ask().await.with_context(|| format!("waiting for {what}"))? {
            return Ok(answer);
        }
        ensure!(start.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
        sleep(pause).await;
    }
}

pub async fn connect(proxy: &Target, form: Form) -> Result<Connection> {
    proxy
        .endpoint
        .with_accept(&form.media_type())?
        .connect()
        .await
}

pub async fn has_store(proxy: &Target, form: Form) -> Result<bool> {
    let reply = connect(proxy, form)
        .await?
        .fetch(NO_PODS, form.encoding())
        .await?;
    Ok(is_hit(reply.headers()))
}

/// Reads until the store answers, or the proxy says that it has no room. Says whether it answers.
pub async fn try_fill(proxy: &Target, form: Form) -> Result<bool> {
    let mut connection = connect(proxy, form).await?;
    until("a fill", POLL, async || {
        let reply = connection.fetch(NO_PODS, form.encoding()).await?;
        let headers = reply.headers();
        Ok((is_hit(headers) || lacks_room(headers)).then(|| is_hit(headers)))
    })
    .await
}

fn lacks_room(headers: &HeaderMap) -> bool {
    let status = headers.get("cache-status").and_then(|it| it.to_str().ok());
    status.is_some_and(|it| it.contains("detail=max-memory"))
}

pub async fn fill(proxy: &Target, form: Form) -> Result<()> {
    ensure!(
        try_fill(proxy, form).await?,
        "{} has no room for {form:?}",
        proxy.server
    );
    Ok(())
}

impl Upstream {
    pub async fn start(
        session: &Session,
        plane: &ControlPlane,
        samples: &Samples,
        pods: usize,
    ) -> Result<Self> {
        let apiserver =
            plane.write_kubeconfig(plane.apiserver().endpoint(), &Credential::Anonymous)?;
        let file = plane.scratch().write("samples", samples.encode_to_vec())?;
        let arguments = vec![
            format!("--apiserver={}", apiserver.display()),
            format!("--samples={}", file.display()),
            format!("--pods={pods}"),
        ];
        let generator = session
            .launch(
                Server::Generator,
                Launch {
                    arguments,
                    ..Launch::default()
                },
            )
            .await?;
        let running = generator.running.as_ref().context("no generator runs")?;
        Ok(Self {
            population: Population::new(samples, pods)?,
            kubeconfig: plane.write_kubeconfig(&running.listener, &plane.admin())?,
            control: generator
                .endpoint
                .with_protocol(Protocol::Http2)
                .connect()
                .await?,
            _generator: generator,
        })
    }

    pub fn pods(&self) -> usize {
        self.population.all().len()
    }

    pub async fn act(&self, action: Action) -> Result<State> {
        let state = self
            .control
            .share()?
            .call(Method::POST, &action.path(), None)
            .await?;
        Ok(serde_json::from_value(state)?)
    }

    pub async fn state(&self) -> Result<State> {
        self.act(Action::Change(0)).await
    }

    /// A proxy with room for all.
    pub async fn proxy(&self, session: &Session, server: Server) -> Result<Target> {
        self.proxy_within(session, server, self.pods() * AMPLE_BYTES_A_POD)
            .await
    }

    pub async fn proxy_within(
        &self,
        session: &Session,
        server: Server,
        max_memory: usize,
    ) -> Result<Target> {
        // A verification that came by itself would be charged to other work.
        let cache =
            json!({"maxMemory": format!("{}Ki", max_memory >> 10), "verifyInterval": "24h"});
        let launch = Launch {
            gzip: true,
            configuration: Some(json!({"cache": cache})),
            upstream: Some(&self.kubeconfig),
            ..Launch::default()
        };
        session.launch(server, launch).await
    }

    /// These pods as they are now.
    pub async fn expect(
        &self,
        form: Form,
        pods: impl IntoIterator<Item = usize>,
    ) -> Result<Expected<'_>> {
        Ok(Expected {
            population: &self.population,
            form,
            revision: self.state().await?.revision,
            pods: pods.into_iter().collect(),
            is_exact: true,
            is_watch_list: false,
        })
    }

    /// A full list must be a hit, and hold every pod as it is now.
    pub async fn check_store(&self, proxy: &Target, form: Form) -> Result<()> {
        let expected = self.expect(form, self.population.all()).await?;
        let path = format!("{ALL_PODS}&includeObject=Object");
        let reply = connect(proxy, form)
            .await?
            .get(&path, form.encoding())
            .await?;
        expected.check(reply).await.map(drop)
    }

    pub fn get_path(&self, pod: usize) -> String {
        format!("{}?resourceVersion=0", self.population.path(pod))
    }

    /// Waits until the store has the change to `revision`.
    pub async fn await_change(&self, proxy: &Target, form: Form, revision: u64) -> Result<()> {
        let pod = self.population.changed_at(revision);
        let (path, bytes) = (
            self.get_path(pod),
            bytes_of(&self.population, pod, form, revision),
        );
        let mut connection = connect(proxy, form).await?;
        until("a change", POLL / 10, async || {
            let reply = connection.fetch(&path, form.encoding()).await?;
            Ok(
                (is_hit(reply.headers()) && memmem::find(reply.body(), &bytes).is_some())
                    .then_some(()),
            )
        })
        .await
    }
}
