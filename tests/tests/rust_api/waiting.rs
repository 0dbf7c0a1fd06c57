//! Waits end: with a completion, with the time, or with the card.

use std::os::fd::{AsFd, AsRawFd};
use std::thread;

use gilboa::{Access, Event, Request, Status};
use gilboa_tests::FAMILIES;
use gilboa_tests::simulator::inject;

use super::*;

fn is_readable(cq: &CompletionQueue) -> bool {
    let mut fd = libc::pollfd { fd: cq.as_fd().as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: the one entry outlives the call.
    unsafe { libc::poll(&raw mut fd, 1, 0) == 1 }
}

#[test]
fn a_wait_for_a_plain_write_times_out_and_says_why() {
    on(&FAMILIES, || {
        let [mut a, mut b] = nodes();
        let [mut near, _far] = connect::<Rc>(&mut a, &mut b, &Options::new());
        let memory = b.device.share(8, Access::WRITE).unwrap();
        near.sender.post(Request::write(&[1], &memory.remote())).unwrap();
        let error = b.cq.wait(Duration::from_millis(20)).unwrap_err();
        assert_eq!(error.errno(), libc::ETIMEDOUT);
        assert!(
            error.to_string().contains("within 20ms (a plain RDMA write completes nothing"),
            "{error}"
        );
    });
}

#[test]
fn the_descriptor_wakes_an_event_loop_every_time_or_only_when_solicited() {
    on(&FAMILIES, || {
        let [mut a, mut b] = nodes();
        let [mut near, mut far] = connect::<Rc>(&mut a, &mut b, &Options::new());
        // More events than the sequence number has values (C17).
        for round in 0..12 {
            let picky = round >= 6;
            b.cq.wake_only_if_solicited(picky);
            (0..2).for_each(|tag| far.receiver.post_empty(tag).unwrap());
            assert!(b.cq.poll_or_arm().unwrap().is_none() && !is_readable(&b.cq));
            near.sender.post(Request::send(())).unwrap();
            assert_eq!(is_readable(&b.cq), !picky);
            near.sender.post(Request::send(()).solicited()).unwrap();
            assert!(is_readable(&b.cq));
            assert_eq!(b.cq.drain(9, drop), 2);
        }
    });
}

#[test]
fn a_queue_is_resized_with_its_completions_and_an_overrun_ends_the_wait() {
    on(&FAMILIES, || {
        let [mut a, mut b] = nodes();
        b.cq.resize(3).unwrap();
        let [mut near, mut far] = connect::<Rc>(&mut a, &mut b, &Options::new());
        (0..40).for_each(|tag| far.receiver.post_empty(tag).unwrap());
        let mut send =
            |count| (0..count).for_each(|_| near.sender.post(Request::send(())).unwrap());
        send(3);
        assert_eq!(b.cq.resize(1).unwrap_err().errno(), libc::EINVAL);
        b.cq.resize(7).unwrap();
        send(3);
        assert_eq!([(); 6].map(|()| b.message().tag), [0, 1, 2, 3, 4, 5]);
        send(20);
        let error = std::iter::repeat_with(|| b.cq.wait(PATIENCE)).find_map(Result::err).unwrap();
        assert_eq!(error.to_string(), "the completion queue has overrun its 7 entries");
    });
}

#[test]
fn a_peer_without_a_receive_and_one_that_is_gone_are_told_apart() {
    on(&FAMILIES, || {
        for (peer_stays, status) in [(true, Status::ReceiverNotReady), (false, Status::NoAnswer)] {
            let [mut a, mut b] = nodes();
            let [mut near, far] = connect::<Rc>(&mut a, &mut b, &Options::new().rnr_retries(1));
            let _far = peer_stays.then_some(far);
            near.sender.post(Request::send(())).unwrap();
            assert_eq!(a.failure().status, status);
        }
    });
}

#[test]
fn a_link_that_goes_down_is_an_event_and_its_port_is_passed_over() {
    on(&["connectx3"], || {
        let [mut a, _] = nodes();
        inject("link-down=mlx4_0:1");
        assert_eq!(a.device.next_event(PATIENCE).unwrap(), Some(Event::PortDown(1)));
        let error = a.device.queue_pair::<Rc>(&mut a.cq, &Options::new().port(1)).unwrap_err();
        assert!(error.to_string().starts_with("port 1 of mlx4_0 is inactive"), "{error}");
        let (qp, _) = a.device.queue_pair::<Rc>(&mut a.cq, &Options::new()).unwrap();
        let lid = a.device.ports().unwrap()[1].lid;
        assert!(format!("{:?}", qp.endpoint()).contains(&format!("at LID {lid},")));
    });
}

fn every_wait_ends_in_an_error_after(fault: &str) {
    let [mut a, mut b] = nodes();
    let _ends = connect::<Rc>(&mut a, &mut b, &Options::new());
    let mut idle = a.device.completion_queue(1).unwrap();
    thread::scope(|scope| {
        let waits =
            [&mut a.cq, &mut idle].map(|cq| scope.spawn(|| cq.wait(PATIENCE).unwrap_err().errno()));
        thread::sleep(Duration::from_millis(30));
        inject(&format!("{fault}={}", a.device.name()));
        assert_eq!(waits.map(|wait| wait.join().unwrap()), [libc::EIO; 2]);
    });
    assert_eq!(a.device.next_event(PATIENCE).unwrap(), Some(Event::DeviceFailed));
    assert_eq!(a.device.next_event(PATIENCE).unwrap_err().errno(), libc::EIO);
}

#[test]
fn a_fatal_error_ends_every_wait() {
    on(&FAMILIES, || every_wait_ends_in_an_error_after("fatal"));
}

#[test]
fn removing_a_connectx_ends_every_wait() {
    on(&["connectx3"], || every_wait_ends_in_an_error_after("remove"));
}

#[test]
fn errors_give_the_numbers() {
    passes_under(&["--sim", "connectx3", "--memlock", "2000000"], || {
        let [mut a, mut b] = nodes();
        let text = |error: gilboa::Error| error.to_string();
        let error = text(a.device.pool(1024, 4096).unwrap_err());
        assert!(error.contains("pin 4194304 bytes") && error.contains("ulimit -l"), "{error}");
        let error =
            text(a.device.queue_pair::<Rc>(&mut a.cq, &Options::new().inline(1000)).unwrap_err());
        assert!(error.starts_with("1000 inline bytes: the limit is"), "{error}");
        assert!(
            text(a.device.queue_pair::<Rc>(&mut b.cq, &Options::new()).unwrap_err())
                .contains("another opening")
        );
        assert!(text(Device::open("mlx5_0").unwrap_err()).contains(r#"only ["mlx4_0", "mlx4_1"]"#));
        assert!(text(a.device.pool(usize::MAX, 64).unwrap_err()).contains("no pool of"));
        let [mut near, _far] = connect::<Rc>(&mut a, &mut b, &Options::new());
        assert_eq!(near.sender.inline_capacity(), 88);
        let refused = near.sender.post(Request::send(&[0; 89])).unwrap_err();
        assert_eq!(refused.to_string(), "the request has 89 inline bytes, and at most 88 fit");
    });
}
