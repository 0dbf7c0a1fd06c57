//! The parts that `mlx4_ib` appends to commands and replies.

/// The driver ABI whose context reply is [`AllocUcontextResp`].
pub const ABI_VERSION: u32 = 4;
/// The driver ABI whose context reply is [`AllocUcontextRespV3`].
pub const NO_DEV_CAPS_ABI_VERSION: u32 = 3;

structs! {
    /// A new context's geometry, from a card with 32-byte CQEs.
    AllocUcontextRespV3 = "mlx4_ib_alloc_ucontext_resp_v3" {
        qp_tab_size: u32,
        bf_reg_size: u16,
        bf_regs_per_page: u16,
    }

    /// A new context's geometry.
    AllocUcontextResp = "mlx4_ib_alloc_ucontext_resp" {
        dev_caps: u32,
        qp_tab_size: u32,
        bf_reg_size: u16,
        bf_regs_per_page: u16,
        cqe_size: u32,
    }

    /// A protection domain's number.
    AllocPdResp = "mlx4_ib_alloc_pd_resp" {
        pdn: u32,
        reserved: u32,
    }

    /// A completion queue's ring and doorbell records.
    #[repr(align(8))]
    CreateCq = "mlx4_ib_create_cq" {
        buf_addr: u64,
        db_addr: u64,
    }

    /// A completion queue's number.
    CreateCqResp = "mlx4_ib_create_cq_resp" {
        cqn: u32,
        reserved: u32,
    }

    /// A completion queue's new ring.
    #[repr(align(8))]
    ResizeCq = "mlx4_ib_resize_cq" {
        buf_addr: u64,
    }

    /// A shared receive queue's ring and doorbell record.
    #[repr(align(8))]
    CreateSrq = "mlx4_ib_create_srq" {
        buf_addr: u64,
        db_addr: u64,
    }

    /// A shared receive queue's number.
    CreateSrqResp = "mlx4_ib_create_srq_resp" {
        srqn: u32,
        reserved: u32,
    }

    /// A queue pair's rings, doorbell record and send geometry.
    #[repr(align(8))]
    CreateQp = "mlx4_ib_create_qp" {
        buf_addr: u64,
        db_addr: u64,
        log_sq_bb_count: u8,
        log_sq_stride: u8,
        sq_no_prefetch: u8,
        reserved: u8,
        inl_recv_sz: u32,
    }

    /// How a queue pair spreads packets over an indirection table.
    #[repr(align(8))]
    CreateQpRss = "mlx4_ib_create_qp_rss" {
        rx_hash_fields_mask: u64,
        rx_hash_function: u8,
        reserved: [u8; 7],
        rx_hash_key: [u8; 40],
        comp_mask: u32,
        reserved1: u32,
    }

    /// A work queue's ring and doorbell record.
    #[repr(align(8))]
    CreateWq = "mlx4_ib_create_wq" {
        buf_addr: u64,
        db_addr: u64,
        log_range_size: u8,
        reserved: [u8; 3],
        comp_mask: u32,
    }

    /// Reserved; all zero.
    ModifyWq = "mlx4_ib_modify_wq" {
        comp_mask: u32,
        reserved: u32,
    }

    /// Reserved.
    CreateRwqIndTblResp = "mlx4_ib_create_rwq_ind_tbl_resp" {
        response_length: u32,
        reserved: u32,
    }

    /// The hashes that the card can compute.
    #[repr(align(8))]
    RssCaps = "mlx4_ib_rss_caps" {
        rx_hash_fields_mask: u64,
        rx_hash_function: u8,
        reserved: [u8; 7],
    }

    /// Limits of TCP segmentation.
    TsoCaps = "mlx4_ib_tso_caps" {
        max_tso: u32,
        supported_qpts: u32,
    }

    /// The card's own capabilities.
    #[repr(align(8))]
    ExQueryDeviceResp = "mlx4_uverbs_ex_query_device_resp" {
        comp_mask: u32,
        response_length: u32,
        hca_core_clock_offset: u64,
        max_inl_recv_sz: u32,
        reserved: u32,
        rss_caps: RssCaps,
        tso_caps: TsoCaps,
    }
}

constants! {
    /// Bits of `dev_caps`.
    dev_cap: u32 = "MLX4_USER_DEV_CAP_" {
        LARGE_CQE = 1 << 0,
    }

    /// Bits of `comp_mask` in the extended device query.
    query_mask: u32 = "MLX4_IB_QUERY_DEV_RESP_MASK_" {
        CORE_CLOCK_OFFSET = 1 << 0,
    }

    /// Receive hash functions.
    rx_hash_function: u8 = "MLX4_IB_RX_HASH_FUNC_" {
        TOEPLITZ = 1 << 0,
    }

    /// Packet fields that a receive hash may cover.
    rx_hash_fields: u64 = "MLX4_IB_RX_HASH_" {
        SRC_IPV4 = 1 << 0,
        DST_IPV4 = 1 << 1,
        SRC_IPV6 = 1 << 2,
        DST_IPV6 = 1 << 3,
        SRC_PORT_TCP = 1 << 4,
        DST_PORT_TCP = 1 << 5,
        SRC_PORT_UDP = 1 << 6,
        DST_PORT_UDP = 1 << 7,
        INNER = 1 << 31,
    }
}
