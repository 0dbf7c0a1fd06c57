//! RC, UC and XRC: the responder's checks, and the operations themselves.

use super::route::{Peer, silence};
use super::{Casualty, Request, Setback};
use crate::bus::Why;
use crate::card::Inbox;
use crate::context::{Access, QpState, Receives, Transport};
use crate::cqe::Syndrome;
use crate::dma::{CopyFault, Source};
use crate::event::{AsyncEvent, FindingKind, Queue};
use crate::fabric::Fabric;
use crate::host::Span;
use crate::keys::{self, User};
use crate::wqe::{Extra, Operation, Remote};

const PSN_MASK: u32 = 0xff_ffff;
const LEAST_MTU: u32 = 256;

/// The two ways in which a responder refuses a request.
#[derive(Clone, Copy)]
enum Nak {
    Invalid,
    Access,
}

/// The buffers of a read or an atomic. Its inline segments are empty.
fn buffers(data: &[Source]) -> Vec<Span> {
    let span = |source: &Source| if let Source::Memory(span) = source { Some(*span) } else { None };
    data.iter().filter_map(span).collect()
}

impl Fabric {
    pub(super) fn send_connected(
        &mut self,
        request: &Request,
        data: &[Source],
    ) -> Result<(), Setback> {
        let attempt = self.reach(request).and_then(|peer| self.respond(request, &peer, data));
        if request.context.transport == Transport::Uc {
            return self.without_answer(request, attempt);
        }
        attempt.inspect(|()| self.count_carried(request))
    }

    fn reach(&mut self, request: &Request) -> Result<Peer, Setback> {
        let ours = &request.attributes;
        self.depart(request)?;
        let peer = self.find_peer(request, self.route(&ours.path)?, ours.dest_qp)?;
        let (transport, theirs) = (request.context.transport, &peer.attributes);
        let mismatch = |what: String, fix| {
            Err(silence(
                FindingKind::MismatchedPeer,
                format!("{} {what}", self.peer_name(&peer)),
                fix,
            ))
        };
        let xrc_target = matches!(peer.context.receives, Receives::Xrcd(_));
        if transport == Transport::Rc && xrc_target {
            let cause =
                "the QP is an XRC target, and the sender is a plain RC QP, which names no SRQ";
            let fix = "create the sender as IBV_QPT_XRC_SEND, and set remote_srqn in each request";
            return Err(self.refuse(
                request,
                &peer,
                Nak::Access,
                Why::new(FindingKind::NotXrc, cause, fix),
            ));
        }
        if transport != peer.context.transport {
            let [ours, theirs] =
                [transport, peer.context.transport].map(|it| format!("{it:?}").to_uppercase());
            return mismatch(
                format!("is {theirs}, not {ours}"),
                "create both QPs with one transport",
            );
        }
        if transport == Transport::Xrc && !xrc_target {
            return mismatch(
                "is an XRC sender too".into(),
                "aim a sender at an IBV_QPT_XRC_RECV QP",
            );
        }
        if transport == Transport::Uc {
            return Ok(peer);
        }
        if theirs.dest_qp != request.qp {
            let what = format!("is connected to QP {:#x}, so its answers go there", theirs.dest_qp);
            return mismatch(what, "set each side's dest_qp_num to the other's QP number");
        }
        if self.route(&theirs.path).ok() != Some((request.card, ours.port)) {
            let fix = "set each side's ah_attr to the other's port";
            return mismatch("has a path that does not lead back to this port".into(), fix);
        }
        if (ours.send_psn ^ theirs.receive_psn) & PSN_MASK != 0 {
            let what = format!("expects PSN {:#x}, not {:#x}", theirs.receive_psn, ours.send_psn);
            return mismatch(what, "set each side's rq_psn to the other's sq_psn");
        }
        Ok(peer)
    }

