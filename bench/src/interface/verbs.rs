//! A provider behind libibverbs, called as the inline functions of `<infiniband/verbs.h>` call it.
//!
//! Like perftest, it prepares its work requests once and changes only what differs between posts.

use std::mem::MaybeUninit;

use anyhow::{Result, ensure};
use gilboa::Family;
use gilboa_ibverbs::client::{
    ALL_ACCESS, Address, Ah, Context, Cq, Link, Mr, Pd, Qp, QpBuilder, Srq,
};
use gilboa_ibverbs::*;

use super::*;

/// The most buffers that one trial uses.
const BUFFERS: usize = 2048;
/// A buffer's id is its address, which is even.
const TAGGED: u64 = 1;

/// Posts by `ibv_wr_*` if `BUILDS`, else by `ibv_post_send`.
pub(crate) struct Verbs<const BUILDS: bool> {
    prepared: Box<Prepared>,
    key: u32,
    memory: Mr,
    pd: Pd,
    context: Context,
    port: Address,
    family: Family,
}

#[derive(Default)]
struct Prepared {
    entry: ibv_sge,
    send: ibv_send_wr,
    receive: ibv_recv_wr,
    payload: [u8; PAYLOAD.len()],
    inline_entry: ibv_sge,
    inline: ibv_send_wr,
    list_entries: [ibv_sge; BATCH],
    list: [ibv_send_wr; BATCH],
}

// SAFETY: its pointers lead into itself, or to a thread-safe address handle.
unsafe impl Send for Prepared {}

impl Prepared {
    fn new(lkey: u32) -> Box<Self> {
        let entry = ibv_sge { addr: 0, length: MESSAGE as u32, lkey };
        let request = |opcode, sg_list, send_flags, place: usize| {
            let remote_addr = REMOTE_ADDRESS + (place * MESSAGE) as u64;
            let wr =
                ibv_send_wr_target { rdma: ibv_send_wr_rdma { remote_addr, rkey: REMOTE_KEY } };
            ibv_send_wr { opcode, sg_list, num_sge: 1, send_flags, wr, ..Default::default() }
        };
        let mut this = Box::new(Self { entry, payload: PAYLOAD, ..Default::default() });
        this.send = request(IBV_WR_SEND, &raw mut this.entry, IBV_SEND_SIGNALED, 0);
        (this.receive.sg_list, this.receive.num_sge) = (&raw mut this.entry, 1);

        let addr = this.payload.as_ptr().expose_provenance() as u64;
        this.inline_entry = ibv_sge { addr, length: PAYLOAD.len() as u32, lkey };
        let flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
        this.inline = request(IBV_WR_RDMA_WRITE_WITH_IMM, &raw mut this.inline_entry, flags, 0);

        this.list_entries = [entry; BATCH];
        for place in 0..BATCH {
            let entry = &raw mut this.list_entries[place];
            this.list[place] = request(IBV_WR_RDMA_WRITE, entry, list_flags(place), place);
            if place > 0 {
                this.list[place - 1].next = &raw mut this.list[place];
            }
        }
        this
    }
}

#[inline(always)]
fn list_flags(place: usize) -> u32 {
    if place == BATCH - 1 { IBV_SEND_SIGNALED } else { 0 }
}

/// A C object as a C program holds it, and what keeps it alive.
pub(crate) struct Held<T, O> {
    raw: *mut T,
    owner: Box<O>,
}

// SAFETY: verbs objects are thread-safe.
unsafe impl<T, O: Send> Send for Held<T, O> {}

impl<T, O: Clone> Clone for Held<T, O> {
    fn clone(&self) -> Self {
        Self { raw: self.raw, owner: self.owner.clone() }
    }
}

fn hold<T, O>(raw: *mut T, owner: O) -> Held<T, O> {
    Held { raw, owner: Box::new(owner) }
}

/// Calls a function of the context of `$object`, which is live and whose provider has it.
macro_rules! operation {
    ($object:expr, $name:ident, $($argument:expr),*) => {
        (*(*$object).context).ops.$name.unwrap_unchecked()($object, $($argument),*)
    };
}

/// Calls a function of the live, extended `$qp`, which was created with it.
macro_rules! build {
    ($qp:expr, $name:ident $(, $argument:expr)*) => {
        (*$qp).$name.unwrap_unchecked()($qp $(, $argument)*)
    };
}

#[inline(always)]
fn posted(code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure("a post", code)) }
}

impl<const BUILDS: bool> Verbs<BUILDS> {
    pub(super) fn new(context: &Context, pd: &Pd, family: Family) -> Result<Self> {
        let memory = pd.register(BUFFERS * MESSAGE, ALL_ACCESS)?;
        let (key, port) = (memory.lkey(), context.address(PORT)?);
        let (pd, context) = (pd.clone(), context.clone());
        Ok(Self { prepared: Prepared::new(key), key, memory, pd, context, port, family })
    }

