//! Finds the request behind each completion, and explains the ones that failed.

use gilboa_ibverbs::*;

use super::model::{Address, Model, Qp, Region};
use super::names;
use super::report::{self, Advice, Diagnosis, Doubt};
use super::request::Request;

/// Takes note of a completion that the program has polled from `cq`.
pub(super) fn completed(model: &mut Model, cq: Address, wc: &ibv_wc) {
    let Some(polled) = model.cqs.get_mut(&cq) else { return };
    polled.progress += 1;
    let (context, cq_name) = (polled.context, (wc.status != 0).then(|| polled.name.clone()));
    let named = model.numbers.get(&(context, wc.qp_num)).copied();
    let (request, domain) = retire(model, cq, named, wc).unzip();
    let Some(cq_name) = cq_name else { return };

    let qp = named.and_then(|qp| model.qps.get(&qp));
    let subject = qp.map_or(&cq_name, |qp| &qp.name);
    if wc.status == IBV_WC_WR_FLUSH_ERR {
        let unexpected = qp.filter(|qp| !qp.failed && qp.attributes.qp_state != IBV_QPS_ERR);
        let Some(address) = unexpected.and(named) else { return };
        let what = format!("{subject}: IBV_WC_WR_FLUSH_ERR, though no request of its own failed");
        let cause = "the QP went to the error state, most likely by refusing its peer's request";
        let fix = "read the peer's completions, and this side's events with ibv_get_async_event";
        Diagnosis::new(what, (cause.to_owned(), fix)).about(request).hold(Doubt::Flush(address));
    } else {
        let status = names::name("ibv_wc_status", wc.status);
        let what = format!("{subject}: {status} ({}), vendor_err {:#x}", wc.status, wc.vendor_err);
        let local = request.as_ref().zip(domain.flatten()).filter(|_| is_local(wc.status));
        let advice = local
            .and_then(|(request, domain)| bad_buffer(model, context, domain, request))
            .unwrap_or_else(|| explain(wc.status, qp, request.as_ref()));
        Diagnosis::new(what, advice).about(request).report();
        named.into_iter().for_each(|qp| report::withdraw(Doubt::Flush(qp)));
    }
    if let Some(qp) = named.and_then(|qp| model.qps.get_mut(&qp)) {
        qp.failed = true;
    }
}

fn is_local(status: ibv_wc_status) -> bool {
    matches!(status, IBV_WC_LOC_LEN_ERR | IBV_WC_LOC_QP_OP_ERR | IBV_WC_LOC_PROT_ERR)
}

/// Takes the completed request off its queue; also gives that queue's protection domain.
fn retire(
    model: &mut Model,
    cq: Address,
    named: Option<Address>,
    wc: &ibv_wc,
) -> Option<(Request, Option<u32>)> {
    let succeeded = wc.status == IBV_WC_SUCCESS;
    let qp = named.and_then(|qp| model.qps.get(&qp));
    let send = qp
        .filter(|qp| qp.send_cq == cq && !(succeeded && wc.opcode & IBV_WC_RECV != 0))
        .and_then(|qp| find_send(model, qp, wc));
    let own_queue = qp.map_or(named, |qp| (qp.receive_cq == cq).then_some(qp.receiver));
    let mut queues = own_queue.iter().chain(&model.cqs.get(&cq)?.xrc_srqs);
    let mut receive = || {
        queues.find_map(|queue| {
            let posted = &model.receivers.get(queue)?.posted;
            Some((*queue, posted.iter().position(|receive| receive.id == wc.wr_id)?))
        })
    };
    // A failed completion does not say which queue it is from (C18), and ids may repeat.
    let may_be_receive = is_local(wc.status) || wc.status == IBV_WC_LOC_ACCESS_ERR;
    let receive = match send {
        Some((_, is_faulty)) if is_faulty || !may_be_receive => None,
        _ => receive(),
    };
    if let Some((queue, position)) = receive {
        if let Some(qp) = named.and_then(|qp| model.qps.get_mut(&qp)) {
            qp.unanswered = None;
        }
        let receiver = model.receivers.get_mut(&queue)?;
        return Some((receiver.posted.remove(position)?, Some(receiver.domain)));
    }
    let domain = qp?.domain;
    Some((model.retire_sends(named?, send?.0 + 1)?, domain))
}

