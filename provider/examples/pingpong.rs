//! A thousand RC round trips between two threads: `cargo run -p gilboa --example pingpong`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use gilboa::{Completion, Device, Endpoint, Options, Request, Result, transport::Rc};

fn end(mut launcher: UnixStream, serves: bool) -> Result<()> {
    let device = Device::open_first()?;
    let (mut cq, mut pool) = (device.completion_queue(16)?, device.pool(1, 64)?);
    let (qp, mut receiver) = device.queue_pair::<Rc>(&mut cq, &Options::new())?;
    receiver.post(pool.take()?)?;

    let mut peer = [0; Endpoint::<Rc>::BYTES];
    launcher.write_all(&qp.endpoint().to_bytes())?;
    launcher.read_exact(&mut peer)?;
    let mut sender = qp.connect(&Endpoint::from_bytes(&peer)?)?;

    for round in 0..1000u32 {
        if serves {
            sender.post(Request::send(&round.to_be_bytes()))?;
        }
        let Completion::Received(message) = cq.wait(Duration::from_secs(10))?.ok()? else {
            continue;
        };
        assert_eq!(message.bytes(), round.to_be_bytes());
        receiver.post_all(message.buffer)?;
        if !serves {
            sender.post(Request::send(&round.to_be_bytes()))?;
        }
    }
    // Keep the queue pair until the other end is done too.
    Ok(launcher.write_all(&[0]).and_then(|()| launcher.read_exact(&mut [0]))?)
}

fn main() -> Result<()> {
    let (near, far) = UnixStream::pair()?;
    let other = std::thread::spawn(|| end(far, false));
    end(near, true)?;
    other.join().expect("the other end")?;
    println!("1000 round trips");
    Ok(())
}
