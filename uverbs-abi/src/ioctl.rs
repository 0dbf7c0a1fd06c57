//! The ioctl interface: a header and a list of attributes that name a method of an object.

/// The request number, `_IOWR(0x1b, 1, IoctlHdr)`, on x86 and Arm.
pub const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;

use crate::QueryPortResp;

structs! {
    /// Starts a call. `length` includes the `num_attrs` attributes that follow.
    #[repr(align(8))]
    IoctlHdr = "ib_uverbs_ioctl_hdr" {
        length: u16,
        object_id: u16,
        method_id: u16,
        num_attrs: u16,
        reserved1: u64,
        driver_id: u32,
        reserved2: u32,
    }

    /// One argument. `data` is an input of up to 8 bytes, a handle, a descriptor or a pointer.
    #[repr(align(8))]
    Attr = "ib_uverbs_attr" {
        attr_id: u16,
        len: u16,
        flags: u16,
        attr_data: u16,
        data: u64,
    }

    /// The reply to the port query.
    QueryPortRespEx = "ib_uverbs_query_port_resp_ex" {
        legacy_resp: QueryPortResp,
        port_cap_flags2: u16,
        reserved: [u8; 6],
    }

    /// A queue pair's sizes.
    QpCap = "ib_uverbs_qp_cap" {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    /// One row of a port's GID table.
    #[repr(align(8))]
    GidEntry = "ib_uverbs_gid_entry" {
        gid: [u64; 2],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        netdev_ifindex: u32,
    }
}

constants! {
    /// Flags of an [`Attr`](crate::ioctl::Attr).
    attr_flags: u16 = "UVERBS_ATTR_F_" {
        MANDATORY = 1 << 0,
        VALID_OUTPUT = 1 << 1,
    }

    /// The driver that a call is meant for.
    driver_id: u32 = "RDMA_DRIVER_" {
        UNKNOWN = 0,
        MLX4 = 2,
        MTHCA = 5,
    }

    /// What the kernel reports with a new context.
    core_support: u64 = "IB_UVERBS_CORE_SUPPORT_" {
        OPTIONAL_MR_ACCESS = 1 << 0,
    }

    /// Objects.
    object: u16 = "UVERBS_OBJECT_" {
        DEVICE = 0,
        PD = 1,
        COMP_CHANNEL = 2,
        CQ = 3,
        QP = 4,
        SRQ = 5,
        AH = 6,
        MR = 7,
        MW = 8,
        FLOW = 9,
        XRCD = 10,
        RWQ_IND_TBL = 11,
        WQ = 12,
        FLOW_ACTION = 13,
        DM = 14,
        COUNTERS = 15,
        ASYNC_EVENT = 16,
    }

    /// Methods of the device.
    device_method: u16 = "UVERBS_METHOD_" {
        INVOKE_WRITE = 0,
        INFO_HANDLES = 1,
        QUERY_PORT = 2,
        GET_CONTEXT = 3,
        QUERY_CONTEXT = 4,
        QUERY_GID_TABLE = 5,
        QUERY_GID_ENTRY = 6,
    }

    /// Methods of a protection domain.
    pd_method: u16 = "UVERBS_METHOD_PD_" {
        DESTROY = 0,
    }

    /// Methods of a memory region.
    mr_method: u16 = "UVERBS_METHOD_" {
        DM_MR_REG = 0,
        MR_DESTROY = 1,
        ADVISE_MR = 2,
        QUERY_MR = 3,
        REG_DMABUF_MR = 4,
    }

    /// Methods of a memory window.
    mw_method: u16 = "UVERBS_METHOD_MW_" {
        DESTROY = 0,
    }

    /// Methods of an XRC domain.
    xrcd_method: u16 = "UVERBS_METHOD_XRCD_" {
        DESTROY = 0,
    }

    /// Methods of an address handle.
    ah_method: u16 = "UVERBS_METHOD_AH_" {
        DESTROY = 0,
    }

    /// Methods of a completion queue.
    cq_method: u16 = "UVERBS_METHOD_CQ_" {
        CREATE = 0,
        DESTROY = 1,
    }

    /// Methods of a queue pair.
    qp_method: u16 = "UVERBS_METHOD_QP_" {
        CREATE = 0,
        DESTROY = 1,
    }

    /// Methods of a shared receive queue.
    srq_method: u16 = "UVERBS_METHOD_SRQ_" {
        CREATE = 0,
        DESTROY = 1,
    }

    /// Methods of a work queue.
    wq_method: u16 = "UVERBS_METHOD_WQ_" {
        CREATE = 0,
        DESTROY = 1,
    }

    /// Methods of an indirection table.
    rwq_ind_tbl_method: u16 = "UVERBS_METHOD_RWQ_IND_TBL_" {
        DESTROY = 0,
    }

    /// Methods of a steering rule.
    flow_method: u16 = "UVERBS_METHOD_FLOW_" {
        DESTROY = 0,
    }

    /// Methods of an event descriptor.
    async_event_method: u16 = "UVERBS_METHOD_ASYNC_EVENT_" {
        ALLOC = 0,
    }

    /// Attributes that carry the driver's part of any method.
    uhw: u16 = "UVERBS_ATTR_UHW_" {
        IN = 4096,
        OUT = 4097,
    }

    /// Attributes of the method that wraps a `write` command.
    invoke_write: u16 = "UVERBS_ATTR_" {
        CORE_IN = 0,
        CORE_OUT = 1,
        WRITE_CMD = 2,
    }

    /// Attributes of `GET_CONTEXT`.
    get_context: u16 = "UVERBS_ATTR_GET_CONTEXT_" {
        NUM_COMP_VECTORS = 0,
        CORE_SUPPORT = 1,
    }

    /// Attributes of `QUERY_CONTEXT`.
    query_context: u16 = "UVERBS_ATTR_QUERY_CONTEXT_" {
        NUM_COMP_VECTORS = 0,
        CORE_SUPPORT = 1,
    }

    /// Attributes of `QUERY_PORT`.
    query_port: u16 = "UVERBS_ATTR_QUERY_PORT_" {
        PORT_NUM = 0,
        RESP = 1,
    }

    /// Attributes of `QUERY_GID_TABLE`.
    query_gid_table: u16 = "UVERBS_ATTR_QUERY_GID_TABLE_" {
        ENTRY_SIZE = 0,
        FLAGS = 1,
        RESP_ENTRIES = 2,
        RESP_NUM_ENTRIES = 3,
    }

    /// Attributes of `QUERY_GID_ENTRY`.
    query_gid_entry: u16 = "UVERBS_ATTR_QUERY_GID_ENTRY_" {
        PORT = 0,
        GID_INDEX = 1,
        FLAGS = 2,
        RESP_ENTRY = 3,
    }

    /// Attributes of `ASYNC_EVENT_ALLOC`.
    async_event_alloc: u16 = "UVERBS_ATTR_ASYNC_EVENT_ALLOC_" {
        FD_HANDLE = 0,
    }

    /// Attributes of `CREATE_CQ`.
    create_cq: u16 = "UVERBS_ATTR_CREATE_CQ_" {
        HANDLE = 0,
        CQE = 1,
        USER_HANDLE = 2,
        COMP_CHANNEL = 3,
        COMP_VECTOR = 4,
        FLAGS = 5,
        RESP_CQE = 6,
        EVENT_FD = 7,
    }

    /// Attributes of `DESTROY_CQ`.
    destroy_cq: u16 = "UVERBS_ATTR_DESTROY_CQ_" {
        HANDLE = 0,
        RESP = 1,
    }

    /// Attributes of `CREATE_QP`.
    create_qp: u16 = "UVERBS_ATTR_CREATE_QP_" {
        HANDLE = 0,
        XRCD_HANDLE = 1,
        PD_HANDLE = 2,
        SRQ_HANDLE = 3,
        SEND_CQ_HANDLE = 4,
        RECV_CQ_HANDLE = 5,
        IND_TABLE_HANDLE = 6,
        USER_HANDLE = 7,
        CAP = 8,
        TYPE = 9,
        FLAGS = 10,
        SOURCE_QPN = 11,
        EVENT_FD = 12,
        RESP_CAP = 13,
        RESP_QP_NUM = 14,
    }

    /// Attributes of `DESTROY_QP`.
    destroy_qp: u16 = "UVERBS_ATTR_DESTROY_QP_" {
        HANDLE = 0,
        RESP = 1,
    }

    /// Attributes of `CREATE_SRQ`.
    create_srq: u16 = "UVERBS_ATTR_CREATE_SRQ_" {
        HANDLE = 0,
        PD_HANDLE = 1,
        XRCD_HANDLE = 2,
        CQ_HANDLE = 3,
        USER_HANDLE = 4,
        MAX_WR = 5,
        MAX_SGE = 6,
        LIMIT = 7,
        MAX_NUM_TAGS = 8,
        TYPE = 9,
        EVENT_FD = 10,
        RESP_MAX_WR = 11,
        RESP_MAX_SGE = 12,
        RESP_SRQ_NUM = 13,
    }

    /// Attributes of `DESTROY_SRQ`.
    destroy_srq: u16 = "UVERBS_ATTR_DESTROY_SRQ_" {
        HANDLE = 0,
        RESP = 1,
    }

    /// Attributes of `CREATE_WQ`.
    create_wq: u16 = "UVERBS_ATTR_CREATE_WQ_" {
        HANDLE = 0,
        PD_HANDLE = 1,
        CQ_HANDLE = 2,
        USER_HANDLE = 3,
        TYPE = 4,
        EVENT_FD = 5,
        MAX_WR = 6,
        MAX_SGE = 7,
        FLAGS = 8,
        RESP_MAX_WR = 9,
        RESP_MAX_SGE = 10,
        RESP_WQ_NUM = 11,
    }

    /// Attributes of `DESTROY_WQ`.
    destroy_wq: u16 = "UVERBS_ATTR_DESTROY_WQ_" {
        HANDLE = 0,
        RESP = 1,
    }

    /// Attributes of `DESTROY_PD`.
    destroy_pd: u16 = "UVERBS_ATTR_DESTROY_PD_" {
        HANDLE = 0,
    }

    /// Attributes of `DESTROY_MR`.
    destroy_mr: u16 = "UVERBS_ATTR_DESTROY_MR_" {
        HANDLE = 0,
    }

    /// Attributes of `DESTROY_MW`.
    destroy_mw: u16 = "UVERBS_ATTR_DESTROY_MW_" {
        HANDLE = 0,
    }

    /// Attributes of `DESTROY_XRCD`.
    destroy_xrcd: u16 = "UVERBS_ATTR_DESTROY_XRCD_" {
        HANDLE = 0,
    }

    /// Attributes of `DESTROY_AH`.
    destroy_ah: u16 = "UVERBS_ATTR_DESTROY_AH_" {
        HANDLE = 0,
    }

    /// Attributes of `DESTROY_RWQ_IND_TBL`.
    destroy_rwq_ind_tbl: u16 = "UVERBS_ATTR_DESTROY_RWQ_IND_TBL_" {
        HANDLE = 0,
    }

    /// Attributes of `DESTROY_FLOW`.
    destroy_flow: u16 = "UVERBS_ATTR_DESTROY_FLOW_" {
        ACTION_HANDLE = 0,
    }
}
