use super::*;

const DATA: [u32; 4] = [0x99, 0xaabb_ccdd, 0x1122_3344, 0x5566_7788];

fn post_fenced_write(pair: &mut Pair) {
    let remote = Remote { address: 0x0102_0304_0506_0708, key: 0x0a0b_0c0d };
    let operation = Operation::WriteWithImmediate(remote, 0xfeed_f00d_u32.to_be());
    let flags = Flags::SIGNALLED | Flags::FENCE;
    pair.post((operation, flags, 0), |wqe| wqe.gather(&[ENTRY][..])).unwrap();
}

#[test]
fn a_write_has_the_words_that_each_family_expects() {
    for family in FAMILIES {
        let mut card = Card::new(family, 16);
        let mut pair = card.rc(0x1234, 4);
        post_fenced_write(&mut pair);
        let wqe = words(pair.send_slot(0), 12);
        assert_eq!(
            wqe[3..8],
            [0xfeed_f00d, 0x0102_0304, 0x0506_0708, 0x0a0b_0c0d, 0],
            "{family:?}"
        );
        assert_eq!(wqe[8..], DATA);
        match family {
            Family::ConnectX => {
                assert_eq!(wqe[..3], [0x09, 0x43, 0x0c]);
                assert_eq!(card.register(0x14, 1), [0x12_3400]);
            }
            Family::Tavor | Family::Arbel => {
                assert_eq!((wqe[2], words(pair.send_slot(3), 2)), (0x09, vec![0x109, 0xc3]));
                let place = if family == Family::Tavor { 0x100 } else { 1 << 24 };
                assert_eq!(card.register(0x10, 2), [place | 0x29, 0x12_3403]);
                assert_eq!(
                    u32::from_be(pair.records[0].counter()),
                    u32::from(family == Family::Arbel)
                );
            }
        }
    }
}

#[test]
fn blueflame_gets_whole_blocks_in_alternate_halves_of_each_qps_own_register() {
    let mut card = Card::new(Family::ConnectX, 16);
    let mut pairs = [card.rc(0x48, 4), card.rc(0x49, 4)];
    for (which, counter) in [(0, 0), (0, 1), (1, 0)] {
        let pair = &mut pairs[which];
        pair.post(SEND, |wqe| wqe.inline(1, |_| &b"12345"[..])).unwrap();
        let copy = card.register(page_size() + which * 512 + counter as usize * 256, 16);
        assert_eq!(copy[..5], [counter << 8 | 0x0a, pair.number << 8 | 2, 0, 0, 0x8000_0005]);
        assert_eq!(copy, words(pair.send_slot(counter), 16));
    }
    assert_eq!(card.register(0x14, 1), [0], "no doorbell as well");
}

/// Walks a WQE's inline pieces as a card would.
fn inline_payload(family: Family, wqe: DmaSlice<'_>, mut at: usize, units: usize) -> Vec<u8> {
    let mut payload = Vec::new();
    while at < units * 16 {
        let header = u32::from_be_bytes(wqe.read(at));
        let end = at + 4 + (header & 0x3ff) as usize;
        assert!(header >> 31 == 1 && end > at + 4, "no empty piece (T8)");
        assert!(family != Family::ConnectX || at / 64 == (end - 1) / 64, "X6");
        payload.extend((at + 4..end).map(|offset| wqe.load_u8(offset)));
        at = end.next_multiple_of(16);
    }
    payload
}

#[test]
fn inline_data_of_every_length_arrives_whole_however_it_is_split() {
    let mut random = fastrand::Rng::with_seed(1);
    for family in FAMILIES {
        let mut card = Card::new(family, 16);
        let mut pair =
            card.pair(1, Transport::Rc, Capacity { sends: 2, inline: 900, ..Default::default() });
        let most = pair.capacity.inline as usize;
        for (length, is_write) in (0..=most).flat_map(|length| [(length, false), (length, true)]) {
            let bytes: Vec<u8> = (0..length).map(|_| random.u8(..)).collect();
            let operation = if is_write {
                Operation::Write(Remote { address: 0, key: 0 })
            } else {
                Operation::Send
            };
            let (counter, size) =
                (pair.send.count(), [999, random.usize(1..130)][random.usize(..2)]);
            let parts: Vec<_> = bytes.chunks(size).flat_map(|part| [part, &[]]).collect();
            pair.post((operation, 0, 0), |wqe| wqe.inline(parts.len(), |at| parts[at])).unwrap();
            let (wqe, start) = (pair.send_slot(counter), if is_write { 32 } else { 16 });
            assert_eq!(inline_payload(family, wqe, start, pair.units(counter)), bytes);
            card.complete(&pair, true, counter);
            card.poll();
        }
        let too_long = vec![0; most + 1];
        assert_eq!(
            pair.post(SEND, |wqe| wqe.inline(1, |_| &too_long[..])),
            Err(PostError::InlineTooLong { given: most as u32 + 1, most: most as u32 })
        );
    }
}

