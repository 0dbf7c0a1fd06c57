//! The network interfaces of Ethernet ports, and their neighbours.

use std::net::Ipv6Addr;

use gilboa_sim_engine::{CARDS, Gid, Mac};

use crate::errno::{ENETUNREACH, ETIMEDOUT, Result};
use crate::kernel::Kernel;

/// Far above the indices of a host's own interfaces.
const FIRST_INDEX: u32 = 90_000;

/// The interface of a port, or of a VLAN on it.
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub card: usize,
    pub port: u8,
    pub is_up: bool,
    pub mac: Mac,
    /// The VLAN's id, and the index of the interface under it.
    pub vlan: Option<(u16, u32)>,
    /// Its addresses, as GIDs.
    pub addresses: Vec<Ipv6Addr>,
}

impl Interface {
    /// Whether `address` is in one of its networks: a /24 for IPv4, a /64 for IPv6.
    pub fn reaches(&self, address: Ipv6Addr) -> bool {
        let host_bits = if address.to_ipv4_mapped().is_some() { 8 } else { 64 };
        self.addresses
            .iter()
            .any(|own| own.to_bits() >> host_bits == address.to_bits() >> host_bits)
    }

    pub fn to_wire(&self) -> gilboa_sim_wire::Interface {
        let mut name = [0; 16];
        name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        let ipv4 = self
            .addresses
            .iter()
            .find_map(Ipv6Addr::to_ipv4_mapped)
            .map_or([0; 4], |address| address.octets());
        let ipv6 = self.addresses.iter().find(|address| address.is_unicast_link_local());
        gilboa_sim_wire::Interface {
            index: self.index,
            name,
            ipv4,
            ipv6: ipv6.map_or([0; 16], Ipv6Addr::octets),
        }
    }
}

impl Kernel {
    /// Every interface; none on InfiniBand.
    pub(crate) fn interfaces(&self) -> Vec<Interface> {
        let ports =
            (0..CARDS).flat_map(|card| (1..=self.profile.ports).map(move |port| (card, port)));
        let mut interfaces = Vec::new();
        for (serial, (card, number)) in ports.enumerate().filter(|_| self.profile.ethernet) {
            let Some(port) = self.fabric.port(card, number) else { continue };
            let base = FIRST_INDEX + interfaces.len() as u32;
            let mut vlans: Vec<_> = port.gids.iter().map(|entry| entry.vlan).collect();
            vlans.dedup();
            for vlan in vlans {
                let entries = port.gids.iter().filter(|entry| entry.vlan == vlan);
                interfaces.push(Interface {
                    index: FIRST_INDEX + interfaces.len() as u32,
                    name: vlan
                        .map_or(format!("simeth{serial}"), |id| format!("simeth{serial}.{id}")),
                    card,
                    port: number,
                    is_up: port.active,
                    mac: port.mac,
                    vlan: vlan.map(|id| (id, base)),
                    addresses: entries.map(|entry| entry.gid.into()).collect(),
                });
            }
        }
        interfaces
    }

    /// The interface that has this entry of a port's GID table.
    pub(crate) fn interface_of(&self, card: usize, port: u8, gid: Gid) -> Option<Interface> {
        let owns = |interface: &Interface| interface.addresses.contains(&gid.into());
        self.interfaces()
            .into_iter()
            .find(|interface| (interface.card, interface.port) == (card, port) && owns(interface))
    }

    /// The Ethernet address of `destination`, as ARP or neighbour discovery would find it.
    pub(crate) fn resolve_neighbour(&self, source: &Interface, destination: Gid) -> Result<Mac> {
        let address = Ipv6Addr::from(destination);
        let [.., a, b, c, _, d, e, f, g] = destination;
        match address.to_ipv4_mapped() {
            Some(ipv4) if ipv4.is_multicast() => Ok([0x01, 0x00, 0x5e, e & 0x7f, f, g]),
            None if address.is_multicast() => Ok([0x33, 0x33, d, e, f, g]),
            None if address.is_unicast_link_local() => Ok([a ^ 2, b, c, e, f, g]),
            _ if !source.reaches(address) => Err(ENETUNREACH),
            _ => {
                let owner =
                    self.interfaces().into_iter().find(|other| other.addresses.contains(&address));
                owner.map(|owner| owner.mac).ok_or(ETIMEDOUT)
            }
        }
    }
}
