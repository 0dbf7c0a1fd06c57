//! Folders of the cache that are either whole or absent, however many runs start at once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Returns the folder `name` of `cache`, after having `fill` make its contents if it is missing.
pub fn entry(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = cache.join(name);
    if folder.is_dir() {
        return Ok(folder);
    }
    let lock = File::create(cache.join(format!("{name}.lock")))
        .with_context(|| format!("cannot write to {}", cache.display()))?;
    if lock.try_lock().is_err() {
        eprintln!("gilboa: waiting for another run to fill {}", folder.display());
        lock.lock()?;
    }
    if folder.is_dir() {
        return Ok(folder);
    }
    let partial = cache.join(format!("{name}.partial"));
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    fs::create_dir(&partial)?;
    if let Err(error) = fill(&partial) {
        // The next attempt removes what this one cannot.
        let _ = fs::remove_dir_all(&partial);
        return Err(error);
    }
    fs::rename(&partial, &folder)?;
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_fill_leaves_no_entry_and_a_whole_one_is_kept() {
        let cache = tempfile::tempdir().unwrap();
        let failed = entry(cache.path(), "part", |folder| {
            fs::write(folder.join("half"), "")?;
            anyhow::bail!("the mirror went away")
        });
        assert!(failed.is_err());
        let folder =
            entry(cache.path(), "part", |at| Ok(fs::write(at.join("whole"), "")?)).unwrap();
        assert!(folder.join("whole").exists() && !folder.join("half").exists());
        assert_eq!(entry(cache.path(), "part", |_| panic!("filled twice")).unwrap(), folder);
    }
}
