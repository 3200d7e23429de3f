//! The cases, and the proxy that each of them gets.

use clap::ValueEnum;
use serde_json::{Value, json};

use super::{
    bystander, costly_selectors, fixtures::Fixture, forwarded_watches, settings::Settings,
    slow_readers, strangers,
};
use crate::{arguments::name_of, dataset::DERIVED_LABEL};

const MEBIBYTE: u64 = 1 << 20;
const CGROUP_DEFAULT_LIMIT: u64 = 200 * MEBIBYTE;
/// Room for a small ConfigMap in a store, with its index entries.
const SMALL_OBJECT_BYTES: u64 = 2048;

/// In the order in which they run. The last adds ConfigMaps that the others have no room for.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Case {
    /// One small list of a resource of 200 MB
    LargeFill,
    /// Paged lists that are never finished, under churn
    UnfinishedPages,
    /// Cached lists and watches that are not read, under churn
    SlowReaders,
    /// The same with a cgroup limit in place of maxMemory (needs --memory-cap)
    CgroupDefault,
    /// Forwarded, filtered lists that are not read
    SlowFiltered,
    /// Anonymous POSTs of large bodies
    Strangers,
    /// Many watches of a resource that is not cached
    ForwardedWatches,
    /// Many lists with long label selectors
    CostlySelectors,
}

/// What the proxy promises for its whole process.
fn bound(max_memory: u64, connections: usize) -> u64 {
    max_memory * 5 / 4 + 64 * MEBIBYTE + connections as u64 * MEBIBYTE / 4
}

impl Case {
    pub fn name(self) -> String {
        name_of(&self)
    }

    pub(super) fn fixture(self) -> Option<Fixture> {
        match self {
            Self::LargeFill => Some(Fixture::PodTemplates),
            Self::UnfinishedPages
            | Self::SlowReaders
            | Self::CgroupDefault
            | Self::SlowFiltered => Some(Fixture::LargeConfigMaps),
            Self::Strangers => None,
            Self::ForwardedWatches => Some(Fixture::Secret),
            Self::CostlySelectors => Some(Fixture::SmallConfigMaps),
        }
    }

    fn max_memory(self, settings: &Settings) -> Option<u64> {
        match self {
            Self::LargeFill | Self::SlowFiltered | Self::Strangers | Self::ForwardedWatches => {
                Some(64 * MEBIBYTE)
            }
            Self::UnfinishedPages | Self::SlowReaders => Some(96 * MEBIBYTE),
            Self::CgroupDefault => None,
            // The large ConfigMaps of earlier cases are in the same store.
            Self::CostlySelectors => {
                Some(96 * MEBIBYTE + settings.small_objects as u64 * SMALL_OBJECT_BYTES)
            }
        }
    }

    /// The most that the overloading client has open.
    fn connections(self) -> usize {
        match self {
            Self::LargeFill | Self::UnfinishedPages => 1,
            Self::SlowReaders | Self::CgroupDefault => slow_readers::CACHED,
            Self::SlowFiltered => slow_readers::FILTERED,
            Self::Strangers => strangers::AT_ONCE,
            Self::ForwardedWatches => forwarded_watches::CONNECTIONS,
            Self::CostlySelectors => costly_selectors::CONNECTIONS,
        }
    }

    /// The most resident bytes that the proxy may have.
    pub(super) fn bound(self, settings: &Settings) -> u64 {
        let connections = self.connections() + bystander::CONNECTIONS;
        self.max_memory(settings)
            .map_or(CGROUP_DEFAULT_LIMIT, |bytes| bound(bytes, connections))
    }

    pub(super) fn configuration(self, settings: &Settings) -> Value {
        let mut configuration = match self {
            Self::SlowFiltered => json!({"cache": {"never": ["configmaps"]}}),
            Self::Strangers => json!({"derivedLabels": [
                {"resources": ["configmaps"], "key": DERIVED_LABEL, "field": "data.app"},
            ]}),
            _ => json!({}),
        };
        if let Some(bytes) = self.max_memory(settings) {
            configuration["cache"]["maxMemory"] = format!("{}Ki", bytes / 1024).into();
        }
        configuration
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_grows_with_max_memory_and_with_connections() {
        assert_eq!(bound(64 * MEBIBYTE, 0), 144 * MEBIBYTE);
        assert_eq!(bound(96 * MEBIBYTE, 60), 199 * MEBIBYTE);
    }
}
