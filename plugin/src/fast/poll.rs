//! `ibv_poll_cq`, and arming.

use gilboa::driver::doorbell::Held;
use gilboa::driver::ring::{Completed, CompletionRing, Ids, Outcome, Traits};
use gilboa::driver::wqe::Family;
use gilboa::driver::wqe::cqe::{Cqe, Meaning, Source, Work};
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
        let Some(ring) = (*cq.cast::<Cq>()).ring.lock_if_biased() else {
            return poll_contended::<F>(cq, most, wc);
        };
        if !ring.is_ready(FAMILIES[F]) {
            return 0;
        }
        drain::<F>(cq, most, wc, ring.hold())
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn poll_contended<const F: usize>(
    cq: *mut ibv_cq,
    most: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    // SAFETY: as in `poll_cq`.
    unsafe {
        let held = contained(None, || Some((*cq.cast::<Cq>()).ring.lock().hold()));
        held.map_or(-libc::EIO, |held| drain::<F>(cq, most, wc, held))
    }
}

/// # Safety
/// `held` is this CQ's lock. `wc` is null or has room for `most` completions, as the verb demands.
#[inline(never)]
unsafe extern "C" fn drain<const F: usize>(
    cq: *mut ibv_cq,
    most: c_int,
    wc: *mut ibv_wc,
    held: Held,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let count = match most {
            1.. if !wc.is_null() => take::<F>(&mut *(*cq.cast::<Cq>()).ring.unguarded(), most, wc),
            0 => 0,
            _ => -libc::EINVAL,
        };
        held.release();
        count
    }
}

/// # Safety
/// `wc` has room for `most` completions, which is at least 1.
#[inline(always)]
unsafe fn take<const F: usize>(
    ring: &mut CompletionRing,
    most: c_int,
    mut wc: *mut ibv_wc,
) -> c_int {
    let family = FAMILIES[F];
    let mut count = 0;
    let is_sound = ring.drain(
        family,
        Ids::Plain,
        #[inline(always)]
        move |completed| {
            // SAFETY: the caller's promise.
            fill(unsafe { &mut *wc }, completed);
            wc = wc.wrapping_add(1);
        },
        #[inline(always)]
        |()| {
            count += 1;
            count < most
        },
    );
    // The completions before a stray entry are delivered first (D9).
    if !is_sound && count == 0 {
        ring.skip(family);
        count = STRAY;
    }

    ring.publish(family);
    count
}

/// Writes the members that mean something for this completion (C18).
#[inline(always)]
fn fill(wc: &mut ibv_wc, Completed { id, qp_number, outcome, cqe }: Completed<'_>) {
    match outcome {
        Outcome::Failed { .. } => {
            (wc.status, wc.vendor_err) = (cqe.status(), cqe.vendor_syndrome().into())
        }
        Outcome::Sent(Meaning { work, flags }) => {
            if work as u8 >= Work::Read as u8 {
                wc.byte_len = cqe.sent_byte_count();
            }
            (wc.status, wc.vendor_err) = (IBV_WC_SUCCESS, 0);
            (wc.opcode, wc.wc_flags) = (work as u32, flags.into());
        }
        Outcome::Received(meaning, traits) => {
            let (work, flags) = (meaning.work, receive_flags(&cqe, meaning, traits));
            let immediate = immediate(&cqe, meaning);

            (wc.sl, wc.dlid_path_bits) = (service_level(&cqe, traits), cqe.path_bits());
            (wc.opcode, wc.wc_flags, wc.imm_data) = (work as u32, flags, immediate);
            (wc.status, wc.vendor_err, wc.byte_len) = (IBV_WC_SUCCESS, 0, cqe.byte_count());
            (wc.src_qp, wc.slid, wc.pkey_index) =
                (cqe.source_qp(), cqe.source_lid(), cqe.pkey_index());
        }
    }
    (wc.wr_id, wc.qp_num) = (id, qp_number);
}

#[inline(always)]
pub(super) fn receive_flags(cqe: &Cqe<impl Source>, meaning: Meaning, traits: Traits) -> u32 {
    let checksums = cqe.family == Family::ConnectX && traits.checksums() && cqe.checksums_good();
    u32::from(meaning.flags)
        | (u32::from(cqe.has_grh()) * IBV_WC_GRH)
        | (u32::from(checksums) * IBV_WC_IP_CSUM_OK)
}

#[inline(always)]
pub(super) fn service_level(cqe: &Cqe<impl Source>, traits: Traits) -> u8 {
    cqe.service_level(cqe.family == Family::ConnectX && traits.ethernet())
}

/// Verbs give immediate data in network order, and an invalidated key in the host's.
#[inline(always)]
pub(super) fn immediate(cqe: &Cqe<impl Source>, meaning: Meaning) -> u32 {
    let is_key = cqe.family == Family::ConnectX && meaning.flags == Meaning::INVALIDATED;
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
