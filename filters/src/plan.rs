//! One definition of what a read shows, for the cached and the forwarded path alike.

use std::sync::Arc;

use kubeveil_cache::selector::{IsNegative, Operator, Selector, Term, is_in};
use kubeveil_cache::wire::{BadFieldPath, Encoding, FieldPath};
use kubeveil_cache::{Computed, ComputedValue, Derive, Object};

use crate::derived::{BuiltIn, NamespaceLabel, ObjectLabel, Overlay, is_negative};
use crate::{ResourceRules, initializers};

const NAMESPACE_KEY: &str = "field.kubeveil.io/metadata.namespace";
/// Each has an index and a place in every object's memory, so a request cannot name many.
const MAX_BUILT_IN_KEYS: usize = 8;

/// A selector term that no object could be judged by.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTerm {
    /// A key under `*.kubeveil.io` that means nothing.
    #[error(
        "unknown label {0}: kubeveil derives field.kubeveil.io/PATH, namespace.kubeveil.io/KEY \
         and owner.kubeveil.io/kind, /name and /uid"
    )]
    UnknownKey(String),
    /// The path cannot be read.
    #[error(transparent)]
    Path(#[from] BadFieldPath),
    /// The path leads to, or through, something that is no scalar.
    #[error("the label {0} names a map or a list; only strings, numbers and booleans are labels")]
    Composite(String),
    /// Too many keys under `*.kubeveil.io`.
    #[error("a selector may name at most {MAX_BUILT_IN_KEYS} labels under *.kubeveil.io")]
    TooMany,
}

/// A label selector, split by who can evaluate each term, and the labels that the reply gets.
#[derive(Clone, Debug)]
pub struct Plan {
    rules: Arc<ResourceRules>,
    /// On stored labels. Only these may go upstream, where `!=` on any other would match all.
    stored: Vec<Term>,
    configured: Vec<Term>,
    computed: Vec<(Arc<ObjectLabel>, Term)>,
    of_namespace: Vec<(NamespaceLabel, Term)>,
    chosen_namespaces: Option<Vec<String>>,
    names_namespace_labels: bool,
    is_hiding: bool,
    overlay: Overlay,
}

impl Plan {
    /// The plan of a reply that has no selector.
    pub fn unselective(rules: &Arc<ResourceRules>) -> Self {
        Self {
            rules: rules.clone(),
            stored: Vec::new(),
            configured: Vec::new(),
            computed: Vec::new(),
            of_namespace: Vec::new(),
            chosen_namespaces: None,
            names_namespace_labels: false,
            is_hiding: false,
            overlay: Overlay {
                of_object: Vec::new(),
                of_namespace: rules.namespace_labels.clone(),
            },
        }
    }

    /// The plan of a request for `resource` whose label selector has these terms.
    pub fn new(
        rules: &Arc<ResourceRules>,
        resource: &str,
        terms: Vec<Term>,
    ) -> Result<Self, BadTerm> {
        let mut plan = Self::unselective(rules);
        for mut term in terms {
            if !BuiltIn::owns(&term.key) && !rules.derived_keys().any(|key| key == term.key) {
                plan.stored.push(term);
                continue;
            }
            if let Operator::Less(bound) = term.operator {
                term.operator = Operator::LessOrNegative(bound, IsNegative(is_negative));
            }
            if BuiltIn::owns(&term.key) {
                plan.add_built_in(BuiltIn::parse(&term.key, resource)?, term);
            } else if let Some(label) = rules.namespace_labels.iter().find(|l| l.key() == term.key)
            {
                plan.of_namespace.push((label.clone(), term));
            } else {
                plan.configured.push(term);
            }
            let shown = plan.overlay.of_object.len() + plan.overlay.of_namespace.len();
            if shown > rules.namespace_labels.len() + MAX_BUILT_IN_KEYS {
                return Err(BadTerm::TooMany);
            }
        }
        Ok(plan)
    }

    fn add_built_in(&mut self, label: BuiltIn, term: Term) {
        match label {
            BuiltIn::Namespace(label) => {
                self.names_namespace_labels = true;
                if !self.overlay.of_namespace.contains(&label) {
                    self.overlay.of_namespace.push(label.clone());
                }
                self.of_namespace.push((label, term));
            }
            BuiltIn::Object(label) => {
                let label = Arc::new(label);
                if !self.overlay.of_object.contains(&label) {
                    self.overlay.of_object.push(label.clone());
                }
                match term.allowed().filter(|_| term.key == NAMESPACE_KEY) {
                    Some(names) => (self.chosen_namespaces)
                        .get_or_insert_with(|| names.to_vec())
                        .retain(|name| !name.is_empty() && names.binary_search(name).is_ok()),
                    None => self.computed.push((label, term)),
                }
            }
        }
    }

