//! How many nodes and clients go with a count of pods.

use super::subjects::Subjects;
use crate::{dataset::NODE_SIZE, report::Report};

/// Sizes that the targets are stated for, at 10,000 pods. They scale with the number of pods.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub pods: usize,
}

impl Sizes {
    pub const FULL: usize = 10_000;

    /// The cluster's, with a warning if the targets are not stated for it.
    pub(super) fn of(subjects: &Subjects, report: &mut Report) -> Self {
        if subjects.count != Self::FULL {
            let warning = format!("The targets are set for {} pods.", Self::FULL);
            report.warnings.push(warning);
        }
        Self {
            pods: subjects.count,
        }
    }

    pub fn nodes(self) -> usize {
        self.pods / NODE_SIZE
    }

    pub(super) fn watchers(self) -> usize {
        self.pods / 20
    }
}
