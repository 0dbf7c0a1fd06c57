//! Memory keys (the MPT) and their page lists (the MTT).

use gilboa_sim_engine::{Access, Family, Place, Region, WindowKind};

use super::Card;
use super::capabilities::KEY_ENTRY_SIZE;
use super::command::Status;
use crate::layout::{Field, Layout};
use crate::memory::{PAGE_SHIFT, View};

/// Where INIT_HCA puts the two tables.
const KEY_TABLE: usize = 0xf0;
const TRANSLATION_TABLE: usize = 0x100;

const OWNER: Field = Field::byte(0x00);
const DRIVER_OWNS: u32 = 0xf0;
const IS_REGION: Field = Field::bits(0x00, 8, 1);
const IS_PHYSICAL: Field = Field::bits(0x00, 9, 1);
const RIGHTS: [(u32, Access); 5] = [
    (11, Access::LOCAL_WRITE),
    (12, Access::REMOTE_READ),
    (13, Access::REMOTE_WRITE),
    (14, Access::REMOTE_ATOMIC),
    (15, Access::MW_BIND),
];
const MTHCA_LOG_PAGES: Field = Field::bits(0x04, 0, 5);
const CONNECTX_BOUND_TO_QP: Field = Field::bits(0x04, 7, 1);
const KEY: Field = Field::word(0x08);
const PD: Field = Field::number(0x0c);
const START: usize = 0x10;
const LENGTH: usize = 0x18;
const TRANSLATIONS: usize = 0x2c;
const CONNECTX_PAGE_SHIFT: Field = Field::bits(0x38, 0, 6);

/// An entry that the card owns.
pub struct Key {
    /// As WQEs carry it.
    pub value: u32,
    /// Nothing for a window.
    pub region: Option<Region>,
    entry: Vec<u8>,
}

impl Card<'_> {
    pub(super) fn add_key(&mut self, index: u32, entry: &[u8]) -> Result<(), Status> {
        if self.state.keys.contains_key(&index) {
            return Err(Status::BadResourceState);
        }
        let rotation = if self.profile.family == Family::Tavor { 0 } else { 8 };
        let (value, pd) = (entry.field(KEY).rotate_left(rotation), entry.field(PD));
        let region = entry.flag(IS_REGION).then(|| Region {
            key: value,
            pd,
            start: entry.long(START),
            length: entry.long(LENGTH),
            access: RIGHTS
                .into_iter()
                .filter(|&(bit, _)| entry.flag(Field::bits(0, bit, 1)))
                .map(|(_, right)| right)
                .collect(),
            place: self.first_byte(entry),
        });
        let kind =
            if entry.flag(CONNECTX_BOUND_TO_QP) { WindowKind::Type2 } else { WindowKind::Type1 };
        match region {
            Some(region) => self.fabric.register(self.index, region)?,
            None => self.fabric.create_window(self.index, value, pd, kind)?,
        }
        self.state.released_keys.remove(&index);
        self.state
            .keys
            .insert(index, Key { value, region, entry: entry[..KEY_ENTRY_SIZE].to_vec() });
        Ok(())
    }

    /// ConnectX leaves the entry in context memory, where its driver changes it to reregister.
    pub(super) fn remove_key(&mut self, index: u32) -> Result<(), Status> {
        let key = self.state.keys.get(&index).ok_or(Status::BadResourceState)?;
        let mut entry = key.entry.clone();
        self.fabric.deregister(self.index, key.value)?;
        self.state.keys.remove(&index);
        if self.profile.family == Family::ConnectX {
            entry.set(OWNER, DRIVER_OWNS);
            self.deposit(self.key_entry(index), &entry)?;
            self.state.released_keys.insert(index);
        }
        Ok(())
    }

    /// Takes back the entries that the driver has changed in place and marked as the card's.
    pub(super) fn adopt_rewritten_keys(&mut self) -> Result<(), Status> {
        for index in self.state.released_keys.clone() {
            match self.fetch(self.key_entry(index), KEY_ENTRY_SIZE) {
                Ok(entry) if entry.field(OWNER) == DRIVER_OWNS => {}
                Ok(entry) if entry.flag(IS_REGION) => self.add_key(index, &entry)?,
                // The driver has freed that part of the table.
                _ => drop(self.state.released_keys.remove(&index)),
            }
        }
        Ok(())
    }

    /// WRITE_MTT, by which Tavor's driver reaches the card's own memory. The list starts with the
    /// address, in an entry of 16 bytes.
    pub(super) fn write_translations(&mut self, list: &[u8], entries: u32) -> Result<(), Status> {
        let addresses = (0..).map(|index: u64| list.long(0).wrapping_add(8 * index));
        for (address, entry) in addresses.zip(list[16..].chunks(8).take(entries as usize)) {
            if self.profile.family == Family::Tavor {
                self.reach().own(address).map_err(|_| Status::InternalError)?;
            }
            self.deposit(self.in_context_memory(address), entry)?;
        }
        Ok(())
    }

    /// The start of a ConnectX queue's buffer. At `offset` its context has the log of the page
    /// size in units of 4 KiB, then the place of the page list in 40 bits.
    pub(super) fn queue_buffer(&self, context: &[u8], offset: usize) -> Place {
        let shift = context.field(Field::bits(offset, 24, 5)) + PAGE_SHIFT;
        self.pages(context.long(offset) & ((1 << 40) - 1), shift).at(self.index, 0)
    }

    fn first_byte(&self, entry: &[u8]) -> Place {
        let start = entry.long(START);
        if entry.flag(IS_PHYSICAL) {
            return self.physical(start);
        }
        let shift = match self.profile.family {
            Family::Tavor | Family::Arbel => entry.field(MTHCA_LOG_PAGES) + PAGE_SHIFT,
            Family::ConnectX => entry.field(CONNECTX_PAGE_SHIFT),
        };
        self.pages(entry.long(TRANSLATIONS), shift).at(self.index, start % (1 << shift))
    }

    /// ConnectX counts from the start of the MTT; the others give context addresses.
    fn pages(&self, list: u64, shift: u32) -> View {
        let base = if self.profile.family == Family::ConnectX {
            self.state.setup.long(TRANSLATION_TABLE)
        } else {
            0
        };
        View::Pages { table: base.wrapping_add(list), shift }
    }

    fn key_entry(&self, index: u32) -> Place {
        self.in_context_memory(self.state.setup.long(KEY_TABLE))
            .plus(u64::from(index) * KEY_ENTRY_SIZE as u64)
    }
}
