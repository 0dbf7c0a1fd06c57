//! `ibv_post_send`.
//!
//! The usual request, alone and with one entry, has a function of its own that makes no call. It
//! leaves everything else, refusals too, to the general one.

use std::{ptr, slice};

use gilboa::driver::ring::{Draft, Flags, Operation, Place, Refusal, Remote, SendQueue};
use gilboa::driver::wqe::segment::{Bind, Sge};
use gilboa::driver::wqe::{Family, Transport};
use gilboa_ibverbs::*;
use libc::c_int;

use super::{Ah, FAMILIES, Post, Qp, TRANSPORTS, contained, refuse, specialised};

type Bad = *mut *mut ibv_send_wr;

pub(super) fn choose(family: Family, transport: Transport) -> Post<ibv_qp, ibv_send_wr> {
    fn function<const F: usize, const T: usize>() -> Post<ibv_qp, ibv_send_wr> {
        post_usual::<F, T>
    }
    specialised!(family, transport => function())
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: libibverbs has read this QP's context, so it is one of ours. The rest is passed on.
    unsafe { ((*qp.cast::<Qp>()).post_send)(qp, wr, bad) }
}

pub(super) unsafe extern "C" fn no_queue(_: *mut ibv_qp, wr: *mut ibv_send_wr, bad: Bad) -> c_int {
    // SAFETY: `bad` is the verb's own argument.
    unsafe { refuse(Refusal::NoQueue, wr, bad) }
}

unsafe extern "C" fn post_usual<const F: usize, const T: usize>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: only a QP of ours with a send queue has this function, and the manual page of the verb
    // demands that requests and their lists be valid.
    unsafe {
        let send = (*qp.cast::<Qp>()).send.as_ref().unwrap_unchecked();
        if let Some(request) = wr.as_ref()
            && request.next.is_null()
            && request.num_sge == 1
            && let Some(entry) = request.sg_list.cast::<Sge>().as_ref()
            && entry.is_ordinary()
            && let Some(mut send) = send.enter_at_once()
            && contained(false, || try_usual::<F, T>(&mut send.queue, request, entry).is_some())
        {
            return 0;
        }
        post_any::<F, T>(qp, wr, bad)
    }
}

/// # Safety
/// The request is valid, and `entry` is its only one.
#[inline(always)]
unsafe fn try_usual<const F: usize, const T: usize>(
    queue: &mut SendQueue,
    wr: &ibv_send_wr,
    entry: &Sge,
) -> Option<()> {
    let family = FAMILIES[F];
    // A macro, so that each operation gets its own straight code.
    macro_rules! post {
        ($operation:expr) => {{
            // SAFETY: the caller's promise.
            let draft = unsafe {
                let place = queue.head(family);
                build::<F, T>(queue, place, wr, $operation, slice::from_ref(entry)).ok()?
            };
            queue.post(family, draft);
            Some(())
        }};
    }
    match wr.opcode {
        IBV_WR_SEND => post!(Operation::Send),
        IBV_WR_RDMA_WRITE => post!(Operation::Write(remote(wr))),
        IBV_WR_RDMA_WRITE_WITH_IMM => post!(Operation::WriteWithImmediate(remote(wr), wr.imm_data)),
        IBV_WR_SEND_WITH_IMM => post!(Operation::SendWithImmediate(wr.imm_data)),
        IBV_WR_RDMA_READ => post!(Operation::Read(remote(wr))),
        _ => None,
    }
}

