//! Posting, as a list of single stores in the order that the rules ask for.

use gilboa_sim_engine::{Family, Gid, Page, Ring};

use super::{Mr, PD, QKEY, Qp, Rig, Srq, UAR};

pub mod opcode {
    pub const SEND_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    pub const BIND: u8 = 0x18;
    pub const INVALIDATE: u8 = 0x1b;
}

/// A send request. It starts signalled.
#[derive(Clone)]
pub struct Wqe {
    pub opcode: u8,
    pub flags: u32,
    pub immediate: u32,
    pub fence: bool,
    /// All after the first 16 bytes.
    pub body: Vec<u8>,
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().copied().flat_map(u32::to_be_bytes).collect()
}

fn pointer(mr: Mr, length: u32) -> Vec<u8> {
    words(&[length, mr.key, (mr.address >> 32) as u32, mr.address as u32])
}

/// An address vector for port 1.
pub fn vector(lid: u16, gid: Option<Gid>) -> [u8; 32] {
    let head = words(&[1 << 24 | PD, u32::from(gid.is_some()) << 23 | u32::from(lid), 9, 0]);
    [head, gid.unwrap_or(2u128.to_be_bytes()).to_vec()].concat().try_into().unwrap()
}

impl Wqe {
    pub fn new(opcode: u8) -> Self {
        Self { opcode, flags: 0xc, immediate: 0, fence: false, body: Vec::new() }
    }

    pub fn send() -> Self {
        Self::new(opcode::SEND)
    }

    pub fn rdma(opcode: u8, remote: Mr) -> Self {
        Self::new(opcode).bytes(&remote.address.to_be_bytes()).bytes(&words(&[remote.key, 0]))
    }

    /// A write of nothing, which needs no memory at either end.
    pub fn empty() -> Self {
        Self::new(opcode::WRITE).bytes(&[0; 16])
    }

    /// Binds a window for remote writes.
    pub fn bind(key: u32, region: Mr, length: u64, type2: bool) -> Self {
        let head = words(&[1 << 30, u32::from(type2) << 31, key, region.key]);
        let wqe = Self::new(opcode::BIND).flag(0x80).bytes(&head);
        wqe.bytes(&region.address.to_be_bytes()).bytes(&length.to_be_bytes())
    }

    pub fn invalidate(key: u32) -> Self {
        Self::new(opcode::INVALIDATE).flag(0x80).bytes(&words(&[0, 0, key, 0, 0, 0, 0, 0]))
    }

    /// A datagram with its vector in it. `link` is the VLAN tag and the MAC.
    pub fn datagram(vector: [u8; 32], qp: u32, link: [u8; 8]) -> Self {
        Self::send().bytes(&vector).bytes(&words(&[qp, QKEY])).bytes(&link)
    }

    /// A raw frame that is in `memory`.
    pub fn frame(memory: Mr, frame: &[u8]) -> Self {
        let wqe = Self::send().flag(2 | u32::from_be_bytes([frame[0], frame[1], 0, 0]));
        wqe.immediate(u32::from_be_bytes(frame[2..6].try_into().unwrap()))
            .data(memory, frame.len() as u32)
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.body.extend(bytes);
        self
    }

    pub fn data(self, mr: Mr, length: u32) -> Self {
        self.bytes(&pointer(mr, length))
    }

    /// Adds one inline segment.
    pub fn inline(self, data: &[u8]) -> Self {
        let mut wqe = self.bytes(&words(&[1 << 31 | data.len() as u32])).bytes(data);
        wqe.body.resize(wqe.body.len().next_multiple_of(16), 0);
        wqe
    }

    pub fn flag(self, flag: u32) -> Self {
        Self { flags: self.flags | flag, ..self }
    }

    pub fn immediate(self, immediate: u32) -> Self {
        Self { immediate, ..self }
    }

    pub fn unsignalled(self) -> Self {
        Self { flags: self.flags & !0xc, ..self }
    }

    fn units(&self) -> u32 {
        1 + self.body.len() as u32 / 16
    }

    fn size_word(&self) -> u32 {
        self.units() | u32::from(self.fence) << 6
    }
}

/// What a store is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    Body,
    ChunkHead,
    Size,
    Owner,
    Stamp,
    OwnLink,
    LinkAddress,
    LinkSize,
    Terminator,
    Record,
    Doorbell,
    BlueFlame,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub tag: Tag,
    pub at: u64,
    pub bytes: Vec<u8>,
}

