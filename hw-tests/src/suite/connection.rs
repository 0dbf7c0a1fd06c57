//! A queue pair that is connected to the other end's.

use anyhow::{Context as _, Result};
use gilboa_ibverbs::client::{Ah, Channel, Cq, Mr, Qp, Remote, Srq};
use gilboa_ibverbs::*;

use super::Station;

/// What to connect. The default is a small RC queue pair.
pub struct Shape<'a> {
    pub transport: ibv_qp_type,
    /// Of the registered memory.
    pub bytes: usize,
    /// Of both queues.
    pub depth: u32,
    pub sges: u32,
    pub inline: u32,
    /// Gets the events of the receive CQ.
    pub channel: Option<&'a Channel>,
    /// Where receives come from and complete, in place of queues of its own.
    pub shared: Option<(&'a Srq, &'a Cq)>,
    /// Changes the attributes of the connection.
    pub tune: fn(&mut ibv_qp_attr),
}

impl Default for Shape<'_> {
    fn default() -> Self {
        let (channel, shared) = (None, None);
        Self {
            transport: IBV_QPT_RC,
            bytes: 4096,
            depth: 32,
            sges: 1,
            inline: 0,
            channel,
            shared,
            tune: |_| {},
        }
    }
}

pub struct Connection {
    pub qp: Qp,
    pub sends: Cq,
    pub receives: Cq,
    pub memory: Mr,
    /// The start of the other end's memory.
    peer_memory: Remote,
    pub peer_qp: u32,
    /// The way to the other end, for datagrams.
    pub ah: Option<Ah>,
    pub mtu_bytes: usize,
}

impl Connection {
    /// Returns once both ends are ready to receive.
    pub fn open(station: &Station, shape: Shape) -> Result<Self> {
        let sends = station.cq(shape.depth)?;
        let receives = match shape.shared {
            Some((_, cq)) => cq.clone(),
            None => station.context.create_cq(shape.depth as i32, shape.channel)?,
        };
        let mut builder = Qp::builder(shape.transport, &station.pd, &sends)
            .recv_cq(&receives)
            .depth(shape.depth, shape.depth)
            .sges(shape.sges, shape.sges)
            .inline(shape.inline);
        if let Some((srq, _)) = shape.shared {
            builder = builder.srq(srq).depth(shape.depth, 0).sges(shape.sges, 0);
        }
        let qp = builder.create().context("cannot create a QP")?;
        let memory = station.memory(shape.bytes)?;
        let (mut link, peer) = station.introduce(&qp, station.peers.is_server().into())?;
        (shape.tune)(&mut link.0);
        qp.connect(&link).context("cannot connect the QP")?;
        let ah = (shape.transport == IBV_QPT_UD).then(|| station.pd.create_ah(link.0.ah_attr));
        let ah = ah.transpose().context("cannot create an address handle")?;
        let peer_memory = station.peers.swap(&memory.remote(0))?;
        let mtu_bytes = 128 << peer.mtu;
        Ok(Self { qp, sends, receives, memory, peer_memory, peer_qp: peer.qp, ah, mtu_bytes })
    }

    /// The byte at `offset` of the other end's memory.
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.peer_memory.address + offset as u64, ..self.peer_memory }
    }
}
