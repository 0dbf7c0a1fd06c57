//! `gilboa run --check` and `--trace`, on the program's side.
//!
//! The control path tells this module of every object (`objects`). The data path does not know of
//! it: when either mode is on, a context gets wrappers in place of the fast functions (`classic`,
//! `extended`). Both keep a `model` of what is outstanding, from which the rest diagnose.

pub(crate) mod classic;
mod completions;
mod decode;
pub(crate) mod extended;
mod model;
mod monitor;
mod names;
mod objects;
mod posts;
mod process;
mod refusals;
mod report;
mod request;
mod rings;
mod trace;
pub(crate) mod transitions;
mod waits;

use std::env;
use std::panic::PanicHookInfo;
use std::sync::LazyLock;

pub(crate) use objects::*;
pub(crate) use refusals::*;
pub(crate) use report::Advice;
use report::Diagnosis;

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}

/// Whether diagnoses are printed.
pub(crate) fn is_checking() -> bool {
    static CHECKING: LazyLock<bool> = LazyLock::new(|| is_set("GILBOA_CHECK"));
    *CHECKING
}

fn is_tracing() -> bool {
    static TRACING: LazyLock<bool> = LazyLock::new(|| is_set("GILBOA_TRACE"));
    *TRACING
}

/// Whether the model is kept.
pub(crate) fn is_on() -> bool {
    is_checking() || is_tracing()
}

/// The plugin has been loaded by a libibverbs that it cannot serve.
pub(crate) fn declined(reason: &str) {
    let advice = (reason.to_owned(), "use rdma-core 28 to 65, or a newer gilboa");
    Diagnosis::new("the cards are left to the stock provider, unchecked".to_owned(), advice)
        .report();
}

/// Takes no lock, since the thread may hold any of them.
pub(crate) fn panicked(panic: &PanicHookInfo<'_>) {
    if is_checking() {
        report::write_line(&format_args!("gilboa: a call failed by a fault in gilboa: {panic}"));
    }
}
