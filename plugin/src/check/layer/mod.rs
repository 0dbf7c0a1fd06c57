//! The functions that libibverbs gets in place of the plugin's when checking or tracing is on. Each
//! calls the plugin's own, which does not know of it, and changes no result.

/// Declares a table of the plugin's functions. Those before the `=>` are replaced by the functions
/// of the same names in the calling module; the others are only called.
macro_rules! table {
    ($table:ident: $($name:ident($($type:ty),*) $(-> $result:ty)?;)*
        => $($kept:ident($($kept_type:ty),*) -> $kept_result:ty;)*) => {
        pub struct $table {
            $(pub $name: unsafe extern "C-unwind" fn($($type),*) $(-> $result)?,)*
            $(pub $kept: unsafe extern "C-unwind" fn($($kept_type),*) -> $kept_result,)*
        }

        impl $table {
            /// # Safety
            /// Each operation has the signature of its name.
            unsafe fn take_from(operations: &mut [Operation]) -> Self {
                // SAFETY: the operation of each name has the type of that member.
                unsafe {
                    Self {
                        $($name: super::exchange(
                            operations,
                            stringify!($name),
                            Some::<unsafe extern "C-unwind" fn($($type),*) $(-> $result)?>($name),
                        ),)*
                        $($kept: super::exchange(operations, stringify!($kept), None),)*
                    }
                }
            }
        }
    };
}

mod classic;
pub(super) mod control;
mod extended;
mod objects;
pub(super) mod watcher;

use std::mem;

use gilboa_wqe::Family;

use super::explain::waits::PATIENCE;
use super::lock::{self, Stop, with_model};
use super::model::{Address, Model};
use super::report::{Diagnosis, Explanation};
use super::system::{now, pause, this_thread};
use super::{is_on, rings};
use crate::loader::Operation;

/// Puts the layer in front of a context's operations, if checking or tracing is on.
///
/// # Safety
/// The operations are the plugin's for a card of this family.
pub(crate) unsafe fn wrap(family: Family, operations: &mut [Operation]) {
    if is_on() {
        rings::listen_for_post_errors();
        // SAFETY: the plugin's operations have the signatures of their names.
        unsafe {
            control::wrap(operations);
            classic::wrap(family, operations);
        }
    }
}

/// Gives the function of that name, and leaves `wrapper` in its place.
///
/// # Safety
/// `F` is that function's pointer type.
unsafe fn exchange<F: Copy>(operations: &mut [Operation], name: &str, wrapper: Option<F>) -> F {
    let (_, slot) = operations.iter_mut().rfind(|(it, _)| *it == name).expect("a known operation");
    // SAFETY: a function pointer has the size of the slot, and this is its type.
    unsafe {
        let function = mem::transmute_copy(slot);
        *slot = wrapper.as_ref().map_or(*slot, |wrapper| mem::transmute_copy(wrapper));
        function
    }
}

/// Whether a data-path call takes the lock that `ibv_start_poll` or `ibv_wr_start` leaves held.
#[derive(Clone, Copy, PartialEq)]
enum Session {
    Awaited,
    Ignored,
}

/// Runs a data-path call on `queue` with the model locked. None means that `body` has not run, and
/// the call must go to the plugin unchecked. `failure` is the result if `body` panics.
fn on_queue<T>(
    verb: &str,
    queue: Address,
    session: Session,
    failure: T,
    body: impl FnOnce(&mut Model) -> T,
) -> Option<T> {
    let (mut body, mut result, mut since) = (Some(body), None, None);
    let mut attempt = |model: &mut Model| {
        let holder = usable(model, verb, queue)?.filter(|_| session == Session::Awaited);
        let Some(holder) = holder else {
            result = Some(body.take()?(model));
            return None;
        };
        if holder == this_thread() && now() - *since.get_or_insert_with(now) > PATIENCE {
            report_open_session(model, verb, queue);
            lock::stop(Stop::Blocked);
        }
        Some(())
    };
    // To wait for the queue with the model locked would keep its holder from ever letting go.
    while with_model(&mut attempt).flatten().is_some() {
        crate::boundary::contain((), pause);
    }
    result.or_else(|| body.is_none().then_some(failure))
}

/// The thread that has a session on a queue, if any; None if the call cannot work at all.
fn usable(model: &mut Model, verb: &str, at: Address) -> Option<Option<usize>> {
    let Some(queue) = model.queues.get_mut(&at) else {
        report_dead_queue(model, verb, at);
        return None;
    };
    if queue.forks == model.forks {
        return Some(queue.session);
    }
    if !mem::replace(&mut queue.is_fork_reported, true) {
        let why = Explanation::proved(
            "the queue was created before a fork, and this is the child. The card keeps the \
             parent's pages, so the child sees no completion, or crashes",
            "fork or become a daemon first, and open the device afterwards",
        );
        model.report(Diagnosis::new(text!("{}: {verb} in a forked child", model.name_of(at)), why));
    }
    None
}

fn report_dead_queue(model: &Model, verb: &str, at: Address) {
    let why = Explanation::proved(
        text!("there is no live object of that type at {at:#x}"),
        "use no object after it is destroyed or its device closed, and no copy of its struct",
    );
    model.report(Diagnosis::new(text!("{verb} may crash"), why));
}

fn report_open_session(model: &Model, verb: &str, at: Address) {
    let (begun, fix) = match model.cqs.contains_key(&at) {
        true => ("ibv_start_poll", "follow each ibv_start_poll that returns 0 with ibv_end_poll"),
        false => ("ibv_wr_start", "follow each ibv_wr_start with ibv_wr_complete or ibv_wr_abort"),
    };
    let why = Explanation::proved(text!("this thread's own {begun} still has it locked"), fix);
    model.report(Diagnosis::new(text!("{}: {verb} waits for ever", model.name_of(at)), why));
}
