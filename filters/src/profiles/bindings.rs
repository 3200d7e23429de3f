//! Filling in a profile's templates, and choosing the match of a lookup.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use kubeveil_cache::selector::is_label_value;
use serde_json::{Value, json};

use super::{Live, MADE_BY, MADE_FOR, Metadata, ProfileStatus, REQUESTED_BY};
use crate::config::{Lookup, ObjectTemplate, Profile, Template};
use crate::{Cause, Manifest, Status};

/// The most candidates that a refusal names.
const MAX_NAMED: usize = 20;

/// Why a profile cannot be applied to a namespace.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unmet(pub String);

impl Unmet {
    /// The 422 for whoever wrote `namespace`.
    pub fn status(&self, profile: &Profile, namespace: &str) -> Status {
        let cause = Cause {
            reason: "FieldValueInvalid".to_owned(),
            message: format!("profile {}: {self}", *profile.name),
            field: "metadata".to_owned(),
        };
        Status::invalid("Namespace", namespace, cause)
    }
}

/// What the templates of one profile see.
#[derive(Clone, Debug)]
pub struct Bindings(BTreeMap<String, minijinja::Value>);

impl Bindings {
    /// With the namespace and its requester, and no lookup yet.
    pub fn new(namespace: &Metadata, requester: Option<&Live>) -> Self {
        let mut bindings = Self(BTreeMap::new());
        bindings.see(namespace);
        if let Some(requester) = requester {
            bindings.bind("requester", &requester.0);
        }
        bindings
    }

    /// Gives `name` a value.
    pub fn bind(&mut self, name: &str, value: &Value) {
        (self.0).insert(name.to_owned(), minijinja::Value::from_serialize(value));
    }

    /// Templates see only what is known before the first write, so that they give the same
    /// afterwards. That leaves out kubeveil's own marks, which change as it works.
    fn see(&mut self, namespace: &Metadata) {
        let [labels, annotations] = [&namespace.labels, &namespace.annotations].map(|pairs| {
            let theirs = pairs.iter().filter(|it| !it.0.starts_with("kubeveil.io/"));
            theirs.collect::<BTreeMap<_, _>>()
        });
        let metadata =
            json!({"name": namespace.name, "labels": labels, "annotations": annotations});
        self.bind("namespace", &json!({"metadata": metadata}));
    }

    fn variables(&self) -> minijinja::Value {
        self.0.clone().into_iter().collect()
    }

    /// Fills in one template.
    pub fn render(&self, template: &Template) -> Result<String, Unmet> {
        template.render(&self.variables()).map_err(Unmet)
    }

    fn stamped(&self, profile: &Profile, namespace: &Metadata) -> Result<Metadata, Unmet> {
        let mut stamped = namespace.clone();
        for (key, template) in &profile.labels {
            let value = self.render(template)?;
            if !is_label_value(&value) {
                return Err(Unmet(format!(
                    "{value:?} is no legal value for the label {key}"
                )));
            }
            stamped.labels.insert(key.clone(), value);
        }
        for (key, template) in &profile.annotations {
            (stamped.annotations).insert(key.clone(), self.render(template)?);
        }
        Ok(stamped)
    }

    /// Sets the profile's labels and annotations, all or none. Later templates see them.
    pub fn stamp(&mut self, profile: &Profile, namespace: &mut Metadata) -> Result<(), Unmet> {
        let stamped = self.stamped(profile, namespace)?;
        self.see(&stamped);
        if self.stamped(profile, &stamped)? != stamped {
            let why = "its labels and annotations depend on each other, and would never settle";
            return Err(Unmet(why.to_owned()));
        }
        *namespace = stamped;
        Ok(())
    }

    /// An object of `profile` for `namespace`, with the marks that show where it came from.
    pub fn object(
        &self,
        template: &ObjectTemplate,
        profile: &Profile,
        status: &ProfileStatus,
        namespace: &str,
    ) -> Result<Live, Unmet> {
        let mut object = template.render(&self.variables()).map_err(Unmet)?;
        if (&*template.api_version, &*template.kind) == ("v1", "Secret") {
            move_string_data(&mut object);
        }
        let mut object = Manifest::Json(object);
        let requester = Some(status.requester.as_str()).filter(|it| !it.is_empty());
        (object.set_label(MADE_BY, Some(&profile.name)))
            .and(object.set_label(MADE_FOR, Some(namespace)))
            .and(object.set_annotation(REQUESTED_BY, requester))
            .map_err(|_| {
                Unmet(format!(
                    "a {}'s labels or annotations are no map",
                    template.kind
                ))
            })?;
        match object {
            Manifest::Json(object) if !matches!(object["metadata"]["name"].as_str(), Some("")) => {
                Ok(Live(object))
            }
            _ => Err(Unmet(format!("a {}'s name came out empty", template.kind))),
        }
    }
}

/// The apiserver stores `stringData` under `data`, where the applier would not own it, and so would
/// not notice a change. What is malformed stays for the apiserver to refuse.
fn move_string_data(secret: &mut Value) {
    let encode = |(key, text): (&String, &Value)| {
        Some((key.clone(), BASE64_STANDARD.encode(text.as_str()?)))
    };
    let encoded: Option<Vec<_>> =
        (secret["stringData"].as_object()).and_then(|it| it.iter().map(encode).collect());
    if let Some(encoded) =
        encoded.filter(|_| secret["data"].is_null() || secret["data"].is_object())
    {
        for (key, value) in encoded {
            secret["data"][key] = value.into();
        }
        if let Some(members) = secret.as_object_mut() {
            members.shift_remove("stringData");
        }
    }
}

/// Fails if `namespace`, as finally labelled, asks a lookup for something else than was found for
/// it. The controller would follow that with nobody's rights checked.
pub fn is_settled(
    profile: &Profile,
    status: &ProfileStatus,
    namespace: &Metadata,
) -> Result<(), Unmet> {
    let bindings = Bindings::new(namespace, None);
    for (name, lookup) in &profile.lookups {
        let recorded = status.lookups.get(name).map(|result| &result.equals);
        if recorded != Some(&bindings.render(&lookup.equals)?) {
            return Err(Unmet(format!(
                "the lookup {name} reads what a profile sets later"
            )));
        }
    }
    Ok(())
}

/// The one object of `all` whose field holds `wanted`. With `may_list`, a miss names the values
/// that would have matched.
pub fn choose(
    lookup: &Lookup,
    wanted: &str,
    all: Vec<Live>,
    may_list: bool,
) -> Result<Live, Unmet> {
    let (resource, field) = (&*lookup.resource, &*lookup.field);
    let usable = (all.into_iter()).filter(|it| !it.is_deleting() && !it.is_pending());
    let valued = (usable.map(|it| (it.field(field), it))).filter(|it| !it.0.is_empty());
    let (mut matches, others): (Vec<_>, Vec<_>) = valued.partition(|it| it.0 == wanted);
    let missed = format!("none of {resource} has {field} {wanted:?}");
    Err(Unmet(match matches.len() {
        1 => return Ok(matches.remove(0).1),
        0 if !may_list || others.is_empty() => missed,
        0 => {
            let named = others
                .iter()
                .map(|(value, it)| format!("{value:?} ({})", it.key()));
            format!(
                "{missed}; the candidates are {}",
                enumerate(named.collect())
            )
        }
        count => {
            let named = enumerate(matches.iter().map(|it| it.1.key()).collect());
            format!("{count} of {resource} have {field} {wanted:?}: {named}")
        }
    }))
}

fn enumerate(names: BTreeSet<String>) -> String {
    let shown: Vec<_> = names.iter().take(MAX_NAMED).map(String::as_str).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
