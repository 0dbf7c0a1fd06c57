//! The rings against plain memory, with the test as the card. These run on every CPU that gilboa
//! is built for; what needs a whole card is tested end to end.

mod completing;
mod posting;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use gilboa_doorbell::{
    BlueFlamePage, DmaPool, DmaSlice, ForkGuard, Pages, Record, Ring, Uar, page_size,
};
use gilboa_wqe::cqe::offset_in_slot;
use gilboa_wqe::geometry::{Capacity, QpLayout};
use gilboa_wqe::segment::Sge;
use gilboa_wqe::{Family, Transport};

use super::*;
use crate::family::{Any, Rc};

const FAMILIES: [Family; 3] = [Family::Tavor, Family::Arbel, Family::ConnectX];
const ENTRY: Sge = Sge { address: 0x1122_3344_5566_7788, length: 0x99, key: 0xaabb_ccdd };

fn pages(bytes: usize) -> Arc<Pages> {
    Arc::new(Pages::new(bytes, ForkGuard::KERNEL).unwrap())
}

fn place(pages: &Arc<Pages>, extent: Extent) -> RingPlace<'_> {
    // SAFETY: each test has one thread.
    unsafe { RingPlace::new(pages, extent) }
}

fn words(span: DmaSlice<'_>, count: usize) -> Vec<u32> {
    (0..count).map(|index| u32::from_be_bytes(span.read(index * 4))).collect()
}

/// A CQ, and the registers that its queues share.
struct Card {
    family: Family,
    registers: File,
    uar: Uar,
    blueflame: BlueFlamePage,
    cq: CqConsumer,
    queues: QpTable,
    cq_record: Record,
    entries: Ring<32>,
    produced: u32,
}

struct Pair {
    family: Family,
    number: u32,
    layout: QpLayout,
    capacity: Capacity,
    send_ring: Ring<64>,
    send: SendQueue,
    receive: ReceiveQueue,
    records: [Record; 2],
}

fn record() -> Record {
    let blocks = DmaPool::new(8, ForkGuard::KERNEL).unwrap();
    Record::new(blocks.take(|_| std::io::Result::Ok(0)).unwrap()).unwrap()
}

impl Card {
    fn new(family: Family, slots: u32) -> Self {
        Self::starting_at(family, slots, 0)
    }

    fn starting_at(family: Family, slots: u32, index: u32) -> Self {
        Self::with_stride(family, slots, index, if family == Family::ConnectX { 64 } else { 32 })
    }

    fn with_stride(family: Family, slots: u32, index: u32, stride: u32) -> Self {
        let registers = tempfile::tempfile().unwrap();
        registers.set_len(2 * page_size() as u64).unwrap();
        let uar = Uar::map(registers.as_fd()).unwrap();
        let blueflame = BlueFlamePage::map(registers.as_fd(), 512, 8).unwrap();
        let (cq_record, (ring, entries)) =
            (record(), Self::empty_ring(family, slots, index, stride));
        let doorbell = Doorbell::new(0x77, cq_record.clone(), uar.clone());
        let (mut cq, queues) = CqConsumer::new(ring, doorbell).unwrap();
        cq.move_to(index);
        Self { family, registers, uar, blueflame, cq, queues, cq_record, entries, produced: index }
    }

    /// A ring in which nothing is valid from the entry `first` on, and the card's view of it.
    fn empty_ring(family: Family, slots: u32, first: u32, stride: u32) -> (CqRing, Ring<32>) {
        let memory = pages((slots * stride) as usize);
        let place = place(&memory, Extent { offset: 0, slots, stride });
        let ring = CqRing::new(family, place);
        for index in (0..slots).map(|ahead| first.wrapping_add(ahead)) {
            if family == Family::ConnectX {
                ring.entry(index).store_u8(31, if index & slots == 0 { 0x80 } else { 0 });
            }
        }
        (ring, place.ring())
    }

    fn srq(&self, requests: u32) -> (SharedQueue, SharedTail, Extent) {
        let extent = Extent::shared(self.family, requests, 1);
        let (memory, doorbell) = (pages(extent.end() as usize), self.doorbell(3, &record()));
        SharedQueue::initialise(self.family, place(&memory, extent));
        let (queue, tail) =
            SharedQueue::new(self.family, place(&memory, extent), 1, None, doorbell).unwrap();
        (queue, tail, extent)
    }

    fn doorbell(&self, number: u32, record: &Record) -> Doorbell {
        Doorbell::new(number, record.clone(), self.uar.clone())
    }

    fn pair(&mut self, number: u32, transport: Transport, wanted: Capacity) -> Pair {
        let family = self.family;
        let layout = QpLayout::new(family, transport, &wanted, 0);
        let (capacity, pages) = (layout.capacity(family, transport), pages(layout.bytes()));
        let [sends, receives] = [layout.send, layout.receive].map(|ring| place(&pages, ring));
        let [send_tail, receive_tail] =
            [sends, receives].map(|ring| WqTail::new(family, ring, None).unwrap());
        SendQueue::initialise(family, sends);
        ReceiveQueue::initialise(family, receives, capacity.receive_entries);
        self.queues.attach(QueueKey::send(number), send_tail.clone()).unwrap();
        self.queues.attach(QueueKey::receive(number), receive_tail.clone()).unwrap();
        send_tail.set_capacity(capacity.sends);
        let records = [record(), record()];
        let [send_doorbell, receive_doorbell] =
            records.each_ref().map(|record| self.doorbell(number, record));
        let (kind, register) = ((family, transport), self.blueflame.least_used());
        let mut send =
            SendQueue::new(kind, sends, &capacity, false, send_tail, send_doorbell, register);
        send.allow_aborts().unwrap();
        let entries = capacity.receive_entries;
        let receive = ReceiveQueue::new(family, receives, entries, receive_tail, receive_doorbell);
        Pair { family, number, layout, capacity, send_ring: sends.ring(), send, receive, records }
    }

