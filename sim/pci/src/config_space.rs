//! A card's PCI configuration space.

use gilboa_sim_engine::{PCI_VENDOR, Profile};

use crate::layout::Layout;
use crate::memory::PAGE;

/// The bytes of configuration space.
pub const SIZE: usize = 256;
/// The size of BAR 0, which holds the registers. `ib_mthca` accepts no other.
pub const REGISTERS_SIZE: u64 = 1 << 20;
/// The MSI-X vectors of a card, which has no other interrupt.
pub const VECTORS: u32 = 16;

const CAPABILITY: usize = 0x40;
/// QEMU lays the MSI-X table and its pending bits over these parts of BAR 0.
const MSIX_TABLE: u32 = 0x7c000;
const MSIX_PENDING: u32 = 0x7d000;

/// The size of BAR 2: the doorbell pages, then as many BlueFlame pages.
pub fn pages_size(profile: &Profile) -> u64 {
    u64::from(profile.limits.uars) * PAGE * if profile.blueflame_size == 0 { 1 } else { 2 }
}

/// The registers, and which of their bits software can change.
pub struct ConfigSpace {
    values: [u8; SIZE],
    writable: [u8; SIZE],
}

impl ConfigSpace {
    /// The state at power-on.
    pub fn new(profile: &Profile) -> Self {
        const HAS_CAPABILITIES: u8 = 0x10;
        const INFINIBAND_CLASS: [u8; 3] = [0x00, 0x06, 0x0c];
        const WIDE: u8 = 0x04;
        const PREFETCHABLE: u8 = 0x08;
        const MSIX: u8 = 0x11;

        let identity = [PCI_VENDOR.to_le_bytes(), profile.pci_device.to_le_bytes()].concat();
        let mut values = [0; SIZE];
        values.put(0x00, &identity);
        values[0x06] = HAS_CAPABILITIES;
        values[0x08] = profile.revision;
        values.put(0x09, &INFINIBAND_CLASS);
        values[0x10] = WIDE;
        values[0x18] = WIDE | PREFETCHABLE;
        values.put(0x2c, &identity);
        values[0x34] = CAPABILITY as u8;
        values.put(CAPABILITY, &[MSIX, 0, VECTORS as u8 - 1, 0]);
        values.put(CAPABILITY + 4, &MSIX_TABLE.to_le_bytes());
        values.put(CAPABILITY + 8, &MSIX_PENDING.to_le_bytes());

        let mut writable = [0; SIZE];
        // Command; cache line size and latency; the two BARs; interrupt line; MSI-X enable and mask.
        writable.put(0x04, &[0x46, 0x05]);
        writable.put(0x0c, &[0xff, 0xff]);
        writable.put(0x10, &REGISTERS_SIZE.wrapping_neg().to_le_bytes());
        writable.put(0x18, &pages_size(profile).wrapping_neg().to_le_bytes());
        writable[0x3c] = 0xff;
        writable[CAPABILITY + 3] = 0xc0;
        Self { values, writable }
    }

    /// Fills `buffer` from `offset`; zeros past the end.
    pub fn read(&self, offset: usize, buffer: &mut [u8]) {
        for (index, byte) in buffer.iter_mut().enumerate() {
            *byte = self.values.get(offset + index).copied().unwrap_or(0);
        }
    }

    /// Takes the writable bits of `bytes`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let registers = self.values.iter_mut().zip(self.writable).skip(offset);
        for ((value, writable), byte) in registers.zip(bytes) {
            *value = *value & !writable | byte & writable;
        }
    }
}
