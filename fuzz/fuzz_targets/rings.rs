//! The simulated cards' WQE decoders, doorbells and strict checks.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    gilboa_fuzz::arbitrary::exercise(input);
});