#[test]
fn the_headroom_stays_stamped_whatever_was_posted_before() {
    let (family, mut random) = (Family::ConnectX, fastrand::Rng::with_seed(2));
    for inline in [60, 200, 900] {
        let mut card = Card::new(family, 16);
        let mut pair =
            card.pair(1, Transport::Rc, Capacity { sends: 40, inline, ..Default::default() });
        let (slots, stride, mut posted) = (pair.layout.send.slots, pair.layout.send.stride, 0);
        for round in 0..200 {
            // Some stretches have only WQEs of one chunk, after which no stamping is needed.
            let longest = if round % 50 < 30 { inline as usize } else { 40 };
            let payloads: Vec<Vec<u8>> = (0..random.u32(1..=40))
                .map(|_| (0..random.usize(1..=longest)).map(|_| random.u8(..)).collect())
                .collect();
            let assert_unwritten = |pair: &Pair, counters: std::ops::Range<u32>| {
                for counter in counters {
                    let wqe = pair.send_slot(counter);
                    assert_ne!(words(wqe, 1)[0] >> 31, u32::from(counter & slots != 0), "X1");
                    let mut chunks = (64..wqe.length()).step_by(64);
                    assert!(chunks.all(|chunk| wqe.read(chunk) == [0xff; 4]), "X3");
                }
            };
            let (count, headroom, way) = (payloads.len() as u32, 2048 / stride + 1, random.u8(..3));
            if way == 0 {
                let mut batch = pair.send.batch();
                for bytes in &payloads {
                    push(&mut batch, SEND, |wqe| wqe.inline(1, |_| &bytes[..])).unwrap();
                }
                batch.commit();
            } else {
                for bytes in &payloads {
                    let mut batch = pair.send.abortable_batch();
                    push(&mut batch, SEND, |_| Ok(())).unwrap();
                    batch.amend(|wqe| wqe.inline(1, |_| &bytes[..])).unwrap();
                }
                assert_unwritten(&pair, posted..posted + count + headroom);
            }
            if way == 1 {
                pair.send.abort();
            } else {
                pair.send.abortable_batch::<Any, Rc>().commit();
                for (counter, bytes) in (posted..).zip(&payloads) {
                    let wqe = pair.send_slot(counter);
                    assert_eq!(words(wqe, 1)[0] >> 31, u32::from(counter & slots != 0), "X1");
                    assert_eq!(&inline_payload(family, wqe, 16, pair.units(counter)), bytes);
                }
                posted += count;
                card.complete(&pair, true, posted - 1);
                card.poll();
            }
            assert_unwritten(&pair, posted..posted + headroom);
        }
    }
}

#[test]
fn the_latest_send_of_a_batch_is_not_valid_while_it_can_still_be_signalled() {
    let mut pair = Card::new(Family::ConnectX, 16).rc(1, 4);
    let mut batch = pair.send.batch();
    (0..2).for_each(|_| push(&mut batch, SEND, |_| Ok(())).unwrap());
    batch.signal_latest();
    let heads = |ring: &Ring<64>| [0, 1].map(|slot| words(ring.slot(slot), 3));
    assert_eq!(heads(&pair.send_ring), [[0x0a, 1, 0], [1 << 31, 0, 0x0c]]);
    batch.commit();
    assert_eq!(heads(&pair.send_ring), [[0x0a, 1, 0], [0x0a, 1, 0x0c]]);
}

#[test]
fn t5_a_batch_that_fills_a_tavor_ring_ends_in_an_empty_link() {
    let mut pair = Card::new(Family::Tavor, 16).rc(1, 3);
    let links = |pair: &Pair| [0, 1, 2].map(|slot| words(pair.send_slot(slot), 2)[1]);
    (0..3).for_each(|_| push(&mut pair.send.abortable_batch(), SEND, |_| Ok(())).unwrap());
    assert_eq!(links(&pair)[2], 0, "the card reaches the batch only by this link");
    pair.send.abortable_batch::<Any, Rc>().commit();
    assert_eq!(links(&pair), [1, 1, 0]);
}