    /// A refusal that ends a reliable connection at both ends.
    fn refuse(&mut self, request: &Request, peer: &Peer, nak: Nak, why: Why) -> Setback {
        let (syndrome, event, name) = match nak {
            Nak::Invalid => {
                (Syndrome::RemoteInvalidRequest, AsyncEvent::QpRequestError(peer.qp), "REQ")
            }
            Nak::Access => (Syndrome::RemoteAccess, AsyncEvent::QpAccessError(peer.qp), "ACCESS"),
        };
        if request.context.transport != Transport::Uc {
            let (operation, sender) = (request.wqe.operation, self.bus.name(request.subject));
            let what = format_args!("IBV_EVENT_QP_{name}_ERR for {operation}, sent by {sender}");
            self.bus.explain(self.cards[peer.card].subject(Queue::Qp(peer.qp)), what, why.clone());
        }
        let responder = Some(Casualty { card: peer.card, qp: peer.qp, event: Some(event) });
        Setback::Failed { syndrome, why: why.at(&self.peer_name(peer)), responder }
    }

    fn respond(&mut self, request: &Request, peer: &Peer, data: &[Source]) -> Result<(), Setback> {
        let far = self.cards[peer.card].qp(peer.qp);
        if !std::mem::replace(&mut far.established, true) && peer.attributes.state == QpState::Rtr {
            self.bus.raise(peer.card, AsyncEvent::Established(peer.qp));
        }
        let srq = request.wqe.remote_srq();
        let Some(inbox) = self.cards[peer.card].inbox(peer.qp, srq) else {
            let cause = format!("the XRC domain has no SRQ {srq:#x}");
            let fix =
                "set remote_srqn to what ibv_get_srq_num gives for an SRQ of the target's domain";
            return Err(self.refuse(
                request,
                peer,
                Nak::Access,
                Why::new(FindingKind::UnknownSrq, cause, fix),
            ));
        };
        let length = request.wqe.length();
        let [ours, theirs] =
            [request.attributes.mtu, peer.attributes.mtu].map(|mtu| mtu.max(LEAST_MTU));
        if ours != theirs && length > ours.min(theirs).into() {
            let cause = format!("the path MTU is {theirs}, and the sender's is {ours}");
            let why =
                Why::new(FindingKind::MismatchedPeer, cause, "give both QPs the same path_mtu");
            return Err(self.refuse(request, peer, Nak::Invalid, why));
        }
        self.operate(request, peer, inbox, data)?;
        let packets = length.div_ceil(ours.into()).max(1) as u32;
        let next = request.attributes.send_psn.wrapping_add(packets) & PSN_MASK;
        self.cards[request.card].qp(request.qp).attributes.send_psn = next;
        self.cards[peer.card].qp(peer.qp).attributes.receive_psn = next;
        Ok(())
    }

    fn operate(
        &mut self,
        request: &Request,
        peer: &Peer,
        inbox: Inbox,
        data: &[Source],
    ) -> Result<(), Setback> {
        let length = request.wqe.length();
        let arrival = request.arrival(peer, self.origin(request, &request.attributes.path), length);
        let needs_receive =
            matches!(request.wqe.operation, Operation::Send(_) | Operation::Write(_, Some(_)));
        if needs_receive && request.context.transport == Transport::Uc {
            self.wait_for_stream(request, peer)?;
        }
        match request.wqe.operation {
            Operation::Send(extra) => {
                let receive = self.fill_receive(peer, inbox, 0, data)?;
                if let Extra::Invalidate(key) = extra
                    && let Err(why) = self.cards[peer.card].keys.invalidate(inbox.pd, key)
                {
                    let casualty =
                        self.fail_receive(peer, &receive, Syndrome::WindowBind, why.clone());
                    let why = why.at(&self.peer_name(peer));
                    return Err(Setback::Failed {
                        syndrome: Syndrome::RemoteAccess,
                        why,
                        responder: Some(casualty),
                    });
                }
                self.complete_receive(peer, &receive, arrival);
                Ok(())
            }
            Operation::Write(remote, immediate) => {
                let target =
                    self.remote_memory(request, peer, inbox, remote, length, Access::REMOTE_WRITE)?;
                // Without a receive, only the packets before the last would have landed.
                if immediate.is_some() && self.cards[peer.card].lacks_receive(&mut self.bus, inbox)
                {
                    return Err(self.not_ready(peer, inbox));
                }
                self.bus.dma.copy(data, target.as_slice()).map_err(|fault| match fault {
                    CopyFault::Source(fault) => Setback::unreachable(fault),
                    CopyFault::Target(fault) => self.peer_unreachable(peer, fault),
                })?;
                if immediate.is_some() {
                    let receive = self.take_receive(peer, inbox)?;
                    self.complete_receive(peer, &receive, arrival);
                }
                Ok(())
            }
            Operation::Read(remote) => {
                let source =
                    self.remote_memory(request, peer, inbox, remote, length, Access::REMOTE_READ)?;
                let source = source.map(Source::Memory);
                self.bus.dma.copy(source.as_slice(), &buffers(data)).map_err(|fault| match fault {
                    CopyFault::Source(fault) => self.peer_unreachable(peer, fault),
                    CopyFault::Target(fault) => Setback::unreachable(fault),
                })
            }
            Operation::CompareSwap { remote, compare, swap } => {
                self.atomic(request, peer, inbox, remote, data, |old| {
                    (old == compare).then_some(swap)
                })
            }
            Operation::FetchAdd { remote, add } => {
                self.atomic(request, peer, inbox, remote, data, |old| Some(old.wrapping_add(add)))
            }
            _ => unreachable!("local requests do not leave the card"),
        }
    }

