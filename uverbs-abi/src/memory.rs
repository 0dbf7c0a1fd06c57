//! Protection and XRC domains, memory regions and windows.

structs! {
    /// Allocates a protection domain.
    #[repr(align(8))]
    AllocPd = "ib_uverbs_alloc_pd" {
        response: u64,
    }

    /// The reply to [`AllocPd`].
    AllocPdResp = "ib_uverbs_alloc_pd_resp" {
        pd_handle: u32,
    }

    /// Frees a protection domain.
    DeallocPd = "ib_uverbs_dealloc_pd" {
        pd_handle: u32,
    }

    /// Opens the XRC domain tied to a file's inode, or a private one if `fd` is -1.
    #[repr(align(8))]
    OpenXrcd = "ib_uverbs_open_xrcd" {
        response: u64,
        fd: u32,
        oflags: u32,
    }

    /// The reply to [`OpenXrcd`].
    OpenXrcdResp = "ib_uverbs_open_xrcd_resp" {
        xrcd_handle: u32,
    }

    /// Closes an XRC domain.
    CloseXrcd = "ib_uverbs_close_xrcd" {
        xrcd_handle: u32,
    }

    /// Pins and registers memory.
    #[repr(align(8))]
    RegMr = "ib_uverbs_reg_mr" {
        response: u64,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    /// The reply to [`RegMr`].
    RegMrResp = "ib_uverbs_reg_mr_resp" {
        mr_handle: u32,
        lkey: u32,
        rkey: u32,
    }

    /// Changes a region's range, domain or access.
    #[repr(align(8))]
    ReregMr = "ib_uverbs_rereg_mr" {
        response: u64,
        mr_handle: u32,
        flags: u32,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    /// The reply to [`ReregMr`].
    #[repr(align(8))]
    ReregMrResp = "ib_uverbs_rereg_mr_resp" {
        lkey: u32,
        rkey: u32,
    }

    /// Releases a region.
    DeregMr = "ib_uverbs_dereg_mr" {
        mr_handle: u32,
    }

    /// Allocates a memory window.
    #[repr(align(8))]
    AllocMw = "ib_uverbs_alloc_mw" {
        response: u64,
        pd_handle: u32,
        mw_type: u8,
        reserved: [u8; 3],
    }

    /// The reply to [`AllocMw`].
    #[repr(align(8))]
    AllocMwResp = "ib_uverbs_alloc_mw_resp" {
        mw_handle: u32,
        rkey: u32,
    }

    /// Frees a memory window.
    DeallocMw = "ib_uverbs_dealloc_mw" {
        mw_handle: u32,
    }
}

commands! {
    AllocPd: opcode::ALLOC_PD => AllocPdResp,
    DeallocPd: opcode::DEALLOC_PD => (),
    OpenXrcd: opcode::OPEN_XRCD => OpenXrcdResp,
    CloseXrcd: opcode::CLOSE_XRCD => (),
    RegMr: opcode::REG_MR => RegMrResp,
    ReregMr: opcode::REREG_MR => ReregMrResp,
    DeregMr: opcode::DEREG_MR => (),
    AllocMw: opcode::ALLOC_MW => AllocMwResp,
    DeallocMw: opcode::DEALLOC_MW => (),
}