#[inline(never)]
unsafe extern "C" fn post_any<const F: usize, const T: usize>(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    let family = FAMILIES[F];
    // SAFETY: as in `post_usual`.
    contained(libc::EIO, || unsafe {
        let Some(mut wr) = first.as_ref() else { return 0 };
        let mut send = (*qp.cast::<Qp>()).send.as_ref().unwrap_unchecked().enter();
        let queue = &mut send.queue;
        let draft = match draft_of::<F, T>(queue, wr) {
            Ok(draft) => draft,
            Err(refusal) => {
                drop(send);
                return refuse(refusal, first, bad);
            }
        };
        if wr.next.is_null() {
            queue.post(family, draft);
            return 0;
        }
        let mut run = queue.start(family, draft);
        while let Some(next) = wr.next.as_ref() {
            wr = next;
            match draft_of::<F, T>(queue, wr) {
                Ok(draft) => queue.extend(family, &mut run, draft),
                // C22
                Err(refusal) => {
                    queue.ring(family, run);
                    drop(send);
                    return refuse(refusal, ptr::from_ref(wr).cast_mut(), bad);
                }
            }
        }
        queue.ring(family, run);
        0
    })
}

/// Builds any request at the head of the queue.
///
/// # Safety
/// The request is valid.
#[inline(always)]
unsafe fn draft_of<const F: usize, const T: usize>(
    queue: &mut SendQueue,
    wr: &ibv_send_wr,
) -> Result<Draft, Refusal> {
    let place = queue.head(FAMILIES[F]);
    // SAFETY: the caller's promise; the opcode says which members of the request are in use.
    unsafe {
        let list = || entries(wr.sg_list, wr.num_sge as usize);
        let atomic = &wr.wr.atomic;
        let target = || Remote { address: atomic.remote_addr, key: atomic.rkey };
        let (operation, list) = match wr.opcode {
            IBV_WR_SEND => return build::<F, T>(queue, place, wr, Operation::Send, list()?),
            IBV_WR_RDMA_WRITE => {
                return build::<F, T>(queue, place, wr, Operation::Write(remote(wr)), list()?);
            }
            IBV_WR_SEND_WITH_IMM => (Operation::SendWithImmediate(wr.imm_data), list()?),
            IBV_WR_SEND_WITH_INV => (Operation::SendWithInvalidate(wr.imm_data), list()?),
            IBV_WR_RDMA_WRITE_WITH_IMM => {
                (Operation::WriteWithImmediate(remote(wr), wr.imm_data), list()?)
            }
            IBV_WR_RDMA_READ => (Operation::Read(remote(wr)), list()?),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                let (compare, swap) = (atomic.compare_add, atomic.swap);
                (Operation::CompareSwap { remote: target(), compare, swap }, list()?)
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                (Operation::FetchAdd { remote: target(), add: atomic.compare_add }, list()?)
            }
            IBV_WR_LOCAL_INV => (Operation::LocalInvalidate(wr.imm_data), &[][..]),
            IBV_WR_BIND_MW => {
                (bind(wr.bind_mw.mw, wr.bind_mw.rkey, &wr.bind_mw.bind_info)?, &[][..])
            }
            opcode => return Err(Refusal::UnknownOpcode { opcode }),
        };
        build::<F, T>(queue, place, wr, operation, list)
    }
}

/// # Safety
/// The request is valid, and `list` is its own.
#[inline(always)]
unsafe fn build<const F: usize, const T: usize>(
    queue: &mut SendQueue,
    place: Place,
    wr: &ibv_send_wr,
    operation: Operation,
    list: &[Sge],
) -> Result<Draft, Refusal> {
    let (family, transport, flags) = (FAMILIES[F], TRANSPORTS[T], wr.send_flags);
    let mut draft = queue.begin((family, transport), place, wr.wr_id, operation, Flags(flags))?;
    // SAFETY: the caller's promise; the transport says which members of the request are in use, and
    // the entries of an inline request name the program's own memory.
    unsafe {
        match transport {
            Transport::Ud => {
                let to = &wr.wr.ud;
                queue.address(&draft, &ah(to.ah)?.driver.vector, to.remote_qpn, to.remote_qkey);
            }
            Transport::Xrc => draft.set_remote_srq(wr.remote_srqn),
            Transport::Raw => {
                draft.set_destination_mac(destination_mac(list.first().map(|entry| bytes(entry)))?)
            }
            Transport::Rc | Transport::Uc => {}
        }
        match list {
            [only] if flags & IBV_SEND_INLINE != 0 => {
                queue.inline(family, &mut draft, bytes(only))?
            }
            [_, _, ..] if flags & IBV_SEND_INLINE != 0 => {
                queue.check_entries(list.len())?;
                draft = queue.inline_parts(draft, list.iter().map(|entry| bytes(entry)))?;
            }
            _ => queue.gather(family, &mut draft, list)?,
        }
    }
    Ok(draft)
}

