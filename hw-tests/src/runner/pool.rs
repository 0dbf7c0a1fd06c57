//! Keepers that wait between cells, since a login costs more than most tests.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use super::link::{Launcher, Link, Refusal};

/// After so many failed logins in a row a node is given up, or each cell would wait for it.
const MAX_REFUSALS: usize = 3;

#[derive(Default)]
struct Shelf {
    idle: Vec<Link>,
    refusals: Vec<Refusal>,
}

pub struct Pool {
    launcher: Launcher,
    timeout: Duration,
    /// By node and command.
    shelves: Mutex<HashMap<(String, String), Shelf>>,
}

impl Pool {
    pub fn new(launcher: Launcher, timeout: Duration) -> Self {
        Self { launcher, timeout, shelves: Mutex::default() }
    }

    fn shelf<T>(&self, node: &str, gilboa: &str, use_it: impl FnOnce(&mut Shelf) -> T) -> T {
        let mut shelves = self.shelves.lock().expect("no thread panics with the pool");
        use_it(shelves.entry((node.into(), gilboa.into())).or_default())
    }

    /// An idle keeper, or a new one.
    pub fn take(&self, node: &str, gilboa: &str) -> Result<Link, Refusal> {
        while let Some(mut link) = self.shelf(node, gilboa, |shelf| shelf.idle.pop()) {
            if link.is_open() {
                return Ok(link);
            }
        }
        let last = self.shelf(node, gilboa, |shelf| shelf.refusals.get(MAX_REFUSALS - 1).cloned());
        if let Some(refusal) = last {
            return Err(refusal);
        }
        let link = Link::open(&self.launcher, node, gilboa, self.timeout);
        self.shelf(node, gilboa, |shelf| match &link {
            Ok(_) => shelf.refusals.clear(),
            Err(refusal) => shelf.refusals.push(refusal.clone()),
        });
        link
    }

    /// Keeps a keeper that has no worker.
    pub fn put(&self, node: &str, gilboa: &str, link: Link) {
        self.shelf(node, gilboa, |shelf| shelf.idle.push(link));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // All at once, so that they end side by side.
        if let Ok(shelves) = self.shelves.get_mut() {
            shelves.values_mut().flat_map(|shelf| &mut shelf.idle).for_each(Link::hang_up);
        }
    }
}
