//! Completes the instruction that touched a protected page, and tells the fabric what it did.
//!
//! A page never gets its access back for this, so another thread cannot slip a store past us.
//! A plain move is carried out here. Any other instruction runs for a single step with its base
//! register aimed at scratch memory, which then shows what it wrote.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::{process, ptr};

use gilboa_sim_wire::instruction::{self, Access, Source};
use gilboa_sim_wire::{Bytes, Call, PageKind};

use crate::pages::{self, Page};
use crate::registers::{ACCUMULATOR, COUNTER, MODE, Registers, STRING_SOURCE, STRING_TARGET};
use crate::system::{self, PAGE};
use crate::{channel, signals};

const LINE: usize = Bytes::CAPACITY;
/// The line that faulted and both neighbours: no access is longer than a line.
const WINDOW: usize = 3 * LINE;
/// Fills scratch memory that stands for registers, so that a stored zero shows too.
const UNWRITTEN: [u8; 4] = [0xa7, 0x5c, 0xe9, 0x3b];

/// Ascending stores to one BlueFlame line, gathered as the CPU's write-combining buffer does.
#[derive(Clone, Copy)]
struct Combined {
    file: u64,
    address: usize,
    bytes: Bytes,
}

#[derive(Clone, Copy)]
struct Step {
    page: Page,
    /// The address that the first byte of scratch memory stands for.
    window: usize,
    base: u8,
    shift: isize,
    signal_mask: u64,
}

#[repr(align(64))]
struct Scratch {
    after: [u8; WINDOW],
    before: [u8; WINDOW],
}

thread_local! {
    /// Where the last instruction that faulted is, which tells the fabric whose doorbell it gets.
    static CODE: Cell<u64> = const { Cell::new(0) };
    static COMBINED: Cell<Option<Combined>> = const { Cell::new(None) };
    static STEP: Cell<Option<Step>> = const { Cell::new(None) };
    static SCRATCH: RefCell<Scratch> =
        const { RefCell::new(Scratch { after: [0; WINDOW], before: [0; WINDOW] }) };
}

/// Handles a refused access to `address`. Returns whether it was ours.
pub fn on_fault(address: usize, registers: &mut Registers) -> bool {
    match pages::get(address) {
        Page::Foreign => return false,
        Page::Released => pages::set(address, Page::Foreign),
        // A forked child has its own copy of the page, which no card reads.
        Page::Watched { owner } if owner != process::id() => {
            pages::unwatch(address & !(PAGE - 1), PAGE)
        }
        page => complete(page, address, registers),
    }
    true
}

fn complete(page: Page, address: usize, registers: &mut Registers) {
    CODE.set(registers.instruction() as u64);
    // SAFETY: the decoder stops at the instruction's end.
    let Some(instruction) = instruction::decode(unsafe { registers.code() }, MODE) else {
        system::die("cannot decode an instruction that touched the simulated card's memory");
    };
    match instruction.access {
        Access::Store { target, width, source } => {
            let value = value_of(source, width.into(), registers);
            store(page, target.address(|register| registers.get(register)), &value[..width.into()]);
        }
        Access::Load { width, register, swapped, .. } => {
            let mut value = [0; size_of::<usize>()];
            let loaded = &mut value[..width.into()];
            load(page, address, loaded);
            if swapped {
                loaded.reverse();
            }
            registers.set(register, usize::from_le_bytes(value));
        }
        Access::String { width, copies, repeats } => {
            store_string_element(page, width.into(), copies, registers);
            if repeats {
                registers.add(COUNTER, -1);
                if registers.get(COUNTER) != 0 {
                    return;
                }
            }
        }
        Access::Other { base } => return begin_step(page, address, base, registers),
    }
    registers.skip(instruction.length);
    while COMBINED.get().is_some() && run_ahead(page, registers).is_some() {}
}

/// Carries out the next instruction if it belongs to a copy into `page`, which spares a BlueFlame
/// line all its faults but the first.
fn run_ahead(page: Page, registers: &mut Registers) -> Option<()> {
    let left_in_page = PAGE - registers.instruction() % PAGE;
    // SAFETY: the instruction before ended in this page, or else this one is about to be fetched.
    let instruction = instruction::decode(unsafe { registers.code() }.take(left_in_page), MODE)?;
    match instruction.access {
        Access::Store { target, width, source } => {
            let address = target.address(|register| registers.get(register));
            (pages::get(address) == page).then_some(())?;
            store(page, address, &value_of(source, width.into(), registers)[..width.into()]);
        }
        Access::Load { origin, width, register, swapped: false } => {
            let address = origin.address(|register| registers.get(register));
            (!matches!(pages::get(address), Page::Card { .. })).then_some(())?;
            let mut value = [0; size_of::<usize>()];
            // SAFETY: the program is about to read just this, and would crash if it could not.
            unsafe {
                value.as_mut_ptr().copy_from(ptr::with_exposed_provenance(address), width.into())
            };
            registers.set(register, usize::from_le_bytes(value));
        }
        _ => return None,
    }
    registers.skip(instruction.length);
    Some(())
}

