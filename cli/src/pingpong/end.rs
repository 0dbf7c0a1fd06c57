//! One end of a pingpong, on the Rust API.

use std::io::{Read, Write};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail, ensure};
use gilboa::request::SendOp;
use gilboa::transport::{Connected, Direct, Rc, Receiving, Role, Supports, Uc, Ud};
use gilboa::{
    Buffer, Completion, CompletionQueue, Device, Endpoint, Options, Refused, Request, SrqNumber,
};

/// How long an end waits for a message before it gives up.
const PATIENCE: Duration = Duration::from_secs(30);
/// The room that a datagram needs for its GRH.
const GRH: usize = 40;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Transport {
    Rc,
    Uc,
    Ud,
    Xrc,
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_uppercase())
    }
}

#[derive(clap::Args)]
pub struct Game {
    /// The transport
    #[arg(short, long, value_enum, ignore_case = true, default_value = "rc")]
    pub transport: Transport,
    /// The number of round trips
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    pub iterations: u32,
    /// The bytes of each message, up to 1 GiB; on UD up to the MTU
    #[arg(short, long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(..=1 << 30))]
    pub size: u32,
    /// The card's port [default: the first that is active]
    #[arg(short, long)]
    port: Option<u8>,
    /// Sleep until each completion, in place of polling for it
    #[arg(short, long)]
    events: bool,
}

/// Which end starts each round trip.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Serving,
    Answering,
}

type Post = Box<dyn FnMut(Buffer) -> Result<(), Refused>>;

/// A connected end: how it sends a buffer, and how it posts one for a receive.
struct Ports {
    send: Post,
    receive: Post,
}

/// The stream over which the two ends tell each other where they are.
struct Talk<S>(S);

impl<S: Read + Write> Talk<S> {
    fn swap<const N: usize>(&mut self, mine: [u8; N]) -> Result<[u8; N]> {
        let mut theirs = [0; N];
        let outcome = self.0.write_all(&mine).and_then(|()| self.0.read_exact(&mut theirs));
        outcome.map(|()| theirs).context("the other end has left")
    }

    fn meet<Mine: Role, Theirs: Role>(
        &mut self,
        mine: &Endpoint<Mine>,
    ) -> Result<Endpoint<Theirs>> {
        Ok(Endpoint::from_bytes(&self.swap(mine.to_bytes())?)?)
    }
}

impl Game {
    /// Plays one side, and says how long the round trips took.
    pub fn play(&self, device: &Device, stream: impl Read + Write, side: Side) -> Result<Duration> {
        let mut talk = Talk(stream);
        for (what, mine) in [
            ("size", self.size),
            ("iterations", self.iterations),
            ("transport", self.transport as u32),
        ] {
            ensure!(
                talk.swap(mine.to_be_bytes())? == mine.to_be_bytes(),
                "the two ends differ in --{what}"
            );
        }
        let size = self.size as usize;
        let (mut cq, mut pool) = (device.completion_queue(8)?, device.pool(2, size + GRH)?);
        let Ports { mut send, mut receive } = self.connect(device, &mut cq, &mut talk)?;
        receive(pool.take()?)?;
        talk.swap([0])?;

        let start = Instant::now();
        let mut outgoing = Some(pool.take()?);
        // Messages are numbered in the order in which they cross.
        let mut inbound = u64::from(side == Side::Serving);
        let (mut outbound, end) = (1 - inbound, 2 * u64::from(self.iterations));
        while inbound < end || outbound < end || outgoing.is_none() {
            if let Some(mut buffer) = outgoing.take_if(|_| outbound < inbound.min(end)) {
                buffer.set_len(size);
                buffer.iter_mut().enumerate().for_each(|(at, byte)| *byte = pattern(outbound, at));
                send(buffer)?;
                outbound += 2;
            }
            match self.next(&mut cq)? {
                Completion::Done(done) => outgoing = done.buffer,
                Completion::Received(message) => {
                    verify(message.bytes(), size, inbound)?;
                    receive(message.buffer.context("a message came without its buffer")?)?;
                    inbound += 2;
                }
                Completion::Failed(failure) => return Err(failure.into()),
            }
        }
        let elapsed = start.elapsed();
        // Neither queue pair may go while the other still waits for an acknowledgement.
        talk.swap([0]).map(|_| elapsed)
    }