    fn rc(&mut self, number: u32, depth: u32) -> Pair {
        let wanted = Capacity {
            sends: depth,
            receives: depth,
            send_entries: 1,
            receive_entries: 1,
            inline: 0,
        };
        self.pair(number, Transport::Rc, wanted)
    }

    /// The big-endian words at an offset of the device's pages.
    fn register(&self, offset: usize, count: usize) -> Vec<u32> {
        let mut bytes = vec![0; count * 4];
        self.registers.read_exact_at(&mut bytes, offset as u64).unwrap();
        bytes.chunks(4).map(|word| u32::from_be_bytes(word.try_into().unwrap())).collect()
    }

    fn write(&mut self, mut entry: [u8; 32]) {
        let slots = self.entries.slots();
        let odd_lap = self.family == Family::ConnectX && self.produced & slots != 0;
        entry[31] = entry[31] & 0x7f | u8::from(odd_lap) << 7;
        let slot = self.entries.slot(self.produced % slots);
        slot.copy_in(offset_in_slot(self.entries.stride()) as usize, &entry).unwrap();
        self.produced = self.produced.wrapping_add(1);
    }

    /// A successful completion. `wqe` is the counter or slot on ConnectX, else the offset.
    fn entry(&self, number: u32, is_send: bool, wqe: u32) -> [u8; 32] {
        let mut entry = [0; 32];
        entry[..4].copy_from_slice(&number.to_be_bytes());
        if self.family == Family::ConnectX {
            entry[24..26].copy_from_slice(&(wqe as u16).to_be_bytes());
            entry[31] = if is_send { 0x4a } else { 0x01 };
        } else {
            entry[24..28].copy_from_slice(&wqe.to_be_bytes());
            entry[28..30].copy_from_slice(if is_send { &[0x0a, 0x80] } else { &[0x04, 0] });
        }
        entry
    }

    fn complete(&mut self, pair: &Pair, is_send: bool, counter: u32) {
        let ring = if is_send { pair.layout.send } else { pair.layout.receive };
        let offset = ring.offset + counter % ring.slots * ring.stride;
        self.write(self.entry(
            pair.number,
            is_send,
            if self.family == Family::ConnectX { counter } else { offset },
        ));
    }

    fn take(&mut self, ids: Ids) -> Polled<u64> {
        self.cq.poll::<Any>().take(ids, |completed| completed.id)
    }

    fn poll_with(&mut self, ids: Ids) -> Vec<u64> {
        let (mut poll, mut found) = (self.cq.poll::<Any>(), Vec::new());
        while let Polled::Done(id) = poll.take(ids, |completed| completed.id) {
            found.push(id);
        }
        found
    }

    fn poll(&mut self) -> Vec<u64> {
        self.poll_with(Ids::Plain)
    }
}

type Builder<'b, 'q, const ABORTABLE: bool> = WqeBuilder<'b, 'q, Any, Rc, ABORTABLE>;

fn push<const ABORTABLE: bool>(
    batch: &mut DoorbellBatch<'_, Any, Rc, ABORTABLE>,
    (operation, flags, id): (Operation, u32, u64),
    data: impl FnOnce(&mut Builder<'_, '_, ABORTABLE>) -> Result<(), PostError>,
) -> Result<(), PostError> {
    batch.push(operation, Flags(flags), |wqe| data(wqe).map(|()| id))
}

const SEND: (Operation, u32, u64) = (Operation::Send, 0, 0);

impl Pair {
    fn post(
        &mut self,
        request: (Operation, u32, u64),
        data: impl FnOnce(&mut Builder<'_, '_, false>) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        let mut batch = self.send.batch();
        push(&mut batch, request, data)?;
        batch.commit();
        Ok(())
    }

    fn post_send(&mut self, id: u64) -> Result<(), PostError> {
        self.post((Operation::Send, 0, id), |wqe| wqe.gather(&[ENTRY][..]))
    }

    fn post_receive(&mut self, id: u64) -> Result<(), PostError> {
        self.receive.post::<Any>(id, &[ENTRY][..])
    }

    /// The slot of the send that had `counter` others before it.
    fn send_slot(&self, counter: u32) -> DmaSlice<'_> {
        self.send_ring.slot(counter % self.send_ring.slots())
    }

    /// That send's size, from wherever its family has it.
    fn units(&self, counter: u32) -> usize {
        let behind = if self.family == Family::ConnectX { 0 } else { self.send_ring.slots() - 1 };
        usize::from(self.send_slot(counter + behind).load_u8(7) & 0x3f)
    }
}
