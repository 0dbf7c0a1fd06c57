//! The thread that notices what does not happen: sleeps that do not end, and sends that do not
//! complete. It holds the model for a bounded time at a stretch.

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{ptr, thread};

use gilboa_check_protocol::{Sleep, Waker, output};
use libc::{c_int, c_void};

use super::explain::waits::{self, PATIENCE, Sleeper};
use super::explain::{lost_pages, stalls};
use super::fallible::{Add, Map, string};
use super::layer::watcher;
use super::lock::{self, with_model};
use super::model::Model;
use super::report::Kind;
use super::system::{self, now};
use super::{is_checking, mappings};
use crate::boundary::contain;

const PERIOD: Duration = Duration::from_millis(200);
/// One look may fall between a completion and the wake-up that it brings.
const VERDICTS: u32 = 3;
/// How many QPs are looked at before the program gets the model back.
const SENDERS_AT_A_TIME: usize = 32;

static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static HAS_ALLOCATED: AtomicBool = AtomicBool::new(false);
static IS_ENDING: AtomicBool = AtomicBool::new(false);
static IS_SINGLE_THREADED: AtomicBool = AtomicBool::new(false);

/// Starts the thread, unless this process has it already.
pub(super) fn start() {
    if !is_checking() || IS_RUNNING.swap(true, Relaxed) {
        return;
    }
    HAS_ALLOCATED.store(false, Relaxed);
    if !system::spawn(c"gilboa-check", run) {
        IS_RUNNING.store(false, Relaxed);
        return output::print("gilboa: waits will not be checked, as no thread could be started");
    }
    // glibc maps a thread's heap at its first `malloc`, which must come before the program can run
    // out of mappings. The wait has a limit, since the thread may need a lock that our caller holds.
    let begun = now();
    while !HAS_ALLOCATED.load(Relaxed) && now() - begun < Duration::from_secs(1) {
        system::pause();
    }
}

pub(super) fn is_running() -> bool {
    IS_RUNNING.load(Relaxed)
}

/// Whether the program's last thread has ended, so that ours must too.
pub(super) fn is_ending() -> bool {
    IS_ENDING.load(Relaxed)
}

/// Whether the program had one thread at the last look.
pub(super) fn is_single_threaded() -> bool {
    IS_SINGLE_THREADED.load(Relaxed)
}

/// The child of a `fork` has no such thread.
pub(super) fn forget() {
    IS_RUNNING.store(false, Relaxed);
}

/// How many threads the program has; too many, at worst, while threads come and go. So what is
/// taken off the kernel's count must hold before that is read, and still hold afterwards.
fn program_threads() -> Option<usize> {
    // The first thread is counted even once it has ended.
    let first_has_ended = system::status("State", |state| Some(state == "Z"))?;
    let had_reader = mappings::has_reader();
    let threads: usize = system::status("Threads", |count| count.parse().ok())?;
    let ours = 1 + usize::from(had_reader && mappings::has_reader());
    Some(threads.saturating_sub(ours + usize::from(first_has_ended)))
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    contain((), || {
        drop(black_box(string("heap")));
        HAS_ALLOCATED.store(true, Relaxed);
        let mut sleeps = Map::default();
        loop {
            thread::sleep(PERIOD);
            let threads = program_threads();
            IS_SINGLE_THREADED.store(threads == Some(1), Relaxed);
            if threads == Some(0) {
                break;
            } else if lock::has_stopped() {
                thread::sleep(PERIOD);
                lock::announce_stop();
                break;
            }
            follow_sleeps(&mut sleeps, threads);
            follow_senders();
            with_model(|model| {
                lost_pages::judge_some(model);
                model.reports.get_mut().release_overdue();
            });
        }
    });
    IS_ENDING.store(true, Relaxed);
    ptr::null_mut()
}

