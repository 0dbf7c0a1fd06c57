//! Probes of hardware rules whose effect is only inferred. Each reports what the card did, and
//! passes whatever that was. The worst that one can do is to fail its own queue pair.
//!
//! gilboa obeys the rules, so it is a stock client that shows what breaking one does.

use anyhow::{Result, ensure};
use gilboa_ibverbs::client::{Cq, Qp, Receive, Request};
use gilboa_ibverbs::*;

use super::connection::{Connection, Shape};
use super::payload::pattern;
use super::station::ending;
use super::{Skip, Station};

/// Posts `request`, and says what became of it.
fn attempt(station: &Station, qp: &Qp, cq: &Cq, request: Request) -> Result<String> {
    Ok(match qp.post_send(&[request]) {
        Err(refused) => format!("was refused by the provider, with {}", refused.code),
        Ok(()) => format!("ended with {}", ending(&station.completion(cq, "the probe")?)),
    })
}

/// The client makes one request, for which the server has a receive ready.
fn probe(
    station: &Station,
    shape: Shape,
    what: &str,
    request: impl Fn(&Connection) -> Request,
) -> Result<()> {
    let connection = Connection::open(station, shape)?;
    connection.qp.post_recv(&[Receive::new(0, &[connection.memory.sge(0, 1024)])])?;
    station.peers.meet()?;
    if !station.peers.is_server() {
        let result = attempt(station, &connection.qp, &connection.sends, request(&connection))?;
        station.observe(format!("{what} {result}"));
    }
    station.peers.meet()
}

pub fn zero_length_sge(station: &Station) -> Result<()> {
    let what = "C4: a send with an empty SGE between two others";
    probe(station, Shape { sges: 3, ..Shape::default() }, what, |Connection { memory, .. }| {
        Request::send(&[memory.sge(0, 8), memory.sge(8, 0), memory.sge(8, 8)])
    })
}

pub fn empty_inline(station: &Station) -> Result<()> {
    let what = "T8: an inline send of one empty SGE";
    probe(
        station,
        Shape { inline: 16, ..Shape::default() },
        what,
        |Connection { memory, .. }| Request::send(&[memory.sge(0, 0)]).inline(),
    )
}

pub fn read_without_resources(station: &Station) -> Result<()> {
    let shape = Shape { tune: |link| link.max_dest_rd_atomic = 0, ..Shape::default() };
    probe(station, shape, "C23: a read from a QP with max_dest_rd_atomic 0", |connection| {
        Request::read(&[connection.memory.sge(0, 8)], connection.remote(0))
    })
}

pub fn read_many_sges(station: &Station) -> Result<()> {
    const SGES: usize = 31;
    ensure!(
        station.card.max_sge >= SGES as i32,
        Skip(format!("the card takes fewer than {SGES} SGEs"))
    );
    let shape = Shape { sges: SGES as u32, ..Shape::default() };
    probe(station, shape, "X29: a read into 31 SGEs", |connection| {
        let sges = Vec::from_iter((0..SGES).map(|piece| connection.memory.sge(piece * 16, 8)));
        Request::read(&sges, connection.remote(0))
    })
}

/// A fenced write, under a doorbell of its own, sends back the end of what a long read is fetching.
pub fn leading_fence(station: &Station) -> Result<()> {
    const LONG: usize = 1 << 20;
    let connection = Connection::open(station, Shape { bytes: LONG + 8, ..Shape::default() })?;
    let Connection { qp, sends, memory, .. } = &connection;
    if station.peers.is_server() {
        memory.write(LONG - 8, &pattern(0, 8));
        station.peers.meet()?;
        station.peers.meet()?;
        let waited = memory.read(LONG, 8) == pattern(0, 8);
        let verb = if waited { "waited for" } else { "overtook" };
        station.observe(format!("T7: a fenced write that leads its batch {verb} an earlier read"));
        return Ok(());
    }
    station.peers.meet()?;
    let write = Request::write(&[memory.sge(LONG - 8, 8)], connection.remote(LONG));
    qp.post_send(&[Request::read(&[memory.sge(0, LONG)], connection.remote(0)).id(1)])?;
    qp.post_send(&[write.flags(IBV_SEND_FENCE).id(2)])?;
    station.success(sends, 1, IBV_WC_RDMA_READ, "the long read")?;
    station.success(sends, 2, IBV_WC_RDMA_WRITE, "the fenced write")?;
    station.peers.meet()
}

pub fn rc_to_xrc(station: &Station) -> Result<()> {
    station.require(IBV_DEVICE_XRC, "XRC")?;
    let (cq, memory) = (station.cq(16)?, station.memory(64)?);
    if station.peers.is_server() {
        let domain = station.context.open_xrcd(None)?;
        let (srq, target) =
            (station.pd.create_xrc_srq(&domain, &cq, 4, 1)?, domain.create_target()?);
        srq.post_recv(&[Receive::new(0, &[memory.sge(0, 64)])])?;
        target.connect(&station.introduce(&target, 1)?.0)?;
        station.peers.tell(1, &srq.number()?)?;
        return station.peers.meet();
    }
    let qp = Qp::builder(IBV_QPT_RC, &station.pd, &cq).create()?;
    qp.connect(&station.introduce(&qp, 0)?.0)?;
    let request = Request::send(&[memory.sge(0, 8)]).srq(station.peers.hear(0)?);
    let result = attempt(station, &qp, &cq, request)?;
    station.observe(format!("X22: a send from an RC QP to an XRC target {result}"));
    station.peers.meet()
}