#[must_use]
#[derive(Clone, Debug)]
pub struct Steps {
    card: usize,
    pub list: Vec<Step>,
}

impl Steps {
    fn push(&mut self, tag: Tag, at: u64, bytes: Vec<u8>) {
        self.list.push(Step { tag, at, bytes });
    }

    pub fn without(mut self, tag: Tag) -> Self {
        self.list.retain(|step| step.tag != tag);
        self
    }

    pub fn edit(mut self, tag: Tag, edit: impl Fn(&mut Step)) -> Self {
        self.list.iter_mut().filter(|step| step.tag == tag).for_each(edit);
        self
    }

    /// Moves these stores before all others.
    pub fn early(mut self, tag: Tag) -> Self {
        self.list.sort_by_key(|step| step.tag != tag);
        self
    }

    pub fn run(self, rig: &mut Rig) {
        for Step { tag, at, bytes } in self.list {
            match tag {
                Tag::Doorbell => {
                    rig.fabric.store(self.card, Page::Doorbell(UAR), at as u32, &bytes)
                }
                Tag::BlueFlame => {
                    rig.fabric.store(self.card, Page::BlueFlame(UAR), at as u32, &bytes)
                }
                _ => rig.store(self.card, at, &bytes),
            }
        }
    }
}

impl Rig {
    pub fn post(&mut self, qp: &mut Qp, list: &[Wqe]) {
        self.sends(qp, list).run(self);
    }

    pub fn receive(&mut self, qp: &mut Qp, scatter: &[(Mr, u32)]) {
        self.receives(qp, &[scatter]).run(self);
    }

    pub fn receive_shared(&mut self, srq: &mut Srq, scatter: &[(Mr, u32)]) {
        self.shared_receives(srq, &[scatter]).run(self);
    }

    /// A UD send by this vector, which on Tavor goes into memory of its own.
    pub fn datagram(&mut self, vector: [u8; 32], qp: u32) -> Wqe {
        if self.family != Family::Tavor {
            return Wqe::datagram(vector, qp, [0; 8]);
        }
        let held = pointer(self.memory(0, 32, &vector), 0);
        Wqe::datagram([held, vec![0; 16]].concat().try_into().unwrap(), qp, [0; 8])
    }

    pub fn sends(&self, qp: &mut Qp, list: &[Wqe]) -> Steps {
        let (mut steps, first) = (Steps { card: qp.card, list: Vec::new() }, qp.sent);
        for wqe in list {
            match self.family {
                Family::ConnectX => owned_send(&mut steps, qp, wqe),
                family => {
                    linked_send(&mut steps, qp, wqe, family == Family::Arbel || qp.sent == first)
                }
            }
            qp.sent += 1;
        }
        let (wqe, count) = (&list[0], list.len() as u32);
        let start = match (self.family, qp.send.record) {
            (Family::ConnectX, _) => {
                steps.push(Tag::Doorbell, 0x14, words(&[qp.number << 8]));
                return steps;
            }
            (_, Some(record)) => {
                steps.push(Tag::Record, record.place.address, words(&[qp.sent & 0xffff]));
                count << 24 | (first & 0xffff) << 8
            }
            (_, None) => (qp.send_slot(first) - qp.buffer) as u32,
        };
        let high = start | u32::from(wqe.fence) << 5 | u32::from(wqe.opcode);
        steps.push(Tag::Doorbell, 0x10, words(&[high, qp.number << 8 | wqe.units()]));
        steps
    }

    /// One ConnectX send through BlueFlame, in stores of 8 bytes.
    pub fn blueflame(&self, qp: &mut Qp, wqe: &Wqe) -> Steps {
        let first = u32::from(qp.sent & qp.send.entries != 0) << 31 | (qp.sent & 0xffff) << 8;
        let control = [
            first | u32::from(wqe.opcode),
            qp.number << 8 | wqe.size_word(),
            wqe.flags,
            wqe.immediate,
        ];
        let mut copy = [words(&control), wqe.body.clone()].concat();
        copy.resize(copy.len().next_multiple_of(64), 0);
        let mut steps = self.sends(qp, std::slice::from_ref(wqe)).without(Tag::Doorbell);
        for (at, bytes) in (u64::from(qp.blueflame_half)..).step_by(8).zip(copy.chunks(8)) {
            steps.push(Tag::BlueFlame, at, bytes.to_vec());
        }
        qp.blueflame_half ^= 256;
        steps
    }

