//! Futures: each request is awaited by itself, and any of them may be dropped or forgotten.

use std::pin::pin;
use std::task::{Context, Waker};

use gilboa::{Access, Request, Status};
use gilboa_tests::FAMILIES;
use tokio::time::timeout;

use super::*;

#[test]
fn tasks_on_several_threads_each_get_their_own_buffer_back() {
    on(&FAMILIES, || {
        let cards = devices();
        let [_server, client] = connections(&cards, &Options::new().sends(4));
        let table = cards[0].register(Vec::from_iter(0..=255u8), Access::READ).unwrap();
        let (remote, mut pool) = (table.remote().unwrap(), cards[1].pool(24, 8).unwrap());
        let read = move |client: Connection, mut buffer: Buffer, task: u8| async move {
            let place = buffer.as_ptr().addr();
            for at in task * 10..task * 10 + 10 {
                buffer = client
                    .post(Request::read(buffer, &remote.at(at.into())))
                    .unwrap()
                    .await
                    .unwrap();
                assert_eq!((buffer[0], buffer.as_ptr().addr()), (at, place));
            }
        };
        thread::scope(|scope| {
            for first in [0, 12] {
                let tasks = [(); 12].map(|()| (client.clone(), pool.take().unwrap()));
                scope.spawn(move || {
                    runtime().block_on(async {
                        let all = (first..).zip(tasks).map(|(task, it)| read(it.0, it.1, task));
                        tokio::task::JoinSet::from_iter(all).join_all().await;
                    });
                });
            }
        });
        assert_eq!(free(&mut pool), 24);
    });
}

#[test]
fn dropped_and_forgotten_requests_go_on_and_lose_no_buffer() {
    on(&["tavor", "connectx3"], || {
        let cards = devices();
        let [server, client] = connections(&cards, &Options::new().sends(2));
        let [mut landing, mut pool] = cards.each_ref().map(|card| card.pool(16, 8).unwrap());
        let mut buffer = |byte| pool.take().map(|mut it| (it.set(&[byte]), it).1).unwrap();
        runtime().block_on(async {
            let idle = &mut Context::from_waker(Waker::noop());
            for count in 0..12 {
                let mut send = Box::pin(client.post(Request::send(buffer(count))).unwrap());
                assert!(count % 4 < 2 || send.as_mut().poll(idle).is_pending());
                if count % 2 == 1 {
                    std::mem::forget(send);
                }
            }
            let mut receive = Box::pin(server.receive());
            assert!(receive.as_mut().poll(idle).is_pending());
            std::mem::forget(receive);
            assert!(timeout(Duration::from_millis(1), server.receive()).await.is_err());
            assert!(
                client.post(Request::send(&[0; 999])).is_err(),
                "refused at once, queued or not"
            );
            let last = client.post(Request::send((buffer(12), buffer(13)))).unwrap();
            for count in 0..13 {
                server.post_receive(landing.take().unwrap()).unwrap();
                assert_eq!(server.receive().await.unwrap().bytes()[0], count);
            }
            let (header, payload) = last.await.unwrap();
            assert_eq!((header[0], payload[0]), (12, 13));
        });
        assert_eq!(free(&mut pool), 10);
        drop(client);
        gilboa_tests::simulator::eventually("all are back", || free(&mut pool) == 16);
    });
}

#[test]
fn next_works_after_one_was_forgotten_and_in_a_second_runtime() {
    on(&["connectx3"], || {
        let [mut a, mut b] = nodes();
        let [mut near, mut far] = connect::<Rc>(&mut a, &mut b, &Options::new());
        for tag in 0..2 {
            runtime().block_on(async {
                let mut next = Box::pin(b.cq.next());
                assert!(timeout(Duration::from_millis(1), &mut next).await.is_err());
                std::mem::forget(next);
                far.receiver.post_empty(tag).unwrap();
                let send = async { near.sender.post(Request::send(())).unwrap() };
                let (next, ()) = tokio::join!(biased; timeout(PATIENCE, b.cq.next()), send);
                assert!(
                    matches!(next.unwrap().unwrap(), Completion::Received(it) if it.tag == tag)
                );
            });
        }
    });
}

