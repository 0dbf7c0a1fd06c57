//! Wrappers around the `ibv_wr_*` calls and the polling of extended CQs.

use std::mem;

use gilboa_ibverbs::*;
use libc::{c_int, c_void};

use super::model::{Model, model, model_for, this_thread};
use super::request::{Datagram, Request, sane_list};
use super::{classic, completions, is_on, is_tracing, posts, trace};
use crate::boundary::contain;

/// Defines, for each `ibv_wr_*` call, a wrapper that first notes it in the QP's batch. A call that
/// names an opcode starts a request; the others add to the latest.
macro_rules! builders {
    ($(
        $name:ident($($argument:ident: $type:ty),*)
        $(as $opcode:ident)? $(=> |$request:ident| $note:expr)?;
    )*) => {
        $(unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: the arguments are the program's, and go where it meant them to.
            contain((), || unsafe {
                let mut model = model();
                let Some(noted) = model.qps.get_mut(&qp.addr()) else { return };
                $(
                    let (id, flags) = ((*qp).wr_id, (*qp).wr_flags & !IBV_SEND_INLINE);
                    let opcode = Some($opcode);
                    noted.batch.push(Request { id, flags, opcode, ..Default::default() });
                )?
                $(if let Some($request) = noted.batch.last_mut() {
                    $note;
                })?
                if let Some(fast) = noted.unwrapped.as_ref().and_then(|table| table.$name) {
                    fast(qp, $($argument),*);
                }
            })
        })*

        fn wrap_builders(qp: &mut ibv_qp_ex) {
            $(qp.$name = qp.$name.and(Some($name));)*
        }
    };
}

builders! {
    wr_send() as IBV_WR_SEND;
    wr_send_imm(immediate: u32) as IBV_WR_SEND_WITH_IMM;
    wr_send_inv(key: u32) as IBV_WR_SEND_WITH_INV;
    wr_local_inv(key: u32) as IBV_WR_LOCAL_INV;
    wr_bind_mw(mw: *mut ibv_mw, key: u32, info: *const ibv_mw_bind_info) as IBV_WR_BIND_MW;
    wr_rdma_read(key: u32, at: u64) as IBV_WR_RDMA_READ => |it| it.remote = Some((at, key));
    wr_rdma_write(key: u32, at: u64) as IBV_WR_RDMA_WRITE => |it| it.remote = Some((at, key));
    wr_rdma_write_imm(key: u32, at: u64, immediate: u32) as IBV_WR_RDMA_WRITE_WITH_IMM
        => |it| it.remote = Some((at, key));
    wr_atomic_fetch_add(key: u32, at: u64, add: u64) as IBV_WR_ATOMIC_FETCH_AND_ADD
        => |it| it.remote = Some((at, key));
    wr_atomic_cmp_swp(key: u32, at: u64, compare: u64, swap: u64) as IBV_WR_ATOMIC_CMP_AND_SWP
        => |it| it.remote = Some((at, key));
    wr_set_ud_addr(ah: *mut ibv_ah, number: u32, qkey: u32)
        => |it| it.datagram = Some(Datagram { qp: number, qkey });
    wr_set_xrc_srqn(number: u32) => |it| it.remote_srq = number;
    wr_set_sge(lkey: u32, addr: u64, length: u32)
        => |it| it.set_sges(&ibv_sge { addr, length, lkey }, 1);
    wr_set_sge_list(count: usize, list: *const ibv_sge) => |it| it.set_sges(list, count as i64);
    wr_set_inline_data(addr: *mut c_void, length: usize)
        => |it| set_inline(it, &[ibv_data_buf { addr, length }]);
    wr_set_inline_data_list(count: usize, list: *const ibv_data_buf)
        => |it| set_inline(it, sane_list(list, count as i64));
}

fn set_inline(request: &mut Request, buffers: &[ibv_data_buf]) {
    let as_sge = |buffer: &ibv_data_buf| ibv_sge {
        addr: buffer.addr.addr() as u64,
        length: buffer.length.try_into().unwrap_or(u32::MAX),
        lkey: 0,
    };
    request.flags |= IBV_SEND_INLINE;
    request.sges = buffers.iter().map(as_sge).collect();
    request.sge_count = buffers.len() as i64;
}

/// Puts the wrappers in a new QP's table, if checking or tracing is on.
pub(crate) fn wrap_qp(qp: &mut ibv_qp_ex) {
    let at = (&raw const *qp).addr();
    if let Some(noted) = is_on().then(model).as_mut().and_then(|model| model.qps.get_mut(&at)) {
        noted.unwrapped = Some(Box::new(*qp));
        wrap_builders(qp);
        qp.wr_start = Some(wr_start);
        qp.wr_complete = Some(wr_complete);
        qp.wr_abort = Some(wr_abort);
    }
}

fn posting_table(model: &Model, qp: *mut ibv_qp_ex) -> Option<&ibv_qp_ex> {
    model.qps.get(&qp.addr())?.unwrapped.as_deref()
}

unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    contain((), || {
        let mut model = model_for(qp.addr());
        if let Some(fast) = posting_table(&model, qp).and_then(|table| table.wr_start) {
            // SAFETY: the QP is the program's, and goes to the function that it meant to call.
            unsafe { fast(qp) };
            model.sessions.insert(qp.addr(), this_thread());
        }
    })
}