    pub fn receives(&self, qp: &mut Qp, list: &[&[(Mr, u32)]]) -> Steps {
        let target =
            Target { number: qp.number, buffer: qp.buffer, ring: qp.receive, shared: false };
        target.post(self.family, qp.card, &mut qp.posted, list)
    }

    /// Posts to an SRQ's slots in order, without ever freeing one.
    pub fn shared_receives(&self, srq: &mut Srq, list: &[&[(Mr, u32)]]) -> Steps {
        let target =
            Target { number: srq.number, buffer: srq.buffer, ring: srq.ring, shared: true };
        target.post(self.family, srq.card, &mut srq.posted, list)
    }
}

fn owned_send(steps: &mut Steps, qp: &Qp, wqe: &Wqe) {
    let slot = qp.send_slot(qp.sent);
    let bytes = [words(&[0, 0, wqe.flags, wqe.immediate]), wqe.body.clone()].concat();
    steps.push(Tag::Body, slot + 8, bytes[8..bytes.len().min(64)].to_vec());
    for (at, chunk) in (slot..).step_by(64).zip(bytes.chunks(64)).skip(1) {
        steps.push(Tag::Body, at + 4, chunk[4..].to_vec());
        steps.push(Tag::ChunkHead, at, chunk[..4].to_vec());
    }
    steps.push(Tag::Size, slot + 4, words(&[wqe.size_word()]));
    let owner = u32::from(qp.sent & qp.send.entries != 0) << 31;
    steps.push(Tag::Owner, slot, words(&[owner | u32::from(wqe.opcode)]));
    let ahead = qp.send_slot(qp.sent + 2048 / qp.send.stride + 1);
    for at in (64..qp.send.stride).step_by(64) {
        steps.push(Tag::Stamp, ahead + u64::from(at), vec![0xff; 4]);
    }
}

fn linked_send(steps: &mut Steps, qp: &Qp, wqe: &Wqe, needs_doorbell: bool) {
    let (slot, before) = (qp.send_slot(qp.sent), qp.send_slot(qp.sent + qp.send.entries - 1));
    if qp.send.record.is_none() {
        steps.push(Tag::OwnLink, slot, vec![0; 8]);
    }
    steps.push(
        Tag::Body,
        slot + 8,
        [words(&[wqe.flags | 1, wqe.immediate]), wqe.body.clone()].concat(),
    );
    steps.push(
        Tag::LinkAddress,
        before,
        words(&[(slot - qp.buffer) as u32 | u32::from(wqe.opcode)]),
    );
    steps.push(
        Tag::LinkSize,
        before + 4,
        words(&[u32::from(needs_doorbell) << 7 | wqe.size_word()]),
    );
}

struct Target {
    number: u32,
    buffer: u64,
    ring: Ring,
    shared: bool,
}

impl Target {
    fn post(&self, family: Family, card: usize, posted: &mut u32, list: &[&[(Mr, u32)]]) -> Steps {
        let (mut steps, first) = (Steps { card, list: Vec::new() }, *posted);
        let offset = |index: u32| index % self.ring.entries * self.ring.stride;
        let size = |scatter: &[_]| if self.shared { 0 } else { 1 + scatter.len() as u32 };
        for scatter in list {
            let slot = self.buffer + u64::from(offset(*posted));
            let start = slot + if family == Family::ConnectX && !self.shared { 0 } else { 16 };
            let body: Vec<_> =
                scatter.iter().flat_map(|&(mr, length)| pointer(mr, length)).collect();
            let end = start + body.len() as u64;
            steps.push(Tag::Body, start, body);
            if end < slot + 64 && (self.shared || family != Family::Tavor) {
                steps.push(Tag::Terminator, end, words(&[0, 0x100, 0, 0]));
            }
            if family == Family::Tavor {
                let before = self.buffer + u64::from(offset(*posted + self.ring.entries - 1));
                steps.push(Tag::OwnLink, slot + 4, words(&[if self.shared { 0 } else { 0x80 }]));
                steps.push(Tag::LinkSize, before + 4, words(&[0x80 | size(scatter)]));
            }
            *posted += 1;
        }
        let doorbell = [offset(first) | size(list[0]), self.number << 8 | list.len() as u32 & 0xff];
        match self.ring.record {
            Some(record) => {
                steps.push(Tag::Record, record.place.address, words(&[*posted & 0xffff]))
            }
            None => steps.push(Tag::Doorbell, 0x18, words(&doorbell)),
        }
        steps
    }
}
