//! Connecting and disconnecting, and looking up a datagram service.

use std::time::Duration;

use gilboa_uverbs_abi::cm::{self, ConnParam, EventResp, UdParam};
use gilboa_uverbs_abi::{event_type, qp_type};

use super::{EventKind, Id, Request, State, event};
use crate::errno::*;
use crate::kernel::Kernel;

/// The private data that fits in each message, after a request's 36 bytes of IP addresses.
const REQUEST_DATA: u8 = 56;
const REPLY_DATA: u8 = 196;
const REJECT_DATA: u8 = 148;
const LOOKUP_DATA: u8 = 180;
const LOOKUP_REPLY_DATA: u8 = 136;

/// The reasons for a rejection, and the statuses of a failed lookup.
const TIMED_OUT: u8 = 4;
const NO_SUCH_SERVICE: u8 = 8;
const CONSUMER: u8 = 28;
const VENDOR_OPTION: u8 = 35;
const LOOKUP_UNSUPPORTED: i32 = 1;
const LOOKUP_REJECTED: i32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// The active side has sent its request.
    Asking,
    /// The passive side has it.
    Asked,
    /// The passive side has replied.
    Answering,
    /// The active side has the reply.
    Answered,
    Established,
    Over,
}

/// perftest lets its client go before its server listens, and counts on the time that a real
/// subnet takes to find a route. So a request waits this long for a listener.
const LISTENER_GRACE: Duration = Duration::from_secs(2);

/// A request on its way: the id that asks, its parameters, and the listener's event.
#[derive(Clone, Copy)]
pub(super) struct Unheard {
    number: u32,
    theirs: ConnParam,
    asked: EventResp,
    pub deadline: Duration,
}

/// What the two sides have agreed.
#[derive(Clone, Copy, Default)]
pub(super) struct Connection {
    peer: Option<u32>,
    pub peer_qp: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub responder_depth: u8,
    pub initiator_depth: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
}

impl Connection {
    /// Takes the peer's request or reply, as it reads from this side.
    fn learn(&mut self, theirs: &ConnParam) {
        (self.peer_qp, self.rnr_retry) = (theirs.qp_num, theirs.rnr_retry_count);
        (self.responder_depth, self.initiator_depth) =
            (theirs.responder_resources, theirs.initiator_depth);
    }
}

/// `data`, padded to the `room` of its message: a receiver is not told how much was sent.
fn padded(data: &[u8; 256], length: u8, room: u8) -> Result<[u8; 256]> {
    require(length <= room, EINVAL)?;
    Ok(std::array::from_fn(|at| if at < length.into() { data[at] } else { 0 }))
}

/// One side's parameters, as the other receives them.
fn mirrored(own: &ConnParam, room: u8) -> Result<ConnParam> {
    Ok(ConnParam {
        qp_num: own.qp_num & 0xff_ffff,
        qkey: 0,
        private_data: padded(&own.private_data, own.private_data_len, room)?,
        private_data_len: room,
        responder_resources: own.initiator_depth,
        initiator_depth: own.responder_resources,
        retry_count: own.retry_count.min(7),
        rnr_retry_count: own.rnr_retry_count.min(7),
        valid: 0,
        ..*own
    })
}

fn datagram_data(data: &[u8; 256], length: u8, room: u8) -> Result<UdParam> {
    Ok(UdParam {
        private_data: padded(data, length, room)?,
        private_data_len: room,
        ..UdParam::default()
    })
}

/// The event by which an id learns that its peer will not go on.
fn refusal(is_datagram: bool, reason: u8, data: &[u8; 256], length: u8) -> Result<EventResp> {
    if is_datagram {
        let status = if reason == NO_SUCH_SERVICE { LOOKUP_UNSUPPORTED } else { LOOKUP_REJECTED };
        return Ok(event(
            EventKind::Unreachable,
            status,
            &datagram_data(data, length, LOOKUP_REPLY_DATA)?,
        ));
    }
    let private_data = padded(data, length, REJECT_DATA)?;
    let parameters =
        ConnParam { private_data, private_data_len: REJECT_DATA, ..ConnParam::default() };
    Ok(event(EventKind::Rejected, reason.into(), &parameters))
}

fn bare_refusal(is_datagram: bool, reason: u8) -> EventResp {
    refusal(is_datagram, reason, &[0; 256], 0).expect("no data always fits")
}

