//! Changes to files that are whole or not made at all, whoever else makes them at the same time.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{XattrFlags, fsetxattr, getxattr, listxattr};
use tempfile::NamedTempFile;

/// How the name of a file starts until it is whole.
const DRAFT: &str = ".gilboa-draft";
/// The kernel's limit for an extended attribute, and for a file's list of them.
const XATTR_MAX: usize = 1 << 16;

/// Creates `path` and its missing parents, writable by their owner alone.
pub fn create_directories(path: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o755).create(path);
    created.with_context(|| format!("cannot create {}", path.display()))
}

/// Makes `path` a file that holds `bytes`. A program that has the old file mapped keeps it.
pub fn ensure_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let is_right = || holds(path, bytes).unwrap_or(false);
    if is_right() {
        return Ok(());
    }
    let written = write_draft(path, bytes).and_then(|draft| {
        draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
        draft.as_file().sync_all()?;
        // A right file that came meanwhile stays: on NFS, replacing it would crash those who use it.
        match draft.persist_noclobber(path) {
            Err(refused) if !is_right() => Ok(refused.file.persist(path).map(drop)?),
            _ => Ok(()),
        }
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Compares piece by piece, since every run asks this of megabytes and fresh memory is slow to touch.
fn holds(path: &Path, bytes: &[u8]) -> io::Result<bool> {
    let (mut file, mut buffer) = (File::open(path)?, [0; 1 << 16]);
    for wanted in bytes.chunks(buffer.len()) {
        let found = &mut buffer[..wanted.len()];
        file.read_exact(found)?;
        if found != wanted {
            return Ok(false);
        }
    }
    Ok(file.read(&mut buffer)? == 0)
}

/// Changes what the file `path` holds, and keeps its owner, mode, attributes and date.
pub fn rewrite(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = write_draft(path, bytes).and_then(|draft| {
        let (original, file) = (fs::metadata(path)?, draft.as_file());
        fchown(file, Some(original.uid()), Some(original.gid()))?;
        copy_extended_attributes(path, file)?;
        file.set_permissions(original.permissions())?;
        file.set_modified(original.modified()?)?;
        file.sync_all()?;
        Ok(draft.persist(path).map(drop)?)
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Makes `path` a symbolic link to `target`.
pub fn ensure_link(path: &Path, target: &str) -> Result<()> {
    if is_link_to(path, target) {
        return Ok(());
    }
    let draft = drafts().make_in(parent(path), |at| symlink(target, at));
    let linked = draft.and_then(|draft| Ok(draft.persist(path)?));
    linked.with_context(|| format!("cannot link {}", path.display()))
}

/// Removes the file or link `path`.
pub fn remove(path: &Path) -> Result<()> {
    fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
}

/// Removes `path` if it is still a symbolic link to `target`.
pub fn remove_link(path: &Path, target: &str) -> Result<()> {
    if is_link_to(path, target) { remove(path) } else { Ok(()) }
}

fn is_link_to(path: &Path, target: &str) -> bool {
    fs::read_link(path).is_ok_and(|found| found == Path::new(target))
}

/// Removes what interrupted changes left in `directory`. No other change may be under way there.
pub fn remove_drafts(directory: &Path) -> Result<()> {
    list(directory)?.iter().filter(|path| is_draft(path)).try_for_each(|draft| remove(draft))
}

/// Whether `path` is the unfinished new version of some file.
pub fn is_draft(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(DRAFT.as_bytes()))
}

/// The entries of `directory` in the file system's order; none if it does not exist.
pub fn list(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()),
    };
    entries.with_context(|| format!("cannot list {}", directory.display()))
}

/// The directory that holds `path`.
pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn drafts() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(DRAFT);
    builder
}

fn write_draft(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let mut draft = drafts().tempfile_in(parent(path))?;
    draft.write_all(bytes).map(|()| draft)
}

fn copy_extended_attributes(from: &Path, to: &File) -> io::Result<()> {
    let (mut names, mut value) = (vec![0; XATTR_MAX], vec![0; XATTR_MAX]);
    let length = match listxattr(from, &mut names[..]) {
        Err(rustix::io::Errno::NOTSUP) => 0,
        listed => listed?,
    };
    for name in names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let name = OsStr::from_bytes(name);
        let length = getxattr(from, name, &mut value[..])?;
        fsetxattr(to, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}

#[test]
fn a_file_that_differs_anywhere_is_replaced_and_a_right_one_stays() {
    let directory = tempfile::tempdir().unwrap();
    let (path, right) = (directory.path().join("library"), vec![7; 200_000]);
    let changed = |at: usize| [&right[..at], &[8], &right[at + 1..]].concat();
    for wrong in [vec![], vec![7; 199_999], vec![7; 200_001], changed(0), changed(199_999)] {
        fs::write(&path, wrong).unwrap();
        ensure_file(&path, &right).unwrap();
        assert!(fs::read(&path).unwrap() == right);
    }
    let inode = fs::metadata(&path).unwrap().ino();
    ensure_file(&path, &right).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
}
