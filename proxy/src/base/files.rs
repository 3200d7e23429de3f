//! Files that the operator may change while the proxy runs.

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::time::Duration;

const POLL: Duration = Duration::from_millis(500);

/// Notices changes by comparing content, which also holds when a kubelet swaps a symbolic link.
#[derive(Clone)]
pub struct FileWatch {
    paths: Vec<PathBuf>,
    seen: Vec<Option<Vec<u8>>>,
}

impl FileWatch {
    pub async fn new(paths: Vec<PathBuf>) -> Self {
        let seen = read_all(&paths).await;
        Self { paths, seen }
    }

    pub fn set_paths(&mut self, paths: Vec<PathBuf>) {
        self.paths = paths;
    }

    /// Returns once the files differ and have come to rest: half a file is often a valid one.
    pub async fn changed(&mut self) {
        let mut candidate = None;
        loop {
            tokio::time::sleep(if candidate.is_some() { POLL / 4 } else { POLL }).await;
            let now = read_all(&self.paths).await;
            if candidate.as_ref() == Some(&now) {
                self.seen = now;
                return;
            }
            candidate = (now != self.seen).then_some(now);
        }
    }
}

async fn read_all(paths: &[PathBuf]) -> Vec<Option<Vec<u8>>> {
    let read = async |path: &PathBuf| {
        // Reading a pipe, such as `--config <(command)`, would take its content from its user.
        (tokio::fs::metadata(path).await.ok()).filter(Metadata::is_file)?;
        tokio::fs::read(path).await.ok()
    };
    futures::future::join_all(paths.iter().map(read)).await
}

/// Names a YAML file that did not load, and a likely cause that its reader cannot see.
pub fn describe_broken(path: &Path) -> String {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let line = text.lines().position(|line| line.contains('\u{a0}'));
    let hint = line.map(|line| format!(" (line {} has a no-break space)", line + 1));
    format!("{}{}", path.display(), hint.unwrap_or_default())
}
