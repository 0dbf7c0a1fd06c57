//! The command register, and the table from opcode to action.

use gilboa_sim_engine::{Error, Family, Unreachable};

use super::qp::Transition;
use super::{Card, capabilities};
use crate::layout::{Field, Layout};
use crate::memory::{PAGE, PAGE_SHIFT};

/// The seven words of the command register.
pub const REGISTER_SIZE: usize = 28;
const INPUT: usize = 0x00;
const INPUT_MODIFIER: Field = Field::word(0x08);
const OUTPUT: usize = 0x0c;
const TOKEN: Field = Field::half(0x14);
const OPCODE: Field = Field::bits(0x18, 0, 12);
const OPCODE_MODIFIER: Field = Field::bits(0x18, 12, 4);
const WANTS_EVENT: Field = Field::bits(0x18, 22, 1);
const GO: Field = Field::bits(0x18, 23, 1);
const STATUS: Field = Field::byte(0x18);

/// The size of a mailbox, and of the answer to a query.
pub const MAILBOX_SIZE: usize = 4096;
pub const ANSWER_SIZE: usize = 256;
const SETUP_SIZE: usize = 512;

/// Why a command failed, with the code that the drivers turn into an errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    InternalError = 0x01,
    BadOpcode = 0x02,
    BadParameter = 0x03,
    BadSystemState = 0x04,
    BadResource = 0x05,
    OverLimit = 0x08,
    BadResourceState = 0x09,
    BadQpState = 0x10,
    RegionBound = 0x21,
    NoAttachedMemory = 0x22,
    BadSize = 0x40,
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Unknown(_) => Self::BadResource,
            Error::Exists(_) => Self::BadResourceState,
            Error::Invalid(_) | Error::Memory(_) => Self::BadParameter,
            Error::Transition => Self::BadQpState,
            Error::WindowBound => Self::RegionBound,
            Error::TooSmall => Self::BadSize,
            Error::Full(_) => Self::OverLimit,
        }
    }
}

impl From<Unreachable> for Status {
    fn from(_: Unreachable) -> Self {
        Self::BadParameter
    }
}

/// What a command gives back.
pub enum Answer {
    Nothing,
    /// A number, in place of the output parameter.
    Immediate(u64),
    /// Bytes for the mailbox that the output parameter names.
    Mailbox(Vec<u8>),
}

/// The parameters of a command.
#[derive(Clone, Copy)]
struct Command {
    opcode: u32,
    variant: u32,
    /// A number, or the bus address of a mailbox.
    input: u64,
    /// Mostly the number of the object concerned.
    modifier: u32,
}