/// Linux draws a PSN at random. These differ as surely, and runs repeat.
fn first_psn(number: u32) -> u32 {
    number.wrapping_mul(0x9e37_79b9) >> 8
}

impl Kernel {
    pub(super) fn connect(&mut self, request: &mut Request) -> Result<()> {
        let cm::Connect { conn_param: own, id: number, .. } = request.parse();
        require(own.valid != 0, EINVAL)?;
        let (id, _) = self.cm.on_card(request.file, number)?;
        require(id.state == State::RouteResolved, EINVAL)?;
        let is_datagram = id.is_datagram();
        let theirs = mirrored(&own, if is_datagram { LOOKUP_DATA } else { REQUEST_DATA })?;
        let asked = if is_datagram {
            let data = datagram_data(&own.private_data, own.private_data_len, LOOKUP_DATA)?;
            event(EventKind::ConnectRequest, 0, &data)
        } else {
            event(EventKind::ConnectRequest, 0, &theirs)
        };
        id.state = State::Connecting(Stage::Asking);
        id.connection = Connection {
            receive_psn: first_psn(number),
            responder_depth: own.responder_resources,
            retry_count: theirs.retry_count,
            ..Connection::default()
        };
        self.offer(Unheard { number, theirs, asked, deadline: self.fabric.now() + LISTENER_GRACE });
        Ok(())
    }

    /// Takes a request to its listener, fails it, or keeps it until its deadline.
    fn offer(&mut self, request: Unheard) {
        let Unheard { number, theirs, asked, deadline } = request;
        let failure = if self.is_reachable(number) {
            match self.reach_listener(number, &theirs, asked) {
                Ok(()) => return,
                Err(NO_SUCH_SERVICE) if self.fabric.now() < deadline => {
                    return self.cm.unheard.push_back(request);
                }
                Err(reason) => bare_refusal(self.cm.id(number).is_datagram(), reason),
            }
        } else {
            event(EventKind::Unreachable, -libc::ETIMEDOUT, &())
        };
        self.cm.id(number).state = State::Connecting(Stage::Over);
        self.notify(number, failure);
    }

    pub(crate) fn retry_unheard(&mut self) {
        std::mem::take(&mut self.cm.unheard).into_iter().for_each(|request| self.offer(request));
    }

    /// Gives the listener a new id for a request, or returns the reason for rejecting it.
    fn reach_listener(
        &mut self,
        number: u32,
        theirs: &ConnParam,
        asked: EventResp,
    ) -> Result<(), u8> {
        let Id { port_space, qp_type, source, destination, near, far, traffic_class, .. } =
            *self.cm.id(number);
        let listener = destination.and_then(|address| self.cm.listener(port_space, address));
        let listener = listener.ok_or(NO_SUCH_SERVICE)?;
        let qp_type = if qp_type == qp_type::XRC_INI { qp_type::XRC_TGT } else { qp_type };
        let Id { file, uid, state, qp_type: wanted, .. } = *self.cm.id(listener);
        let State::Listening(room @ 1..) = state else { return Err(CONSUMER) };
        if wanted != qp_type && wanted != 0 {
            return Err(CONSUMER);
        }
        let child = self.cm.new_number().map_err(|_| CONSUMER)?;
        let mut connection = Connection {
            peer: Some(number),
            send_psn: first_psn(number),
            receive_psn: first_psn(child),
            retry_count: theirs.retry_count,
            ..Connection::default()
        };
        connection.learn(theirs);
        let id = Id {
            state: State::Connecting(Stage::Asked),
            source: destination,
            destination: source,
            near: far,
            far: near,
            connection,
            traffic_class,
            ..Id::new(file, 0, port_space, qp_type)
        };
        self.cm.ids.insert(child, id);
        self.cm.id(number).connection.peer = Some(child);
        self.cm.id(listener).state = State::Listening(room - 1);
        self.enqueue(listener, EventResp { uid, id: child, ..asked });
        Ok(())
    }

    /// The stage and the peer of an id that has one.
    fn conversation(&mut self, file: u64, number: u32) -> Result<(Stage, u32)> {
        match self.cm.on_card(file, number)?.0 {
            Id {
                state: State::Connecting(stage),
                connection: Connection { peer: Some(peer), .. },
                ..
            } => Ok((*stage, *peer)),
            _ => Err(EINVAL),
        }
    }

