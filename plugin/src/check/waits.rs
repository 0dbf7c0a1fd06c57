//! Judges waits that have gone on for seconds with nothing happening, and CQs that fill up.

use gilboa_ibverbs::IBV_WR_RDMA_WRITE;
use libc::{c_int, pid_t};

use super::model::{Address, Arming, Cq, Model, Qp};
use super::report::Diagnosis;
use super::rings;

/// A thread that sleeps on a completion channel.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sleeper {
    pub(super) thread: pid_t,
    pub(super) channel: c_int,
    /// Whether nothing else can wake it.
    pub(super) is_exclusive: bool,
}

impl Model {
    pub(super) fn cqs_on(&self, channel: c_int) -> impl Iterator<Item = (&Address, &Cq)> + Clone {
        self.cqs.iter().filter(move |(_, cq)| cq.channel == Some(channel))
    }

    /// Whether a CQ holds at least `count` completions.
    fn holds(&self, cq: Address, count: usize) -> bool {
        self.may_inspect(cq) && count > 0 && rings::unpolled_cqe(cq, count - 1).is_some()
    }
}

/// Why a sleeper will not wake. `is_alone` says that no other thread could post or arm for it.
pub(super) fn judge_sleeper(model: &Model, sleeper: Sleeper, is_alone: bool) -> Option<Diagnosis> {
    let cqs = model.cqs_on(sleeper.channel);
    let hopeless = |cq: &Cq, cause: &str, fix| {
        let what = format!("{}: the wait for its completion event is hopeless", cq.name);
        Diagnosis::new(what, (cause.to_owned(), fix))
    };
    let is_armed = |cq: &Cq| matches!(cq.arming, Arming::Armed { .. });
    let unarmed = |cq: &Cq| match cq.arming {
        Arming::Never => hopeless(
            cq,
            "ibv_req_notify_cq never armed the CQ, so no completion raises an event",
            "call ibv_req_notify_cq before the first request can complete",
        ),
        _ => hopeless(
            cq,
            "the CQ was not armed again after its last event; each arming gives one event",
            "after each event, call ibv_req_notify_cq and then poll until the CQ is empty",
        ),
    };

    if let Some((_, cq)) = cqs.clone().find(|(address, _)| model.holds(**address, 1)) {
        return match cq.arming {
            Arming::Armed { solicited_only: false } => Some(hopeless(
                cq,
                "the CQ holds a completion that came before it was armed: it was armed too late",
                "arm first, then poll until the CQ is empty, and only then wait",
            )),
            Arming::Armed { solicited_only: true } => {
                (is_alone && sleeper.is_exclusive).then(|| {
                    hopeless(
                        cq,
                        "the CQ holds a completion, but is armed for solicited ones only",
                        "pass solicited_only 0, or have the peer set IBV_SEND_SOLICITED",
                    )
                })
            }
            _ => Some(unarmed(cq)),
        };
    }
    if !sleeper.is_exclusive {
        return None;
    }
    let (_, first) = cqs.clone().next()?;
    let is_here = |cq| model.cqs.get(&cq).is_some_and(|cq| cq.channel == Some(sleeper.channel));
    let awaits_sends = cqs.clone().any(|(_, cq)| cq.awaited_sends > 0);
    let awaits_nothing = !awaits_sends && model.awaited_receives(is_here) == 0;
    if !cqs.clone().any(|(_, cq)| is_armed(cq)) {
        return (is_alone || !awaits_nothing).then(|| unarmed(first));
    }

    // Only what the sleeper itself posted shows what it is waiting for.
    let last_sends = model.qps.values().filter(|qp| is_here(qp.send_cq) || is_here(qp.receive_cq));
    let mut last_sends = last_sends.filter_map(|qp| qp.unanswered.as_ref());
    let mine = last_sends.find(|(thread, _)| *thread == sleeper.thread).map(|(_, send)| send);
    match mine {
        _ if awaits_sends => None,
        Some(send) if send.opcode == Some(IBV_WR_RDMA_WRITE) && !awaits_nothing => Some(
            hopeless(
                first,
                "the last request was a plain RDMA write, which uses no receive and completes \
                 nothing at the peer; a peer that waits for a completion never wakes to reply",
                "end with IBV_WR_RDMA_WRITE_WITH_IMM or IBV_WR_SEND",
            )
            .about(Some(send)),
        ),
        Some(send) if awaits_nothing && !send.is_signalled() => {
            Some(hopeless(first, UNSIGNALLED, SIGNAL).about(Some(send)))
        }
        _ => (awaits_nothing && is_alone).then(|| {
            hopeless(
                first,
                "nothing can complete: no receive is posted, no signalled send is outstanding",
                "post a receive first; a peer's plain RDMA write completes nothing here",
            )
        }),
    }
}

const UNSIGNALLED: &str = "no outstanding send is signalled and no receive is posted, so nothing \
                           can complete";
const SIGNAL: &str = "set IBV_SEND_SIGNALED on the request that is waited for";

/// Why a CQ that is polled without pause will stay empty.
pub(super) fn judge_poller(model: &Model, address: Address) -> Option<Diagnosis> {
    // Progress engines poll idle CQs too, so this holds only if the whole process awaits nothing.
    let is_idle = model.cqs.values().all(|cq| cq.awaited_sends == 0)
        && model.receivers.values().all(|receiver| receiver.posted.is_empty());
    let is_waiting = |qp: &&Qp| qp.send_cq == address && !qp.sends.is_empty();
    let qp = is_idle.then(|| model.qps.values().find(is_waiting))??;
    let what = format!("{}: polling it is hopeless", model.cqs.get(&address)?.name);
    Some(Diagnosis::new(what, (UNSIGNALLED.to_owned(), SIGNAL)).about(qp.sends.back()))
}

/// Warns, once for each CQ, if it is about to get more completions than it holds.
pub(super) fn watch_for_overrun(model: &mut Model, address: Address) {
    let Some(cq) = model.cqs.get(&address).filter(|cq| !cq.warned) else { return };
    let (capacity, sends) = (cq.capacity, cq.awaited_sends);
    let cause = if sends > capacity {
        format!("{sends} signalled sends are outstanding, but it holds {capacity} completions")
    } else if cq.receive_slots > capacity - sends
        && model.holds(address, capacity)
        && sends + model.awaited_receives(|cq| cq == address) > capacity
    {
        format!("all {capacity} of its entries are unpolled, and more requests are outstanding")
    } else {
        return;
    };
    let fix =
        "poll sooner, or give it room for every request that may be outstanding on its queues";
    Diagnosis::new(format!("{} is about to overrun", cq.name), (cause, fix)).report();
    model.cqs.entry(address).and_modify(|cq| cq.warned = true);
}
