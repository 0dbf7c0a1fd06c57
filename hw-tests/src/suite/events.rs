//! Completion events and asynchronous events.

use std::time::Duration;

use anyhow::{Result, ensure};
use gilboa_ibverbs::client::{Channel, Receive, Request};
use gilboa_ibverbs::*;

use super::Station;
use super::connection::{Connection, Shape};
use super::payload::{pattern, verify};

const BYTES: usize = 100;
/// How long an event that should not come is given to come.
const QUIET: Duration = Duration::from_millis(2);

/// Sleeps until `channel` has an event, and takes it.
pub fn await_event(station: &Station, channel: &Channel) -> Result<*mut ibv_cq> {
    // SAFETY: the channel is live, and its descriptor never changes.
    let descriptor = unsafe { (*channel.raw()).fd };
    loop {
        station.peers.sleep_on(descriptor, "a completion event")?;
        if let Some(cq) = channel.next_event(Duration::ZERO)? {
            return Ok(cq);
        }
    }
}

fn send(station: &Station, connection: &Connection, seed: u64, flags: u32) -> Result<()> {
    let Connection { qp, sends, memory, .. } = connection;
    memory.write(0, &pattern(seed, BYTES));
    station.peers.meet()?;
    qp.post_send(&[Request::send(&[memory.sge(0, BYTES)]).flags(flags)])?;
    station.success(sends, 0, IBV_WC_SEND, "a send").map(drop)
}

fn receive(station: &Station, connection: &Connection, seed: u64) -> Result<()> {
    station.success(&connection.receives, seed, IBV_WC_RECV, "a receive")?;
    verify(&connection.memory, 0, &pattern(seed, BYTES), "a receive")
}

/// An arm gives one event, and a solicited-only arm waits for a solicited message.
pub fn completions(station: &Station) -> Result<()> {
    // How the CQ is armed (solicited only?), the message's flags, and whether an event is due.
    const STEPS: [(Option<bool>, u32, bool); 5] = [
        (Some(false), 0, true),
        (None, IBV_SEND_SOLICITED, false),
        (Some(true), 0, false),
        (None, IBV_SEND_SOLICITED, true),
        (Some(false), IBV_SEND_SOLICITED, true),
    ];
    let channel = station.context.create_channel()?;
    let connection =
        Connection::open(station, Shape { channel: Some(&channel), ..Shape::default() })?;
    station.each_way(|sends| {
        // More than four events, so that the arm's sequence number wraps (C17).
        for (seed, (arm, flags, due)) in (0..).zip(STEPS.repeat(2)) {
            if sends {
                send(station, &connection, seed, flags)?;
                continue;
            }
            connection.qp.post_recv(&[Receive::new(seed, &[connection.memory.sge(0, BYTES)])])?;
            arm.map(|solicited_only| connection.receives.arm(solicited_only)).transpose()?;
            station.peers.meet()?;
            if due {
                let cq = await_event(station, &channel)?;
                ensure!(cq == connection.receives.raw(), "an event names another CQ");
            }
            receive(station, &connection, seed)?;
            ensure!(
                channel.next_event(QUIET)?.is_none(),
                "message {seed} raised an event too many"
            );
        }
        Ok(())
    })
}

/// A shared queue reports that it runs low, and a failed queue pair that it has left it.
pub fn asynchronous(station: &Station) -> Result<()> {
    const POSTED: u64 = 8;
    const LIMIT: u32 = 4;
    station.each_way(|sends| {
        let (srq, cq) = (station.pd.create_srq(16, 1)?, station.cq(16)?);
        let connection =
            Connection::open(station, Shape { shared: Some((&srq, &cq)), ..Shape::default() })?;
        if sends {
            (0..POSTED - 1).try_for_each(|seed| send(station, &connection, seed, 0))?;
            return station.peers.meet();
        }
        for id in 0..POSTED {
            srq.post_recv(&[Receive::new(id, &[connection.memory.sge(0, BYTES)])])?;
        }
        srq.set_limit(LIMIT)?;
        for seed in 0..POSTED - 1 {
            station.peers.meet()?;
            receive(station, &connection, seed)?;
        }
        let named = station.event(IBV_EVENT_SRQ_LIMIT_REACHED, "the SRQ's limit event")?;
        ensure!(named == srq.raw().addr(), "the limit event names another SRQ");
        station.peers.meet()?;
        connection.qp.set_state(IBV_QPS_ERR)?;
        let named = station.event(IBV_EVENT_QP_LAST_WQE_REACHED, "the QP's last-WQE event")?;
        ensure!(named == connection.qp.raw().addr(), "the last-WQE event names another QP");
        Ok(())
    })
}
