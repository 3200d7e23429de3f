//! The selectors that are asked of the generated pods.

use anyhow::Result;

use super::{
    scan::Expected,
    upstream::{ALL_PODS, Upstream},
};
use crate::{dataset::APP_SIZE, population::Form};

/// A store indexes a label or a field within so many queries of all its objects.
pub const QUERIES_TO_INDEX: usize = 12;

pub struct Query<'a> {
    pub path: String,
    pub expected: Expected<'a>,
}

pub async fn by_label(upstream: &Upstream, form: Form) -> Result<Query<'_>> {
    let (name, pods) = upstream.population.workload_near(APP_SIZE);
    Ok(Query {
        path: format!("{ALL_PODS}&labelSelector=app%3D{name}"),
        expected: upstream.expect(form, pods).await?,
    })
}

pub async fn by_derived_label(upstream: &Upstream, form: Form) -> Result<Query<'_>> {
    let (name, pods) = upstream.population.workload_near(APP_SIZE);
    Ok(Query {
        path: format!(
            "{ALL_PODS}&labelSelector=field.kubeveil.io/spec.serviceAccountName%3D{name}"
        ),
        // Each pod comes with the label.
        expected: Expected {
            is_exact: false,
            ..upstream.expect(form, pods).await?
        },
    })
}

pub async fn by_node(upstream: &Upstream, form: Form) -> Result<Query<'_>> {
    let population = &upstream.population;
    let pods = population
        .all()
        .filter(|&pod| population.node_number(pod) == population.node_number(0));
    Ok(Query {
        path: format!(
            "{ALL_PODS}&fieldSelector=spec.nodeName%3D{}",
            population.node(0)
        ),
        expected: upstream.expect(form, pods).await?,
    })
}
