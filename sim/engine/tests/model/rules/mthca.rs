use gilboa_sim_engine::QpState;

use crate::rig::{Shape, Tag, Wqe, opcode, status, vector};

cases! {
    // The old libmthca zeroed the next address of each receive that it posted.
    unlinked_receives_complete_out_of_order: T1 on [ArbelCompat] |rig| {
        let (mut near, mut far) = rig.pair(Shape { entries: 8, cqes: 16, ..Shape::RC });
        let write = Wqe { opcode: opcode::WRITE_IMMEDIATE, ..Wqe::empty() };
        for slot in 0..3 {
            let address = far.buffer + 64 * slot;
            rig.store(1, address, &[0; 4]);
            rig.receives(&mut far, &[&[]]).run(rig);
        }
        rig.post(&mut near, &[write.clone(), write.clone(), write]);
        let slots: Vec<_> = rig.poll(&mut far.cq).iter().map(|wc| wc.position / 64).collect();
        assert_eq!(slots, [0, 0, 0], "the symptom: slot 0 in place of the next");
    }
    receive_without_dbd: T2 on [Tavor] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.receives(&mut near, &[&[]]).without(Tag::OwnLink).run(rig);
    }
    receive_size_missing_from_the_predecessor: T2 on [Tavor] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.receive(&mut near, &[]);
        rig.receives(&mut near, &[&[]]).without(Tag::LinkSize).run(rig);
    }
    more_than_256_receives_on_one_doorbell: T3 on [Tavor] |rig| {
        let (mut near, _) = rig.pair(Shape { entries: 512, ..Shape::RC });
        rig.receives(&mut near, &[&[][..]; 300]).run(rig);
    }
    doorbell_names_the_first_receive_again: T4 on [Tavor] |rig| {
        let (mut near, _) = rig.pair(Shape { entries: 512, ..Shape::RC });
        rig.receives(&mut near, &[&[][..]; 256]).run(rig);
        rig.receives(&mut near, &[&[]]).edit(Tag::Doorbell, |it| it.bytes[2] = 0).run(rig);
    }
    extra_doorbell_after_256_receives: T4 on [Tavor] |rig| {
        let (mut near, _) = rig.pair(Shape { entries: 512, ..Shape::RC });
        rig.receives(&mut near, &[&[][..]; 256]).run(rig);
        rig.store(0, near.buffer + 256 * 64 + 7, &[0x80]);
        rig.doorbell(0, 0x18, [(256 * 64) | 1, near.number << 8]);
    }
    dbd_inside_a_chain: T5 on [Tavor] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        let steps = rig.sends(&mut near, &[Wqe::empty(), Wqe::empty()]);
        steps.edit(Tag::LinkSize, |it| it.bytes[3] |= 0x80).run(rig);
    }
    stale_link_not_cleared: T5 on [Tavor] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        (0..32).for_each(|_| rig.post(&mut near, &[Wqe::empty()]));
        rig.sends(&mut near, &[Wqe::empty()]).without(Tag::OwnLink).run(rig);
    }
    predecessor_never_linked: T6 on [Tavor, Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        let steps = rig.sends(&mut near, &[Wqe::empty()]);
        steps.without(Tag::LinkAddress).without(Tag::LinkSize).run(rig);
    }
    link_size_before_its_address: T6 on [Tavor, Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        rig.sends(&mut near, &[Wqe::empty()]).early(Tag::LinkSize).early(Tag::Body).run(rig);
    }
    fence_missing_from_the_doorbell: T7 on [Tavor, Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        let steps = rig.sends(&mut near, &[Wqe { fence: true, ..Wqe::empty() }]);
        steps.edit(Tag::Doorbell, |it| it.bytes[3] &= !0x20).run(rig);
    }
    empty_inline_segment: T8 on [ArbelCompat, Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty().inline(&[])]);
        let wc = rig.only_cqe(&mut near);
        assert_eq!((wc.status, wc.vendor), (status::LOCAL_OPERATION, 0x70));
        assert_eq!(rig.state(&near), QpState::Error);
    }
    freed_slot_linked_without_its_address: T9 on [Tavor, Arbel] |rig| {
        let (mut near, _, mut srq) = rig.pair_with_srq(4);
        for _ in 0..4 {
            rig.receive_shared(&mut srq, &[]);
            rig.post(&mut near, &[Wqe::send()]);
        }
    }
    increment_carries_the_count_itself: T12 on [Tavor] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        rig.take_cqe(&mut near.cq);
        rig.report_consumed(&near.cq, 2);
    }
    vector_not_registered: T13 on [Tavor] |rig| {
        let (mut near, far) = rig.pair(Shape::UD);
        rig.post(&mut near, &[Wqe::datagram([0; 32], far.number, [0; 8])]);
        assert_eq!(rig.statuses(&mut near), [status::LOCAL_PROTECTION]);
    }
    new_entry_owned_by_software: T14 on [Tavor, Arbel] |rig| {
        let cq = rig.prepare_cq(0, 4);
        rig.store(0, cq.entry(3) + 31, &[0]);
        rig.fabric.create_cq(0, cq.number, cq.context).unwrap();
    }
    index_moves_before_the_entry_goes_back: T14 on [Tavor, Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.post(&mut near, &[Wqe::empty()]);
        near.cq.index = 1;
        rig.report_consumed(&near.cq, 1);
    }
    receive_ring_not_linked: A1 on [Arbel] |rig| {
        let (mut near, mut far) = rig.pair(Shape::RC);
        rig.store(1, far.buffer, &[0; 8]);
        rig.receive(&mut far, &[]);
        rig.post(&mut near, &[Wqe::send()]);
    }
    doorbell_before_the_record: A2 on [Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.sends(&mut near, &[Wqe::empty()]).without(Tag::Record).run(rig);
    }
    doorbell_carries_the_later_counter: A3 on [Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.sends(&mut near, &[Wqe::empty()]).edit(Tag::Doorbell, |it| it.bytes[2] = 1).run(rig);
    }
    count_of_256_wraps: A3 on [Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape { entries: 512, ..Shape::RC });
        rig.post(&mut near, &vec![Wqe::empty(); 256]);
    }
    receive_doorbell: A4 on [Arbel] |rig| {
        let (near, _) = rig.pair(Shape::RC);
        rig.doorbell(0, 0x18, [1, near.number << 8 | 1]);
    }
    record_without_its_label: A5 on [Arbel] |rig| {
        let (mut near, _) = rig.pair(Shape::RC);
        rig.store(0, near.send.record.unwrap().place.address + 4, &[0; 4]);
        rig.post(&mut near, &[Wqe::empty()]);
    }
    record_not_zeroed_when_freed: A5 on [Arbel] |rig| {
        let cq = rig.prepare_cq(0, 4);
        rig.store(0, cq.context.consumer_record.unwrap().place.address, &[0, 0, 0, 9]);
        rig.fabric.create_cq(0, cq.number, cq.context).unwrap();
    }
    both_groups_in_one_page: A6 on [Arbel] |rig| {
        let mut cq = rig.prepare_cq(0, 4);
        cq.context.consumer_record.as_mut().unwrap().index = 511;
        rig.fabric.create_cq(0, cq.number, cq.context).unwrap();
    }
    command_word_never_written: A7 on [Arbel] |rig| {
        let cq = rig.cq(0, 4);
        rig.doorbell(0, 0x20, [1 << 28 | 2 << 24 | cq.number, 0]);
    }
    command_word_before_the_counter: A7 on [Arbel] |rig| {
        let record = rig.cq(0, 4).context.arm_record.unwrap().place.address;
        rig.store(0, record + 7, &[2 << 5 | 1 << 3 | 2]);
        rig.store(0, record, &[0, 0, 0, 1]);
    }
    last_gid_word_left_zero: A10 on [Arbel] |rig| {
        let ((mut near, far), mut vector) = (rig.pair(Shape::UD), vector(3, None));
        vector[31] = 0;
        rig.post(&mut near, &[Wqe::datagram(vector, far.number, [0; 8])]);
    }
    gid_index_of_the_wrong_port: A10 on [Arbel] |rig| {
        let ((mut near, far), mut vector) = (rig.pair(Shape::UD), vector(3, Some([1; 16])));
        vector[0] = 2;
        rig.post(&mut near, &[Wqe::datagram(vector, far.number, [0; 8])]);
    }
}
