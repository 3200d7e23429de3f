//! Templates, in Jinja's syntax. Each yields one string, after the manifest around it was parsed,
//! so nothing that it reads can change that manifest's structure.

use std::sync::LazyLock;

use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess};
use serde_json::{Map, Value};

use super::values::checked_string;

fn environment(undefined: UndefinedBehavior) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(undefined);
    environment.set_keep_trailing_newline(true);
    environment
}

/// A missing value may be tested for, but not printed.
static RENDERING: LazyLock<Environment> =
    LazyLock::new(|| environment(UndefinedBehavior::SemiStrict));
/// Goes on past missing values, to meet a misspelt filter before any namespace does.
static TRIAL: LazyLock<Environment> = LazyLock::new(|| environment(UndefinedBehavior::Chainable));

fn explain(text: &str, error: &minijinja::Error) -> String {
    let detail = error.detail().map(|it| format!(": {it}"));
    let (kind, detail) = (error.kind(), detail.unwrap_or_default());
    format!("template {text:?}: {kind}{detail}")
}

checked_string!(
    /// Text with expressions in Jinja's syntax, such as `{{ namespace.metadata.name }}`.
    pub Template(String),
    |text| {
        use ErrorKind::{UnknownFilter, UnknownTest};
        let template = TRIAL.template_from_str(text).map_err(|it| explain(text, &it))?;
        // `namespace` is also a function of Jinja's, which the real value hides.
        match template.render(serde_json::json!({"namespace": {}})) {
            Err(it) if matches!(it.kind(), UnknownFilter | UnknownTest) => Err(explain(text, &it)),
            _ => Ok(text.to_owned()),
        }
    }
);

impl Template {
    /// The text, or why there is none.
    pub(crate) fn render(&self, variables: &minijinja::Value) -> Result<String, String> {
        (RENDERING.render_str(self, variables)).map_err(|error| explain(self, &error))
    }

    pub(super) fn uses_only(&self, known: &[&str]) -> Result<(), String> {
        let template = TRIAL.template_from_str(self);
        let template = template.map_err(|error| explain(self, &error))?;
        let is_known = |name: &str| known.contains(&name) || TRIAL.globals().any(|it| it.0 == name);
        let used = template.undeclared_variables(false);
        match used.iter().filter(|name| !is_known(name)).min() {
            None => Ok(()),
            Some(name) => Err(format!(
                "template {:?}: {name} is none of {}",
                self.0,
                known.join(", ")
            )),
        }
    }
}

#[derive(Clone, Debug)]
enum Node {
    Literal(Value),
    Text(Template),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

impl Node {
    fn member(&self, key: &str) -> Option<&Self> {
        let Self::Map(members) = self else {
            return None;
        };
        members.iter().find(|it| it.0 == key).map(|it| &it.1)
    }

    fn text(&self) -> Option<&str> {
        match self {
            Self::Text(template) => Some(template),
            _ => None,
        }
    }

    fn templates(&self) -> Vec<&Template> {
        match self {
            Self::Literal(_) => Vec::new(),
            Self::Text(template) => vec![template],
            Self::List(items) => items.iter().flat_map(Self::templates).collect(),
            Self::Map(members) => members.iter().flat_map(|it| it.1.templates()).collect(),
        }
    }

    fn render(&self, variables: &minijinja::Value) -> Result<Value, String> {
        match self {
            Self::Literal(value) => Ok(value.clone()),
            Self::Text(template) => template.render(variables).map(Value::String),
            Self::List(items) => items.iter().map(|it| it.render(variables)).collect(),
            Self::Map(members) => (members.iter())
                .map(|(key, node)| Ok((key.clone(), node.render(variables)?)))
                .collect(),
        }
    }
}

/// Checks each string as it is read, so that an error carries that string's line.
struct NodeVisitor;

impl<'de> de::Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a part of a manifest")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Literal(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Literal(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Literal(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::Literal(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::Literal(value.into()))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        (Template::try_from(text.to_owned()).map(Node::Text)).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let mut members = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            if key.contains("{{") {
                let why = format!("the key {key:?} holds a template; only values may, in quotes");
                return Err(de::Error::custom(why));
            }
            members.push((key, map.next_value()?));
        }
        Ok(Node::Map(members))
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

/// A manifest in which every string value is a template.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Node")]
#[schemars(with = "Map<String, Value>")]
pub struct ObjectTemplate {
    /// Such as `apps/v1`.
    pub api_version: String,
    /// Such as `Deployment`.
    pub kind: String,
    manifest: Node,
}

impl TryFrom<Node> for ObjectTemplate {
    type Error = String;

    fn try_from(manifest: Node) -> Result<Self, String> {
        let plain = |key| {
            let text = manifest.member(key).and_then(Node::text);
            let text = text.filter(|it| !it.is_empty() && !it.contains('{'));
            text.map(str::to_owned)
                .ok_or_else(|| format!("an object needs {key}, without a template"))
        };
        let (api_version, kind) = (plain("apiVersion")?, plain("kind")?);
        if (api_version.as_str(), kind.as_str()) == ("v1", "Namespace") {
            return Err("a Namespace cannot be a profile's object, since those get deleted".into());
        }
        let metadata = |key| manifest.member("metadata")?.member(key);
        if metadata("name").and_then(Node::text).is_none() {
            return Err(format!("the {kind} needs metadata.name"));
        }
        if metadata("namespace").is_some_and(|it| it.text().is_none()) {
            return Err(format!("the {kind}'s metadata.namespace is no string"));
        }
        Ok(Self {
            api_version,
            kind,
            manifest,
        })
    }
}

impl ObjectTemplate {
    pub(super) fn templates(&self) -> Vec<&Template> {
        self.manifest.templates()
    }

    /// The manifest, which is an object whose `metadata` is one too.
    pub(crate) fn render(&self, variables: &minijinja::Value) -> Result<Value, String> {
        self.manifest.render(variables)
    }
}
