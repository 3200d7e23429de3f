//! Checking the resources that rules name against what the apiserver serves.
//!
//! A name that kubectl would take for another resource is refused: the chart grants rights by the
//! name as it is written. One that matches nothing is reported, since its CRD may be yet to come.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use futures::future::join_all;

use crate::services::Services;
use crate::upstream::{Upstream, UpstreamError};

/// How long a start or a reload waits for the apiserver's word on its names.
const TIME_LIMIT: Duration = Duration::from_secs(3);
const RECHECK: Duration = Duration::from_secs(30);

/// The key of a rule, and a resource that it names.
type Named<'a> = (&'static str, &'a str);

enum Finding {
    Served,
    Misspelled(String),
    Absent(String),
    /// The apiserver did not say.
    Unknown,
}

async fn look_up(upstream: &Upstream, (key, name): Named<'_>) -> Finding {
    match upstream.discover_name(name).await {
        Ok(_) => return Finding::Served,
        Err(UpstreamError::NotServed(_)) => {}
        Err(_) => return Finding::Unknown,
    }
    let may_be_meant = |group: &str| name.split('.').skip(1).any(|it| group.starts_with(it));
    let Ok((served, _)) = upstream.watchable(may_be_meant).await else {
        return Finding::Unknown;
    };
    match served.iter().find(|it| it.answers_to(name)) {
        // Its CRD has just come.
        Some(meant) if meant.resource.name() == name => Finding::Served,
        Some(meant) => Finding::Misspelled(format!(
            "{key} names {name}; write {}",
            meant.resource.name()
        )),
        None => Finding::Absent(format!(
            "{key} names {name}, which the apiserver does not serve"
        )),
    }
}

/// Fails if one of `names` is not the plain name of the resource that it stands for.
pub async fn check_spelling<'a>(
    upstream: &Upstream,
    names: impl IntoIterator<Item = &'a Named<'a>>,
) -> anyhow::Result<()> {
    // A limit needs no right, and must take effect while the apiserver is too busy to answer.
    let names = names.into_iter().filter(|it| it.0 != "limits.forwarded");
    let findings: Vec<_> = names.map(|it| look_up(upstream, *it)).collect();
    for finding in (tokio::time::timeout(TIME_LIMIT, join_all(findings)).await).unwrap_or_default()
    {
        if let Finding::Misspelled(why) = finding {
            bail!("{why}");
        }
    }
    Ok(())
}

/// Keeps the list of rules that apply to nothing current. Runs for ever.
pub async fn report_unmatched(services: Arc<Services>) {
    let (upstream, current) = (&services.upstream, &services.rules);
    loop {
        let rules = current.get();
        let (mut unmatched, mut is_settled) = (BTreeSet::new(), true);
        for (key, name) in rules.config().named_resources() {
            if key == "cache.preload" && !rules.may_cache(name) {
                unmatched.insert(format!("{key} names {name}, which is never cached"));
            }
            match look_up(upstream, (key, name)).await {
                Finding::Served => continue,
                Finding::Misspelled(why) | Finding::Absent(why) => drop(unmatched.insert(why)),
                Finding::Unknown => {}
            }
            is_settled = false;
        }
        let before = std::mem::replace(
            &mut *current.unmatched.lock(),
            Vec::from_iter(unmatched.clone()),
        );
        for why in unmatched.iter().filter(|it| !before.contains(it)) {
            tracing::error!("{why}, so that rule applies to nothing");
        }
        tokio::select! {
            () = tokio::time::sleep(RECHECK), if !is_settled => {}
            () = current.replaced(&rules) => {}
        }
    }
}
