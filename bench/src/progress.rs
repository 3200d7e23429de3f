//! Says on standard error what the harness is doing.

use std::time::Instant;

use indicatif::{ProgressBar, ProgressFinish};

/// Shorter jobs are not worth a line.
const WORTH_MENTION: usize = 100;

pub struct Progress(Instant);

impl Progress {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn say(&self, message: impl std::fmt::Display) {
        let seconds = self.0.elapsed().as_secs();
        eprintln!("[{}:{:02}] {message}", seconds / 60, seconds % 60);
    }

    /// A bar, which is drawn only on a terminal.
    pub fn count(&self, what: &str, total: usize) -> ProgressBar {
        if total < WORTH_MENTION {
            return ProgressBar::hidden();
        }
        self.say(format_args!("{what}: {total}"));
        ProgressBar::new(total as u64).with_finish(ProgressFinish::AndClear)
    }
}
