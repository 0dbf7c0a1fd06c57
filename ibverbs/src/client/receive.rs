//! Shared receive queues, work queues and indirection tables.

use std::io;

use super::handle::{Handle, Parent, check, extended, member, operation, resource};
use super::library::loaded;
use super::request::post_receives;
use super::{Context, Cq, Pd, Receive, Refused, Xrcd};
use crate::*;

resource! {
    /// A shared receive queue, basic or XRC.
    Srq(ibv_srq) { granted: ibv_srq_attr }
}
resource! {
    /// A receive work queue.
    Wq(ibv_wq)
}
resource! {
    /// The work queues among which receive-side scaling chooses.
    IndirectionTable(ibv_rwq_ind_table)
}

impl Pd {
    /// Creates a shared receive queue.
    pub fn create_srq(&self, max_wr: u32, max_sge: u32) -> io::Result<Srq> {
        let attr = ibv_srq_attr { max_wr, max_sge, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { attr, ..Default::default() };
        // SAFETY: the domain is live.
        let create = || unsafe { (loaded().ibv_create_srq)(self.raw(), &mut init) };
        let handle = Handle::new(create, loaded().ibv_destroy_srq, vec![self.handle.clone()])?;
        Ok(Srq { handle, granted: init.attr })
    }

    /// Creates a shared receive queue in `xrcd`, which completes on `cq`.
    pub fn create_xrc_srq(
        &self,
        xrcd: &Xrcd,
        cq: &Cq,
        max_wr: u32,
        max_sge: u32,
    ) -> io::Result<Srq> {
        let context = member!(self, context);
        let create = extended!(context, create_srq_ex)?;
        let mut init = ibv_srq_init_attr_ex {
            attr: ibv_srq_attr { max_wr, max_sge, srq_limit: 0 },
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE
                | IBV_SRQ_INIT_ATTR_PD
                | IBV_SRQ_INIT_ATTR_XRCD
                | IBV_SRQ_INIT_ATTR_CQ,
            srq_type: IBV_SRQT_XRC,
            pd: self.raw(),
            xrcd: xrcd.raw(),
            cq: cq.raw(),
            ..Default::default()
        };
        let parents: Vec<Parent> =
            vec![self.handle.clone(), xrcd.handle.clone(), cq.handle.clone()];
        // SAFETY: the objects are live.
        let create = || unsafe { create(context, &mut init) };
        let handle = Handle::new(create, loaded().ibv_destroy_srq, parents)?;
        Ok(Srq { handle, granted: init.attr })
    }

    /// Creates a receive work queue.
    pub fn create_wq(&self, cq: &Cq, max_wr: u32, max_sge: u32) -> io::Result<Wq> {
        let context = member!(self, context);
        let (create, destroy) = (extended!(context, create_wq)?, extended!(context, destroy_wq)?);
        let (pd, parents) = (self.raw(), vec![self.handle.clone() as Parent, cq.handle.clone()]);
        let mut init = ibv_wq_init_attr { max_wr, max_sge, pd, cq: cq.raw(), ..Default::default() };
        // SAFETY: the objects are live. The C header's inline function also prepares the last three.
        let create = || unsafe {
            let wq = create(context, &mut init);
            if !wq.is_null() {
                (*wq).events_completed = 0;
                (*wq).mutex = libc::PTHREAD_MUTEX_INITIALIZER;
                (*wq).cond = libc::PTHREAD_COND_INITIALIZER;
            }
            wq
        };
        Ok(Wq { handle: Handle::new(create, destroy, parents)? })
    }
}

impl Context {
    /// Creates a table of `queues`, whose number is a power of two.
    pub fn create_indirection_table(&self, queues: &[Wq]) -> io::Result<IndirectionTable> {
        assert!(queues.len().is_power_of_two(), "a table of {} queues", queues.len());
        let create = extended!(self.raw(), create_rwq_ind_table)?;
        let destroy = extended!(self.raw(), destroy_rwq_ind_table)?;
        let mut raw: Vec<_> = queues.iter().map(Wq::raw).collect();
        let (log_ind_tbl_size, ind_tbl) = (raw.len().ilog2(), raw.as_mut_ptr());
        let mut init = ibv_rwq_ind_table_init_attr { log_ind_tbl_size, ind_tbl, comp_mask: 0 };
        let parents = queues.iter().map(|queue| queue.handle.clone() as Parent).collect();
        // SAFETY: the objects are live, and the array has the stated size.
        let create = || unsafe { create(self.raw(), &mut init) };
        Ok(IndirectionTable { handle: Handle::new(create, destroy, parents)? })
    }
}

impl Srq {
    /// The sizes that creation reported.
    pub fn granted(&self) -> ibv_srq_attr {
        self.granted
    }

    /// The number by which XRC senders name it.
    pub fn number(&self) -> io::Result<u32> {
        let (get, mut number) = (extended!(member!(self, context), get_srq_num)?, 0);
        // SAFETY: the queue is live.
        check(unsafe { get(self.raw(), &mut number) }).map(|()| number)
    }

    /// Posts `receives` as one list.
    pub fn post_recv(&self, receives: &[Receive<'_>]) -> Result<(), Refused> {
        let post = operation!(self, post_srq_recv);
        // SAFETY: the queue is live, and this is its function.
        unsafe { post_receives(post, self.raw(), receives) }
    }

    /// Sets the attributes named in `mask`.
    pub fn modify(&self, mut attr: ibv_srq_attr, mask: u32) -> io::Result<()> {
        // SAFETY: the queue is live.
        check(unsafe { (loaded().ibv_modify_srq)(self.raw(), &mut attr, mask) })
    }

    /// Asks for one event when fewer than `srq_limit` receives are left.
    pub fn set_limit(&self, srq_limit: u32) -> io::Result<()> {
        self.modify(ibv_srq_attr { srq_limit, ..Default::default() }, IBV_SRQ_LIMIT)
    }

    /// Its present attributes.
    pub fn query(&self) -> io::Result<ibv_srq_attr> {
        let mut attr = ibv_srq_attr::default();
        // SAFETY: the queue is live.
        check(unsafe { (loaded().ibv_query_srq)(self.raw(), &mut attr) }).map(|()| attr)
    }
}

impl Wq {
    /// Its number.
    pub fn number(&self) -> u32 {
        member!(self, wq_num)
    }

    /// Moves it to `wq_state`.
    pub fn set_state(&self, wq_state: ibv_wq_state) -> io::Result<()> {
        let modify = extended!(member!(self, context), modify_wq)?;
        let mut attr = ibv_wq_attr { attr_mask: IBV_WQ_ATTR_STATE, wq_state, ..Default::default() };
        // SAFETY: the queue is live.
        check(unsafe { modify(self.raw(), &mut attr) })
    }

    /// Posts `receives` as one list.
    pub fn post_recv(&self, receives: &[Receive<'_>]) -> Result<(), Refused> {
        let post = member!(self, post_recv).expect("a work queue can receive");
        // SAFETY: the queue is live, and this is its function.
        unsafe { post_receives(post, self.raw(), receives) }
    }
}
