//! Every transport and operation moves the right bytes.

use gilboa::family::{Arbel, ConnectX, Select, Tavor};
use gilboa::transport::{Uc, Ud};
use gilboa::{
    Access, Endpoint, Event, Family, RemoteRegion, Request, SrqNumber, Status, XrcTarget, raw,
};
use gilboa_tests::{CARDS, FAMILIES};

use super::*;

fn every_rc_operation(options: &Options) {
    let [mut a, mut b] = nodes();
    let [End { mut sender, .. }, End { mut receiver, .. }] = connect::<Rc>(&mut a, &mut b, options);
    let mut memory = b.device.share(100, Access::READ | Access::WRITE | Access::ATOMIC).unwrap();
    let remote = RemoteRegion::from_bytes(&memory.remote().to_bytes()).unwrap();
    receiver.post_all([b.buffer(b""), b.buffer(b"stale")]).unwrap();
    receiver.post_empty(44).unwrap();

    sender.post(Request::send(a.buffer(b"by buffer")).immediate(0x0102_0304).tagged(7)).unwrap();
    let (message, done) = (b.message(), a.done());
    assert_eq!(
        (message.bytes(), message.immediate, message.written),
        (&b"by buffer"[..], Some(0x0102_0304), false)
    );
    assert_eq!(
        (done.tag, &done.buffer.unwrap()[..], done.qp_number),
        (7, &b"by buffer"[..], sender.qp_number())
    );

    sender.post(Request::write(&[9; 57], &remote.at(3)).immediate(5)).unwrap();
    let message = b.message();
    assert_eq!(
        (message.bytes().len(), message.length, message.immediate, message.written),
        (0, 57, Some(5), true)
    );
    let mut bytes = [1; 61];
    memory.read(0, &mut bytes);
    assert_eq!(bytes[..], [&[0; 3][..], &[9; 57], &[0]].concat());

    sender.post(Request::send(())).unwrap();
    let message = b.message();
    assert_eq!((message.tag, message.length, message.immediate), (44, 0, None));

    memory.write(64, &40u64.to_ne_bytes());
    memory.write(75, b"read from afar");
    let counter = remote.at(64);
    sender.post(Request::fetch_add(a.buffer(b""), &counter, 2)).unwrap();
    sender.post(Request::compare_swap(a.buffer(b""), &counter, 1, 2)).unwrap();
    sender.post(Request::compare_swap(a.buffer(b""), &counter, 42, 99).fenced()).unwrap();
    sender.post(Request::read(a.buffer(&[0; 14]), &remote.at(75))).unwrap();
    for old in [40u64, 42, 42] {
        assert_eq!(a.done().buffer.unwrap()[..], old.to_ne_bytes());
    }
    assert_eq!((&a.done().buffer.unwrap()[..], memory.read_u64(64)), (&b"read from afar"[..], 99));
    assert!(a.cq.poll().is_none() && b.cq.poll().is_none());
}

#[test]
fn rc_carries_every_operation() {
    on(&CARDS, || every_rc_operation(&Options::new()));
    on(&["connectx3-roce"], || every_rc_operation(&Options::new().port(2)));
    on_strict(&FAMILIES, || {
        every_rc_operation(&Options::new().port(2).gid_index(0).service_level(3))
    });
}

#[test]
fn uc_sends_and_writes() {
    on(&FAMILIES, || {
        let [mut a, mut b] = nodes();
        let [End { mut sender, .. }, End { mut receiver, .. }] =
            connect::<Uc>(&mut a, &mut b, &Options::new());
        let memory = b.device.share(8, Access::WRITE).unwrap();
        receiver.post(b.buffer(b"")).unwrap();
        sender.post(Request::write(&77u64.to_ne_bytes(), &memory.remote())).unwrap();
        sender.post(Request::send("after")).unwrap();
        assert_eq!((b.message().bytes(), memory.read_u64(0)), (&b"after"[..], 77));
    });
}

