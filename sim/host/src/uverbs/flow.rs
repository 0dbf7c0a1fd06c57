//! Flow steering. Every layer is checked, but the cards match only the Ethernet one.

use gilboa_sim_engine::{Flow, FrameHeader};
use gilboa_uverbs_abi::*;

use super::Session;
use super::objects::{Detail, Kind, Object};
use super::request::{is_zero, split};
use crate::errno::*;

const MOST_LAYERS: u8 = 10;
const LOWEST_PRIORITY: u16 = 0xfff;

/// The wanted values and the mask of the Ethernet layer among `count` layers.
fn parse_layers(mut layers: &[u8], count: u8) -> Result<[FlowEthFilter; 2]> {
    let mut ethernet = [FlowEthFilter::default(); 2];
    for _ in 0..count {
        let (header, _) = split::<FlowSpecHdr>(layers);
        let filters = layers.get(size_of::<FlowSpecHdr>()..header.size.into()).ok_or(EINVAL)?;
        let (value, mask) = filters.split_at(filters.len() / 2);
        // How much of each filter mlx4 can match.
        let matched = match header.r#type {
            flow_spec_type::ETH => size_of::<FlowEthFilter>(),
            flow_spec_type::IPV4 => std::mem::offset_of!(FlowIpv4Filter, proto),
            flow_spec_type::TCP | flow_spec_type::UDP => size_of::<FlowTcpUdpFilter>(),
            _ => return Err(EINVAL),
        };
        let is_aligned = !value.is_empty() && value.len().is_multiple_of(4);
        require(
            header.reserved == 0 && is_aligned && mask.get(matched..).is_none_or(is_zero),
            EINVAL,
        )?;
        if header.r#type == flow_spec_type::ETH {
            ethernet = [value, mask].map(|filter| split(filter).0);
        }
        layers = &layers[header.size.into()..];
    }
    require(layers.is_empty(), EINVAL).map(|()| ethernet)
}

/// mlx4 passes on only the destination and the VLAN tag.
fn frame_header(filter: FlowEthFilter) -> FrameHeader {
    FrameHeader {
        dmac: filter.dst_mac,
        vlan_tag: u16::from_be(filter.vlan_tag),
        ..FrameHeader::default()
    }
}

impl Session<'_> {
    pub(super) fn create_flow(&mut self, command: CreateFlow) -> Result<CreateFlowResp> {
        let FlowAttr { r#type: kind, size, priority, num_of_specs, reserved, port, flags } =
            command.flow_attr;
        require(command.comp_mask == 0, EINVAL)?;
        require(self.may_use_raw_network(), EPERM)?;
        let is_default = matches!(kind, flow_attr_type::ALL_DEFAULT | flow_attr_type::MC_DEFAULT);
        require(
            flags < flow_flags::EGRESS << 1 && !(is_default && flags & flow_flags::DONT_TRAP != 0),
            EINVAL,
        )?;
        let room = usize::from(num_of_specs) * size_of::<FlowSpecIpv6>();
        require(
            num_of_specs <= MOST_LAYERS && usize::from(size) <= room && reserved == [0; 2],
            EINVAL,
        )?;
        let (layers, rest) = split::<CreateFlow>(&self.request.core)
            .1
            .split_at_checked(size.into())
            .ok_or(ENOSPC)?;
        require(is_zero(rest), EOPNOTSUPP)?;
        let ethernet = parse_layers(layers, num_of_specs);

        require(self.has_port(port), EINVAL)?;
        let mut holds = Vec::new();
        let qp = self.depend_on(Kind::Qp, command.qp_handle, &mut holds)?;
        let target = self.qp(command.qp_handle)?.1;
        require(matches!(target.kind, qp_type::UD | qp_type::RAW_PACKET), EINVAL)?;
        let takes_frames = target.kind == qp_type::RAW_PACKET && !target.is_rss;
        let [header, mask] = ethernet?.map(frame_header);
        require(flags == 0 && is_zero(&self.request.driver), EOPNOTSUPP)?;
        require(priority <= LOWEST_PRIORITY, EINVAL)?;
        let group = FrameHeader { dmac: [1, 0, 0, 0, 0, 0], ..FrameHeader::default() };
        let (priority, header, mask) = match kind {
            flow_attr_type::NORMAL => (priority, header, mask),
            flow_attr_type::MC_DEFAULT => (LOWEST_PRIORITY + 1, group, group),
            flow_attr_type::ALL_DEFAULT | flow_attr_type::SNIFFER => {
                (LOWEST_PRIORITY + 2, FrameHeader::default(), FrameHeader::default())
            }
            _ => return Err(EINVAL),
        };
        let mut object = Object::new(Kind::Flow, 0, holds);
        if takes_frames {
            let rule = self
                .kernel
                .fabric
                .attach_flow(self.context.card, Flow { qp, port, priority, header, mask })?;
            object.detail = Detail::Flow { rule };
        }
        Ok(CreateFlowResp { comp_mask: 0, flow_handle: self.commit(object) })
    }

    pub(super) fn destroy_flow(&mut self, command: DestroyFlow) -> Result<()> {
        require(command.comp_mask == 0, EINVAL)?;
        self.destroy(Kind::Flow, command.flow_handle).map(drop)
    }
}
