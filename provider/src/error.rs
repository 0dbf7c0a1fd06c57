//! What goes wrong.

use std::collections::TryReserveError;
use std::fmt::{self, Display};
use std::io;

use crate::Buffer;
use crate::driver::ring::Refusal;

/// The result of most calls of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, in words and as the errno that verbs would give.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    errno: i32,
    message: Box<str>,
}

impl Error {
    #[doc(hidden)]
    pub fn new(errno: i32, message: impl Display) -> Self {
        Self { errno, message: message.to_string().into() }
    }

    /// The errno: `EINVAL` for a bad argument, `EOPNOTSUPP` for what the card cannot do, `ETIMEDOUT`
    /// for a wait that ran out, `EIO` for a card that has failed or gone, `ECOMM` for a failed
    /// request, or the kernel's own.
    pub fn errno(&self) -> i32 {
        self.errno
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(libc::EINVAL, message)
    }

    pub(crate) fn unsupported(feature: impl Display) -> Self {
        Self::new(libc::EOPNOTSUPP, format_args!("there is no support for {feature}"))
    }

    pub(crate) fn absurd(what: &str) -> Self {
        Self::new(libc::EPROTO, format_args!("the kernel replied with an impossible {what}"))
    }

    pub(crate) fn at_most(what: &str, wanted: u32, most: u32) -> Result<()> {
        if wanted <= most {
            return Ok(());
        }
        Err(Self::invalid(format_args!("{wanted} {what}: the limit is {most}")))
    }

    pub(crate) fn during(self, what: impl Display) -> Self {
        Self::new(self.errno, format_args!("{what}: {self}"))
    }

    /// Names the locked-memory limit, if that may be why `bytes` could not be pinned.
    pub(crate) fn pinning(self, bytes: u64) -> Self {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        if [libc::ENOMEM, libc::EPERM].contains(&self.errno) {
            // SAFETY: the pointer is to a live `rlimit`.
            unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &raw mut limit) };
        }
        match limit.rlim_cur {
            libc::RLIM_INFINITY => self,
            limit => Self::new(
                self.errno,
                format_args!(
                    "{self}; it has to pin {bytes} bytes, and the locked-memory limit for the \
                     whole process is {limit} (see `ulimit -l`)"
                ),
            ),
        }
    }
}

/// The message alone, since this is what `main` prints when it returns an error.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(error.raw_os_error().unwrap_or(libc::EINVAL), error)
    }
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Self::new(libc::ENOMEM, "out of memory")
    }
}

/// A request that was not posted, or a pool with no buffer left. Making one allocates nothing.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Refused {
    reason: Reason,
    buffer: Option<Buffer>,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
enum Reason {
    #[error(transparent)]
    Queue(Refusal),
    #[error("the request has {length} bytes, and the remote region only {room} from there on")]
    Outside { length: u64, room: u64 },
    #[error("all {count} buffers of the pool are in use")]
    Exhausted { count: usize },
}

impl Refused {
    // A call here would make the caller's loop keep its state on the stack.
    #[inline(always)]
    pub(crate) fn by_queue(refusal: Refusal, buffer: Option<Buffer>) -> Self {
        std::hint::cold_path();
        Self { reason: Reason::Queue(refusal), buffer }
    }

    /// Out of line, for a refusal of several kinds, whose parts would otherwise take registers.
    #[cold]
    #[inline(never)]
    pub(crate) fn for_payload(refusal: Refusal, buffer: Option<Buffer>) -> Self {
        Self::by_queue(refusal, buffer)
    }

    #[inline(always)]
    pub(crate) fn outside(length: u64, room: u64, buffer: Option<Buffer>) -> Self {
        std::hint::cold_path();
        Self { reason: Reason::Outside { length, room }, buffer }
    }

    #[inline(always)]
    pub(crate) fn exhausted(count: usize) -> Self {
        Self { reason: Reason::Exhausted { count }, buffer: None }
    }

    /// Whether the same call can succeed once completions have been polled.
    #[inline]
    pub fn is_full(&self) -> bool {
        matches!(self.reason, Reason::Queue(Refusal::Full { .. }) | Reason::Exhausted { .. })
    }

    /// The request's buffer, untouched.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        Self::new(if refused.is_full() { libc::ENOMEM } else { libc::EINVAL }, refused)
    }
}
