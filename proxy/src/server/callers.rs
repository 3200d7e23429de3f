//! Who is behind the forwarded reads.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use http::header::USER_AGENT;
use moka::future::Cache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::auth::Fingerprint;
use crate::base::cache_status::Bypass;
use crate::base::tasks::Tasks;
use crate::handlers::RequestContext;

/// The cache keeps the most frequent, who are the ones to report.
const MAX_CALLERS: u64 = 1024;
const MAX_ROWS_PER_CALLER: usize = 64;
const MAX_AGENT_LENGTH: usize = 64;
const FORGET_AFTER: Duration = Duration::from_secs(3600);
/// Naming a credential may take a review. That is done once, and only for one that comes back.
const NAME_FROM_READ: u64 = 3;
/// So that many new callers at once add next to nothing to the apiserver's load.
const BETWEEN_LOOK_UPS: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub struct CallerReads {
    /// `None` until the apiserver has been asked.
    pub user: Option<String>,
    /// The first word of `User-Agent`.
    pub agent: String,
    /// Where its last read came from.
    pub address: Option<IpAddr>,
    pub resource: String,
    pub reason: String,
    pub reads: u64,
}

#[derive(Default)]
struct Record {
    user: Option<String>,
    was_looked_up: bool,
    address: Option<IpAddr>,
    reads: HashMap<(&'static str, Bypass), u64>,
}

pub struct Callers {
    tasks: Tasks,
    /// By credential and program.
    records: Cache<(Fingerprint, String), Arc<Mutex<Record>>>,
    next_look_up: Mutex<Instant>,
}

impl Callers {
    pub fn new(tasks: Tasks) -> Self {
        let records = Cache::builder().max_capacity(MAX_CALLERS);
        Self {
            tasks,
            records: records.time_to_idle(FORGET_AFTER).build(),
            next_look_up: Mutex::new(Instant::now()),
        }
    }

    pub async fn count(
        &self,
        request: &RequestContext,
        row: (&'static str, Bypass),
        status: StatusCode,
    ) {
        // Anyone can make up tokens, and so push the real callers out.
        if status == StatusCode::UNAUTHORIZED {
            return;
        }
        let agent = request.head.headers.get(USER_AGENT);
        let agent = agent.and_then(|it| it.to_str().ok()?.split_whitespace().next());
        let agent = agent.unwrap_or("").chars().take(MAX_AGENT_LENGTH).collect();
        let key = (request.caller.identity, agent);
        let shared = self.records.entry(key).or_default().await.into_value();

        let mut record = shared.lock();
        record.address = Some(request.client_ip);
        if record.reads.len() < MAX_ROWS_PER_CALLER || record.reads.contains_key(&row) {
            *record.reads.entry(row).or_default() += 1;
        }
        if !record.was_looked_up
            && record.reads.values().sum::<u64>() >= NAME_FROM_READ
            && self.may_look_up()
        {
            record.was_looked_up = true;
            let (authorizer, caller, shared) = (
                request.authorizer.clone(),
                request.caller.clone(),
                shared.clone(),
            );
            tokio::spawn(self.tasks.guard("name-caller", async move {
                let user = authorizer.user_name(&caller).await;
                shared.lock().user = user;
            }));
        }
    }

    fn may_look_up(&self) -> bool {
        let (mut next, now) = (self.next_look_up.lock(), Instant::now());
        let is_free = *next <= now;
        if is_free {
            *next = now + BETWEEN_LOOK_UPS;
        }
        is_free
    }

    pub fn summary(&self) -> Vec<CallerReads> {
        let mut rows = Vec::new();
        for (key, record) in &self.records {
            let record = record.lock();
            rows.extend(record.reads.iter().map(|(row, reads)| CallerReads {
                user: record.user.clone(),
                agent: key.1.clone(),
                address: record.address,
                resource: row.0.to_owned(),
                reason: row.1.name().to_owned(),
                reads: *reads,
            }));
        }
        rows
    }
}