#[test]
fn a_launchers_queue_pair_becomes_a_connection_that_any_executor_can_await() {
    struct Unpark(thread::Thread);

    impl std::task::Wake for Unpark {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.unpark();
        }
    }

    on(&["connectx3"], || {
        let [mut a, mut b] = nodes();
        let [mut near, mut far] = connect::<Rc>(&mut a, &mut b, &Options::new());
        far.receiver.post(b.buffer(b"")).unwrap();
        let connection = Connection::new(b.cq, far.sender, far.receiver).unwrap();
        let waker = Waker::from(std::sync::Arc::new(Unpark(thread::current())));
        let (mut receive, context) = (pin!(connection.receive()), &mut Context::from_waker(&waker));
        assert!(receive.as_mut().poll(context).is_pending());
        near.sender.post(Request::send("hello")).unwrap();
        thread::park();
        assert_eq!(runtime().block_on(receive).unwrap().bytes(), b"hello");
        assert_eq!(connection.receive().wait(Duration::ZERO).unwrap_err().status, Status::TimedOut);
        assert_eq!((connection.peer_address(), connection.private_data()), (None, &[][..]));

        let _neighbour = a.device.queue_pair::<Rc>(&mut a.cq, &Options::new()).unwrap();
        let error = Connection::new(a.cq, near.sender, near.receiver).unwrap_err();
        assert!(error.to_string().ends_with("and nothing else"), "{error}");
    });
}

#[test]
fn a_waker_that_panics_leaves_the_device_serving_the_others() {
    struct Panics(std::sync::mpsc::Sender<()>);

    impl std::task::Wake for Panics {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.send(()).unwrap();
            std::panic::resume_unwind(Box::new(()));
        }
    }

    on(&["connectx3"], || {
        let [mut a, mut b] = nodes();
        let [mut near, mut far] = connect::<Rc>(&mut a, &mut b, &Options::new());
        let (called, calls) = std::sync::mpsc::channel();
        let waker = Waker::from(std::sync::Arc::new(Panics(called)));
        // Only the device's thread wakes a future that no runtime runs.
        for _ in 0..2 {
            far.receiver.post(b.buffer(b"")).unwrap();
            let (mut next, context) = (pin!(b.cq.next()), &mut Context::from_waker(&waker));
            assert!(next.as_mut().poll(context).is_pending());
            near.sender.post(Request::send("hello")).unwrap();
            calls.recv_timeout(PATIENCE).unwrap();
            assert!(next.poll(context).is_ready());
        }
        let listener = a.device.listen(SERVER).unwrap();
        for _ in 0..2 {
            let (mut next, context) = (pin!(listener.next()), &mut Context::from_waker(&waker));
            assert!(next.as_mut().poll(context).is_pending());
            thread::scope(|scope| {
                scope.spawn(|| b.device.connect(SERVER, &[], &Options::new()).wait(PATIENCE).err());
                calls.recv_timeout(PATIENCE).unwrap();
                assert!(next.poll(context).is_ready());
            });
        }
    });
}

#[test]
fn buffers_of_dropped_requests_come_back_though_nothing_waits() {
    on(&["connectx3"], || {
        let cards = devices();
        let [_server, client] = connections(&cards, &Options::new());
        let memory = cards[0].share(8, Access::WRITE).unwrap();
        let mut pool = cards[1].pool(1, 8).unwrap();
        for _ in 0..3 {
            drop(client.post(Request::write(pool.take().unwrap(), &memory.remote())).unwrap());
            gilboa_tests::simulator::eventually("it is back", || free(&mut pool) == 1);
        }
    });
}

#[test]
fn requests_that_wait_for_room_outlive_their_runtime() {
    on(&["connectx3"], || {
        let cards = devices();
        let [_server, client] = connections(&cards, &Options::new().sends(1));
        let memory = cards[0].share(8, Access::WRITE).unwrap();
        let post = |it: u64| client.post(Request::write(&it.to_ne_bytes(), &memory.remote()));
        let _kept = runtime().block_on(async { Vec::from_iter((1..=99).map(post)) });
        gilboa_tests::simulator::eventually("the last lands", || memory.read_u64(0) == 99);
    });
}

#[test]
fn a_handshake_that_is_given_up_ends_for_both_though_its_receiver_lives() {
    on(&["connectx3"], || {
        let ([mut a, mut b], options) = (nodes(), Options::new());
        let listener = a.device.listen(SERVER).unwrap();
        let (qp, mut receiver) = b.device.queue_pair::<Rc>(&mut b.cq, &options).unwrap();
        receiver.post(b.buffer(b"")).unwrap();
        let incoming = runtime().block_on(async {
            tokio::select! {
                incoming = listener.next() => incoming.unwrap(),
                outcome = qp.connect_to(SERVER, &[]) => panic!("{outcome:?}"),
            }
        });
        assert!(b.failure().buffer.is_some());

        let (qp, mut receiver) = a.device.queue_pair::<Rc>(&mut a.cq, &options).unwrap();
        receiver.post(a.buffer(b"")).unwrap();
        let error = qp.accept(incoming, &[]).wait(PATIENCE).unwrap_err();
        assert_ne!(error.errno(), libc::ETIMEDOUT, "{error}");
        assert!(a.failure().buffer.is_some());
    });
}
