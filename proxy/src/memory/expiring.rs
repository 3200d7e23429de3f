//! Small things that are remembered for a while. They are bounded in number, and not charged.

use std::hash::Hash;
use std::time::Duration;

use moka::future::Cache;

pub fn expiring<K, V>(max_entries: u64, time_to_live: Duration) -> Cache<K, V>
where
    K: Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    let builder = Cache::builder().max_capacity(max_entries);
    builder.time_to_live(time_to_live).build()
}
