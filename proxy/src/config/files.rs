//! The operator's files, which may change while the proxy runs.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytesBuilder;

const POLL: Duration = Duration::from_millis(500);

/// The content of a text file. One with a byte-order mark is turned into UTF-8.
pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    (DecodeReaderBytesBuilder::new().build(File::open(path)?)).read_to_end(&mut text)?;
    Ok(text)
}

/// Notices changes by comparing content, which also holds when a kubelet swaps a symbolic link.
///
/// A file must be added before it is read, so that no change falls in between.
#[derive(Clone, Default)]
pub struct FileWatch {
    paths: Vec<PathBuf>,
    seen: Vec<Option<Vec<u8>>>,
}

impl FileWatch {
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut watch = Self::default();
        paths.into_iter().for_each(|path| watch.add(path));
        watch
    }

    pub fn add(&mut self, path: PathBuf) {
        self.seen.push(content(&path));
        self.paths.push(path);
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.paths
    }

    /// Returns once the files differ and have come to rest: half a file is often a valid one.
    pub async fn changed(&mut self) {
        let mut candidate = None;
        loop {
            tokio::time::sleep(if candidate.is_some() { POLL / 4 } else { POLL }).await;
            let paths = self.paths.clone();
            let Ok(now) = tokio::task::spawn_blocking(|| Self::new(paths).seen).await else {
                continue;
            };
            if candidate.as_ref() == Some(&now) {
                self.seen = now;
                return;
            }
            candidate = (now != self.seen).then_some(now);
        }
    }
}

fn content(path: &Path) -> Option<Vec<u8>> {
    // Reading a pipe, such as `--config <(command)`, would take its content from its user.
    path.is_file().then(|| read(path).ok())?
}

/// Names a YAML file that did not load, and a likely cause that its reader cannot see.
pub fn describe_broken(path: &Path) -> String {
    let text = content(path).unwrap_or_default();
    let line = (String::from_utf8_lossy(&text).lines()).position(|line| line.contains('\u{a0}'));
    let hint = line.map(|line| format!(" (line {} has a no-break space)", line + 1));
    format!("{}{}", path.display(), hint.unwrap_or_default())
}
