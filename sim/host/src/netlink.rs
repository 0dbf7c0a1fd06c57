//! Answers netlink: device discovery in full, and routing requests where they concern our ports.
//!
//! Discovery matters because libibverbs learns the driver id only this way, and tries providers
//! that match by id before all others.

use std::net::Ipv6Addr;

use gilboa_sim_engine::{Family, node_guid};
use libc::{AF_INET, AF_INET6, NLM_F_DUMP, NLM_F_MULTI, NLMSG_DONE, NLMSG_ERROR};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::device::{Driver, device_number};
use crate::errno::*;
use crate::kernel::Kernel;
use crate::network::Interface;
use crate::sysfs::firmware_version;

/// From `rdma/rdma_netlink.h`.
mod nldev {
    const CLIENT: u16 = 5 << 10;
    pub const GET: u16 = CLIENT + 1;
    pub const SYS_GET: u16 = CLIENT + 6;
    pub const GET_CHARDEV: u16 = CLIENT + 15;

    pub const DEV_INDEX: u16 = 1;
    pub const DEV_NAME: u16 = 2;
    pub const PORT_INDEX: u16 = 3;
    pub const FW_VERSION: u16 = 5;
    pub const NODE_GUID: u16 = 6;
    pub const SYS_IMAGE_GUID: u16 = 7;
    pub const DEV_NODE_TYPE: u16 = 14;
    pub const DEV_PROTOCOL: u16 = 67;
    pub const CHARDEV_TYPE: u16 = 69;
    pub const CHARDEV_NAME: u16 = 70;
    pub const CHARDEV_ABI: u16 = 71;
    pub const CHARDEV: u16 = 72;
    pub const UVERBS_DRIVER_ID: u16 = 73;
    pub const COPY_ON_FORK: u16 = 93;
}

const IFLA_VLAN_ID: u16 = 1;
const ROUTE_HEADER: usize = 12;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// The body of a message: a fixed header, then attributes.
#[derive(Default)]
struct Body(Vec<u8>);

impl Body {
    fn starting(parts: &[&[u8]]) -> Self {
        Self(parts.concat())
    }

    fn with(mut self, kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        self.0.extend([4 + size_of_val(value) as u16, kind].as_bytes());
        self.0.extend(value.as_bytes());
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, format!("{text}\0").as_str())
    }
}

fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(4..length.into())?;
        if kind == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..)?;
    }
}

fn number(attributes: &[u8], wanted: u16) -> Option<u32> {
    u32::read_from_bytes(attribute(attributes, wanted)?).ok()
}

/// An address's family and its bytes in that family.
fn native(address: Ipv6Addr) -> (u8, Vec<u8>) {
    match address.to_ipv4_mapped() {
        Some(ipv4) => (AF_INET as u8, ipv4.octets().to_vec()),
        None => (AF_INET6 as u8, address.octets().to_vec()),
    }
}

impl Kernel {
    /// The messages that answer `request`. For routing, they go ahead of the real kernel's dump, or
    /// replace its single answer; none leaves the request to it.
    pub(crate) fn answer_netlink(&self, protocol: i32, port: u32, request: &[u8]) -> Vec<u8> {
        let Ok((header, body)) = Header::read_from_prefix(request) else { return Vec::new() };
        let is_dump = i32::from(header.flags) & NLM_F_DUMP == NLM_F_DUMP;
        let message = |kind: u16, Body(body): Body| {
            let flags = if is_dump && kind != NLMSG_ERROR as u16 { NLM_F_MULTI as u16 } else { 0 };
            let length = (size_of::<Header>() + body.len()) as u32;
            [Header { length, kind, flags, sequence: header.sequence, port }.as_bytes(), &body]
                .concat()
        };
        if protocol != libc::NETLINK_RDMA {
            // Each RTM_NEW value is two below its RTM_GET.
            let bodies = self.describe_network(header.kind, is_dump, body).unwrap_or_default();
            return bodies.into_iter().flat_map(|body| message(header.kind - 2, body)).collect();
        }
        match self.describe_devices(header.kind, is_dump, body) {
            Ok(bodies) => {
                let end = is_dump.then(|| message(NLMSG_DONE as u16, Body::starting(&[&[0; 4]])));
                bodies
                    .into_iter()
                    .map(|body| message(header.kind, body))
                    .chain(end)
                    .flatten()
                    .collect()
            }
            Err(Errno(errno)) => message(
                NLMSG_ERROR as u16,
                Body::starting(&[(-errno).as_bytes(), header.as_bytes()]),
            ),
        }
    }

    fn describe_devices(&self, kind: u16, is_dump: bool, attributes: &[u8]) -> Result<Vec<Body>> {
        let index = number(attributes, nldev::DEV_INDEX);
        let named = self.present_cards().find(|&card| Some(card as u32) == index).ok_or(EINVAL);
        match kind {
            nldev::GET if is_dump => {
                Ok(self.present_cards().map(|card| self.describe_device(card)).collect())
            }
            nldev::GET => Ok(vec![self.describe_device(named?)]),
            nldev::SYS_GET => Ok(vec![Body::default().with(nldev::COPY_ON_FORK, &1u8)]),
            nldev::GET_CHARDEV => {
                require(attribute(attributes, nldev::CHARDEV_TYPE) == Some(b"uverbs\0"), ENOENT)?;
                let (card, driver) = (named?, Driver::of(&self.profile));
                let body = Body::default()
                    .with(nldev::CHARDEV, &device_number(card))
                    .with(nldev::CHARDEV_ABI, &u64::from(driver.abi_version))
                    .with_text(nldev::CHARDEV_NAME, &format!("uverbs{card}"));
                // ib_mthca withholds its id.
                let has_id = self.profile.family == Family::ConnectX;
                Ok(vec![if has_id { body.with(nldev::UVERBS_DRIVER_ID, &driver.id) } else { body }])
            }
            _ => Err(EOPNOTSUPP),
        }
    }

