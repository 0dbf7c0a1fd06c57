//! The thread that is in a system call, and what the kernel can do to it.

use std::os::fd::BorrowedFd;

use gilboa_sim_engine::{Place, Space};
use gilboa_sim_wire::Answer;
use gilboa_uverbs_abi::Plain;

use crate::errno::{Errno, Result};

/// The thread that made a call, asleep until it is answered.
pub trait Caller {
    /// The id of its process.
    fn process(&self) -> u32;

    /// Copies from its memory.
    fn read(&mut self, address: u64, buffer: &mut [u8]) -> Result<()>;

    /// Copies to its memory.
    fn write(&mut self, address: u64, data: &[u8]) -> Result<()>;

    /// Copies to its memory, even where that is write-protected.
    fn overwrite(&mut self, address: u64, data: &[u8]) -> Result<()>;

    /// Has it carry out `request`, and returns its two results.
    fn ask(&mut self, request: Answer, attached: Option<BorrowedFd<'_>>) -> Result<(u64, u64)>;
}

impl dyn Caller + '_ {
    pub(crate) fn place(&self, address: u64) -> Place {
        Place { space: Space(self.process().into()), address }
    }

    pub(crate) fn read_value<T: Plain>(&mut self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub(crate) fn read_bytes(&mut self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read(address, &mut bytes)?;
        Ok(bytes)
    }

    /// The inode and device numbers of the file behind one of its descriptors.
    pub(crate) fn identify(&mut self, descriptor: i32) -> Result<(u64, u64)> {
        self.ask(Answer::Identify { descriptor: descriptor as u64 }, None)
    }
}

/// Stands in for the caller when a file's last holder has died.
pub struct Nobody;

const GONE: Errno = Errno(libc::ESRCH);

impl Caller for Nobody {
    fn process(&self) -> u32 {
        0
    }

    fn read(&mut self, _: u64, _: &mut [u8]) -> Result<()> {
        Err(GONE)
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Result<()> {
        Err(GONE)
    }

    fn overwrite(&mut self, _: u64, _: &[u8]) -> Result<()> {
        Err(GONE)
    }

    fn ask(&mut self, _: Answer, _: Option<BorrowedFd<'_>>) -> Result<(u64, u64)> {
        Err(GONE)
    }
}
