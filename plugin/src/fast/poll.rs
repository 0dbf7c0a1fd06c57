//! `ibv_poll_cq`, and arming.

use gilboa::driver::ring::{Completed, CompletionRing, Ids, Polled, Traits};
use gilboa::driver::wqe::Family;
use gilboa::driver::wqe::cqe::{Cqe, Meaning, Source};
use gilboa_ibverbs::{IBV_WC_GRH, IBV_WC_IP_CSUM_OK, IBV_WC_SUCCESS, ibv_cq, ibv_wc};
use libc::c_int;

use super::{Cq, FAMILIES, contained};

/// What the C providers return for a CQE that they cannot place.
const STRAY: c_int = -2;

pub(super) unsafe extern "C" fn poll_cq<const F: usize>(
    cq: *mut ibv_cq,
    most: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    // SAFETY: libibverbs has read this CQ's context, so it is one of ours. The rest is passed on.
    unsafe {
        let ring = (*cq.cast::<Cq>()).ring.enter_at_once();
        if ring.is_some_and(|ring| !ring.is_ready(FAMILIES[F])) {
            return 0;
        }
        poll_any::<F>(cq, most, wc)
    }
}

#[inline(never)]
unsafe extern "C" fn poll_any<const F: usize>(
    cq: *mut ibv_cq,
    most: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    if most <= 0 || wc.is_null() {
        return if most == 0 { 0 } else { -libc::EINVAL };
    }
    // SAFETY: as in `poll_cq`; the verb's manual page demands room for `most` completions.
    contained(-libc::EIO, || unsafe { drain::<F>(&mut (*cq.cast::<Cq>()).ring.enter(), most, wc) })
}

/// # Safety
/// `wc` has room for `most` completions, which is at least 1.
#[inline(always)]
unsafe fn drain<const F: usize>(ring: &mut CompletionRing, most: c_int, wc: *mut ibv_wc) -> c_int {
    let family = FAMILIES[F];
    let mut count = 0;
    loop {
        // SAFETY: the caller's promise.
        match ring.next(family, Ids::Plain, |completed| unsafe {
            fill(wc.add(count as usize), completed)
        }) {
            Polled::Done(()) => count += 1,
            Polled::Empty if count == 0 => return 0,
            // The completions before it are delivered first (D9).
            Polled::Stray if count == 0 => {
                ring.skip(family);
                count = STRAY;
                break;
            }
            Polled::Empty | Polled::Stray => break,
        }
        if count == most {
            break;
        }
    }
    ring.publish(family);
    count
}

/// Writes the members that mean something for this completion (C18).
///
/// # Safety
/// `wc` is writable.
#[inline(always)]
unsafe fn fill(
    wc: *mut ibv_wc,
    Completed { id, cqe, is_send, is_error, traits, .. }: Completed<'_>,
) {
    // SAFETY: the caller's promise; every member is plain data.
    let wc = unsafe { &mut *wc };
    (wc.wr_id, wc.qp_num) = (id, cqe.qp_number());
    if is_error {
        std::hint::cold_path();
        (wc.status, wc.vendor_err) = (cqe.status(), cqe.vendor_syndrome().into());
        return;
    }
    (wc.status, wc.vendor_err) = (IBV_WC_SUCCESS, 0);
    if is_send {
        let meaning = cqe.sent();
        (wc.opcode, wc.wc_flags) = (meaning.work as u32, meaning.flags.into());
        wc.byte_len = cqe.sent_byte_count();
        return;
    }
    (wc.opcode, wc.wc_flags) = (cqe.received().work as u32, receive_flags(&cqe, traits));
    (wc.byte_len, wc.imm_data) = (cqe.byte_count(), immediate(&cqe));
    (wc.src_qp, wc.slid, wc.pkey_index) = (cqe.source_qp(), cqe.source_lid(), cqe.pkey_index());
    (wc.sl, wc.dlid_path_bits) = (service_level(&cqe, traits), cqe.path_bits());
}

#[inline(always)]
pub(super) fn receive_flags(cqe: &Cqe<impl Source>, traits: Traits) -> u32 {
    let checksums = cqe.family == Family::ConnectX && traits.checksums && cqe.checksums_good();
    u32::from(cqe.received().flags)
        | (u32::from(cqe.has_grh()) * IBV_WC_GRH)
        | (u32::from(checksums) * IBV_WC_IP_CSUM_OK)
}

#[inline(always)]
pub(super) fn service_level(cqe: &Cqe<impl Source>, traits: Traits) -> u8 {
    cqe.service_level(cqe.family == Family::ConnectX && traits.ethernet)
}

/// Verbs give immediate data in network order, and an invalidated key in the host's.
#[inline(always)]
pub(super) fn immediate(cqe: &Cqe<impl Source>) -> u32 {
    let is_key = cqe.family == Family::ConnectX && cqe.received().flags == Meaning::INVALIDATED;
    if is_key { cqe.immediate() } else { cqe.immediate().to_be() }
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe { &*cq.cast::<Cq>() }.driver.arm(solicited_only != 0);
    0
}

pub(super) unsafe extern "C" fn cq_event(cq: *mut ibv_cq) {
    // SAFETY: as in `poll_cq`.
    unsafe { &*cq.cast::<Cq>() }.driver.event_read();
}
