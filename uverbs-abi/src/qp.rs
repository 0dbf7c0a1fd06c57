//! Queue pairs, address handles and multicast groups.

structs! {
    /// Creates a queue pair. For an XRC target, `pd_handle` names the XRC domain.
    #[repr(align(8))]
    CreateQp = "ib_uverbs_create_qp" {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        send_cq_handle: u32,
        recv_cq_handle: u32,
        srq_handle: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        sq_sig_all: u8,
        qp_type: u8,
        is_srq: u8,
        reserved: u8,
    }

    /// The reply to [`CreateQp`].
    CreateQpResp = "ib_uverbs_create_qp_resp" {
        qp_handle: u32,
        qpn: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        reserved: u32,
    }

    /// Creates a queue pair with flags or an indirection table.
    #[repr(align(8))]
    ExCreateQp = "ib_uverbs_ex_create_qp" {
        user_handle: u64,
        pd_handle: u32,
        send_cq_handle: u32,
        recv_cq_handle: u32,
        srq_handle: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        sq_sig_all: u8,
        qp_type: u8,
        is_srq: u8,
        reserved: u8,
        comp_mask: u32,
        create_flags: u32,
        rwq_ind_tbl_handle: u32,
        source_qpn: u32,
    }

    /// The reply to [`ExCreateQp`].
    ExCreateQpResp = "ib_uverbs_ex_create_qp_resp" {
        base: CreateQpResp,
        comp_mask: u32,
        response_length: u32,
    }

    /// Opens an XRC target by number; `pd_handle` names the XRC domain.
    #[repr(align(8))]
    OpenQp = "ib_uverbs_open_qp" {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        qpn: u32,
        qp_type: u8,
        reserved: [u8; 7],
    }

    /// The path to a queue pair's peer.
    QpDest = "ib_uverbs_qp_dest" {
        dgid: [u8; 16],
        flow_label: u32,
        dlid: u16,
        reserved: u16,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    /// Asks for a queue pair's attributes.
    #[repr(align(8))]
    QueryQp = "ib_uverbs_query_qp" {
        response: u64,
        qp_handle: u32,
        attr_mask: u32,
    }

    /// The reply to [`QueryQp`].
    #[repr(align(8))]
    QueryQpResp = "ib_uverbs_query_qp_resp" {
        dest: QpDest,
        alt_dest: QpDest,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        sq_sig_all: u8,
        reserved: [u8; 5],
    }

    /// Sets the attributes named in `attr_mask`.
    #[repr(align(8))]
    ModifyQp = "ib_uverbs_modify_qp" {
        dest: QpDest,
        alt_dest: QpDest,
        qp_handle: u32,
        attr_mask: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        en_sqd_async_notify: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 2],
    }

    /// [`ModifyQp`] with a rate limit.
    #[repr(align(8))]
    ExModifyQp = "ib_uverbs_ex_modify_qp" {
        base: ModifyQp,
        rate_limit: u32,
        reserved: u32,
    }

    /// The reply to [`ExModifyQp`].
    ExModifyQpResp = "ib_uverbs_ex_modify_qp_resp" {
        comp_mask: u32,
        response_length: u32,
    }

    /// Destroys a queue pair.
    #[repr(align(8))]
    DestroyQp = "ib_uverbs_destroy_qp" {
        response: u64,
        qp_handle: u32,
        reserved: u32,
    }

    /// The reply to [`DestroyQp`].
    DestroyQpResp = "ib_uverbs_destroy_qp_resp" {
        events_reported: u32,
    }

    /// The fields of a global route header.
    GlobalRoute = "ib_uverbs_global_route" {
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        reserved: u8,
    }

    /// The path of an address handle.
    AhAttr = "ib_uverbs_ah_attr" {
        grh: GlobalRoute,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }

    /// Creates an address handle in the kernel.
    #[repr(align(8))]
    CreateAh = "ib_uverbs_create_ah" {
        response: u64,
        user_handle: u64,
        pd_handle: u32,
        reserved: u32,
        attr: AhAttr,
    }

    /// The reply to [`CreateAh`].
    CreateAhResp = "ib_uverbs_create_ah_resp" {
        ah_handle: u32,
    }

    /// Destroys an address handle.
    DestroyAh = "ib_uverbs_destroy_ah" {
        ah_handle: u32,
    }

    /// Joins a queue pair to a multicast group.
    #[repr(align(8))]
    AttachMcast = "ib_uverbs_attach_mcast" {
        gid: [u8; 16],
        qp_handle: u32,
        mlid: u16,
        reserved: u16,
    }

    /// Takes a queue pair out of a multicast group.
    #[repr(align(8))]
    DetachMcast = "ib_uverbs_detach_mcast" {
        gid: [u8; 16],
        qp_handle: u32,
        mlid: u16,
        reserved: u16,
    }
}

commands! {
    CreateQp: opcode::CREATE_QP => CreateQpResp,
    ExCreateQp: ex_opcode::CREATE_QP => ExCreateQpResp,
    OpenQp: opcode::OPEN_QP => CreateQpResp,
    QueryQp: opcode::QUERY_QP => QueryQpResp,
    ModifyQp: opcode::MODIFY_QP => (),
    ExModifyQp: ex_opcode::MODIFY_QP => ExModifyQpResp,
    DestroyQp: opcode::DESTROY_QP => DestroyQpResp,
    CreateAh: opcode::CREATE_AH => CreateAhResp,
    DestroyAh: opcode::DESTROY_AH => (),
    AttachMcast: opcode::ATTACH_MCAST => (),
    DetachMcast: opcode::DETACH_MCAST => (),
}
