//! A made-up system in a temporary directory, for the commands that take `--root`.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// A directory tree that is removed when dropped.
pub struct Tree(TempDir);

/// One file, directory or link of a [`Tree`].
#[derive(Clone, PartialEq, Eq)]
pub struct Entry {
    mode: u32,
    owner: (u32, u32),
    content: Vec<u8>,
}

impl Default for Tree {
    fn default() -> Self {
        Self(tempfile::tempdir().expect("a temporary directory"))
    }
}

impl Tree {
    /// Its top.
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    /// Where its file `name` is.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name.trim_start_matches('/'))
    }

    /// Creates the directory `name` and its parents, which only their owner can write.
    pub fn directory(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(&path).expect(name);
        for created in path.ancestors().take_while(|&parent| parent != self.root()) {
            fs::set_permissions(created, Permissions::from_mode(0o755)).expect(name);
        }
        path
    }

    fn place(&self, name: &str) -> PathBuf {
        self.directory(name.rsplit_once('/').map_or("", |(parent, _)| parent));
        self.path(name)
    }

    /// Writes the file `name`.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.place(name), content).expect(name);
    }

    /// The text of the file `name`.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).expect(name)
    }

    /// Makes `name` a symbolic link.
    pub fn link(&self, name: &str, target: impl AsRef<Path>) {
        symlink(target, self.place(name)).expect(name);
    }

    /// Sets the permissions of `name`.
    pub fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).expect(name);
    }

    /// Removes the file or directory `name`.
    pub fn remove(&self, name: &str) {
        let path = self.path(name);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).expect(name);
    }

    /// Everything in it, with modes, owners and contents.
    pub fn snapshot(&self) -> BTreeMap<PathBuf, Entry> {
        let mut found = BTreeMap::new();
        let mut pending = vec![self.root().to_owned()];
        while let Some(path) = pending.pop() {
            let status = path.symlink_metadata().expect("a listed file");
            let content = if status.is_dir() {
                let entries = fs::read_dir(&path).expect("a directory");
                pending.extend(entries.map(|entry| entry.expect("an entry").path()));
                Vec::new()
            } else if let Ok(target) = fs::read_link(&path) {
                target.into_os_string().into_encoded_bytes()
            } else {
                fs::read(&path).expect("a readable file")
            };
            let entry = Entry { mode: status.mode(), owner: (status.uid(), status.gid()), content };
            found.insert(path.strip_prefix(self.root()).expect("a path inside").into(), entry);
        }
        found
    }

    /// Fails the test, naming the files that differ, unless the tree is as in `expected`.
    #[track_caller]
    pub fn assert_is(&self, expected: &BTreeMap<PathBuf, Entry>, when: &str) {
        let found = self.snapshot();
        let names = found.keys().chain(expected.keys());
        let differing: Vec<_> =
            names.filter(|&name| found.get(name) != expected.get(name)).collect();
        assert!(differing.is_empty(), "{when}, these differ: {differing:?}");
    }
}

/// Makes `command` obey file modes and the locked-memory limit, also where the tests run as root.
pub fn without_privileges(command: &mut Command) -> &mut Command {
    const CAP_DAC_OVERRIDE: libc::c_ulong = 1;
    const CAP_DAC_READ_SEARCH: libc::c_ulong = 2;
    const CAP_IPC_LOCK: libc::c_ulong = 14;
    let drop_capabilities = || {
        for capability in [CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_IPC_LOCK] {
            // SAFETY: this `prctl` takes no pointer. It fails for users, who have nothing to drop.
            unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability) };
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(drop_capabilities) }
}
