//! Ports, and the one that a new queue pair goes on.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gilboa_driver::{Context, Error, Result};
use gilboa_uverbs_abi::{link_layer, port_state};

use crate::expiring::Expiring;
use crate::options::Options;
use crate::watched::lock;
use crate::wire::{Wire, mtu_code};

/// For how long a port's state is trusted, so that a job that creates thousands of queue pairs does not
/// ask for each. A link takes longer than this to change its state.
pub(crate) const LIFETIME: Duration = Duration::from_millis(100);

/// The state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// Whether its link layer is Ethernet.
    pub ethernet: bool,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The most bytes of one packet, and so of one datagram.
    pub mtu: u32,
}

fn query(context: &Context, number: u8) -> Result<Port> {
    let reply = context.query_port(number)?;
    Ok(Port {
        number,
        active: reply.state == port_state::ACTIVE,
        ethernet: reply.link_layer == link_layer::ETHERNET,
        lid: reply.lid,
        mtu: 128 << reply.active_mtu.clamp(1, 5),
    })
}

pub(crate) fn all(context: &Context) -> Result<Vec<Port>> {
    (1..=context.attributes.base.phys_port_cnt).map(|number| query(context, number)).collect()
}

/// An active port and its GID, by the port number and the GID index that were asked for.
pub(crate) type RecentPorts = Expiring<(Option<u8>, u8), (Port, [u8; 16])>;

/// The port that `options` choose, and an endpoint on it that still lacks its QP number.
pub(crate) fn choose(
    context: &Context,
    recent: &Mutex<RecentPorts>,
    options: &Options,
) -> Result<(u8, Wire)> {
    Error::at_most("RNR retries", options.rnr_retries.into(), 7)?;
    Error::at_most("as service level", options.service_level.into(), 15)?;
    Error::at_most("retries", options.retries.into(), 7)?;
    Error::at_most("as timeout", options.timeout.unwrap_or(0).into(), 31)?;
    let attributes = &context.attributes.base;
    let wish = (options.port, options.gid_index.unwrap_or(0));
    let (port, gid) = match lock(recent).at(Instant::now()).entry(wish) {
        Entry::Occupied(known) => *known.get(),
        Entry::Vacant(unknown) => *unknown.insert(look_up(context, wish)?),
    };
    let partitions = attributes.max_pkeys.saturating_sub(1).into();
    Error::at_most("as P_Key index", options.pkey_index.into(), partitions)?;
    let wire = Wire {
        // A fresh start keeps stray packets of an earlier connection out.
        psn: (RandomState::new().hash_one(()) as u32 & 0xff_ffff).into(),
        qkey: options.qkey.into(),
        lid: port.lid.into(),
        mtu: mtu_code(options.mtu)?.min(mtu_code(port.mtu)?),
        reads: attributes.max_qp_rd_atom.min(128) as u8,
        global: (options.gid_index.is_some() || context.port_kind(port.number)?.needs_grh).into(),
        gid,
        ..Wire::default()
    };
    Ok((port.number, wire))
}

fn look_up(context: &Context, (number, index): (Option<u8>, u8)) -> Result<(Port, [u8; 16])> {
    let card = &context.card;
    let port = match number {
        Some(number) => Some(query(context, number)?),
        None => all(context)?.into_iter().find(|port| port.active),
    };
    let port = port.filter(|port| port.active).ok_or_else(|| {
        let which = number.map_or("every port".into(), |number| format!("port {number}"));
        let hint = "check the cable, and that a subnet manager runs";
        Error::new(libc::ENETDOWN, format_args!("{which} of {} is inactive: {hint}", card.name))
    })?;
    let gid = card
        .gid(port.number, index.into())
        .map_err(|error| error.during(format_args!("port {} has no GID {index}", port.number)))?;
    Ok((port, gid))
}