fn value_of(source: Source, width: usize, registers: &Registers) -> [u8; 16] {
    let general = |register| registers.get(register) as u128;
    let value = match source {
        Source::Register(register) => general(register),
        Source::Swapped(register) => general(register).swap_bytes() >> (128 - 8 * width),
        Source::HighByte(register) => general(register) >> 8,
        Source::Immediate(value) => value as u128,
        Source::Vector(register, start) => {
            u128::from_le_bytes(registers.vector(register)) >> (8 * start)
        }
    };
    value.to_le_bytes()
}

fn store_string_element(page: Page, width: usize, copies: bool, registers: &mut Registers) {
    let stride = if registers.strings_descend() { -(width as isize) } else { width as isize };
    let mut value = registers.get(ACCUMULATOR).to_le_bytes();
    if copies {
        system::peek(registers.get(STRING_SOURCE), &mut value[..width]);
        registers.add(STRING_SOURCE, stride);
    }
    store(page, registers.get(STRING_TARGET), &value[..width]);
    registers.add(STRING_TARGET, stride);
}

/// What an instruction would read at `address`.
fn load(page: Page, address: usize, buffer: &mut [u8]) {
    let mut repeat = |pattern: &[u8]| {
        for (offset, byte) in buffer.iter_mut().enumerate() {
            *byte = pattern[(address + offset) % pattern.len()];
        }
    };
    match page {
        Page::Card { file, kind: PageKind::Clock } => {
            repeat(&channel::call(&Call::Clock { file }).max(0).to_be_bytes());
        }
        Page::Card { .. } => repeat(&UNWRITTEN),
        _ => {
            for (index, line) in buffer.chunks_mut(LINE).enumerate() {
                system::peek(address + index * LINE, line);
            }
        }
    }
}

fn store(page: Page, address: usize, data: &[u8]) {
    if let Page::Card { file, kind: PageKind::BlueFlame } = page {
        return combine(file, address, data);
    }
    flush_combined_stores();
    let bytes = Bytes::new(data);
    match page {
        Page::Card { kind: PageKind::Clock, .. } => system::die("store to the card's clock page"),
        Page::Card { file, kind } => ring(file, kind, address, bytes),
        _ if channel::call(&Call::Store { address: address as u64, bytes }) == 0 => {}
        _ => system::die("--strict cannot write this program's rings through /proc/PID/mem"),
    }
}

fn ring(file: u64, kind: PageKind, address: usize, bytes: Bytes) {
    channel::call(&Call::Doorbell {
        file,
        page: kind as u64,
        offset: (address % PAGE) as u64,
        code: CODE.get(),
        bytes,
    });
}

fn combine(file: u64, address: usize, data: &[u8]) {
    let continues = |open: &Combined| {
        open.address + open.bytes.len() == address && open.bytes.len() + data.len() <= LINE
    };
    let mut open = COMBINED.get().filter(continues).unwrap_or_else(|| {
        flush_combined_stores();
        Combined { file, address, bytes: Bytes::EMPTY }
    });
    open.bytes.extend(data);
    COMBINED.set(Some(open));
    if (address + data.len()).is_multiple_of(LINE) {
        flush_combined_stores();
    }
}

/// Hands over this thread's unfinished BlueFlame line, before anything that it does later.
pub fn flush_combined_stores() {
    if let Some(Combined { file, address, bytes }) = COMBINED.take() {
        ring(file, PageKind::BlueFlame, address, bytes);
    }
}

fn begin_step(page: Page, address: usize, base: u8, registers: &mut Registers) {
    let window = address / LINE * LINE - LINE;
    let scratch = SCRATCH.with_borrow_mut(|scratch| {
        load(page, window, &mut scratch.before);
        scratch.after = scratch.before;
        scratch.after.as_mut_ptr().expose_provenance()
    });
    let shift = scratch.wrapping_sub(window) as isize;
    STEP.set(Some(Step { page, window, base, shift, signal_mask: registers.signal_mask() }));
    registers.add(base, shift);
    registers.set_signal_mask(!signals::FAULTS);
    registers.set_single_step(true);
}

/// Handles a trap. Returns whether it ended a step of ours.
pub fn on_trap(registers: &mut Registers) -> bool {
    let Some(step) = STEP.take() else { return false };
    registers.add(step.base, step.shift.wrapping_neg());
    registers.set_signal_mask(step.signal_mask);
    registers.set_single_step(false);
    let unit = if matches!(step.page, Page::Card { .. }) { UNWRITTEN.len() } else { 1 };
    SCRATCH.with_borrow(|scratch| {
        if let Some(changed) = scratch.changed(unit) {
            store(step.page, step.window + changed.start, &scratch.after[changed]);
        }
    });
    true
}

impl Scratch {
    /// The smallest range of whole units that holds every change.
    fn changed(&self, unit: usize) -> Option<Range<usize>> {
        let differs = |&offset: &usize| self.before[offset] != self.after[offset];
        let (first, last) = ((0..WINDOW).find(differs)?, (0..WINDOW).rfind(differs)?);
        Some(first / unit * unit..(last + 1).next_multiple_of(unit))
    }
}
