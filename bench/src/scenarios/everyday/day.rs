//! One day on one server: who works, with which credentials, and when.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::{
    process::Command,
    time::{Instant, sleep_until, timeout},
};

use super::fixtures::Fixtures;
use crate::{
    changes::Changes,
    client::TIMEOUT,
    report::Server,
    session::{Session, Target},
};

pub const NAME: &str = "everyday";
pub const SERVERS: [Server; 4] = [
    Server::Apiserver,
    Server::WITH_ETCD,
    Server::WITH_MAX_STALENESS,
    Server::KUBEVEIL,
];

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
    pub fn start(length: Duration) -> Self {
        Self {
            start: Instant::now(),
            length,
        }
    }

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

impl Day<'_> {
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