    fn next(&self, cq: &mut CompletionQueue) -> Result<Completion> {
        if !self.events {
            // Long enough for any healthy card; after that, sleeping also notices a failed one.
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(100) {
                match (0..64).find_map(|_| cq.poll()) {
                    Some(completion) => return Ok(completion),
                    None => thread::yield_now(),
                }
            }
        }
        Ok(cq.wait(PATIENCE)?)
    }

    fn connect(
        &self,
        device: &Device,
        cq: &mut CompletionQueue,
        talk: &mut Talk<impl Read + Write>,
    ) -> Result<Ports> {
        let options = Options::new().sends(2).receives(2);
        let options = self.port.into_iter().fold(options, Options::port);
        match self.transport {
            Transport::Rc => connect_directly::<Rc>(device, cq, &options, talk),
            Transport::Uc => connect_directly::<Uc>(device, cq, &options, talk),
            Transport::Ud => {
                let mtu = device.ports()?.iter().map(|port| port.mtu).max().unwrap_or(0);
                ensure!(
                    self.size <= mtu,
                    "a datagram has at most {mtu} bytes here, not {}",
                    self.size
                );
                let (qp, mut receiver) = device.queue_pair::<Ud>(cq, &options)?;
                let peer = talk.meet(&qp.endpoint())?;
                let mut sender = qp.start()?;
                let to = sender.destination(&peer)?;
                let send = Box::new(move |buffer| sender.post_to(&to, Request::send(buffer)));
                Ok(Ports { send, receive: Box::new(move |buffer| receiver.post(buffer)) })
            }
            Transport::Xrc => {
                let domain = device.xrc_domain(tempfile::NamedTempFile::new()?)?;
                let (mut receiver, target) =
                    (domain.receiver(cq, &options)?, domain.target(&options)?);
                let qp = device.xrc_sender(cq, &options)?;
                target.connect(&talk.meet(&qp.endpoint())?)?;
                let mut sender = qp.connect(&talk.meet(&target.endpoint())?)?;
                let to = SrqNumber::from_bytes(&talk.swap(receiver.number().to_bytes())?)?;
                let receive = Box::new(move |buffer| {
                    let _kept_open = &target;
                    receiver.post(buffer)
                });
                Ok(Ports {
                    send: Box::new(move |buffer| sender.post_to(&to, Request::send(buffer))),
                    receive,
                })
            }
        }
    }
}

fn connect_directly<T: Receiving + Connected<Peer = T> + Direct + Supports<SendOp>>(
    device: &Device,
    cq: &mut CompletionQueue,
    options: &Options,
    talk: &mut Talk<impl Read + Write>,
) -> Result<Ports> {
    let (qp, mut receiver) = device.queue_pair::<T>(cq, options)?;
    let peer = talk.meet(&qp.endpoint())?;
    let mut sender = qp.connect(&peer)?;
    let send = Box::new(move |buffer| sender.post(Request::send(buffer)));
    Ok(Ports { send, receive: Box::new(move |buffer| receiver.post(buffer)) })
}

/// Differs from one message to the next, and has no short period within one.
fn pattern(message: u64, at: usize) -> u8 {
    ((message << 32 | at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

fn verify(bytes: &[u8], size: usize, message: u64) -> Result<()> {
    ensure!(bytes.len() == size, "message {message} has {} bytes, not {size}", bytes.len());
    match (0..size).find(|&at| bytes[at] != pattern(message, at)) {
        Some(at) => bail!(
            "byte {at} of message {message} is {:#04x}, not {:#04x}",
            bytes[at],
            pattern(message, at)
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_a_stale_message_and_a_short_one_are_each_named() {
        let mut bytes: Vec<u8> = (0..100).map(|at| pattern(7, at)).collect();
        verify(&bytes, 100, 7).unwrap();
        assert!(verify(&bytes, 100, 9).unwrap_err().to_string().contains("of message 9"));
        assert!(
            verify(&bytes[..99], 100, 7).unwrap_err().to_string().contains("99 bytes, not 100")
        );
        bytes[63] ^= 1;
        assert!(verify(&bytes, 100, 7).unwrap_err().to_string().contains("byte 63"));
    }
}
