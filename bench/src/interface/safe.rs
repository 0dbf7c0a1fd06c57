//! The Rust API, with no `unsafe`.

#![forbid(unsafe_code)]

use std::hint::black_box;

use anyhow::Result;
use gilboa::family::Select;
use gilboa::transport::{Rc, Ud};
use gilboa::{
    Buffer, Completion, CompletionQueue, Destination, Device, Done, Family, Message, Options,
    Receiver, Refused, RemoteRegion, Request, Sender, SharedReceiver, Status,
};

use super::*;

pub(crate) struct Safe<F> {
    device: Device<F>,
    remote: RemoteRegion,
    payload: [u8; PAYLOAD.len()],
}

impl<F: Select> Safe<F> {
    pub(crate) fn new(providers: &Providers) -> Result<Self> {
        let remote = RemoteRegion::new(REMOTE_ADDRESS, (BATCH * MESSAGE) as u64, REMOTE_KEY);
        Ok(black_box(Self { device: providers.device.for_family()?, remote, payload: PAYLOAD }))
    }
}

fn options(Sizes { sends, receives, inline }: Sizes) -> Options {
    Options::new().port(PORT).qkey(QKEY).sends(sends).receives(receives).inline(inline)
}

#[inline(always)]
fn posted(outcome: Result<(), Refused>) -> Result<()> {
    outcome.map_err(|refused| failure("a post", refused))
}

#[inline(always)]
fn handle(
    completion: Completion,
    each: &mut impl FnMut(Finished<Buffer>),
    failed: &mut Option<Status>,
) {
    (*each)(match completion {
        Completion::Done(Done { buffer: Some(buffer), .. }) => Finished::Sent(buffer),
        Completion::Received(Message { buffer: Some(buffer), length, .. }) => {
            Finished::Received(buffer, length)
        }
        Completion::Done(Done { tag, .. }) | Completion::Received(Message { tag, .. }) => {
            Finished::Tagged(tag)
        }
        Completion::Failed(why) => return *failed = Some(why.status),
    });
}

impl<F: Select> Interface for Safe<F> {
    type Buffer = Buffer;
    type Cq = CompletionQueue<F>;
    type Sender = Sender<Rc, F>;
    type Receiver = Receiver<F>;
    type Datagrams = (Sender<Ud, F>, Destination);
    type Shared = (SharedReceiver<F>, Sender<Rc, F>);

    fn family(&self) -> Family {
        self.device.family()
    }

    fn buffers(&mut self, count: usize) -> Result<Vec<Buffer>> {
        let mut pool = self.device.pool(count, MESSAGE)?;
        (0..count).map(|_| Ok(pool.take()?)).collect()
    }

    fn cq(&mut self, entries: usize) -> Result<Self::Cq> {
        Ok(self.device.completion_queue(entries as u32)?)
    }

    fn connected(&mut self, cq: &mut Self::Cq, sizes: Sizes) -> Result<Ends<Self>> {
        let (qp, receiver) = self.device.queue_pair::<Rc>(cq, &options(sizes))?;
        let endpoint = qp.endpoint();
        Ok((qp.connect(&endpoint)?, receiver))
    }

    fn datagrams(&mut self, cq: &mut Self::Cq, sizes: Sizes) -> Result<Self::Datagrams> {
        let (qp, _) = self.device.queue_pair::<Ud>(cq, &options(sizes))?;
        let endpoint = qp.endpoint();
        let sender = qp.start()?;
        let destination = sender.destination(&endpoint)?;
        Ok((sender, destination))
    }

    fn shared(&mut self, cq: &mut Self::Cq, sizes: Sizes) -> Result<Self::Shared> {
        let receiver = self.device.shared_receiver(&options(sizes))?;
        let qp = receiver.queue_pair::<Rc>(cq, &options(sizes))?;
        let endpoint = qp.endpoint();
        Ok((receiver, qp.connect(&endpoint)?))
    }

    fn number(sender: &Self::Sender) -> u32 {
        sender.qp_number()
    }

    fn address(buffer: &Buffer) -> u64 {
        buffer.as_ptr().addr() as u64
    }

    fn recover(_: u64) -> Option<Buffer> {
        None
    }

    #[inline(always)]
    fn send(&mut self, sender: &mut Self::Sender, buffer: Buffer) -> Result<()> {
        posted(sender.post(Request::send(buffer)))
    }

    #[inline(always)]
    fn write_inline(&mut self, sender: &mut Self::Sender, tag: u32) -> Result<()> {
        posted(sender.post(Request::write(&self.payload, &self.remote).immediate(tag).tagged(tag)))
    }

    #[inline(always)]
    fn write_list(
        &mut self,
        sender: &mut Self::Sender,
        buffers: impl Iterator<Item = Buffer>,
    ) -> Result<()> {
        posted(sender.batch(|batch| {
            for (place, buffer) in buffers.enumerate() {
                batch.push(Request::write(buffer, &self.remote.at((place * MESSAGE) as u64)))?;
            }
            Ok(())
        }))
    }

    #[inline(always)]
    fn send_datagram(&mut self, (sender, to): &mut Self::Datagrams, buffer: Buffer) -> Result<()> {
        posted(sender.post_to(to, Request::send(buffer)))
    }

    #[inline(always)]
    fn receive(&mut self, receiver: &mut Self::Receiver, buffer: Buffer) -> Result<()> {
        posted(receiver.post(buffer))
    }

    #[inline(always)]
    fn receive_shared(&mut self, (receiver, _): &mut Self::Shared, buffer: Buffer) -> Result<()> {
        posted(receiver.post(buffer))
    }

    #[inline(always)]
    fn poll<const MOST: usize>(
        cq: &mut Self::Cq,
        mut each: impl FnMut(Finished<Buffer>),
    ) -> Result<usize> {
        let mut failed = None;
        let count = if MOST > 1 {
            cq.drain(
                MOST,
                #[inline(always)]
                |completion| handle(completion, &mut each, &mut failed),
            )
        } else if let Some(completion) = cq.poll() {
            handle(completion, &mut each, &mut failed);
            1
        } else {
            0
        };
        failed.map_or(Ok(count), |status| Err(failure("a request", status)))
    }
}
