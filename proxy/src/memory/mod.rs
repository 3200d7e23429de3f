//! The one budget of memory: objects wherever they are held, and the buffers of requests.
//!
//! It is static, because it stands for the process. When it is short, caches give way first, and
//! then the account that holds most: its new requests are refused, and its largest replies are cut.

pub mod descriptors;
mod expiring;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::{Duration, Instant};

use dashmap::DashMap;
pub use expiring::expiring;
use futures::future::AbortHandle;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// With an eighth of `cache.maxMemory`, the room that is left beside full stores. The rest of the
/// process's bound is for its code, its small caches, and what the allocator wastes.
const FIXED_ROOM: usize = 12 << 20;

/// A request that holds less is not worth cutting. Its user's limit on requests bounds it.
pub const SMALL: usize = 32 << 10;
const MAX_WAIT: Duration = Duration::from_secs(2);
/// A stream that has been cut frees its memory within this time. If not, its connection goes.
const CUT_DELAY: Duration = Duration::from_millis(250);
const STEP: Duration = Duration::from_millis(2);

static MAX_MEMORY: AtomicUsize = AtomicUsize::new(usize::MAX / 2);
/// As last measured. Stores that outgrow `cache.maxMemory` are evicted, and no request pays for it.
static STORES: AtomicUsize = AtomicUsize::new(0);
static BUFFERS: AtomicUsize = AtomicUsize::new(0);
static IS_SHORT: Notify = Notify::const_new();
/// By address.
static SHARES: LazyLock<DashMap<usize, Weak<Share>>> = LazyLock::new(DashMap::new);

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("too many requests: kubeveil has no memory left for this one within cache.maxMemory")]
pub struct NoRoom;

pub fn used() -> usize {
    kubeveil_cache::live_bytes() + BUFFERS.load(Relaxed)
}

pub fn limit() -> usize {
    let max_memory = MAX_MEMORY.load(Relaxed);
    (max_memory.max(STORES.load(Relaxed))).saturating_add(max_memory / 8 + FIXED_ROOM)
}

pub fn set_limit(max_memory: usize, stores: usize) {
    MAX_MEMORY.store(max_memory, Relaxed);
    STORES.store(stores, Relaxed);
}

/// To be called after objects have been made.
pub fn check() {
    if used() > limit() {
        IS_SHORT.notify_one();
    }
}

/// How a reply is cut: alone in HTTP/2, and otherwise with its connection.
pub struct Stream {
    pub abort: Option<AbortHandle>,
    pub close_connection: CancellationToken,
}

/// What one request holds.
pub struct Share {
    pub account: [u8; 32],
    stream: Stream,
    buffers: AtomicUsize,
    wanted: AtomicUsize,
    is_refused: AtomicBool,
    is_listed: AtomicBool,
    state: Mutex<ReplyState>,
    /// How long it has waited for the apiserver, in microseconds.
    upstream_time: AtomicU64,
    is_costly: AtomicBool,
    /// The limit that would have refused it, but for a dry run.
    pub over_dry_run: OnceLock<String>,
}

#[derive(Default)]
struct ReplyState {
    /// Until then it is not cut, since it may be a write on its way.
    has_begun: bool,
    cut_at: Option<Instant>,
    /// Objects are shared, so what one reply keeps alive is an estimate. It only ranks the replies.
    objects: Option<Box<dyn Fn() -> usize + Send + Sync>>,
}

impl Share {
    pub fn new(account: [u8; 32], stream: Stream) -> Arc<Self> {
        Arc::new(Self {
            account,
            stream,
            buffers: AtomicUsize::new(0),
            wanted: AtomicUsize::new(0),
            is_refused: AtomicBool::new(false),
            is_listed: AtomicBool::new(false),
            state: Mutex::default(),
            upstream_time: AtomicU64::new(0),
            is_costly: AtomicBool::new(false),
            over_dry_run: OnceLock::new(),
        })
    }

    fn list(self: &Arc<Self>) {
        if !self.is_listed.swap(true, Relaxed) {
            SHARES.insert(Arc::as_ptr(self).addr(), Arc::downgrade(self));
        }
    }

    /// Whether it holds, or may come to hold, more than a little.
    pub fn is_listed(&self) -> bool {
        self.is_listed.load(Relaxed)
    }