impl Card<'_> {
    /// Runs the command in the register, if its last word has just been written.
    pub(super) fn run_command_if_ready(&mut self) {
        let register = self.state.command;
        if !register.flag(GO) {
            return;
        }
        let command = Command {
            opcode: register.field(OPCODE),
            variant: register.field(OPCODE_MODIFIER),
            input: register.long(INPUT),
            modifier: register.field(INPUT_MODIFIER),
        };
        let output = register.long(OUTPUT);
        let outcome = self.run(command).and_then(|answer| match answer {
            Answer::Nothing => Ok(output),
            Answer::Immediate(value) => Ok(value),
            Answer::Mailbox(bytes) => {
                Ok(self.deposit(self.physical(output), &bytes).map(|()| output)?)
            }
        });
        let (status, output) =
            outcome.map_or_else(|status| (status as u32, output), |output| (0, output));
        // ConnectX's toggle bit stays as it was written, which is how the card echoes it.
        self.state.command.set_all(&[(GO, 0), (STATUS, status)]);
        self.state.command.set_long(OUTPUT, output);
        if register.flag(WANTS_EVENT) {
            self.announce_command(register.field(TOKEN), status, output);
        }
    }

    fn run(&mut self, command: Command) -> Result<Answer, Status> {
        use opcode::*;
        let Command { opcode, variant, input, modifier } = command;
        let (family, number) = (self.profile.family, modifier & 0xff_ffff);
        let mailbox = |card: &mut Self| card.fetch(card.physical(input), MAILBOX_SIZE);
        let answer = |bytes| Ok(Answer::Mailbox(bytes));
        let is_setup = matches!(opcode, SYS_EN..=QUERY_ADAPTER | INIT_HCA | MOD_STAT_CFG | QUERY_PORT | RUN_FW..);
        if self.state.setup.is_empty() && !is_setup {
            return Err(Status::BadSystemState);
        }
        match opcode {
            QUERY_FW => return answer(capabilities::firmware(&self.profile)),
            QUERY_DEV_LIM => return answer(capabilities::device(&self.profile)),
            QUERY_ADAPTER => return answer(capabilities::adapter(&self.profile)),
            QUERY_DDR if family == Family::Tavor => return answer(capabilities::attached_memory()),
            QUERY_PORT if family == Family::ConnectX => {
                return answer(capabilities::port(&self.profile));
            }
            QUERY_HCA => return answer(capabilities::running(&self.profile, &self.state.setup)),
            // The model keeps no diagnostic counters.
            DIAG_RPRT => return answer(vec![0; MAILBOX_SIZE]),
            ENABLE_LAM => return Err(Status::NoAttachedMemory),
            // The pages that the card wants for its own bookkeeping.
            SET_ICM_SIZE => return Ok(Answer::Immediate(1)),
            MAD_IFC => {
                return mailbox(self)
                    .map(|mad| self.answer_mad(modifier as u8, &mad))?
                    .map(Answer::Mailbox);
            }
            QUERY_QP => return self.query_qp(number).map(Answer::Mailbox),
            QUERY_SRQ => return self.query_srq(number).map(Answer::Mailbox),
            READ_MGM => return answer(self.read_group(modifier)),
            MGID_HASH => {
                return Ok(Answer::Immediate(
                    mailbox(self).map(|gid| self.hash_group(&gid))?.into(),
                ));
            }

            // The model needs no firmware image, and its ports are up and managed from the start.
            SYS_EN | SYS_DIS | MAP_FA | UNMAP_FA | RUN_FW | MAP_ICM_AUX | UNMAP_ICM_AUX
            | MOD_STAT_CFG | INIT_PORT | CLOSE_PORT | SET_PORT | CONF_SPECIAL_QP | NOP => {}
            INIT_HCA => self.state.setup = mailbox(self)?[..SETUP_SIZE].to_vec(),
            CLOSE_HCA => self.state.setup.clear(),
            MAP_ICM => mailbox(self).map(|list| self.map_context_memory(&list, modifier))??,
            UNMAP_ICM => (0..u64::from(modifier))
                .for_each(|page| self.reach().release(input.wrapping_add(page * PAGE))),

            SW2HW_MPT => mailbox(self).map(|entry| self.add_key(modifier, &entry))??,
            HW2SW_MPT => self.remove_key(modifier)?,
            WRITE_MTT => mailbox(self).map(|list| self.write_translations(&list, modifier))??,
            SYNC_TPT => self.adopt_rewritten_keys()?,

            SW2HW_EQ => mailbox(self).map(|context| self.add_eq(number, &context))??,
            HW2SW_EQ => self.remove_eq(number)?,
            MAP_EQ => self.route_events(input, (modifier >> 31 == 0).then_some(number)),
            SW2HW_CQ => mailbox(self).map(|context| self.add_cq(number, &context))??,
            HW2SW_CQ => self.remove_cq(number)?,
            // Moderation only delays events, which the model may deliver at once.
            MODIFY_CQ if family == Family::ConnectX && variant == 1 => {}
            MODIFY_CQ => mailbox(self).map(|context| self.resize_cq(number, &context))??,
            SW2HW_SRQ => mailbox(self).map(|context| self.add_srq(number, &context))??,
            HW2SW_SRQ => self.remove_srq(number)?,
            ARM_SRQ => self.fabric.arm_srq(self.index, number, input as u32)?,

            TO_RESET_QP => self.reset_qp(number)?,
            WRITE_MGM => mailbox(self).map(|entry| self.write_group(modifier, &entry))??,
            _ => {
                let transition = transition(opcode, modifier).ok_or(Status::BadOpcode)?;
                mailbox(self).map(|request| self.modify_qp(number, transition, &request))??;
            }
        }
        Ok(Answer::Nothing)
    }

    /// Each entry of `list` is a context address, then a bus address with the log of its page count.
    fn map_context_memory(&mut self, list: &[u8], entries: u32) -> Result<(), Status> {
        const LARGEST_LOG: u64 = 20;
        for entry in list.chunks_exact(16).take(entries as usize) {
            let (address, physical, log) =
                (entry.long(0), entry.long(8) & !(PAGE - 1), entry.long(8) % PAGE);
            if log > LARGEST_LOG {
                return Err(Status::BadParameter);
            }
            for offset in (0..1 << log).map(|page: u64| page << PAGE_SHIFT) {
                self.reach().lend(address.wrapping_add(offset), physical.wrapping_add(offset));
            }
        }
        Ok(())
    }
}

