//! The fabric's directory, which goes away however the run ends.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, io};

/// Leaves room, in the 108 bytes of a socket's path, for the directory's and the socket's names.
const LONGEST_PARENT: usize = 80;
/// Waits for the end of its input, which comes when we exit or are killed.
const JANITOR: &str = r#"trap '' HUP INT QUIT TERM; read -r _; rm -rf -- "$0""#;

pub struct Directory {
    path: PathBuf,
    janitor: Option<Child>,
}

impl Directory {
    pub fn create() -> io::Result<Self> {
        let parent = env::temp_dir()
            .canonicalize()
            .ok()
            .filter(|path| path.as_os_str().len() <= LONGEST_PARENT);
        let made = tempfile::Builder::new()
            .prefix("gilboa-sim-")
            .tempdir_in(parent.unwrap_or("/tmp".into()))?;
        // Like sysfs, the tree stays readable for a program that drops its privileges.
        fs::set_permissions(made.path(), Permissions::from_mode(0o755))?;
        let path = made.keep();
        let mut janitor = Command::new("/bin/sh");
        janitor
            .args(["-c", JANITOR])
            .arg(&path)
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .current_dir("/");
        janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        // Without a shell, only a run that is killed leaves the directory behind.
        Ok(Self { path, janitor: janitor.spawn().ok() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
        if let Some(janitor) = &mut self.janitor {
            let _ = janitor.kill().and_then(|()| janitor.wait());
        }
    }
}