#[test]
fn a_datagram_can_be_answered_in_its_own_buffer() {
    on(&["tavor", "arbel", "connectx3", "connectx3-roce"], || {
        for options in [Options::new(), Options::new().port(2).gid_index(0)] {
            let [mut a, mut b] = nodes();
            let (client, mut answers) = a.device.queue_pair::<Ud>(&mut a.cq, &options).unwrap();
            let mut calls = b.device.shared_receiver(&options).unwrap();
            let server = calls.queue_pair::<Ud>(&mut b.cq, &options).unwrap();
            let address = Endpoint::from_bytes(&server.endpoint().to_bytes()).unwrap();
            let (mut client, mut server) = (client.start().unwrap(), server.start().unwrap());
            answers.post(a.buffer(b"")).unwrap();
            calls.post(b.buffer(b"")).unwrap();

            client.post_to(&client.destination(&address).unwrap(), Request::send("ping")).unwrap();
            let call = b.message();
            assert_eq!(
                (call.bytes(), call.length, call.source().qp_number),
                (&b"ping"[..], 4, client.qp_number())
            );
            let (to, mut buffer) = (server.reply_to(&call.source()).unwrap(), call.buffer.unwrap());
            buffer[1] = b'o';
            server.post_to(&to, Request::send(buffer)).unwrap();
            assert_eq!(a.message().bytes(), b"pong");
        }
    });
}

#[test]
fn xrc_reaches_each_receiver_by_its_number_and_a_target_outlives_its_creator() {
    on(&["connectx2", "connectx3"], || {
        let ([mut a, mut b], [_, mut c]) = (nodes(), nodes());
        let (file, options) = (tempfile::NamedTempFile::new().unwrap(), Options::new());
        let domains = [&b, &c].map(|node| node.device.xrc_domain(&file).unwrap());
        let mut first = domains[0].receiver(&mut b.cq, &options).unwrap();
        let mut second = domains[1].receiver(&mut c.cq, &options).unwrap();
        let (target, qp) = (
            domains[0].target(&options).unwrap(),
            a.device.xrc_sender(&mut a.cq, &options).unwrap(),
        );
        target.connect(&qp.endpoint()).unwrap();
        let mut sender = qp.connect(&target.endpoint()).unwrap();
        let _shared = domains[1].open_target(&target.endpoint()).unwrap();
        let error = Endpoint::<Rc>::from_bytes(&target.endpoint().to_bytes()).unwrap_err();
        assert_eq!(error.to_string(), "this endpoint is of an XRC target, not of an RC queue pair");
        drop(target);

        first.post(b.buffer(b"")).unwrap();
        second.post(c.buffer(b"")).unwrap();
        let memory = c.device.share(8, Access::ATOMIC).unwrap();
        let numbers = [first.number(), SrqNumber::from_bytes(&second.number().to_bytes()).unwrap()];
        sender
            .post_to(&numbers[1], Request::fetch_add(a.buffer(b""), &memory.remote(), 6))
            .unwrap();
        sender.post_to(&numbers[1], Request::send("second")).unwrap();
        sender.post_to(&numbers[0], Request::send("first")).unwrap();
        assert_eq!((b.message().bytes(), c.message().bytes()), (&b"first"[..], &b"second"[..]));
        assert_eq!(memory.read_u64(0), 6);
    });
    on(&["arbel"], || {
        let [a, _] = nodes();
        assert_eq!(
            a.device.xrc_domain("/nonexistent/domain").unwrap_err().errno(),
            libc::EOPNOTSUPP
        );
        assert!(
            Endpoint::<XrcTarget>::from_bytes(&[0; 39])
                .unwrap_err()
                .to_string()
                .contains("40 bytes, not 39")
        );
    });
}

#[test]
fn an_srq_serves_several_queue_pairs_and_warns_when_it_runs_low() {
    on(&FAMILIES, || {
        let ([mut a, mut b], options) = (nodes(), Options::new());
        let mut other_cq = b.device.completion_queue(64).unwrap();
        let mut shared = b.device.shared_receiver(&options.clone().receives(4)).unwrap();
        let servers = [
            shared.queue_pair::<Rc>(&mut b.cq, &options),
            shared.queue_pair((&mut b.cq, &mut other_cq), &options),
        ];
        let mut pairs = servers.map(|server| {
            let (server, client) =
                (server.unwrap(), a.device.queue_pair::<Rc>(&mut a.cq, &options).unwrap().0);
            let (server_end, client_end) = (server.endpoint(), client.endpoint());
            (client.connect(&server_end).unwrap(), server.connect(&client_end).unwrap())
        });
        shared.post_all((0..4).map(|_| b.pool.take().unwrap())).unwrap();
        for round in 0..30u8 {
            pairs.iter_mut().for_each(|(client, _)| client.post(Request::send(&[round])).unwrap());
            for (cq, (_, server)) in [&mut b.cq, &mut other_cq].into_iter().zip(&pairs).rev() {
                let Completion::Received(message) = cq.wait(PATIENCE).unwrap() else { panic!() };
                assert_eq!(
                    (message.bytes(), message.qp_number),
                    (&[round][..], server.qp_number())
                );
                shared.post_all(message.buffer).unwrap();
            }
        }
        assert_eq!(b.device.next_event(Duration::ZERO).unwrap(), None);
        shared.warn_below(3).unwrap();
        (0..3).for_each(|_| pairs[0].0.post(Request::send(())).unwrap());
        assert_eq!(b.device.next_event(PATIENCE).unwrap(), Some(Event::SrqLow(shared.number())));
    });
}

