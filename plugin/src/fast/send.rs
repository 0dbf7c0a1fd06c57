//! `ibv_post_send`.

use std::hint::cold_path;
use std::{ptr, slice};

use gilboa::driver::doorbell::BiasedLock;
use gilboa::driver::ring::{Draft, Flags, Operation, Refusal, Remote, Run, SendQueue};
use gilboa::driver::wqe::segment::{Bind, Sge};
use gilboa::driver::wqe::{Family, Transport};
use gilboa_ibverbs::*;
use libc::c_int;

use super::objects::Sending;
use super::{Ah, FAMILIES, Post, Qp, RC, TRANSPORTS, UD, contained, refuse, specialised};

type Bad = *mut *mut ibv_send_wr;

pub(super) fn choose(family: Family, transport: Transport) -> Post<ibv_qp, ibv_send_wr> {
    fn function<const F: usize, const T: usize>() -> Post<ibv_qp, ibv_send_wr> {
        post_usual::<F, T>
    }
    specialised!(family, transport => function())
}

pub(super) unsafe extern "C" fn post_send<const F: usize>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: libibverbs has read this QP's context, so it is one of ours. The rest is passed on.
    unsafe {
        let ours = qp.cast::<Qp>();
        if (*ours).transport == Some(Transport::Rc) {
            return usual::<F, RC>(qp, wr, bad);
        }
        cold_path();
        match (*ours).transport {
            Some(Transport::Ud) => post_usual::<F, UD>(qp, wr, bad),
            _ => ((*ours).post_send)(qp, wr, bad),
        }
    }
}

pub(super) unsafe extern "C" fn no_queue(_: *mut ibv_qp, wr: *mut ibv_send_wr, bad: Bad) -> c_int {
    // SAFETY: `bad` is the verb's own argument.
    unsafe { refuse(Refusal::NoQueue, wr, bad) }
}

#[inline(never)]
unsafe extern "C" fn post_usual<const F: usize, const T: usize>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: only a QP of ours with a send queue has this function. The rest is passed on.
    unsafe { usual::<F, T>(qp, wr, bad) }
}

/// Posts a send or a write that is alone and has one entry, and passes all else on.
///
/// # Safety
/// The QP is ours and has a send queue, on which this thread has no batch open. The request and its
/// list are valid, as the verb's manual page demands.
#[inline(always)]
unsafe fn usual<const F: usize, const T: usize>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(request) = wr.as_ref()
            && request.next.is_null()
            && has_one_entry(request)
        {
            if request.send_flags & !Flags::USUAL != 0 {
                cold_path();
                return post_inline::<F, T>(qp, wr, bad);
            }
            if let Some(mut send) = sending(qp).lock_if_biased()
                && try_gather::<F, T>(&mut send.queue, request, None)
            {
                return 0;
            }
        }
        cold_path();
        post_any::<F, T>(qp, wr, bad)
    }
}

/// # Safety
/// The request is valid.
#[inline(always)]
unsafe fn has_one_entry(wr: &ibv_send_wr) -> bool {
    // SAFETY: the caller's promise.
    wr.num_sge == 1 && !wr.sg_list.is_null() && unsafe { &*wr.sg_list.cast::<Sge>() }.is_ordinary()
}

/// # Safety
/// The request [has one entry](has_one_entry).
#[inline(always)]
unsafe fn try_gather<const F: usize, const T: usize>(
    queue: &mut SendQueue,
    wr: &ibv_send_wr,
    run: Option<&mut Run>,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        try_one::<F, T>(
            queue,
            wr,
            run,
            #[inline(always)]
            |queue, draft| queue.gather_one(draft, (*wr.sg_list.cast::<Sge>()).ordinary_segment()),
        )
    }
}

