//! The parts that `ib_mthca` appends to commands and replies.

/// The only driver ABI.
pub const ABI_VERSION: u32 = 1;
/// In [`RegMr`]: a write to the region first flushes DMA in flight. Completion rings need it.
pub const MR_DMASYNC: u32 = 1;

structs! {
    /// A new context's geometry. `uarc_size` is zero in Tavor mode.
    AllocUcontextResp = "mthca_alloc_ucontext_resp" {
        qp_tab_size: u32,
        uarc_size: u32,
    }

    /// A protection domain's number.
    AllocPdResp = "mthca_alloc_pd_resp" {
        pdn: u32,
        reserved: u32,
    }

    /// A region's DMA attributes.
    RegMr = "mthca_reg_mr" {
        mr_attrs: u32,
        reserved: u32,
    }

    /// A completion queue's registered ring and, if mem-free, its doorbell records.
    #[repr(align(8))]
    CreateCq = "mthca_create_cq" {
        lkey: u32,
        pdn: u32,
        arm_db_page: u64,
        set_db_page: u64,
        arm_db_index: u32,
        set_db_index: u32,
    }

    /// A completion queue's number.
    CreateCqResp = "mthca_create_cq_resp" {
        cqn: u32,
        reserved: u32,
    }

    /// A completion queue's new registered ring.
    ResizeCq = "mthca_resize_cq" {
        lkey: u32,
        reserved: u32,
    }

    /// A shared receive queue's registered ring and, if mem-free, its doorbell record.
    #[repr(align(8))]
    CreateSrq = "mthca_create_srq" {
        lkey: u32,
        db_index: u32,
        db_page: u64,
    }

    /// A shared receive queue's number.
    CreateSrqResp = "mthca_create_srq_resp" {
        srqn: u32,
        reserved: u32,
    }

    /// A queue pair's registered rings and, if mem-free, its doorbell records.
    #[repr(align(8))]
    CreateQp = "mthca_create_qp" {
        lkey: u32,
        reserved: u32,
        sq_db_page: u64,
        rq_db_page: u64,
        sq_db_index: u32,
        rq_db_index: u32,
    }
}
