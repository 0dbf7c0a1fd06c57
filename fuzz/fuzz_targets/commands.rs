//! The simulated kernel's parsers: uverbs commands, ioctls and netlink requests.
#![no_main]

#[path = "../../sim/host/tests/arbitrary/program.rs"]
mod program;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    program::run(input);
});
