//! Queue pairs, their two posting interfaces, and what steers packets to them.

use std::{io, mem, ptr};

use super::handle::{Handle, Parent, check, extended, member, operation, resource};
use super::library::loaded;
use super::request::{post_list, post_receives};
use super::{Cq, IndirectionTable, Mr, Mw, Pd, Receive, Refused, Request, Srq, Xrcd};
use crate::*;

resource! {
    /// A queue pair.
    Qp(ibv_qp) { caps: ibv_qp_cap }
}
resource! {
    /// A flow steering rule.
    Flow(ibv_flow)
}

/// The attributes of a queue pair to come.
pub struct QpBuilder {
    context: *mut ibv_context,
    attr: ibv_qp_init_attr_ex,
    hash_key: [u8; 40],
    parents: Vec<Parent>,
}

impl QpBuilder {
    fn new(context: *mut ibv_context, qp_type: ibv_qp_type, comp_mask: u32) -> Self {
        let attr = ibv_qp_init_attr_ex { qp_type, comp_mask, ..Default::default() };
        Self { context, attr, hash_key: [0; 40], parents: Vec::new() }
    }

    /// Sets all five sizes.
    pub fn caps(mut self, caps: ibv_qp_cap) -> Self {
        self.attr.cap = caps;
        self
    }

    /// Sets how many requests each queue holds.
    pub fn depth(mut self, send: u32, receive: u32) -> Self {
        (self.attr.cap.max_send_wr, self.attr.cap.max_recv_wr) = (send, receive);
        self
    }

    /// Sets how many SGEs a request of each queue may have.
    pub fn sges(mut self, send: u32, receive: u32) -> Self {
        (self.attr.cap.max_send_sge, self.attr.cap.max_recv_sge) = (send, receive);
        self
    }

    /// Sets how many bytes may be sent inline.
    pub fn inline(mut self, bytes: u32) -> Self {
        self.attr.cap.max_inline_data = bytes;
        self
    }

    /// Has every send completed, signalled or not.
    pub fn signal_all(mut self) -> Self {
        self.attr.sq_sig_all = 1;
        self
    }

    /// Completes receives on a queue of their own.
    pub fn recv_cq(mut self, cq: &Cq) -> Self {
        self.attr.recv_cq = cq.raw();
        self.parents.push(cq.handle.clone());
        self
    }

    /// Takes receives from `srq`.
    pub fn srq(mut self, srq: &Srq) -> Self {
        self.attr.srq = srq.raw();
        self.parents.push(srq.handle.clone());
        self
    }

    /// Sets `IBV_QP_CREATE_*` flags.
    pub fn create_flags(mut self, flags: u32) -> Self {
        self.attr.comp_mask |= IBV_QP_INIT_ATTR_CREATE_FLAGS;
        self.attr.create_flags = flags;
        self
    }

    /// Asks for [`Qp::batch`], with the `IBV_QP_EX_WITH_*` operations `flags`.
    pub fn send_ops(mut self, flags: u64) -> Self {
        self.attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        self.attr.send_ops_flags = flags;
        self
    }

    /// Creates it, by the classic call if that suffices.
    pub fn create(self) -> io::Result<Qp> {
        let Self { context, mut attr, mut hash_key, parents } = self;
        let create_ex = extended!(context, create_qp_ex)?;
        if attr.comp_mask & IBV_QP_INIT_ATTR_RX_HASH != 0 {
            attr.rx_hash_conf.rx_hash_key = hash_key.as_mut_ptr();
        }
        // SAFETY: `parents` keeps the objects live, and the classic attributes begin the extended.
        let create = || unsafe {
            match attr.comp_mask {
                IBV_QP_INIT_ATTR_PD => (loaded().ibv_create_qp)(attr.pd, (&raw mut attr).cast()),
                _ => create_ex(context, &mut attr),
            }
        };
        let handle = Handle::new(create, loaded().ibv_destroy_qp, parents)?;
        Ok(Qp { handle, caps: attr.cap })
    }
}

