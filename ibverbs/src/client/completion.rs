//! Completion queues and channels.

use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use super::Context;
use super::handle::{Handle, Parent, check, extended, member, operation, readable, resource};
use super::library::loaded;
use crate::*;

resource! {
    /// A completion channel.
    Channel(ibv_comp_channel)
}
resource! {
    /// A completion queue, classic or extended.
    Cq(ibv_cq) { fields: Option<u64> }
}

/// A completion that was read through the extended interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamped {
    /// The fields that the queue was created with; the others are zero.
    pub wc: ibv_wc,
    /// The card's clock at completion, if the queue was created with it.
    pub timestamp: Option<u64>,
}

impl Context {
    /// Opens a completion channel.
    pub fn create_channel(&self) -> io::Result<Channel> {
        // SAFETY: the context is live.
        let create = || unsafe { (loaded().ibv_create_comp_channel)(self.raw()) };
        let destroy = loaded().ibv_destroy_comp_channel;
        Ok(Channel { handle: Handle::new(create, destroy, vec![self.handle.clone()])? })
    }

    /// Creates a queue for at least `entries` completions.
    pub fn create_cq(&self, entries: i32, channel: Option<&Channel>) -> io::Result<Cq> {
        let raw_channel = channel.map_or(ptr::null_mut(), Channel::raw);
        // SAFETY: the context and channel are live.
        let create = || unsafe {
            (loaded().ibv_create_cq)(self.raw(), entries, ptr::null_mut(), raw_channel, 0)
        };
        let handle = Handle::new(create, loaded().ibv_destroy_cq, self.cq_parents(channel))?;
        Ok(Cq { handle, fields: None })
    }

    /// Creates an extended queue whose completions have the `IBV_WC_EX_WITH_*` fields `wc_flags`.
    pub fn create_cq_ex(
        &self,
        cqe: u32,
        channel: Option<&Channel>,
        wc_flags: u64,
    ) -> io::Result<Cq> {
        // SAFETY: no pointer is set, and locking stays on.
        unsafe {
            self.create_cq_with(
                ibv_cq_init_attr_ex { cqe, wc_flags, ..Default::default() },
                channel,
            )
        }
    }

    /// Creates an extended queue from any attributes.
    ///
    /// # Safety
    /// A parent domain must outlive the queue. If it has a thread domain, or the flags say
    /// single-threaded, only one thread at a time may use the queue.
    pub unsafe fn create_cq_with(
        &self,
        mut attr: ibv_cq_init_attr_ex,
        channel: Option<&Channel>,
    ) -> io::Result<Cq> {
        let create = extended!(self.raw(), create_cq_ex)?;
        attr.channel = channel.map_or(ptr::null_mut(), Channel::raw);
        let fields = Some(attr.wc_flags);
        // SAFETY: the context and channel are live, and the caller vouches for the rest.
        let create = || unsafe { create(self.raw(), &mut attr) }.cast();
        let handle = Handle::new(create, loaded().ibv_destroy_cq, self.cq_parents(channel))?;
        Ok(Cq { handle, fields })
    }

    fn cq_parents(&self, channel: Option<&Channel>) -> Vec<Parent> {
        vec![channel.map_or(self.handle.clone() as Parent, |channel| channel.handle.clone())]
    }
}

impl Channel {
    /// The queue of the next event, which is acknowledged, or `None` if none comes within `limit`.
    pub fn next_event(&self, limit: Duration) -> io::Result<Option<*mut ibv_cq>> {
        if !readable(member!(self, fd), limit)? {
            return Ok(None);
        }
        let (mut cq, mut user) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and an event's queue lives until it is acknowledged.
        unsafe {
            check((loaded().ibv_get_cq_event)(self.raw(), &mut cq, &mut user))?;
            (loaded().ibv_ack_cq_events)(cq, 1);
        }
        Ok(Some(cq))
    }
}

impl Cq {
    /// How many completions it can hold.
    pub fn capacity(&self) -> i32 {
        member!(self, cqe)
    }

    /// Fills the start of `completions` with what has arrived, and returns how many.
    pub fn poll_into(&self, completions: &mut [ibv_wc]) -> io::Result<usize> {
        let (poll, room) =
            (operation!(self, poll_cq), completions.len().try_into().unwrap_or(i32::MAX));
        // SAFETY: the queue is live, and there is room for that many.
        let count = unsafe { poll(self.raw(), room, completions.as_mut_ptr()) };
        count.try_into().map_err(|_| io::Error::other(format!("ibv_poll_cq returned {count}")))
    }

    /// At most `most` completions that have arrived.
    pub fn poll(&self, most: usize) -> io::Result<Vec<ibv_wc>> {
        let mut completions = vec![ibv_wc::default(); most];
        let count = self.poll_into(&mut completions)?;
        completions.truncate(count);
        Ok(completions)
    }

    /// Polls until exactly `count` completions have come, for at most `limit`.
    pub fn wait(&self, count: usize, limit: Duration) -> io::Result<Vec<ibv_wc>> {
        gather(count, limit, |most| self.poll(most))
    }

