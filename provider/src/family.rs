//! A card's family as a type. See [`Device::for_family`](crate::Device::for_family).

use crate::Family;
use crate::sealed::Sealed;

/// One family, or [`Any`].
pub trait Select: Sealed + Send + Sync + 'static {
    /// The family, if the type fixes it.
    const FAMILY: Option<Family>;
}

macro_rules! families {
    ($($(#[$doc:meta])* $name:ident = $family:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub enum $name {}

        impl Sealed for $name {}

        impl Select for $name {
            const FAMILY: Option<Family> = $family;
        }
    )*};
}

families! {
    /// Whichever family the card has. Each request then takes a few well-predicted branches.
    Any = None;
    /// [`Family::Tavor`].
    Tavor = Some(Family::Tavor);
    /// [`Family::Arbel`].
    Arbel = Some(Family::Arbel);
    /// [`Family::ConnectX`].
    ConnectX = Some(Family::ConnectX);
}

/// A queue's family: a constant, unless `F` is [`Any`].
#[inline(always)]
pub(crate) fn known<F: Select>(actual: Family) -> Family {
    F::FAMILY.unwrap_or(actual)
}