impl Xrcd {
    /// Creates a receiving XRC queue pair.
    pub fn create_target(&self) -> io::Result<Qp> {
        let mut builder =
            QpBuilder::new(member!(self, context), IBV_QPT_XRC_RECV, IBV_QP_INIT_ATTR_XRCD);
        builder.attr.xrcd = self.raw();
        builder.parents.push(self.handle.clone());
        builder.create()
    }

    /// Opens a receiving queue pair that any process created in this domain.
    pub fn open_target(&self, qp_num: u32) -> io::Result<Qp> {
        let context = member!(self, context);
        let open = extended!(context, open_qp)?;
        let mut attr = ibv_qp_open_attr {
            comp_mask: IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
            qp_num,
            xrcd: self.raw(),
            qp_context: ptr::null_mut(),
            qp_type: IBV_QPT_XRC_RECV,
        };
        // SAFETY: the domain is live.
        let open = || unsafe { open(context, &mut attr) };
        let handle = Handle::new(open, loaded().ibv_destroy_qp, vec![self.handle.clone()])?;
        Ok(Qp { handle, caps: ibv_qp_cap::default() })
    }
}

impl IndirectionTable {
    /// Creates a raw queue pair that spreads packets by a Toeplitz hash of `IBV_RX_HASH_*` `fields`.
    pub fn create_qp(&self, pd: &Pd, key: [u8; 40], fields: u64) -> io::Result<Qp> {
        let mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH;
        let mut builder = QpBuilder::new(member!(pd, context), IBV_QPT_RAW_PACKET, mask);
        (builder.attr.pd, builder.attr.rwq_ind_tbl, builder.hash_key) = (pd.raw(), self.raw(), key);
        builder.attr.rx_hash_conf = ibv_rx_hash_conf {
            rx_hash_function: IBV_RX_HASH_FUNC_TOEPLITZ,
            rx_hash_key_len: key.len() as u8,
            rx_hash_key: ptr::null_mut(),
            rx_hash_fields_mask: fields,
        };
        builder.parents = vec![pd.handle.clone(), self.handle.clone()];
        builder.create()
    }
}

impl Qp {
    /// Starts from queues of 16 requests with one SGE, which both complete on `cq`.
    pub fn builder(qp_type: ibv_qp_type, pd: &Pd, cq: &Cq) -> QpBuilder {
        let mut builder = QpBuilder::new(member!(pd, context), qp_type, IBV_QP_INIT_ATTR_PD);
        (builder.attr.pd, builder.attr.send_cq) = (pd.raw(), cq.raw());
        builder.parents = vec![pd.handle.clone(), cq.handle.clone()];
        match qp_type {
            IBV_QPT_XRC_SEND => builder.depth(16, 0).sges(1, 0),
            _ => builder.recv_cq(cq).depth(16, 16).sges(1, 1),
        }
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        member!(self, qp_num)
    }

    /// The sizes that creation reported.
    pub fn caps(&self) -> ibv_qp_cap {
        self.caps
    }

    /// Sets the attributes named in `mask`.
    pub fn modify(&self, mut attr: ibv_qp_attr, mask: u32) -> io::Result<()> {
        // SAFETY: the queue pair is live.
        check(unsafe { (loaded().ibv_modify_qp)(self.raw(), &mut attr, mask) })
    }