    /// Like [`Self::wait`], through the extended interface.
    pub fn wait_ex(&self, count: usize, limit: Duration) -> io::Result<Vec<Stamped>> {
        gather(count, limit, |most| self.poll_ex(most))
    }

    /// Like [`Self::poll`], in one batch of the extended interface.
    pub fn poll_ex(&self, most: usize) -> io::Result<Vec<Stamped>> {
        let fields = self.fields.ok_or_else(|| io::Error::other("not an extended queue"))?;
        let (cq, mut completions) = (self.raw().cast::<ibv_cq_ex>(), Vec::new());
        // SAFETY: the queue is live and extended, and each completion is read within the batch.
        let result = unsafe {
            let mut result = (*cq).start_poll.expect("start_poll")(cq, &mut Default::default());
            while result == 0 {
                completions.push(read_current(cq, fields));
                if completions.len() >= most {
                    break;
                }
                result = (*cq).next_poll.expect("next_poll")(cq);
            }
            if !completions.is_empty() {
                (*cq).end_poll.expect("end_poll")(cq);
            }
            result
        };
        check(if result == libc::ENOENT { 0 } else { result }).map(|()| completions)
    }

    /// Asks for one event at the next completion, or the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) -> io::Result<()> {
        let arm = operation!(self, req_notify_cq);
        // SAFETY: the queue is live.
        check(unsafe { arm(self.raw(), solicited_only.into()) })
    }

    /// Changes the capacity to at least `entries`.
    pub fn resize(&self, entries: i32) -> io::Result<()> {
        // SAFETY: the queue is live.
        check(unsafe { (loaded().ibv_resize_cq)(self.raw(), entries) })
    }

    /// Delays each event until `cq_count` completions or `cq_period` microseconds have passed.
    pub fn moderate(&self, cq_count: u16, cq_period: u16) -> io::Result<()> {
        let modify = extended!(member!(self, context), modify_cq)?;
        let moderate = ibv_moderate_cq { cq_count, cq_period };
        let mut attr = ibv_modify_cq_attr { attr_mask: IBV_CQ_ATTR_MODERATE, moderate };
        // SAFETY: the queue is live.
        check(unsafe { modify(self.raw(), &mut attr) })
    }
}

/// # Safety
/// `cq` is within a batch, and was created with `fields`.
unsafe fn read_current(cq: *mut ibv_cq_ex, fields: u64) -> Stamped {
    macro_rules! read {
        ($reader:ident $(, $field:ident)?) => {
            // SAFETY: the caller's promise.
            (true $(&& fields & $field != 0)?).then(|| unsafe { (*cq).$reader.expect(stringify!($reader))(cq) })
        };
    }
    // SAFETY: the caller's promise.
    let (wr_id, status) = unsafe { ((*cq).wr_id, (*cq).status) };
    let qp_num = read!(read_qp_num, IBV_WC_EX_WITH_QP_NUM).unwrap_or(0);
    let mut wc = ibv_wc { wr_id, status, qp_num, ..Default::default() };
    if status != IBV_WC_SUCCESS {
        wc.vendor_err = read!(read_vendor_err).unwrap_or(0);
        return Stamped { wc, timestamp: None };
    }
    wc.opcode = read!(read_opcode).unwrap_or(0);
    wc.wc_flags = read!(read_wc_flags).unwrap_or(0);
    wc.byte_len = read!(read_byte_len, IBV_WC_EX_WITH_BYTE_LEN).unwrap_or(0);
    wc.imm_data = read!(read_imm_data, IBV_WC_EX_WITH_IMM).unwrap_or(0);
    wc.src_qp = read!(read_src_qp, IBV_WC_EX_WITH_SRC_QP).unwrap_or(0);
    wc.slid = read!(read_slid, IBV_WC_EX_WITH_SLID).unwrap_or(0) as u16;
    wc.sl = read!(read_sl, IBV_WC_EX_WITH_SL).unwrap_or(0);
    wc.dlid_path_bits = read!(read_dlid_path_bits, IBV_WC_EX_WITH_DLID_PATH_BITS).unwrap_or(0);
    Stamped { wc, timestamp: read!(read_completion_ts, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP) }
}

fn gather<T: std::fmt::Debug>(
    count: usize,
    limit: Duration,
    mut poll: impl FnMut(usize) -> io::Result<Vec<T>>,
) -> io::Result<Vec<T>> {
    let (start, mut gathered) = (Instant::now(), Vec::with_capacity(count));
    while gathered.len() < count {
        // Read the clock first, so that a thread that was held up polls once more.
        let waited = start.elapsed();
        let more = poll(count - gathered.len())?;
        if !more.is_empty() {
            gathered.extend(more);
        } else if waited > limit {
            let (got, last) = (gathered.len(), gathered.last());
            let message = format!("{got} of {count} completions in {limit:?}; the last: {last:?}");
            return Err(io::Error::new(io::ErrorKind::TimedOut, message));
        } else if waited > Duration::from_millis(1) {
            thread::sleep(Duration::from_micros(100));
        } else {
            thread::yield_now();
        }
    }
    Ok(gathered)
}