    fn describe_device(&self, card: usize) -> Body {
        Body::default()
            .with(nldev::DEV_INDEX, &(card as u32))
            .with_text(nldev::DEV_NAME, &self.devices[card].name)
            .with(nldev::PORT_INDEX, &u32::from(self.profile.ports))
            .with_text(nldev::FW_VERSION, &firmware_version(&self.profile))
            .with(nldev::NODE_GUID, &node_guid(card))
            .with(nldev::SYS_IMAGE_GUID, &node_guid(card))
            .with(nldev::DEV_NODE_TYPE, &1u8)
            .with_text(nldev::DEV_PROTOCOL, if self.profile.ethernet { "roce" } else { "ib" })
    }

    fn describe_network(&self, kind: u16, is_dump: bool, body: &[u8]) -> Option<Vec<Body>> {
        let interfaces = self.interfaces();
        let wanted = *body.first()?;
        let is_wanted = |address: &&Ipv6Addr| wanted == 0 || native(**address).0 == wanted;
        let addresses = interfaces.iter().flat_map(|owner| {
            owner.addresses.iter().filter(is_wanted).map(move |&address| (owner, address))
        });
        Some(match (kind, is_dump) {
            (libc::RTM_GETLINK, true) => interfaces.iter().map(describe_link).collect(),
            (libc::RTM_GETLINK, false) => {
                let index = u32::read_from_bytes(body.get(4..8)?).ok()?;
                vec![describe_link(interfaces.iter().find(|interface| interface.index == index)?)]
            }
            (libc::RTM_GETADDR, true) => {
                addresses.map(|(owner, address)| describe_address(owner, address)).collect()
            }
            (libc::RTM_GETNEIGH, true) => {
                let seen_from = |(owner, address): (&Interface, Ipv6Addr)| {
                    let near = interfaces.iter().filter(|interface| interface.reaches(address));
                    near.map(|interface| describe_neighbour(interface, address, owner))
                        .collect::<Vec<_>>()
                };
                addresses.flat_map(seen_from).collect()
            }
            (libc::RTM_GETROUTE, false) => {
                vec![describe_route(&interfaces, body.get(ROUTE_HEADER..)?)?]
            }
            _ => return None,
        })
    }
}

fn describe_link(interface: &Interface) -> Body {
    let carrier = if interface.is_up { libc::IFF_RUNNING | libc::IFF_LOWER_UP } else { 0 };
    let flags = (libc::IFF_UP | libc::IFF_BROADCAST | libc::IFF_MULTICAST | carrier) as u32;
    let body = Body::starting(&[
        [0, libc::ARPHRD_ETHER].as_bytes(),
        [interface.index, flags, 0].as_bytes(),
    ])
    .with_text(libc::IFLA_IFNAME, &interface.name)
    .with(libc::IFLA_ADDRESS, &interface.mac)
    .with(libc::IFLA_MTU, &crate::sysfs::ETHERNET_MTU)
    .with(libc::IFLA_TXQLEN, &1000u32);
    let Some((id, under)) = interface.vlan else { return body };
    let data = Body::default().with(IFLA_VLAN_ID, &id);
    let info = Body::default()
        .with_text(libc::IFLA_INFO_KIND, "vlan")
        .with(libc::IFLA_INFO_DATA, &data.0[..]);
    body.with(libc::IFLA_LINK, &under).with(libc::IFLA_LINKINFO, &info.0[..])
}

fn describe_address(owner: &Interface, address: Ipv6Addr) -> Body {
    let (family, bytes) = native(address);
    let (prefix, scope) =
        if bytes.len() == 4 { (24, libc::RT_SCOPE_UNIVERSE) } else { (64, libc::RT_SCOPE_LINK) };
    Body::starting(&[&[family, prefix, libc::IFA_F_PERMANENT as u8, scope], owner.index.as_bytes()])
        .with(libc::IFA_ADDRESS, &bytes[..])
        .with(libc::IFA_LOCAL, &bytes[..])
}

fn describe_neighbour(interface: &Interface, address: Ipv6Addr, owner: &Interface) -> Body {
    let (family, bytes) = native(address);
    let state = libc::NUD_REACHABLE;
    Body::starting(&[
        &[family, 0, 0, 0],
        interface.index.as_bytes(),
        state.as_bytes(),
        &[0, libc::RTN_UNICAST],
    ])
    .with(libc::NDA_DST, &bytes[..])
    .with(libc::NDA_LLADDR, &owner.mac)
}

/// The route to a destination, if the request names one of our interfaces to leave by.
fn describe_route(interfaces: &[Interface], attributes: &[u8]) -> Option<Body> {
    let index = number(attributes, libc::RTA_OIF)?;
    let interface = interfaces.iter().find(|interface| interface.index == index)?;
    let destination = attribute(attributes, libc::RTA_DST)?;
    let family = if destination.len() == 4 { AF_INET } else { AF_INET6 } as u8;
    let bits = (8 * destination.len()) as u8;
    let header =
        [family, bits, 0, 0, libc::RT_TABLE_MAIN, 0, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST];
    let body = Body::starting(&[&header, &[0; 4]])
        .with(libc::RTA_DST, destination)
        .with(libc::RTA_OIF, &index);
    let source = interface.addresses.iter().map(|&own| native(own)).find(|own| own.0 == family);
    Some(
        source
            .into_iter()
            .fold(body, |body, (_, source)| body.with(libc::RTA_PREFSRC, &source[..])),
    )
}
