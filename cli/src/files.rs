//! Changes to files that are whole or not made at all, whoever else makes them at the same time.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};

/// Creates `path` and its missing parents, writable by their owner alone.
pub fn create_directories(path: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o755).create(path);
    created.with_context(|| format!("cannot create {}", path.display()))
}

/// Makes `path` a file that holds `bytes`. A program that has the old file mapped keeps it.
pub fn ensure_file(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    let replace = || -> Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(parent(path))?;
        draft.write_all(bytes)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.persist(path)?;
        Ok(())
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Makes `path` a symbolic link to `target`.
pub fn ensure_link(path: &Path, target: &str) -> Result<()> {
    if fs::read_link(path).is_ok_and(|found| found == Path::new(target)) {
        return Ok(());
    }
    let replace = || -> Result<()> {
        let draft = tempfile::Builder::new().make_in(parent(path), |at| symlink(target, at))?;
        Ok(draft.persist(path)?)
    };
    replace().with_context(|| format!("cannot link {}", path.display()))
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
