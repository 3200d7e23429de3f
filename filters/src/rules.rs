//! A configuration, arranged for looking up what applies to a resource.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use kubeveil_cache::wire::{Document, Encoding, FieldPath, Found};
use kubeveil_cache::{Derive, Edit, Pairs};

use crate::config::{Config, LabelSource};
use crate::derived::{NamespaceLabel, label_value};
use crate::initializers;

/// The label that every Namespace carries since Kubernetes 1.21.
const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

/// It must see every pending object, or quotas and garbage collection go wrong.
pub const CONTROLLER_MANAGER: &str = "system:kube-controller-manager";

/// What the rules change about the objects of one resource.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceRules {
    /// Labels from the object's own fields, sorted by key.
    pub(crate) field_labels: Vec<(String, FieldPath)>,
    /// Labels from its namespace, sorted by key.
    pub(crate) namespace_labels: Vec<NamespaceLabel>,
    has_initializers: bool,
}

impl ResourceRules {
    /// Whether the marks of initializers act on this resource.
    pub fn has_initializers(&self) -> bool {
        self.has_initializers
    }

    /// The keys of the labels that are configured for it.
    pub fn derived_keys(&self) -> impl Iterator<Item = &str> {
        let of_namespace = self.namespace_labels.iter().map(NamespaceLabel::key);
        (self.field_labels.iter().map(|(key, _)| key.as_str())).chain(of_namespace)
    }

    /// Whether both derive the same labels.
    pub fn derives_as(&self, other: &Self) -> bool {
        self.field_labels == other.field_labels && self.namespace_labels == other.namespace_labels
    }

    /// Stands for the labels that it derives. It is stored in clusters, so it must never change.
    pub fn digest(&self) -> String {
        let of_object = (self.field_labels.iter()).map(|(key, path)| format!("{key}={path}\n"));
        let of_namespace = (self.namespace_labels.iter())
            .map(|it| format!("{}=namespace:{}\n", it.key(), it.source()));
        let text: String = of_object.chain(of_namespace).collect();
        hex::encode(digest(&SHA256, text.as_bytes()))
    }

    /// Whether a metadata-only object is too little to derive its labels from.
    pub fn needs_whole_object(&self) -> bool {
        self.paths().iter().any(|path| !path.is_in_metadata())
    }
}

impl Derive for ResourceRules {
    fn paths(&self) -> Vec<&FieldPath> {
        self.field_labels.iter().map(|(_, path)| path).collect()
    }

    fn derive<'a>(&'a self, found: &[Found<'_>], labels: &Pairs, object: Document<'_>) -> Edit<'a> {
        let values = found.iter().map(|found| found.scalar().map(label_value));
        let keys = self.field_labels.iter().map(|(key, _)| key.as_str());
        let initializers = (self.has_initializers && object.encoding == Encoding::Json)
            .then(|| initializers::original_shape(labels, object));
        Edit {
            labels: keys.zip(values).collect(),
            json_member: initializers.flatten().map(|json| ("initializers", json)),
        }
    }
}

/// All rules in force.
#[derive(Debug)]
pub struct Rules {
    config: Arc<Config>,
    with_labels: HashMap<String, Arc<ResourceRules>>,
    plain: Arc<ResourceRules>,
    only_initializers: Arc<ResourceRules>,
}

impl Rules {
    /// With `name_namespaces`, Namespaces get the label of their name, which an apiserver older
    /// than 1.21 does not give them.
    pub fn new(config: Arc<Config>, name_namespaces: bool) -> Self {
        let by_name = LabelSource::Field(FieldPath::of(["metadata", "name"]));
        let configured = config.derived_labels.0.iter().flat_map(|rule| {
            (rule.resources.iter()).map(|resource| (resource.as_str(), &*rule.key, &rule.source))
        });
        let built_in = name_namespaces.then_some(("namespaces", NAMESPACE_NAME, &by_name));
        let mut labels: Vec<_> = built_in.into_iter().chain(configured).collect();
        labels.sort_by_key(|&(resource, key, _)| (resource, key));
        labels.dedup_by_key(|&mut (resource, key, _)| (resource, key));

        let mut with_labels = HashMap::<String, Arc<ResourceRules>>::new();
        for (resource, key, source) in labels {
            let rules = Arc::make_mut(with_labels.entry(resource.to_owned()).or_default());
            rules.has_initializers = initializers::has_rule(&config, resource);
            match source {
                LabelSource::Field(path) => {
                    (rules.field_labels).push((key.to_owned(), path.clone().in_resource(resource)));
                }
                LabelSource::NamespaceLabel(label) => {
                    (rules.namespace_labels).push(NamespaceLabel::from_label(key, label));
                }
                LabelSource::NamespaceAnnotation(annotation) => {
                    (rules.namespace_labels).push(NamespaceLabel::from_annotation(key, annotation));
                }
            }
        }
        Self {
            config,
            with_labels,
            plain: Arc::default(),
            only_initializers: Arc::new(ResourceRules {
                has_initializers: true,
                ..ResourceRules::default()
            }),
        }
    }

    /// The configuration as written.
    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    /// The rules of `resource` (`plural[.group]`).
    pub fn of(&self, resource: &str) -> &Arc<ResourceRules> {
        match self.with_labels.get(resource) {
            Some(rules) => rules,
            None if initializers::has_rule(&self.config, resource) => &self.only_initializers,
            None => &self.plain,
        }
    }

    /// The resources that have a derived label.
    pub fn labelled_resources(&self) -> impl Iterator<Item = &str> {
        self.with_labels.keys().map(String::as_str)
    }

    /// The resources whose derived labels are not those of `other`.
    pub fn relabelled_since<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        (self.labelled_resources().chain(other.labelled_resources()))
            .filter(|name| !self.of(name).derives_as(other.of(name)))
            .collect()
    }

    /// The resources on which objects can be pending, as the configuration names them: `*` may be
    /// among them.
    pub fn initialized_resources(&self) -> BTreeSet<&str> {
        let rules = self.config.initializers.0.iter();
        let named = rules.flat_map(|rule| &rule.resources).map(|it| it.as_str());
        // Namespaces can have a built-in initializer and no rule.
        let built_in = self
            .of("namespaces")
            .has_initializers
            .then_some("namespaces");
        named.chain(built_in).collect()
    }

    /// Whether `name` is that of a configured initializer.
    pub fn has_initializer(&self, name: &str) -> bool {
        (self.config.initializers.0.iter()).any(|rule| *rule.name == name)
    }

    /// Whether reads of `resource` may be served from a store.
    pub fn may_cache(&self, resource: &str) -> bool {
        !(self.config.cache.never()).any(|it| it == "*" || it == resource)
    }

    /// The users who see the uninitialized objects of `resource` without asking.
    pub fn viewers<'a>(&'a self, resource: &'a str) -> impl Iterator<Item = &'a str> {
        let is_shown = !self.config.hide_uninitialized_from_controller_manager;
        (self.config.show_uninitialized_to.iter())
            .filter(|viewer| viewer.resources.iter().any(|p| p.covers(resource)))
            .map(|viewer| viewer.user.as_str())
            .chain(is_shown.then_some(CONTROLLER_MANAGER))
    }
}