#[test]
fn a_window_opens_part_of_a_region_until_either_end_closes_it() {
    on(&["connectx3"], || {
        let [mut a, mut b] = nodes();
        let [mut guest, mut host] = connect::<Rc>(&mut a, &mut b, &Options::new());
        let memory = b.device.share(64, Access::NONE).unwrap();
        let mut window = memory.window().unwrap();
        let (bind, remote) = window.bind(8..16, Access::WRITE).unwrap();
        host.sender.post(bind.tagged(1)).unwrap();
        host.receiver.post_empty(0).unwrap();
        assert_eq!(b.done().tag, 1);
        guest.sender.post(Request::write(&5u64.to_ne_bytes(), &remote)).unwrap();
        guest.sender.post(Request::send_and_invalidate((), &remote)).unwrap();
        assert!(b.message().invalidated);
        assert_eq!(memory.read_u64(8), 5);

        let (bind, again) = window.bind(0..8, Access::WRITE).unwrap();
        host.sender.post(bind).unwrap();
        host.sender.post(window.invalidate().tagged(2)).unwrap();
        assert_eq!(b.done().tag, 2);
        guest.sender.post(Request::write(&[1], &again)).unwrap();
        assert_eq!((a.failure().status, memory.read_u64(0)), (Status::RemoteAccess, 0));
        assert_eq!(
            b.device.next_event(PATIENCE).unwrap(),
            Some(Event::QueuePairFailed(host.sender.qp_number()))
        );
    });
}

#[test]
fn raw_lists_gather_and_scatter_the_programs_own_memory() {
    on(&FAMILIES, || {
        let [mut a, mut b] = nodes();
        let [mut near, mut far] = connect::<Rc>(&mut a, &mut b, &Options::new().entries(2));
        let (source, mut sink) = (*b"0123456789", [b'.'; 10]);
        let (from, to) = (source.as_ptr(), sink.as_mut_ptr());
        // SAFETY: both arrays outlive the regions, and are left alone until the completions.
        unsafe {
            let sent = raw::Region::read_only(&a.device, from, 10, Access::NONE).unwrap();
            let received = raw::Region::new(&b.device, to, 10, Access::NONE).unwrap();
            far.receiver
                .post_raw(raw::List::new(&[received.entry(to, 1), received.entry(to.add(5), 5)]), 3)
                .unwrap();
            let list = [sent.entry(from.add(7), 3), sent.entry(from, 2)];
            near.sender.post(Request::send(raw::List::new(&list)).tagged(4)).unwrap();
            assert_eq!((b.message().tag, a.done().tag), (3, 4));
        }
        assert_eq!(&sink, b"7....8901.");
    });
}

#[test]
fn a_device_for_one_family_and_a_pool_in_huge_pages_work_alike() {
    fn loop_back<F: Select>(device: &Device) {
        let device = device.for_family::<F>().unwrap();
        let (mut cq, mut pool) =
            (device.completion_queue(8).unwrap(), device.huge_page_pool(2, 1 << 20).unwrap());
        let (qp, mut receiver) = device.queue_pair::<Rc>(&mut cq, &Options::new()).unwrap();
        let (endpoint, mut buffer) = (qp.endpoint(), pool.take().unwrap());
        buffer.fill(3);
        receiver.post(pool.take().unwrap()).unwrap();
        let mut sender = qp.connect(&endpoint).unwrap();
        sender.post(Request::send(buffer)).unwrap();
        let messages = [(); 2].map(|()| cq.wait(PATIENCE).unwrap());
        assert!(
            messages
                .iter()
                .any(|it| matches!(it, Completion::Received(it) if it.bytes() == vec![3; 1 << 20]))
        );
    }
    on(&FAMILIES, || {
        let device = Device::open_first().unwrap();
        assert_eq!(device.for_family::<Arbel>().is_ok(), device.family() == Family::Arbel);
        match device.family() {
            Family::Tavor => loop_back::<Tavor>(&device),
            Family::Arbel => loop_back::<Arbel>(&device),
            Family::ConnectX => loop_back::<ConnectX>(&device),
        }
    });
}