/// Where in its queue the completed send is, and whether one of its buffers is known to be bad.
fn find_send(model: &Model, qp: &Qp, wc: &ibv_wc) -> Option<(usize, bool)> {
    // Nothing overtakes a signalled request, so the completion is for it or an earlier one (C15).
    let signalled = qp.sends.iter().position(Request::is_signalled);
    if wc.status == IBV_WC_SUCCESS {
        return Some((signalled?, false));
    }
    let reach = signalled.map_or(qp.sends.len(), |position| position + 1);
    let mut candidates =
        qp.sends.range(..reach).enumerate().filter(|(_, send)| send.id == wc.wr_id);
    let faulty = qp.domain.filter(|_| is_local(wc.status)).and_then(|domain| {
        candidates.clone().find(|(_, send)| bad_buffer(model, qp.context, domain, send).is_some())
    });
    Some((faulty.or_else(|| candidates.next())?.0, faulty.is_some()))
}

/// Holds a request's buffers against the regions that the program has registered.
fn bad_buffer(model: &Model, context: Address, domain: u32, request: &Request) -> Option<Advice> {
    if request.is_inline() {
        return None;
    }
    let with_key =
        |key| model.regions.values().find(|region| (region.context, region.lkey) == (context, key));
    request.sges.iter().filter(|sge| sge.length > 0).find_map(|sge| {
        let key = sge.lkey;
        let retired = |region: &Region| (region.context, region.lkey) == (context, key);
        match with_key(key) {
            Some(region) => misuse(region, domain, sge, request.scatters()),
            None if with_key(key.swap_bytes()).is_some() => Some((
                format!("lkey {key:#x} is byte-swapped: the region has {:#x}", key.swap_bytes()),
                "keys are in host order; convert one only to send it over the network",
            )),
            None if model.retired_regions.iter().any(retired) => Some((
                format!("the region with lkey {key:#x} has been deregistered"),
                "keep a region registered until every request that uses it has completed",
            )),
            None => Some((
                format!("no region of this context has lkey {key:#x}"),
                "use the lkey of the ibv_mr that holds the buffer",
            )),
        }
    })
}

fn misuse(region: &Region, domain: u32, sge: &ibv_sge, is_written: bool) -> Option<Advice> {
    let (key, start) = (region.lkey, region.start);
    let end = u128::from(start) + region.memory.len() as u128;
    let (from, to) = (sge.addr, u128::from(sge.addr) + u128::from(sge.length));
    if region.domain != domain {
        let cause = format!("the region with lkey {key:#x} is in another protection domain");
        Some((cause, "register the buffer with the PD that the queue was created with"))
    } else if from < start || to > end {
        let cause = format!("buffer {from:#x}..{to:#x} is outside its region {start:#x}..{end:#x}");
        Some((cause, "correct the address or length, or register the whole buffer"))
    } else if is_written && region.access & IBV_ACCESS_LOCAL_WRITE == 0 {
        let cause = format!("the region with lkey {key:#x} lacks IBV_ACCESS_LOCAL_WRITE");
        Some((cause, "register buffers for receives, reads and atomics with that right"))
    } else {
        None
    }
}

