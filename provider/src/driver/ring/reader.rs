//! Taking finished requests out of a completion queue. [`CompletionRing::publish`] must follow before long.

use std::hint::cold_path;
use std::ops::ControlFlow;

use gilboa_doorbell::{Span, Walk, barrier};
use gilboa_wqe::Family;
use gilboa_wqe::cqe::{self, Cqe, OWNER, OWNER_OFFSET};

use super::streak::Likeness;
use super::table::Table;
use super::{Completed, Completer, CompletionRing, Ids, InRing, Key, Outcome, Polled};

/// Where finished requests go. It is compiled once for each kind of them, so that it never has to ask
/// for the kind.
pub trait Sink {
    /// What it keeps of a request until its CQE has been consumed.
    type Note;
    /// What the ids are to it.
    const IDS: Ids;

    /// Looks at a request and its CQE. It must not panic.
    fn read(&mut self, completed: Completed<'_>) -> Self::Note;

    /// Says whether to go on.
    fn deliver(&mut self, note: Self::Note) -> bool;

    /// Whether receives that differ from the one just read only in length and immediate data should go
    /// to [`Self::read_again`].
    #[inline(always)]
    fn repeats(&self) -> bool {
        false
    }

    /// Like [`Self::read`], for such a receive.
    #[inline(always)]
    fn read_again(&mut self, completed: Completed<'_>) -> Self::Note {
        self.read(completed)
    }
}

/// The last byte of an entry that the card has written.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Head(u8);

impl CompletionRing {
    /// The next entry, if the card has written it.
    #[inline(always)]
    pub fn head(&self, family: Family) -> Option<Head> {
        debug_assert_eq!(family, self.family);
        head(family, self.cursor.here(), self.cursor.parity())
    }

    /// A guess at whether the entry after the next has been written too.
    #[inline(always)]
    pub fn is_followed(&self, family: Family) -> bool {
        let valid = if family == Family::ConnectX { self.cursor.parity() } else { 0 };
        self.cursor.ahead().is_some_and(|entry| (entry.load_u8(OWNER_OFFSET) ^ valid) & OWNER == 0)
    }

    /// Whether the next entry is a send queue's, unless it is of a failure.
    #[inline(always)]
    pub fn is_send(&self, family: Family, Head(last): Head) -> bool {
        let span = self.cursor.here();
        Cqe { family, source: InRing { span, like: Likeness::of(family, span, last) } }
            .is_send_if_successful()
    }

