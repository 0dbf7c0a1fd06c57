//! Why the kernel refused an `ibv_modify_qp`, which it answers with a bare `EINVAL`.

use gilboa_ibverbs::*;

use super::names;
use super::report::Advice;

/// What a transition is judged against.
pub(crate) struct Circumstances<'a> {
    pub(crate) number: u32,
    pub(crate) transport: ibv_qp_type,
    pub(crate) state: ibv_qp_state,
    /// The port that an earlier transition chose.
    pub(crate) port: u8,
    pub(crate) device: &'a ibv_device_attr,
    pub(crate) query_port: &'a dyn Fn(u8) -> Option<ibv_port_attr>,
}

/// The attributes that a transition needs and those that it allows besides, by the InfiniBand
/// specification as Linux applies it. None if there is no such transition.
fn attributes(transport: ibv_qp_type, from: ibv_qp_state, to: ibv_qp_state) -> Option<(u32, u32)> {
    let only = |condition: bool, mask: u32| if condition { mask } else { 0 };
    let datagram = |mask| only(transport == IBV_QPT_UD, mask);
    let connected = |mask| only(!matches!(transport, IBV_QPT_UD | IBV_QPT_RAW_PACKET), mask);
    let requester = |mask| only(matches!(transport, IBV_QPT_RC | IBV_QPT_XRC_SEND), mask);
    let responder = |mask| only(matches!(transport, IBV_QPT_RC | IBV_QPT_XRC_RECV), mask);
    let reliable = |mask| requester(mask) | responder(mask);
    let not_raw = |mask| only(transport != IBV_QPT_RAW_PACKET, mask);

    let rights = connected(IBV_QP_ACCESS_FLAGS) | datagram(IBV_QP_QKEY);
    let membership = rights | not_raw(IBV_QP_PKEY_INDEX);
    let migration = connected(IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE);
    let running = rights | migration | not_raw(IBV_QP_CUR_STATE) | responder(IBV_QP_MIN_RNR_TIMER);
    let receiving = responder(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    let sending = reliable(IBV_QP_TIMEOUT)
        | requester(IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    let path = connected(IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN);
    Some(match (from, to) {
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (membership | IBV_QP_PORT, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, membership | not_raw(IBV_QP_PORT)),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (path | receiving, membership | connected(IBV_QP_ALT_PATH)),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (sending | not_raw(IBV_QP_SQ_PSN), running),
        (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_RTS) => (0, running),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, not_raw(IBV_QP_EN_SQD_ASYNC_NOTIFY)),
        (IBV_QPS_SQD, IBV_QPS_SQD) => {
            let route = connected(IBV_QP_AV) | reliable(IBV_QP_PORT);
            (0, membership | migration | route | receiving | sending)
        }
        (IBV_QPS_SQE, IBV_QPS_RTS) => {
            (0, only(matches!(transport, IBV_QPT_UD | IBV_QPT_UC), rights | IBV_QP_CUR_STATE))
        }
        _ => return None,
    })
}

/// Names the transition and the attribute at fault.
pub(crate) fn explain(qp: &Circumstances, wanted: &ibv_qp_attr, mask: u32) -> Advice {
    let from = if mask & IBV_QP_CUR_STATE != 0 { wanted.cur_qp_state } else { qp.state };
    let to = if mask & IBV_QP_STATE != 0 { wanted.qp_state } else { from };
    let (cause, fix) = bad_mask(qp.transport, from, to, mask)
        .or_else(|| bad_value(qp, wanted, mask))
        .unwrap_or_else(|| {
            let cause = "the mask is right, so a value is out of range or the peer is unreachable";
            (cause.to_owned(), "check the GIDs and the static rate; on Ethernet, ping the peer")
        });
    let (transport, from, to) =
        (names::transport(qp.transport), names::state(from), names::state(to));
    (format!("{transport} QP {:#x}, {from} to {to}: {cause}", qp.number), fix)
}

fn bad_mask(transport: ibv_qp_type, from: u32, to: u32, mask: u32) -> Option<Advice> {
    let Some((needed, allowed)) = attributes(transport, from, to) else {
        let fix = "go RESET, INIT, RTR, RTS one step at a time; from ERR only RESET is possible";
        return Some(("there is no such transition".to_owned(), fix));
    };
    let listed = |mask| names::flags("ibv_qp_attr_mask", mask);
    match (needed & !mask, mask & !(needed | allowed | IBV_QP_STATE)) {
        (0, 0) => None,
        (0, extra) => Some((
            format!("attr_mask has {}, which this transition does not take", listed(extra)),
            "take that out of attr_mask",
        )),
        (missing, _) => Some((
            format!("attr_mask lacks {}", listed(missing)),
            "set those attributes, and add them to attr_mask",
        )),
    }
}

fn bad_value(qp: &Circumstances, wanted: &ibv_qp_attr, mask: u32) -> Option<Advice> {
    let has = |bit| mask & bit != 0;
    let number = if has(IBV_QP_PORT) { wanted.port_num } else { qp.port };
    let Some(port) = (qp.query_port)(number) else {
        return Some(no_such_port("port_num", number, qp.device));
    };
    let above = |bit, member: &str, value: i64, limit: &str, most: i64| {
        let cause = format!("{member} is {value}, but {limit} allows at most {most}");
        (has(bit) && value > most).then_some((cause, "stay within what the device and port report"))
    };
    if has(IBV_QP_AV) && !has(IBV_QP_PORT) && wanted.ah_attr.port_num != number {
        let given = wanted.ah_attr.port_num;
        let cause = format!("ah_attr.port_num is {given}, but the QP is on port {number}");
        return Some((cause, "set ah_attr.port_num too"));
    }
    if has(IBV_QP_PATH_MTU) && !(IBV_MTU_256..=port.max_mtu).contains(&wanted.path_mtu) {
        let [given, most] = [wanted.path_mtu, port.max_mtu].map(|mtu| names::name("ibv_mtu", mtu));
        let cause = format!("path_mtu is {given}, but the port takes IBV_MTU_256 to {most}");
        return Some((cause, "use the port's active_mtu; it is an IBV_MTU_* value, not bytes"));
    }
    if qp.transport == IBV_QPT_RAW_PACKET && port.link_layer != IBV_LINK_LAYER_ETHERNET {
        return Some((format!("port {number} is not Ethernet"), "raw packet QPs need Ethernet"));
    }
    if has(IBV_QP_QKEY) && wanted.qkey >> 31 != 0 {
        let cause = format!("qkey {:#x} is a controlled Q_Key, which needs privilege", wanted.qkey);
        return Some((cause, "clear its top bit"));
    }
    let (reads, served) = (wanted.max_rd_atomic.into(), wanted.max_dest_rd_atomic.into());
    let (most_reads, most_served) = (qp.device.max_qp_init_rd_atom, qp.device.max_qp_rd_atom);
    let (pkey, last_pkey) = (wanted.pkey_index.into(), i64::from(port.pkey_tbl_len) - 1);
    (has(IBV_QP_AV).then(|| bad_address(&wanted.ah_attr, &port)).flatten())
        .or_else(|| above(IBV_QP_PKEY_INDEX, "pkey_index", pkey, "pkey_tbl_len", last_pkey))
        .or_else(|| {
            let limit = "max_qp_init_rd_atom";
            above(IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", reads, limit, most_reads.into())
        })
        .or_else(|| {
            let limit = "max_qp_rd_atom";
            above(
                IBV_QP_MAX_DEST_RD_ATOMIC,
                "max_dest_rd_atomic",
                served,
                limit,
                most_served.into(),
            )
        })
}

fn no_such_port(member: &str, number: u8, device: &ibv_device_attr) -> Advice {
    let cause = format!("{member} is {number}, but the ports are 1 to {}", device.phys_port_cnt);
    (cause, "ports count from 1")
}

/// What is wrong with the address of a QP's peer.
fn bad_address(address: &ibv_ah_attr, port: &ibv_port_attr) -> Option<Advice> {
    let is_ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    if address.is_global == 0 && (is_ethernet || port.flags & IBV_QPF_GRH_REQUIRED != 0) {
        let kind = if is_ethernet { "is Ethernet (RoCE), which" } else { "is virtual, and" };
        let cause =
            format!("is_global is 0, but port {} {kind} needs a GRH (X24)", address.port_num);
        return Some((cause, "set is_global to 1, grh.dgid to the peer's GID, and grh.sgid_index"));
    }
    let (index, length) = (address.grh.sgid_index, port.gid_tbl_len);
    let cause = format!("grh.sgid_index is {index}, but the port has {length} GIDs");
    (address.is_global != 0 && i32::from(index) >= length)
        .then_some((cause, "choose an entry that `ibv_devinfo -v` lists"))
}
