//! QP commands. A card knows a QP from RESET to INIT, which brings its context, until its reset.

use gilboa_sim_engine::{
    Buffer, Family, QpAttributes, QpContext, QpState, Receives, Ring, Transport,
};

use super::Card;
use super::command::Status;
use super::qp_layout::{self as layout, Dialect, connectx, mthca};
use crate::layout::{Field, Layout};

/// The bit by which ConnectX numbers an XRC target.
const XRC_TARGET: u32 = 1 << 23;

/// A command that takes a context.
#[derive(Clone, Copy, PartialEq)]
pub enum Transition {
    ResetToInit,
    InitToInit,
    InitToRtr,
    RtrToRts,
    RtsToRts,
    SqeToRts,
    RtsToSqd { notify: bool },
    SqdToSqd,
    SqdToRts,
    ToError,
}

impl Transition {
    /// The state that it needs, if any, and the one that it makes.
    fn states(self) -> (Option<QpState>, QpState) {
        use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
        match self {
            Self::ResetToInit => (Some(Reset), Init),
            Self::InitToInit => (Some(Init), Init),
            Self::InitToRtr => (Some(Init), Rtr),
            Self::RtrToRts => (Some(Rtr), Rts),
            Self::RtsToRts => (Some(Rts), Rts),
            Self::SqeToRts => (Some(Sqe), Rts),
            Self::RtsToSqd { .. } => (Some(Rts), Sqd),
            Self::SqdToSqd => (Some(Sqd), Sqd),
            Self::SqdToRts => (Some(Sqd), Rts),
            Self::ToError => (None, Error),
        }
    }
}

