//! Profiles: what a namespace is given, whose it is, and the record of both.

mod bindings;
mod live;
mod metadata;
mod requests;
mod statuses;

pub use bindings::{Bindings, Unmet, choose, is_settled};
pub use live::Live;
pub use metadata::Metadata;
pub use requests::{Verdict, judge};
pub use statuses::{LookupResult, ManagedObject, ProfileStatus, ProfileStatuses, State};

use crate::config::Profile;

/// The built-in initializer that hides a new namespace until its objects exist.
pub const INITIALIZER: &str = "profiles.kubeveil.io";
/// The entry in `spec.finalizers` of a namespace that needs cleaning up after.
pub const FINALIZER: &str = "kubeveil.io/profiles";
/// The annotation of a namespace that holds its [`ProfileStatuses`].
pub const STATUSES: &str = "kubeveil.io/profiles";
/// The annotation of a namespace that tells people how its profiles stand.
pub const STATUS: &str = "kubeveil.io/profile-status";
/// The label of an object that names the profile which made it.
pub const MADE_BY: &str = "kubeveil.io/profile";
/// The label of an object that names the namespace it was made for.
pub const MADE_FOR: &str = "kubeveil.io/for-namespace";
/// The annotation of an object that names the requester it was made for.
pub const REQUESTED_BY: &str = "kubeveil.io/requested-by";
/// The label or annotation by which a person takes an object over, with the value `true`.
const MANAGED_BY_HAND: &str = "kubeveil.io/managed-by-hand";

impl Profile {
    /// Whether it is for this namespace by name and labels. A requested one never is.
    pub fn selects(&self, namespace: &Metadata) -> bool {
        let label = |key: &str| namespace.labels.get(key).map(String::as_str);
        self.requested_by.is_none()
            && self.names.allow(&namespace.name)
            && self.selector.as_ref().is_none_or(|it| it.matches(label))
    }

    /// Whether it has taken the namespace on. The selector counts only for joining, or a tenant
    /// could shed a quota by dropping a label.
    pub fn governs(&self, name: &str, statuses: &ProfileStatuses) -> bool {
        statuses.contains_key(&*self.name) && self.names.allow(name)
    }

    /// Whether a new namespace is unfinished until the controller has reconciled it.
    pub fn needs_controller(&self) -> bool {
        !self.objects.is_empty() || !self.purge.is_empty()
    }
}

#[cfg(test)]
mod tests;
