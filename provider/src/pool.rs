//! Equal buffers in one registered region.

use std::cell::UnsafeCell;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use gilboa_uverbs_abi::access;
use gilboa_wqe::segment::Sge;

use crate::buffer::{Header, id};
use crate::memory::Registered;
use crate::{Buffer, Device, Error, Refused, Result};

/// Stands for the list of dropped buffers once the pool is gone.
const CLOSED: *mut Header = ptr::dangling_mut();
/// An atomic's result must fit any buffer.
const SIZES: std::ops::RangeInclusive<usize> = 8..=i32::MAX as usize;

/// A pool's memory. It is freed when the pool and all of its buffers are gone.
pub(crate) struct Store {
    /// Buffers that were dropped, on any thread.
    dropped: AtomicPtr<Header>,
    /// The buffers, and the pool, that have not yet been accounted for at closing.
    users: AtomicUsize,
    headers: Vec<UnsafeCell<Header>>,
    _memory: Registered,
}

/// Gives out [`Buffer`]s without a lock or an allocation. They may outlive it.
#[derive(Debug)]
pub struct Pool {
    free: *mut Header,
    store: NonNull<Store>,
}

// SAFETY: the pool owns its free list, and shares only atomics with its buffers.
unsafe impl Send for Pool {}

impl<F> Device<F> {
    /// A pool of `count` zeroed buffers of `size` bytes, which is from 8 to 2 GiB - 1. Each starts on
    /// a cache line. One that receives datagrams needs 40 bytes more than they have.
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::new(self, count, size, false)
    }

    /// Like [`Self::pool`], in 2 MiB pages, so that the CPU and the card need fewer translations.
    /// Where none are reserved (`vm.nr_hugepages`), it asks for transparent ones.
    pub fn huge_page_pool(&self, count: usize, size: usize) -> Result<Pool> {
        Pool::new(self, count, size, true)
    }
}

impl Pool {
    fn new<F>(device: &Device<F>, count: usize, size: usize, huge: bool) -> Result<Self> {
        let stride = size.checked_next_multiple_of(64).filter(|_| SIZES.contains(&size));
        let stride = stride.ok_or_else(|| {
            Error::invalid(format_args!(
                "a buffer has {} to {} bytes, not {size}",
                SIZES.start(),
                SIZES.end()
            ))
        })?;
        let bytes = stride.checked_mul(count).filter(|bytes| *bytes > 0).ok_or_else(|| {
            Error::invalid(format_args!("there can be no pool of {count} buffers of {size} bytes"))
        })?;
        let memory = Registered::new(&device.shared, bytes, access::LOCAL_WRITE, huge)?;
        let (base, key, size) = (memory.span().start(), memory.region.local_key, size as u32);
        let mut headers = Vec::new();
        headers.try_reserve_exact(count)?;
        let (dropped, users) = (AtomicPtr::default(), AtomicUsize::new(count + 1));
        let store =
            NonNull::from(Box::leak(Box::new(Store { dropped, users, headers, _memory: memory })));
        // SAFETY: nothing else knows the store yet.
        let headers = unsafe { &mut (*store.as_ptr()).headers };
        headers.extend((0..count).map(|index| {
            let memory = base.wrapping_add(index * stride);
            let whole =
                Sge { address: memory.expose_provenance() as u64, length: size, key }.segment();
            let (store, next_free) = (store.as_ptr().cast_const(), ptr::null_mut());
            UnsafeCell::new(Header {
                whole,
                address: whole[1],
                size,
                key: gilboa_wqe::pair(0, key),
                start: 0,
                length: 0,
                tag: 0,
                next_free,
                store,
            })
        }));
        let mut pool = Self { free: ptr::null_mut(), store };
        for header in headers.iter().rev() {
            pool.put(Buffer(NonNull::from(header).cast()));
        }
        Ok(pool)
    }

    #[inline(always)]
    fn store(&self) -> &Store {
        // SAFETY: the pool counts as a user until it is dropped.
        unsafe { self.store.as_ref() }
    }

    /// A buffer at its full length, with whatever it last held. Refused when all are in use.
    #[inline]
    pub fn take(&mut self) -> std::result::Result<Buffer, Refused> {
        if self.free.is_null() && !self.store().dropped.load(Relaxed).is_null() {
            self.free = self.store().dropped.swap(ptr::null_mut(), Acquire);
        }
        let exhausted = || Refused::exhausted(self.store().headers.len());
        let mut buffer = Buffer(NonNull::new(self.free).ok_or_else(exhausted)?);
        let header = buffer.header_mut();
        (self.free, header.length) = (header.next_free, header.size);
        header.move_to(0);
        Ok(buffer)
    }

    /// Takes a buffer back. Unlike dropping it, this needs no atomic instruction.
    #[inline]
    pub fn put(&mut self, mut buffer: Buffer) {
        if ptr::eq(buffer.header().store, self.store.as_ptr()) {
            buffer.header_mut().next_free = self.free;
            self.free = buffer.0.as_ptr();
            id::give_up(buffer);
        }
    }
}

impl Store {
    /// # Safety
    /// The caller was the only owner of `header`.
    pub(crate) unsafe fn give_back(header: NonNull<Header>) {
        // SAFETY: the header is ours until it is on the list, and the store lives at least that long.
        unsafe {
            let (header, store) = (header.as_ptr(), (*header.as_ptr()).store);
            let pushed = (*store).dropped.fetch_update(Release, Relaxed, |top| {
                (*header).next_free = top;
                (top != CLOSED).then_some(header)
            });
            if pushed.is_err() {
                Self::leave(store, 1);
            }
        }
    }

    /// # Safety
    /// The caller stands for `count` users, none of which touches the store again.
    unsafe fn leave(store: *const Self, count: usize) {
        // SAFETY: the caller's promise; the last user frees the box that `Pool::new` leaked.
        unsafe {
            if (*store).users.fetch_sub(count, AcqRel) == count {
                drop(Box::from_raw(store.cast_mut()));
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let lists = [self.free, self.store().dropped.swap(CLOSED, Acquire)];
        // SAFETY: both lists are the pool's own now.
        let next = |header: &NonNull<Header>| NonNull::new(unsafe { header.as_ref() }.next_free);
        let at_home = lists.map(|first| std::iter::successors(NonNull::new(first), next).count());
        // SAFETY: this stands for the pool and for those buffers.
        unsafe { Store::leave(self.store.as_ptr(), 1 + at_home[0] + at_home[1]) };
    }
}
