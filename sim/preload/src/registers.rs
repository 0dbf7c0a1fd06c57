//! The registers of a thread that a signal interrupted.

use std::ffi::{c_int, c_void};

use gilboa_sim_wire::instruction::Mode;

#[cfg(target_arch = "x86_64")]
mod layout {
    use libc::*;
    pub const MODE: super::Mode = super::Mode::Bits64;
    pub const GENERAL: [c_int; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    pub const INSTRUCTION: c_int = REG_RIP;
    /// Where XMM0 lies in the saved floating-point state, which is an `fxsave` image.
    pub const XMM0: usize = 160;
}

#[cfg(target_arch = "x86")]
mod layout {
    use libc::*;
    pub const MODE: super::Mode = super::Mode::Bits32;
    pub const GENERAL: [c_int; 8] =
        [REG_EAX, REG_ECX, REG_EDX, REG_EBX, REG_ESP, REG_EBP, REG_ESI, REG_EDI];
    pub const INSTRUCTION: c_int = REG_EIP;
    /// Where XMM0 lies in the saved floating-point state: an `fsave` image, then an `fxsave` one.
    pub const XMM0: usize = 112 + 160;
}

pub use layout::MODE;

pub const ACCUMULATOR: u8 = 0;
pub const COUNTER: u8 = 1;
pub const STRING_SOURCE: u8 = 6;
pub const STRING_TARGET: u8 = 7;

const TRAP_FLAG: libc::greg_t = 1 << 8;
const DIRECTION_FLAG: libc::greg_t = 1 << 10;

/// The context that the kernel passed to a signal handler. Changes take effect on return.
pub struct Registers(*mut libc::ucontext_t);

impl Registers {
    /// # Safety
    /// `context` is the third argument of the signal handler that is running.
    pub unsafe fn new(context: *mut c_void) -> Self {
        Self(context.cast())
    }

    fn read(&self, slot: c_int) -> libc::greg_t {
        // SAFETY: the context is live. No reference is made, since libc's type is longer than it.
        unsafe { (*self.0).uc_mcontext.gregs[slot as usize] }
    }

    fn write(&mut self, slot: c_int, value: libc::greg_t) {
        // SAFETY: as in `read`.
        unsafe { (*self.0).uc_mcontext.gregs[slot as usize] = value };
    }

    pub fn get(&self, register: u8) -> usize {
        self.read(layout::GENERAL[usize::from(register)]) as usize
    }

    pub fn set(&mut self, register: u8, value: usize) {
        self.write(layout::GENERAL[usize::from(register)], value as libc::greg_t);
    }

    pub fn add(&mut self, register: u8, amount: isize) {
        self.set(register, self.get(register).wrapping_add_signed(amount));
    }

    pub fn vector(&self, register: u8) -> [u8; 16] {
        // SAFETY: the kernel saved all XMM registers there, and the decoder names only real ones.
        unsafe {
            let state = (*self.0).uc_mcontext.fpregs.cast::<u8>();
            state.add(layout::XMM0 + 16 * usize::from(register)).cast::<[u8; 16]>().read()
        }
    }

    pub fn instruction(&self) -> usize {
        self.read(layout::INSTRUCTION) as usize
    }

    /// The bytes of the interrupted instruction, each read only when asked for.
    ///
    /// # Safety
    /// The caller takes none past the instruction's end.
    pub unsafe fn code(&self) -> impl Iterator<Item = u8> + use<> {
        let start = std::ptr::with_exposed_provenance::<u8>(self.instruction());
        // SAFETY: the CPU has just fetched these bytes.
        (0..).map(move |offset| unsafe { start.add(offset).read() })
    }

    pub fn skip(&mut self, length: u8) {
        self.write(layout::INSTRUCTION, self.read(layout::INSTRUCTION).wrapping_add(length.into()));
    }

    pub fn strings_descend(&self) -> bool {
        self.read(libc::REG_EFL) & DIRECTION_FLAG != 0
    }

    pub fn set_single_step(&mut self, on: bool) {
        let others = self.read(libc::REG_EFL) & !TRAP_FLAG;
        self.write(libc::REG_EFL, if on { others | TRAP_FLAG } else { others });
    }

    pub fn signal_mask(&self) -> u64 {
        // SAFETY: the kernel's mask is the first 8 bytes of libc's.
        unsafe { (&raw const (*self.0).uc_sigmask).cast::<u64>().read_unaligned() }
    }

    pub fn set_signal_mask(&mut self, mask: u64) {
        // SAFETY: as in `signal_mask`.
        unsafe { (&raw mut (*self.0).uc_sigmask).cast::<u64>().write_unaligned(mask) };
    }
}