fn transition(opcode: u32, modifier: u32) -> Option<Transition> {
    Some(match opcode {
        0x19 => Transition::ResetToInit,
        0x1a => Transition::InitToRtr,
        0x1b => Transition::RtrToRts,
        0x1c => Transition::RtsToRts,
        0x1d => Transition::SqeToRts,
        0x1e => Transition::ToError,
        0x1f => Transition::RtsToSqd { notify: modifier >> 31 != 0 },
        0x20 => Transition::SqdToRts,
        0x2d => Transition::InitToInit,
        0x38 => Transition::SqdToSqd,
        _ => return None,
    })
}

/// Both families number their commands alike. The names are those of `ib_mthca`, or else `mlx4_core`.
mod opcode {
    pub const SYS_EN: u32 = 0x01;
    pub const SYS_DIS: u32 = 0x02;
    pub const QUERY_DEV_LIM: u32 = 0x03;
    pub const QUERY_FW: u32 = 0x04;
    pub const QUERY_DDR: u32 = 0x05;
    pub const QUERY_ADAPTER: u32 = 0x06;
    pub const INIT_HCA: u32 = 0x07;
    pub const CLOSE_HCA: u32 = 0x08;
    pub const INIT_PORT: u32 = 0x09;
    pub const CLOSE_PORT: u32 = 0x0a;
    pub const QUERY_HCA: u32 = 0x0b;
    pub const SET_PORT: u32 = 0x0c;
    pub const SW2HW_MPT: u32 = 0x0d;
    pub const HW2SW_MPT: u32 = 0x0f;
    pub const WRITE_MTT: u32 = 0x11;
    pub const MAP_EQ: u32 = 0x12;
    pub const SW2HW_EQ: u32 = 0x13;
    pub const HW2SW_EQ: u32 = 0x14;
    pub const SW2HW_CQ: u32 = 0x16;
    pub const HW2SW_CQ: u32 = 0x17;
    pub const TO_RESET_QP: u32 = 0x21;
    pub const QUERY_QP: u32 = 0x22;
    pub const CONF_SPECIAL_QP: u32 = 0x23;
    pub const MAD_IFC: u32 = 0x24;
    pub const READ_MGM: u32 = 0x25;
    pub const WRITE_MGM: u32 = 0x26;
    pub const MGID_HASH: u32 = 0x27;
    pub const MODIFY_CQ: u32 = 0x2c;
    pub const SYNC_TPT: u32 = 0x2f;
    pub const DIAG_RPRT: u32 = 0x30;
    pub const NOP: u32 = 0x31;
    pub const MOD_STAT_CFG: u32 = 0x34;
    pub const SW2HW_SRQ: u32 = 0x35;
    pub const HW2SW_SRQ: u32 = 0x36;
    pub const QUERY_SRQ: u32 = 0x37;
    pub const ARM_SRQ: u32 = 0x40;
    pub const QUERY_PORT: u32 = 0x43;
    pub const RUN_FW: u32 = 0xff6;
    pub const ENABLE_LAM: u32 = 0xff8;
    pub const UNMAP_ICM: u32 = 0xff9;
    pub const MAP_ICM: u32 = 0xffa;
    pub const UNMAP_ICM_AUX: u32 = 0xffb;
    pub const MAP_ICM_AUX: u32 = 0xffc;
    pub const SET_ICM_SIZE: u32 = 0xffd;
    pub const UNMAP_FA: u32 = 0xffe;
    pub const MAP_FA: u32 = 0xfff;
}
