//! What one end tells the other, in bytes that are the same on every machine.

use std::fmt;
use std::marker::PhantomData;

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::transport::{Role, role_name};
use crate::{Error, Result};

/// "gb" and the format's version.
const MAGIC: [u8; 3] = *b"gb\x01";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Wire {
    pub(crate) magic: [u8; 3],
    pub(crate) role: u8,
    pub(crate) qp_number: U32,
    /// The first packet sequence number that this end sends.
    pub(crate) psn: U32,
    pub(crate) qkey: U32,
    pub(crate) lid: U16,
    /// An `ibv_mtu`.
    pub(crate) mtu: u8,
    /// How many reads and atomics this end serves at once.
    pub(crate) reads: u8,
    /// Not 0 if this end wants to be addressed by GID.
    pub(crate) global: u8,
    pub(crate) reserved: [u8; 3],
    pub(crate) gid: [u8; 16],
}

/// The size of an [`Endpoint`] in bytes.
const BYTES: usize = size_of::<Wire>();

/// All that a peer needs in order to reach a queue pair whose role is `R`.
pub struct Endpoint<R> {
    pub(crate) wire: Wire,
    role: PhantomData<fn() -> R>,
}

impl<R: Role> Endpoint<R> {
    /// The length of [`Self::to_bytes`]: 40.
    pub const BYTES: usize = BYTES;

    pub(crate) fn new(wire: Wire) -> Self {
        Self { wire: Wire { magic: MAGIC, role: R::CODE, ..wire }, role: PhantomData }
    }

    /// The queue pair's number, which its completions carry.
    pub fn qp_number(&self) -> u32 {
        self.wire.qp_number.get()
    }

    /// Bytes of fixed width and order, for any launcher to carry.
    pub fn to_bytes(&self) -> [u8; BYTES] {
        zerocopy::transmute!(self.wire)
    }

    /// Reads what [`Self::to_bytes`] wrote. Fails unless that was for the same role.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let wire = Wire::read_from_bytes(bytes).map_err(|_| {
            Error::invalid(format_args!("an endpoint has {BYTES} bytes, not {}", bytes.len()))
        })?;
        if wire.magic != MAGIC {
            let start = wire.magic;
            return Err(Error::invalid(format_args!(
                "an endpoint starts with {MAGIC:02x?}, not {start:02x?}"
            )));
        }
        if wire.role != R::CODE {
            let (found, wanted) = (role_name(wire.role), role_name(R::CODE));
            return Err(Error::invalid(format_args!(
                "this endpoint is of {found}, not of {wanted}"
            )));
        }
        Ok(Self::new(wire))
    }
}

impl<R> Clone for Endpoint<R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Endpoint<R> {}

impl<R> fmt::Debug for Endpoint<R> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Wire { role, qp_number, lid, gid, .. } = self.wire;
        let (gid, number) = (std::net::Ipv6Addr::from(gid), qp_number.get());
        write!(formatter, "{} {number:#x} at LID {lid}, GID {gid}", role_name(role))
    }
}
