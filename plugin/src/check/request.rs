//! A copy of a work request, kept until it completes.

use std::{fmt, slice};

use gilboa_ibverbs::*;

use super::names;

/// More than any card takes. A longer list is not read: its length may be garbage.
const MOST_SGES: usize = 64;

#[derive(Clone, Default)]
pub(super) struct Request {
    pub(super) id: u64,
    /// None for a receive.
    pub(super) opcode: Option<ibv_wr_opcode>,
    pub(super) flags: u32,
    /// As the program gave it; `sges` is empty if that made no sense.
    pub(super) sge_count: i64,
    pub(super) sges: Vec<ibv_sge>,
    /// The remote address and key.
    pub(super) remote: Option<(u64, u32)>,
    pub(super) datagram: Option<Datagram>,
    pub(super) remote_srq: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Datagram {
    pub(super) qp: u32,
    pub(super) qkey: u32,
}

impl Request {
    /// # Safety
    /// The request's list is null or as long as it says.
    pub(super) unsafe fn of_send(wr: &ibv_send_wr, transport: ibv_qp_type) -> Self {
        // SAFETY: every member of the union is plain data; the list is the caller's promise.
        unsafe {
            let ibv_send_wr_ud { remote_qpn: qp, remote_qkey: qkey, .. } = wr.wr.ud;
            let mut request = Self {
                id: wr.wr_id,
                opcode: Some(wr.opcode),
                flags: wr.send_flags,
                datagram: (transport == IBV_QPT_UD).then_some(Datagram { qp, qkey }),
                remote_srq: wr.remote_srqn,
                ..Self::default()
            };
            if request.is_atomic() {
                request.remote = Some((wr.wr.atomic.remote_addr, wr.wr.atomic.rkey));
            } else if request.remote_right().is_some() {
                request.remote = Some((wr.wr.rdma.remote_addr, wr.wr.rdma.rkey));
            }
            if !matches!(wr.opcode, IBV_WR_BIND_MW | IBV_WR_LOCAL_INV) {
                request.set_sges(wr.sg_list, wr.num_sge.into());
            }
            request
        }
    }

    /// # Safety
    /// As for [`Self::of_send`].
    pub(super) unsafe fn of_receive(wr: &ibv_recv_wr) -> Self {
        let mut request = Self { id: wr.wr_id, ..Self::default() };
        // SAFETY: the caller's promise.
        unsafe { request.set_sges(wr.sg_list, wr.num_sge.into()) };
        request
    }

    /// # Safety
    /// `list` is null or has `count` entries.
    pub(super) unsafe fn set_sges(&mut self, list: *const ibv_sge, count: i64) {
        self.sge_count = count;
        // SAFETY: the caller's promise.
        self.sges = unsafe { sane_list(list, count) }.to_vec();
    }

    pub(super) fn length(&self) -> u64 {
        self.sges.iter().map(|sge| u64::from(sge.length)).sum()
    }

    pub(super) fn is_signalled(&self) -> bool {
        self.flags & IBV_SEND_SIGNALED != 0
    }

    pub(super) fn is_inline(&self) -> bool {
        self.flags & IBV_SEND_INLINE != 0
    }

    pub(super) fn is_atomic(&self) -> bool {
        matches!(self.opcode, Some(IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD))
    }

    /// Whether the card writes to the local buffers.
    pub(super) fn scatters(&self) -> bool {
        self.is_atomic() || matches!(self.opcode, None | Some(IBV_WR_RDMA_READ))
    }

    /// The right that the target's region and QP must grant.
    pub(super) fn remote_right(&self) -> Option<ibv_access_flags> {
        match self.opcode? {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => Some(IBV_ACCESS_REMOTE_WRITE),
            IBV_WR_RDMA_READ => Some(IBV_ACCESS_REMOTE_READ),
            _ => self.is_atomic().then_some(IBV_ACCESS_REMOTE_ATOMIC),
        }
    }
}

/// A program's array; empty if it is null or of a length that no card takes.
///
/// # Safety
/// Otherwise `list` has `count` entries.
pub(super) unsafe fn sane_list<'a, T>(list: *const T, count: i64) -> &'a [T] {
    match usize::try_from(count) {
        // SAFETY: the caller's promise.
        Ok(count @ ..=MOST_SGES) if !list.is_null() => unsafe {
            slice::from_raw_parts(list, count)
        },
        _ => &[],
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operation = match self.opcode {
            None => "receive".to_owned(),
            Some(opcode @ ..=IBV_WR_DRIVER1) => names::name("ibv_wr_opcode", opcode),
            Some(opcode) => format!("opcode {opcode}"),
        };
        write!(f, "wr_id {:#x}, {operation} of {} bytes", self.id, self.length())?;
        if self.flags != 0 {
            write!(f, ", {}", names::flags("ibv_send_flags", self.flags))?;
        }
        for ibv_sge { addr, length, lkey } in self.sges.iter().take(4) {
            write!(f, ", [{addr:#x} +{length} lkey {lkey:#x}]")?;
        }
        if self.sge_count > 4 {
            write!(f, ", {} SGEs in all", self.sge_count)?;
        }
        if let Some((address, key)) = self.remote {
            write!(f, ", remote {address:#x} rkey {key:#x}")?;
        }
        if let Some(Datagram { qp, qkey }) = self.datagram {
            write!(f, ", to QP {qp:#x} qkey {qkey:#x}")?;
        }
        Ok(())
    }
}
