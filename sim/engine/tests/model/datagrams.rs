//! UD, multicast, RoCE and raw Ethernet.

use std::time::Duration;

use gilboa_sim_engine::{FindingKind, Flow, FrameHeader, Gid, Model};

use crate::rig::{FAMILIES, Rig, Shape, Wqe, status, vector};

/// The LID of the second card's first port.
const FAR_LID: u16 = 3;
const GROUP: Gid = [0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4];

#[test]
fn a_datagram_leaves_room_for_its_grh() {
    for model in FAMILIES {
        let rig = &mut Rig::new(model);
        let (mut near, mut far) = rig.pair(Shape::UD);
        let [source, target] = [0, 1].map(|card| rig.fabric.port(card, 1).unwrap().gids[0].gid);
        let grh = [&[0x60, 0, 0, 0, 0, 28, 0x1b, 9][..], &source, &target].concat();
        for (gid, head) in [(None, vec![7; 40]), (Some(target), grh)] {
            let into = rig.memory(1, 64, &[7; 64]);
            rig.receive(&mut far, &[(into, 30), (into.plus(30), 34)]);
            let wqe = rig.datagram(vector(FAR_LID, gid), far.number).inline(b"abc");
            rig.post(&mut near, &[wqe]);
            assert_eq!(rig.content(into, 44), [&head[..], b"abc\x07"].concat());
            let wc = rig.only_cqe(&mut far);
            assert_eq!(
                (wc.length, wc.word(8) & 0xff_ffff, wc.word(12) & 0xffff),
                (43, near.number, 1)
            );
        }
    }
}

#[test]
fn a_dropped_datagram_completes_and_is_explained() {
    let rig = &mut Rig::new(Model::ConnectX3);
    let (mut near, far) = rig.pair(Shape::UD);
    let mut send = |rig: &mut Rig, lid, text: &str| {
        rig.post(&mut near, &[Wqe::datagram(vector(lid, None), far.number, [0; 8])]);
        let finding = rig.findings().pop().unwrap();
        assert_eq!((rig.statuses(&mut near), finding.kind), (vec![0], FindingKind::Dropped));
        assert!(finding.cause.contains(text), "{finding}");
    };
    send(rig, FAR_LID, "no receive posted");
    send(rig, 9, "no port has LID 0x9");
    rig.modify(&far, |it| it.qkey = 5);
    send(rig, FAR_LID, "has Q_Key 0x5, not 0x1111");
    assert_eq!(rig.fabric.port(1, 1).unwrap().qkey_violations, 1);
}

#[test]
fn a_straggler_for_a_peer_that_has_listened_and_left_is_no_finding() {
    for (has_listened, findings) in [(true, 0), (false, 1)] {
        let rig = &mut Rig::new(Model::ConnectX3);
        let ((mut near, mut far), into) = (rig.pair(Shape::UD), rig.memory(1, 40, &[]));
        let list = [Wqe::datagram(vector(FAR_LID, None), far.number, [0; 8])];
        if has_listened {
            rig.receive(&mut far, &[(into, 40)]);
            rig.post(&mut near, &list);
        }
        rig.fabric.destroy_qp(1, far.number).unwrap();
        rig.post(&mut near, &list);
        assert_eq!((rig.fabric.counters(0).dropped, rig.findings().len()), (1, findings));
    }
}

#[test]
fn a_datagram_stops_at_the_mtu() {
    for (model, mtu) in [(Model::Tavor, 2048), (Model::Arbel, 2048), (Model::ConnectX3, 4096)] {
        let rig = &mut Rig::new(model);
        let ((mut near, far), from) = (rig.pair(Shape::UD), rig.memory(0, 5000, &[]));
        let wqe = rig.datagram(vector(FAR_LID, None), far.number);
        rig.post(&mut near, &[wqe.clone().data(from, mtu), wqe.data(from, mtu + 1)]);
        assert_eq!(rig.statuses(&mut near), [status::OK, status::LOCAL_LENGTH]);
    }
}

#[test]
fn a_stream_waits_a_while_for_a_receiver_that_has_kept_up() {
    let rig = &mut Rig::new(Model::ConnectX3);
    let ((mut near, mut far), into) = (rig.pair(Shape::UD), rig.memory(1, 40, &[]));
    rig.receives(&mut far, &[&[(into, 40)][..]; 8]).run(rig);
    rig.post(&mut near, &vec![Wqe::datagram(vector(FAR_LID, None), far.number, [0; 8]); 12]);
    rig.wait(Duration::from_secs(1));
    rig.receive(&mut far, &[(into, 40)]);
    rig.wait(Duration::from_millis(20));
    assert_eq!((rig.statuses(&mut near).len(), rig.statuses(&mut far).len()), (9, 9));
    rig.wait(Duration::from_millis(2050));
    assert_eq!((rig.statuses(&mut near).len(), rig.fabric.counters(0).dropped), (3, 3));
}

