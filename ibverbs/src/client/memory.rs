//! Domains and what they hold: memory regions, windows and address handles.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr};

use super::handle::{Handle, Parent, check, extended, member, operation, resource};
use super::library::loaded;
use super::{Context, Remote, Sge};
use crate::*;

/// Every right that all cards can grant to a region or queue pair.
pub const ALL_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;

resource! {
    /// A protection domain, or a parent domain.
    Pd(ibv_pd)
}
resource! {
    /// A thread domain.
    Td(ibv_td)
}
resource! {
    /// An XRC domain.
    Xrcd(ibv_xrcd)
}
resource! {
    /// A memory region over zeroed pages of its own.
    Mr(ibv_mr) { pages: Arc<Pages> }
}
resource! {
    /// A memory window.
    Mw(ibv_mw)
}
resource! {
    /// An address handle.
    Ah(ibv_ah)
}

impl Context {
    /// Allocates a protection domain.
    pub fn alloc_pd(&self) -> io::Result<Pd> {
        // SAFETY: the context is live.
        let alloc = || unsafe { (loaded().ibv_alloc_pd)(self.raw()) };
        Ok(Pd { handle: Handle::new(alloc, loaded().ibv_dealloc_pd, vec![self.handle.clone()])? })
    }

    /// Allocates a thread domain.
    pub fn alloc_td(&self) -> io::Result<Td> {
        let (alloc, free) = (extended!(self.raw(), alloc_td)?, extended!(self.raw(), dealloc_td)?);
        // SAFETY: the context is live.
        let alloc = || unsafe { alloc(self.raw(), &mut Default::default()) };
        Ok(Td { handle: Handle::new(alloc, free, vec![self.handle.clone()])? })
    }

    /// Opens or creates the XRC domain tied to `file`, or with `None` a private one.
    pub fn open_xrcd(&self, file: Option<BorrowedFd<'_>>) -> io::Result<Xrcd> {
        self.open_xrcd_with(file, libc::O_CREAT)
    }

    /// Like [`Self::open_xrcd`], with a choice of `O_CREAT` and `O_EXCL`.
    pub fn open_xrcd_with(&self, file: Option<BorrowedFd<'_>>, oflags: i32) -> io::Result<Xrcd> {
        let (open, close) = (extended!(self.raw(), open_xrcd)?, extended!(self.raw(), close_xrcd)?);
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let fd = file.map_or(-1, |file| file.as_raw_fd());
        // SAFETY: the context is live.
        let open =
            || unsafe { open(self.raw(), &mut ibv_xrcd_init_attr { comp_mask, fd, oflags }) };
        Ok(Xrcd { handle: Handle::new(open, close, vec![self.handle.clone()])? })
    }
}

impl Pd {
    /// Registers `length` bytes of fresh memory.
    pub fn register(&self, length: usize, access: u32) -> io::Result<Mr> {
        let pages = Arc::new(Pages::map(length)?);
        // SAFETY: the domain is live, and the region keeps its pages mapped.
        let register =
            || unsafe { (loaded().ibv_reg_mr)(self.raw(), pages.start.cast(), length, access) };
        let parents: Vec<Parent> = vec![self.handle.clone(), pages.clone()];
        Ok(Mr { handle: Handle::new(register, loaded().ibv_dereg_mr, parents)?, pages })
    }

    /// Allocates an unbound memory window.
    pub fn alloc_mw(&self, kind: ibv_mw_type) -> io::Result<Mw> {
        let (alloc, free) = (operation!(self, alloc_mw), operation!(self, dealloc_mw));
        // SAFETY: the domain is live.
        let alloc = || unsafe { alloc(self.raw(), kind) };
        Ok(Mw { handle: Handle::new(alloc, free, vec![self.handle.clone()])? })
    }

    /// Creates an address handle, such as for [`Address::path`](super::Address::path).
    pub fn create_ah(&self, mut path: ibv_ah_attr) -> io::Result<Ah> {
        // SAFETY: the domain is live.
        let create = || unsafe { (loaded().ibv_create_ah)(self.raw(), &mut path) };
        Ok(Ah { handle: Handle::new(create, loaded().ibv_destroy_ah, vec![self.handle.clone()])? })
    }

