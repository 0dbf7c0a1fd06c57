//! An echo server and its client as two tasks on one thread. It needs `--features tokio`.

use std::time::Duration;

use gilboa::transport::Rc;
use gilboa::{Completion, CompletionQueue, Device, Options, Receiver, Request, Result, Sender};
use tokio::time::timeout;

/// Sends each message back in the buffer that it came in, until the task is dropped.
async fn echo(
    mut cq: CompletionQueue,
    mut sender: Sender<Rc>,
    mut receiver: Receiver,
) -> Result<()> {
    loop {
        match cq.next().await? {
            Completion::Received(message) => {
                message
                    .buffer
                    .into_iter()
                    .try_for_each(|buffer| sender.post(Request::send(buffer)))?;
            }
            Completion::Done(done) => receiver.post_all(done.buffer)?,
            Completion::Failed(failure) => return Err(failure.into()),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let (device, options) = (Device::open_first()?, Options::new());
    let mut pool = device.pool(3, 256)?;
    let (mut server_cq, mut cq) = (device.completion_queue(16)?, device.completion_queue(16)?);
    let (server, mut server_receiver) = device.queue_pair::<Rc>(&mut server_cq, &options)?;
    let (client, mut receiver) = device.queue_pair::<Rc>(&mut cq, &options)?;
    server_receiver.post_all([pool.take()?, pool.take()?])?;
    receiver.post(pool.take()?)?;

    let (server_end, client_end) = (server.endpoint(), client.endpoint());
    tokio::spawn(echo(server_cq, server.connect(&client_end)?, server_receiver));
    let mut sender = client.connect(&server_end)?;

    for word in ["Tavor", "Arbel", "Sinai", "Hermon"] {
        sender.post(Request::send(word))?;
        if let Completion::Received(reply) =
            timeout(Duration::from_secs(30), cq.next()).await??.ok()?
        {
            println!("echo: {}", String::from_utf8_lossy(reply.bytes()));
            receiver.post_all(reply.buffer)?;
        }
    }
    Ok(())
}
