//! Arbitrary WQEs, records and doorbells on live queues. The fuzz target `rings` runs this too.

use std::time::Duration;

use gilboa_sim_engine::{
    Config, Flow, FrameHeader, Model, Page, QpAttributes, QpState, Receives, Transport, WindowKind,
    XrcSrq,
};

use crate::rig::{Mr, PD, Qp, Rig, Shape, Srq, UAR, Wqe, opcode, vector};

const WINDOW: u32 = 0x900;

/// The input, and then zeros.
struct Input<'a>(std::slice::Iter<'a, u8>);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    fn below(&mut self, bound: usize) -> usize {
        usize::from(u16::from_be_bytes([self.byte(), self.byte()])) % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    fn bytes(&mut self, length: usize) -> Vec<u8> {
        (0..length).map(|_| self.byte()).collect()
    }
}

struct Bench {
    rig: Rig,
    qps: [Qp; 2],
    srq: Srq,
    memory: [Mr; 2],
}

/// Runs what `input` spells, and returns how many requests were carried. Any rule may be broken.
pub fn exercise(input: &[u8]) -> u64 {
    let input = &mut Input(input.iter());
    let mut bench = Bench::new(input);
    while input.0.len() > 0 {
        bench.step(input);
    }
    bench.rig.breaches();
    (0..2).map(|card| bench.rig.fabric.counters(card).messages).sum()
}

impl Bench {
    fn new(input: &mut Input) -> Self {
        use Transport::{RawPacket, Rc, Uc, Ud, Xrc};
        let (model, strict) = (input.pick(&Model::ALL), input.pick(&[false, true]));
        let mut rig = Rig::with(Config { strict, findings: true, ..Config::new(model) });
        let transport = input.pick(&[Rc, Rc, Uc, Ud, Xrc, RawPacket]);
        let near = Shape { transport, entries: 16, cqes: 16, ..Shape::RC };
        let cq = rig.cq(1, 16).number;
        let srq = rig.srq(1, 8, Some(XrcSrq { xrcd: 1, cq }));
        let receives = input.pick(&[None, Some(Receives::Srq(srq.number))]);
        let receives = if transport == Xrc { Some(Receives::Xrcd(1)) } else { receives };
        let (near, far) = rig.connect(near, Shape { receives, ..near });
        let any = FrameHeader::default();
        let flow = Flow { qp: far.number, port: 1, priority: 0, header: any, mask: any };
        // Only some cards and transports take these.
        rig.fabric.attach_flow(1, flow).ok();
        rig.fabric
            .create_window(0, WINDOW, PD, input.pick(&[WindowKind::Type1, WindowKind::Type2]))
            .ok();
        let memory = [0, 1].map(|card| rig.memory(card, 256, &[]));
        Self { rig, qps: [near, far], srq, memory }
    }

    fn request(&mut self, input: &mut Input, card: usize) -> Wqe {
        let (local, remote) = (self.memory[card], self.memory[1 - card]);
        let length = u32::from(input.byte());
        let wqe = match input.byte() % 8 {
            0 => Wqe::new(input.pick(&[opcode::SEND, opcode::SEND_INVALIDATE])).immediate(WINDOW),
            1 | 2 => Wqe::rdma(
                input.pick(&[opcode::WRITE, opcode::WRITE_IMMEDIATE, opcode::READ]),
                remote,
            ),
            3 => Wqe::rdma(opcode::FETCH_ADD, remote).bytes(&[1; 16]),
            4 => self.rig.datagram(vector(3, None), self.qps[1].number),
            5 => Wqe::bind(WINDOW | length, local, length.into(), input.pick(&[false, true])),
            6 => Wqe::invalidate(WINDOW | length),
            _ => Wqe::send().flag(self.srq.number << 8),
        };
        wqe.data(local, length)
    }

    fn step(&mut self, input: &mut Input) {
        let card = input.pick(&[0, 0, 1]);
        match input.byte() % 12 {
            0..=3 => {
                let list: Vec<_> =
                    (0..input.pick(&[1, 1, 3])).map(|_| self.request(input, card)).collect();
                let mut steps = match input.byte() % 8 {
                    0 => self.rig.blueflame(&mut self.qps[card], &list[0]),
                    _ => self.rig.sends(&mut self.qps[card], &list),
                };
                for _ in 0..input.pick(&[0, 0, 1, 4]) {
                    let index = input.below(steps.list.len());
                    let bytes = &mut steps.list[index].bytes;
                    let at = input.below(bytes.len());
                    bytes[at] = input.byte();
                }
                steps.run(&mut self.rig);
            }
            4 => self.rig.receive(&mut self.qps[1], &[(self.memory[1], input.byte().into())]),
            5 => self.rig.receive_shared(&mut self.srq, &[(self.memory[1], input.byte().into())]),
            6 => {
                let length = input.pick(&[1, 4, 16, 64]);
                let address = input.below(self.rig.ram().spaces[card].len() - length);
                self.rig.store(card, address as u64, &input.bytes(length));
            }
            7 => {
                let (page, offset) = match input.byte() % 2 {
                    0 => (Page::Doorbell(UAR), input.pick(&[0x10, 0x14, 0x18, 0x20, 0x24, 3])),
                    _ => (Page::BlueFlame(UAR), input.below(4100) as u32),
                };
                let length = input.pick(&[8, 8, 4, 1, 64]);
                self.rig.fabric.store(card, page, offset, &input.bytes(length));
            }
            8 => {
                let (qp, word) = (&self.qps[card], input.below(1 << 16) as u32);
                let number = input.pick(&[qp.number, self.srq.number]);
                let (offset, words) = match input.byte() % 3 {
                    0 => (0x20, [u32::from(input.byte()) << 24 | qp.cq.number, word % 40]),
                    kind => {
                        (0x08 + 8 * u32::from(kind), [word, number << 8 | u32::from(input.byte())])
                    }
                };
                self.rig.doorbell(card, offset, words);
            }
            9 => self.rig.wait(Duration::from_millis(input.byte().into())),
            10 => {
                use QpState::{Error, Init, Reset, Rtr, Rts, Sqd};
                let (fabric, qp) = (&mut self.rig.fabric, self.qps[card].number);
                let attributes = fabric.query_qp(card, qp).expect("the QP lives");
                for &state in
                    input.pick::<&[_]>(&[&[Rts], &[Sqd], &[Error], &[Reset, Init, Rtr, Rts]])
                {
                    fabric.modify_qp(card, qp, QpAttributes { state, ..attributes }).ok();
                }
            }
            _ => {
                let entries = input.pick(&[1, 4, 32]);
                let (buffer, _) = self.rig.cq_ring(card, entries);
                self.rig.fabric.resize_cq(card, self.qps[card].cq.number, buffer, entries).ok();
            }
        }
    }
}
