//! Whose a requested namespace is.

use super::{Live, ProfileStatuses, State};
use crate::config::{Pointer, Profile};

/// What a profile with `requestedBy` is to do with a namespace.
#[derive(Debug, PartialEq)]
pub enum Verdict<'a> {
    /// Nothing.
    Ignore,
    /// Provision it for this requester, after creating it if need be.
    Provision(&'a Live),
    /// Its owner now asks for this namespace instead or, if that is empty, for none.
    Leave(String),
}

impl Pointer {
    /// How a profile status names `object`. A recreated one is the same requester.
    pub fn identify(&self, object: &Live) -> String {
        format!("{}/{}", *self.resource, object.key())
    }
}

/// The verdict on the namespace `name`, whose `statuses` are `None` if it does not exist, and the
/// requesters that are refused it, each with the reason.
pub fn judge<'a>(
    profile: &Profile,
    pointer: &Pointer,
    name: &str,
    statuses: Option<&ProfileStatuses>,
    requesters: &'a [Live],
) -> (Verdict<'a>, Vec<(&'a Live, String)>) {
    let requested = || {
        let all = statuses.into_iter().flatten();
        all.filter(|(_, status)| !status.requester.is_empty())
    };
    let holders = || requested().filter(|(_, status)| status.state != State::Retired);
    let mut owner = holders().next().map(|(_, status)| status.requester.clone());
    let mut verdict = match holders().find(|it| *it.0 == *profile.name) {
        None => Verdict::Ignore,
        Some((_, status)) => {
            match (requesters.iter()).find(|it| pointer.identify(it) == status.requester) {
                Some(it) if it.field(&pointer.field) == name => Verdict::Provision(it),
                it => Verdict::Leave(it.map(|it| it.field(&pointer.field)).unwrap_or_default()),
            }
        }
    };

    let mut candidates: Vec<_> = (requesters.iter())
        .filter(|it| !it.is_deleting() && !it.is_pending() && it.field(&pointer.field) == name)
        .collect();
    candidates.sort_by_key(|it| (it.meta("creationTimestamp").to_owned(), it.key()));
    let mut refused = Vec::new();
    for candidate in candidates {
        let id = pointer.identify(candidate);
        let was_made_for_it = requested().any(|(_, it)| it.created && it.requester == id);
        match &owner {
            Some(owner) if *owner != id => {
                refused.push((
                    candidate,
                    format!("the namespace {name} belongs to {owner}"),
                ));
            }
            _ if verdict != Verdict::Ignore => {}
            _ if statuses.is_none() || profile.adopt || was_made_for_it => {
                (verdict, owner) = (Verdict::Provision(candidate), Some(id));
            }
            _ => {
                let why = "was not created for this requester, and the profile does not adopt";
                refused.push((candidate, format!("the namespace {name} {why}")));
            }
        }
    }
    (verdict, refused)
}
