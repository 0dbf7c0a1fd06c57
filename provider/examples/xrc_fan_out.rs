//! One XRC connection reaches three processes, each with receives of its own.
//!
//! The program starts copies of itself as the workers, and hears from them through a pipe.

use std::io::{Read, Write, stdout};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use gilboa::{Completion, Device, Options, Request, Result, SrqNumber};

const WORKERS: u32 = 3;
const PATIENCE: Duration = Duration::from_secs(30);

fn worker(domain_file: &str) -> Result<()> {
    let device = Device::open_first()?;
    let (mut cq, mut pool) = (device.completion_queue(4)?, device.pool(1, 256)?);
    let mut receiver = device.xrc_domain(domain_file)?.receiver(&mut cq, &Options::new())?;
    receiver.post(pool.take()?)?;
    stdout().write_all(&receiver.number().to_bytes())?;
    stdout().flush()?;

    if let Completion::Received(message) = cq.wait(PATIENCE)?.ok()? {
        stdout().write_all(message.bytes())?;
    }
    Ok(())
}

fn main() -> Result<()> {
    if let Some(domain_file) = env::args().nth(1) {
        return worker(&domain_file);
    }
    let domain_file = env::temp_dir().join(format!("xrc-fan-out-{}", std::process::id()));
    let (device, options) = (Device::open_first()?, Options::new());
    let mut cq = device.completion_queue(16)?;

    // On a cluster the sender is on another node, and the two endpoints travel as bytes.
    let target = device.xrc_domain(&domain_file)?.target(&options)?;
    let qp = device.xrc_sender(&mut cq, &options)?;
    target.connect(&qp.endpoint())?;
    let mut sender = qp.connect(&target.endpoint())?;

    let mut workers = Vec::new();
    for rank in 0..WORKERS {
        let mut worker =
            Command::new(env::current_exe()?).arg(&domain_file).stdout(Stdio::piped()).spawn()?;
        let mut number = [0; 4];
        worker.stdout.as_mut().expect("a pipe").read_exact(&mut number)?;
        let text = format!("work for rank {rank}");
        sender.post_to(&SrqNumber::from_bytes(&number)?, Request::send(&text).tagged(rank))?;
        workers.push(worker);
    }
    for worker in workers {
        cq.wait(PATIENCE)?.ok()?;
        println!("a worker got: {}", String::from_utf8_lossy(&worker.wait_with_output()?.stdout));
    }
    Ok(fs::remove_file(domain_file)?)
}
