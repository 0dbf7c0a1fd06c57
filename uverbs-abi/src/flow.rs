//! Flow steering rules.

structs! {
    /// A rule's head. `size` counts the bytes of the specifications that follow it.
    #[repr(align(8))]
    FlowAttr = "ib_uverbs_flow_attr" {
        r#type: u32,
        size: u16,
        priority: u16,
        num_of_specs: u8,
        reserved: [u8; 2],
        port: u8,
        flags: u32,
    }

    /// Steers matching packets to a queue pair.
    #[repr(align(8))]
    CreateFlow = "ib_uverbs_create_flow" {
        comp_mask: u32,
        qp_handle: u32,
        flow_attr: FlowAttr,
    }

    /// The reply to [`CreateFlow`].
    CreateFlowResp = "ib_uverbs_create_flow_resp" {
        comp_mask: u32,
        flow_handle: u32,
    }

    /// Removes a rule.
    DestroyFlow = "ib_uverbs_destroy_flow" {
        comp_mask: u32,
        flow_handle: u32,
    }

    /// Starts every specification. `size` includes this header.
    #[repr(align(8))]
    FlowSpecHdr = "ib_uverbs_flow_spec_hdr" {
        r#type: u32,
        size: u16,
        reserved: u16,
    }

    /// The Ethernet fields that a rule can match.
    ///
    /// Big-endian: `ether_type`, `vlan_tag`.
    FlowEthFilter = "ib_uverbs_flow_eth_filter" {
        dst_mac: [u8; 6],
        src_mac: [u8; 6],
        ether_type: u16,
        vlan_tag: u16,
    }

    /// Matches Ethernet headers.
    #[repr(align(8))]
    FlowSpecEth = "ib_uverbs_flow_spec_eth" {
        hdr: FlowSpecHdr,
        val: FlowEthFilter,
        mask: FlowEthFilter,
    }

    /// The IPv4 fields that a rule can match.
    ///
    /// Big-endian: `src_ip`, `dst_ip`.
    FlowIpv4Filter = "ib_uverbs_flow_ipv4_filter" {
        src_ip: u32,
        dst_ip: u32,
        proto: u8,
        tos: u8,
        ttl: u8,
        flags: u8,
    }

    /// Matches IPv4 headers.
    #[repr(align(8))]
    FlowSpecIpv4 = "ib_uverbs_flow_spec_ipv4" {
        hdr: FlowSpecHdr,
        val: FlowIpv4Filter,
        mask: FlowIpv4Filter,
    }

    /// The IPv6 fields that a rule can match.
    ///
    /// Big-endian: `flow_label`.
    FlowIpv6Filter = "ib_uverbs_flow_ipv6_filter" {
        src_ip: [u8; 16],
        dst_ip: [u8; 16],
        flow_label: u32,
        next_hdr: u8,
        traffic_class: u8,
        hop_limit: u8,
        reserved: u8,
    }

    /// Matches IPv6 headers.
    #[repr(align(8))]
    FlowSpecIpv6 = "ib_uverbs_flow_spec_ipv6" {
        hdr: FlowSpecHdr,
        val: FlowIpv6Filter,
        mask: FlowIpv6Filter,
    }

    /// The TCP or UDP fields that a rule can match.
    ///
    /// Big-endian: `dst_port`, `src_port`.
    FlowTcpUdpFilter = "ib_uverbs_flow_tcp_udp_filter" {
        dst_port: u16,
        src_port: u16,
    }

    /// Matches TCP or UDP headers.
    #[repr(align(8))]
    FlowSpecTcpUdp = "ib_uverbs_flow_spec_tcp_udp" {
        hdr: FlowSpecHdr,
        val: FlowTcpUdpFilter,
        mask: FlowTcpUdpFilter,
    }

    /// The VXLAN fields that a rule can match.
    ///
    /// Big-endian: `tunnel_id`.
    FlowTunnelFilter = "ib_uverbs_flow_tunnel_filter" {
        tunnel_id: u32,
    }

    /// Matches VXLAN headers.
    #[repr(align(8))]
    FlowSpecTunnel = "ib_uverbs_flow_spec_tunnel" {
        hdr: FlowSpecHdr,
        val: FlowTunnelFilter,
        mask: FlowTunnelFilter,
    }

    /// The ESP fields that a rule can match.
    FlowSpecEspFilter = "ib_uverbs_flow_spec_esp_filter" {
        spi: u32,
        seq: u32,
    }

    /// Matches ESP headers.
    #[repr(align(8))]
    FlowSpecEsp = "ib_uverbs_flow_spec_esp" {
        hdr: FlowSpecHdr,
        val: FlowSpecEspFilter,
        mask: FlowSpecEspFilter,
    }

    /// The GRE fields that a rule can match.
    ///
    /// Big-endian: `c_ks_res0_ver`, `protocol`, `key`.
    FlowGreFilter = "ib_uverbs_flow_gre_filter" {
        c_ks_res0_ver: u16,
        protocol: u16,
        key: u32,
    }

    /// Matches GRE headers.
    #[repr(align(8))]
    FlowSpecGre = "ib_uverbs_flow_spec_gre" {
        hdr: FlowSpecHdr,
        val: FlowGreFilter,
        mask: FlowGreFilter,
    }

    /// The MPLS fields that a rule can match.
    ///
    /// Big-endian: `label`.
    FlowMplsFilter = "ib_uverbs_flow_mpls_filter" {
        label: u32,
    }

    /// Matches MPLS headers.
    #[repr(align(8))]
    FlowSpecMpls = "ib_uverbs_flow_spec_mpls" {
        hdr: FlowSpecHdr,
        val: FlowMplsFilter,
        mask: FlowMplsFilter,
    }

    /// Tags matching packets.
    #[repr(align(8))]
    FlowSpecActionTag = "ib_uverbs_flow_spec_action_tag" {
        hdr: FlowSpecHdr,
        tag_id: u32,
        reserved1: u32,
    }

    /// Drops matching packets.
    #[repr(align(8))]
    FlowSpecActionDrop = "ib_uverbs_flow_spec_action_drop" {
        hdr: FlowSpecHdr,
    }

    /// Applies a flow action to matching packets.
    #[repr(align(8))]
    FlowSpecActionHandle = "ib_uverbs_flow_spec_action_handle" {
        hdr: FlowSpecHdr,
        handle: u32,
        reserved1: u32,
    }

    /// Counts matching packets.
    #[repr(align(8))]
    FlowSpecActionCount = "ib_uverbs_flow_spec_action_count" {
        hdr: FlowSpecHdr,
        handle: u32,
        reserved1: u32,
    }
}

commands! {
    CreateFlow: ex_opcode::CREATE_FLOW => CreateFlowResp,
    DestroyFlow: ex_opcode::DESTROY_FLOW => (),
}
