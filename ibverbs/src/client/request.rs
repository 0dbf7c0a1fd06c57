//! Builds work requests and posts lists of them.

use std::marker::PhantomData;
use std::{fmt, io, ptr};

use super::{Ah, Mr, Mw};
use crate::*;

/// A range of a region's pages, from [`Mr::sge`].
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Sge<'a>(ibv_sge, PhantomData<&'a Mr>);

impl Sge<'_> {
    pub(super) fn new(raw: ibv_sge) -> Self {
        Self(raw, PhantomData)
    }

    /// The same range under another key.
    pub fn with_lkey(self, lkey: u32) -> Self {
        Self::new(ibv_sge { lkey, ..self.0 })
    }

    /// The C form.
    pub fn raw(self) -> ibv_sge {
        self.0
    }
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    /// Its address in the peer.
    pub address: u64,
    /// The key that grants access.
    pub rkey: u32,
}

/// A request for a send queue. It is signalled unless [`Self::unsignalled`] says otherwise.
#[derive(Clone)]
pub struct Request<'a> {
    pub(super) wr: ibv_send_wr,
    pub(super) sges: Vec<Sge<'a>>,
}

impl<'a> Request<'a> {
    /// Any opcode, valid or not. Those that need a window have their own constructor.
    pub fn new(opcode: ibv_wr_opcode, sges: &[Sge<'a>]) -> Self {
        let wr = ibv_send_wr { opcode, send_flags: IBV_SEND_SIGNALED, ..Default::default() };
        Self { wr, sges: sges.to_vec() }
    }

    /// A send.
    pub fn send(from: &[Sge<'a>]) -> Self {
        Self::new(IBV_WR_SEND, from)
    }

    /// An RDMA write.
    pub fn write(from: &[Sge<'a>], to: Remote) -> Self {
        Self::rdma(IBV_WR_RDMA_WRITE, from, to)
    }

    /// An RDMA read.
    pub fn read(into: &[Sge<'a>], from: Remote) -> Self {
        Self::rdma(IBV_WR_RDMA_READ, into, from)
    }

    /// An atomic addition, which leaves the old value in `old`.
    pub fn fetch_add(old: Sge<'a>, at: Remote, add: u64) -> Self {
        Self::atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, old, at, add, 0)
    }

    /// An atomic compare and swap, which leaves the old value in `old`.
    pub fn compare_swap(old: Sge<'a>, at: Remote, compare: u64, swap: u64) -> Self {
        Self::atomic(IBV_WR_ATOMIC_CMP_AND_SWP, old, at, compare, swap)
    }

    /// Binds a type 2 window, under the key `rkey`, to `length` bytes of `mr`.
    pub fn bind(
        mw: &'a Mw,
        rkey: u32,
        mr: &'a Mr,
        offset: usize,
        length: u64,
        access: u32,
    ) -> Self {
        let mut request = Self::new(IBV_WR_BIND_MW, &[]);
        let bind_info = mr.window(offset, length, access);
        request.wr.bind_mw = ibv_send_wr_bind_mw { mw: mw.raw(), rkey, bind_info };
        request
    }

    /// Invalidates a local key.
    pub fn invalidate(rkey: u32) -> Self {
        let mut request = Self::new(IBV_WR_LOCAL_INV, &[]);
        request.wr.imm_data = rkey;
        request
    }

    /// A send that invalidates a key of the receiver.
    pub fn send_and_invalidate(from: &[Sge<'a>], rkey: u32) -> Self {
        let mut request = Self::new(IBV_WR_SEND_WITH_INV, from);
        request.wr.imm_data = rkey;
        request
    }

    fn rdma(opcode: ibv_wr_opcode, sges: &[Sge<'a>], remote: Remote) -> Self {
        let mut request = Self::new(opcode, sges);
        request.wr.wr.rdma = ibv_send_wr_rdma { remote_addr: remote.address, rkey: remote.rkey };
        request
    }

    fn atomic(
        opcode: ibv_wr_opcode,
        old: Sge<'a>,
        at: Remote,
        compare_add: u64,
        swap: u64,
    ) -> Self {
        let mut request = Self::new(opcode, &[old]);
        let Remote { address: remote_addr, rkey } = at;
        request.wr.wr.atomic = ibv_send_wr_atomic { remote_addr, compare_add, swap, rkey };
        request
    }

    /// Sets the `wr_id`.
    pub fn id(mut self, wr_id: u64) -> Self {
        self.wr.wr_id = wr_id;
        self
    }

    /// Adds immediate data to a send or write. `value` is in host order; a completion's is not.
    pub fn immediate(mut self, value: u32) -> Self {
        self.wr.imm_data = value.to_be();
        self.wr.opcode = match self.wr.opcode {
            IBV_WR_SEND => IBV_WR_SEND_WITH_IMM,
            IBV_WR_RDMA_WRITE => IBV_WR_RDMA_WRITE_WITH_IMM,
            other => other,
        };
        self
    }

    /// Adds `IBV_SEND_*` flags.
    pub fn flags(mut self, flags: u32) -> Self {
        self.wr.send_flags |= flags;
        self
    }

    /// Has the data copied into the request.
    pub fn inline(self) -> Self {
        self.flags(IBV_SEND_INLINE)
    }

    /// Asks for no completion on success.
    pub fn unsignalled(mut self) -> Self {
        self.wr.send_flags &= !IBV_SEND_SIGNALED;
        self
    }

    /// Addresses a datagram.
    pub fn to(mut self, ah: &'a Ah, remote_qpn: u32, remote_qkey: u32) -> Self {
        self.wr.wr.ud = ibv_send_wr_ud { ah: ah.raw(), remote_qpn, remote_qkey };
        self
    }

    /// Names the remote SRQ of an XRC request.
    pub fn srq(mut self, number: u32) -> Self {
        self.wr.remote_srqn = number;
        self
    }

    /// The C form, which points into `self`.
    pub fn raw(&self) -> ibv_send_wr {
        let (sg_list, num_sge) = list_of(&self.sges);
        ibv_send_wr { sg_list, num_sge, ..self.wr }
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ibv_send_wr { wr_id, opcode, send_flags, .. } = self.wr;
        let lengths: Vec<_> = self.sges.iter().map(|sge| sge.0.length).collect();
        write!(out, "request {wr_id}: opcode {opcode}, flags {send_flags:#x}, lengths {lengths:?}")
    }
}

/// A request for a receive queue.
#[derive(Clone, Debug)]
pub struct Receive<'a> {
    wr_id: u64,
    sges: Vec<Sge<'a>>,
}

impl<'a> Receive<'a> {
    /// A receive that scatters over `sges`.
    pub fn new(wr_id: u64, sges: &[Sge<'a>]) -> Self {
        Self { wr_id, sges: sges.to_vec() }
    }

    /// The C form, which points into `self`.
    pub fn raw(&self) -> ibv_recv_wr {
        let (sg_list, num_sge) = list_of(&self.sges);
        ibv_recv_wr { wr_id: self.wr_id, next: ptr::null_mut(), sg_list, num_sge }
    }
}

fn list_of(sges: &[Sge<'_>]) -> (*mut ibv_sge, i32) {
    let list = if sges.is_empty() { ptr::null() } else { sges.as_ptr() };
    (list.cast_mut().cast(), sges.len() as i32)
}

/// A post that stopped short. The requests before `index` were posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused {
    /// What the provider returned, which should be an errno.
    pub code: i32,
    /// The request that `bad_wr` named, if it named one of the list.
    pub index: Option<usize>,
}

impl fmt::Display for Refused {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            Some(index) => {
                write!(out, "request {index} of the list was refused with {}", self.code)
            }
            None => write!(out, "the list was refused with {}, and bad_wr is not in it", self.code),
        }
    }
}

impl std::error::Error for Refused {}

impl From<Refused> for io::Error {
    fn from(refused: Refused) -> Self {
        Self::other(refused)
    }
}

/// Links `list` through `link`, and hands its head and a place for `bad_wr` to `post`.
pub(super) fn post_list<W>(
    mut list: Vec<W>,
    link: impl Fn(&mut W, *mut W),
    post: impl FnOnce(*mut W, *mut *mut W) -> i32,
) -> Result<(), Refused> {
    let (first, count) = (list.as_mut_ptr(), list.len());
    for next in 1..count {
        // SAFETY: both indices are within the list.
        unsafe { link(&mut *first.add(next - 1), first.add(next)) };
    }
    let mut bad = ptr::null_mut();
    match post(if count == 0 { ptr::null_mut() } else { first }, &mut bad) {
        0 => Ok(()),
        code => Err(Refused { code, index: (0..count).find(|&at| first.wrapping_add(at) == bad) }),
    }
}

/// Posts `receives` to `queue`.
///
/// # Safety
/// `queue` is live, and `post` is its provider's function for it.
pub(super) unsafe fn post_receives<Q>(
    post: unsafe extern "C" fn(*mut Q, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    queue: *mut Q,
    receives: &[Receive<'_>],
) -> Result<(), Refused> {
    let list = receives.iter().map(Receive::raw).collect();
    // SAFETY: the caller's promise; the list outlives the call.
    post_list(list, |wr, next| wr.next = next, |head, bad| unsafe { post(queue, head, bad) })
}