#[inline(always)]
fn remote(wr: &ibv_send_wr) -> Remote {
    // SAFETY: any bits are a valid address and key.
    let ibv_send_wr_rdma { remote_addr, rkey } = unsafe { wr.wr.rdma };
    Remote { address: remote_addr, key: rkey }
}

/// A request's list. A negative count comes here as a huge one.
///
/// # Safety
/// Unless it is null, `list` has `count` entries, or the count is absurd.
#[inline(always)]
pub(super) unsafe fn entries<'a>(list: *const ibv_sge, count: usize) -> Result<&'a [Sge], Refusal> {
    const MOST: u32 = gilboa::driver::wqe::geometry::MAX_ENTRIES;
    match count {
        0 => Ok(&[]),
        _ if count > MOST as usize => {
            Err(Refusal::TooManyEntries { given: count as u32, most: MOST })
        }
        _ if list.is_null() => Err(Refusal::Missing),
        // SAFETY: the caller's promise, and `Sge` has the layout of `ibv_sge`.
        _ => Ok(unsafe { slice::from_raw_parts(list.cast(), count) }),
    }
}

/// # Safety
/// The entry names memory of this process.
#[inline(always)]
pub(super) unsafe fn bytes<'a>(entry: &Sge) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { memory(ptr::with_exposed_provenance(entry.address as usize), entry.length as usize) }
}

/// # Safety
/// `length` bytes at `start` are readable, or `length` is too great for any queue.
#[inline(always)]
pub(super) unsafe fn memory<'a>(start: *const u8, length: usize) -> &'a [u8] {
    // SAFETY: the caller's promise. Nothing is read of a payload before its length is checked.
    if length == 0 {
        &[]
    } else {
        unsafe { slice::from_raw_parts(start, length.min(i32::MAX as usize)) }
    }
}

/// # Safety
/// `ah` is null or one of ours.
#[inline(always)]
pub(super) unsafe fn ah<'a>(ah: *const ibv_ah) -> Result<&'a Ah, Refusal> {
    // SAFETY: the caller's promise.
    unsafe { ah.cast::<Ah>().as_ref() }.ok_or(Refusal::Missing)
}

#[inline(always)]
pub(super) fn destination_mac(frame: Option<&[u8]>) -> Result<[u8; 6], Refusal> {
    frame.and_then(<[u8]>::first_chunk).copied().ok_or(Refusal::ShortFrame)
}

/// # Safety
/// The window and the region are null or valid.
#[inline(always)]
pub(super) unsafe fn bind(
    window: *const ibv_mw,
    new_key: u32,
    info: &ibv_mw_bind_info,
) -> Result<Operation, Refusal> {
    // SAFETY: the caller's promise.
    let (window, region) = unsafe { (window.as_ref().ok_or(Refusal::Missing)?, info.mr.as_ref()) };
    // A bind of length 0 only unbinds, and needs no region.
    let region_key = region.map(|region| region.lkey).or((info.length == 0).then_some(0));
    let allows = |right| info.mw_access_flags & right != 0;
    Ok(Operation::Bind(Bind {
        new_key,
        region_key: region_key.ok_or(Refusal::Missing)?,
        address: info.addr,
        length: info.length,
        read: allows(IBV_ACCESS_REMOTE_READ),
        write: allows(IBV_ACCESS_REMOTE_WRITE),
        atomic: allows(IBV_ACCESS_REMOTE_ATOMIC),
        type_2: window.type_ == IBV_MW_TYPE_2,
        zero_based: allows(IBV_ACCESS_ZERO_BASED),
    }))
}