impl Card<'_> {
    pub(super) fn modify_qp(
        &mut self,
        number: u32,
        transition: Transition,
        mailbox: &[u8],
    ) -> Result<(), Status> {
        let request = &mailbox[layout::MAILBOX_OFFSET..][..layout::SIZE];
        if transition == Transition::ResetToInit {
            return self.add_qp(number, request);
        }
        let (mut context, state) = self.present_context(number)?;
        if transition.states().0.is_some_and(|needed| needed != state) {
            return Err(Status::BadQpState);
        }
        let dialect = Dialect::of(self.profile.family);
        let mut fields = dialect.optional(mailbox.field(Field::word(0)));
        match transition {
            Transition::InitToRtr => fields.extend(dialect.ready_to_receive(self.profile.family)),
            Transition::RtrToRts => fields.extend(dialect.ready_to_send()),
            _ => {}
        }
        fields.into_iter().for_each(|field| context.set(field, request.field(field)));
        self.apply(number, transition, context)
    }

    pub(super) fn query_qp(&mut self, number: u32) -> Result<Vec<u8>, Status> {
        let (mut context, state) = self.present_context(number)?;
        // The firmware numbers these two the other way round from verbs.
        let code = match state {
            QpState::Sqe => 4,
            QpState::Sqd => 5,
            other => other as u32,
        };
        context.set(layout::STATE, code);
        Ok([&[0; layout::MAILBOX_OFFSET][..], &context].concat())
    }

    pub(super) fn reset_qp(&mut self, number: u32) -> Result<(), Status> {
        if self.state.qps.remove(&number).is_some() {
            self.state.groups.forget(number);
            self.fabric.destroy_qp(self.index, number)?;
        }
        Ok(())
    }

    fn add_qp(&mut self, number: u32, context: &[u8]) -> Result<(), Status> {
        if self.state.qps.contains_key(&number) {
            return Err(Status::BadQpState);
        }
        self.fabric.create_qp(self.index, number, self.fixed_part(number, context)?)?;
        if let Err(status) = self.apply(number, Transition::ResetToInit, context.to_vec()) {
            self.fabric.destroy_qp(self.index, number)?;
            return Err(status);
        }
        self.update_memberships()
    }

    fn apply(
        &mut self,
        number: u32,
        transition: Transition,
        context: Vec<u8>,
    ) -> Result<(), Status> {
        let attributes = QpAttributes {
            state: transition.states().1,
            notify_drained: transition == Transition::RtsToSqd { notify: true },
            ..Dialect::of(self.profile.family).attributes(&context)
        };
        self.fabric.modify_qp(self.index, number, attributes)?;
        self.state.qps.insert(number, context);
        Ok(())
    }

    /// The context with what traffic has changed in it, and the state.
    fn present_context(&self, number: u32) -> Result<(Vec<u8>, QpState), Status> {
        let mut context = self.state.qps.get(&number).ok_or(Status::BadQpState)?.clone();
        let now = self.fabric.query_qp(self.index, number)?;
        context
            .set_all(&[(layout::SEND_PSN, now.send_psn), (layout::RECEIVE_PSN, now.receive_psn)]);
        Ok((context, now.state))
    }

    fn fixed_part(&self, number: u32, context: &[u8]) -> Result<QpContext, Status> {
        let connectx = self.profile.family == Family::ConnectX;
        let transport = match context.field(layout::SERVICE) {
            0 => Transport::Rc,
            1 => Transport::Uc,
            3 => Transport::Ud,
            6 if connectx => Transport::Xrc,
            7 => Transport::Management,
            _ => return Err(Status::BadParameter),
        };
        let (send, receive) = self.rings(context);
        let target = transport == Transport::Xrc && number & XRC_TARGET != 0;
        let receives = if target {
            Receives::Xrcd(context.field(connectx::XRCD))
        } else if context.flag(layout::HAS_SRQ) {
            Receives::Srq(context.field(layout::SRQ))
        } else {
            receive.map_or(Receives::None, Receives::Ring)
        };
        let buffer = if connectx {
            Buffer::At(self.queue_buffer(context, connectx::PAGES))
        } else {
            Buffer::Keyed(context.field(mthca::KEY))
        };
        Ok(QpContext {
            uar: context.field(layout::UAR),
            pd: context.field(if connectx { connectx::PD } else { mthca::PD }),
            transport,
            buffer: (!target).then_some(buffer),
            send: (!target).then_some(send),
            receives,
            send_cq: context.field(layout::SEND_CQ),
            receive_cq: context.field(layout::RECEIVE_CQ),
            signal_all: !connectx && context.flag(mthca::SIGNAL_ALL),
            no_prefetch: connectx && context.flag(layout::NO_PREFETCH),
            block_loopback: false,
        })
    }

    /// The send ring, and the receive ring if the context has one.
    fn rings(&self, context: &[u8]) -> (Ring, Option<Ring>) {
        let ring = |log_entries, log_stride| Ring {
            entries: 1 << context.field(log_entries),
            stride: 16 << context.field(log_stride),
            ..Ring::default()
        };
        let mut send = ring(layout::LOG_SENDS, layout::LOG_SEND_STRIDE);
        let mut receive = ring(layout::LOG_RECEIVES, layout::LOG_RECEIVE_STRIDE);
        match self.profile.family {
            Family::Tavor => return (Ring::default(), Some(Ring::default())),
            Family::Arbel => {
                let record = |index| {
                    Some(self.table_record(context.field(layout::UAR), context.field(index)))
                };
                send.offset = context.field(mthca::SEND_OFFSET);
                send.record = record(mthca::SEND_RECORD);
                receive.record = record(mthca::RECEIVE_RECORD);
            }
            Family::ConnectX => {
                let record = context.long(connectx::RECEIVE_RECORD);
                if record == 0 {
                    return (send, None);
                }
                receive.record = Some(self.plain_record(record));
                // X14: the ring with the larger stride comes first, the send ring on a tie.
                if receive.stride > send.stride {
                    send.offset = receive.entries * receive.stride;
                } else {
                    receive.offset = send.entries * send.stride;
                }
            }
        }
        (send, Some(receive))
    }
}