    /// Allocates a parent domain over this one.
    ///
    /// # Safety
    /// With `td`, only one thread at a time may use the queues that are created in it.
    pub unsafe fn alloc_parent(&self, td: Option<&Td>) -> io::Result<Pd> {
        let context = member!(self, context);
        let alloc = extended!(context, alloc_parent_domain)?;
        let mut attr = ibv_parent_domain_init_attr { pd: self.raw(), ..Default::default() };
        let mut parents: Vec<Parent> = vec![self.handle.clone()];
        if let Some(td) = td {
            attr.td = td.raw();
            parents.push(td.handle.clone());
        }
        // SAFETY: the domains are live.
        let alloc = || unsafe { alloc(context, &mut attr) };
        Ok(Pd { handle: Handle::new(alloc, loaded().ibv_dealloc_pd, parents)? })
    }
}

/// Offsets count from the start of the pages. Any within them is accepted, registered or not.
impl Mr {
    /// The local key.
    pub fn lkey(&self) -> u32 {
        member!(self, lkey)
    }

    /// The remote key.
    pub fn rkey(&self) -> u32 {
        member!(self, rkey)
    }

    /// A scatter or gather entry.
    pub fn sge(&self, offset: usize, length: usize) -> Sge<'_> {
        let addr = self.pages.at(offset, length).expose_provenance() as u64;
        Sge::new(ibv_sge { addr, length: length as u32, lkey: self.lkey() })
    }

    /// What a peer needs to reach the byte at `offset`.
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.pages.at(offset, 0).addr() as u64, rkey: self.rkey() }
    }

    /// A copy of some bytes.
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        // SAFETY: the range is mapped, and no reference into the pages ever exists.
        unsafe { ptr::copy(self.pages.at(offset, length), bytes.as_mut_ptr(), length) };
        bytes
    }

    /// Overwrites some bytes.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { ptr::copy(bytes.as_ptr(), self.pages.at(offset, bytes.len()), bytes.len()) };
    }

    /// Describes a window onto part of this region.
    pub fn window(&self, offset: usize, length: u64, mw_access_flags: u32) -> ibv_mw_bind_info {
        let addr = self.remote(offset).address;
        ibv_mw_bind_info { mr: self.raw(), addr, length, mw_access_flags }
    }

    /// Re-registers with whichever of a new offset and length, domain and rights are given.
    /// The caller keeps the new domain until the region is gone.
    pub fn reregister(
        &self,
        range: Option<(usize, usize)>,
        pd: Option<&Pd>,
        access: Option<u32>,
    ) -> io::Result<()> {
        let flags = range.map_or(0, |_| IBV_REREG_MR_CHANGE_TRANSLATION)
            | pd.map_or(0, |_| IBV_REREG_MR_CHANGE_PD)
            | access.map_or(0, |_| IBV_REREG_MR_CHANGE_ACCESS);
        let (start, length) = range.map_or((ptr::null_mut(), 0), |(offset, length)| {
            (self.pages.at(offset, length).cast(), length)
        });
        let (pd, access) = (pd.map_or(ptr::null_mut(), Pd::raw), access.unwrap_or(0));
        // SAFETY: the objects are live, and the range is within the region's pages.
        check(unsafe { (loaded().ibv_rereg_mr)(self.raw(), flags, pd, start, length, access) })
    }
}

impl Mw {
    /// The key of the last bind of a type 1 window, or the first key of a type 2 window.
    pub fn rkey(&self) -> u32 {
        member!(self, rkey)
    }
}

pub(super) struct Pages {
    start: *mut u8,
    length: usize,
}

// SAFETY: the card writes the pages at any time anyway, so they are reached only by copying.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn map(length: usize) -> io::Result<Self> {
        let length = length.max(1).next_multiple_of(4096);
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), length, rights, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { start: start.cast(), length })
    }

    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        let fits = offset.checked_add(length).is_some_and(|end| end <= self.length);
        assert!(fits, "{length} bytes at {offset} are outside a buffer of {}", self.length);
        self.start.wrapping_add(offset)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and its region is gone.
        unsafe { libc::munmap(self.start.cast(), self.length) };
    }
}
