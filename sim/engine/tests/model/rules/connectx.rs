use gilboa_sim_engine::{Config, Model, QpState, WindowKind};

use crate::rig::{PD, Rig, Shape, Tag, Wqe, opcode, status, vector};

/// A write of two chunks, whose second starts with a data segment.
fn long_write(rig: &mut Rig, length: u32) -> Wqe {
    let (from, to) = (rig.memory(0, 64, &[]), rig.memory(1, 256, &[]));
    (0..4).fold(Wqe::rdma(opcode::WRITE, to), |wqe, _| wqe.data(from, length))
}

/// Sends a RoCE datagram to the other card, after `edit` has had its vector and link address.
fn send_on_ethernet(rig: &mut Rig, edit: fn(&mut [u8; 32], &mut [u8; 8])) {
    let (mut near, far) = rig.pair(Shape::UD);
    let port = rig.fabric.port(1, 1).unwrap();
    let (mut vector, mut link) = (vector(0, Some(port.gids[0].gid)), [0; 8]);
    link[2..].copy_from_slice(&port.mac);
    edit(&mut vector, &mut link);
    rig.post(&mut near, &[Wqe::datagram(vector, far.number, link)]);
}

cases! {
    owner_bit_before_the_body: X1 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.sends(&mut near, &[Wqe::empty()]).early(Tag::Owner).early(Tag::Size).run(rig);
    }
    owner_bit_in_a_wide_store: X1 on [ConnectX3] |rig| {
        let (near, _) = rig.pair(Shape::RC);
        let control = [opcode::SEND.into(), 1, 0xc, 0].map(u32::to_be_bytes);
        rig.store(0, near.send_slot(0), control.as_flattened());
    }
    owner_bit_of_the_wrong_lap: X1 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.sends(&mut near, &[Wqe::empty()]).edit(Tag::Owner, |it| it.bytes[0] = 0x80).run(rig);
    }
    ring_not_invalidated_after_reset: X2 on [ConnectX3] |rig| {
        let (mut near, far) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        rig.enter(&near, QpState::Reset);
        rig.start(&near, &far);
    }
    ring_not_stamped: X2 on [ConnectX3] |rig| {
        let qp = rig.qp(0, Shape::RC);
        rig.store(0, qp.send_slot(31) + 192, &[0; 4]);
        rig.enter(&qp, QpState::Init);
    }
    headroom_used: X3 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &vec![Wqe::empty().unsignalled(); 23]);
        assert_eq!(rig.breaches(), []);
        rig.post(&mut near, &[Wqe::empty()]);
    }
    used_chunk_not_stamped: X4 on [ConnectX3] |rig| {
        let ((mut near, _), wqe) = (rig.pair(Shape::RC), long_write(rig, 8));
        rig.post(&mut near, &[wqe]);
        (0..26).for_each(|_| rig.sends(&mut near, &[Wqe::empty()]).without(Tag::Stamp).run(rig));
    }
    byte_count_before_its_segment: X5 on [ConnectX3] |rig| {
        let ((mut near, _), wqe) = (rig.pair(Shape::RC), long_write(rig, 8));
        rig.sends(&mut near, &[wqe]).early(Tag::ChunkHead).run(rig);
    }
    segment_in_one_wide_store: X5 on [ConnectX3] |rig| {
        let ((mut near, _), wqe) = (rig.pair(Shape::RC), long_write(rig, 8));
        rig.store(0, near.send_slot(0) + 64, &wqe.body[48..]);
        rig.post(&mut near, &[wqe]);
    }
    inline_segment_across_a_chunk: X6 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::send().inline(&[7; 45])]);
    }
    inline_count_before_its_data: X7 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        let wqe = Wqe::send().inline(&[7; 44]).inline(&[8; 20]);
        rig.sends(&mut near, &[wqe]).early(Tag::ChunkHead).run(rig);
    }
    longer_than_half_a_register: X9 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape { stride: 512, ..Shape::RC });
        let wqe = (0..4).fold(Wqe::send().inline(&[1; 44]), |wqe, _| wqe.inline(&[1; 60]));
        rig.blueflame(&mut near, &wqe).run(rig);
    }
    blueflame_on_a_card_without: X9 on [ConnectX3] |rig| {
        *rig = Rig::with(Config { blueflame: false, ..Config::new(Model::ConnectX3) });
        let (mut near, _) = rig.pair(Shape::RC);
        rig.blueflame(&mut near, &Wqe::empty()).run(rig);
    }
    copy_of_another_wqe: X10 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        let steps = rig.blueflame(&mut near, &Wqe::empty());
        steps.edit(Tag::BlueFlame, |it| it.bytes[7] |= u8::from(it.at == 16)).run(rig);
    }
    copy_without_its_index: X10 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        rig.blueflame(&mut near, &Wqe::empty()).edit(Tag::BlueFlame, |it| it.bytes[2] = 0).run(rig);
    }
    copy_written_downwards: X11 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        let mut steps = rig.blueflame(&mut near, &Wqe::empty());
        steps.list.last_chunk_mut::<8>().unwrap().reverse();
        steps.run(rig);
    }
    copy_short_of_a_block: X11 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        let mut steps = rig.blueflame(&mut near, &Wqe::empty());
        steps.list.truncate(steps.list.len() - 4);
        steps.run(rig);
        rig.blueflame(&mut near, &Wqe::empty()).run(rig);
    }
    same_half_twice: X12 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        for _ in 0..2 {
            near.blueflame_half = 0;
            rig.blueflame(&mut near, &Wqe::empty()).run(rig);
        }
    }
    two_threads_in_one_register: X12 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        let mut steps = rig.blueflame(&mut near, &Wqe::empty());
        steps.list.truncate(steps.list.len() - 6);
        steps.run(rig);
        rig.blueflame(&mut near, &Wqe::empty()).run(rig);
    }
    moved_entry_takes_its_owner_bit_along: X16 on [ConnectX2, ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape { cqes: 4, ..Shape::RC });
        rig.post(&mut near, &vec![Wqe::empty(); 3]);
        rig.poll(&mut near.cq);
        rig.post(&mut near, &vec![Wqe::empty(); 2]);
        let older = rig.load(0, near.cq.entry(3), 32);
        rig.store(0, near.cq.entry(4), &older);
        near.cq.index = 4;
        rig.report_consumed(&near.cq, 1);
        rig.arm(&near.cq, 1, false);
    }
    consumer_index_of_32_bits: X18 on [ConnectX3] |rig| {
        let cq = rig.cq(0, 4);
        rig.store(0, cq.context.consumer_record.unwrap().place.address, &[1, 0, 0, 0]);
        rig.arm(&cq, 1, false);
    }
    unpolled_entry_not_copied: X19 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        let (buffer, _) = rig.cq_ring(0, 8);
        rig.fabric.resize_cq(0, near.cq.number, buffer, 8).unwrap();
        near.cq.index = 1;
        rig.report_consumed(&near.cq, 1);
        rig.arm(&near.cq, 1, false);
    }
    rc_send_names_an_srq: X22 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty().flag(5 << 8)]);
    }
    datagram_without_a_grh: X24 on [ConnectX3Roce] |rig| {
        send_on_ethernet(rig, |vector, _| vector[5] = 0);
    }
    vlan_source_without_its_tag: X24 on [ConnectX3Roce] |rig| {
        send_on_ethernet(rig, |vector, _| vector[9] = 2);
    }
    priority_in_the_low_bits: X25 on [ConnectX3Roce] |rig| {
        send_on_ethernet(rig, |vector, _| vector[12] = 3 << 4);
    }
    multicast_to_a_unicast_mac: X26 on [ConnectX3Roce] |rig| {
        send_on_ethernet(rig, |vector, _| vector[16] = 0xff);
    }
    frame_without_the_solicit_bit: X27 on [ConnectX3Roce] |rig| {
        let ((mut near, _), memory) = (rig.pair(Shape::RAW), rig.memory(0, 60, &[]));
        rig.post(&mut near, &[Wqe::send().data(memory, 60)]);
    }
    frame_without_its_mac: X27 on [ConnectX3Roce] |rig| {
        let ((mut near, _), memory) = (rig.pair(Shape::RAW), rig.memory(0, 60, &[2; 60]));
        rig.post(&mut near, &[Wqe::send().flag(2).data(memory, 60)]);
    }
    bind_without_strong_order: X28 on [ConnectX3] |rig| {
        let ((mut near, _), memory) = (rig.pair(Shape::RC), rig.memory(0, 8, &[]));
        rig.fabric.create_window(0, 0x900, PD, WindowKind::Type1).unwrap();
        rig.post(&mut near, &[Wqe { flags: 0xc, ..Wqe::bind(0x901, memory, 8, false) }]);
    }
    read_of_31_segments: X29 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape { stride: 1024, ..Shape::RC });
        let (into, from) = (rig.memory(0, 8, &[]), rig.memory(1, 32, &[]));
        let read = (0..30).fold(Wqe::rdma(opcode::READ, from), |wqe, _| wqe.data(into, 1));
        rig.post(&mut near, &[read.clone(), read.data(into, 1)]);
        assert_eq!(rig.statuses(&mut near), [status::OK, status::LOCAL_OPERATION]);
    }
}
