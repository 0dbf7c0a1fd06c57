//! `ibv_post_send`.
//!
//! [`push`] builds any request. For each usual [`Kind`] it is compiled again, once for a lone request
//! and once within the loop over a list. What a copy cannot take it leaves as it
//! is, to the general one. The lock is entered once, and handed from function to function.

use std::hint::{assert_unchecked, cold_path};

use gilboa_doorbell::Held;
use gilboa_driver::family::{QpType, Rc, Select, Uc};
use gilboa_driver::queue::{DoorbellBatch, PostError, SendQueue, Unrung};
use gilboa_ibverbs::{ibv_qp, ibv_send_wr};
use gilboa_wqe::{Family, Transport};
use libc::c_int;

use super::objects::Sending;
use super::send_wr::{Kind, push, usual_kinds};
use super::{Qp, refuse, specialised, start_on_cache_line};

type Bad = *mut *mut ibv_send_wr;
/// The verb, once it holds the QP's send lock.
type PostHeld = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, Bad, Held) -> c_int;

/// The code for one family and transport.
pub(super) struct SendFunctions {
    lone: [PostHeld; Kind::COUNT],
    list: PostHeld,
}

impl SendFunctions {
    pub(super) fn of(family: Family, transport: Transport) -> &'static Self {
        fn table<F: Select, T: QpType>() -> &'static SendFunctions {
            const {
                // What UC takes has the same WQE on RC.
                match T::TRANSPORT {
                    Transport::Uc => &SendFunctions::new::<F, Uc, Rc>(),
                    _ => &SendFunctions::new::<F, T, T>(),
                }
            }
        }
        specialised!(family, transport => table())
    }

    /// The code for a request that is alone.
    #[inline(always)]
    fn for_lone(&self, wr: &ibv_send_wr) -> PostHeld {
        Kind::of(wr).map_or(self.list, |kind| self.lone[kind.0])
    }

    const fn new<F: Select, T: QpType, Like: QpType>() -> Self {
        let list: PostHeld = post_list::<F, T>;
        let mut all = Self { lone: [list; _], list };
        macro_rules! fill {
            ($($kind:literal $(| $sharing:literal)?,)*) => {$(
                if Kind($kind).suits(T::TRANSPORT) {
                    all.lone[$kind] = post_one::<F, Like, $kind>;
                    $(all.lone[$sharing] = all.lone[$kind];)?
                }
            )*};
        }
        usual_kinds!(fill);
        all
    }
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
) -> c_int {
    start_on_cache_line();
    // SAFETY: libibverbs has read this QP's context, so it is one of ours. The requests are valid, as
    // the verb's manual page demands.
    unsafe {
        match (*qp.cast::<Qp>()).send.as_ref().and_then(|lock| lock.lock_if_biased()) {
            Some(send) => dispatch(qp, wr, bad, send.hold()),
            None => post_contended(qp, wr, bad),
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn post_contended(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: Bad) -> c_int {
    // SAFETY: as in `post_send`.
    unsafe {
        match &(*qp.cast::<Qp>()).send {
            Some(lock) => dispatch(qp, wr, bad, lock.lock().hold()),
            None => refuse(PostError::NoQueue, wr, bad),
        }
    }
}

/// # Safety
/// The QP is ours, and `held` is its send lock. The requests are valid, and `bad` is null or writable.
#[inline(always)]
unsafe fn dispatch(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: Bad, held: Held) -> c_int {
    // SAFETY: the lock is held, and passed on with the arguments.
    unsafe {
        let Sending { functions, queue, .. } = &*Qp::send_lock(qp).unguarded();
        let Some(lone) = wr.as_ref() else {
            cold_path();
            return (functions.list)(qp, wr, bad, held);
        };
        if !lone.next.is_null() {
            cold_path();
            return (functions.list)(qp, wr, bad, held);
        }
        if !queue.has_known_room() {
            return look_ahead(qp, wr, bad, held);
        }
        match Kind::of(lone) {
            Some(kind) => functions.lone[kind.0](qp, wr, bad, held),
            None => look_ahead(qp, wr, bad, held),
        }
    }
}

/// Goes on from [`dispatch`] with a lone request that has no known room, or is of a rare kind.
#[cold]
#[inline(never)]
unsafe extern "C" fn look_ahead(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
    held: Held,
) -> c_int {
    // SAFETY: as in `dispatch`.
    unsafe {
        let Sending { functions, queue, .. } = &mut *Qp::send_lock(qp).unguarded();
        queue.look_ahead();
        let post = if queue.has_known_room() { functions.for_lone(&*wr) } else { functions.list };
        post(qp, wr, bad, held)
    }
}

/// # Safety
/// As for [`dispatch`]. The request is alone and of this kind, and the queue has known room.
unsafe extern "C" fn post_one<F: Select, T: QpType, const KIND: usize>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad: Bad,
    held: Held,
) -> c_int {
    start_on_cache_line();
    // SAFETY: `held` is this QP's send lock, under which the room was seen.
    unsafe {
        let mut send = Qp::send_lock(qp).resume(held);
        assert_unchecked(send.queue.has_known_room());
        let mut batch = send.queue.batch::<F, T>();
        if push::<_, _, false>(&mut batch, &*wr, Some(Kind(KIND))).is_err() {
            cold_path();
            return (send.functions.list)(qp, wr, bad, send.hold());
        }
        batch.commit();
    }
    0
}

/// Posts any list as far as it is acceptable, and rings for that much (C22).
///
/// # Safety
/// As for [`dispatch`].
unsafe extern "C" fn post_list<F: Select, T: QpType>(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad: Bad,
    held: Held,
) -> c_int {
    start_on_cache_line();
    // SAFETY: the lock is this QP's, the requests are valid, and the batch stays with its queue.
    unsafe {
        let mut send = Qp::send_lock(qp).resume(held);
        let (mut batch, mut error) = (send.queue.batch::<F, T>(), None);
        while let Some(request) = wr.as_ref() {
            macro_rules! push_by_kind {
                ($($kind:literal $(| $sharing:literal)?,)*) => {
                    match Kind::of(request) {
                        $(Some(Kind($kind $(| $sharing)?)) if const { Kind($kind).suits(T::TRANSPORT) } => {
                            push_alike(&mut batch, &mut wr, Kind($kind))
                        })*
                        _ => false,
                    }
                };
            }
            if batch.has_room() && usual_kinds!(push_by_kind) {
                continue;
            }
            // Its own copy, so that the loop's can stay in registers.
            let mut unrung = batch.suspend();
            error = push_any::<F, T>(&mut send.queue, &*wr, &mut unrung).err();
            batch = send.queue.resume(unrung);
            if error.is_some() {
                break;
            }
            wr = (*wr).next;
        }
        batch.commit();
        drop(send);
        error.map_or(0, |error| refuse(error, wr, bad))
    }
}

/// Pushes the request at `wr` and, if its kind is plain, those of the same kind that follow. Returns
/// false if it has left `wr` at one that needs the general code.
///
/// # Safety
/// The requests are valid, the first is of this kind, and the queue has known room.
#[inline(always)]
unsafe fn push_alike<F: Select, T: QpType>(
    batch: &mut DoorbellBatch<'_, F, T>,
    wr: &mut *mut ibv_send_wr,
    kind: Kind,
) -> bool {
    loop {
        // SAFETY: each request that is pushed is valid and of this kind, and has been seen to have room.
        unsafe {
            assert_unchecked(batch.has_known_room());
            if push::<_, _, true>(batch, &**wr, Some(kind)).is_err() {
                cold_path();
                return false;
            }
            *wr = (**wr).next;
            let is_alike = kind.is_plain() && wr.as_ref().is_some_and(|next| kind.is_of(next));
            if !is_alike || !batch.has_known_room() {
                return true;
            }
        }
    }
}

/// # Safety
/// The request is valid, and `unrung` is a batch of `queue`.
#[cold]
#[inline(never)]
unsafe fn push_any<F: Select, T: QpType>(
    queue: &mut SendQueue,
    wr: &ibv_send_wr,
    unrung: &mut Unrung,
) -> Result<(), PostError> {
    // SAFETY: the request is valid, and the batch is the queue's.
    unsafe {
        let mut batch = queue.resume::<F, T>(*unrung);
        push::<_, _, true>(&mut batch, wr, None).map(|()| *unrung = batch.suspend())
    }
}
