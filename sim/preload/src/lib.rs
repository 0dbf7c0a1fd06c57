//! Preloaded library that shows simulated cards to a program.
