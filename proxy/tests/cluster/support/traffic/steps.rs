//! The cycle that a writer repeats. Step `3n` creates its object `n`, step `3n + 1` deletes object
//! `n - 1`, and step `3n + 2` marks object `n`. Each is safe to send again.

use serde_json::{Value, json};

use crate::support::{Namespace, Object, Request, named};

pub const WRITERS: usize = 2;
/// The step at which object 0 exists and is marked.
pub const FIRST: usize = 2;

/// One step for each writer.
pub type Steps = [usize; WRITERS];

pub fn name(writer: usize, number: usize) -> String {
    format!("{writer}-{number:06}")
}

fn parse(object: &Value) -> (usize, usize) {
    let (writer, number) = object.name().split_once('-').unwrap();
    (writer.parse().unwrap(), number.parse().unwrap())
}

fn is_marked(object: &Value) -> bool {
    object.label("marked").is_some()
}

pub fn first(writer: usize) -> Value {
    named(&name(writer, 0)).labelled("marked", "yes")
}

/// The request, and the status that it gets if it had been made already.
pub fn request(ns: &Namespace, writer: usize, step: usize) -> (Request, u16) {
    let path = |number| format!("{}/{}", ns.config_maps(), name(writer, number));
    let (number, mark) = (step / 3, json!({}).labelled("marked", "yes"));
    match step % 3 {
        0 => (
            Request::post(ns.config_maps(), &named(&name(writer, number))),
            409,
        ),
        1 => (Request::delete(path(number - 1)), 404),
        _ => (Request::merge_patch(path(number), &mark), 200),
    }
}

/// The steps that a list shows, unless the cluster was never in such a state.
pub fn of_state(objects: &[Value]) -> Option<Steps> {
    let mut steps = Steps::default();
    for (writer, step) in steps.iter_mut().enumerate() {
        let own = objects.iter().filter(|object| parse(object).0 == writer);
        let own: Vec<_> = own.map(|it| (parse(it).1, is_marked(it))).collect();
        *step = match own[..] {
            [(old, true), (new, false)] if new == old + 1 => 3 * new,
            [(number, is_marked)] => 3 * number + 1 + usize::from(is_marked),
            _ => return None,
        };
    }
    Some(steps)
}

/// The writer and the step behind an event.
pub fn of_event(kind: &str, object: &Value) -> (usize, usize) {
    let (writer, number) = parse(object);
    match kind {
        "ADDED" => (writer, 3 * number),
        "DELETED" => (writer, 3 * number + 4),
        _ => (writer, 3 * number + 2),
    }
}

/// The first and last step at which a get of object `number`, once created, has this answer.
pub fn of_get(number: usize, found: Option<&Value>) -> (usize, usize) {
    match found.map(is_marked) {
        Some(false) => (3 * number, 3 * number + 1),
        Some(true) => (3 * number + 2, 3 * number + 3),
        None => (3 * number + 4, usize::MAX),
    }
}
