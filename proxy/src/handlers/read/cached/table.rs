//! Tables for derived selectors. The store says which objects; the apiserver renders their rows,
//! whose cells depend on its printers and its clock.

use std::collections::HashSet;
use std::sync::Arc;

use http::Response;
use kubeveil_cache::Object;
use kubeveil_cache::selector::Selector;
use kubeveil_cache::wire::ListMeta;

use super::{CachedRead, State};
use crate::base::body::Body;
use crate::cacher::PROBE_NAME;
use crate::client::ClientError;
use crate::handlers::ApiError;
use crate::handlers::read::forwarded::{Part, gather};
use crate::handlers::read::{Bypass, Miss};
use crate::render::Filter;

/// Asking for one row by name costs the apiserver about as much as rendering this many.
const ROWS_PER_REQUEST: usize = 8;

impl CachedRead<'_> {
    pub(super) async fn table(
        &self,
        state: &State,
        objects: &[Arc<Object>],
        meta: ListMeta,
    ) -> Result<Response<Body>, Miss> {
        let (request, plan) = (self.read.request, &self.read.plan);
        let (snapshot, namespaces) = (&state.snapshot, &state.namespaces);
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
            let all = self.select(state, None, None).objects.len();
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
        let negotiated = request.negotiate(plan)?;
        let replies = match gather(request, plan, &negotiated, parts, Some(meta.version)).await {
            // The store can reach further back than etcd does.
            Err(ApiError::Client(ClientError::Response(_))) => return Err(Bypass::Table.into()),
            replies => replies?,
        };
        let wanted: HashSet<&str> = objects.iter().map(|it| &**it.key()).collect();
        let is_wanted = |object: &Object| wanted.contains(&**object.key());
        let filter = Filter::new(plan, negotiated);
        Ok(filter.list(&replies, namespaces, Some(meta), is_wanted)?)
    }
}
