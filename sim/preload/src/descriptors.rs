//! Which of the process's descriptors stand for files of the fabric.
//!
//! Each is a socket. An entry counts only while the descriptor still has that socket's inode
//! number, so it does not matter how a descriptor gets closed.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

use gilboa_sim_wire::FileKind;

use crate::system;

/// Linux's default ceiling on descriptor numbers. Untouched entries cost no memory.
const LIMIT: usize = 1 << 20;

/// From the top: 32 bits of inode number, 4 of kind, 28 of device number.
static TABLE: [AtomicU64; LIMIT] = [const { AtomicU64::new(0) }; LIMIT];
static HIGHEST: AtomicI32 = AtomicI32::new(0);

#[derive(Clone, Copy)]
pub struct File {
    pub id: u64,
    pub kind: FileKind,
    pub device: u32,
}

pub fn mark(descriptor: c_int, kind: FileKind, device: u32) -> bool {
    let (Some(entry), Some(inode)) =
        (TABLE.get(descriptor as usize), system::socket_inode(descriptor))
    else {
        return false;
    };
    entry.store(u64::from(inode) << 32 | (kind as u64) << 28 | u64::from(device), Relaxed);
    HIGHEST.fetch_max(descriptor, Relaxed);
    true
}

pub fn lookup(descriptor: c_int) -> Option<File> {
    let entry = TABLE.get(descriptor as usize)?.load(Relaxed);
    let kind = FileKind::from_code(entry >> 28 & 0xf)?;
    let file = File { id: entry >> 32, kind, device: entry as u32 & 0x0fff_ffff };
    (u64::from(system::socket_inode(descriptor)?) == file.id).then_some(file)
}

/// Like [`lookup`], for the files that the fabric itself keeps.
pub fn fabric_file(descriptor: c_int) -> Option<File> {
    lookup(descriptor).filter(|file| matches!(file.kind, FileKind::Device | FileKind::Events))
}

/// A descriptor for the file `id`.
pub fn find(id: u64) -> Option<c_int> {
    let names_it = |&descriptor: &c_int| TABLE[descriptor as usize].load(Relaxed) >> 32 == id;
    (0..=HIGHEST.load(Relaxed)).filter(names_it).find(|&descriptor| lookup(descriptor).is_some())
}

/// Notes that `copy`, unless it is -1, is a duplicate of `original`, and returns it.
pub fn duplicated(original: c_int, copy: c_int) -> c_int {
    if let Some(file) = lookup(original) {
        mark(copy, file.kind, file.device);
    }
    copy
}
