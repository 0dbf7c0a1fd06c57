//! Which attributes each QP transition needs and allows, as in `ib_modify_qp_is_ok`.

use gilboa_uverbs_abi::qp_attr_mask::*;
use gilboa_uverbs_abi::qp_state::{ERR, INIT, RESET, RTR, RTS, SQD, SQE};
use gilboa_uverbs_abi::qp_type::{RAW_PACKET, RC, UC, UD, XRC_INI, XRC_TGT};

const RESPONDER: u32 = MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER;
const REQUESTER: u32 = MAX_QP_RD_ATOMIC | RETRY_CNT | RNR_RETRY;

/// `mask` without the attributes of the half that an XRC QP lacks, which are ignored.
pub fn relevant(kind: u8, mask: u32) -> u32 {
    match kind {
        XRC_INI => mask & !RESPONDER,
        XRC_TGT => mask & !REQUESTER,
        _ => mask,
    }
}

pub fn is_allowed(kind: u8, from: u8, to: u8, mask: u32) -> bool {
    let Some((required, optional)) = attributes(kind, from, to) else { return false };
    let required = relevant(kind, required);
    let may_claim_state = matches!(from, RTR | RTS | SQD | SQE);
    (may_claim_state || mask & CUR_STATE == 0)
        && mask & required == required
        && mask & !(required | optional | STATE) == 0
}

/// The required and the optional attributes, if the transition exists.
fn attributes(kind: u8, from: u8, to: u8) -> Option<(u32, u32)> {
    let by_kind = |datagram, unreliable, reliable_adds| match kind {
        UD => datagram,
        UC => unreliable,
        RC | XRC_INI | XRC_TGT => unreliable | reliable_adds,
        _ => 0,
    };
    let only_raw = |mask| if kind == RAW_PACKET { mask } else { 0 };
    let initial = by_kind(PKEY_INDEX | PORT | QKEY, PKEY_INDEX | PORT | ACCESS_FLAGS, 0);
    let sending = by_kind(
        CUR_STATE | QKEY,
        CUR_STATE | ALT_PATH | ACCESS_FLAGS | PATH_MIG_STATE,
        MIN_RNR_TIMER,
    );
    Some(match (from, to) {
        (RESET, ERR) => return None,
        (_, RESET | ERR) => (0, 0),
        (RESET, INIT) => (initial | only_raw(PORT), 0),
        (INIT, INIT) => (0, initial),
        (INIT, RTR) => (
            by_kind(0, AV | PATH_MTU | DEST_QPN | RQ_PSN, RESPONDER),
            by_kind(PKEY_INDEX | QKEY, ALT_PATH | ACCESS_FLAGS | PKEY_INDEX, 0),
        ),
        (RTR, RTS) => {
            (by_kind(SQ_PSN, SQ_PSN, TIMEOUT | REQUESTER), sending | only_raw(RATE_LIMIT))
        }
        (RTS, RTS) => (0, sending | only_raw(RATE_LIMIT)),
        (SQD, RTS) => (0, sending),
        (RTS, SQD) => (0, by_kind(EN_SQD_ASYNC_NOTIFY, EN_SQD_ASYNC_NOTIFY, 0)),
        (SQD, SQD) => {
            let path = AV | ALT_PATH | ACCESS_FLAGS | PKEY_INDEX | PATH_MIG_STATE;
            (0, by_kind(PKEY_INDEX | QKEY, path, PORT | TIMEOUT | REQUESTER | RESPONDER))
        }
        (SQE, RTS) if matches!(kind, UD | UC) => {
            (0, by_kind(CUR_STATE | QKEY, CUR_STATE | ACCESS_FLAGS, 0))
        }
        (SQE, RTS) => (0, 0),
        _ => return None,
    })
}
