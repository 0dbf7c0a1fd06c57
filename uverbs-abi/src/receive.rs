//! Shared receive queues, work queues and indirection tables.

structs! {
    /// Creates a shared receive queue.
    #[repr(align(8))]
    CreateSrq = "ib_uverbs_create_srq" {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    /// The reply to [`CreateSrq`].
    CreateSrqResp = "ib_uverbs_create_srq_resp" {
        srq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srqn: u32,
    }

    /// Creates a shared receive queue of any [`srq_type`](crate::srq_type).
    #[repr(align(8))]
    CreateXsrq = "ib_uverbs_create_xsrq" {
        response: u64,
        user_handle: u64,
        srq_type: u32,
        pd_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        max_num_tags: u32,
        xrcd_handle: u32,
        cq_handle: u32,
    }

    /// Sets a shared receive queue's limit or size.
    #[repr(align(8))]
    ModifySrq = "ib_uverbs_modify_srq" {
        srq_handle: u32,
        attr_mask: u32,
        max_wr: u32,
        srq_limit: u32,
    }

    /// Asks for a shared receive queue's attributes.
    #[repr(align(8))]
    QuerySrq = "ib_uverbs_query_srq" {
        response: u64,
        srq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`QuerySrq`].
    QuerySrqResp = "ib_uverbs_query_srq_resp" {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        reserved: u32,
    }

    /// Destroys a shared receive queue.
    #[repr(align(8))]
    DestroySrq = "ib_uverbs_destroy_srq" {
        response: u64,
        srq_handle: u32,
        reserved: u32,
    }

    /// The reply to [`DestroySrq`].
    DestroySrqResp = "ib_uverbs_destroy_srq_resp" {
        events_reported: u32,
    }

    /// Creates a receive work queue.
    #[repr(align(8))]
    ExCreateWq = "ib_uverbs_ex_create_wq" {
        comp_mask: u32,
        wq_type: u32,
        user_handle: u64,
        pd_handle: u32,
        cq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        create_flags: u32,
        reserved: u32,
    }

    /// The reply to [`ExCreateWq`].
    ExCreateWqResp = "ib_uverbs_ex_create_wq_resp" {
        comp_mask: u32,
        response_length: u32,
        wq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        wqn: u32,
    }

    /// Changes a work queue's state or flags.
    ExModifyWq = "ib_uverbs_ex_modify_wq" {
        attr_mask: u32,
        wq_handle: u32,
        wq_state: u32,
        curr_wq_state: u32,
        flags: u32,
        flags_mask: u32,
    }

    /// Destroys a work queue.
    ExDestroyWq = "ib_uverbs_ex_destroy_wq" {
        comp_mask: u32,
        wq_handle: u32,
    }

    /// The reply to [`ExDestroyWq`].
    ExDestroyWqResp = "ib_uverbs_ex_destroy_wq_resp" {
        comp_mask: u32,
        response_length: u32,
        events_reported: u32,
        reserved: u32,
    }

    /// Creates an indirection table. The handles follow as `u32`, padded to 8 bytes.
    ExCreateRwqIndTable = "ib_uverbs_ex_create_rwq_ind_table" {
        comp_mask: u32,
        log_ind_tbl_size: u32,
    }

    /// The reply to [`ExCreateRwqIndTable`].
    ExCreateRwqIndTableResp = "ib_uverbs_ex_create_rwq_ind_table_resp" {
        comp_mask: u32,
        response_length: u32,
        ind_tbl_handle: u32,
        ind_tbl_num: u32,
    }

    /// Destroys an indirection table.
    ExDestroyRwqIndTable = "ib_uverbs_ex_destroy_rwq_ind_table" {
        comp_mask: u32,
        ind_tbl_handle: u32,
    }
}

commands! {
    CreateSrq: opcode::CREATE_SRQ => CreateSrqResp,
    CreateXsrq: opcode::CREATE_XSRQ => CreateSrqResp,
    ModifySrq: opcode::MODIFY_SRQ => (),
    QuerySrq: opcode::QUERY_SRQ => QuerySrqResp,
    DestroySrq: opcode::DESTROY_SRQ => DestroySrqResp,
    ExCreateWq: ex_opcode::CREATE_WQ => ExCreateWqResp,
    ExModifyWq: ex_opcode::MODIFY_WQ => (),
    ExDestroyWq: ex_opcode::DESTROY_WQ => ExDestroyWqResp,
    ExCreateRwqIndTable: ex_opcode::CREATE_RWQ_IND_TBL => ExCreateRwqIndTableResp,
    ExDestroyRwqIndTable: ex_opcode::DESTROY_RWQ_IND_TBL => (),
}