    /// Whether uninitialized objects would be left out by [`hide`](Self::hide).
    pub fn can_hide(&self) -> bool {
        let asks = |term: &Term| term.key == initializers::UNINITIALIZED;
        self.rules.has_initializers() && !self.stored.iter().any(asks)
    }

    /// Leaves out uninitialized objects.
    pub fn hide(&mut self) {
        self.stored.push(initializers::hiding_term());
        self.is_hiding = true;
    }

    /// Whether uninitialized objects are left out.
    pub fn is_hiding(&self) -> bool {
        self.is_hiding
    }

    /// The rules of the resource.
    pub fn rules(&self) -> &Arc<ResourceRules> {
        &self.rules
    }

    /// The labels that are added as the reply is written.
    pub fn overlay(&self) -> &Overlay {
        &self.overlay
    }

    /// The label selector for the apiserver.
    pub fn stored_selector(&self) -> String {
        let terms: Vec<_> = self.stored.iter().map(Term::to_string).collect();
        terms.join(",")
    }

    /// Whether some term is one that the apiserver cannot evaluate.
    pub fn has_derived_terms(&self) -> bool {
        !(self.configured.is_empty() && self.computed.is_empty() && self.of_namespace.is_empty())
            || self.chosen_namespaces.is_some()
    }

    /// Whether objects get any derived label.
    pub fn derives(&self) -> bool {
        !self.overlay.is_empty() || self.rules.derived_keys().next().is_some()
    }

    /// The namespaces that the selector lists by name, if it does.
    pub fn chosen_namespaces(&self) -> Option<&[String]> {
        self.chosen_namespaces.as_deref()
    }

    /// Whether the caller chose which labels of namespaces to see, and so must be allowed to.
    pub fn names_namespace_labels(&self) -> bool {
        self.names_namespace_labels
    }

    fn paths(&self) -> impl Iterator<Item = &FieldPath> {
        let on_demand = self.overlay.of_object.iter().filter_map(|l| l.path());
        self.rules.paths().into_iter().chain(on_demand)
    }

    /// Whether metadata alone is too little to derive the labels from.
    pub fn needs_whole_object(&self) -> bool {
        self.paths().any(|path| !path.is_in_metadata())
    }

    /// Whether the labels can be derived from objects in `encoding`.
    pub fn works_in(&self, encoding: Encoding) -> bool {
        encoding == Encoding::Json || self.paths().all(FieldPath::has_field_numbers)
    }

    /// All terms but those on the namespace's labels, for a request in `namespace` (empty for all).
    pub fn selector(&self, namespace: &str, fields: Vec<Term>) -> Selector {
        let mut namespaces = self.chosen_namespaces.clone();
        if !namespace.is_empty() {
            (namespaces.get_or_insert_with(|| vec![namespace.to_owned()]))
                .retain(|name| name == namespace);
        }
        let computed = self.computed.iter().cloned();
        Selector {
            namespaces,
            labels: [&self.stored[..], &self.configured].concat(),
            fields,
            computed: computed.map(|(label, term)| (label as _, term)).collect(),
        }
    }

    /// Whether some term is on the labels of the namespace.
    pub fn selects_namespaces(&self) -> bool {
        !self.of_namespace.is_empty()
    }

    /// Whether the objects in `namespace` meet the terms on its labels.
    pub fn admits(&self, namespace: Option<&Object>) -> bool {
        (self.of_namespace.iter()).all(|(label, term)| term.matches(label.value(namespace).label()))
    }

    /// Whether an object that the apiserver selected meets the terms that it was not sent.
    pub fn keeps(&self, object: &Object, namespace: Option<&Object>) -> Result<bool, BadTerm> {
        let mut keeps = self.admits(namespace)
            && (self.configured.iter()).all(|term| term.matches(object.labels().get(&term.key)))
            && (self.chosen_namespaces()).is_none_or(|only| is_in(only, object.namespace()));
        for (label, term) in &self.computed {
            match object.computed(&**label) {
                ComputedValue::Composite => {
                    return Err(BadTerm::Composite(label.key().to_string()));
                }
                value => keeps &= term.matches(value.label()),
            }
        }
        Ok(keeps)
    }
}
