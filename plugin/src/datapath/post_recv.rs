//! `ibv_post_recv`, `ibv_post_srq_recv` and `ibv_post_wq_recv`.
//!
//! [`post_any`] takes any call. The same steps are compiled again for a lone receive of one entry or
//! of two, and for a list of receives of one. The lock is entered once, and handed from function to
//! function.

use std::hint::cold_path;

use gilboa_doorbell::{BiasedLock, Guard, Held};
use gilboa_driver::family::{ConnectX, Select};
use gilboa_driver::queue::{PostError, Receives, UnrungReceives};
use gilboa_ibverbs::{ibv_qp, ibv_recv_wr, ibv_srq, ibv_wq};
use gilboa_wqe::segment::Sge;
use libc::c_int;

use super::send_wr::entries;
use super::{Qp, Srq, Wq, refuse, start_on_cache_line};

type Bad = *mut *mut ibv_recv_wr;

pub(super) unsafe extern "C" fn post_recv<F: Select>(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: libibverbs has read this QP's context, so it is one of ours. The rest is passed on.
    unsafe {
        match &(*qp.cast::<Qp>()).receive {
            Some(lock) => post::<F, _>(lock, wr, bad),
            None => no_queue(qp, wr, bad),
        }
    }
}

pub(super) unsafe extern "C" fn post_srq_recv<F: Select>(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: as in `post_recv`.
    unsafe { post::<F, _>(&(*srq.cast::<Srq>()).queue, wr, bad) }
}

pub(super) unsafe extern "C" fn post_wq_recv(
    wq: *mut ibv_wq,
    wr: *mut ibv_recv_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: the function came out of this WQ, so it is one of ours. The rest is passed on.
    unsafe { post::<ConnectX, _>(&(*wq.cast::<Wq>()).queue, wr, bad) }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn no_queue(_: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: Bad) -> c_int {
    // SAFETY: `bad` is the verb's own argument.
    unsafe { refuse(PostError::NoQueue, wr, bad) }
}

/// The entries of a request that has just `N`, all of an ordinary length.
///
/// # Safety
/// The request is valid.
#[inline(always)]
unsafe fn exactly<const N: usize>(wr: &ibv_recv_wr) -> Option<&[Sge; N]> {
    // SAFETY: the list has that many entries, and `Sge` has the layout of `ibv_sge`.
    let list =
        (wr.num_sge == N as c_int).then(|| unsafe { wr.sg_list.cast::<[Sge; N]>().as_ref() })?;
    list.filter(|list| list.iter().all(Sge::is_ordinary))
}

/// # Safety
/// The requests and their lists are valid, and `bad` is null or writable.
#[inline(always)]
unsafe fn post<F: Select, Q: Receives>(
    lock: &BiasedLock<Q>,
    wr: *mut ibv_recv_wr,
    bad: Bad,
) -> c_int {
    start_on_cache_line();
    // SAFETY: the arguments are the verb's, and each way on gets the lock once.
    unsafe {
        let Some(queue) = lock.lock_if_biased() else {
            return post_contended::<F, Q>(lock, wr, bad);
        };
        let Some(request) = wr.as_ref().filter(|request| request.next.is_null()) else {
            cold_path();
            return post_list::<F, Q>(lock, wr, bad, queue.hold());
        };
        if queue.known_room() == 0 {
            cold_path();
            return post_one::<F, Q, 1>(lock, wr, bad, queue.hold());
        }
        finish_one::<F, Q, 1>(lock, queue, request, bad)
    }
}

/// # Safety
/// As for [`post`]. `queue` is that lock's, and the request is alone.
#[inline(always)]
unsafe fn finish_one<F: Select, Q: Receives, const ENTRIES: usize>(
    lock: &BiasedLock<Q>,
    mut queue: Guard<'_, Q>,
    request: *const ibv_recv_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: the request is valid, and the lock is passed on.
    unsafe {
        if let Some(list) = exactly::<ENTRIES>(&*request)
            && queue.post::<F>((*request).wr_id, list.each_ref().map(Sge::segment)).is_ok()
        {
            return 0;
        }
        cold_path();
        if ENTRIES == 1 && (*request).num_sge == 2 {
            return post_one::<F, Q, 2>(lock, request.cast_mut(), bad, queue.hold());
        }
        post_any::<F, Q>(lock, request.cast_mut(), bad, queue.hold(), UnrungReceives::default())
    }
}

/// A lone receive that has a header apart from its payload, or has to look ahead, as each does in a
/// queue that is kept full.
///
/// # Safety
/// As for [`post_list`], and the request is alone.
#[inline(never)]
unsafe extern "C" fn post_one<F: Select, Q: Receives, const ENTRIES: usize>(
    lock: &BiasedLock<Q>,
    wr: *mut ibv_recv_wr,
    bad: Bad,
    held: Held,
) -> c_int {
    // SAFETY: the lock is held.
    unsafe { finish_one::<F, Q, ENTRIES>(lock, lock.resume(held), wr, bad) }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn post_contended<F: Select, Q: Receives>(
    lock: &BiasedLock<Q>,
    wr: *mut ibv_recv_wr,
    bad: Bad,
) -> c_int {
    // SAFETY: as in `post`.
    unsafe {
        match wr.as_ref().is_some_and(|request| request.next.is_null()) {
            true => post_one::<F, Q, 1>(lock, wr, bad, lock.lock().hold()),
            false => post_list::<F, Q>(lock, wr, bad, lock.lock().hold()),
        }
    }
}

/// Posts a list for as long as its requests have one entry each.
///
/// # Safety
/// As for [`post`], and `held` is that lock.
#[inline(never)]
unsafe extern "C" fn post_list<F: Select, Q: Receives>(
    lock: &BiasedLock<Q>,
    mut wr: *mut ibv_recv_wr,
    bad: Bad,
    held: Held,
) -> c_int {
    start_on_cache_line();
    // SAFETY: the lock is held, and passed on with the batch. The requests are valid.
    unsafe {
        let mut queue = lock.resume(held);
        let mut batch = queue.batch::<F>();
        batch.push_while(
            #[inline(always)]
            || {
                let (request, [entry]) = (wr.as_ref()?, exactly(&*wr)?);
                wr = request.next;
                Some((request.wr_id, entry.segment_by_one_load()))
            },
        );
        if !wr.is_null() {
            cold_path();
            let unrung = batch.suspend();
            return post_any::<F, Q>(lock, wr, bad, queue.hold(), unrung);
        }
    }
    0
}

/// Posts any list as far as it is acceptable, and tells the card of that much (C22).
///
/// # Safety
/// As for [`post_list`], and `unrung` is a batch of that queue.
#[inline(never)]
unsafe extern "C" fn post_any<F: Select, Q: Receives>(
    lock: &BiasedLock<Q>,
    mut wr: *mut ibv_recv_wr,
    bad: Bad,
    held: Held,
    unrung: UnrungReceives,
) -> c_int {
    start_on_cache_line();
    // SAFETY: the lock is held, and the requests are valid.
    unsafe {
        let mut queue = lock.resume(held);
        let mut batch = queue.resume::<F>(unrung);
        while let Some(request) = wr.as_ref() {
            let pushed = match entries(request.sg_list, request.num_sge as usize) {
                Ok(list) => batch.push(request.wr_id, list),
                Err(error) => Err(error),
            };
            if let Err(error) = pushed {
                cold_path();
                drop(batch);
                drop(queue);
                return refuse(error, wr, bad);
            }
            wr = request.next;
        }
    }
    0
}