    pub fn keeps_objects(self: &Arc<Self>, estimate: impl Fn() -> usize + Send + Sync + 'static) {
        self.state.lock().objects = Some(Box::new(estimate));
        self.list();
    }

    pub fn upstream_time(&self) -> Duration {
        Duration::from_micros(self.upstream_time.load(Relaxed))
    }

    /// Whether it costs the apiserver far more than a review does.
    pub fn is_costly(&self) -> bool {
        self.is_costly.load(Relaxed)
    }

    pub fn note_costly(&self) {
        self.is_costly.store(true, Relaxed);
    }

    /// The wait lasts until that is dropped, as it also is when the client leaves.
    pub fn wait_for_upstream(&self) -> UpstreamWait<'_> {
        UpstreamWait(self, Instant::now())
    }

    pub fn begin_reply(&self) {
        self.state.lock().has_begun = true;
    }

    /// Charges `bytes` that are there already.
    pub fn count(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge::of(Some(self));
        charge.add(bytes);
        charge
    }

    /// Charges `bytes` once there is room for them.
    pub async fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Charge, NoRoom> {
        let mut charge = Charge::of(Some(self));
        charge.grow(bytes).await.map(|()| charge)
    }

    async fn until_room(self: &Arc<Self>, bytes: usize) -> Result<(), NoRoom> {
        if bytes > limit() - STORES.load(Relaxed) {
            return Err(NoRoom);
        }
        let started = Instant::now();
        self.wanted.store(bytes.max(1), Relaxed);
        self.is_refused.store(false, Relaxed);
        self.list();
        while !has_room(bytes) && !self.is_refused.load(Relaxed) && started.elapsed() < MAX_WAIT {
            IS_SHORT.notify_one();
            sleep(2 * STEP).await;
        }
        self.wanted.store(0, Relaxed);
        has_room(bytes).then_some(()).ok_or(NoRoom)
    }

    fn held(&self) -> usize {
        self.buffers.load(Relaxed) + self.state.lock().objects.as_ref().map_or(0, |it| it())
    }

    /// Whether memory will be freed by that.
    fn cut(&self, on_cut: &impl Fn()) -> bool {
        let mut state = self.state.lock();
        match (state.cut_at, &self.stream.abort) {
            _ if !state.has_begun => return false,
            (Some(at), _) if at.elapsed() < CUT_DELAY => return true,
            (Some(_), _) if self.stream.close_connection.is_cancelled() => return false,
            (None, Some(abort)) => abort.abort(),
            _ => self.stream.close_connection.cancel(),
        }
        if state.cut_at.replace(Instant::now()).is_none() {
            on_cut();
        }
        true
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.is_listed() {
            SHARES.remove(&std::ptr::from_ref(self).addr());
        }
    }
}

pub struct UpstreamWait<'a>(&'a Share, Instant);

impl Drop for UpstreamWait<'_> {
    fn drop(&mut self) {
        let waited = self.1.elapsed().as_micros() as u64;
        self.0.upstream_time.fetch_add(waited, Relaxed);
    }
}

fn has_room(bytes: usize) -> bool {
    used().saturating_add(bytes) <= limit()
}

/// Bytes that count until it is dropped: for a request, or by default for the proxy itself.
#[derive(Default)]
pub struct Charge {
    share: Option<Arc<Share>>,
    bytes: usize,
}

