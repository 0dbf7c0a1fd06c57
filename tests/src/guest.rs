//! What the tests of `--vm` share.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{DEADLINE, Finished, rerun_within};

/// Waits until no other test of this executable runs a guest: each keeps two cores busy.
pub fn one_at_a_time() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether this is a copy that [`rerun_under`](crate::rerun_under) has started.
pub fn is_copy() -> bool {
    std::env::var_os(crate::INNER_CASE).is_some()
}

/// Like [`passes_under`](crate::passes_under), with time for an emulated guest on a busy machine.
#[track_caller]
pub fn passes_in_guest(options: &[&str], body: impl FnOnce()) {
    rerun_within(options, DEADLINE * 4, body).map(Finished::succeeded);
}