    /// Its present attributes, and those of its creation.
    pub fn query(&self) -> io::Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        const EVERYTHING: u32 = (IBV_QP_DEST_QPN << 1) - 1;
        let (mut attr, mut init) = Default::default();
        // SAFETY: the queue pair is live.
        check(unsafe { (loaded().ibv_query_qp)(self.raw(), &mut attr, EVERYTHING, &mut init) })?;
        Ok((attr, init))
    }

    /// Its state on the card.
    pub fn state(&self) -> io::Result<ibv_qp_state> {
        self.query().map(|(attr, _)| attr.qp_state)
    }

    /// Posts `requests` as one list.
    pub fn post_send(&self, requests: &[Request<'_>]) -> Result<(), Refused> {
        let (post, list) =
            (operation!(self, post_send), requests.iter().map(Request::raw).collect());
        // SAFETY: the queue pair is live, and the requests borrow what they point to.
        post_list(
            list,
            |wr, next| wr.next = next,
            |head, bad| unsafe { post(self.raw(), head, bad) },
        )
    }

    /// Posts `receives` as one list.
    pub fn post_recv(&self, receives: &[Receive<'_>]) -> Result<(), Refused> {
        let post = operation!(self, post_recv);
        // SAFETY: the queue pair is live, and this is its function.
        unsafe { post_receives(post, self.raw(), receives) }
    }

    /// Posts a signalled bind of a type 1 window to `length` bytes of `mr`.
    pub fn bind(
        &self,
        wr_id: u64,
        mw: &Mw,
        mr: &Mr,
        offset: usize,
        length: u64,
        access: u32,
    ) -> io::Result<()> {
        let (bind, bind_info) = (operation!(self, bind_mw), mr.window(offset, length, access));
        let mut request = ibv_mw_bind { wr_id, send_flags: IBV_SEND_SIGNALED, bind_info };
        // SAFETY: the objects are live.
        check(unsafe { bind(self.raw(), mw.raw(), &mut request) })
    }

    /// Starts a batch of the `ibv_wr_*` interface, if the queue pair has it.
    pub fn batch(&self) -> Option<Batch<'_>> {
        // SAFETY: the queue pair is live, and an extended one can start a batch.
        unsafe {
            let raw = (loaded().ibv_qp_to_qp_ex)(self.raw());
            raw.as_ref()?.wr_start?(raw);
            Some(Batch { qp: self, raw })
        }
    }

    /// Joins a multicast group.
    pub fn attach(&self, group: ibv_gid, lid: u16) -> io::Result<()> {
        // SAFETY: the queue pair is live.
        check(unsafe { (loaded().ibv_attach_mcast)(self.raw(), &group, lid) })
    }

    /// Leaves a multicast group.
    pub fn detach(&self, group: ibv_gid, lid: u16) -> io::Result<()> {
        // SAFETY: the queue pair is live.
        check(unsafe { (loaded().ibv_detach_mcast)(self.raw(), &group, lid) })
    }

    /// Steers here what matches `specs`, each the bytes of an `ibv_flow_spec_*` struct.
    pub fn create_flow(&self, mut attr: ibv_flow_attr, specs: &[&[u8]]) -> io::Result<Flow> {
        let context = member!(self, context);
        let create = extended!(context, ibv_create_flow)?;
        let destroy = extended!(context, ibv_destroy_flow)?;
        for spec in specs {
            let stated = spec.get(4..6).map(|size| u16::from_ne_bytes([size[0], size[1]]));
            assert_eq!(
                stated.map(usize::from),
                Some(spec.len()),
                "a specification states its size"
            );
        }
        let body = specs.concat();
        (attr.size, attr.num_of_specs) =
            ((size_of_val(&attr) + body.len()) as u16, specs.len() as u8);
        let mut rule = vec![attr; 2 + body.len() / size_of_val(&attr)];
        // SAFETY: the queue pair is live, and the specifications fit behind the first element.
        let create = || unsafe {
            ptr::copy(body.as_ptr(), rule.as_mut_ptr().add(1).cast(), body.len());
            create(self.raw(), rule.as_mut_ptr())
        };
        Ok(Flow { handle: Handle::new(create, destroy, vec![self.handle.clone()])? })
    }
}

/// An open batch of the `ibv_wr_*` interface. Dropping it aborts it.
pub struct Batch<'a> {
    qp: &'a Qp,
    raw: *mut ibv_qp_ex,
}

macro_rules! call {
    ($qp:expr, $slot:ident $(, $argument:expr)*) => {
        (*$qp).$slot.expect(concat!(stringify!($slot), " was not asked for"))($qp $(, $argument)*)
    };
}

