//! Reads the kernel's link, route and neighbour tables.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{io, iter, mem};

use super::{Mac, errno};

const HEADER: usize = 16;
/// The sizes of `ifinfomsg`, `rtmsg` and `ndmsg`, which stand before a message's attributes.
const LINK_HEAD: usize = 16;
const ROUTE_HEAD: usize = 12;
const NEIGHBOUR_HEAD: usize = 12;
const IFLA_VLAN_ID: u16 = 1;
/// The kernel sends a dump in pieces of at most 32 KiB.
const LARGEST_DATAGRAM: usize = 32 * 1024;

#[derive(Debug, PartialEq)]
pub(super) struct Link {
    pub(super) mac: Option<Mac>,
    pub(super) vlan: Option<u16>,
}

pub(super) struct Netlink {
    socket: OwnedFd,
    sequence: u32,
}

/// Makes room without aborting the program if there is none.
fn reserve<T>(list: &mut Vec<T>, more: usize) -> io::Result<()> {
    list.try_reserve(more).map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))
}

impl Netlink {
    pub(super) fn open() -> io::Result<Self> {
        let kind = libc::SOCK_RAW | libc::SOCK_CLOEXEC;
        // SAFETY: `socket` takes no pointer.
        let socket = unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_ROUTE) };
        if socket < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self { socket: unsafe { OwnedFd::from_raw_fd(socket) }, sequence: 0 })
    }

    pub(super) fn link(&mut self, interface: u32) -> io::Result<Link> {
        let links = self.ask(libc::RTM_GETLINK, libc::NLM_F_DUMP, &[0; LINK_HEAD])?;
        links.iter().find_map(|link| parse_link(link, interface)).ok_or_else(|| errno(libc::ENODEV))
    }

    /// The router through which `interface` reaches `destination`, if it needs one.
    pub(super) fn gateway(
        &mut self,
        interface: u32,
        destination: IpAddr,
    ) -> io::Result<Option<IpAddr>> {
        let address = octets(destination);
        let mut request = vec![0; ROUTE_HEAD];
        request[0] = if destination.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
        request[1] = address.len() as u8 * 8;
        push_attribute(&mut request, libc::RTA_DST, &address);
        push_attribute(&mut request, libc::RTA_OIF, &interface.to_ne_bytes());
        let routes = self.ask(libc::RTM_GETROUTE, 0, &request)?;
        let gateway = || attribute(routes.first()?.get(ROUTE_HEAD..)?, libc::RTA_GATEWAY);
        Ok(gateway().and_then(|bytes| {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
        }))
    }

    pub(super) fn neighbour(&mut self, interface: u32, address: IpAddr) -> io::Result<Option<Mac>> {
        let entries = self.ask(libc::RTM_GETNEIGH, libc::NLM_F_DUMP, &[0; NEIGHBOUR_HEAD])?;
        Ok(entries.iter().find_map(|entry| parse_neighbour(entry, interface, address)))
    }

    /// Sends one request, and returns the payload of each message in the answer.
    fn ask(&mut self, kind: u16, flags: i32, payload: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.sequence += 1;
        let mut request = ((HEADER + payload.len()) as u32).to_ne_bytes().to_vec();
        request.extend(kind.to_ne_bytes());
        request.extend(((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes());
        request.extend(self.sequence.to_ne_bytes());
        request.extend([0; 4]);
        request.extend(payload);
        // SAFETY: `transfer` passes a header that describes the buffer.
        self.transfer(&mut request, |socket, message| unsafe {
            libc::sendmsg(socket, message, 0)
        })?;

        let mut answers = Vec::new();
        let mut buffer = Vec::new();
        reserve(&mut buffer, LARGEST_DATAGRAM)?;
        buffer.resize(LARGEST_DATAGRAM, 0);
        loop {
            // SAFETY: as above.
            let receive = |socket, message: &mut _| unsafe { libc::recvmsg(socket, message, 0) };
            let length = self.transfer(&mut buffer, receive)?;
            let mut rest = &buffer[..length.min(LARGEST_DATAGRAM)];
            loop {
                let (kind, payload) = next_message(&mut rest).ok_or_else(|| errno(libc::EPROTO))?;
                match i32::from(kind) {
                    libc::NLMSG_DONE => return Ok(answers),
                    libc::NLMSG_ERROR => {
                        let code = field(payload, 0).map_or(-libc::EPROTO, i32::from_ne_bytes);
                        return Err(errno(code.wrapping_neg()));
                    }
                    _ => {
                        let mut answer = Vec::new();
                        reserve(&mut answer, payload.len()).and(reserve(&mut answers, 1))?;
                        answer.extend(payload);
                        answers.push(answer);
                    }
                }
                if flags == 0 {
                    return Ok(answers);
                }
                if rest.is_empty() {
                    break;
                }
            }
        }
    }

    fn transfer(
        &self,
        buffer: &mut [u8],
        call: impl Fn(i32, &mut libc::msghdr) -> isize,
    ) -> io::Result<usize> {
        let mut piece = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        // SAFETY: all zeroes are a header with no address and no buffers.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        message.msg_iov = &mut piece;
        message.msg_iovlen = 1;
        loop {
            if let Ok(length) = call(self.socket.as_raw_fd(), &mut message).try_into() {
                return Ok(length);
            }
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
    }
}

fn parse_link(message: &[u8], interface: u32) -> Option<Link> {
    let attributes = attributes_for(message, LINK_HEAD, interface)?;
    let vlan = attribute(attributes, libc::IFLA_LINKINFO)
        .filter(|info| attribute(info, libc::IFLA_INFO_KIND) == Some(b"vlan\0"))
        .and_then(|info| attribute(attribute(info, libc::IFLA_INFO_DATA)?, IFLA_VLAN_ID))
        .and_then(|id| field(id, 0).map(u16::from_ne_bytes));
    let mac = attribute(attributes, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok());
    Some(Link { mac, vlan })
}

fn parse_neighbour(message: &[u8], interface: u32, address: IpAddr) -> Option<Mac> {
    let attributes = attributes_for(message, NEIGHBOUR_HEAD, interface)?;
    // The kernel leaves the link address out while it has no valid one.
    let mac = attribute(attributes, libc::NDA_LLADDR)?.try_into().ok()?;
    (attribute(attributes, libc::NDA_DST)? == octets(address)).then_some(mac)
}

/// The attributes of a link or neighbour message, if it is about `interface`.
fn attributes_for(message: &[u8], head: usize, interface: u32) -> Option<&[u8]> {
    message.get(head..).filter(|_| field(message, 4) == Some(interface.to_ne_bytes()))
}

fn next_message<'a>(rest: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let length = u32::from_ne_bytes(field(rest, 0)?) as usize;
    let message = (u16::from_ne_bytes(field(rest, 4)?), rest.get(HEADER..length)?);
    *rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    Some(message)
}

fn attribute(mut rest: &[u8], wanted: u16) -> Option<&[u8]> {
    let mut attributes = iter::from_fn(|| {
        let length = usize::from(u16::from_ne_bytes(field(rest, 0)?));
        let kind = u16::from_ne_bytes(field(rest, 2)?) & libc::NLA_TYPE_MASK as u16;
        let value = rest.get(4..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((kind, value))
    });
    attributes.find(|(kind, _)| *kind == wanted).map(|(_, value)| value)
}

fn push_attribute(message: &mut Vec<u8>, kind: u16, value: &[u8]) {
    message.extend((4 + value.len() as u16).to_ne_bytes());
    message.extend(kind.to_ne_bytes());
    message.extend(value);
    message.resize(message.len().next_multiple_of(4), 0);
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: Mac = [0, 2, 0xc9, 1, 2, 3];

    fn message(head: usize, interface: u32, attributes: &[(u16, &[u8])]) -> Vec<u8> {
        let mut message = vec![0; head];
        if head > 0 {
            message[4..8].copy_from_slice(&interface.to_ne_bytes());
        }
        attributes.iter().for_each(|(kind, value)| push_attribute(&mut message, *kind, value));
        message
    }

    #[test]
    fn reads_a_vlan_link_and_survives_its_truncation() {
        let data = message(0, 0, &[(IFLA_VLAN_ID, &100_u16.to_ne_bytes())]);
        let nested = libc::IFLA_INFO_DATA | libc::NLA_F_NESTED as u16;
        let info = message(0, 0, &[(libc::IFLA_INFO_KIND, b"vlan\0"), (nested, &data)]);
        let link =
            message(LINK_HEAD, 7, &[(libc::IFLA_ADDRESS, &MAC), (libc::IFLA_LINKINFO, &info)]);
        assert_eq!(parse_link(&link, 7), Some(Link { mac: Some(MAC), vlan: Some(100) }));
        assert_eq!(parse_link(&link, 8), None);
        for length in 0..link.len() {
            assert_eq!(parse_link(&link[..length], 7).and_then(|link| link.vlan), None);
        }
    }

    #[test]
    fn a_neighbour_must_match_in_interface_and_address() {
        let attributes: [(u16, &[u8]); 2] =
            [(libc::NDA_DST, &[192, 0, 2, 1]), (libc::NDA_LLADDR, &MAC)];
        let entry = message(NEIGHBOUR_HEAD, 3, &attributes);
        assert_eq!(parse_neighbour(&entry, 3, [192, 0, 2, 1].into()), Some(MAC));
        assert_eq!(parse_neighbour(&entry, 4, [192, 0, 2, 1].into()), None);
        assert_eq!(parse_neighbour(&entry, 3, [192, 0, 2, 2].into()), None);
    }

    #[test]
    fn the_kernel_answers_for_the_loopback_interface() {
        let (mut netlink, loopback) = (Netlink::open().unwrap(), IpAddr::from([127, 0, 0, 1]));
        assert_eq!(netlink.gateway(1, loopback).unwrap(), None);
        assert_eq!(netlink.neighbour(1, [192, 0, 2, 1].into()).unwrap(), None);
    }
}
