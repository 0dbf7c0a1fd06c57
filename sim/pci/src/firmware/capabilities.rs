//! What a card says about itself. The engine's profile gives the limits that users see; the sizes
//! of contexts and the numbers of reserved objects are plausible, not readings from real cards.

use gilboa_sim_engine::{Family, PCI_VENDOR, Profile};

use super::command::ANSWER_SIZE;
use super::register;
use crate::layout::{Field, Layout};
use crate::memory::{PAGE, PAGE_SHIFT};

/// Tavor's own memory, with its firmware at the top.
const DDR_SIZE: u64 = 256 << 20;
const TAVOR_FIRMWARE_SIZE: u64 = 8 << 20;
/// The bytes of an entry of the MPT.
pub const KEY_ENTRY_SIZE: usize = 64;
/// The code for a link of four lanes, and the mask of one or four.
pub const WIDTH_4X: u32 = 2;
pub const WIDTHS: u32 = 3;
/// The code for data VLs 0 to 7.
pub const EIGHT_LANES: u32 = 4;

/// The code that verbs and contexts give to the MTU of `profile`.
pub fn mtu_code(profile: &Profile) -> u32 {
    profile.mtu.ilog2() - 7
}

/// Tavor's limits are one less than the power of two that it reports.
fn log(limit: u32) -> u32 {
    limit.next_power_of_two().ilog2()
}

/// The answer to QUERY_FW.
pub fn firmware(profile: &Profile) -> Vec<u8> {
    const INTERFACE_REVISION: u32 = 3;
    const LOG_COMMANDS: u32 = 4;
    let [major, minor, sub_minor] = profile.firmware.map(u32::from);
    let mut answer = vec![0; ANSWER_SIZE];
    answer.set_all(&[
        // The pages that the firmware image needs.
        (Field::half(0x00), 1),
        (Field::half(0x02), major),
        (Field::half(0x04), sub_minor),
        (Field::half(0x06), minor),
        (Field::half(0x0a), INTERFACE_REVISION),
        (Field::byte(0x0f), LOG_COMMANDS),
        // The words in the error buffer.
        (Field::word(0x38), 1),
    ]);
    let addresses: &[_] = match profile.family {
        Family::Tavor => &[(0x20, DDR_SIZE - TAVOR_FIRMWARE_SIZE), (0x28, DDR_SIZE - 1)],
        Family::Arbel => &[
            (0x20, register::CLEAR_INTERRUPT),
            (0x40, register::ARBEL_EQ_ARM),
            (0x48, register::ARBEL_EQ_CONSUMER),
        ],
        Family::ConnectX => &[(0x20, register::CLEAR_INTERRUPT), (0x50, register::CLOCK)],
    };
    addresses.iter().for_each(|&(offset, address)| answer.set_long(offset, address));
    answer.set_long(0x30, register::ERROR_BUFFER);
    answer
}

/// The answer to QUERY_DDR. The memory is hidden: the card has no BAR 4.
pub fn attached_memory() -> Vec<u8> {
    let mut answer = vec![0; ANSWER_SIZE];
    answer.set_long(0x08, DDR_SIZE - 1);
    answer.set(Field::bits(0x10, 4, 1), 1);
    answer
}

/// The answer to QUERY_ADAPTER.
pub fn adapter(profile: &Profile) -> Vec<u8> {
    const BOARD_ID: usize = 0xf0;
    let mut answer = vec![0; ANSWER_SIZE];
    answer.set_all(&[
        (Field::word(0x00), PCI_VENDOR.into()),
        (Field::word(0x04), profile.pci_device.into()),
        (Field::word(0x08), profile.revision.into()),
    ]);
    answer.put(BOARD_ID, profile.board.as_bytes());
    answer[BOARD_ID..].chunks_mut(4).for_each(<[u8]>::reverse);
    answer
}

/// The answer to QUERY_PORT, which only ConnectX has.
pub fn port(profile: &Profile) -> Vec<u8> {
    const LINK_UP: u32 = 0x80;
    const INFINIBAND_ONLY: u32 = 0x01;
    let mut answer = vec![0; ANSWER_SIZE];
    answer.set_all(&[
        (Field::byte(0x00), LINK_UP | INFINIBAND_ONLY),
        (Field::byte(0x01), mtu_code(profile)),
        (Field::byte(0x06), WIDTHS),
        (Field::byte(0x07), log(profile.limits.gids) << 4 | log(profile.limits.pkeys)),
        // The logs of its VLANs and MACs.
        (Field::byte(0x0a), 0x77),
        (Field::byte(0x0b), EIGHT_LANES),
    ]);
    answer
}

/// The answer to QUERY_HCA: the input of INIT_HCA, with the clock's frequency in MHz.
pub fn running(profile: &Profile, setup: &[u8]) -> Vec<u8> {
    let mut answer = setup.to_vec();
    answer.set(Field::half(0x0c), profile.clock_khz / 1000);
    answer
}

