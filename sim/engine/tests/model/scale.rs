//! Size costs in proportion, counted in memory accesses, not timed.

use gilboa_sim_engine::{Access, Config, Model, Place};

use crate::rig::{FAMILIES, PATTERN, Rig, Shape, Wqe, opcode};

#[test]
fn a_small_message_costs_few_accesses() {
    for model in FAMILIES {
        let rig = &mut Rig::with(Config::new(model));
        let (mut near, mut far) = rig.pair(Shape::RC);
        let (from, into) = (rig.memory(0, 8, &[]), rig.memory(1, 8, &[]));
        let before = rig.ram().calls;
        for _ in 0..256 {
            rig.receive(&mut far, &[(into, 8)]);
            rig.post(&mut near, &[Wqe::send().data(from, 8)]);
            assert_eq!((rig.statuses(&mut near), rig.statuses(&mut far)), (vec![0], vec![0]));
        }
        let calls = rig.ram().calls - before;
        assert!(calls < 256 * 11, "{model}: {calls}");
    }
}

#[test]
fn ten_thousand_qps_cost_ten_times_a_thousand() {
    for model in FAMILIES {
        let [tenth, whole] = [500, 5000].map(|pairs| {
            let rig = &mut Rig::with(Config::new(model));
            let shape = Shape { entries: 16, cqes: 2, ..Shape::RC };
            let mut pairs: Vec<_> = (0..pairs).map(|_| rig.pair(shape)).collect();
            for (near, far) in &mut pairs {
                rig.receive(far, &[]);
                rig.post(near, &[Wqe::send()]);
                assert_eq!((rig.statuses(near), rig.statuses(far)), (vec![0], vec![0]));
            }
            rig.ram().calls
        });
        assert_eq!(whole, 10 * tenth, "{model}");
    }
}

#[test]
fn the_deepest_queues_fill_and_drain() {
    for model in FAMILIES {
        let rig = &mut Rig::with(Config::new(model));
        let entries = model.profile().limits.wqes;
        let depth = entries as usize - 33;
        let shape = Shape { entries, stride: 64, cqes: entries.next_power_of_two(), ..Shape::RC };
        let (mut near, mut far) = rig.pair(shape);
        rig.modify(&near, |it| it.rnr_retry = 7);
        vec![Wqe::send(); depth].chunks(255).for_each(|list| rig.post(&mut near, list));
        vec![&[][..]; depth].chunks(255).for_each(|list| rig.receives(&mut far, list).run(rig));
        rig.wait(std::time::Duration::from_millis(1));
        assert_eq!(
            (rig.statuses(&mut near), rig.statuses(&mut far)),
            (vec![0; depth], vec![0; depth])
        );
    }
}

#[test]
fn a_gibibyte_moves_in_small_pieces_and_a_byte_more_is_refused() {
    let rig = &mut Rig::with(Config::new(Model::ConnectX3));
    let (mut near, _) = rig.pair(Shape::RC);
    let place = Place { space: PATTERN, address: 0 };
    let [from, to] = [0, 1].map(|card| rig.register_at(card, place, 2 << 30, Access::all()));
    let write = |length| Wqe::rdma(opcode::WRITE, to).data(from, length);
    rig.post(&mut near, &[write(1 << 30), write((1 << 30) + 1)]);
    assert_eq!(rig.statuses(&mut near), [0, crate::rig::status::LOCAL_LENGTH]);
    assert_eq!((rig.ram().pattern_written, rig.ram().longest_part), (1 << 30, 256 << 10));
}
