//! Initializers: which objects wait for whom, the marks that say so, and what a write may do to them.

mod edit;
mod gate;
mod marks;
mod matching;
mod new_object;
mod reconcile;
mod requested_change;
mod writes;

use kubeveil_cache::selector::{Operator, Term};

pub use gate::holds as has_gate;
pub use marks::Marks;
pub(crate) use marks::{check_name, original_shape};
pub(crate) use matching::{MIRROR_POD, has_rule, is_never_stored};
pub use matching::{NewObject, may_have_pending_owner, selects_namespaces};
pub use new_object::{
    carries_marks, drop_inherited_marks, inherits_marks, is_revision, mark_new, own_list,
    record_opt_out, take_opt_out,
};
pub use reconcile::{PendingObject, ReconcileAction};
pub use writes::{Fault, Revision, keep_released, revise_pending};

/// The label that hides an object, and the name of the scheduling gate that holds a pod.
pub const UNINITIALIZED: &str = "kubeveil.io/uninitialized";
/// The annotation that lists, in order, the initializers still to come.
pub const PENDING: &str = "kubeveil.io/pending-initializers";
/// The annotation by which an initializer refuses an object: a message, or a Status as JSON.
const FAILURE: &str = "kubeveil.io/initializer-failure";
/// The annotation that says when the first of the list got its turn, if later than at creation.
const SINCE: &str = "kubeveil.io/pending-since";
/// The annotation that tells the webhook of an opt-out, which would otherwise leave no trace.
const OPTED_OUT: &str = "kubeveil.io/initializers-skipped";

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
