//! What the body of a write asks of the marks, by annotation or by `metadata.initializers`.

use serde_json::{Map, Value};

use super::marks::{split, status_of};
use super::{FAILURE, Marks, PENDING, UNINITIALIZED, check_name};
use crate::{Cause, Manifest, Status};

pub(super) const FIELD: &str = "metadata.initializers";

/// How a body relates to the object, which decides what it means by silence and by `null`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// A new object or an apply.
    Declared,
    /// A PUT.
    Replaced,
    /// The outcome of a JSON patch, with `null` for what that removed.
    Patched,
    Merge,
    Strategic,
}

/// A field is `None` where the body requests no change to it.
#[derive(Debug)]
pub(super) struct RequestedChange {
    pub pending: Option<Vec<String>>,
    pub failure: Option<String>,
}

pub(super) fn field_of(body: &Manifest) -> Option<&Value> {
    match body {
        Manifest::Json(value) => value["metadata"].get("initializers"),
        Manifest::Protobuf { .. } => None,
    }
}

/// What a JSON body has under `key` in its labels or annotations, be it no string.
pub(super) fn raw_entry<'a>(body: &'a Manifest, map: &str, key: &str) -> Option<&'a Value> {
    match body {
        Manifest::Json(value) => value["metadata"][map].get(key),
        Manifest::Protobuf { .. } => None,
    }
}

fn annotation_path(key: &str) -> String {
    format!("metadata.annotations[{key}]")
}

fn invalid(field: impl Into<String>, value: &Value, why: &str) -> Cause {
    let text = value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned);
    Cause::invalid_value(field, &text, why)
}

impl RequestedChange {
    /// `old` is what the object has now.
    pub fn of(body: &Manifest, form: Form, old: Option<&Marks>) -> Result<Self, Cause> {
        for key in [PENDING, FAILURE] {
            let value = raw_entry(body, "annotations", key);
            if let Some(value) = value.filter(|it| !it.is_string() && !it.is_null()) {
                return Err(invalid(annotation_path(key), value, "must be a string"));
            }
        }
        Ok(Self {
            pending: pending(body, form, old)?,
            failure: failure(body, old)?,
        })
    }
}

fn pending(body: &Manifest, form: Form, old: Option<&Marks>) -> Result<Option<Vec<String>>, Cause> {
    let before = old.map(|marks| &marks.pending);
    let annotated = match (body.annotations().get(PENDING), form) {
        (Some(list), _) if list.split(',').count() > MAX_ENTRIES => {
            return Err(too_long(annotation_path(PENDING), list.split(',').count()));
        }
        (Some(list), _) => Some(split(list)),
        (None, Form::Declared) => None,
        // A client that kept the label saw the marks, and so took the annotation away on purpose.
        (None, Form::Replaced) => body.labels().contains_key(UNINITIALIZED).then(Vec::new),
        (None, _) => raw_entry(body, "annotations", PENDING).map(|_| Vec::new()),
    };
    let listed = match field_of(body) {
        Some(field) => list_in_field(field, form, before.map_or(&[], Vec::as_slice))?,
        None => None,
    };
    // A whole object repeats the form that its client did not edit. A patch names what it means.
    let may_repeat = !matches!(form, Form::Merge | Form::Strategic);
    let [annotated, listed] =
        [annotated, listed].map(|list| list.filter(|it| !may_repeat || Some(it) != before));
    let is_new = |name: &String| before.is_none_or(|before| !before.contains(name));
    for (index, name) in listed
        .iter()
        .flatten()
        .enumerate()
        .filter(|it| is_new(it.1))
    {
        let field = format!("{FIELD}.pending[{index}].name");
        check_name(name).map_err(|why| Cause::invalid_value(field, name, why))?;
    }
    for name in annotated.iter().flatten().filter(|it| is_new(it)) {
        check_name(name)
            .map_err(|why| Cause::invalid_value(annotation_path(PENDING), name, why))?;
    }
    match (annotated, listed) {
        (Some(annotated), Some(listed)) if annotated != listed => {
            let why = format!(
                "contradicts the annotation {PENDING}, {:?}",
                annotated.join(",")
            );
            Err(Cause::invalid_value(
                format!("{FIELD}.pending"),
                &listed.join(","),
                &why,
            ))
        }
        (annotated, listed) => Ok(annotated.or(listed)),
    }
}

