//! Initializers: which objects wait for whom, the marks that say so, and what a write may do to them.

mod edit;
mod gate;
mod marks;
mod matching;
mod reconcile;
mod requested_change;
mod writes;

use kubeveil_cache::selector::{Operator, Term};

#[expect(deprecated)]
pub use crate::compat::{Chore, Newcomer, Waiting};
pub use marks::Marks;
pub(crate) use marks::{check_name, original_shape};
pub(crate) use matching::has_rule;
pub use matching::{NewObject, selects_namespaces};
pub use reconcile::{PendingObject, ReconcileAction};
pub use writes::{
    Fault, Revision, carries_marks, drop_inherited_marks, keep_released, mark_new, own_list,
    revise_pending,
};

/// The label that hides an object, and the name of the scheduling gate that holds a pod.
pub const UNINITIALIZED: &str = "kubeveil.io/uninitialized";
/// The annotation that lists, in order, the initializers still to come.
pub const PENDING: &str = "kubeveil.io/pending-initializers";
/// The annotation by which an initializer refuses an object: a message, or a Status as JSON.
const FAILURE: &str = "kubeveil.io/initializer-failure";
/// The annotation that says when the first of the list got its turn, if later than at creation.
const SINCE: &str = "kubeveil.io/pending-since";

/// The selector term that hides uninitialized objects. The cache and the apiserver both evaluate
/// it, so a release reaches watchers as ADDED by itself.
pub(crate) fn hiding_term() -> Term {
    Term {
        key: UNINITIALIZED.to_owned(),
        operator: Operator::Absent,
    }
}

/// Whether `name` is one of kubeveil's own initializers, which have no rule and no time limit.
pub(crate) fn is_built_in(name: &str) -> bool {
    name.ends_with(".kubeveil.io")
}