    /// Takes the next entry if it is of a send that has succeeded, and implies no other whose id
    /// owns something.
    #[inline(always)]
    pub fn take_send<T>(
        &mut self,
        (family, ids): (Family, Ids),
        head: Head,
        read: impl FnOnce(Completed<'_>) -> T,
    ) -> Option<T> {
        let mut reader =
            Reader { family, ids, only_oldest: ids == Ids::Owned, walk: self.cursor.walk() };
        let like = reader.likeness(head);
        if reader.entry(like).is_error() {
            cold_path();
            return None;
        }
        let (kind, completer) = reader.sent(like, &mut self.tables[1])?;
        reader.take(kind, completer, read, &mut Carry::default())
    }

    /// Takes the next entry if it is of a receive that has succeeded.
    #[inline(always)]
    pub fn take_receive<T>(
        &mut self,
        (family, ids): (Family, Ids),
        head: Head,
        read: impl FnOnce(Completed<'_>) -> T,
    ) -> Option<T> {
        let mut reader = Reader { family, ids, only_oldest: false, walk: self.cursor.walk() };
        let like = reader.likeness(head);
        if reader.entry(like).is_error() {
            cold_path();
            return None;
        }
        let (kind, completer) = reader.received(like, &mut self.tables[0])?;
        reader.take(kind, completer, read, &mut Carry::default())
    }

    /// Takes the next finished request, whatever it is. `read` must not panic.
    #[inline(always)]
    pub fn next<T>(
        &mut self,
        family: Family,
        ids: Ids,
        read: impl FnOnce(Completed<'_>) -> T,
    ) -> Polled<T> {
        let Some(head) = self.head(family) else { return Polled::Empty };
        let mut reader = Reader { family, ids, only_oldest: false, walk: self.cursor.walk() };
        let like = reader.likeness(head);
        let found = match reader.entry(like) {
            cqe if cqe.is_error() => reader.failed(like, &mut self.tables),
            cqe if cqe.is_send() => reader.sent(like, &mut self.tables[1]),
            _ => reader.received(like, &mut self.tables[0]),
        };
        let Some((kind, completer)) = found else { return Polled::Stray };
        reader
            .take(kind, completer, read, &mut Carry::default())
            .map_or(Polled::Stray, Polled::Done)
    }

    /// Takes finished requests until there are no more, or `sink` has had enough. Returns false at an
    /// entry that is [stray](Polled::Stray).
    #[inline(always)]
    pub fn drain<S: Sink>(&mut self, family: Family, sink: &mut S) -> bool {
        debug_assert_eq!(family, self.family);
        let mut reader =
            Reader { family, ids: S::IDS, only_oldest: false, walk: self.cursor.walk() };
        while let Some(head) = head(family, reader.walk.here(), reader.walk.parity()) {
            let like = reader.likeness(head);
            // Each usual kind gets a loop of its own.
            let flow = if reader.entry(like).is_error() {
                cold_path();
                let Some((kind, completer)) = reader.failed(like, &mut self.tables) else {
                    return false;
                };
                reader.hand_over(kind, completer, sink, false, &mut Carry::default())
            } else if reader.entry(like).is_send() {
                let Some((kind, completer)) = reader.sent(like, &mut self.tables[1]) else {
                    return false;
                };
                reader.streak(kind, completer, sink)
            } else {
                let Some((kind, completer)) = reader.received(like, &mut self.tables[0]) else {
                    return false;
                };
                match kind.is_shared {
                    true => reader.streak(Kind { is_shared: true, ..kind }, completer, sink),
                    false => reader.streak(Kind { is_shared: false, ..kind }, completer, sink),
                }
            };
            if let ControlFlow::Break(is_sound) = flow {
                return is_sound;
            }
        }
        true
    }
}

/// The owner byte is loaded alone, first (C2).
#[inline(always)]
fn head(family: Family, entry: Span<'_>, parity: u8) -> Option<Head> {
    // X15
    let valid = if family == Family::ConnectX { parity } else { 0 };
    let last = entry.load_u8(OWNER_OFFSET);
    if (last ^ valid) & OWNER != 0 {
        return None;
    }
    barrier::loads_before_loads();
    Some(Head(last))
}

/// Moves past an entry, and says whether a new lap begins.
#[inline(always)]
pub(super) fn consume(family: Family, walk: &mut Walk<'_, { cqe::BYTES }>) -> bool {
    if family != Family::ConnectX {
        // T14
        barrier::accesses_before_stores();
        walk.here().store_u8(OWNER_OFFSET, OWNER);
    }
    walk.advance()
}

/// What is known of an entry before its request is looked for.
#[derive(Clone, Copy)]
struct Kind {
    like: Likeness,
    outcome: Outcome,
    is_shared: bool,
}

/// What a streak carries from one entry to the next.
#[derive(Default)]
struct Carry {
    /// ConnectX: the last byte of an entry that is alike. Its owner bit turns with each lap.
    last_byte: u8,
    /// The count of a receive queue's completions. Loading it anew would hold up the next id.
    received: Option<u32>,
}

/// The state of a poll.
struct Reader<'a> {
    family: Family,
    ids: Ids,
    only_oldest: bool,
    walk: Walk<'a, { cqe::BYTES }>,
}

impl Reader<'_> {
    #[inline(always)]
    fn likeness(&self, Head(last): Head) -> Likeness {
        Likeness::of(self.family, self.walk.here(), last)
    }

    #[inline(always)]
    fn entry(&self, like: Likeness) -> Cqe<InRing<'_>> {
        Cqe { family: self.family, source: InRing { span: self.walk.here(), like } }
    }

    #[inline(always)]
    fn sent<'t>(&self, like: Likeness, sends: &'t mut Table) -> Option<(Kind, &'t mut Completer)> {
        let cqe = self.entry(like);
        let completer = sends.get(cqe.qp_number())?;
        Some((Kind { like, outcome: Outcome::Sent, is_shared: false }, completer))
    }

