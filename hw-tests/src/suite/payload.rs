//! Payloads that both ends can make from a seed, and their verification.

use anyhow::{Result, bail};
use gilboa_ibverbs::client::Mr;

/// `length` bytes that differ for each `seed`, and are the same on every machine.
pub fn pattern(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length + 8);
    let mut state = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    while bytes.len() < length {
        state = (state ^ (state >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9).wrapping_add(1);
        bytes.extend_from_slice(&state.to_be_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// Fails unless `memory` holds `expected` at `offset`.
pub fn verify(memory: &Mr, offset: usize, expected: &[u8], what: &str) -> Result<()> {
    let found = memory.read(offset, expected.len());
    if found == expected {
        return Ok(());
    }
    let wrong: Vec<_> = (0..found.len()).filter(|&at| found[at] != expected[at]).collect();
    let first = wrong[0];
    bail!(
        "corrupted payload in {what}: {} of {} bytes differ; byte {first} is {:#04x}, not {:#04x}",
        wrong.len(),
        found.len(),
        found[first],
        expected[first]
    )
}