/// The likely cause of a status, from what this end knows.
fn explain(status: ibv_wc_status, qp: Option<&Qp>, request: Option<&Request>) -> Advice {
    let attributes = qp.map(|qp| qp.attributes).unwrap_or_default();
    let is_datagram = qp.is_some_and(|qp| qp.transport == IBV_QPT_UD);
    let unknown = Request::default();
    let request = request.unwrap_or(&unknown);
    let length = request.length();
    let (cause, fix) = match status {
        IBV_WC_LOC_LEN_ERR if request.opcode.is_none() => {
            let header =
                if is_datagram { ", of which a UD receive gives 40 to the GRH" } else { "" };
            let cause = format!("the message is longer than the receive's {length} bytes{header}");
            return (cause, "post larger receives");
        }
        IBV_WC_LOC_LEN_ERR if is_datagram => {
            let cause = format!("a UD message is one packet, and {length} bytes exceed the MTU");
            return (cause, "keep UD messages within the port's active_mtu");
        }
        IBV_WC_LOC_LEN_ERR if request.is_atomic() => {
            return (
                format!("an atomic takes 8 bytes, not {length}"),
                "give it one SGE of 8 bytes",
            );
        }
        IBV_WC_LOC_LEN_ERR => ("the message is too long", "keep it within the port's max_msg_sz"),
        IBV_WC_LOC_PROT_ERR => (
            "the keys look right, so a buffer was unmapped, or an address handle destroyed",
            "keep both until the request has completed",
        ),
        IBV_WC_LOC_QP_OP_ERR if request.scatters() && attributes.max_rd_atomic == 0 => (
            "max_rd_atomic is 0, so the QP may start no read or atomic",
            "set max_rd_atomic to 1 or more on the way to RTS",
        ),
        IBV_WC_LOC_QP_OP_ERR => (
            "the card cannot carry out this request on this QP",
            "check the opcode, flags and address handle; `gilboa run --trace` shows the WQE",
        ),
        IBV_WC_MW_BIND_ERR => (
            "the window could not be bound or invalidated",
            "the region needs IBV_ACCESS_MW_BIND, the window's PD and the whole range; \
             invalidate a type 2 window before binding it again",
        ),
        IBV_WC_LOC_ACCESS_ERR => (
            "the peer's write with immediate named memory that it may not write",
            "check the rkey, the range and IBV_ACCESS_REMOTE_WRITE on the region and the QP",
        ),
        IBV_WC_REM_ACCESS_ERR => return remote_access(qp, request),
        IBV_WC_REM_INV_REQ_ERR => return invalid_request(request),
        IBV_WC_REM_OP_ERR => (
            "the peer failed while serving it, most likely on a receive with a bad key or range",
            "read the peer's completions, or run it under --check too",
        ),
        IBV_WC_RETRY_EXC_ERR => return silent_peer(&attributes),
        IBV_WC_RNR_RETRY_EXC_ERR => {
            let (peer, tries) = (attributes.dest_qp_num, attributes.rnr_retry);
            let cause =
                format!("peer QP {peer:#x} had no receive posted, and rnr_retry is {tries}");
            return (
                cause,
                "post receives before the peer may send, or set rnr_retry to 7 (endless)",
            );
        }
        IBV_WC_BAD_RESP_ERR => (
            "the peer's answer does not fit the request",
            "check that exactly one QP is connected to it, with the same path MTU",
        ),
        _ => {
            ("the card reports a fault of its own", "read the kernel log, and run `gilboa doctor`")
        }
    };
    (cause.to_owned(), fix)
}

fn remote_access(qp: Option<&Qp>, request: &Request) -> Advice {
    const USER_ADDRESSES: u64 = 1 << 56;
    let Some(((from, key), right)) = request.remote.zip(request.remote_right()) else {
        let cause = if qp.is_some_and(|qp| qp.transport == IBV_QPT_XRC_SEND) {
            format!("the target's XRC domain has no SRQ {:#x}", request.remote_srq)
        } else {
            "the peer refused a send: it is an XRC target, or the key to invalidate is bad"
                .to_owned()
        };
        return (cause, "an XRC target needs an XRC_SEND QP, and remote_srqn from ibv_get_srq_num");
    };
    if from >= USER_ADDRESSES && from.swap_bytes() < USER_ADDRESSES {
        let cause =
            format!("remote address {from:#x} looks byte-swapped, and so may rkey {key:#x}");
        return (cause, "convert both back to host order after exchanging them");
    }
    let to = u128::from(from) + u128::from(request.length());
    let right = names::name("ibv_access_flags", right);
    let cause = format!(
        "at the peer, rkey {key:#x} is unknown, does not cover {from:#x}..{to:#x} or lacks {right}"
    );
    (cause, "compare them with the peer's ibv_reg_mr, and with its QP's qp_access_flags")
}

