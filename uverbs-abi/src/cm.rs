//! The commands of `/dev/infiniband/rdma_cm` for IP addresses. Each is written after [`CmdHdr`].

use crate::AhAttr;

/// The version in `/sys/class/misc/rdma_cm/abi_version`.
pub const ABI_VERSION: u32 = 4;

/// A `struct sockaddr_in` or `struct sockaddr_in6`.
pub type SocketAddress = [u8; 28];

constants! {
    /// The commands.
    command: u32 = "RDMA_USER_CM_CMD_" {
        CREATE_ID = 0,
        DESTROY_ID = 1,
        BIND_IP = 2,
        RESOLVE_IP = 3,
        RESOLVE_ROUTE = 4,
        QUERY_ROUTE = 5,
        CONNECT = 6,
        LISTEN = 7,
        ACCEPT = 8,
        REJECT = 9,
        DISCONNECT = 10,
        INIT_QP_ATTR = 11,
        GET_EVENT = 12,
        SET_OPTION = 14,
        NOTIFY = 15,
        JOIN_IP_MCAST = 16,
        LEAVE_MCAST = 17,
        MIGRATE_ID = 18,
    }

    /// The port spaces.
    port_space: u16 = "RDMA_PS_" {
        IPOIB = 0x0002,
        IB = 0x013f,
        TCP = 0x0106,
        UDP = 0x0111,
    }

    /// The options of an id, whose level is 0.
    option: u32 = "RDMA_OPTION_ID_" {
        TOS = 0,
        REUSEADDR = 1,
        AFONLY = 2,
        ACK_TIMEOUT = 3,
    }
}

structs! {
    /// What starts every command: `in` and `out` are the sizes of the command and its reply.
    CmdHdr = "rdma_ucm_cmd_hdr" {
        cmd: u32,
        r#in: u16,
        out: u16,
    }

    /// Makes an id. The reply is its number.
    #[repr(align(8))]
    CreateId = "rdma_ucm_create_id" {
        uid: u64,
        response: u64,
        ps: u16,
        qp_type: u8,
        reserved: [u8; 5],
    }

    /// Ends an id, or leaves a group. The reply counts the events that were read.
    #[repr(align(8))]
    DestroyId = "rdma_ucm_destroy_id" {
        response: u64,
        id: u32,
        reserved: u32,
    }

    /// Gives an id its own address.
    #[repr(align(8))]
    BindIp = "rdma_ucm_bind_ip" {
        response: u64,
        addr: SocketAddress,
        id: u32,
    }

    /// Finds the ports at both ends.
    ResolveIp = "rdma_ucm_resolve_ip" {
        src_addr: SocketAddress,
        dst_addr: SocketAddress,
        id: u32,
        timeout_ms: u32,
    }

    /// Finds the path between them.
    ResolveRoute = "rdma_ucm_resolve_route" {
        id: u32,
        timeout_ms: u32,
    }

    /// Asks for [`QueryRouteResp`].
    #[repr(align(8))]
    Query = "rdma_ucm_query" {
        response: u64,
        id: u32,
        option: u32,
    }

    /// A path. The LIDs, the flow label and the P_Key are big-endian.
    PathRec = "ib_user_path_rec" {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        raw_traffic: u32,
        flow_label: u32,
        reversible: u32,
        mtu: u32,
        pkey: u16,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    /// An id's card, addresses and path. The GUID is big-endian.
    #[repr(align(8))]
    QueryRouteResp = "rdma_ucm_query_route_resp" {
        node_guid: u64,
        ib_route: [PathRec; 2],
        src_addr: SocketAddress,
        dst_addr: SocketAddress,
        num_paths: u32,
        port_num: u8,
        reserved: [u8; 3],
        ibdev_index: u32,
        reserved1: u32,
    }

    /// What one end of a connection tells the other.
    ConnParam = "rdma_ucm_conn_param" {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; 256],
        private_data_len: u8,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }

    /// How to reach a datagram service or a group.
    UdParam = "rdma_ucm_ud_param" {
        qp_num: u32,
        qkey: u32,
        ah_attr: AhAttr,
        private_data: [u8; 256],
        private_data_len: u8,
        reserved: [u8; 7],
    }

    /// Vendor options, which older libraries leave out.
    Ece = "rdma_ucm_ece" {
        vendor_id: u32,
        attr_mod: u32,
    }

    /// Asks a listener for a connection.
    Connect = "rdma_ucm_connect" {
        conn_param: ConnParam,
        id: u32,
        reserved: u32,
        ece: Ece,
    }

    /// Takes requests for an id's address.
    Listen = "rdma_ucm_listen" {
        id: u32,
        backlog: u32,
    }

    /// Grants a request, or without valid parameters confirms the answer to one.
    #[repr(align(8))]
    Accept = "rdma_ucm_accept" {
        uid: u64,
        conn_param: ConnParam,
        id: u32,
        reserved: u32,
        ece: Ece,
    }

    /// Refuses a request or its answer.
    Reject = "rdma_ucm_reject" {
        id: u32,
        private_data_len: u8,
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; 256],
    }

    /// Ends a connection.
    Disconnect = "rdma_ucm_disconnect" {
        id: u32,
    }

    /// Asks for the [`QpAttr`] that takes a QP to a state.
    #[repr(align(8))]
    InitQpAttr = "rdma_ucm_init_qp_attr" {
        response: u64,
        id: u32,
        qp_state: u32,
    }

    /// A QP's attributes, of which the mask names those that count.
    QpAttr = "ib_uverbs_qp_attr" {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: AhAttr,
        alt_ah_attr: AhAttr,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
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
        reserved: [u8; 5],
    }

    /// Passes on a QP's asynchronous event.
    Notify = "rdma_ucm_notify" {
        id: u32,
        event: u32,
    }

    /// Joins a multicast group. The reply is the membership's number.
    #[repr(align(8))]
    JoinIpMcast = "rdma_ucm_join_ip_mcast" {
        response: u64,
        uid: u64,
        addr: SocketAddress,
        id: u32,
    }

    /// Asks for the next [`EventResp`].
    #[repr(align(8))]
    GetEvent = "rdma_ucm_get_event" {
        response: u64,
    }

    /// An event. `param` holds a [`ConnParam`] or a [`UdParam`].
    #[repr(align(8))]
    EventResp = "rdma_ucm_event_resp" {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        param: [u8; size_of::<UdParam>()],
        reserved: u32,
        ece: Ece,
    }

    /// Sets an option.
    #[repr(align(8))]
    SetOption = "rdma_ucm_set_option" {
        optval: u64,
        id: u32,
        level: u32,
        optname: u32,
        optlen: u32,
    }

    /// Moves an id here from the file `fd`. The reply counts the events that were read.
    #[repr(align(8))]
    MigrateId = "rdma_ucm_migrate_id" {
        response: u64,
        id: u32,
        fd: u32,
    }
}
