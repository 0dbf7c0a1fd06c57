//! The safe Rust API on the simulated cards.

mod commands;
mod fast_path;
mod misuse;
mod ownership;
mod traffic;
mod waiting;

use std::time::Duration;

use gilboa::transport::{Connected, Rc, Receiving};
use gilboa::{
    Buffer, Completion, CompletionQueue, Device, Done, Failure, Message, Options, Pool, Receiver,
    Sender,
};
use gilboa_tests::passes_under;

const PATIENCE: Duration = Duration::from_secs(100);

fn on(cards: &[&str], body: impl Fn()) {
    cards.iter().for_each(|card| passes_under(&["--sim", card], &body));
}

fn on_strict(cards: &[&str], body: impl Fn()) {
    cards.iter().for_each(|card| passes_under(&["--sim", card, "--strict"], &body));
}

/// One of the two cards, with a queue and buffers.
struct Node {
    device: Device,
    cq: CompletionQueue,
    pool: Pool,
}

struct End<T = Rc> {
    sender: Sender<T>,
    receiver: Receiver,
}

fn nodes() -> [Node; 2] {
    [0, 1].map(|index| {
        let device = Device::open(&Device::names().unwrap()[index]).unwrap();
        let (cq, pool) = (device.completion_queue(2048).unwrap(), device.pool(1024, 256).unwrap());
        Node { device, cq, pool }
    })
}

fn connect<T: Receiving + Connected<Peer = T>>(
    a: &mut Node,
    b: &mut Node,
    options: &Options,
) -> [End<T>; 2] {
    let [(a, a_receiver), (b, b_receiver)] =
        [a, b].map(|node| node.device.queue_pair::<T>(&mut node.cq, options).unwrap());
    let (a_end, b_end) = (a.endpoint(), b.endpoint());
    [
        End { sender: a.connect(&b_end).unwrap(), receiver: a_receiver },
        End { sender: b.connect(&a_end).unwrap(), receiver: b_receiver },
    ]
}

impl Node {
    fn buffer(&mut self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pool.take().unwrap();
        buffer.set(bytes);
        buffer
    }

    /// How many buffers the pool can give.
    fn free(&mut self) -> usize {
        std::iter::from_fn(|| self.pool.take().ok()).collect::<Vec<_>>().len()
    }

    #[track_caller]
    fn done(&mut self) -> Done {
        match self.cq.wait(PATIENCE).unwrap() {
            Completion::Done(done) => done,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn message(&mut self) -> Message {
        match self.cq.wait(PATIENCE).unwrap() {
            Completion::Received(message) => message,
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn failure(&mut self) -> Failure {
        self.cq.wait(PATIENCE).unwrap().ok().unwrap_err()
    }
}