/// Goes on from [`usual`] with a request that has other flags, as a rule that for inline data.
#[inline(never)]
unsafe extern "C" fn post_inline<const F: usize, const T: usize>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: as for `usual`; the entry of an inline request names the program's own memory.
    unsafe {
        if (*wr).send_flags & !Flags::USUAL == IBV_SEND_INLINE
            && let Some(mut send) = sending(qp).lock_if_biased()
            && try_one::<F, T>(
                &mut send.queue,
                &*wr,
                None,
                #[inline(always)]
                |queue, draft| {
                    let Sge { address, length, .. } = *(*wr).sg_list.cast();
                    let start = ptr::with_exposed_provenance(address as usize);
                    queue.inline(FAMILIES[F], draft, slice::from_raw_parts(start, length as usize))
                },
            )
        {
            return 0;
        }
        cold_path();
        post_any::<F, T>(qp, wr, bad)
    }
}

/// # Safety
/// The QP is ours and has a send queue.
#[inline(always)]
pub(super) unsafe fn sending<'a>(qp: *mut ibv_qp) -> &'a BiasedLock<Sending> {
    // SAFETY: the caller's promise.
    unsafe { (*qp.cast::<Qp>()).send.as_ref().unwrap_unchecked() }
}

/// Posts a send or a write with the usual flags, whose data `fill` gives, alone or in a run. Does
/// nothing if it is anything else or is refused.
///
/// # Safety
/// The request is valid.
#[inline(always)]
unsafe fn try_one<const F: usize, const T: usize>(
    queue: &mut SendQueue,
    wr: &ibv_send_wr,
    run: Option<&mut Run>,
    fill: impl Fn(&SendQueue, &mut Draft) -> Result<(), Refusal>,
) -> bool {
    let (family, transport) = (FAMILIES[F], TRANSPORTS[T]);
    // SAFETY: the draft does not leave this function.
    let Some(slot) = (unsafe { queue.vacancy() }) else { return false };
    // A macro, so that each operation gets its own straight code.
    macro_rules! post {
        ($operation:expr) => {{
            let operation = $operation;
            if !operation.opcode().suits(family, transport) {
                return false;
            }
            let mut draft =
                queue.start(slot, transport, operation, Flags(wr.send_flags & Flags::USUAL));
            // SAFETY: the caller's promise.
            if unsafe { address::<T>(&mut draft, wr) }.is_err() || fill(queue, &mut draft).is_err()
            {
                cold_path();
                return false;
            }
            queue.accept(&draft, wr.wr_id);
            match run {
                Some(run) => run.publish(family, queue.seal(family, draft)),
                None => queue.post(family, draft),
            }
            true
        }};
    }
    // A few predictable tests cost less than a jump through a table.
    let opcode = wr.opcode;
    if transport == Transport::Raw {
        false
    } else if opcode & 1 == 0 {
        match opcode {
            IBV_WR_SEND => post!(Operation::Send),
            IBV_WR_RDMA_WRITE => post!(Operation::Write(remote(wr))),
            _ => false,
        }
    } else {
        match opcode {
            IBV_WR_SEND_WITH_IMM => post!(Operation::SendWithImmediate(wr.imm_data)),
            IBV_WR_RDMA_WRITE_WITH_IMM => {
                post!(Operation::WriteWithImmediate(remote(wr), wr.imm_data))
            }
            _ => false,
        }
    }
}

#[inline(never)]
unsafe extern "C" fn post_any<const F: usize, const T: usize>(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: as for `usual`.
    unsafe {
        let Some(held) = contained(None, || Some(sending(qp).lock().hold())) else {
            return libc::EIO;
        };
        let queue = &mut (*sending(qp).unguarded()).queue;
        let outcome = contained(None, move || Some(post_list::<F, T>(queue, first)));
        held.release();
        match outcome {
            Some(Ok(())) => 0,
            Some(Err((refusal, wr))) => refuse(refusal, wr, bad),
            None => libc::EIO,
        }
    }
}