fn list_in_field(field: &Value, form: Form, old: &[String]) -> Result<Option<Vec<String>>, Cause> {
    let is_whole = matches!(form, Form::Declared | Form::Replaced);
    let members = match field {
        Value::Null => return Ok((!is_whole).then(Vec::new)),
        Value::Object(members) => members,
        other => return Err(invalid(FIELD, other, "must be an object")),
    };
    let is_known = |key: &&String| match key.as_str() {
        "pending" | "result" => true,
        "$patch" | "$setElementOrder/pending" => form == Form::Strategic,
        _ => false,
    };
    if let Some(key) = members.keys().find(|key| !is_known(key)) {
        return Err(Cause::invalid_value(
            FIELD,
            key,
            "has only the fields pending and result",
        ));
    }
    let is_merged =
        matches!(form, Form::Merge | Form::Strategic) && !members.contains_key("$patch");
    let order = members.get("$setElementOrder/pending");
    let entries = match members.get("pending") {
        None if is_merged && order.is_none() => return Ok(None),
        list => entries_of(list.unwrap_or(&Value::Null))?,
    };
    let has_directive = |word| entries.iter().any(|entry| entry["$patch"] == word);
    if form != Form::Strategic {
        return names_of(entries.iter()).map(Some);
    }
    let mut names = names_of(entries.iter().filter(|entry| entry["$patch"].is_null()))?;
    // The list was merged by name. A plain list replaces it instead, or it could remove nothing.
    if is_merged && !has_directive("replace") && (has_directive("delete") || order.is_some()) {
        let deleted = names_of(entries.iter().filter(|entry| entry["$patch"] == "delete"))?;
        names.retain(|name| !old.contains(name));
        names.splice(..0, old.iter().filter(|it| !deleted.contains(it)).cloned());
        let order = names_of(entries_of(order.unwrap_or(&Value::Null))?.iter())?;
        names.sort_by_cached_key(|name| order.iter().take_while(|it| *it != name).count());
    }
    Ok(Some(names))
}

/// Far more than any use needs, and few enough to compare each with each.
const MAX_ENTRIES: usize = 256;

fn too_long(field: String, length: usize) -> Cause {
    invalid(
        field,
        &length.into(),
        &format!("must have at most {MAX_ENTRIES} entries"),
    )
}

fn entries_of(list: &Value) -> Result<&[Value], Cause> {
    let field = || format!("{FIELD}.pending");
    match list {
        Value::Null => Ok(&[]),
        Value::Array(entries) if entries.len() <= MAX_ENTRIES => Ok(entries),
        Value::Array(entries) => Err(too_long(field(), entries.len())),
        other => Err(invalid(field(), other, "must be a list")),
    }
}

fn names_of<'a>(entries: impl Iterator<Item = &'a Value>) -> Result<Vec<String>, Cause> {
    let name = |(index, entry): (usize, &Value)| {
        let field = || format!("{FIELD}.pending[{index}]");
        (entry["name"].as_str().map(str::to_owned))
            .ok_or_else(|| invalid(field(), entry, "must be an object with a name"))
    };
    entries.enumerate().map(name).collect()
}

fn failure(body: &Manifest, old: Option<&Marks>) -> Result<Option<String>, Cause> {
    let annotated = body.annotations().get(FAILURE).map(|it| (*it).to_owned());
    let result = field_of(body)
        .map(|it| &it["result"])
        .filter(|it| !it.is_null());
    let result_path = format!("{FIELD}.result");
    let given = [
        (annotated.clone()).map(|text| (annotation_path(FAILURE), text)),
        result.map(|result| (result_path.clone(), result.to_string())),
    ];
    if let Some(result) = result.filter(|it| !it.is_object()) {
        return Err(invalid(result_path, result, "must be a Status"));
    }
    let mut agreed = old.and_then(Marks::refusal);
    let was_refused = agreed.is_some();
    for (field, text) in given.iter().flatten() {
        let status = status_of(text);
        match &agreed {
            Some(agreed) if *agreed == status => continue,
            Some(_) if was_refused => {
                return Err(Cause::invalid_value(field, text, "field is immutable"));
            }
            _ => check_failure(field, text)?,
        }
        if agreed.replace(status).is_some() {
            let why = format!("contradicts the annotation {FAILURE}");
            return Err(Cause::invalid_value(field, text, &why));
        }
    }
    let first = given.into_iter().flatten().next();
    Ok(first.filter(|_| !was_refused).map(|(_, text)| text))
}

fn check_failure(field: &str, text: &str) -> Result<(), Cause> {
    if text.trim().is_empty() {
        return Err(Cause::invalid_value(
            field,
            text,
            "must be a message or a Status",
        ));
    }
    let Ok(members) = serde_json::from_str::<Map<_, _>>(text) else {
        return Ok(());
    };
    if let Some(status) = members.get("status").filter(|it| *it != "Failure") {
        return Err(invalid(
            format!("{field}.status"),
            status,
            "must be 'Failure'",
        ));
    }
    (serde_json::from_value::<Status>(members.into()).map(drop))
        .map_err(|error| Cause::invalid_value(field, text, &format!("must be a Status: {error}")))
}