    fn builder(&self, kind: ibv_qp_type, cq: &Cq, sizes: Sizes) -> QpBuilder {
        let builder =
            Qp::builder(kind, &self.pd, cq).depth(sizes.sends, sizes.receives).inline(sizes.inline);
        let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
        match (BUILDS, kind) {
            (false, _) => builder,
            (true, IBV_QPT_UD) => builder.send_ops(IBV_QP_EX_WITH_SEND),
            (true, _) => builder.send_ops(IBV_QP_EX_WITH_SEND | writes),
        }
    }

    fn connect(&self, builder: QpBuilder) -> Result<Qp> {
        let qp = builder.create()?;
        qp.connect(&Link::to(self.port, qp.number(), PORT))?;
        Ok(qp)
    }

    /// # Safety
    /// `qp` is live. It is a UD queue pair exactly if `is_datagram`, and the last that was made.
    #[inline(always)]
    unsafe fn post_one(&mut self, qp: *mut ibv_qp, buffer: u64, is_datagram: bool) -> Result<()> {
        let Prepared { entry, send, .. } = &mut *self.prepared;
        // SAFETY: the caller's promise, and the buffer is registered.
        posted(unsafe {
            if BUILDS {
                let qp = qp.cast::<ibv_qp_ex>();
                build!(qp, wr_start);
                ((*qp).wr_id, (*qp).wr_flags) = (buffer, IBV_SEND_SIGNALED);
                build!(qp, wr_send);
                if is_datagram {
                    let ibv_send_wr_ud { ah, remote_qpn, remote_qkey } = send.wr.ud;
                    build!(qp, wr_set_ud_addr, ah, remote_qpn, remote_qkey);
                }
                build!(qp, wr_set_sge, self.key, buffer, MESSAGE as u32);
                build!(qp, wr_complete)
            } else {
                (send.wr_id, entry.addr) = (buffer, buffer);
                operation!(qp, post_send, send, MaybeUninit::uninit().as_mut_ptr())
            }
        })
    }

    #[inline(always)]
    fn receive_into(&mut self, buffer: u64) -> *mut ibv_recv_wr {
        let Prepared { entry, receive, .. } = &mut *self.prepared;
        (receive.wr_id, entry.addr) = (buffer, buffer);
        receive
    }
}

/// A copy has work requests of its own, for another thread to post the same buffers with.
impl<const BUILDS: bool> Clone for Verbs<BUILDS> {
    fn clone(&self) -> Self {
        let (memory, pd, context) = (self.memory.clone(), self.pd.clone(), self.context.clone());
        Self { prepared: Prepared::new(self.key), memory, pd, context, ..*self }
    }
}

pub(crate) struct Completions {
    queue: Held<ibv_cq, Cq>,
    found: [ibv_wc; BATCH],
}

impl<const BUILDS: bool> Interface for Verbs<BUILDS> {
    type Buffer = u64;
    type Cq = Completions;
    type Sender = Held<ibv_qp, Qp>;
    type Receiver = Held<ibv_qp, Qp>;
    type Datagrams = Held<ibv_qp, (Qp, Ah)>;
    type Shared = Held<ibv_srq, (Qp, Srq)>;

    fn family(&self) -> Family {
        self.family
    }

    fn buffers(&mut self, count: usize) -> Result<Vec<u64>> {
        ensure!(count <= BUFFERS, "{count} buffers are more than the {BUFFERS} registered");
        Ok((0..count).map(|index| self.memory.sge(index * MESSAGE, MESSAGE).raw().addr).collect())
    }

    fn cq(&mut self, entries: usize) -> Result<Completions> {
        let cq = self.context.create_cq(entries as i32, None)?;
        Ok(Completions { queue: hold(cq.raw(), cq), found: Default::default() })
    }

    fn connected(&mut self, cq: &mut Completions, sizes: Sizes) -> Result<Ends<Self>> {
        let qp = self.connect(self.builder(IBV_QPT_RC, &cq.queue.owner, sizes))?;
        let held = hold(qp.raw(), qp);
        Ok((held.clone(), held))
    }

    fn datagrams(&mut self, cq: &mut Completions, sizes: Sizes) -> Result<Self::Datagrams> {
        let qp = self.connect(self.builder(IBV_QPT_UD, &cq.queue.owner, sizes))?;
        let ah = self.pd.create_ah(self.port.path(PORT))?;
        self.prepared.send.wr.ud =
            ibv_send_wr_ud { ah: ah.raw(), remote_qpn: qp.number(), remote_qkey: QKEY };
        Ok(hold(qp.raw(), (qp, ah)))
    }

    fn shared(&mut self, cq: &mut Completions, sizes: Sizes) -> Result<Self::Shared> {
        let srq = self.pd.create_srq(sizes.receives, 1)?;
        let builder = self.builder(IBV_QPT_RC, &cq.queue.owner, Sizes { receives: 0, ..sizes });
        Ok(hold(srq.raw(), (self.connect(builder.srq(&srq))?, srq)))
    }

