//! The decoder of x86 stores. It must read exactly the bytes that it counts, and name only
//! registers that the CPU has.
#![no_main]

use gilboa_sim_wire::instruction::{Access, Mode, Source, decode};

libfuzzer_sys::fuzz_target!(|code: &[u8]| {
    for (mode, registers, word) in [(Mode::Bits32, 8, 4), (Mode::Bits64, 16, 8)] {
        let mut rest = code.iter().copied();
        let Some(instruction) = decode(&mut rest, mode) else { continue };
        assert_eq!(usize::from(instruction.length), code.len() - rest.len());
        let exists = |register: u8| {
            assert!(register < registers);
            usize::MAX
        };
        match instruction.access {
            Access::Store { target, width, source } => {
                target.address(exists);
                match source {
                    Source::Vector(register, start) => {
                        assert!(register < registers && start + width <= 16)
                    }
                    Source::Register(register)
                    | Source::Swapped(register)
                    | Source::HighByte(register) => {
                        assert!(register < registers && width <= word);
                    }
                    Source::Immediate(_) => assert!(width <= word),
                }
            }
            Access::Load { width, register, .. } => assert!(register < registers && width <= word),
            Access::String { width, .. } => assert!(width <= word),
            Access::Other { base } => assert!(base < registers),
        }
    }
});
