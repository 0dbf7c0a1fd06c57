//! A datagram RPC server that works in batches, and four clients.
//!
//! The server takes all waiting requests at once, turns each into its reply in the same buffer, and
//! rings once for all of them. The buffers go back to the receive queue as the replies complete.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use gilboa::{Completion, Device, Endpoint, Options, Request, Result, transport::Ud};

const CLIENTS: usize = 4;
const CALLS: u64 = 100;
/// Datagrams that find no receive are lost, so a client keeps only this many calls open.
const WINDOW: u64 = 4;
const PATIENCE: Duration = Duration::from_secs(30);

fn serve(device: &Device, announce: &mpsc::Sender<Endpoint<Ud>>) -> Result<()> {
    let (mut cq, mut pool) = (device.completion_queue(256)?, device.pool(64, 128)?);
    let (qp, mut receiver) = device.queue_pair::<Ud>(&mut cq, &Options::new())?;
    receiver.post_all(std::iter::from_fn(|| pool.take().ok()))?;
    let endpoint = qp.endpoint();
    let mut sender = qp.start()?;
    announce.send(endpoint).expect("the main thread");

    let (mut ready, mut answered) = (Vec::with_capacity(64), 0);
    while answered < CLIENTS as u64 * CALLS {
        ready.push(cq.wait(PATIENCE)?);
        cq.drain(63, |completion| ready.push(completion));
        sender.batch(|replies| {
            ready.drain(..).try_for_each(|completion| -> Result<()> {
                match completion {
                    Completion::Received(call) => {
                        let to = replies.reply_to(&call.source())?;
                        let Some(mut buffer) = call.buffer else { return Ok(()) };
                        buffer.make_ascii_uppercase();
                        replies.push_to(&to, Request::send(buffer))?;
                    }
                    Completion::Done(reply) => {
                        answered += 1;
                        receiver.post_all(reply.buffer)?;
                    }
                    Completion::Failed(failure) => return Err(failure.into()),
                }
                Ok(())
            })
        })?;
    }
    Ok(())
}

fn call(device: &Device, server: &Endpoint<Ud>) -> Result<()> {
    let (mut cq, mut pool) = (device.completion_queue(16)?, device.pool(WINDOW as usize, 128)?);
    let (qp, mut receiver) = device.queue_pair::<Ud>(&mut cq, &Options::new())?;
    receiver.post_all(std::iter::from_fn(|| pool.take().ok()))?;
    let mut sender = qp.start()?;
    let server = sender.destination(server)?;

    for step in 0..CALLS + WINDOW {
        if step >= WINDOW
            && let Completion::Received(reply) = cq.wait(PATIENCE)?.ok()?
        {
            assert_eq!(reply.bytes(), format!("CALL {}", step - WINDOW).as_bytes());
            receiver.post_all(reply.buffer)?;
        }
        if step < CALLS {
            sender.post_to(&server, Request::send(&format!("call {step}")))?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let device = &Device::open_first()?;
    let (announce, announced) = mpsc::channel();
    thread::scope(|scope| {
        let mut threads = vec![scope.spawn(move || serve(device, &announce))];
        if let Ok(server) = announced.recv() {
            threads.extend((0..CLIENTS).map(|_| scope.spawn(move || call(device, &server))));
        }
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread"))
    })?;
    println!("{} calls answered", CLIENTS as u64 * CALLS);
    Ok(())
}