impl Charge {
    pub fn of(share: Option<&Arc<Share>>) -> Self {
        let share = share.cloned();
        Self { share, bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// For memory that is there already, or that cannot be done without.
    pub fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        BUFFERS.fetch_add(bytes, Relaxed);
        if let Some(share) = &self.share
            && share.buffers.fetch_add(bytes, Relaxed) + bytes > SMALL
        {
            share.list();
        }
        check();
    }

    /// Adds `bytes` if there is room now.
    pub fn try_grow(&mut self, bytes: usize) -> Result<(), NoRoom> {
        has_room(bytes).then(|| self.add(bytes)).ok_or(NoRoom)
    }

    /// Adds `bytes` once there is room, unless its account holds most.
    pub async fn grow(&mut self, bytes: usize) -> Result<(), NoRoom> {
        if !has_room(bytes) {
            match &self.share {
                Some(share) => Box::pin(share.until_room(bytes)).await?,
                None => return Err(NoRoom),
            }
        }
        self.add(bytes);
        Ok(())
    }

    pub fn shrink(&mut self, bytes: usize) {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        BUFFERS.fetch_sub(bytes, Relaxed);
        if let Some(share) = &self.share {
            share.buffers.fetch_sub(bytes, Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

/// Frees memory whenever it is short. `shrink_caches` returns whether it gave anything up. Runs for ever.
pub async fn reclaim(shrink_caches: impl Fn() -> bool, on_cut: impl Fn()) {
    loop {
        IS_SHORT.notified().await;
        loop {
            let shares: Vec<_> = SHARES.iter().map(|it| it.clone()).collect();
            let shares: Vec<_> = shares.iter().filter_map(Weak::upgrade).collect();
            let wanted =
                |shares: &[Arc<Share>]| shares.iter().map(|it| it.wanted.load(Relaxed)).max();
            let is_short = || !has_room(wanted(&shares).unwrap_or(0));
            if !is_short() {
                break;
            }
            let has_acted = shrink_caches() || !is_short() || take_from_largest(&shares, &on_cut);
            drop(shares);
            sleep(if has_acted { STEP } else { 10 * STEP }).await;
        }
    }
}

/// The requests of one account, the one that holds most first.
#[derive(Default)]
struct Account<'a> {
    /// With what each holds.
    shares: Vec<(&'a Share, usize)>,
    /// Held and wanted.
    total: usize,
}

/// The largest first.
fn accounts(shares: &[Arc<Share>]) -> Vec<Account<'_>> {
    let mut held: Vec<_> = shares.iter().map(|it| (&**it, it.held())).collect();
    held.sort_unstable_by_key(|(_, held)| Reverse(*held));
    let mut accounts = HashMap::<_, Account>::new();
    for (share, held) in held {
        let account = accounts.entry(share.account).or_default();
        account.shares.push((share, held));
        account.total += held + share.wanted.load(Relaxed);
    }
    let mut accounts: Vec<_> = accounts.into_values().collect();
    accounts.sort_unstable_by_key(|it| Reverse(it.total));
    accounts
}

/// Returns whether it has cut a reply or refused a request.
fn take_from_largest(shares: &[Arc<Share>], on_cut: &impl Fn()) -> bool {
    let accounts = accounts(shares);
    let refused = (accounts.iter().take(1).flat_map(|it| &it.shares))
        .filter(|(it, _)| it.wanted.load(Relaxed) > 0 && !it.is_refused.swap(true, Relaxed))
        .count();
    // Its own requests are no reason to cut its replies.
    let others = shares.iter().filter(|it| !it.is_refused.load(Relaxed));
    if has_room(others.map(|it| it.wanted.load(Relaxed)).max().unwrap_or(0)) {
        return refused > 0;
    }
    cut_one(&accounts, on_cut)
}

/// The largest account may hold nothing that can be cut, such as writes on their way. Then one that
/// holds at least half as much gives way, and never a small one.
fn cut_one(accounts: &[Account<'_>], on_cut: &impl Fn()) -> bool {
    let most = accounts.first().map_or(0, |it| it.total);
    let large = accounts.iter().take_while(|it| it.total >= most / 2);
    (large.flat_map(|it| &it.shares)).any(|(share, held)| *held > SMALL && share.cut(on_cut))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_on_their_way_shield_no_large_reply_and_cost_no_small_one() {
        let holding = |account: u8, bytes: usize| {
            let stream = Stream {
                abort: None,
                close_connection: CancellationToken::new(),
            };
            let share = Share::new([account; 32], stream);
            share.keeps_objects(move || bytes);
            share
        };
        let [write, large, small] = [(1, 10), (2, 9), (3, 4)].map(|it| holding(it.0, it.1 << 20));
        [&large, &small].iter().for_each(|it| it.begin_reply());
        assert!(!cut_one(&accounts(&[small.clone(), write.clone()]), &|| ()));
        let all = [write, small, large];
        assert!(cut_one(&accounts(&all), &|| ()));
        assert_eq!(
            all.map(|it| it.stream.close_connection.is_cancelled()),
            [false, false, true]
        );
    }
}
