//! The rules that the model enforces.

/// A rule of the silicon, by its id in `docs/rules.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// A WQE is complete before anything exposes it.
    C1,
}