    /// The responder's memory that a request names. An empty range needs no key.
    fn remote_memory(
        &mut self,
        request: &Request,
        peer: &Peer,
        inbox: Inbox,
        remote: Remote,
        length: u64,
        need: Access,
    ) -> Result<Option<Span>, Setback> {
        if !peer.attributes.access.contains(need) {
            let cause = format!("the QP's access flags lack {}", keys::names(need));
            let fix =
                "set it in qp_access_flags; reads and atomics also need max_dest_rd_atomic above 0";
            return Err(self.refuse(
                request,
                peer,
                Nak::Invalid,
                Why::new(FindingKind::MissingRights, cause, fix),
            ));
        }
        if length == 0 {
            return Ok(None);
        }
        let user = User { pd: inbox.pd, qp: peer.qp };
        let span =
            self.cards[peer.card].keys.remote(user, remote.key, (remote.address, length), need);
        span.map(Some).map_err(|why| self.refuse(request, peer, Nak::Access, why))
    }

    /// Both drivers tell the card the host's byte order, so it computes in that.
    fn atomic(
        &mut self,
        request: &Request,
        peer: &Peer,
        inbox: Inbox,
        remote: Remote,
        data: &[Source],
        update: impl FnOnce(u64) -> Option<u64>,
    ) -> Result<(), Setback> {
        if request.wqe.length() < 8 {
            let cause =
                format!("an atomic returns 8 bytes, and its SGEs hold {}", request.wqe.length());
            let why = Why::new(FindingKind::TooLong, cause, "give it one SGE of 8 bytes");
            return Err(Setback::local(Syndrome::LocalLength, why));
        }
        if !remote.address.is_multiple_of(8) {
            let cause =
                format!("the atomic's address {:#x} is not a multiple of 8", remote.address);
            let why = Why::new(FindingKind::InvalidRequest, cause, "align the target to 8 bytes");
            return Err(self.refuse(request, peer, Nak::Invalid, why));
        }
        let target = self.remote_memory(request, peer, inbox, remote, 8, Access::REMOTE_ATOMIC)?;
        let place = target.expect("8 bytes are not empty").start;
        let dma = &mut self.bus.dma;
        let old = dma.array(place).and_then(|old| match update(u64::from_ne_bytes(old)) {
            Some(new) => {
                dma.host.write(place.space, &[(place.address, &new.to_ne_bytes())]).map(|()| old)
            }
            None => Ok(old),
        });
        let old = old.map_err(|fault| self.peer_unreachable(peer, fault))?;
        self.bus.dma.copy(&[Source::Bytes(&old)], &buffers(data)).map_err(
            |(CopyFault::Source(fault) | CopyFault::Target(fault))| Setback::unreachable(fault),
        )
    }
}