fn invalid_request(request: &Request) -> Advice {
    match request.remote.zip(request.remote_right()) {
        Some(((address, _), _)) if request.is_atomic() && address % 8 != 0 => (
            format!("the atomic's remote address {address:#x} is not a multiple of 8"),
            "align the target",
        ),
        Some((_, right)) => (
            format!("the peer's QP does not allow {}", names::name("ibv_access_flags", right)),
            "set its qp_access_flags; reads and atomics also need max_dest_rd_atomic above 0 (C23)",
        ),
        None => (
            format!("the peer's receive is smaller than these {} bytes", request.length()),
            "post larger receives there, and check that both QPs have the same type and path MTU",
        ),
    }
}

fn silent_peer(attributes: &ibv_qp_attr) -> Advice {
    let ibv_qp_attr { dest_qp_num, sq_psn, retry_cnt, timeout, ah_attr, .. } = *attributes;
    let place = match ah_attr.is_global {
        0 => format!("LID {:#x}", ah_attr.dlid),
        _ => format!("GID {}", std::net::Ipv6Addr::from(ah_attr.grh.dgid.raw)),
    };
    let cause = format!(
        "peer QP {dest_qp_num:#x} at {place} never answered (first PSN {sq_psn:#x}, timeout \
         {timeout}, retry_cnt {retry_cnt}): it is dead, not yet in RTR, or set up for another peer"
    );
    (
        cause,
        "check that it lives, that the link is up, and that QP numbers, addresses and PSNs mirror",
    )
}

/// Explains an asynchronous event that the program has read, unless correct programs get it too.
pub(super) fn event(model: &mut Model, context: Address, event: &ibv_async_event) {
    let element = event.element.addr();
    let qp = model.qps.get(&element);
    let (cause, fix) = match event.event_type {
        IBV_EVENT_CQ_ERR => (
            "more completions arrived than the CQ holds; it and its QPs are now unusable",
            "give it room for every request that may be outstanding on its queues",
        ),
        IBV_EVENT_QP_ACCESS_ERR if qp.is_some_and(|qp| qp.transport == IBV_QPT_XRC_RECV) => (
            "the sender is not an XRC QP, so its SRQ number never left it (X22); or that SRQ is \
             not in this XRC domain; or an rkey is bad",
            "create the sender as IBV_QPT_XRC_SEND, and set remote_srqn from ibv_get_srq_num",
        ),
        IBV_EVENT_QP_ACCESS_ERR => (
            "the peer's read, write or atomic had a bad rkey, range or right",
            "the peer's completion names the request: run it under --check too",
        ),
        IBV_EVENT_QP_REQ_ERR => (
            "the peer sent what this QP does not allow, or a misaligned atomic",
            "check qp_access_flags and max_dest_rd_atomic, and that both QPs have the same type",
        ),
        IBV_EVENT_QP_FATAL | IBV_EVENT_SRQ_ERR | IBV_EVENT_WQ_FATAL => (
            "the queue failed in a way that no completion can tell, most often as its CQ overran",
            "look for an earlier IBV_EVENT_CQ_ERR, then create the queue anew",
        ),
        IBV_EVENT_PATH_MIG_ERR => {
            ("the peer migrated to a path that is not this QP's alternate", "mirror alt_ah_attr")
        }
        IBV_EVENT_PORT_ERR => ("the link went down", "check cable and switch with `gilboa doctor`"),
        IBV_EVENT_DEVICE_FATAL => (
            "the card failed, was reset or was removed",
            "destroy every object, close the device, and read the kernel log",
        ),
        _ => return,
    };
    let device = model.devices.get(&context).map_or("", |device| &device.name);
    let subject = match event.event_type {
        IBV_EVENT_PORT_ERR => format!("{device} port {}", element as u32),
        IBV_EVENT_DEVICE_FATAL => device.to_owned(),
        _ => model.name_of(element).to_owned(),
    };
    let what = format!("{subject}: {}", names::name("ibv_event_type", event.event_type));
    Diagnosis::new(what, (cause.to_owned(), fix)).report();
    report::withdraw(Doubt::Flush(element));
    if let Some(qp) = model.qps.get_mut(&element) {
        qp.failed = true;
    }
}