    pub(super) fn accept(&mut self, request: &mut Request) -> Result<()> {
        let cm::Accept { uid, conn_param: own, id: number, .. } = request.parse();
        let (stage, peer) = self.conversation(request.file, number)?;
        match (stage, own.valid != 0) {
            (Stage::Asked, true) if self.cm.id(number).is_datagram() => {
                let data =
                    datagram_data(&own.private_data, own.private_data_len, LOOKUP_REPLY_DATA)?;
                let asker = &self.cm.ids[&peer];
                let (qkey, ah_attr) = (asker.qkey(), self.peer_address(asker));
                let answer = UdParam { qp_num: own.qp_num & 0xff_ffff, qkey, ah_attr, ..data };
                self.part(number, peer, event(EventKind::Established, 0, &answer));
            }
            (Stage::Asked, true) => {
                let theirs = ConnParam { retry_count: 0, ..mirrored(&own, REPLY_DATA)? };
                let id = self.cm.id(number);
                id.state = State::Connecting(Stage::Answering);
                id.connection.responder_depth = own.responder_resources;
                id.connection.initiator_depth = own.initiator_depth;
                let asker = self.cm.id(peer);
                asker.state = State::Connecting(Stage::Answered);
                asker.connection.learn(&theirs);
                asker.connection.send_psn = first_psn(number);
                self.notify(peer, event(EventKind::ConnectResponse, 0, &theirs));
            }
            (Stage::Answered, false) => {
                self.cm.id(number).state = State::Connecting(Stage::Established);
                self.establish(peer);
                return Ok(());
            }
            _ => return Err(EINVAL),
        }
        self.cm.id(number).uid = uid;
        Ok(())
    }

    fn establish(&mut self, passive: u32) {
        let state = &mut self.cm.id(passive).state;
        if *state == State::Connecting(Stage::Answering) {
            *state = State::Connecting(Stage::Established);
            self.notify(passive, event(EventKind::Established, 0, &()));
        }
    }

    /// A message that overtakes the active side's confirmation establishes the connection too.
    pub(super) fn note_first_message(&mut self, request: &mut Request) -> Result<()> {
        let command: cm::Notify = request.parse();
        let (stage, _) = self.conversation(request.file, command.id)?;
        require(command.event == event_type::COMM_EST, EINVAL)?;
        require(stage != Stage::Established, EISCONN)?;
        require(stage == Stage::Answering, EINVAL)?;
        self.establish(command.id);
        Ok(())
    }

    pub(super) fn reject(&mut self, request: &mut Request) -> Result<()> {
        let command: cm::Reject = request.parse();
        let reason = if command.reason == 0 { CONSUMER } else { command.reason };
        require(matches!(reason, CONSUMER | VENDOR_OPTION), EINVAL)?;
        let (stage, peer) = self.conversation(request.file, command.id)?;
        require(stage != Stage::Established, EINVAL)?;
        let is_datagram = self.cm.id(peer).is_datagram();
        let refusal =
            refusal(is_datagram, reason, &command.private_data, command.private_data_len)?;
        self.part(command.id, peer, refusal);
        Ok(())
    }

    pub(super) fn disconnect(&mut self, request: &mut Request) -> Result<()> {
        let number = request.parse::<cm::Disconnect>().id;
        match self.cm.on_card(request.file, number)?.0.state {
            State::Connecting(Stage::Established) => {
                self.hang_up(number);
                self.notify(number, event(EventKind::Disconnected, 0, &()));
                Ok(())
            }
            State::Connecting(_) => Ok(()),
            _ => Err(EINVAL),
        }
    }

    /// Tells an id's peer, if it has one, that it is going away.
    pub(super) fn hang_up(&mut self, number: u32) {
        self.cm.unheard.retain(|request| request.number != number);
        let id = self.cm.id(number);
        let (State::Connecting(stage), Some(peer)) = (id.state, id.connection.peer) else { return };
        let farewell = match stage {
            Stage::Established => event(EventKind::Disconnected, 0, &()),
            Stage::Asking => bare_refusal(id.is_datagram(), TIMED_OUT),
            _ => bare_refusal(id.is_datagram(), CONSUMER),
        };
        self.part(number, peer, farewell);
    }

    /// Ends the exchange between two ids, with a last event for the second.
    fn part(&mut self, number: u32, peer: u32, last: EventResp) {
        for number in [number, peer] {
            let id = self.cm.id(number);
            (id.state, id.connection.peer) = (State::Connecting(Stage::Over), None);
        }
        self.notify(peer, last);
    }
}
