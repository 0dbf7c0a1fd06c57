//! A cache of lookups whose answers may change.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A map that forgets everything once in each `lifetime`, so it is never stale and never outgrows
/// the keys of that long.
#[derive(Debug)]
pub(crate) struct Expiring<K, V> {
    entries: HashMap<K, V>,
    since: Instant,
    lifetime: Duration,
}

impl<K, V> Expiring<K, V> {
    pub(crate) fn new(lifetime: Duration) -> Self {
        Self { entries: HashMap::new(), since: Instant::now(), lifetime }
    }

    /// The entries that still hold at `now`.
    pub(crate) fn at(&mut self, now: Instant) -> &mut HashMap<K, V> {
        if now.duration_since(self.since) > self.lifetime {
            (self.entries, self.since) = (HashMap::new(), now);
        }
        &mut self.entries
    }
}

#[test]
fn entries_last_for_one_lifetime_at_most() {
    let (mut cache, start) = (Expiring::new(Duration::from_secs(30)), Instant::now());
    for second in 0..1000 {
        let entries = cache.at(start + Duration::from_secs(second));
        entries.insert(second, ());
        assert!(entries.keys().all(|added| second - added <= 30));
        assert!(second != 20 || entries.len() == 21);
    }
}
