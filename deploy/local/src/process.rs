//! Child processes that can be killed, frozen and restarted, and that die with this process.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::time::{sleep, timeout};

use crate::{Client, Scratch};

/// Becomes the program, leaving a subshell that kills the process group once our end of its
/// input closes. The kernel closes that however we end, which no destructor can promise.
const TETHER: &str = r#"exec 3<&0 </dev/null
(trap '' HUP; read -r _ <&3; kill -s KILL 0) &
exec "$@" 3<&-"#;

/// Long, since a busy two-core machine can take minutes to start an apiserver.
const READY_TIMEOUT: Duration = Duration::from_secs(300);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

/// A running program. Dropping it kills the program.
pub struct Process {
    name: String,
    command: Mutex<Command>,
    child: Mutex<Child>,
    log: PathBuf,
    probe: Option<(Client, &'static str)>,
    _scratch: Arc<Scratch>,
}

impl Process {
    /// Starts the program of `command` with its arguments and environment, logging into `scratch`.
    pub fn spawn(command: &Command, scratch: &Arc<Scratch>) -> Result<Self> {
        let program = Path::new(command.get_program());
        let name = program
            .file_name()
            .unwrap_or_default()
            .display()
            .to_string();
        let log = scratch.unique(&format!("{name}.log"));
        let output =
            File::create(&log).with_context(|| format!("cannot write {}", log.display()))?;
        let mut tethered = Command::new("sh");
        tethered
            .args(["-c", TETHER, "sh"])
            .arg(program)
            .args(command.get_args())
            .stdin(Stdio::piped())
            .stdout(output.try_clone()?)
            .stderr(output)
            .process_group(0);
        for (key, value) in command.get_envs() {
            match value {
                Some(value) => tethered.env(key, value),
                None => tethered.env_remove(key),
            };
        }
        let child = tethered
            .spawn()
            .with_context(|| format!("cannot start {name}"))?;
        Ok(Self {
            name,
            command: Mutex::new(tethered),
            child: Mutex::new(child),
            log,
            probe: None,
            _scratch: scratch.clone(),
        })
    }

    /// Counts the program as ready when `path` answers 200.
    pub(crate) fn probed_at(mut self, client: Client, path: &'static str) -> Self {
        self.probe = Some((client, path));
        self
    }

    /// The program's process id, which a restart changes.
    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// All that the program has printed, over every restart.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The last lines of the log.
    pub fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(30)..].join("\n")
    }

    /// Sends SIGKILL, and returns when the program is gone.
    pub fn kill(&self) {
        let mut child = self.child.lock();
        let _ = child.kill();
        let _ = child.wait();
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) -> Result<()> {
        self.signal(Signal::TERM)
    }

    /// Stops the program with its connections left open.
    pub fn freeze(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        // Its threads stop one by one, and until the last has, it can still answer.
        let pid = WaitId::Pid(Pid::from_child(&self.child.lock()));
        let until = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        Ok(waitid(pid, until).map(drop)?)
    }

    /// Lets a frozen program go on.
    pub fn thaw(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        let mut child = self.child.lock();
        // Once reaped, its id may belong to another process.
        ensure!(child.try_wait()?.is_none(), "{} has ended", self.name);
        Ok(kill_process(Pid::from_child(&child), signal)?)
    }

    /// Kills the program if it runs, starts it again on the same ports, and waits until it is ready.
    pub async fn restart(&self) -> Result<()> {
        self.kill();
        *self.child.lock() = self.command.lock().spawn()?;
        self.ready().await
    }

    /// How the program ended, if it has.
    pub fn exit_status(&self) -> Result<Option<ExitStatus>> {
        Ok(self.child.lock().try_wait()?)
    }

    /// Waits, without a limit, until the program ends.
    pub async fn exited(&self) -> Result<ExitStatus> {
        loop {
            if let Some(status) = self.exit_status()? {
                return Ok(status);
            }
            sleep(POLL).await;
        }
    }

    /// Waits until the program is ready. If it ends or never gets there, the error holds its log.
    pub async fn ready(&self) -> Result<()> {
        let Some((client, path)) = &self.probe else {
            return Ok(());
        };
        let started = Instant::now();
        loop {
            let last_error = match timeout(PROBE_TIMEOUT, client.send(*path)).await {
                Ok(Ok(reply)) if reply.status.is_success() => return Ok(()),
                Ok(Ok(reply)) => format!("{reply:?}"),
                Ok(Err(error)) => format!("{error:#}"),
                Err(_) => "no answer".to_owned(),
            };
            if let Some(status) = self.exit_status()? {
                bail!("{} ended with {status}:\n{}", self.name, self.log_tail());
            }
            if started.elapsed() > READY_TIMEOUT {
                bail!(
                    "{} is not ready after {READY_TIMEOUT:?}: {last_error}\n{}",
                    self.name,
                    self.log_tail()
                );
            }
            sleep(POLL + started.elapsed() / 50).await;
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A command-line flag whose value is a path.
pub(crate) fn path_flag(name: &str, path: impl AsRef<Path>) -> String {
    format!("--{name}={}", path.as_ref().display())
}

/// Runs a command to its end and returns its output. A failure carries what it printed.
pub(crate) fn run(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} ended with {}: {stdout}{stderr}",
        output.status
    );
    Ok(stdout.into_owned())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    const AS_PARENT: &str = "KUBEVEIL_TEST_AS_PARENT";

    /// A zombie has no command line.
    fn runs(pid: &str) -> bool {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
    }

    fn wait_until(condition: impl Fn() -> bool) {
        let started = Instant::now();
        while !condition() {
            assert!(
                started.elapsed() < Duration::from_secs(60),
                "gave up waiting"
            );
            std::thread::sleep(POLL);
        }
    }

    /// Runs a second time as the parent that gets killed.
    #[test]
    fn a_killed_parent_leaves_no_child_and_no_files() {
        if std::env::var_os(AS_PARENT).is_some() {
            let scratch = Arc::new(Scratch::new().unwrap());
            let child = Process::spawn(
                Command::new("sh").args(["-c", "echo up; exec sleep 600"]),
                &scratch,
            )
            .unwrap();
            wait_until(|| child.log() == "up\n");
            eprintln!("{} {}", child.pid(), scratch.path().display());
            std::thread::sleep(READY_TIMEOUT);
            return;
        }
        let mut parent = Command::new(std::env::current_exe().unwrap())
            .args([
                "a_killed_parent_leaves_no_child_and_no_files",
                "--nocapture",
            ])
            .env(AS_PARENT, "1")
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(parent.stderr.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let (child, folder) = line.split_once(' ').unwrap();
        wait_until(|| runs(child) && Path::new(folder).exists());

        parent.kill().unwrap();
        parent.wait().unwrap();
        wait_until(|| !runs(child) && !Path::new(folder).exists());
    }
}