/// Posts any list as far as it is acceptable (C22), or else says why and where it stopped.
///
/// # Safety
/// The requests are valid.
#[inline(never)]
unsafe fn post_list<const F: usize, const T: usize>(
    queue: &mut SendQueue,
    first: *mut ibv_send_wr,
) -> Result<(), (Refusal, *mut ibv_send_wr)> {
    let (family, mut run, mut next) = (FAMILIES[F], queue.run(), first);
    // SAFETY: the caller's promise; each draft is published before the next is begun.
    unsafe {
        while let Some(wr) = next.as_ref() {
            let is_usual = wr.send_flags & !Flags::USUAL == 0
                && has_one_entry(wr)
                && try_gather::<F, T>(queue, wr, Some(&mut run));
            if !is_usual {
                cold_path();
                match draft_of::<F, T>(queue, wr) {
                    Ok(draft) if next == first && wr.next.is_null() => {
                        queue.post(family, draft);
                        return Ok(());
                    }
                    Ok(draft) => run.publish(family, queue.seal(family, draft)),
                    Err(refusal) => {
                        queue.ring(family, run);
                        return Err((refusal, next));
                    }
                }
            }
            next = wr.next;
        }
    }
    queue.ring(family, run);
    Ok(())
}

/// Builds any request, and gives it its slot.
///
/// # Safety
/// The request is valid, and the draft is used only while the queue lives.
#[inline(never)]
unsafe fn draft_of<const F: usize, const T: usize>(
    queue: &mut SendQueue,
    wr: &ibv_send_wr,
) -> Result<Draft, Refusal> {
    // SAFETY: the caller's promise; the opcode says which members of the request are in use.
    unsafe {
        let list = || entries(wr.sg_list, wr.num_sge as usize);
        let atomic = &wr.wr.atomic;
        let target = || Remote { address: atomic.remote_addr, key: atomic.rkey };
        let (operation, list) = match wr.opcode {
            IBV_WR_SEND => (Operation::Send, list()?),
            IBV_WR_RDMA_WRITE => (Operation::Write(remote(wr)), list()?),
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
        build::<F, T>(queue, wr, operation, list)
    }
}

/// Gives a draft the destination that its transport demands.
///
/// # Safety
/// The request is valid.
#[inline(always)]
unsafe fn address<const T: usize>(draft: &mut Draft, wr: &ibv_send_wr) -> Result<(), Refusal> {
    // SAFETY: the caller's promise; the transport says which members of the request are in use.
    unsafe {
        match (TRANSPORTS[T], &wr.wr.ud) {
            (Transport::Ud, to) => {
                draft.address(&ah(to.ah)?.driver.vector.segment(to.remote_qpn, to.remote_qkey))
            }
            (Transport::Xrc, _) => draft.set_remote_srq(wr.remote_srqn),
            _ => {}
        }
    }
    Ok(())
}

/// # Safety
/// As for [`draft_of`], and `list` is the request's own.
#[inline(always)]
unsafe fn build<const F: usize, const T: usize>(
    queue: &mut SendQueue,
    wr: &ibv_send_wr,
    operation: Operation,
    list: &[Sge],
) -> Result<Draft, Refusal> {
    let (family, is_inline) = (FAMILIES[F], wr.send_flags & IBV_SEND_INLINE != 0);
    // SAFETY: the caller's promise; the entries of an inline request or a raw frame name the program's
    // own memory.
    unsafe {
        let mut draft = queue.begin((family, TRANSPORTS[T]), operation, Flags(wr.send_flags))?;
        address::<T>(&mut draft, wr)?;
        if TRANSPORTS[T] == Transport::Raw {
            draft.set_destination_mac(destination_mac(list.first().map(|entry| bytes(entry)))?);
        }
        match list {
            [only] if is_inline => queue.inline(family, &mut draft, bytes(only))?,
            [_, _, ..] if is_inline => {
                queue.check_entries(list.len())?;
                draft = queue.inline_parts(draft, list.iter().map(|entry| bytes(entry)))?;
            }
            _ => queue.gather(family, &mut draft, list)?,
        }
        queue.accept(&draft, wr.wr_id);
        Ok(draft)
    }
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
    unsafe {
        if length == 0 { &[] } else { slice::from_raw_parts(start, length.min(i32::MAX as usize)) }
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