    #[inline(always)]
    fn received<'t>(
        &self,
        like: Likeness,
        receives: &'t mut Table,
    ) -> Option<(Kind, &'t mut Completer)> {
        let cqe = self.entry(like);
        let completer = receives.get(Key::of(&cqe, false).number)?;
        let outcome = Outcome::Received(completer.traits);
        Some((Kind { like, outcome, is_shared: completer.is_shared() }, completer))
    }

    #[inline(always)]
    fn failed<'t>(
        &self,
        like: Likeness,
        tables: &'t mut [Table; 2],
    ) -> Option<(Kind, &'t mut Completer)> {
        let cqe = self.entry(like);
        let is_send = cqe.is_send();
        let completer = tables[usize::from(is_send)].get(Key::of(&cqe, is_send).number)?;
        Some((
            Kind { like, outcome: Outcome::Failed { is_send }, is_shared: completer.is_shared() },
            completer,
        ))
    }

    /// Takes the next finished request, or else changes nothing.
    #[inline(always)]
    fn take<T>(
        &mut self,
        Kind { like, outcome, is_shared }: Kind,
        completer: &mut Completer,
        read: impl FnOnce(Completed<'_>) -> T,
        carry: &mut Carry,
    ) -> Option<T> {
        let (family, ids, cqe) = (self.family, self.ids, self.entry(like));
        let is_error = matches!(outcome, Outcome::Failed { .. });
        let found = match outcome {
            Outcome::Sent | Outcome::Failed { is_send: true } => {
                completer.find_send(family, ids, self.only_oldest, cqe.wqe())
            }
            _ => completer.find_receive(family, ids, is_shared, &cqe, carry.received),
        };
        let Some(found) = found else {
            cold_path();
            return None;
        };
        let is_chained = family == Family::Tavor && is_error && !found.implied;
        let link = if is_chained { found.link() } else { None };
        found.free(is_shared);
        carry.received = Some(found.passed);
        let outcome = if is_error && found.implied { Outcome::Sent } else { outcome };
        let value = read(Completed { id: found.id, qp_number: cqe.qp_number(), outcome, cqe });
        match link.and_then(|link| cqe.next_in_chain(link)) {
            // T10: the entry stays, as the flush of the next WQE.
            Some(rewritten) => self.walk.here().copy_in(0, &rewritten),
            None if found.implied => {}
            None if consume(family, &mut self.walk) => carry.last_byte ^= OWNER,
            None => {}
        }
        Some(value)
    }

    /// Takes the next finished request for `sink`. Breaks with false at a stray entry.
    #[inline(always)]
    fn hand_over<S: Sink>(
        &mut self,
        kind: Kind,
        completer: &mut Completer,
        sink: &mut S,
        again: bool,
        carry: &mut Carry,
    ) -> ControlFlow<bool> {
        let note = self.take(
            kind,
            completer,
            #[inline(always)]
            |completed| {
                if again { sink.read_again(completed) } else { sink.read(completed) }
            },
            carry,
        );
        let Some(note) = note else { return ControlFlow::Break(false) };
        if sink.deliver(note) { ControlFlow::Continue(()) } else { ControlFlow::Break(true) }
    }

    /// Takes the next entry, and those after it that are alike.
    #[inline(always)]
    fn streak<S: Sink>(
        &mut self,
        mut kind: Kind,
        completer: &mut Completer,
        sink: &mut S,
    ) -> ControlFlow<bool> {
        let received = Some(completer.retired());
        let mut carry = Carry { last_byte: kind.like.last_byte(), received };
        let is_receive = matches!(kind.outcome, Outcome::Received(..));
        let again = is_receive && S::IDS == Ids::Plain;
        // X23: the sender's place in the entry names an XRC receive's SRQ.
        if again || is_receive && kind.is_shared && self.family == Family::ConnectX {
            kind.like = kind.like.with_sender_of(self.walk.here());
        }
        if again {
            self.hand_over(kind, completer, sink, false, &mut carry)?;
            if !sink.repeats() || !kind.like.is_shared_by(self.walk.here(), carry.last_byte) {
                return ControlFlow::Continue(());
            }
        }
        loop {
            self.hand_over(kind, completer, sink, again, &mut carry)?;
            if !kind.like.is_shared_by(self.walk.here(), carry.last_byte) {
                return ControlFlow::Continue(());
            }
        }
    }
}
