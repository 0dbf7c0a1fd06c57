//! Command headers, the context, and what a device says of itself.

structs! {
    /// Starts every command. Lengths count 4-byte words, or 8-byte words if extended.
    CmdHdr = "ib_uverbs_cmd_hdr" {
        command: u32,
        in_words: u16,
        out_words: u16,
    }

    /// Follows [`CmdHdr`] in an extended command.
    #[repr(align(8))]
    ExCmdHdr = "ib_uverbs_ex_cmd_hdr" {
        response: u64,
        provider_in_words: u16,
        provider_out_words: u16,
        cmd_hdr_reserved: u32,
    }

    /// One record read from the asynchronous event descriptor.
    #[repr(align(8))]
    AsyncEventDesc = "ib_uverbs_async_event_desc" {
        element: u64,
        event_type: u32,
        reserved: u32,
    }

    /// Turns an open device file into a context.
    #[repr(align(8))]
    GetContext = "ib_uverbs_get_context" {
        response: u64,
    }

    /// The reply to [`GetContext`].
    #[repr(align(8))]
    GetContextResp = "ib_uverbs_get_context_resp" {
        async_fd: u32,
        num_comp_vectors: u32,
    }

    /// Asks for the device's limits.
    #[repr(align(8))]
    QueryDevice = "ib_uverbs_query_device" {
        response: u64,
    }

    /// The reply to [`QueryDevice`].
    ///
    /// Big-endian: `node_guid`, `sys_image_guid`.
    #[repr(align(8))]
    QueryDeviceResp = "ib_uverbs_query_device_resp" {
        fw_ver: u64,
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32,
        max_ee: u32,
        max_rdd: u32,
        max_mw: u32,
        max_raw_ipv6_qp: u32,
        max_raw_ethy_qp: u32,
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        max_fmr: u32,
        max_map_per_fmr: u32,
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
        reserved: [u8; 4],
    }

    /// Asks for the device's limits and later capabilities.
    ExQueryDevice = "ib_uverbs_ex_query_device" {
        comp_mask: u32,
        reserved: u32,
    }

    /// The reply to [`ExQueryDevice`].
    #[repr(align(8))]
    ExQueryDeviceResp = "ib_uverbs_ex_query_device_resp" {
        base: QueryDeviceResp,
        comp_mask: u32,
        response_length: u32,
        odp_caps: OdpCaps,
        timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        rss_caps: RssCaps,
        max_wq_type_rq: u32,
        raw_packet_caps: u32,
        tm_caps: TmCaps,
        cq_moderation_caps: CqModerationCaps,
        max_dm_size: u64,
        xrc_odp_caps: u32,
        reserved: u32,
    }

    /// On-demand paging; `per_transport_caps` holds RC, UC and UD in that order.
    #[repr(align(8))]
    OdpCaps = "ib_uverbs_odp_caps" {
        general_caps: u64,
        per_transport_caps: [u32; 3],
        reserved: u32,
    }

    /// Limits of receive-side scaling.
    RssCaps = "ib_uverbs_rss_caps" {
        supported_qpts: u32,
        max_rwq_indirection_tables: u32,
        max_rwq_indirection_table_size: u32,
        reserved: u32,
    }

    /// Limits of tag matching.
    TmCaps = "ib_uverbs_tm_caps" {
        max_rndv_hdr_size: u32,
        max_num_tags: u32,
        flags: u32,
        max_ops: u32,
        max_sge: u32,
        reserved: u32,
    }

    /// Limits of completion event moderation.
    CqModerationCaps = "ib_uverbs_cq_moderation_caps" {
        max_cq_moderation_count: u16,
        max_cq_moderation_period: u16,
        reserved: u32,
    }

    /// Asks for a port's state.
    #[repr(align(8))]
    QueryPort = "ib_uverbs_query_port" {
        response: u64,
        port_num: u8,
        reserved: [u8; 7],
    }

    /// The reply to [`QueryPort`].
    QueryPortResp = "ib_uverbs_query_port_resp" {
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        gid_tbl_len: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        state: u8,
        max_mtu: u8,
        active_mtu: u8,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        reserved: u8,
    }
}

commands! {
    GetContext: opcode::GET_CONTEXT => GetContextResp,
    QueryDevice: opcode::QUERY_DEVICE => QueryDeviceResp,
    ExQueryDevice: ex_opcode::QUERY_DEVICE => ExQueryDeviceResp,
    QueryPort: opcode::QUERY_PORT => QueryPortResp,
}
