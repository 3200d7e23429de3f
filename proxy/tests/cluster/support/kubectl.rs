//! kubectl and other commands.

use std::path::PathBuf;
use std::process::Stdio;

use kubeveil_local::ControlPlane;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::in_time;

/// What a finished command left.
#[derive(Debug)]
pub struct Output {
    /// Whether it exited with 0.
    pub success: bool,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.success, "{self:#?}");
        self.stdout
    }

    /// The standard error of a command that must have failed.
    #[track_caller]
    pub fn failed(self) -> String {
        assert!(!self.success, "{self:#?}");
        self.stderr
    }
}

/// Runs any command to its end, with `input` as its standard input.
pub async fn run(command: &mut Command, input: &str) -> Output {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command may exit without reading, and its output then says why.
    let feed = async move { stdin.write_all(input.as_bytes()).await.ok() };
    let both = async { tokio::join!(feed, child.wait_with_output()).1.unwrap() };
    let output = in_time(format!("{:?}", command.as_std()), both).await;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        success: output.status.success(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// The control plane's own kubectl, with one kubeconfig and a discovery cache of its own.
pub struct Kubectl {
    /// The kubeconfig, for other clients too.
    pub kubeconfig: PathBuf,
    program: PathBuf,
    home: PathBuf,
}

impl Kubectl {
    pub(super) fn new(plane: &ControlPlane, kubeconfig: PathBuf) -> Self {
        Self {
            kubeconfig,
            program: plane.binaries().path("kubectl").unwrap(),
            home: plane.scratch().unique("home"),
        }
    }

    /// The command for a line of arguments, which is split at spaces.
    pub fn command(&self, line: impl AsRef<str>) -> Command {
        let mut command = self.client(&self.program);
        command.args(line.as_ref().split_whitespace());
        command
    }

    /// A Python that has the `kubernetes` package, with this kubeconfig in `KUBECONFIG`.
    pub fn python(&self) -> Command {
        self.client(kubeveil_local::python().unwrap())
    }

    /// Any other client, with this kubeconfig in `KUBECONFIG`.
    pub fn client(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env("HOME", &self.home)
            .env("KUBECONFIG", &self.kubeconfig)
            .kill_on_drop(true);
        command
    }

    /// Runs it.
    pub async fn run(&self, line: impl AsRef<str>) -> Output {
        self.pipe(line, "").await
    }

    /// Runs it with standard input, as for `apply -f -`.
    pub async fn pipe(&self, line: impl AsRef<str>, input: impl ToString) -> Output {
        run(&mut self.command(line), &input.to_string()).await
    }
}
