//! Runs a command in a guest whose real kernel drives the simulated cards.
