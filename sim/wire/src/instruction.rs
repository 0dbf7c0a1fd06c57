//! Decodes the x86 instruction that touched a protected page.
//!
//! Plain moves are decoded in full, so that the fault handler can carry them out. Of any other
//! instruction it needs only the base register, to aim it at scratch memory for a single step.
//! Registers are numbered as the instruction set does: 0 is `rax`, 1 `rcx`, 7 `rdi`, 8 `r8`.

/// The width of the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// i686.
    Bits32,
    /// x86-64.
    Bits64,
}

/// A memory operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// The base register.
    pub base: Option<u8>,
    /// The index register, and the shift applied to it.
    pub index: Option<(u8, u8)>,
    /// The constant part.
    pub displacement: i32,
}

impl Operand {
    /// The address that the operand names, given the registers' values.
    pub fn address(&self, register: impl Fn(u8) -> usize) -> usize {
        let base = self.base.map_or(0, &register);
        let index = self.index.map_or(0, |(index, shift)| register(index) << shift);
        base.wrapping_add(index).wrapping_add_signed(self.displacement as isize)
    }
}

/// Where a stored value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The low bytes of a general register.
    Register(u8),
    /// The same, in reverse order.
    Swapped(u8),
    /// The second byte of a general register.
    HighByte(u8),
    /// A constant.
    Immediate(i32),
    /// An XMM register, from the given byte on.
    Vector(u8, u8),
}

/// What an instruction does to memory. Widths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Access {
    /// Writes `width` bytes from `source` to `target`.
    Store { target: Operand, width: u8, source: Source },
    /// Reads 4 or 8 bytes from `origin` into `register`, reversed if `swapped`.
    Load { origin: Operand, width: u8, register: u8, swapped: bool },
    /// `movs` if `copies`, else `stos`, with a `rep` prefix if `repeats`.
    String { width: u8, copies: bool, repeats: bool },
    /// Anything else whose address moves with the register `base`.
    Other { base: u8 },
}

/// A decoded instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// What it does.
    pub access: Access,
    /// Its length in bytes. For [`Access::Other`], only as far as its memory operand.
    pub length: u8,
}

const LONGEST: u8 = 15;

#[derive(Clone, Copy, Default, PartialEq)]
enum Encoding {
    #[default]
    Legacy,
    Vex128,
    Wider,
}

/// What the bytes before the opcode say.
#[derive(Default)]
struct Prefixes {
    operand_size: bool,
    /// `0xf2`, `0xf3` or 0.
    repeat: u8,
    /// In the layout of a REX prefix: W, R, X, B.
    rex: u8,
    /// 0 for one-byte opcodes, 1 after `0f`, 2 after `0f 38`, 3 after `0f 3a`.
    map: u8,
    encoding: Encoding,
}

impl Prefixes {
    fn wide(&self) -> bool {
        self.rex & 8 != 0
    }

    fn extend(&self, register: u8, rex_bit: u8) -> u8 {
        register & 7 | (self.rex >> rex_bit & 1) << 3
    }

    fn integer_width(&self) -> u8 {
        match (self.wide(), self.operand_size) {
            (true, _) => 8,
            (false, true) => 2,
            (false, false) => 4,
        }
    }

    /// The prefix that selects among SSE instructions with one opcode.
    fn selector(&self) -> u8 {
        if self.repeat == 0 && self.operand_size { 0x66 } else { self.repeat }
    }
}

struct Decoder<I> {
    code: I,
    mode: Mode,
    length: u8,
    prefixes: Prefixes,
}

/// Decodes the instruction that `code` starts with, and takes no byte past its end.
///
/// The result is `None` if it has no memory operand that can be followed.
pub fn decode(code: impl Iterator<Item = u8>, mode: Mode) -> Option<Instruction> {
    let mut decoder = Decoder { code, mode, length: 0, prefixes: Prefixes::default() };
    let opcode = decoder.opcode()?;
    let access = decoder.access(opcode)?;
    Some(Instruction { access, length: decoder.length })
}

impl<I: Iterator<Item = u8>> Decoder<I> {
    fn byte(&mut self) -> Option<u8> {
        self.length += 1;
        if self.length > LONGEST { None } else { self.code.next() }
    }

    fn signed(&mut self, width: u8) -> Option<i32> {
        let mut bytes = [0; 4];
        for byte in &mut bytes[4 - usize::from(width)..] {
            *byte = self.byte()?;
        }
        Some(i32::from_le_bytes(bytes) >> (32 - 8 * width))
    }