fn end_batch(model: &mut Model, qp: *mut ibv_qp_ex) -> Vec<Request> {
    model.sessions.remove(&qp.addr());
    model.qps.get_mut(&qp.addr()).map(|qp| mem::take(&mut qp.batch)).unwrap_or_default()
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    contain(libc::EIO, || {
        let mut model = model();
        let fast = posting_table(&model, qp).and_then(|table| table.wr_complete);
        // SAFETY: the QP is the program's, and goes to the function that it meant to call.
        let errno = fast.map_or(libc::EINVAL, |fast| unsafe { fast(qp) });
        let batch = end_batch(&mut model, qp);
        match errno {
            0 => classic::sent(&mut model, qp.addr(), batch),
            _ => posts::refused(&model, "ibv_wr_complete", qp.addr(), &batch, errno),
        }
        errno
    })
}

unsafe extern "C" fn wr_abort(qp: *mut ibv_qp_ex) {
    contain((), || {
        let mut model = model();
        if let Some(fast) = posting_table(&model, qp).and_then(|table| table.wr_abort) {
            // SAFETY: the QP is the program's, and goes to the function that it meant to call.
            unsafe { fast(qp) };
        }
        end_batch(&mut model, qp);
    })
}

/// Puts the wrappers in a new CQ's table, if checking or tracing is on.
pub(crate) fn wrap_cq(cq: &mut ibv_cq_ex) {
    let at = (&raw const *cq).addr();
    if let Some(noted) = is_on().then(model).as_mut().and_then(|model| model.cqs.get_mut(&at)) {
        noted.unwrapped = Some(Box::new(*cq));
        cq.start_poll = Some(start_poll);
        cq.next_poll = Some(next_poll);
        cq.end_poll = Some(end_poll);
    }
}

fn polling_table(model: &Model, cq: *mut ibv_cq_ex) -> Option<&ibv_cq_ex> {
    model.cqs.get(&cq.addr())?.unwrapped.as_deref()
}

/// Moves to the next completion by `step`, and takes note of it.
///
/// # Safety
/// The CQ is live, and `step` returns 0 only if it has a current completion afterwards.
unsafe fn advance(
    model: &mut Model,
    cq: *mut ibv_cq_ex,
    step: impl FnOnce(&ibv_cq_ex) -> Option<c_int>,
) -> c_int {
    let is_empty = is_tracing() && !trace::next_completion(model, cq.addr());
    let errno = match polling_table(model, cq) {
        Some(_) if is_empty => libc::ENOENT,
        table => table.and_then(step).unwrap_or(libc::EINVAL),
    };
    if errno != 0 {
        model.cqs.entry(cq.addr()).and_modify(|cq| cq.empty_polls += 1);
        return errno;
    }
    // SAFETY: the caller's promise.
    let completion = unsafe {
        let read = |field: Option<unsafe extern "C" fn(_) -> u32>| field.map_or(0, |read| read(cq));
        ibv_wc {
            wr_id: (*cq).wr_id,
            status: (*cq).status,
            opcode: read((*cq).read_opcode),
            vendor_err: read((*cq).read_vendor_err),
            qp_num: read((*cq).read_qp_num),
            ..Default::default()
        }
    };
    completions::completed(model, cq.addr(), &completion);
    0
}

/// # Safety
/// The arguments are as `ibv_start_poll` demands.
unsafe fn begin_poll(model: &mut Model, cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the caller's promise.
    let errno = unsafe { advance(model, cq, |fast| Some(fast.start_poll?(cq, attr))) };
    model.cqs.entry(cq.addr()).and_modify(|cq| cq.is_being_polled = errno == 0);
    errno
}

/// # Safety
/// The CQ is live, and no other thread is polling it.
unsafe fn finish_poll(model: &mut Model, cq: *mut ibv_cq_ex) {
    let was_begun =
        model.cqs.get_mut(&cq.addr()).is_some_and(|cq| mem::take(&mut cq.is_being_polled));
    if let Some(fast) =
        polling_table(model, cq).and_then(|table| table.end_poll).filter(|_| was_begun)
    {
        // SAFETY: the caller's promise, and a poll has been started.
        unsafe { fast(cq) };
    }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    contain(libc::EIO, || {
        let mut model = model_for(cq.addr());
        // SAFETY: the arguments are the program's, and go to the function that it meant to call.
        let errno = unsafe { begin_poll(&mut model, cq, attr) };
        if errno == 0 {
            model.sessions.insert(cq.addr(), this_thread());
        }
        errno
    })
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the CQ is the program's, and the fast functions are called in their order.
    contain(libc::EIO, || unsafe {
        let mut model = model();
        if !is_tracing() {
            return advance(&mut model, cq, |fast| Some(fast.next_poll?(cq)));
        }
        // The ring cannot be looked into during a poll, so each completion gets one of its own.
        finish_poll(&mut model, cq);
        begin_poll(&mut model, cq, &mut ibv_poll_cq_attr::default())
    })
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    contain((), || {
        let mut model = model();
        // SAFETY: the CQ is the program's.
        unsafe { finish_poll(&mut model, cq) };
        model.sessions.remove(&cq.addr());
    })
}