/// The answer to QUERY_DEV_LIM, which ConnectX calls QUERY_DEV_CAP.
pub fn device(profile: &Profile) -> Vec<u8> {
    let limits = &profile.limits;
    let mut answer = vec![0; ANSWER_SIZE];
    answer.set_all(&[
        (Field::byte(0x10), log(limits.srq_wqes)),
        (Field::byte(0x11), log(limits.wqes)),
        (Field::byte(0x15), log(limits.srqs)),
        (Field::byte(0x19), log(limits.cqes)),
        (Field::byte(0x1b), log(limits.cqs)),
        (Field::byte(0x1d), log(limits.keys)),
        (Field::byte(0x29), log(limits.initiator_depth)),
        (Field::byte(0x2b), log(limits.responder_depth)),
        (Field::byte(0x35), ACK_DELAY),
        (Field::byte(0x36), mtu_code(profile) << 4 | WIDTHS),
        (Field::byte(0x37), EIGHT_LANES << 4 | u32::from(profile.ports)),
        (Field::byte(0x3b), log(limits.gids)),
        (Field::byte(0x3f), log(limits.pkeys)),
        (Field::byte(0x49), (u64::from(limits.uars) * PAGE).ilog2() - 20),
        (Field::byte(0x4b), PAGE_SHIFT),
        (Field::byte(0x51), limits.sges),
        (Field::half(0x52), limits.send_wqe_size),
        (Field::byte(0x55), limits.sges),
        (Field::half(0x56), limits.receive_wqe_size),
        (Field::byte(0x61), log(limits.group_members)),
        (Field::byte(0x63), log(limits.groups)),
        (Field::byte(0x65), log(limits.pds)),
        // The logs of the SRQs, CQs, translation entries and keys that the firmware keeps.
        (Field::byte(0x14), 6 << 4),
        (Field::byte(0x1a), 7),
        (Field::byte(0x20), 4 << 4),
        // Tavor's keys are their indices, and 0x100 must stay unused: it ends a scatter list (C6).
        (Field::byte(0x22), 9),
        // The UARs and PDs that it keeps.
        (Field::byte(0x48), 1 << 4),
        (Field::byte(0x64), 4 << 4),
    ]);
    // All the context memory that a driver could ask for.
    answer.set_long(0xa0, 1 << 40);
    let context_sizes = match profile.family {
        Family::Tavor | Family::Arbel => mthca_device(profile, &mut answer),
        Family::ConnectX => connectx_device(profile, &mut answer),
    };
    for (index, size) in context_sizes.into_iter().enumerate() {
        answer.set(Field::half(0x80 + 2 * index), size);
    }
    answer
}

const ACK_DELAY: u32 = 15;
const FEATURES: Field = Field::word(0x44);
/// RC, UC, UD and SRQs; P_Key and Q_Key counters; path migration, atomics, port checks, multicast.
const COMMON_FEATURES: u32 = 0b111 | 1 << 6 | 0b11 << 8 | 1 << 17 | 1 << 18 | 1 << 20 | 1 << 21;

fn mthca_device(profile: &Profile, answer: &mut [u8]) -> [u32; 10] {
    answer.set_all(&[
        // The logs of the QPs that the firmware keeps, of all QPs, of EQs, and of Tavor's AVs.
        (Field::byte(0x12), 10),
        (Field::byte(0x13), log(profile.limits.qps)),
        (Field::byte(0x1f), 6),
        (Field::byte(0x27), 15),
        // Static rates: the port's own, and the slowest.
        (Field::half(0x3c), 0b11),
        (FEATURES, COMMON_FEATURES),
    ]);
    // EEC, QPC, their extensions, EQC, CQC, SRQC, UAR scratch, MTT and MPT.
    [256, 256, 32, 32, 64, 64, 32, 32, 8, KEY_ENTRY_SIZE as u32]
}

fn connectx_device(profile: &Profile, answer: &mut [u8]) -> [u32; 10] {
    const XRC: u32 = 1 << 3;
    const IP_CHECKSUMS: u32 = 1 << 7;
    const WINDOWS: u32 = 1 << 16;
    /// Type 2B windows, local and remote invalidation, and fast registration.
    const KEY_FEATURES: u32 = 1 << 1 | 1 << 6 | 1 << 7 | 1 << 9 | 1 << 11;
    let only_if = |present: bool, bits: u32| if present { bits } else { 0 };
    let (has_clock, blueflame) = (profile.clock_khz != 0, profile.blueflame_size);
    answer.set_all(&[
        // The logs of the QPs that the firmware keeps, of all QPs, and of EQs.
        (Field::byte(0x12), 6),
        (Field::byte(0x13), 24),
        (Field::byte(0x1f), 9),
        (Field::byte(0x38), log(profile.limits.message)),
        // Static rates: none, and every code from 2.5 Gb/s up.
        (Field::half(0x3c), 0xff81),
        (Field::byte(0x3e), only_if(has_clock, 0x80)),
        (Field::bits(0x40, 30, 1), (profile.cqe_size == 64).into()),
        (FEATURES, COMMON_FEATURES | XRC | IP_CHECKSUMS | only_if(profile.windows, WINDOWS)),
        // The XRC domains that it keeps, and the log of all.
        (Field::half(0x66), 1 << 12 | 16),
        (Field::word(0x94), only_if(profile.windows, KEY_FEATURES)),
        // Whether programs may map the clock.
        (Field::byte(0xc1), only_if(has_clock, 0x80)),
    ]);
    if blueflame != 0 {
        answer.set_all(&[
            (Field::byte(0x4c), 0x80),
            (Field::byte(0x4d), log(blueflame)),
            (Field::byte(0x4e), PAGE_SHIFT - log(blueflame)),
            (Field::byte(0x4f), log(profile.limits.uars)),
        ]);
    }
    // RDMARC, QPC, its two extensions, EQC, CQC, SRQC, cMPT, MTT and dMPT.
    [32, 256, 128, 64, 64, 64, 64, 64, 8, KEY_ENTRY_SIZE as u32]
}
