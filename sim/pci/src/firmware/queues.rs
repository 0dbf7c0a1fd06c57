//! The contexts of CQs and SRQs.

use gilboa_sim_engine::{Buffer, CqContext, Family, Record, Ring, SrqContext, XrcSrq};

use super::Card;
use super::command::{ANSWER_SIZE, Status};
use crate::layout::{Field, Layout};
use crate::memory::PAGE_SHIFT;

// EQ and CQ contexts have these in common.
pub const LOG_SIZE: Field = Field::bits(0x0c, 24, 5);
pub const CONNECTX_PAGES: usize = 0x18;
pub const MTHCA_KEY: Field = Field::word(0x1c);

impl Card<'_> {
    pub(super) fn add_cq(&mut self, number: u32, context: &[u8]) -> Result<(), Status> {
        const EQ: Field = Field::byte(0x17);
        const TIMESTAMPS: Field = Field::bits(0x00, 19, 1);
        /// In the input of INIT_HCA.
        const WIDE_ENTRIES: Field = Field::bits(0x58, 30, 1);
        let uar = context.field(Field::number(0x0c));
        let connectx = self.profile.family == Family::ConnectX;
        let records = match self.profile.family {
            Family::Tavor => [None; 2],
            Family::Arbel => {
                [0x34, 0x38].map(|at| Some(self.table_record(uar, context.field(Field::word(at)))))
            }
            Family::ConnectX => [0, 4]
                .map(|offset| Some(self.plain_record(context.long(0x38).wrapping_add(offset)))),
        };
        let cq = CqContext {
            uar,
            buffer: self.cq_buffer(context),
            entries: 1 << context.field(LOG_SIZE),
            entry_size: if connectx && self.state.setup.flag(WIDE_ENTRIES) { 64 } else { 32 },
            consumer_record: records[0],
            arm_record: records[1],
            timestamps: connectx && context.flag(TIMESTAMPS),
        };
        self.fabric.create_cq(self.index, number, cq)?;
        self.state.cqs.insert(number, context.field(EQ));
        Ok(())
    }

    pub(super) fn resize_cq(&mut self, number: u32, context: &[u8]) -> Result<(), Status> {
        Ok(self.fabric.resize_cq(
            self.index,
            number,
            self.cq_buffer(context),
            1 << context.field(LOG_SIZE),
        )?)
    }

    pub(super) fn remove_cq(&mut self, number: u32) -> Result<(), Status> {
        self.fabric.destroy_cq(self.index, number)?;
        self.state.cqs.remove(&number);
        Ok(())
    }

    fn cq_buffer(&self, context: &[u8]) -> Buffer {
        match self.profile.family {
            Family::Tavor | Family::Arbel => Buffer::Keyed(context.field(MTHCA_KEY)),
            Family::ConnectX => Buffer::At(self.queue_buffer(context, CONNECTX_PAGES)),
        }
    }

    pub(super) fn add_srq(&mut self, number: u32, context: &[u8]) -> Result<(), Status> {
        let ring = |log_stride: Field, record| Ring {
            offset: 0,
            entries: 1 << context.field(Field::bits(0x00, 24, 4)),
            stride: 16 << context.field(log_stride),
            record: Some(record),
        };
        let srq = match self.profile.family {
            Family::Tavor => SrqContext {
                uar: context.field(Field::number(0x10)),
                pd: context.field(Field::number(0x08)),
                buffer: Buffer::Keyed(context.field(Field::word(0x0c))),
                ring: Ring { stride: 16 * context.field(Field::byte(0x07)), ..Ring::default() },
                xrc: None,
            },
            Family::Arbel => {
                let uar = context.field(Field::number(0x0c));
                SrqContext {
                    uar,
                    pd: context.field(Field::number(0x18)),
                    buffer: Buffer::Keyed(context.field(Field::word(0x04))),
                    ring: ring(
                        Field::bits(0x0c, 29, 3),
                        self.table_record(uar, context.field(Field::word(0x08))),
                    ),
                    xrc: None,
                }
            }
            Family::ConnectX => {
                let xrc = XrcSrq {
                    xrcd: context.field(Field::half(0x06)),
                    cq: context.field(Field::number(0x08)),
                };
                SrqContext {
                    // It has no doorbell.
                    uar: 0,
                    pd: context.field(Field::number(0x18)),
                    buffer: Buffer::At(self.queue_buffer(context, 0x10)),
                    ring: ring(Field::bits(0x04, 24, 3), self.plain_record(context.long(0x28))),
                    // CQ 0 is the firmware's, and stands for none.
                    xrc: (xrc.cq != 0).then_some(xrc),
                }
            }
        };
        self.fabric.create_srq(self.index, number, srq)?;
        self.state.srqs.insert(number);
        Ok(())
    }

    /// The drivers read only the limit.
    pub(super) fn query_srq(&mut self, number: u32) -> Result<Vec<u8>, Status> {
        let limit = Field::half(if self.profile.family == Family::Tavor { 0x14 } else { 0x1c });
        let mut context = vec![0; ANSWER_SIZE];
        context.set(limit, self.fabric.srq_limit(self.index, number)?);
        Ok(context)
    }

    pub(super) fn remove_srq(&mut self, number: u32) -> Result<(), Status> {
        self.fabric.destroy_srq(self.index, number)?;
        self.state.srqs.remove(&number);
        Ok(())
    }

    /// One of Arbel's doorbell records, which each UAR has a table of in context memory.
    pub(super) fn table_record(&self, uar: u32, index: u32) -> Record {
        /// In the input of INIT_HCA.
        const LOG_TABLE_PAGES: Field = Field::bits(0x128, 16, 4);
        const TABLES: usize = 0x138;
        let table = u64::from(uar) << (self.state.setup.field(LOG_TABLE_PAGES) + PAGE_SHIFT);
        let place = self
            .in_context_memory(self.state.setup.long(TABLES))
            .plus(table + 8 * u64::from(index));
        Record { place, index }
    }

    /// One of ConnectX's doorbell records, which contexts name by bus address.
    pub(super) fn plain_record(&self, address: u64) -> Record {
        Record { place: self.physical(address), index: 0 }
    }
}
