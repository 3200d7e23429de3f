//! Tables for derived selectors. The store says which objects; the apiserver renders their rows,
//! whose cells depend on its printers and its clock.

use std::collections::HashSet;
use std::sync::Arc;

use http::Response;
use kubeveil_cache::selector::Selector;
use kubeveil_cache::wire::ListMeta;
use kubeveil_cache::{Object, Snapshot};

use super::Hit;
use crate::body::Body;
use crate::error::ApiError;
use crate::read::forwarded::{Negotiated, Part, gather};
use crate::read::{Bypass, Filter, Miss, Namespaces};
use crate::stores::PROBE_NAME;

/// Asking for one row by name costs the apiserver about as much as rendering this many.
const ROWS_PER_REQUEST: usize = 8;

impl Hit<'_> {
    pub(super) async fn table(
        &self,
        snapshot: &Snapshot,
        namespaces: &Namespaces,
        objects: &[Arc<Object>],
        meta: ListMeta,
    ) -> Result<Response<Body>, Miss> {
        let (call, plan) = (self.read.call, &self.read.plan);
        let size_of = |namespace: &str| {
            let scope = Selector {
                namespaces: (!namespace.is_empty()).then(|| vec![namespace.to_owned()]),
                ..Selector::default()
            };
            // No more than decides the matter.
            let enough = objects.len() * ROWS_PER_REQUEST + 1;
            snapshot.select(&scope, None, Some(enough)).objects.len()
        };
        let mut parts = Vec::new();
        for group in objects.chunk_by(|a, b| a.namespace() == b.namespace()) {
            let namespace = group[0].namespace();
            match group.len() * ROWS_PER_REQUEST >= size_of(namespace) {
                true => parts.push(Part::namespace(namespace)),
                false => parts.extend(group.iter().map(|it| Part::object(it))),
            }
        }
        // A selector that most objects meet is cheaper to filter page by page.
        if !meta.next.is_empty() && !self.is_per_namespace {
            let all = self.select(snapshot, namespaces, None, None).objects.len();
            if all * ROWS_PER_REQUEST >= snapshot.len() {
                return Err(Bypass::Table.into());
            }
        }
        if parts.is_empty() {
            let chosen = self.selector.namespaces.iter().flatten().next();
            let any = if self.cached.description.is_namespaced {
                PROBE_NAME
            } else {
                ""
            };
            parts.push(Part::nothing(chosen.map_or(any, String::as_str)));
        }
        let negotiated = Negotiated::new(call, plan)?;
        let replies = match gather(call, plan, &negotiated, parts, Some(meta.version)).await {
            // The store can reach further back than etcd does.
            Err(ApiError::Response(_)) => return Err(Bypass::Table.into()),
            replies => replies?,
        };
        let wanted: HashSet<&str> = objects.iter().map(|it| &**it.key()).collect();
        let is_wanted = |object: &Object| wanted.contains(&**object.key());
        let filter = Filter::new(plan, negotiated);
        Ok(filter.list(&replies, namespaces, Some(meta), is_wanted)?)
    }
}