    fn opcode(&mut self) -> Option<u8> {
        loop {
            match self.byte()? {
                0x66 => self.prefixes.operand_size = true,
                repeat @ (0xf2 | 0xf3) => self.prefixes.repeat = repeat,
                0x26 | 0x2e | 0x36 | 0x3e | 0xf0 => {}
                0x64 | 0x65 | 0x67 => return None,
                rex @ 0x40..=0x4f if self.mode == Mode::Bits64 => self.prefixes.rex = rex,
                lead @ (0x62 | 0xc4 | 0xc5) => return self.vector_opcode(lead),
                0x0f => {
                    let second = self.byte()?;
                    self.prefixes.map = match second {
                        0x38 => 2,
                        0x3a => 3,
                        _ => 1,
                    };
                    return if self.prefixes.map == 1 { Some(second) } else { self.byte() };
                }
                opcode => return Some(opcode),
            }
        }
    }

    /// Reads the rest of a VEX or EVEX prefix, and the opcode.
    fn vector_opcode(&mut self, lead: u8) -> Option<u8> {
        let first = self.byte()?;
        let (rex, map, last) = if lead == 0xc5 {
            (!first >> 5 & 4, 1, first)
        } else {
            let second = self.byte()?;
            (!first >> 5 | second >> 4 & 8, first & 7, second)
        };
        if lead == 0x62 {
            self.byte()?;
        }
        let is_wider = lead == 0x62 || last & 4 != 0;
        self.prefixes = Prefixes {
            operand_size: last & 3 == 1,
            repeat: [0, 0, 0xf3, 0xf2][usize::from(last & 3)],
            rex: if self.mode == Mode::Bits64 { rex } else { 0 },
            map,
            encoding: if is_wider { Encoding::Wider } else { Encoding::Vex128 },
        };
        self.byte()
    }

    /// Reads a ModRM byte and what follows from it: the register operand and the memory operand.
    fn operands(&mut self) -> Option<(u8, Operand)> {
        let modrm = self.byte()?;
        let (form, mut base, mut index) = (modrm >> 6, modrm & 7, None);
        let is_relative = form == 0 && base == 5 && self.mode == Mode::Bits64;
        if form == 3 || is_relative {
            return None;
        }
        if base == 4 {
            let sib = self.byte()?;
            let register = self.prefixes.extend(sib >> 3, 1);
            index = (register != 4).then_some((register, sib >> 6));
            base = sib & 7;
        }
        let has_base = form != 0 || base != 5;
        let displacement = match form {
            0 if has_base => 0,
            1 => self.signed(1)?,
            _ => self.signed(4)?,
        };
        let base = has_base.then(|| self.prefixes.extend(base, 0));
        Some((self.prefixes.extend(modrm >> 3, 2), Operand { base, index, displacement }))
    }

    fn access(&mut self, opcode: u8) -> Option<Access> {
        let Prefixes { map, encoding, repeat, rex, .. } = self.prefixes;
        let integer = self.prefixes.integer_width();
        let is_legacy = encoding == Encoding::Legacy;
        if is_legacy && map == 0 && matches!(opcode, 0xa4 | 0xa5 | 0xaa | 0xab) {
            let width = if opcode & 1 == 0 { 1 } else { integer };
            return Some(Access::String { width, copies: opcode < 0xaa, repeats: repeat != 0 });
        }
        let (register, operand) = self.operands()?;
        let store = |width, source| Some(Access::Store { target: operand, width, source });
        let load =
            |swapped| Some(Access::Load { origin: operand, width: integer, register, swapped });
        if let Some((width, start)) = self.vector_store(opcode) {
            return store(width, Source::Vector(register, start));
        }
        match (is_legacy, map, opcode) {
            (true, 0, 0x88) if rex == 0 && register >= 4 => {
                store(1, Source::HighByte(register - 4))
            }
            (true, 0, 0x88) => store(1, Source::Register(register)),
            (true, 0, 0x89) | (true, 1, 0xc3) => store(integer, Source::Register(register)),
            (true, 0, 0xc6) => store(1, Source::Immediate(self.signed(1)?)),
            (true, 0, 0xc7) => store(integer, Source::Immediate(self.signed(integer.min(4))?)),
            (true, 2, 0xf1) if repeat == 0 => store(integer, Source::Swapped(register)),
            (true, 0, 0x8b) if integer >= 4 => load(false),
            (true, 2, 0xf0) if integer >= 4 && repeat == 0 => load(true),
            _ => {
                let base = operand.base?;
                let is_also_index = operand.index.is_some_and(|(index, _)| index == base);
                (!is_also_index).then_some(Access::Other { base })
            }
        }
    }

