use gilboa_sim_engine::{Page, QpState};

use crate::rig::{Shape, Tag, UAR, Wqe, status};

cases! {
    send_linked_before_its_body: C1 on [Tavor, Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        rig.sends(&mut near, &[Wqe::empty()]).early(Tag::LinkSize).early(Tag::LinkAddress).run(rig);
    }
    receive_counted_before_its_body: C1 on [Arbel, ConnectX3] |rig| {
        let ((mut near, _), memory) = (rig.pair(Shape::RC), rig.memory(0, 8, &[]));
        rig.receives(&mut near, &[&[(memory, 8)]]).early(Tag::Record).run(rig);
    }
    receive_linked_before_its_body: C1 on [Tavor] |rig| {
        let ((mut near, _), memory) = (rig.pair(Shape::RC), rig.memory(0, 8, &[]));
        rig.receive(&mut near, &[]);
        rig.receives(&mut near, &[&[(memory, 8)]]).early(Tag::LinkSize).run(rig);
    }
    shared_receive_exposed_before_its_body: C1 on [Tavor, Arbel, ConnectX3] |rig| {
        let (mut srq, memory) = (rig.srq(0, 4, None), rig.memory(0, 8, &[]));
        rig.receive_shared(&mut srq, &[]);
        let steps = rig.shared_receives(&mut srq, &[&[(memory, 8)]]);
        steps.early(Tag::Record).early(Tag::LinkSize).run(rig);
    }
    doorbell_halves_of_two_threads: C3 on [Tavor, Arbel, ConnectX3] |rig| {
        rig.cq(0, 4);
        rig.fabric.store(0, Page::Doorbell(UAR), 0x20, &[2, 0, 0, 1]);
        rig.fabric.store(0, Page::Doorbell(UAR), 0x20, &[2, 0, 0, 2]);
    }
    doorbell_halves_in_the_wrong_order: C3 on [Tavor] |rig| {
        rig.cq(0, 4);
        rig.fabric.store(0, Page::Doorbell(UAR), 0x24, &[0; 4]);
    }
    empty_send_segment: C4 on [Tavor, Arbel, ConnectX2] |rig| {
        let ((mut near, _), memory) = (rig.pair(Shape::RC), rig.memory(0, 8, &[]));
        rig.post(&mut near, &[Wqe::send().data(memory, 8).data(memory, 0)]);
        assert_eq!(rig.statuses(&mut near), [status::LOCAL_LENGTH]);
        assert!(rig.findings()[0].cause.contains("2 GiB"));
    }
    empty_receive_segment: C4 on [Tavor, Arbel, ConnectX3] |rig| {
        let ((mut near, mut far), memory) = (rig.pair(Shape::RC), rig.memory(1, 8, &[]));
        rig.receive(&mut far, &[(memory, 0), (memory, 8)]);
        rig.post(&mut near, &[Wqe::send().inline(b"x")]);
    }
    no_terminator: C6 on [ConnectX3] |rig| {
        let ((mut near, mut far), memory) = (rig.pair(Shape::RC), rig.memory(1, 8, &[]));
        rig.receives(&mut far, &[&[(memory, 8)]]).without(Tag::Terminator).run(rig);
        rig.post(&mut near, &[Wqe::send()]);
    }
    scatter_slots_left_zero: C7 on [Tavor, Arbel, ConnectX3] |rig| {
        let (srq, context) = rig.prepare_srq(0, 4, None);
        rig.store(0, srq.buffer + 48, &[0; 16]);
        rig.fabric.create_srq(0, srq.number, context).unwrap();
    }
    size_spills_into_the_fence: C8 on [ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.sends(&mut near, &[Wqe::empty()]).edit(Tag::Size, |it| it.bytes[3] = 64).run(rig);
        assert_eq!(rig.statuses(&mut near), [status::LOCAL_OPERATION]);
    }
    size_cuts_a_segment: C8 on [Tavor, Arbel, ConnectX3] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe { body: Vec::new(), ..Wqe::empty() }]);
    }
    spare_posted: C9 on [Tavor, Arbel, ConnectX3] |rig| {
        let (mut near, _, mut srq) = rig.pair_with_srq(4);
        rig.shared_receives(&mut srq, &[&[][..]; 4]).run(rig);
        rig.post(&mut near, &[Wqe::send()]);
    }
    free_list_leaves_the_ring: C10 on [Arbel, ConnectX3] |rig| {
        let (mut near, _, mut srq) = rig.pair_with_srq(4);
        rig.store(1, srq.buffer, &[0, 0, 4, 1]);
        rig.receive_shared(&mut srq, &[]);
        rig.post(&mut near, &[Wqe::send()]);
    }
    receive_record_kept_over_reset: C14 on [Arbel, ConnectX3] |rig| {
        let (mut near, far) = rig.pair(Shape::RC);
        rig.receive(&mut near, &[]);
        rig.enter(&near, QpState::Reset);
        rig.start(&near, &far);
    }
    send_counter_kept_over_reset: C14 on [Arbel] |rig| {
        let (mut near, far) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty(), Wqe::empty()]);
        rig.enter(&near, QpState::Reset);
        rig.start(&near, &far);
        rig.post(&mut near, &[Wqe::empty()]);
    }
    send_slot_reused_without_a_completion: C15 on [Tavor, Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        (0..33).for_each(|_| rig.post(&mut near, &[Wqe::empty().unsignalled()]));
    }
    receive_ring_overfilled: C15 on [Tavor, Arbel, ConnectX3] |rig| {
        let (mut near, mut far) = rig.pair(Shape::RC);
        (0..33).for_each(|_| rig.receive(&mut far, &[]));
        rig.post(&mut near, &[Wqe::send()]);
    }
    consumed_entries_not_reported: C16 on [Tavor, Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape { cqes: 4, ..Shape::RC });
        for _ in 0..5 {
            rig.post(&mut near, &[Wqe::empty()]);
            rig.take_cqe(&mut near.cq);
        }
    }
    consumer_passes_the_producer: C16 on [Arbel, ConnectX3] |rig| {
        let mut cq = rig.cq(0, 4);
        cq.index = 1;
        rig.report_consumed(&cq, 1);
        rig.arm(&cq, 1, false);
    }
    sequence_starts_at_zero: C17 on [Arbel, ConnectX3] |rig| {
        let cq = rig.cq(0, 4);
        rig.arm(&cq, 0, false);
    }
    armed_without_the_record: C17 on [ConnectX3] |rig| {
        let cq = rig.cq(0, 4);
        rig.doorbell(0, 0x20, [1 << 28 | 2 << 24 | cq.number, 0]);
    }
}
