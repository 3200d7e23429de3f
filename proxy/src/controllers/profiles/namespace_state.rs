//! A namespace and its profiles' statuses, while the controller works on them.

use kubeveil_filters::config::Profile;
use kubeveil_filters::profiles::{Live, Metadata, ProfileStatus, ProfileStatuses};

use crate::controllers::api::Api;
use crate::controllers::{ControllerError, Result};
use crate::request::Resource;

pub struct NamespaceState {
    /// As last read or written. Every write fails if it has changed since.
    pub live: Live,
    pub metadata: Metadata,
    pub statuses: ProfileStatuses,
}

impl NamespaceState {
    pub fn of(live: Live) -> Result<Self> {
        let metadata = live.metadata();
        let statuses = metadata.statuses().map_err(ControllerError::invalid)?;
        Ok(Self {
            live,
            metadata,
            statuses,
        })
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn entry(&mut self, profile: &Profile) -> &mut ProfileStatus {
        self.statuses.entry(profile.name.to_string()).or_default()
    }

    /// Writes what has changed, if anything has. If that fails, the labels and annotations are
    /// dropped, so that a refused one does not keep the refusal out of the statuses.
    pub async fn save(&mut self, api: Api<'_>) -> Result<()> {
        let stored = self.live.metadata();
        let mut wanted = std::mem::replace(&mut self.metadata, stored.clone());
        wanted.set_statuses(&self.statuses);
        if wanted != stored {
            let path = Resource::namespaces().path("", self.name());
            self.live = (api.patch(&path, &self.live, wanted.patch_of(&stored))).await?;
            self.metadata = self.live.metadata();
        }
        Ok(())
    }
}