#[test]
fn empty_entries_are_left_out_and_a_send_of_two_gibibytes_counts_as_zero() {
    let list = [Sge { length: 0, ..ENTRY }, ENTRY, Sge { length: 1 << 31, ..ENTRY }];
    for family in FAMILIES {
        let mut card = Card::new(family, 16);
        let wanted =
            Capacity { sends: 1, receives: 1, send_entries: 3, receive_entries: 3, inline: 0 };
        let mut pair = card.pair(1, Transport::Rc, wanted);
        let read = Operation::Read(Remote { address: 0, key: 0 });
        pair.post((read, 0, 0), |wqe| wqe.gather(&list[..])).unwrap();
        let expected = [DATA, [0, DATA[1], DATA[2], DATA[3]]].concat();
        assert_eq!((pair.units(0), &words(pair.send_slot(0), 16)[8..]), (4, &expected[..]));

        card.complete(&pair, true, 0);
        card.poll();
        let add = Operation::FetchAdd { remote: Remote { address: 0, key: 0 }, add: 1 };
        pair.post((add, 0, 0), |wqe| wqe.gather(&list[..2])).unwrap();
        assert_eq!((pair.units(1), &words(pair.send_slot(1), 16)[12..]), (4, &DATA[..]), "X8");

        let too_long = [Sge { length: 1 << 31 | 1, ..ENTRY }];
        assert_eq!(
            pair.receive.post::<Any>(0, &too_long[..]),
            Err(PostError::EntryTooLong { length: 1 << 31 | 1 })
        );
        pair.receive.post::<Any>(0, &list[..]).unwrap();
        let wqe = words(pair.receive.posted(0).unwrap().1, 16);
        let list = &wqe[if family == Family::ConnectX { 0 } else { 4 }..];
        assert_eq!(list[..8], [DATA, [1 << 31, DATA[1], DATA[2], DATA[3]]].concat());
        assert!(family == Family::Tavor || list[8..10] == [0, 0x100], "C6");
    }
}

#[test]
fn long_lists_are_rung_in_parts() {
    let mut card = Card::new(Family::Tavor, 16);
    let mut pair = card.rc(5, 600);
    let mut batch = pair.receive.batch::<Any>();
    for doorbell in [[2, 0x500], [256 * 64 + 2, 0x500]] {
        (0..256).for_each(|_| batch.push(0, &[ENTRY][..]).unwrap());
        assert_eq!(card.register(0x18, 2), doorbell, "T3");
    }
    drop(batch);
    assert_eq!(card.register(0x18, 2), [256 * 64 + 2, 0x500], "T4");

    let mut card = Card::new(Family::Arbel, 16);
    let mut pair = card.rc(5, 512);
    let mut batch = pair.send.batch();
    (0..300).for_each(|_| push(&mut batch, SEND, |_| Ok(())).unwrap());
    batch.commit();
    assert_eq!(card.register(0x10, 2), [45 << 24 | 255 << 8 | 0x0a, 0x501], "A3");
}

#[test]
fn c6_a_short_list_is_ended_where_a_longer_one_was() {
    for (family, start) in [(Family::Arbel, 4), (Family::ConnectX, 0)] {
        let mut card = Card::new(family, 16);
        let wanted = Capacity { receives: 1, receive_entries: 3, ..Default::default() };
        let mut pair = card.pair(1, Transport::Rc, wanted);
        for (counter, entries) in (0..).zip([3, 1, 2, 0]) {
            pair.receive.post::<Any>(0, &[ENTRY; 3][..entries]).unwrap();
            let wqe = words(pair.receive.posted(0).unwrap().1, 16);
            assert!(entries == 3 || wqe[start + 4 * entries..][..2] == [0, 0x100], "{wqe:x?}");
            card.complete(&pair, false, counter);
            card.poll();
        }
    }
}

#[test]
fn the_card_cannot_reach_an_abortable_batch_before_it_is_committed() {
    for family in FAMILIES {
        let mut card = Card::new(family, 16);
        let mut pair = card.rc(5, 8);
        pair.post_send(0).unwrap();
        let is_handed_over = |pair: &Pair| match family {
            Family::ConnectX => words(pair.send_slot(1), 1)[0] >> 31 == 0,
            _ => words(pair.send_slot(0), 2)[1] != 0,
        };
        for length in [0, 3, 2] {
            for _ in 0..length {
                push(&mut pair.send.abortable_batch(), SEND, |_| Ok(())).unwrap();
                assert!(!is_handed_over(&pair), "{family:?}");
            }
            if length == 3 {
                pair.send.abort();
            }
            pair.send.abortable_batch::<Any, Rc>().commit();
            assert_eq!(is_handed_over(&pair), length == 2, "{family:?}");
        }
        assert_eq!(pair.send.count(), 3);
    }
}
