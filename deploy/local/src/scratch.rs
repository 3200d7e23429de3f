//! A temporary folder that does not outlive this process.

use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// Its input ends when this process does. The pause lets the servers that write there die first.
const JANITOR: &str = r#"read -r _; sleep 1; rm -rf "$0""#;

/// A private temporary folder, removed on drop, and also when no destructor runs.
pub struct Scratch {
    dir: TempDir,
    janitor: Child,
    files: AtomicUsize,
}

impl Scratch {
    /// Makes an empty folder.
    pub fn new() -> Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("kubeveil-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .context("cannot make a temporary folder")?;
        let janitor = Command::new("sh")
            .args(["-c", JANITOR])
            .arg(dir.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot run sh")?;
        Ok(Self {
            dir,
            janitor,
            files: AtomicUsize::new(0),
        })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// An unused path in the folder that ends in `name`.
    pub fn unique(&self, name: &str) -> PathBuf {
        let number = self.files.fetch_add(1, Ordering::Relaxed);
        self.path().join(format!("{number}-{name}"))
    }

    /// Writes a new file whose name ends in `name`, readable by its owner alone.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.unique(name);
        OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)
            .and_then(|mut file| file.write_all(content.as_ref()))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.path());
        let _ = self.janitor.kill();
        let _ = self.janitor.wait();
    }
}