fn follow_senders() {
    let count = with_model(|model| model.senders.len()).unwrap_or(0);
    for first in (0..count).step_by(SENDERS_AT_A_TIME) {
        with_model(|model| {
            for _ in first..count.min(first + SENDERS_AT_A_TIME) {
                let Some(at) = model.senders.pop_front() else { return };
                let Some(qp) = model.qps.get_mut(&at).filter(|qp| qp.is_listed) else { continue };
                qp.is_listed = qp.signalled > 0 && model.senders.add(at);
                stalls::judge(model, at);
            }
        });
    }
}

/// A sleep, or a loop of short ones, during which nothing has happened on its channel.
struct Quiet {
    progress: u64,
    since: Duration,
    last_seen: Duration,
    next_look: Duration,
    /// How many looks in a row have found it hopeless.
    verdicts: u32,
    said: Option<Kind>,
}

fn follow_sleeps(quiet: &mut Map<Sleeper, Quiet>, threads: Option<usize>) {
    let (mut sleepers, mut asleep) = (Vec::new(), 0);
    for sleep in watcher::sleeps() {
        let before = sleepers.len();
        add_sleepers(&mut sleepers, sleep);
        asleep += usize::from(sleepers.len() > before);
    }
    for sleeper in sleepers {
        with_model(|model| follow(model, quiet, sleeper, Some(asleep) == threads));
    }
    // A loop of short sleeps may be caught between two of them.
    let now = now();
    for (sleeper, ended) in quiet.extract_if(|_, quiet| now - quiet.last_seen > 3 * PERIOD) {
        with_model(|model| {
            let channel = model.channels.get(&sleeper.channel);
            model.retract(
                ended.said.filter(|_| channel.is_some_and(|it| it.progress != ended.progress)),
            );
        });
    }
}

fn follow(model: &Model, all: &mut Map<Sleeper, Quiet>, sleeper: Sleeper, is_alone: bool) {
    let (Some(channel), now) = (model.channels.get(&sleeper.channel), now()) else { return };
    let Some(quiet) = all.get_mut(&sleeper).filter(|quiet| quiet.progress == channel.progress)
    else {
        model.retract(all.get(&sleeper).and_then(|quiet| quiet.said));
        let (progress, next_look) = (channel.progress, now + PATIENCE);
        let fresh =
            Quiet { progress, since: now, last_seen: now, next_look, verdicts: 0, said: None };
        all.add((sleeper, fresh));
        return;
    };
    quiet.last_seen = now;
    if quiet.said.is_some() || now < quiet.next_look {
        return;
    }
    let has_event = system::is_readable(sleeper.channel, 0);
    match (!has_event).then(|| waits::judge_sleeper(model, sleeper, is_alone)).flatten() {
        Some(diagnosis) if quiet.verdicts + 1 == VERDICTS => {
            quiet.said = Some(model.report(diagnosis))
        }
        Some(_) => quiet.verdicts += 1,
        // An idle server sleeps for days, and is looked at less and less.
        None => (quiet.verdicts, quiet.next_look) = (0, now + (now - quiet.since) / 8),
    }
}

fn add_sleepers(sleepers: &mut Vec<Sleeper>, Sleep { thread, waker }: Sleep) {
    let mut add =
        |channel, is_exclusive| _ = sleepers.add(Sleeper { thread, channel, is_exclusive });
    match waker {
        Waker::Only(channel) => add(channel, true),
        Waker::Among(channel) => add(channel, false),
        Waker::Epoll(set) => {
            let mut members: Vec<c_int> = Vec::new();
            system::each_line(text!("/proc/self/fdinfo/{set}"), |line| {
                let member = || line.strip_prefix("tfd:")?.split_whitespace().next()?.parse().ok();
                member().map(|fd| members.add(fd));
            });
            let channels = members.iter().filter(|fd| watcher::is_channel(**fd));
            channels.for_each(|channel| add(*channel, members.len() == 1));
        }
    }
}
