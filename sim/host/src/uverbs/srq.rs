//! Shared receive queues.

use std::sync::Arc;

use gilboa_sim_engine::{Buffer, Family, Ring, SrqContext, XrcSrq};
use gilboa_sim_wire::control;
use gilboa_uverbs_abi::*;
use zerocopy::IntoBytes;

use super::Session;
use super::objects::{Detail, Hold, Kind, Object};
use super::query::SEGMENT;
use crate::errno::*;

impl Session<'_> {
    pub(super) fn create_srq(&mut self, command: CreateSrq) -> Result<CreateSrqResp> {
        let CreateSrq { user_handle, pd_handle, max_wr, max_sge, .. } = command;
        self.create_typed_srq(CreateXsrq {
            user_handle,
            pd_handle,
            max_wr,
            max_sge,
            ..Default::default()
        })
    }

    pub(super) fn create_typed_srq(&mut self, command: CreateXsrq) -> Result<CreateSrqResp> {
        let mut holds = Vec::new();
        let is_xrc = command.srq_type == srq_type::XRC;
        let mut xrc = None;
        if is_xrc {
            let xrcd =
                self.depend_on(Kind::Xrcd, command.xrcd_handle, &mut holds).map_err(|_| EINVAL)?;
            xrc =
                Some(XrcSrq { xrcd, cq: self.depend_on(Kind::Cq, command.cq_handle, &mut holds)? });
        }
        let pd = self.depend_on(Kind::Pd, command.pd_handle, &mut holds)?;
        require(is_xrc || command.srq_type == srq_type::BASIC, EOPNOTSUPP)?;
        let (buffer, ring) = self.lay_out_srq(command.max_wr, command.max_sge, &mut holds)?;

        let mut object = Object::leasing(Kind::Srq, self.device().srqns.take()?, holds);
        let (number, max_wr, max_sge) = (object.number, ring.entries - 1, command.max_sge);
        (object.user_handle, object.detail) =
            (command.user_handle, Detail::Srq { is_xrc, max_wr, max_sge });
        self.note_ring(&mut object, control::Ring::SHARED_RECEIVE, buffer, ring);
        self.driver_reply(number.as_bytes())?;
        let context = SrqContext { uar: self.uar(), pd, buffer, ring, xrc };
        self.kernel.fabric.create_srq(self.context.card, number, context)?;
        Ok(CreateSrqResp {
            srq_handle: self.commit(object),
            max_wr,
            max_sge,
            srqn: if is_xrc { number } else { 0 },
        })
    }

    fn lay_out_srq(
        &mut self,
        max_wr: u32,
        max_sge: u32,
        holds: &mut Vec<Hold>,
    ) -> Result<(Buffer, Ring)> {
        let limits = self.kernel.describe_device_limits(self.card());
        require(max_wr <= limits.max_srq_wr && max_sge <= limits.max_srq_sge, EINVAL)?;
        let entries = if self.family() == Family::Tavor {
            max_wr + 1
        } else {
            (max_wr + 1).next_power_of_two()
        };
        let stride =
            (SEGMENT * (1 + max_sge)).next_power_of_two().max(if self.is_mlx4() { 32 } else { 64 });
        let (buffer, record) = if self.is_mlx4() {
            let part: mlx4::CreateSrq = self.request.driver_part()?;
            holds.push(Arc::new(self.pin(part.buf_addr, (entries * stride).into(), false)?));
            (
                Buffer::At(self.caller.place(part.buf_addr)),
                Some(self.map_record(part.db_addr, holds)?),
            )
        } else {
            let part: mthca::CreateSrq = self.request.driver_part()?;
            (Buffer::Keyed(part.lkey), self.map_table_record(part.db_index, part.db_page)?)
        };
        Ok((buffer, Ring { offset: 0, entries, stride, record }))
    }

    /// An SRQ's number and sizes.
    fn srq(&mut self, handle: u32) -> Result<(u32, QuerySrqResp)> {
        match *self.object(Kind::Srq, handle)? {
            Object { number, detail: Detail::Srq { max_wr, max_sge, .. }, .. } => {
                Ok((number, QuerySrqResp { max_wr, max_sge, ..Default::default() }))
            }
            _ => Err(EIO),
        }
    }

    pub(super) fn modify_srq(&mut self, command: ModifySrq) -> Result<()> {
        let (number, sizes) = self.srq(command.srq_handle)?;
        require(command.attr_mask & srq_attr_mask::MAX_WR == 0, EINVAL)?;
        if command.attr_mask & srq_attr_mask::LIMIT != 0 {
            // On Tavor, the driver counts the spare WQE here.
            require(
                command.srq_limit <= sizes.max_wr + u32::from(self.family() == Family::Tavor),
                EINVAL,
            )?;
            self.kernel.fabric.arm_srq(self.context.card, number, command.srq_limit)?;
        }
        Ok(())
    }

    pub(super) fn query_srq(&mut self, command: QuerySrq) -> Result<QuerySrqResp> {
        let (number, sizes) = self.srq(command.srq_handle)?;
        Ok(QuerySrqResp { srq_limit: self.kernel.fabric.srq_limit(self.card(), number)?, ..sizes })
    }

    pub(super) fn destroy_srq(&mut self, command: DestroySrq) -> Result<DestroySrqResp> {
        Ok(DestroySrqResp {
            events_reported: self.destroy(Kind::Srq, command.srq_handle)?.async_events,
        })
    }
}
