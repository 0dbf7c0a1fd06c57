//! Runs verbs code under `gilboa run --check`, and holds what it prints against expectations.

use gilboa_ibverbs::client::{
    ALL_ACCESS, Context, Cq, Link, Mr, Pd, Qp, QpBuilder, Receive, Request,
};
use gilboa_ibverbs::{ibv_qp_type, ibv_wc};

use crate::simulator::device_names;
use crate::{DEADLINE, rerun_under};

/// Runs `body` on a card under `--check`, and fails unless standard error has every phrase.
/// With no phrases it must stay empty. `card` may be followed by more options.
#[track_caller]
pub fn diagnosed(card: &str, phrases: &[&str], body: impl FnOnce()) -> Option<String> {
    let options: Vec<_> = ["--check", "--sim"].into_iter().chain(card.split(' ')).collect();
    let printed = rerun_under(&options, body)?.succeeded().stderr;
    let missing: Vec<_> = phrases.iter().filter(|phrase| !printed.contains(**phrase)).collect();
    assert!(missing.is_empty(), "{card}: missing {missing:#?} in:\n{printed}");
    assert!(printed.is_empty() || !phrases.is_empty(), "{card}: not silent:\n{printed}");
    Some(printed)
}

/// One card, opened through gilboa, with a CQ and a page of registered memory.
#[derive(Debug)]
#[expect(missing_docs, reason = "the types say it all")]
pub struct Side {
    pub context: Context,
    pub pd: Pd,
    pub cq: Cq,
    pub memory: Mr,
}

impl Side {
    /// Both simulated cards.
    pub fn both() -> [Self; 2] {
        let names = device_names();
        [0, 1].map(|card| {
            let context = Context::open(&names[card]).unwrap();
            assert!(context.served_by_gilboa().unwrap());
            let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(255, None).unwrap());
            let memory = pd.register(4096, ALL_ACCESS).unwrap();
            Self { context, pd, cq, memory }
        })
    }

    /// A QP with room for 8 requests of 2 SGEs or 64 inline bytes.
    pub fn qp(&self, transport: ibv_qp_type) -> QpBuilder {
        Qp::builder(transport, &self.pd, &self.cq).depth(8, 8).sges(2, 2).inline(64)
    }

    /// The link to a QP of this side.
    pub fn link_to(&self, qp: &Qp) -> Link {
        Link::to(self.context.address(1).unwrap(), qp.number(), 1)
    }

    /// Posts a receive for the start of the memory.
    pub fn receive(&self, qp: &Qp, length: usize) {
        qp.post_recv(&[Receive::new(0x99, &[self.memory.sge(0, length)])]).unwrap();
    }

    /// A signalled send from the start of the memory.
    pub fn send(&self, length: usize) -> Request<'_> {
        Request::send(&[self.memory.sge(0, length)])
    }

    /// Waits for the next completion.
    pub fn completion(&self) -> ibv_wc {
        self.cq.wait(1, DEADLINE / 2).unwrap()[0]
    }

    /// Posts one request, and waits for a completion.
    pub fn run(&self, qp: &Qp, request: Request<'_>) -> ibv_wc {
        qp.post_send(&[request]).unwrap();
        self.completion()
    }

    /// Waits for the next asynchronous event of this kind, passing over others.
    pub fn event(&self, kind: u32) {
        while self.context.next_event(DEADLINE / 2).unwrap().expect("an event").kind != kind {}
    }
}

/// A QP on each side, aimed at each other and ready to send.
pub fn connected(sides: &[Side; 2], transport: ibv_qp_type) -> [Qp; 2] {
    connected_with(sides, transport, |_| {})
}

/// Like [`connected`], after `adjust` has seen both links.
pub fn connected_with(
    sides: &[Side; 2],
    transport: ibv_qp_type,
    adjust: impl FnOnce(&mut [Link; 2]),
) -> [Qp; 2] {
    let qps = sides.each_ref().map(|side| side.qp(transport).create().unwrap());
    let mut links = [1, 0].map(|peer| sides[peer].link_to(&qps[peer]));
    adjust(&mut links);
    qps.iter().zip(&links).for_each(|(qp, link)| qp.connect(link).unwrap());
    qps
}
