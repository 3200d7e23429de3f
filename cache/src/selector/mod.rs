//! Label and field selectors, with the apiserver's grammar and meaning.

mod fields;
mod labels;
mod selectable;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::mem::discriminant;
use std::sync::Arc;

pub use fields::parse_fields;
pub use labels::{is_label_key, is_label_value, parse_labels};
pub use selectable::SelectableField;

use crate::{Computed, Object};

/// The field that holds an object's name.
pub const NAME_FIELD: &str = "metadata.name";
/// The field that holds an object's namespace.
pub const NAMESPACE_FIELD: &str = "metadata.namespace";

/// The most terms in one selector. It bounds the work that one request can cause.
const MAX_TERMS: usize = 256;
/// The most values in all the sets of one selector.
const MAX_VALUES: usize = 10_000;

/// Why a selector was not accepted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSelector {
    /// It breaks the grammar.
    #[error("invalid selector: {0}")]
    Syntax(&'static str),
    /// It has too many terms or values.
    #[error("a selector may have at most {MAX_TERMS} terms and {MAX_VALUES} values")]
    TooLarge,
}

/// What a term asks of a value. Sets are sorted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operator {
    /// `=`, `==` and `in`.
    In(Vec<String>),
    /// `!=` and `notin`, which an absent value also meets.
    NotIn(Vec<String>),
    /// A bare key.
    Exists,
    /// `!key`.
    Absent,
    /// `>`, on integers.
    Greater(i64),
    /// `<`, on integers.
    Less(i64),
    /// `<`, on labels that stand for a negative number in a form of their own. No bound is negative.
    LessOrNegative(i64, IsNegative),
}

/// Tells whether a label's value stands for a negative number.
#[derive(Clone, Copy, Debug, Eq)]
pub struct IsNegative(pub fn(&str) -> bool);

impl PartialEq for IsNegative {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::fn_addr_eq(self.0, other.0)
    }
}

/// Whether a sorted `set` holds `value`.
pub fn is_in(set: &[String], value: &str) -> bool {
    set.binary_search_by(|it| it.as_str().cmp(value)).is_ok()
}

/// One term of a selector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    /// A label's key or a field's name.
    pub key: String,
    /// What its value must be.
    pub operator: Operator,
}

impl Term {
    /// The term `key=value`.
    pub fn equals(key: &str, value: &str) -> Self {
        Self {
            key: key.to_owned(),
            operator: Operator::In(vec![value.to_owned()]),
        }
    }

    /// Whether an object whose value for the key is `value` meets the term.
    pub fn matches(&self, value: Option<&str>) -> bool {
        let is_listed = |set: &[String]| value.is_some_and(|value| is_in(set, value));
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match &self.operator {
            Operator::In(set) => is_listed(set),
            Operator::NotIn(set) => !is_listed(set),
            Operator::Exists => value.is_some(),
            Operator::Absent => value.is_none(),
            Operator::Greater(bound) => number().is_some_and(|number| number > *bound),
            Operator::Less(bound) => number().is_some_and(|number| number < *bound),
            Operator::LessOrNegative(bound, is_negative) => {
                number().map_or_else(|| value.is_some_and(is_negative.0), |it| it < *bound)
            }
        }
    }

    /// The values that the term allows, if it lists them.
    pub fn allowed(&self) -> Option<&[String]> {
        match &self.operator {
            Operator::In(set) => Some(set),
            _ => None,
        }
    }
}

/// As a term of a label selector.
impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match &self.operator {
            Operator::In(set) if set.len() == 1 => write!(f, "{key}={}", set[0]),
            Operator::NotIn(set) if set.len() == 1 => write!(f, "{key}!={}", set[0]),
            Operator::In(set) => write!(f, "{key} in ({})", set.join(",")),
            Operator::NotIn(set) => write!(f, "{key} notin ({})", set.join(",")),
            Operator::Exists => f.write_str(key),
            Operator::Absent => write!(f, "!{key}"),
            Operator::Greater(bound) => write!(f, "{key}>{bound}"),
            Operator::Less(bound) | Operator::LessOrNegative(bound, _) => {
                write!(f, "{key}<{bound}")
            }
        }
    }
}

/// Which objects a list or a watch is about. The default selects all.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    /// If set, only these namespaces, which are sorted.
    pub namespaces: Option<Vec<String>>,
    /// Terms on labels as served.
    pub labels: Vec<Term>,
    /// Terms on fields.
    pub fields: Vec<Term>,
    /// Terms on labels that are computed on demand.
    pub computed: Vec<(Arc<dyn Computed>, Term)>,
}

impl Selector {
    /// Whether `object` is selected.
    pub fn matches(&self, object: &Object) -> bool {
        self.matches_terms(object, |_| true)
    }

    pub(crate) fn matches_terms(&self, object: &Object, counts: impl Fn(&Term) -> bool) -> bool {
        let namespaces = self.namespaces.as_ref();
        namespaces.is_none_or(|only| is_in(only, object.namespace()))
            && (self.terms()).all(|(subject, term)| !counts(term) || subject.meets(object, term))
    }

    pub(crate) fn terms(&self) -> impl Iterator<Item = (Subject, &Term)> {
        let fields = self.fields.iter().map(|term| (Subject::Field, term));
        let labels = self.labels.iter().map(|term| (Subject::Label, term));
        let computed =
            (self.computed.iter()).map(|(label, term)| (Subject::Computed(label.clone()), term));
        fields.chain(labels).chain(computed)
    }

    /// The one value that a term requires of `field`.
    pub fn required_field(&self, field: &str) -> Option<&str> {
        let mut terms = self.fields.iter().filter(|term| term.key == field);
        terms.find_map(|term| term.allowed()?.first().map(String::as_str))
    }
}

/// What the key of a term names.
#[derive(Clone, Debug)]
pub(crate) enum Subject {
    Field,
    Label,
    Computed(Arc<dyn Computed>),
}

/// The term's key tells computed labels apart.
impl PartialEq for Subject {
    fn eq(&self, other: &Self) -> bool {
        discriminant(self) == discriminant(other)
    }
}

impl Eq for Subject {}

impl Hash for Subject {
    fn hash<H: Hasher>(&self, state: &mut H) {
        discriminant(self).hash(state);
    }
}

impl Subject {
    /// The value that `object` has for `key`, unless that must be computed.
    pub(crate) fn stored_value<'a>(&self, object: &'a Object, key: &str) -> Option<&'a str> {
        match (self, key) {
            (Self::Field, NAME_FIELD) => Some(object.name()),
            (Self::Field, NAMESPACE_FIELD) => Some(object.namespace()),
            (Self::Field, _) => object.fields().get(key),
            (Self::Label, _) => object.labels().get(key),
            (Self::Computed(_), _) => None,
        }
    }

    /// Calls `read` with the value that `object` has for `key`.
    pub(crate) fn with_value<T>(
        &self,
        object: &Object,
        key: &str,
        read: impl FnOnce(Option<&str>) -> T,
    ) -> T {
        match self {
            Self::Field | Self::Label => read(self.stored_value(object, key)),
            Self::Computed(label) => read(object.computed(&**label).label()),
        }
    }

    pub(crate) fn meets(&self, object: &Object, term: &Term) -> bool {
        self.with_value(object, &term.key, |value| term.matches(value))
    }
}
