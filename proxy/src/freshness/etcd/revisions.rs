//! Which revision last changed each resource, from watching all of etcd.
//!
//! Every revision changes some key, so such a watch sees them all. It needs no progress
//! notifications, which older etcd versions can send ahead of events.

use std::collections::HashMap;

use etcd_client::Client;

use crate::request::Resource;

/// Far more than there are resources; it bounds what foreign keys under the prefix can cost.
const MAX_FOLDERS: usize = 20_000;

#[derive(Default)]
pub(super) struct Revisions {
    /// The members that are watched, by address. The one that last answered first comes first.
    pub members: Vec<(String, Client)>,
    pub cluster: u64,
    /// Raised whenever the watch starts afresh. What was shown of etcd before then is void.
    pub epoch: u64,
    /// The watch has seen every revision after `start`, up to `seen`.
    pub start: u64,
    pub seen: u64,
    by_folder: HashMap<Vec<u8>, u64>,
}

impl Revisions {
    /// The last change in `folder` since the watch started.
    pub fn last_change(&self, folder: &str) -> Option<u64> {
        self.by_folder.get(folder.as_bytes()).copied()
    }

    pub fn holds_foreign_keys(&self) -> bool {
        self.by_folder.len() >= MAX_FOLDERS
    }

    /// Forgets all that it has seen.
    pub fn restart(&mut self, cluster: u64, start: u64) {
        *self = Self {
            epoch: self.epoch + 1,
            cluster,
            start,
            seen: start,
            ..Self::default()
        };
    }

    /// Each member's watch begins at `seen` and has no gap, so together they have none.
    pub fn record(&mut self, key: Option<&[u8]>, revision: u64) {
        self.seen = self.seen.max(revision);
        let Some(folder) = key.map(folder_of_key) else {
            return;
        };
        match self.by_folder.get_mut(folder) {
            Some(last) => *last = revision.max(*last),
            None => drop(self.by_folder.insert(folder.to_vec(), revision)),
        }
    }
}

/// Where the apiserver keeps `resource`, below its prefix.
pub(super) fn folder_of(resource: &Resource) -> String {
    let (group, plural) = (resource.group(), resource.plural());
    let folder = match (group, plural) {
        ("", "nodes") => "minions",
        ("", "services") => "services/specs",
        ("", "endpoints") => "services/endpoints",
        ("", "replicationcontrollers") => "controllers",
        ("networking.k8s.io" | "extensions", "ingresses") => "ingress",
        ("apiextensions.k8s.io" | "apiregistration.k8s.io", _) => {
            return format!("{group}/{plural}");
        }
        _ if resource.is_built_in() => plural,
        _ => return format!("{group}/{plural}"),
    };
    folder.to_owned()
}

fn folder_of_key(key: &[u8]) -> &[u8] {
    let mut segments = key.split(|byte| *byte == b'/');
    let first = segments.next().unwrap_or_default();
    match segments.next() {
        Some(second) if first.contains(&b'.') || first == b"services" => {
            &key[..first.len() + 1 + second.len()]
        }
        _ => first,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_falls_in_the_folder_of_its_resource() {
        for (group, plural, key) in [
            ("", "pods", "pods/a/b"),
            ("", "nodes", "minions/a.example.com"),
            ("", "endpoints", "services/endpoints/a/b"),
            ("apps", "deployments", "deployments/a/b"),
            ("example.com", "pods", "example.com/pods/a/b"),
            (
                "gateway.networking.k8s.io",
                "gateways",
                "gateway.networking.k8s.io/gateways/a/b",
            ),
        ] {
            let folder = folder_of(&Resource::new(group, "v1", plural));
            assert_eq!(folder_of_key(key.as_bytes()), folder.as_bytes(), "{key}");
        }
    }
}
