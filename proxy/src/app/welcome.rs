//! What someone who runs the proxy for themselves is told: how to use it, and what it caches.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::try_join_all;
use kubeveil_filters::Rules;

use crate::admin::{self, Freshness};
use crate::auth::{Attributes, Authorizer, Caller};
use crate::upstream::Result;

/// What is asked about when the proxy may not read everything.
const COMMON: [&str; 6] = [
    "pods",
    "services",
    "configmaps",
    "nodes",
    "namespaces",
    "deployments.apps",
];

pub async fn print(
    rules: Arc<Rules>,
    authorizer: Arc<Authorizer>,
    mode: Freshness,
    kubeconfig: PathBuf,
    admin: SocketAddr,
) {
    let path = std::path::absolute(&kubeconfig).unwrap_or(kubeconfig);
    let path = path.to_string_lossy();
    let path = shlex::try_quote(&path).unwrap_or(path.clone());
    // The proxy serves on even if nobody reads this.
    let _ = super::print(format!(
        "To use it, in another terminal:\n\n  export KUBECONFIG={path}\n\n"
    ));

    let cache = &rules.config().cache;
    let mut lines = match rights(&rules, &authorizer).await {
        Ok(lines) => lines,
        Err(error) => vec![format!(
            "Cached:\twhat you may list and watch, which is not known yet: {error}"
        )],
    };
    let never: Vec<_> = cache.never().collect();
    if !never.is_empty() {
        lines.push(format!("Never cached:\t{}", never.join(", ")));
    }
    lines.push("Forwarded:\twrites, subresources and aggregated APIs".into());
    lines.push(format!("Freshness:\t{}", mode.describe()));
    lines.extend(mode.advice().map(|it| format!("For more hits:\t{it}")));
    lines.push(match admin.to_string() {
        address if address == admin::DEFAULT_ADDRESS => "See why:\tkubeveil status".into(),
        address => format!("See why:\tkubeveil status --admin-listen {address}"),
    });
    if let Ok(table) = super::table(lines) {
        let _ = super::print(table);
    }
}

/// The lines that say what the proxy's own identity lets it cache.
async fn rights(rules: &Rules, authorizer: &Authorizer) -> Result<Vec<String>> {
    if may_fill(authorizer, "*.*").await? {
        return Ok(vec![
            "Cached:\tgets, lists and watches of any resource, from its second use".into(),
        ]);
    }
    let preload = rules.config().cache.preload.iter().map(|it| it.as_str());
    let mut names: Vec<_> = preload
        .chain(COMMON)
        .filter(|it| rules.may_cache(it))
        .collect();
    names.sort_unstable();
    names.dedup();
    let answers = try_join_all(names.iter().map(|name| may_fill(authorizer, name))).await?;
    let with = |answer: bool, rest| {
        let chosen = names.iter().zip(&answers).filter(|(_, it)| **it == answer);
        let names: Vec<_> = chosen.map(|(name, _)| *name).chain([rest]).collect();
        names.join(", ")
    };
    Ok(vec![
        format!(
            "Cached:\t{}",
            with(true, "whatever you may list and watch in all namespaces")
        ),
        format!(
            "Not cached:\t{}",
            with(
                false,
                "whatever else you may not list and watch in all namespaces"
            )
        ),
        "\texcept in a namespace where you may".into(),
    ])
}

async fn may_fill(authorizer: &Authorizer, name: &str) -> Result<bool> {
    let (resource, group) = name.split_once('.').unwrap_or((name, ""));
    for verb in ["list", "watch"] {
        let attributes = Attributes {
            verb,
            group,
            resource,
            ..Attributes::default()
        };
        if !authorizer.allows(&Caller::own(), &attributes).await? {
            return Ok(false);
        }
    }
    Ok(true)
}
