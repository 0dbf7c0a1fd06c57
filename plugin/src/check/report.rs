//! Prints diagnoses: each kind once, with a count of its repeats at exit.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use super::is_checking;

/// How long a diagnosis that may yet prove needless is held back.
const GRACE: Duration = Duration::from_secs(3);

/// The likely cause of something, and what to do about it.
pub(crate) type Advice = (String, &'static str);

pub(super) struct Diagnosis {
    pub(super) what: String,
    /// The request concerned.
    pub(super) request: Option<String>,
    pub(super) cause: String,
    pub(super) fix: &'static str,
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gilboa: {}", self.what)?;
        let request = self.request.as_deref().unwrap_or_default();
        let lines = [("request", request), ("cause", &self.cause), ("fix", self.fix)];
        let mut lines = lines.into_iter().filter(|(_, text)| !text.is_empty());
        lines.try_for_each(|(label, text)| write!(f, "\n  {label}: {text}"))
    }
}

impl Diagnosis {
    pub(super) fn new(what: String, (cause, fix): Advice) -> Self {
        Self { what, request: None, cause, fix }
    }

    pub(super) fn about(self, request: Option<impl fmt::Display>) -> Self {
        Self { request: request.map(|request| request.to_string()), ..self }
    }

    pub(super) fn report(self) {
        if is_checking() {
            reports().print(self);
        }
    }

    /// Reports it later, unless it is [withdrawn](withdraw) first.
    pub(super) fn hold(self, doubt: Doubt) {
        if is_checking() {
            reports().held.insert(doubt, (Instant::now(), self));
        }
    }

    /// Diagnoses that differ only in their numbers repeat each other.
    fn kind(&self) -> String {
        let words = self.what.split(' ').chain(self.cause.split(' ')).chain([self.fix]);
        words.filter(|word| !word.contains(|c: char| c.is_ascii_digit())).collect()
    }
}

/// Why a diagnosis may prove needless.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    /// The program may be probing for a feature. Reported only if it then exits with failure.
    FeatureProbe,
    /// The program may be searching for the largest inline size.
    SizeProbe,
    /// The error that flushed this QP may yet be read from another queue.
    Flush(usize),
    /// Another thread may yet acknowledge this queue's events.
    Acknowledgement(usize),
}

pub(super) struct Reports {
    /// By kind: the first headline, and how often the kind came again.
    printed: BTreeMap<String, (String, u64)>,
    held: BTreeMap<Doubt, (Instant, Diagnosis)>,
}

pub(super) fn reports() -> MutexGuard<'static, Reports> {
    static REPORTS: Mutex<Reports> =
        Mutex::new(Reports { printed: BTreeMap::new(), held: BTreeMap::new() });
    REPORTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn withdraw(doubt: Doubt) {
    reports().held.remove(&doubt);
}

impl Reports {
    fn print(&mut self, diagnosis: Diagnosis) {
        self.printed
            .entry(diagnosis.kind())
            .and_modify(|(_, repeats)| *repeats += 1)
            .or_insert_with(|| {
                write_line(&diagnosis);
                (diagnosis.what, 0)
            });
    }

    fn release(&mut self, due: impl Fn(Doubt, Instant) -> bool) {
        let due: Vec<_> =
            self.held.extract_if(.., |doubt, (since, _)| due(*doubt, *since)).collect();
        due.into_iter().for_each(|(_, (_, diagnosis))| self.print(diagnosis));
    }

    pub(super) fn release_overdue(&mut self) {
        self.release(|doubt, since| doubt != Doubt::FeatureProbe && since.elapsed() > GRACE);
    }

    pub(super) fn finish(&mut self, failed: bool) {
        self.release(|doubt, _| failed || doubt != Doubt::FeatureProbe);
        for (headline, repeats) in self.printed.values().filter(|(_, repeats)| *repeats > 0) {
            write_line(&format_args!("gilboa: {repeats} more like: {headline}"));
        }
        self.printed.clear();
    }

    /// Starts afresh, without reading or freeing what there was.
    pub(super) fn abandon(&mut self) {
        mem::forget((mem::take(&mut self.printed), mem::take(&mut self.held)));
    }
}

/// One `write`, so that processes sharing a terminal do not mix their lines; `errno` is kept.
pub(super) fn write_line(text: &dyn fmt::Display) {
    let text = format!("{text}\n");
    // SAFETY: the buffer has that length, and the address of `errno` is always valid.
    unsafe {
        let errno = *libc::__errno_location();
        libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len());
        *libc::__errno_location() = errno;
    }
}
