//! Reading and writing host memory in as few batches as order allows.

use std::mem;

use crate::host::{Host, Place, Span, Unreachable};

/// Long messages move in pieces that stay in the CPU's cache, whatever their length.
const PIECE: u64 = 256 << 10;
/// How much of a ring is read at once when following links.
const WINDOW: u64 = 1024;

/// Part of a message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Source<'a> {
    Bytes(&'a [u8]),
    Memory(Span),
}

impl Source<'_> {
    pub fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Memory(span) => span.length,
        }
    }
}

/// Which end of a copy failed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum CopyFault {
    Source(Unreachable),
    Target(Unreachable),
}

pub(crate) struct Dma {
    pub host: Box<dyn Host>,
    piece: Vec<u8>,
}

impl Dma {
    pub fn new(host: Box<dyn Host>) -> Self {
        Self { host, piece: Vec::new() }
    }

    pub fn read(&mut self, place: Place, buffer: &mut [u8]) -> Result<(), Unreachable> {
        if buffer.is_empty() {
            return Ok(());
        }
        self.host.read(place.space, &mut [(place.address, buffer)])
    }

    pub fn array<const N: usize>(&mut self, place: Place) -> Result<[u8; N], Unreachable> {
        let mut bytes = [0; N];
        self.read(place, &mut bytes).map(|()| bytes)
    }

    pub fn vec(&mut self, place: Place, length: usize) -> Result<Vec<u8>, Unreachable> {
        let mut bytes = vec![0; length];
        self.read(place, &mut bytes).map(|()| bytes)
    }

    /// Reads the parts in order.
    pub fn read_all<'a>(
        &mut self,
        parts: impl IntoIterator<Item = (Place, &'a mut [u8])>,
    ) -> Result<(), Unreachable> {
        let mut parts = parts.into_iter().filter(|(_, buffer)| !buffer.is_empty()).peekable();
        while let Some(space) = parts.peek().map(|(place, _)| place.space) {
            let run = std::iter::from_fn(|| parts.next_if(|(place, _)| place.space == space));
            let mut batch: Vec<_> = run.map(|(place, buffer)| (place.address, buffer)).collect();
            self.host.read(space, &mut batch)?;
        }
        Ok(())
    }

    /// Writes `bytes`, the last of them last: software polls it.
    pub fn write(&mut self, place: Place, bytes: &[u8]) -> Result<(), Unreachable> {
        self.scatter(&[Span { start: place, length: bytes.len() as u64 }], 0, bytes)
    }

    /// Reads a whole message, which must be short.
    pub fn gather(&mut self, sources: &[Source]) -> Result<Vec<u8>, Unreachable> {
        let mut bytes = vec![0; sources.iter().map(Source::length).sum::<u64>() as usize];
        self.gather_from(sources, 0, &mut bytes).map(|()| bytes)
    }

    /// Copies a message into `targets`, which have room for it.
    pub fn copy(&mut self, sources: &[Source], targets: &[Span]) -> Result<(), CopyFault> {
        let length: u64 = sources.iter().map(Source::length).sum();
        let mut piece = mem::take(&mut self.piece);
        piece.resize(piece.len().max(length.min(PIECE) as usize), 0);
        let result = (0..length).step_by(PIECE as usize).try_for_each(|done| {
            let bytes = &mut piece[..(length - done).min(PIECE) as usize];
            self.gather_from(sources, done, bytes).map_err(CopyFault::Source)?;
            self.scatter(targets, done, bytes).map_err(CopyFault::Target)
        });
        self.piece = piece;
        result
    }

    fn gather_from(
        &mut self,
        sources: &[Source],
        mut skip: u64,
        mut rest: &mut [u8],
    ) -> Result<(), Unreachable> {
        let mut parts = Vec::new();
        for source in sources {
            let from = skip.min(source.length());
            skip -= from;
            let length = (source.length() - from).min(rest.len() as u64) as usize;
            let (part, after) = rest.split_at_mut(length);
            rest = after;
            match source {
                Source::Bytes(bytes) => part.copy_from_slice(&bytes[from as usize..][..length]),
                Source::Memory(span) => parts.push((span.start.plus(from), part)),
            }
        }
        self.read_all(parts)
    }

    fn scatter(
        &mut self,
        targets: &[Span],
        mut skip: u64,
        mut rest: &[u8],
    ) -> Result<(), Unreachable> {
        let mut parts = Vec::new();
        for target in targets {
            let from = skip.min(target.length);
            skip -= from;
            let (part, after) = rest.split_at((target.length - from).min(rest.len() as u64) as _);
            rest = after;
            let place = target.start.plus(from);
            let split = part.len().saturating_sub(usize::from(rest.is_empty()));
            parts.extend([(place, &part[..split]), (place.plus(split as u64), &part[split..])]);
        }
        parts.retain(|(_, bytes)| !bytes.is_empty());
        parts.chunk_by(|a, b| a.0.space == b.0.space).try_for_each(|run| {
            let batch: Vec<_> = run.iter().map(|&(place, bytes)| (place.address, bytes)).collect();
            self.host.write(run[0].0.space, &batch)
        })
    }
}

/// Reads a queue's buffer for the length of one doorbell, a window at a time.
pub(crate) struct RingReader {
    buffer: Span,
    start: u64,
    window: Vec<u8>,
}

impl RingReader {
    pub fn new(buffer: Span) -> Self {
        Self { buffer, start: 0, window: Vec::new() }
    }

    /// The bytes at `offset`, or `None` if they are outside the buffer.
    pub fn bytes(
        &mut self,
        dma: &mut Dma,
        offset: u32,
        length: usize,
    ) -> Result<Option<&[u8]>, Unreachable> {
        let (start, end) = (u64::from(offset), u64::from(offset) + length as u64);
        if end > self.buffer.length {
            return Ok(None);
        }
        if start < self.start || end > self.start + self.window.len() as u64 {
            let size = WINDOW.max(length as u64).min(self.buffer.length - start);
            self.window = dma.vec(self.buffer.start.plus(start), size as usize)?;
            self.start = start;
        }
        Ok(Some(&self.window[(start - self.start) as usize..][..length]))
    }
}
