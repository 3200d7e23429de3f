//! The names of earlier releases. Each module re-exports those that it had.

use jiff::Timestamp;

use crate::config::Config;
use crate::initializers::{NewObject, PendingObject, ReconcileAction};
use crate::profiles::{
    FINALIZER, Live, LookupResult, ManagedObject, Metadata, ProfileStatus, ProfileStatuses,
    STATUSES,
};

/// A re-export, because `use` cannot reach an enum's variants through a type alias.
#[deprecated = "renamed to ReconcileAction"]
pub use crate::initializers::ReconcileAction as Chore;

/// See [`NewObject`].
#[deprecated = "renamed to NewObject"]
pub type Newcomer<'a> = NewObject<'a>;
/// See [`PendingObject`].
#[deprecated = "renamed to PendingObject"]
pub type Waiting = PendingObject;
/// See [`ProfileStatuses`].
#[deprecated = "renamed to ProfileStatuses"]
pub type Books = ProfileStatuses;
/// See [`ProfileStatus`].
#[deprecated = "renamed to ProfileStatus"]
pub type Entry = ProfileStatus;
/// See [`ManagedObject`].
#[deprecated = "renamed to ManagedObject"]
pub type Made = ManagedObject;
/// See [`LookupResult`].
#[deprecated = "renamed to LookupResult"]
pub type Pin = LookupResult;
/// See [`STATUSES`].
#[deprecated = "renamed to STATUSES"]
pub const BOOKS: &str = STATUSES;
/// See [`FINALIZER`].
#[deprecated = "renamed to FINALIZER"]
pub const TOKEN: &str = FINALIZER;

impl PendingObject {
    /// See [`Self::next_action`].
    #[deprecated = "renamed to next_action"]
    pub fn chore(
        &self,
        config: &Config,
        resource: &str,
        now: Timestamp,
    ) -> Option<ReconcileAction> {
        self.next_action(config, resource, now)
    }
}

impl Metadata {
    /// See [`Self::statuses`].
    #[deprecated = "renamed to statuses"]
    pub fn books(&self) -> Result<ProfileStatuses, String> {
        self.statuses()
    }

    /// See [`Self::set_statuses`].
    #[deprecated = "renamed to set_statuses"]
    pub fn set_books(&mut self, statuses: &ProfileStatuses) {
        self.set_statuses(statuses);
    }

    /// See [`Self::restore_statuses`].
    #[deprecated = "renamed to restore_statuses"]
    pub fn restore_books(&mut self, stored: &Self) {
        self.restore_statuses(stored);
    }
}

impl ProfileStatus {
    /// See [`Self::managed_object`].
    #[deprecated = "renamed to managed_object"]
    pub fn line(
        &self,
        resource: &str,
        version: &str,
        namespace: &str,
        name: &str,
    ) -> ManagedObject {
        self.managed_object(resource, version, namespace, name)
    }

    /// See [`Self::needs_finalizer`].
    #[deprecated = "renamed to needs_finalizer"]
    pub fn needs_token(&self, namespace: &str) -> bool {
        self.needs_finalizer(namespace)
    }
}

impl Live {
    /// See [`Self::awaits_profiles`].
    #[deprecated = "renamed to awaits_profiles"]
    pub fn is_held(&self) -> bool {
        self.awaits_profiles()
    }
}

#[cfg(test)]
#[expect(deprecated)]
mod tests {
    use serde_json::json;

    use crate::config::Config;
    use crate::initializers::Chore::Unhide;
    use crate::initializers::{Newcomer, UNINITIALIZED, Waiting};
    use crate::profiles::{BOOKS, Books, Entry, Live, Made, Pin, TOKEN};

    #[test]
    fn a_program_with_the_first_releases_names_still_works() {
        let object = json!({"metadata": {"name": "a", "labels": {UNINITIALIZED: "true"}}});
        let (config, now) = (Config::default(), jiff::Timestamp::now());
        let waiting: Waiting = Waiting::of(&object).unwrap();
        assert_eq!(waiting.chore(&config, "pods", now), Some(Unhide));
        let newcomer = Newcomer {
            resource: "pods",
            namespace: "a",
            namespace_labels: None,
            object: &crate::Manifest::Json(object.clone()),
        };
        assert!(newcomer.initializers(&config).is_empty());

        let mut entry = Entry::default();
        let made: Made = entry.line("nodes", "v1", "", "b");
        entry.objects.push(made);
        (entry.lookups).insert("c".into(), Pin::new("d".into(), "e".into()));
        assert!(entry.needs_token("a"));
        let (books, live) = (Books::from([("p".to_owned(), entry)]), Live(object));
        let mut metadata = live.metadata();
        metadata.set_books(&books);
        assert_eq!(metadata.books(), Ok(books));
        metadata.restore_books(&live.metadata());
        assert!(metadata.annotations.is_empty() && !live.is_held());
        assert_eq!([BOOKS, TOKEN], ["kubeveil.io/profiles"; 2]);
    }
}