    /// The width and the first byte taken, if this moves an XMM register to memory.
    fn vector_store(&self, opcode: u8) -> Option<(u8, u8)> {
        if self.prefixes.map != 1 || self.prefixes.encoding == Encoding::Wider {
            return None;
        }
        match (self.prefixes.selector(), opcode) {
            (0 | 0x66, 0x11 | 0x29 | 0x2b) | (0x66 | 0xf3, 0x7f) | (0x66, 0xe7) => Some((16, 0)),
            (0 | 0x66, 0x13) | (0xf2, 0x11) | (0x66, 0xd6) => Some((8, 0)),
            (0 | 0x66, 0x17) => Some((8, 8)),
            (0xf3, 0x11) => Some((4, 0)),
            (0x66, 0x7e) => Some((if self.prefixes.wide() { 8 } else { 4 }, 0)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(base: u8, displacement: i32) -> Operand {
        Operand { base: Some(base), index: None, displacement }
    }

    fn store(target: Operand, width: u8, source: Source) -> Access {
        Access::Store { target, width, source }
    }

    #[track_caller]
    fn check(mode: Mode, code: &[u8], access: Access) {
        let expected = Instruction { access, length: code.len() as u8 };
        assert_eq!(decode(code.iter().copied(), mode), Some(expected));
        assert_eq!(decode(code[..code.len() - 1].iter().copied(), mode), None);
    }

    #[test]
    fn decodes_64_bit_moves() {
        let check = |code: &[u8], access| check(Mode::Bits64, code, access);
        check(&[0x89, 0x50, 0x14], store(at(0, 0x14), 4, Source::Register(2)));
        check(&[0x4d, 0x89, 0x4c, 0x24, 0xf8], store(at(12, -8), 8, Source::Register(9)));
        check(&[0x88, 0x27], store(at(7, 0), 1, Source::HighByte(0)));
        check(&[0x40, 0x88, 0x37], store(at(7, 0), 1, Source::Register(6)));
        check(&[0x66, 0xc7, 0x00, 0xfe, 0xff], store(at(0, 0), 2, Source::Immediate(-2)));
        check(&[0x0f, 0x38, 0xf1, 0x07], store(at(7, 0), 4, Source::Swapped(0)));
        check(&[0x44, 0x0f, 0x11, 0x07], store(at(7, 0), 16, Source::Vector(8, 0)));
        check(&[0xc5, 0x79, 0xd6, 0x0e], store(at(6, 0), 8, Source::Vector(9, 0)));
        let indexed = Operand { base: Some(0), index: Some((12, 3)), displacement: 0x100 };
        check(&[0x4a, 0x89, 0x8c, 0xe0, 0, 1, 0, 0], store(indexed, 8, Source::Register(1)));
        check(
            &[0x8b, 0x00],
            Access::Load { origin: at(0, 0), width: 4, register: 0, swapped: false },
        );
        check(&[0xf3, 0x48, 0xab], Access::String { width: 8, copies: false, repeats: true });
    }

    #[test]
    fn decodes_32_bit_moves() {
        let check = |code: &[u8], access| check(Mode::Bits32, code, access);
        check(&[0x0f, 0x13, 0x40, 0x10], store(at(0, 0x10), 8, Source::Vector(0, 0)));
        check(&[0x66, 0x0f, 0xd6, 0x0a], store(at(2, 0), 8, Source::Vector(1, 0)));
        let absolute = Operand { base: None, index: None, displacement: 0x1000 };
        check(&[0x89, 0x0d, 0, 0x10, 0, 0], store(absolute, 4, Source::Register(1)));
    }

    #[test]
    fn finds_the_base_of_other_instructions() {
        check(Mode::Bits64, &[0x41, 0x09, 0x45, 0x00], Access::Other { base: 13 });
        check(Mode::Bits64, &[0xc4, 0xc1, 0x7e, 0x7f, 0x00], Access::Other { base: 8 });
        check(Mode::Bits64, &[0x62, 0xe1, 0x7f, 0x29, 0x7f, 0x00], Access::Other { base: 0 });
        check(Mode::Bits32, &[0xdf, 0x3b], Access::Other { base: 3 });
    }

    #[test]
    fn refuses_what_it_cannot_follow() {
        for code in [&[0x89, 0xc8][..], &[0x89, 0x05, 0, 0, 0, 0], &[0x64, 0x89, 0x00], &[0x66; 20]]
        {
            assert_eq!(decode(code.iter().copied(), Mode::Bits64), None);
        }
    }
}