impl Batch<'_> {
    /// Builds `request` by the calls that stand for it.
    pub fn push(&mut self, request: &Request<'_>) {
        let (qp, wr, qp_type) = (self.raw, request.raw(), member!(self.qp, qp_type));
        // SAFETY: the batch is open, the request borrows what it points to, and every member of
        // its union is plain data.
        unsafe {
            ((*qp).wr_id, (*qp).wr_flags) = (wr.wr_id, wr.send_flags & !IBV_SEND_INLINE);
            let ibv_send_wr_target { rdma } = wr.wr;
            let ibv_send_wr_atomic { remote_addr, compare_add, swap, rkey } = wr.wr.atomic;
            let bind = wr.bind_mw;
            match wr.opcode {
                IBV_WR_SEND => call!(qp, wr_send),
                IBV_WR_SEND_WITH_IMM => call!(qp, wr_send_imm, wr.imm_data),
                IBV_WR_SEND_WITH_INV => call!(qp, wr_send_inv, wr.imm_data),
                IBV_WR_RDMA_WRITE => call!(qp, wr_rdma_write, rdma.rkey, remote_addr),
                IBV_WR_RDMA_WRITE_WITH_IMM => {
                    call!(qp, wr_rdma_write_imm, rdma.rkey, remote_addr, wr.imm_data)
                }
                IBV_WR_RDMA_READ => call!(qp, wr_rdma_read, rdma.rkey, remote_addr),
                IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    call!(qp, wr_atomic_fetch_add, rkey, remote_addr, compare_add)
                }
                IBV_WR_ATOMIC_CMP_AND_SWP => {
                    call!(qp, wr_atomic_cmp_swp, rkey, remote_addr, compare_add, swap)
                }
                IBV_WR_LOCAL_INV => return call!(qp, wr_local_inv, wr.imm_data),
                IBV_WR_BIND_MW => {
                    return call!(qp, wr_bind_mw, bind.mw, bind.rkey, &bind.bind_info);
                }
                other => panic!("no builder for opcode {other}"),
            }
            match qp_type {
                IBV_QPT_UD => {
                    let ibv_send_wr_ud { ah, remote_qpn, remote_qkey } = wr.wr.ud;
                    call!(qp, wr_set_ud_addr, ah, remote_qpn, remote_qkey);
                }
                IBV_QPT_XRC_SEND => call!(qp, wr_set_xrc_srqn, wr.remote_srqn),
                _ => {}
            }
        }
        self.set_data(request);
    }

    fn set_data(&mut self, request: &Request<'_>) {
        let (qp, sges) = (self.raw, request.sges.iter().map(|sge| sge.raw()).collect::<Vec<_>>());
        let buffer = |sge: &ibv_sge| ibv_data_buf {
            addr: ptr::with_exposed_provenance_mut(sge.addr as usize),
            length: sge.length as usize,
        };
        let buffers: Vec<_> = sges.iter().map(buffer).collect();
        // SAFETY: a request has been begun, and the lists outlive the calls.
        unsafe {
            match (request.wr.send_flags & IBV_SEND_INLINE != 0, &sges[..]) {
                (true, [_]) => call!(qp, wr_set_inline_data, buffers[0].addr, buffers[0].length),
                (true, _) => call!(qp, wr_set_inline_data_list, buffers.len(), buffers.as_ptr()),
                (false, [one]) => call!(qp, wr_set_sge, one.lkey, one.addr, one.length),
                (false, _) => call!(qp, wr_set_sge_list, sges.len(), sges.as_ptr()),
            }
        }
    }

    /// Posts all of the batch, or on an error none of it.
    pub fn complete(self) -> io::Result<()> {
        let qp = mem::ManuallyDrop::new(self).raw;
        // SAFETY: the batch is open.
        check(unsafe { call!(qp, wr_complete) })
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        // SAFETY: the batch is open.
        unsafe { call!(self.raw, wr_abort) };
    }
}
