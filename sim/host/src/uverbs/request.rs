//! A command's bytes, and where its reply goes.

use gilboa_uverbs_abi::Plain;

use super::Session;
use crate::errno::*;

/// A range of the caller's memory.
#[derive(Clone, Copy, Default)]
pub struct Area {
    pub address: u64,
    pub length: usize,
}

/// Both directions have a part for the common code and a part for the driver.
#[derive(Default)]
pub struct Request {
    pub core: Vec<u8>,
    pub driver: Vec<u8>,
    pub reply: Area,
    pub driver_reply: Area,
}

pub fn hexadecimal(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 0xf]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// The `T` at the start of `bytes`, with zeros for what is missing, and the bytes after it.
pub fn split<T: Plain>(bytes: &[u8]) -> (T, &[u8]) {
    let mut value = T::new_zeroed();
    let (known, rest) = bytes.split_at(bytes.len().min(size_of::<T>()));
    value.as_mut_bytes()[..known.len()].copy_from_slice(known);
    (value, rest)
}

impl Request {
    /// The driver's part. The drivers copy it without asking its length, from a null pointer if
    /// there is none.
    pub fn driver_part<T: Plain>(&self) -> Result<T> {
        require(!self.driver.is_empty(), EFAULT)?;
        Ok(split(&self.driver).0)
    }

    /// The driver's part of a newer command, which must be whole and hold nothing unknown.
    pub fn exact_driver_part<T: Plain>(&self) -> Result<T> {
        require(self.driver.len() >= size_of::<T>(), EINVAL)?;
        let (part, unknown) = split(&self.driver);
        require(is_zero(unknown), EOPNOTSUPP).map(|()| part)
    }

    /// How much of a reply of type `T` the caller gets.
    pub fn reply_length<T>(&self) -> u32 {
        self.reply.length.min(size_of::<T>()) as u32
    }
}

impl Session<'_> {
    /// Fills `area` with `bytes`, cut short or followed by zeros.
    pub(super) fn fill(&mut self, area: Area, bytes: &[u8]) -> Result<()> {
        let mut bytes = bytes.to_vec();
        bytes.resize(area.length, 0);
        self.caller.write(area.address, &bytes)
    }

    pub(super) fn driver_reply(&mut self, bytes: &[u8]) -> Result<()> {
        let Area { address, length } = self.request.driver_reply;
        require(length > 0, EFAULT)?;
        self.caller.write(address, bytes)
    }
}
