//! The rules that the model enforces.

macro_rules! rules {
    ($($id:ident: $summary:literal,)*) => {
        /// A rule of the silicon that the model reports, by its id in `docs/rules.md`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Rule {
            $(#[doc = $summary] $id,)*
        }

        impl Rule {
            /// Every enforced rule.
            pub const ALL: &[Self] = &[$(Self::$id,)*];
        }
    };
}

rules! {
    C1: "A WQE is complete before anything exposes it.",
    C3: "A 64-bit doorbell is one store, or two halves in order.",
    C4: "A byte count of 0 means 2 GiB.",
    C6: "A short receive list has a terminator.",
    C7: "Unused scatter slots hold the invalid key from creation.",
    C8: "A WQE's size fits its field, its slot and its segments.",
    C9: "An SRQ keeps a spare WQE.",
    C10: "An SRQ's list leads from slot to slot.",
    C14: "Reset zeroes a QP's counters.",
    C15: "Only a completion frees a slot.",
    C16: "Every consumed CQE is reported, and no other.",
    C17: "Arming writes the record, and counts events.",
    T1: "A receive WQE always has a next address.",
    T2: "A receive WQE's size is in its predecessor.",
    T3: "A receive doorbell counts the WQEs that it covers.",
    T4: "A receive doorbell starts where the last one ended.",
    T5: "A send chain ends, and DBD marks where a doorbell starts.",
    T6: "A send WQE's opcode and size are in its predecessor.",
    T7: "A first WQE's fence is in both its link and its doorbell.",
    T8: "No inline segment is empty.",
    T9: "A freed SRQ WQE is linked by address.",
    T12: "The consumer index moves by increments of what was polled.",
    T13: "An address vector is in registered memory.",
    T14: "CQEs start with the card, and go back to it.",
    A1: "Rings are linked from creation.",
    A2: "The send record is written before the doorbell.",
    A3: "A send doorbell has a count and the earlier counter.",
    A4: "Receives ring no doorbell.",
    A5: "A record names its queue and type, and is zeroed when freed.",
    A6: "The two groups of records keep to their own pages.",
    A7: "The arm record's command word goes last.",
    A10: "An address vector's GID fields follow the card's conventions.",
    X1: "The owner word goes last, with the lap's parity.",
    X2: "A send ring is invalid and stamped at INIT.",
    X3: "The headroom stays free.",
    X4: "Used chunks are stamped again.",
    X5: "A chunk's first word goes last.",
    X6: "No inline segment crosses a chunk.",
    X7: "An inline byte count follows its data.",
    X9: "A BlueFlame WQE fits half a register.",
    X10: "BlueFlame carries the WQE just posted.",
    X11: "BlueFlame is written upwards, in whole blocks.",
    X12: "BlueFlame halves alternate, one WQE at a time.",
    X16: "A moved CQE keeps its slot's owner bit.",
    X18: "The consumer index has 24 bits.",
    X19: "A resize copies the unpolled CQEs.",
    X22: "Only XRC sends name an SRQ.",
    X24: "An Ethernet datagram has a GRH, a MAC and its VLAN.",
    X25: "An Ethernet priority has 3 bits, in the AV and the tag.",
    X26: "A RoCE multicast goes to its group's MAC.",
    X27: "A raw send has the solicit bit and its destination MAC.",
    X28: "Bind and invalidate are strongly ordered.",
    X29: "A read has at most 30 segments.",
}
