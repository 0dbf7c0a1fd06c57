//! The contenders behind one trait, so that all of them run the very same program.

pub(crate) mod floor;
pub(crate) mod safe;
pub(crate) mod verbs;

use std::fmt::Display;

use anyhow::{Result, anyhow, ensure};
use gilboa::{Device, Family};
use gilboa_ibverbs::client::{Context, Pd, device_names};

/// The length of a list, and of a poll that takes several completions.
pub(crate) const BATCH: usize = 16;
/// The size of every buffer and message.
pub(crate) const MESSAGE: usize = 64;
pub(crate) const PAYLOAD: [u8; 32] = *b"thirty-two bytes, written inline";
pub(crate) const REMOTE_ADDRESS: u64 = 0x7f12_3456_7000;
pub(crate) const REMOTE_KEY: u32 = 0x8001_2345;
pub(crate) const QKEY: u32 = gilboa_ibverbs::client::QKEY;
const PORT: u8 = 1;

/// What a queue pair is asked to hold. Each request has one SGE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Sizes {
    pub(crate) sends: u32,
    pub(crate) receives: u32,
    pub(crate) inline: u32,
}

impl Sizes {
    /// With the Rust API's default inline size, which makes WQEs of 128 bytes.
    pub(crate) const fn of_depth(depth: usize) -> Self {
        Self { sends: depth as u32, receives: depth as u32, inline: 60 }
    }
}

/// What a program takes from a successful completion.
pub(crate) enum Finished<B> {
    Sent(B),
    Tagged(u32),
    Received(B, u32),
}

/// A contender. Its posting and polling methods are inlined into the timed loops.
pub(crate) trait Interface: Send + Sized + 'static {
    type Buffer: Send;
    type Cq: Send;
    type Sender: Send;
    type Receiver: Send;
    type Datagrams: Send;
    type Shared: Send;

    /// Whether its completions say which request they are for.
    const KEEPS_IDS: bool = true;

    fn family(&self) -> Family;
    fn buffers(&mut self, count: usize) -> Result<Vec<Self::Buffer>>;
    fn cq(&mut self, entries: usize) -> Result<Self::Cq>;
    /// An RC queue pair, connected to itself.
    fn connected(&mut self, cq: &mut Self::Cq, sizes: Sizes) -> Result<Ends<Self>>;
    /// A UD queue pair that sends to itself.
    fn datagrams(&mut self, cq: &mut Self::Cq, sizes: Sizes) -> Result<Self::Datagrams>;
    /// An SRQ with one RC queue pair.
    fn shared(&mut self, cq: &mut Self::Cq, sizes: Sizes) -> Result<Self::Shared>;
    fn number(sender: &Self::Sender) -> u32;
    fn address(buffer: &Self::Buffer) -> u64;
    /// The buffer at `address`, if the program rather than the interface keeps track of those
    /// whose requests get no completion of their own.
    fn recover(address: u64) -> Option<Self::Buffer>;

    fn send(&mut self, sender: &mut Self::Sender, buffer: Self::Buffer) -> Result<()>;
    /// Writes [`PAYLOAD`], with `tag` as its id and its immediate data.
    fn write_inline(&mut self, sender: &mut Self::Sender, tag: u32) -> Result<()>;
    /// Writes [`BATCH`] buffers side by side, with one doorbell and only the last signalled.
    fn write_list(
        &mut self,
        sender: &mut Self::Sender,
        buffers: impl Iterator<Item = Self::Buffer>,
    ) -> Result<()>;
    fn send_datagram(&mut self, queue: &mut Self::Datagrams, buffer: Self::Buffer) -> Result<()>;
    fn receive(&mut self, receiver: &mut Self::Receiver, buffer: Self::Buffer) -> Result<()>;
    fn receive_shared(&mut self, queue: &mut Self::Shared, buffer: Self::Buffer) -> Result<()>;
    /// One poll for up to `MOST` completions. It says how many there were.
    fn poll<const MOST: usize>(
        cq: &mut Self::Cq,
        each: impl FnMut(Finished<Self::Buffer>),
    ) -> Result<usize>;
}

pub(crate) type Ends<I> = (<I as Interface>::Sender, <I as Interface>::Receiver);

#[cold]
#[inline(never)]
fn failure(what: &str, why: impl Display) -> anyhow::Error {
    anyhow!("{what} failed: {why}")
}

/// One context of each provider. The stock one has the first card, and gilboa the second.
pub(crate) struct Providers {
    pub(crate) stock: Pd,
    pub(crate) plugin: Pd,
    pub(crate) device: Device,
    pub(crate) contexts: [Context; 2],
}

impl Providers {
    pub(crate) fn open() -> Result<Self> {
        let names = device_names()?;
        let hint = "is the package ibverbs-providers installed?";
        ensure!(names.len() == 2, "libibverbs sees only {names:?} of the two cards: {hint}");
        let (stock, plugin) = (Context::open(&names[0])?, Context::open(&names[1])?);
        ensure!(!stock.served_by_gilboa()?, "gilboa serves {}, not the stock provider", names[0]);
        ensure!(plugin.served_by_gilboa()?, "libibverbs did not pick gilboa for {}", names[1]);
        Ok(Self {
            stock: stock.alloc_pd()?,
            plugin: plugin.alloc_pd()?,
            device: Device::open(&names[1])?,
            contexts: [stock, plugin],
        })
    }

    /// The stock provider or the plugin, by `ibv_post_send` or, if `BUILDS`, by `ibv_wr_*`.
    pub(crate) fn verbs<const BUILDS: bool>(&self, is_stock: bool) -> Result<verbs::Verbs<BUILDS>> {
        let (pd, context) = match is_stock {
            true => (&self.stock, &self.contexts[0]),
            false => (&self.plugin, &self.contexts[1]),
        };
        verbs::Verbs::new(context, pd, self.device.family())
    }
}

/// Evaluates `$body` with `$family` as the type that stands for the card's family.
macro_rules! for_family {
    ($providers:expr, $family:ident => $body:expr) => {
        match $providers.device.family() {
            gilboa::Family::Tavor => {
                type $family = gilboa::family::Tavor;
                $body
            }
            gilboa::Family::Arbel => {
                type $family = gilboa::family::Arbel;
                $body
            }
            gilboa::Family::ConnectX => {
                type $family = gilboa::family::ConnectX;
                $body
            }
        }
    };
}
pub(crate) use for_family;
