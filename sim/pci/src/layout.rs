//! Reads and writes the big-endian structures that drivers and firmware exchange.

/// Adjacent bits of one big-endian 32-bit word.
#[derive(Clone, Copy)]
pub struct Field {
    offset: usize,
    low: u32,
    width: u32,
}

impl Field {
    /// `width` bits of the word at byte `offset`, upwards from bit `low`.
    pub const fn bits(offset: usize, low: u32, width: u32) -> Self {
        Self { offset, low, width }
    }

    /// The word at byte `offset`.
    pub const fn word(offset: usize) -> Self {
        Self::bits(offset, 0, 32)
    }

    /// The low 24 bits of the word at byte `offset`: the form of most numbers of queues.
    pub const fn number(offset: usize) -> Self {
        Self::bits(offset, 0, 24)
    }

    /// The byte at `offset`.
    pub const fn byte(offset: usize) -> Self {
        Self::bits(offset & !3, 8 * (3 - offset as u32 % 4), 8)
    }

    /// The two bytes at the even `offset`.
    pub const fn half(offset: usize) -> Self {
        Self::bits(offset & !3, 8 * (2 - offset as u32 % 4), 16)
    }

    const fn mask(self) -> u32 {
        u32::MAX >> (32 - self.width) << self.low
    }
}

/// Bytes that hold such a structure.
pub trait Layout {
    /// The `N` bytes at `offset`.
    fn array<const N: usize>(&self, offset: usize) -> [u8; N];

    /// Overwrites the bytes at `offset`.
    fn put(&mut self, offset: usize, bytes: &[u8]);

    /// The value of `field`.
    fn field(&self, field: Field) -> u32 {
        (u32::from_be_bytes(self.array(field.offset)) & field.mask()) >> field.low
    }

    /// Whether `field` is not zero.
    fn flag(&self, field: Field) -> bool {
        self.field(field) != 0
    }

    /// The 64-bit number at `offset`.
    fn long(&self, offset: usize) -> u64 {
        u64::from_be_bytes(self.array(offset))
    }

    /// Gives `field` the low bits of `value`.
    fn set(&mut self, field: Field, value: u32) {
        let others = u32::from_be_bytes(self.array(field.offset)) & !field.mask();
        self.put(field.offset, &(others | value << field.low & field.mask()).to_be_bytes());
    }

    /// Sets each field to its value.
    fn set_all(&mut self, values: &[(Field, u32)]) {
        values.iter().for_each(|&(field, value)| self.set(field, value));
    }

    /// Writes the 64-bit number at `offset`.
    fn set_long(&mut self, offset: usize, value: u64) {
        self.put(offset, &value.to_be_bytes());
    }
}

impl Layout for [u8] {
    fn array<const N: usize>(&self, offset: usize) -> [u8; N] {
        std::array::from_fn(|index| self[offset + index])
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_big_endian_and_leave_their_neighbours() {
        let mut bytes = [0xff; 8];
        bytes.set_all(&[
            (Field::byte(1), 0x112),
            (Field::half(6), 0x3456),
            (Field::bits(4, 28, 3), 0),
        ]);
        assert_eq!(bytes, [0xff, 0x12, 0xff, 0xff, 0x8f, 0xff, 0x34, 0x56]);
        assert_eq!(bytes.field(Field::number(4)), 0xff_3456);
    }
}
