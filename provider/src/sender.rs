//! The sending end of a queue pair.

use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use crate::buffer::id;
use crate::driver::ring::{Draft, Flags, Run, SendQueue};
use crate::family::{Any, Select, known};
use crate::queue_pair::Pair;
use crate::request::Payload;
use crate::transport::{Addressed, Direct, Supports, Transport};
use crate::{Refused, Request};

/// Posts requests on the transport `T`.
///
/// Signalling is automatic: the card is asked for a completion where a buffer or a tag has to come
/// back, and otherwise just often enough to keep the queue moving. Slots become free only as the
/// [`CompletionQueue`](crate::CompletionQueue) is polled, even if that then yields nothing.
#[derive(Debug)]
pub struct Sender<T, F = Any> {
    queue: SendQueue,
    /// A request is signalled if its slot's index has all of these bits, which is twice in a full queue.
    rhythm: u32,
    pub(crate) pair: Arc<Pair>,
    types: PhantomData<(T, F)>,
}

/// Requests that share one doorbell. See [`Sender::batch`].
#[derive(Debug)]
pub struct Batch<'a, T: Transport, F: Select> {
    sender: &'a mut Sender<T, F>,
    /// The latest request is held back, since the last one has to be signalled for all the others.
    latest: Option<Draft>,
    run: Run,
    /// The ids of the batch, ORed: not 0 if any has to come back.
    owed: u64,
}

impl<T: Transport, F: Select> Sender<T, F> {
    pub(crate) fn new(mut queue: SendQueue, pair: Arc<Pair>) -> Self {
        queue.open();
        let rhythm = (1 << (pair.qp.capacity.sends / 2).max(1).ilog2()) - 1;
        Self { queue, rhythm, pair, types: PhantomData }
    }

    /// The queue pair's number, which its completions carry.
    pub fn qp_number(&self) -> u32 {
        self.pair.qp.number
    }

    /// How many more requests it takes before the completion queue has to be polled.
    #[inline]
    pub fn room(&self) -> u32 {
        self.pair.qp.capacity.sends.saturating_sub(self.queue.outstanding())
    }

    /// The most borrowed bytes that a request can carry.
    pub fn inline_capacity(&self) -> usize {
        self.pair.qp.capacity.inline as usize
    }

    /// Posts a request and rings the doorbell.
    #[inline(always)]
    pub fn post<O>(&mut self, request: Request<O, impl Payload>) -> Result<(), Refused>
    where
        T: Supports<O> + Direct,
    {
        self.post_with(request, |_| ())
    }

    /// Like [`Self::post`], for a transport whose requests name a destination.
    #[inline(always)]
    pub fn post_to<O>(
        &mut self,
        to: &T::To,
        request: Request<O, impl Payload>,
    ) -> Result<(), Refused>
    where
        T: Supports<O> + Addressed,
    {
        self.post_with(request, |draft| T::address(draft, to))
    }

    /// Posts all that `fill` pushes, and rings once when it returns or unwinds. As a rule only the
    /// last request is signalled, and the buffers of the others come back with it.
    #[inline(always)]
    pub fn batch<R>(&mut self, fill: impl FnOnce(&mut Batch<'_, T, F>) -> R) -> R {
        // A destructor would force the batch into memory, for the sake of the unwinding path.
        let mut batch = Batch { sender: self, latest: None, run: Run::EMPTY, owed: id::SILENT };
        let outcome = panic::catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || fill(&mut batch),
        ));
        batch.finish();
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    #[inline(always)]
    fn family(&self) -> crate::Family {
        known::<F>(self.queue.family())
    }

    #[inline(always)]
    fn post_with<O>(
        &mut self,
        request: Request<O, impl Payload>,
        address: impl FnOnce(&mut Draft),
    ) -> Result<(), Refused> {
        let family = self.family();
        let (draft, _) = self.draft(request, true, address)?;
        self.queue.post(family, draft);
        Ok(())
    }

    /// Builds a request, and returns it with the id that now owns its payload. If it is `alone`, it cannot count on a later
    /// one's completion.
    #[inline(always)]
    fn draft<O, P: Payload>(
        &mut self,
        request: Request<O, P>,
        alone: bool,
        address: impl FnOnce(&mut Draft),
    ) -> Result<(Draft, u64), Refused> {
        let Request { operation, mut payload, flags, tag, remote_room, .. } = request;
        let (family, length, id) = (self.family(), payload.length(), payload.id(tag));
        if length > remote_room {
            std::hint::cold_path();
            return Err(Refused::outside(length, remote_room, payload.into_buffer()));
        }
        let signalled = alone && id != id::SILENT;
        let flags = Flags(flags | (u32::from(signalled) * Flags::SIGNALLED));
        // SAFETY: a draft is published before the borrow of this sender ends.
        let mut draft = match unsafe { self.queue.begin((family, T::FORMAT), operation, flags) } {
            Ok(draft) => draft,
            Err(refusal) => return Err(Refused::by_queue(refusal, payload.into_buffer())),
        };
        address(&mut draft);
        if let Err(refusal) = payload.write(&self.queue, family, &mut draft) {
            return Err(Refused::by_queue(refusal, payload.into_buffer()));
        }
        if !signalled && !draft.index() & self.rhythm == 0 {
            draft.signal(family);
        }
        self.queue.accept(&draft, id);
        id::give_up(payload);
        Ok((draft, id))
    }
}

impl<T: Transport, F: Select> Batch<'_, T, F> {
    /// Adds a request. If it is refused, the earlier ones are still posted.
    #[inline(always)]
    pub fn push<O>(&mut self, request: Request<O, impl Payload>) -> Result<(), Refused>
    where
        T: Supports<O> + Direct,
    {
        self.push_with(request, |_| ())
    }

    /// Like [`Self::push`], for a transport whose requests name a destination.
    #[inline(always)]
    pub fn push_to<O>(
        &mut self,
        to: &T::To,
        request: Request<O, impl Payload>,
    ) -> Result<(), Refused>
    where
        T: Supports<O> + Addressed,
    {
        self.push_with(request, |draft| T::address(draft, to))
    }

    #[inline(always)]
    fn push_with<O>(
        &mut self,
        request: Request<O, impl Payload>,
        address: impl FnOnce(&mut Draft),
    ) -> Result<(), Refused> {
        let family = self.sender.family();
        let (draft, id) = self.sender.draft(request, false, address)?;
        self.owed |= id;

        if let Some(previous) = self.latest {
            self.sender.queue.extend(family, &mut self.run, previous);
        }
        self.latest = Some(draft);
        Ok(())
    }

    #[inline(always)]
    fn finish(mut self) {
        let Some(mut last) = self.latest else { return };
        let (family, queue) = (self.sender.family(), &mut self.sender.queue);
        if self.owed != id::SILENT {
            last.signal(family);
        }
        if self.run.is_empty() {
            return queue.post(family, last);
        }
        queue.extend(family, &mut self.run, last);
        queue.ring(family, self.run);
    }
}

/// A batch can ask its sender anything that takes no posting, such as the way to a destination.
impl<T: Transport, F: Select> std::ops::Deref for Batch<'_, T, F> {
    type Target = Sender<T, F>;

    fn deref(&self) -> &Sender<T, F> {
        self.sender
    }
}
