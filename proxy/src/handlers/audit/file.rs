//! The audit log's file, and its rotation.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;

const STAMP: &str = "%Y-%m-%dT%H-%M-%S%.6f";
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct LogFile {
    file: File,
    path: PathBuf,
    /// 0 for no rotation.
    max_bytes: u64,
    /// 0 for all.
    backups: usize,
}

fn open_to_append(path: &Path) -> io::Result<File> {
    File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
}

impl LogFile {
    pub fn open(path: &Path, max_bytes: u64, backups: usize) -> io::Result<Self> {
        let (file, max_bytes) = match path == Path::new("-") {
            true => (io::stdout().as_fd().try_clone_to_owned()?.into(), 0),
            false => (open_to_append(path)?, max_bytes),
        };
        Ok(Self {
            file,
            path: std::path::absolute(path)?,
            max_bytes,
            backups,
        })
    }

    /// Blocks until all of `lines` is written, however long the disk takes to recover.
    pub fn append(&mut self, mut lines: &[u8]) {
        if let Err(error) = self.make_room(lines.len() as u64) {
            tracing::warn!("cannot rotate the audit log: {error}");
        }
        while !lines.is_empty() {
            match self.file.write(lines) {
                Ok(written) => lines = &lines[written..],
                Err(error) => {
                    tracing::error!("cannot write the audit log: {error}");
                    std::thread::sleep(RETRY);
                }
            }
        }
    }

    fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        let size = self.file.metadata()?.len();
        if self.max_bytes == 0 || size == 0 || size + bytes <= self.max_bytes {
            return Ok(());
        }
        let stamp = Timestamp::now().strftime(STAMP).to_string();
        let renamed = fs::rename(&self.path, self.path.with_added_extension(stamp));
        // Also if someone else has moved the file away.
        self.file = open_to_append(&self.path)?;
        renamed?;
        self.remove_oldest()
    }

    fn remove_oldest(&self) -> io::Result<()> {
        let (Some(folder), 1..) = (self.path.parent(), self.backups) else {
            return Ok(());
        };
        let prefix = format!("{}.", self.path.display());
        let is_backup = |path: &PathBuf| {
            let stamp = path.to_str().and_then(|it| it.strip_prefix(&prefix));
            stamp.is_some_and(|it| DateTime::strptime(STAMP, it).is_ok())
        };
        let paths = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        let mut backups: Vec<_> = paths.filter(is_backup).collect();
        backups.sort();
        backups
            .iter()
            .rev()
            .skip(self.backups)
            .try_for_each(fs::remove_file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_keeps_the_newest_backups_and_other_files() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("audit.log");
        fs::write(folder.path().join("audit.log.notes"), "notes").unwrap();
        let mut log = LogFile::open(&path, 4, 2).unwrap();
        for line in "abcdefg".chars() {
            log.append(format!("{line}\n").as_bytes());
        }
        let entries = fs::read_dir(folder.path()).unwrap();
        let mut paths: Vec<_> = entries.map(|it| it.unwrap().path()).collect();
        paths.sort();
        let texts: Vec<_> = paths.iter().flat_map(fs::read_to_string).collect();
        assert_eq!(texts, ["g\n", "c\nd\n", "e\nf\n", "notes"]);
    }
}
