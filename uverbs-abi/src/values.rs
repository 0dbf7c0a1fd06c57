//! The numbers that travel in commands, replies and events.

constants! {
    /// Classic commands.
    opcode: u32 = "IB_USER_VERBS_CMD_" {
        GET_CONTEXT = 0,
        QUERY_DEVICE = 1,
        QUERY_PORT = 2,
        ALLOC_PD = 3,
        DEALLOC_PD = 4,
        CREATE_AH = 5,
        MODIFY_AH = 6,
        QUERY_AH = 7,
        DESTROY_AH = 8,
        REG_MR = 9,
        REG_SMR = 10,
        REREG_MR = 11,
        QUERY_MR = 12,
        DEREG_MR = 13,
        ALLOC_MW = 14,
        BIND_MW = 15,
        DEALLOC_MW = 16,
        CREATE_COMP_CHANNEL = 17,
        CREATE_CQ = 18,
        RESIZE_CQ = 19,
        DESTROY_CQ = 20,
        POLL_CQ = 21,
        PEEK_CQ = 22,
        REQ_NOTIFY_CQ = 23,
        CREATE_QP = 24,
        QUERY_QP = 25,
        MODIFY_QP = 26,
        DESTROY_QP = 27,
        POST_SEND = 28,
        POST_RECV = 29,
        ATTACH_MCAST = 30,
        DETACH_MCAST = 31,
        CREATE_SRQ = 32,
        MODIFY_SRQ = 33,
        QUERY_SRQ = 34,
        DESTROY_SRQ = 35,
        POST_SRQ_RECV = 36,
        OPEN_XRCD = 37,
        CLOSE_XRCD = 38,
        CREATE_XSRQ = 39,
        OPEN_QP = 40,
    }

    /// Extended commands, without [`CMD_FLAG_EXTENDED`](crate::CMD_FLAG_EXTENDED).
    ex_opcode: u32 = "IB_USER_VERBS_EX_CMD_" {
        QUERY_DEVICE = 1,
        CREATE_CQ = 18,
        CREATE_QP = 24,
        MODIFY_QP = 26,
        CREATE_FLOW = 50,
        DESTROY_FLOW = 51,
        CREATE_WQ = 52,
        MODIFY_WQ = 53,
        DESTROY_WQ = 54,
        CREATE_RWQ_IND_TBL = 55,
        DESTROY_RWQ_IND_TBL = 56,
        MODIFY_CQ = 57,
    }

    /// Bits of `device_cap_flags` and `device_cap_flags_ex`.
    device_cap: u64 = "IB_UVERBS_DEVICE_" {
        RESIZE_MAX_WR = 1 << 0,
        BAD_PKEY_CNTR = 1 << 1,
        BAD_QKEY_CNTR = 1 << 2,
        RAW_MULTI = 1 << 3,
        AUTO_PATH_MIG = 1 << 4,
        CHANGE_PHY_PORT = 1 << 5,
        UD_AV_PORT_ENFORCE = 1 << 6,
        CURR_QP_STATE_MOD = 1 << 7,
        SHUTDOWN_PORT = 1 << 8,
        PORT_ACTIVE_EVENT = 1 << 10,
        SYS_IMAGE_GUID = 1 << 11,
        RC_RNR_NAK_GEN = 1 << 12,
        SRQ_RESIZE = 1 << 13,
        N_NOTIFY_CQ = 1 << 14,
        MEM_WINDOW = 1 << 17,
        UD_IP_CSUM = 1 << 18,
        XRC = 1 << 20,
        MEM_MGT_EXTENSIONS = 1 << 21,
        MEM_WINDOW_TYPE_2A = 1 << 23,
        MEM_WINDOW_TYPE_2B = 1 << 24,
        RC_IP_CSUM = 1 << 25,
        RAW_IP_CSUM = 1 << 26,
        MANAGED_FLOW_STEERING = 1 << 29,
        RAW_SCATTER_FCS = 1 << 34,
        PCI_WRITE_END_PADDING = 1 << 36,
    }

    /// Bits of `raw_packet_caps`.
    raw_packet_cap: u32 = "IB_UVERBS_RAW_PACKET_CAP_" {
        CVLAN_STRIPPING = 1 << 0,
        SCATTER_FCS = 1 << 1,
        IP_CSUM = 1 << 2,
        DELAY_DROP = 1 << 3,
    }

    /// Among whom atomic operations are atomic.
    atomic_cap: u32 = "IBV_ATOMIC_" {
        NONE = 0,
        HCA = 1,
        GLOB = 2,
    }

    /// Bits of `port_cap_flags`.
    port_cap: u32 = "IB_UVERBS_PCF_" {
        SM = 1 << 1,
        NOTICE_SUP = 1 << 2,
        TRAP_SUP = 1 << 3,
        OPT_IPD_SUP = 1 << 4,
        AUTO_MIGR_SUP = 1 << 5,
        SL_MAP_SUP = 1 << 6,
        MKEY_NVRAM = 1 << 7,
        PKEY_NVRAM = 1 << 8,
        LED_INFO_SUP = 1 << 9,
        SM_DISABLED = 1 << 10,
        SYS_IMAGE_GUID_SUP = 1 << 11,
        PKEY_SW_EXT_PORT_TRAP_SUP = 1 << 12,
        EXTENDED_SPEEDS_SUP = 1 << 14,
        CM_SUP = 1 << 16,
        SNMP_TUNNEL_SUP = 1 << 17,
        REINIT_SUP = 1 << 18,
        DEVICE_MGMT_SUP = 1 << 19,
        VENDOR_CLASS_SUP = 1 << 20,
        DR_NOTICE_SUP = 1 << 21,
        CAP_MASK_NOTICE_SUP = 1 << 22,
        BOOT_MGMT_SUP = 1 << 23,
        LINK_LATENCY_SUP = 1 << 24,
        CLIENT_REG_SUP = 1 << 25,
        LINK_SPEED_WIDTH_TABLE_SUP = 1 << 27,
        VENDOR_SPECIFIC_MADS_TABLE_SUP = 1 << 28,
        MCAST_PKEY_TRAP_SUPPRESSION_SUP = 1 << 29,
        MCAST_FDB_TOP_SUP = 1 << 30,
        HIERARCHY_INFO_SUP = 1 << 31,
        IP_BASED_GIDS = 1 << 26,
    }

    /// Bits of a port's `flags`.
    port_flags: u8 = "IB_UVERBS_QPF_" {
        GRH_REQUIRED = 1 << 0,
    }

    /// A port's logical state.
    port_state: u8 = "IBV_PORT_" {
        NOP = 0,
        DOWN = 1,
        INIT = 2,
        ARMED = 3,
        ACTIVE = 4,
        ACTIVE_DEFER = 5,
    }

    /// What a port carries.
    link_layer: u8 = "IBV_LINK_LAYER_" {
        UNSPECIFIED = 0,
        INFINIBAND = 1,
        ETHERNET = 2,
    }

    /// Codes of the path MTU.
    mtu: u8 = "IBV_" {
        MTU_256 = 1,
        MTU_512 = 2,
        MTU_1024 = 3,
        MTU_2048 = 4,
        MTU_4096 = 5,
    }

    /// How packets with a GID are framed.
    gid_type: u32 = "IB_UVERBS_GID_TYPE_" {
        IB = 0,
        ROCE_V1 = 1,
        ROCE_V2 = 2,
    }

    /// Asynchronous events.
    event_type: u32 = "IBV_EVENT_" {
        CQ_ERR = 0,
        QP_FATAL = 1,
        QP_REQ_ERR = 2,
        QP_ACCESS_ERR = 3,
        COMM_EST = 4,
        SQ_DRAINED = 5,
        PATH_MIG = 6,
        PATH_MIG_ERR = 7,
        DEVICE_FATAL = 8,
        PORT_ACTIVE = 9,
        PORT_ERR = 10,
        LID_CHANGE = 11,
        PKEY_CHANGE = 12,
        SM_CHANGE = 13,
        SRQ_ERR = 14,
        SRQ_LIMIT_REACHED = 15,
        QP_LAST_WQE_REACHED = 16,
        CLIENT_REREGISTER = 17,
        GID_CHANGE = 18,
        WQ_FATAL = 19,
    }

    /// Rights to a region, window or queue pair.
    access: u32 = "IB_UVERBS_ACCESS_" {
        LOCAL_WRITE = 1 << 0,
        REMOTE_WRITE = 1 << 1,
        REMOTE_READ = 1 << 2,
        REMOTE_ATOMIC = 1 << 3,
        MW_BIND = 1 << 4,
        ZERO_BASED = 1 << 5,
        ON_DEMAND = 1 << 6,
        HUGETLB = 1 << 7,
        RELAXED_ORDERING = 1 << 20,
        OPTIONAL_RANGE = 0x3ff00000,
    }

    /// What [`ReregMr`](crate::ReregMr) changes.
    rereg: u32 = "IBV_REREG_MR_" {
        CHANGE_TRANSLATION = 1 << 0,
        CHANGE_PD = 1 << 1,
        CHANGE_ACCESS = 1 << 2,
    }

    /// Kinds of memory window.
    mw_type: u8 = "IBV_MW_" {
        TYPE_1 = 1,
        TYPE_2 = 2,
    }

    /// Flags of [`ExCreateCq`](crate::ExCreateCq).
    cq_flags: u32 = "IB_UVERBS_CQ_FLAGS_" {
        TIMESTAMP_COMPLETION = 1 << 0,
        IGNORE_OVERRUN = 1 << 1,
    }

    /// What [`ExModifyCq`](crate::ExModifyCq) changes.
    cq_attr_mask: u32 = "IBV_CQ_ATTR_" {
        MODERATE = 1 << 0,
    }

    /// Transports.
    qp_type: u8 = "IB_UVERBS_QPT_" {
        RC = 2,
        UC = 3,
        UD = 4,
        RAW_PACKET = 8,
        XRC_INI = 9,
        XRC_TGT = 10,
        DRIVER = 255,
    }

    /// Flags of [`ExCreateQp`](crate::ExCreateQp).
    qp_create_flags: u32 = "IB_UVERBS_QP_CREATE_" {
        BLOCK_MULTICAST_LOOPBACK = 1 << 1,
        SCATTER_FCS = 1 << 8,
        CVLAN_STRIPPING = 1 << 9,
        PCI_WRITE_END_PADDING = 1 << 11,
        SQ_SIG_ALL = 1 << 12,
    }

    /// Bits of `comp_mask` in [`ExCreateQp`](crate::ExCreateQp).
    create_qp_mask: u32 = "IB_UVERBS_CREATE_QP_MASK_" {
        IND_TABLE = 1 << 0,
    }

    /// States of a queue pair.
    qp_state: u8 = "IBV_QPS_" {
        RESET = 0,
        INIT = 1,
        RTR = 2,
        RTS = 3,
        SQD = 4,
        SQE = 5,
        ERR = 6,
    }

    /// What [`ModifyQp`](crate::ModifyQp) changes.
    qp_attr_mask: u32 = "IBV_QP_" {
        STATE = 1 << 0,
        CUR_STATE = 1 << 1,
        EN_SQD_ASYNC_NOTIFY = 1 << 2,
        ACCESS_FLAGS = 1 << 3,
        PKEY_INDEX = 1 << 4,
        PORT = 1 << 5,
        QKEY = 1 << 6,
        AV = 1 << 7,
        PATH_MTU = 1 << 8,
        TIMEOUT = 1 << 9,
        RETRY_CNT = 1 << 10,
        RNR_RETRY = 1 << 11,
        RQ_PSN = 1 << 12,
        MAX_QP_RD_ATOMIC = 1 << 13,
        ALT_PATH = 1 << 14,
        MIN_RNR_TIMER = 1 << 15,
        SQ_PSN = 1 << 16,
        MAX_DEST_RD_ATOMIC = 1 << 17,
        PATH_MIG_STATE = 1 << 18,
        CAP = 1 << 19,
        DEST_QPN = 1 << 20,
        RATE_LIMIT = 1 << 25,
    }

    /// States of path migration.
    mig_state: u8 = "IBV_MIG_" {
        MIGRATED = 0,
        REARM = 1,
        ARMED = 2,
    }

    /// Kinds of shared receive queue.
    srq_type: u32 = "IB_UVERBS_SRQT_" {
        BASIC = 0,
        XRC = 1,
        TM = 2,
    }

    /// What [`ModifySrq`](crate::ModifySrq) changes.
    srq_attr_mask: u32 = "IBV_SRQ_" {
        MAX_WR = 1 << 0,
        LIMIT = 1 << 1,
    }

    /// Kinds of work queue.
    wq_type: u32 = "IB_UVERBS_WQT_" {
        RQ = 0,
    }

    /// Flags of a work queue.
    wq_flags: u32 = "IB_UVERBS_WQ_FLAGS_" {
        CVLAN_STRIPPING = 1 << 0,
        SCATTER_FCS = 1 << 1,
        DELAY_DROP = 1 << 2,
        PCI_WRITE_END_PADDING = 1 << 3,
    }

    /// States of a work queue.
    wq_state: u32 = "IBV_WQS_" {
        RESET = 0,
        RDY = 1,
        ERR = 2,
    }

    /// What [`ExModifyWq`](crate::ExModifyWq) changes.
    wq_attr_mask: u32 = "IBV_WQ_ATTR_" {
        STATE = 1 << 0,
        CURR_STATE = 1 << 1,
        FLAGS = 1 << 2,
    }

    /// Kinds of steering rule.
    flow_attr_type: u32 = "IBV_FLOW_ATTR_" {
        NORMAL = 0,
        ALL_DEFAULT = 1,
        MC_DEFAULT = 2,
        SNIFFER = 3,
    }

    /// Flags of a steering rule.
    flow_flags: u32 = "IBV_FLOW_ATTR_FLAGS_" {
        DONT_TRAP = 1 << 1,
        EGRESS = 1 << 2,
    }

    /// Kinds of flow specification.
    flow_spec_type: u32 = "IBV_FLOW_SPEC_" {
        ETH = 32,
        IB = 34,
        IPV4 = 48,
        IPV6 = 49,
        ESP = 52,
        TCP = 64,
        UDP = 65,
        VXLAN_TUNNEL = 80,
        GRE = 81,
        MPLS = 96,
        INNER = 256,
        ACTION_TAG = 4096,
        ACTION_DROP = 4097,
        ACTION_HANDLE = 4098,
        ACTION_COUNT = 4099,
    }
}