#[test]
fn a_multicast_reaches_each_member_once() {
    for model in FAMILIES.into_iter().chain([Model::ConnectX3Roce]) {
        let rig = &mut Rig::new(model);
        let ((mut near, first), (local, second)) = (rig.pair(Shape::UD), rig.pair(Shape::UD));
        let mut members = [first, second, local];
        for member in &mut members {
            let into = rig.memory(member.card, 64, &[]);
            rig.receives(member, &[&[(into, 64)][..]; 2]).run(rig);
            (0..2).for_each(|_| {
                rig.fabric.attach_multicast(member.card, member.number, GROUP).unwrap()
            });
        }
        let mut wqe = rig.datagram(vector(0xc000, Some(GROUP)), 0xff_ffff);
        wqe.body[42..].copy_from_slice(&[0x33, 0x33, 1, 2, 3, 4]);
        rig.post(&mut near, std::slice::from_ref(&wqe));
        rig.fabric.detach_multicast(1, members[0].number, GROUP).unwrap();
        assert!(rig.fabric.detach_multicast(1, members[0].number, GROUP).is_err());
        rig.post(&mut near, &[wqe]);
        assert_eq!(
            members.each_mut().map(|member| rig.statuses(member).len()),
            [1, 2, 2],
            "{model}"
        );
    }
}

#[test]
fn a_tagged_datagram_keeps_its_vlan_and_priority() {
    let rig = &mut Rig::new(Model::ConnectX3Roce);
    let ((mut near, mut far), into) = (rig.pair(Shape::UD), rig.memory(1, 40, &[]));
    let port = rig.fabric.port(1, 1).unwrap().clone();
    let tag: u16 = 5 << 13 | 100;
    let link = [&tag.to_be_bytes()[..], &port.mac].concat().try_into().unwrap();
    rig.receives(&mut far, &[&[(into, 40)][..]; 2]).run(rig);
    for target in [2, 1] {
        let mut vector = vector(0, Some(port.gids[target].gid));
        (vector[0], vector[9], vector[12]) = (0x21, 2, 5 << 5);
        rig.post(&mut near, &[Wqe::datagram(vector, far.number, link)]);
    }
    let wc = rig.only_cqe(&mut far);
    assert_eq!((wc.word(0) >> 29, wc.word(12) >> 16), (1, tag.into()));
    assert!(rig.findings()[0].cause.contains("no GID ::ffff:198.18.0.3 on VLAN 100"));
}

/// A UDP frame from 192.168.0.1 to 192.168.0.199, with both checksums 0.
fn udp_frame(dmac: [u8; 6]) -> Vec<u8> {
    let ip = [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 17, 0, 0, 192, 168, 0, 1, 192, 168, 0, 199];
    [&dmac[..], &[2; 6], &[8, 0], &ip, &[0, 1, 0, 2, 0, 95, 0, 0], &[0; 87]].concat()
}

#[test]
fn frames_are_steered_by_mac_and_get_their_checksums() {
    const ALL_GOOD: u32 = 1 << 2 | 1 << 22 | 1 << 28;
    let rig = &mut Rig::new(Model::ConnectX3Roce);
    let ((mut near, mut exact), (_, mut rest)) = (rig.pair(Shape::RAW), rig.pair(Shape::RAW));
    let into = rig.memory(1, 256, &[]);
    let (any, header) =
        (FrameHeader::default(), |dmac| FrameHeader { dmac, ..FrameHeader::default() });
    let flow = Flow {
        qp: exact.number,
        port: 1,
        priority: 0,
        header: header([6; 6]),
        mask: header([0xff; 6]),
    };
    let id = rig.fabric.attach_flow(1, flow).unwrap();
    rig.fabric
        .attach_flow(1, Flow { qp: rest.number, priority: 1, header: any, mask: any, ..flow })
        .unwrap();
    for qp in [&mut exact, &mut rest] {
        rig.receives(qp, &[&[(into, 256)][..]; 2]).run(rig);
    }
    let mut send = |rig: &mut Rig, dmac, offload| {
        let frame = udp_frame(dmac);
        let memory = rig.memory(0, frame.len(), &frame);
        rig.post(&mut near, &[Wqe::frame(memory, &frame).flag(offload)]);
    };
    send(rig, [6; 6], 0x30);
    let wc = rig.only_cqe(&mut exact);
    assert_eq!((wc.length, wc.word(16)), (129, ALL_GOOD));
    assert_eq!(
        (rig.content(into.plus(24), 2), rig.content(into.plus(40), 2)),
        (vec![0xb8, 0x61], vec![0x7d, 0x14])
    );
    send(rig, [4; 6], 0);
    assert_eq!(rig.only_cqe(&mut rest).word(16), 1 << 22);
    rig.fabric.detach_flow(1, id).unwrap();
    send(rig, [6; 6], 0);
    assert_eq!((rig.statuses(&mut exact), rig.statuses(&mut rest)), (vec![], vec![0]));
}
