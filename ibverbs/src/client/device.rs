//! Devices, their attributes and their asynchronous events.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, mem, ptr, slice};

use super::handle::{Handle, check, extended, member, readable, resource};
use super::library::{library, loaded};
use crate::*;

/// Turns fork safety on. Call it before anything is registered.
pub fn fork_init() -> io::Result<()> {
    let library = library()?;
    // SAFETY: it takes no argument.
    check(unsafe { (library.ibv_fork_init)() })
}

/// The names of the host's devices, sorted.
pub fn device_names() -> io::Result<Vec<String>> {
    let mut names =
        with_devices(|devices| devices.iter().map(|&one| name_of(one)).collect::<Vec<_>>())?;
    names.sort();
    Ok(names)
}

fn with_devices<R>(look: impl FnOnce(&[*mut ibv_device]) -> R) -> io::Result<R> {
    let (library, mut count) = (library()?, 0);
    // SAFETY: the list holds `count` devices until it is freed.
    unsafe {
        let list = (library.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Err(io::Error::last_os_error());
        }
        let result = look(slice::from_raw_parts(list, count as usize));
        (library.ibv_free_device_list)(list);
        Ok(result)
    }
}

fn name_of(device: *mut ibv_device) -> String {
    // SAFETY: callers pass a device of a live list or context.
    unsafe { CStr::from_ptr((loaded().ibv_get_device_name)(device)) }.to_string_lossy().into_owned()
}

/// An asynchronous event, already acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// What happened.
    pub kind: ibv_event_type,
    /// The address of the C object that it happened to, or a port number in the low 32 bits.
    pub element: usize,
}

resource! {
    /// An open device.
    Context(ibv_context)
}

impl Context {
    /// Opens the device called `name`.
    pub fn open(name: &str) -> io::Result<Self> {
        with_devices(|devices| {
            let missing = || io::Error::new(io::ErrorKind::NotFound, format!("no device {name}"));
            let &device = devices.iter().find(|&&one| name_of(one) == name).ok_or_else(missing)?;
            // SAFETY: the device is in a live list.
            let open = || unsafe { (loaded().ibv_open_device)(device) };
            Ok(Self { handle: Handle::new(open, loaded().ibv_close_device, vec![])? })
        })?
    }

    /// The device's name.
    pub fn name(&self) -> String {
        name_of(member!(self, device))
    }

    /// The file, with links resolved, whose code polls this context's completion queues.
    pub fn provider_path(&self) -> io::Result<PathBuf> {
        let poll = member!(self, ops.poll_cq).map_or(ptr::null(), |code| code as *const _);
        // SAFETY: `dladdr` accepts any address, and on success names a loaded file.
        let name = unsafe {
            let mut place: libc::Dl_info = mem::zeroed();
            if libc::dladdr(poll, &mut place) == 0 {
                return Err(io::Error::other("the provider's code is in no library"));
            }
            CStr::from_ptr(place.dli_fname)
        };
        fs::canonicalize(Path::new(OsStr::from_bytes(name.to_bytes())))
    }

    /// Whether gilboa's plugin serves this context.
    pub fn served_by_gilboa(&self) -> io::Result<bool> {
        let path = self.provider_path()?;
        Ok(path.file_name().is_some_and(|name| name.to_string_lossy().contains("gilboa")))
    }

    /// The device's limits.
    pub fn query_device(&self) -> io::Result<ibv_device_attr> {
        let mut attr = ibv_device_attr::default();
        // SAFETY: the context is live.
        check(unsafe { (loaded().ibv_query_device)(self.raw(), &mut attr) }).map(|()| attr)
    }

    /// The device's limits and later capabilities.
    pub fn query_device_ex(&self) -> io::Result<ibv_device_attr_ex> {
        let (query, mut attr) = (extended!(self.raw(), query_device_ex)?, Default::default());
        // SAFETY: the context is live, and the size is that of `attr`.
        check(unsafe {
            query(self.raw(), ptr::null(), &mut attr, size_of::<ibv_device_attr_ex>())
        })?;
        Ok(attr)
    }

    /// The state of `port`, counted from 1.
    pub fn query_port(&self, port: u8) -> io::Result<ibv_port_attr> {
        let (query, mut attr) = (extended!(self.raw(), query_port)?, Default::default());
        // SAFETY: the context is live, and the size is that of `attr`.
        check(unsafe { query(self.raw(), port, &mut attr, size_of::<ibv_port_attr>()) })?;
        Ok(attr)
    }

    /// One entry of a port's GID table.
    pub fn query_gid(&self, port: u8, index: u8) -> io::Result<ibv_gid> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is live.
        check(unsafe { (loaded().ibv_query_gid)(self.raw(), port, index.into(), &mut gid) })?;
        Ok(gid)
    }

    /// The card's clock, in its own ticks.
    pub fn clock(&self) -> io::Result<u64> {
        let query = extended!(self.raw(), query_rt_values)?;
        let mut values =
            ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: the context is live.
        check(unsafe { query(self.raw(), &mut values) })?;
        let libc::timespec { tv_sec, tv_nsec, .. } = values.raw_clock;
        Ok(tv_sec as u64 * 1_000_000_000 + tv_nsec as usize as u64)
    }

    /// The next asynchronous event, or `None` if none comes within `limit`.
    pub fn next_event(&self, limit: Duration) -> io::Result<Option<Event>> {
        if !readable(member!(self, async_fd), limit)? {
            return Ok(None);
        }
        let mut event = ibv_async_event::default();
        // SAFETY: the context is live, and an event's object lives until it is acknowledged.
        unsafe {
            check((loaded().ibv_get_async_event)(self.raw(), &mut event))?;
            (loaded().ibv_ack_async_event)(&mut event);
        }
        Ok(Some(Event { kind: event.event_type, element: event.element.addr() }))
    }
}
