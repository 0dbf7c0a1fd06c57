//! The top of the system that a command works on: `/`, or an image of another system.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// As many symbolic links as Linux follows in one path.
const MAX_LINKS: u32 = 40;

/// A system's root directory.
pub struct Root(PathBuf);

impl Root {
    pub fn new(directory: &Path) -> Result<Self> {
        let cannot = || format!("cannot use {} as the root", directory.display());
        let real = directory.canonicalize().with_context(cannot)?;
        ensure!(real.is_dir(), "{}: it is not a directory", cannot());
        Ok(Self(real))
    }

    /// Whether this is the system that is running.
    pub fn is_live(&self) -> bool {
        self.0 == Path::new("/")
    }

    /// Where that system's `path` is, as seen from here. No symbolic link leads out of the root.
    pub fn locate(&self, path: impl AsRef<Path>) -> PathBuf {
        let mut found = self.0.clone();
        let mut links = 0;
        self.walk(&mut found, path.as_ref(), &mut links);
        found
    }

    /// What that system calls `located`.
    pub fn name_of(&self, located: &Path) -> PathBuf {
        Path::new("/").join(located.strip_prefix(&self.0).unwrap_or(located))
    }

    fn walk(&self, found: &mut PathBuf, path: &Path, links: &mut u32) {
        for component in path.components() {
            match component {
                Component::RootDir => found.clone_from(&self.0),
                Component::ParentDir if *found != self.0 => drop(found.pop()),
                Component::Normal(name) => match fs::read_link(found.join(name)) {
                    Ok(target) if *links < MAX_LINKS => {
                        *links += 1;
                        self.walk(found, &target, links);
                    }
                    // No file has this name, so every use of the result fails.
                    Ok(_) => found.push("loop of links\0"),
                    Err(_) => found.push(name),
                },
                _ => {}
            }
        }
    }
}
