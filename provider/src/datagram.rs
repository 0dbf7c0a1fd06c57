//! Where datagrams go.

use std::collections::hash_map::Entry;
use std::fs;
use std::time::Instant;

use gilboa_driver::{Ah, Result};
use gilboa_wqe::Family;
use gilboa_wqe::address::Path;

use crate::endpoint::Endpoint;
use crate::sender::Sender;
use crate::source::Source;
use crate::transport::{Destination, Ud};
use crate::watched::lock;

impl<F> Sender<Ud, F> {
    /// The way to `peer`.
    pub fn destination(&self, peer: &Endpoint<Ud>) -> Result<Destination> {
        self.resolve(self.pair.path_to_peer(&peer.wire)?, peer.qp_number(), peer.wire.qkey.get())
    }

    /// The way back to a sender that has the same [Q_Key](crate::Options::qkey) as this queue pair.
    pub fn reply_to(&self, source: &Source) -> Result<Destination> {
        let mut path = self.pair.path_to(source.lid, source.gid);
        if let Some((route, (gid, is_v2))) = path.global.as_mut().zip(source.local) {
            // Only that GID is sure to be of the sender's IP version, VLAN and RoCE version.
            route.source_index = self.gid_index(gid, is_v2)?.unwrap_or(route.source_index);
        }
        self.resolve(path, source.qp_number, self.pair.options.qkey)
    }

    /// Where the port's table has `gid`. It is searched from the queue pair's own entry on.
    fn gid_index(&self, gid: [u8; 16], is_v2: bool) -> Result<Option<u8>> {
        let (device, port) = (&self.pair.device, self.pair.port);
        let (card, count) = (&device.context.card, device.context.port_kind(port)?.gid_count);
        let is_match = |index: &u8| {
            let kind = card.sysfs_path.join(format!("ports/{port}/gid_attrs/types/{index}"));
            card.gid(port, (*index).into()).is_ok_and(|found| found == gid)
                && fs::read_to_string(kind).is_ok_and(|kind| kind.contains("v2")) == is_v2
        };
        let all = (0..=u8::MAX).take(count as usize);
        Ok(*lock(&device.gid_indices)
            .at(Instant::now())
            .entry((port, gid, is_v2))
            .or_insert_with(|| self.pair.options.gid_index.into_iter().chain(all).find(is_match)))
    }

    fn resolve(&self, path: Path, qp_number: u32, qkey: u32) -> Result<Destination> {
        let device = &self.pair.device;
        let create = || Ah::new(&device.context, &device.pd, &path);
        let vector = if device.context.family() != Family::Tavor && path.global.is_none() {
            create()?.vector
        } else {
            match lock(&device.addresses).at(Instant::now()).entry(path) {
                Entry::Occupied(known) => known.get().vector,
                Entry::Vacant(room) => room.insert(create()?).vector,
            }
        };
        Ok(Destination(vector.segment(qp_number, qkey)))
    }
}