    fn number(sender: &Self::Sender) -> u32 {
        sender.owner.number()
    }

    fn address(buffer: &u64) -> u64 {
        *buffer
    }

    fn recover(address: u64) -> Option<u64> {
        Some(address)
    }

    #[inline(always)]
    fn send(&mut self, sender: &mut Self::Sender, buffer: u64) -> Result<()> {
        // SAFETY: it is live and connected.
        unsafe { self.post_one(sender.raw, buffer, false) }
    }

    #[inline(always)]
    fn write_inline(&mut self, sender: &mut Self::Sender, tag: u32) -> Result<()> {
        let Prepared { inline, payload, .. } = &mut *self.prepared;
        let id = u64::from(tag) << 1 | TAGGED;
        // SAFETY: the queue pair is live, and extended if `BUILDS`.
        posted(unsafe {
            if BUILDS {
                let (qp, remote) = (sender.raw.cast::<ibv_qp_ex>(), inline.wr.rdma);
                build!(qp, wr_start);
                ((*qp).wr_id, (*qp).wr_flags) = (id, IBV_SEND_SIGNALED);
                build!(qp, wr_rdma_write_imm, remote.rkey, remote.remote_addr, tag.to_be());
                build!(qp, wr_set_inline_data, payload.as_mut_ptr().cast(), payload.len());
                build!(qp, wr_complete)
            } else {
                (inline.wr_id, inline.imm_data) = (id, tag.to_be());
                operation!(sender.raw, post_send, inline, MaybeUninit::uninit().as_mut_ptr())
            }
        })
    }

    #[inline(always)]
    fn write_list(
        &mut self,
        sender: &mut Self::Sender,
        buffers: impl Iterator<Item = u64>,
    ) -> Result<()> {
        let Prepared { list, list_entries, .. } = &mut *self.prepared;
        // SAFETY: the queue pair is live, and extended if `BUILDS`; the buffers are registered.
        posted(unsafe {
            if BUILDS {
                let (qp, remote) = (sender.raw.cast::<ibv_qp_ex>(), list[0].wr.rdma);
                build!(qp, wr_start);
                for (place, buffer) in buffers.enumerate() {
                    let address = remote.remote_addr + (place * MESSAGE) as u64;
                    ((*qp).wr_id, (*qp).wr_flags) = (buffer, list_flags(place));
                    build!(qp, wr_rdma_write, remote.rkey, address);
                    build!(qp, wr_set_sge, self.key, buffer, MESSAGE as u32);
                }
                build!(qp, wr_complete)
            } else {
                for ((request, entry), buffer) in list.iter_mut().zip(list_entries).zip(buffers) {
                    (request.wr_id, entry.addr) = (buffer, buffer);
                }
                operation!(
                    sender.raw,
                    post_send,
                    list.as_mut_ptr(),
                    MaybeUninit::uninit().as_mut_ptr()
                )
            }
        })
    }

    #[inline(always)]
    fn send_datagram(&mut self, queue: &mut Self::Datagrams, buffer: u64) -> Result<()> {
        // SAFETY: it is live, and a trial has only one.
        unsafe { self.post_one(queue.raw, buffer, true) }
    }

    #[inline(always)]
    fn receive(&mut self, receiver: &mut Self::Receiver, buffer: u64) -> Result<()> {
        let request = self.receive_into(buffer);
        // SAFETY: the queue pair is live, and the buffer is registered.
        posted(unsafe {
            operation!(receiver.raw, post_recv, request, MaybeUninit::uninit().as_mut_ptr())
        })
    }

    #[inline(always)]
    fn receive_shared(&mut self, queue: &mut Self::Shared, buffer: u64) -> Result<()> {
        let request = self.receive_into(buffer);
        // SAFETY: the queue is live, and the buffer is registered.
        posted(unsafe {
            operation!(queue.raw, post_srq_recv, request, MaybeUninit::uninit().as_mut_ptr())
        })
    }

    #[inline(always)]
    fn poll<const MOST: usize>(
        Completions { queue, found }: &mut Completions,
        mut each: impl FnMut(Finished<u64>),
    ) -> Result<usize> {
        let room = &mut found[..MOST];
        // SAFETY: the queue is live, and there is room for that many.
        let count = unsafe { operation!(queue.raw, poll_cq, MOST as i32, room.as_mut_ptr()) };
        let found = room.get(..count as usize).ok_or_else(|| failure("a poll", count))?;
        for &ibv_wc { wr_id, status, opcode, byte_len, .. } in found {
            if status != IBV_WC_SUCCESS {
                return Err(failure("a request", status));
            }
            each(match wr_id & TAGGED {
                0 if opcode & IBV_WC_RECV != 0 => Finished::Received(wr_id, byte_len),
                0 => Finished::Sent(wr_id),
                _ => Finished::Tagged((wr_id >> 1) as u32),
            });
        }
        Ok(found.len())
    }
}
