//! The tests. Each is one function that every end runs, written against libibverbs.

mod connection;
mod errors;
mod events;
mod order;
mod payload;
mod probes;
mod remote;
mod shared;
mod station;
mod sweep;
mod tools;
mod transfer;

use std::fmt;

use anyhow::Result;
use gilboa_ibverbs::{IBV_QPT_RC as RC, IBV_QPT_UC as UC, IBV_QPT_UD as UD};

pub use station::Station;
use sweep::Wait::{Buffer, Cq, Events};
use transfer::Operation::{Read, Send, SendImm, Write, WriteImm};

pub struct Test {
    pub name: &'static str,
    /// How many processes run on the client's node.
    pub clients: u8,
    pub run: fn(&Station) -> Result<()>,
}

impl PartialEq for Test {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// The error with which a test says why it cannot run here.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

const fn test(name: &'static str, run: fn(&Station) -> Result<()>) -> Test {
    Test { name, clients: 1, run }
}

/// Histories know tests by these names, so none may change.
pub static TESTS: &[Test] = &[
    test("conformance/rc-send", |end| transfer::run(end, RC, Send)),
    test("conformance/rc-send-imm", |end| transfer::run(end, RC, SendImm)),
    test("conformance/rc-write", |end| transfer::run(end, RC, Write)),
    test("conformance/rc-write-imm", |end| transfer::run(end, RC, WriteImm)),
    test("conformance/rc-read", |end| transfer::run(end, RC, Read)),
    test("conformance/rc-atomics", remote::atomics),
    test("conformance/rc-windows", remote::windows),
    test("conformance/uc-send", |end| transfer::run(end, UC, Send)),
    test("conformance/uc-send-imm", |end| transfer::run(end, UC, SendImm)),
    test("conformance/uc-write", |end| transfer::run(end, UC, Write)),
    test("conformance/uc-write-imm", |end| transfer::run(end, UC, WriteImm)),
    test("conformance/ud-send", |end| transfer::run(end, UD, Send)),
    test("conformance/ud-send-imm", |end| transfer::run(end, UD, SendImm)),
    test("conformance/srq", shared::srq),
    Test { name: "conformance/xrc-clients", clients: shared::XRC_CLIENTS, run: shared::xrc },
    test("conformance/cq-events", events::completions),
    test("conformance/async-events", events::asynchronous),
    test("conformance/error-completions", errors::completions),
    test("conformance/flush", errors::flush),
    test("conformance/counter-wrap", order::counter_wrap),
    test("conformance/receive-order", order::soak),
    test("probe/zero-length-sge", probes::zero_length_sge),
    test("probe/empty-inline", probes::empty_inline),
    test("probe/leading-fence", probes::leading_fence),
    test("probe/read-without-resources", probes::read_without_resources),
    test("probe/read-many-sges", probes::read_many_sges),
    test("probe/rc-to-xrc", probes::rc_to_xrc),
    test("sweep/write-buffer", |end| sweep::run(end, Write, Buffer)),
    test("sweep/write-imm-buffer", |end| sweep::run(end, WriteImm, Buffer)),
    test("sweep/write-imm-cq", |end| sweep::run(end, WriteImm, Cq)),
    test("sweep/write-imm-events", |end| sweep::run(end, WriteImm, Events)),
    test("sweep/send-buffer", |end| sweep::run(end, Send, Buffer)),
    test("sweep/send-cq", |end| sweep::run(end, Send, Cq)),
    test("sweep/send-events", |end| sweep::run(end, Send, Events)),
    test("sweep/send-imm-buffer", |end| sweep::run(end, SendImm, Buffer)),
    test("sweep/send-imm-cq", |end| sweep::run(end, SendImm, Cq)),
    test("sweep/send-imm-events", |end| sweep::run(end, SendImm, Events)),
    test("tools/ibv_rc_pingpong", |end| tools::pingpong(end, "ibv_rc_pingpong")),
    test("tools/ibv_srq_pingpong", |end| tools::pingpong(end, "ibv_srq_pingpong")),
    test("tools/ibv_uc_pingpong", |end| tools::pingpong(end, "ibv_uc_pingpong")),
    test("tools/ibv_ud_pingpong", |end| tools::pingpong(end, "ibv_ud_pingpong")),
    test("tools/ib_send_lat", |end| tools::perftest(end, "ib_send_lat")),
    test("tools/ib_write_lat", |end| tools::perftest(end, "ib_write_lat")),
    test("tools/ib_read_lat", |end| tools::perftest(end, "ib_read_lat")),
    test("tools/ib_send_bw", |end| tools::perftest(end, "ib_send_bw")),
    test("tools/ib_write_bw", |end| tools::perftest(end, "ib_write_bw")),
    test("tools/ib_read_bw", |end| tools::perftest(end, "ib_read_bw")),
];
