//! One day on one server: who works, with which credentials, and when.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kubeveil_local::Credential;
use tokio::{
    process::Command,
    time::{Instant, sleep_until, timeout},
    try_join,
};

use super::{agents, cleanup, controllers, fixtures::Fixtures, helm, kubectl, pollers};
use crate::{
    changes::Changes,
    client::TIMEOUT,
    scenarios::fanout::new_mark,
    session::{Session, Target},
};

/// How much work there is. It does not depend on how fast a server answers.
#[derive(Clone, Copy)]
pub struct Plan {
    /// The work is spread over so many, and 1% of the pods change in each.
    pub seconds: usize,
    pub kubectl_rounds: usize,
    pub polls: usize,
}

impl Plan {
    /// Every kind of request, with next to no pauses.
    pub const WARM_UP: Self = Self {
        seconds: 1,
        kubectl_rounds: 1,
        polls: 1,
    };

    pub fn whole(seconds: usize) -> Self {
        Self {
            seconds,
            kubectl_rounds: 4,
            polls: 20,
        }
    }

    pub fn length(self) -> Duration {
        Duration::from_secs(self.seconds as u64)
    }
}

/// Spreads steps over a day. A step that is overdue starts at once.
#[derive(Clone, Copy)]
pub struct Clock {
    start: Instant,
    length: Duration,
}

impl Clock {
    pub async fn wait_for_step(self, step: usize, steps: usize) {
        sleep_until(self.start + self.length.mul_f64(step as f64 / steps as f64)).await;
    }
}

pub struct Day<'a> {
    pub session: &'a Session,
    pub fixtures: &'a Fixtures<'a>,
    pub target: &'a Target,
    pub plan: Plan,
    pub changes: Changes,
    /// Goes into names and values, so that nothing left by another day passes a check.
    pub mark: String,
    /// The kubeconfig of kubectl and Helm.
    pub developer: PathBuf,
    pub poller_kubeconfigs: Vec<PathBuf>,
    pub agent_tokens: Vec<String>,
}

impl<'a> Day<'a> {
    /// Its tokens are new, so that no server remembers them.
    pub async fn prepare(
        session: &'a Session,
        fixtures: &'a Fixtures<'a>,
        target: &'a Target,
        plan: Plan,
    ) -> Result<Self> {
        let programs = 1 + pollers::COUNT;
        let (loader, agents) = (session.loader(), agents::count(fixtures.scale));
        let tokens = loader.tokens(0..programs).await?;
        let agent_tokens = loader.tokens_of(programs, agents).await?;
        let mut kubeconfigs = tokens
            .into_iter()
            .map(|token| fixtures.kubeconfig(target, &Credential::Token(token)))
            .collect::<Result<Vec<_>>>()?;
        Ok(Self {
            session,
            fixtures,
            target,
            plan,
            changes: Changes::new(fixtures.scale.pods, plan.seconds),
            mark: new_mark(),
            developer: kubeconfigs.remove(0),
            poller_kubeconfigs: kubeconfigs,
            agent_tokens,
        })
    }

    /// A day that fails removes its objects, which would fail the checks of later days.
    pub async fn work(&self) -> Result<()> {
        let outcome = self.run_clients().await;
        if outcome.is_err()
            && let Err(error) = cleanup::remove_objects(self).await
        {
            let progress = &self.session.progress;
            progress.say(format_args!("cleaning up after a failed day: {error:#}"));
        }
        outcome
    }

    async fn run_clients(&self) -> Result<()> {
        let length = self.plan.length();
        let clock = Clock {
            start: Instant::now(),
            length,
        };
        // Helm comes second, so that the controllers see each of its steps on every server.
        let controllers_and_helm = async {
            let controllers = controllers::restart(self).await?;
            helm::work(self, clock).await?;
            Ok(controllers)
        };
        let (controllers, ..) = try_join!(
            controllers_and_helm,
            kubectl::work(self, clock),
            pollers::work(self),
            agents::work(self, clock),
            self.changes.make(&self.session.admin, length),
        )?;
        controllers.iter().try_for_each(controllers::must_run)
    }

    /// Runs a client, which must succeed, and returns what it printed. It sees none of the user's
    /// settings, and keeps its caches in `home`.
    pub async fn run(
        &self,
        program: &Path,
        arguments: impl IntoIterator<Item = &str>,
        kubeconfig: &Path,
        home: &Path,
    ) -> Result<String> {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(&self.fixtures.folder)
            .env_clear()
            .env("HOME", home)
            .env("KUBECONFIG", kubeconfig)
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let output = timeout(self.plan.length() + TIMEOUT, command.output()).await;
        let output = output.context("it did not end")??;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }
}
