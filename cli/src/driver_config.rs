//! The files in which libibverbs finds the names of providers to load.
//!
//! It reads every regular file of one directory, and loads the providers in the reverse of the
//! order in which it met them. The first one loaded that knows a card gets it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::files;
use crate::system_root::Root;

/// Where distributions keep these files.
pub const DIRECTORY: &str = "/etc/libibverbs.d";
/// A real file has one short line.
const MAX_BYTES: u64 = 1 << 20;

/// One file of the directory.
pub struct ConfigFile {
    /// Its path on its own system.
    pub name: PathBuf,
    /// Its path from here, after symbolic links.
    pub located: PathBuf,
}

impl ConfigFile {
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(&self.located)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", self.located.display()))?;
        let fits = bytes.len() as u64 <= MAX_BYTES;
        ensure!(fits, "{} is over 1 MiB, so it is no list of providers", self.located.display());
        Ok(bytes)
    }
}

/// The files of `directory`, in the order in which libibverbs reads them.
pub fn config_files(root: &Root, directory: &Path) -> Result<Vec<ConfigFile>> {
    let entries = files::list(&root.locate(directory))?;
    let file = |entry: &PathBuf| {
        let name = directory.join(entry.file_name()?);
        let located = root.locate(&name);
        (located.is_file() && !files::is_draft(&name)).then_some(ConfigFile { name, located })
    };
    Ok(entries.iter().filter_map(file).collect())
}

/// What libibverbs makes of a line.
#[derive(Debug, PartialEq, Eq)]
pub enum Line<'a> {
    /// A comment or a blank line.
    Empty,
    /// The name or path stem of a provider to load.
    Driver(&'a OsStr),
    /// A line that it skips with a warning.
    Refused,
}

/// Each line of `file`, and how libibverbs reads it.
pub fn lines(file: &[u8]) -> impl Iterator<Item = (&[u8], Line<'_>)> {
    file.split_inclusive(|&byte| byte == b'\n').map(|text| (text, parse(text)))
}

fn parse(text: &[u8]) -> Line<'_> {
    // It is a C string, and a carriage return is part of a word.
    let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
    let mut words = text.split(|byte| b" \t\n".contains(byte)).filter(|word| !word.is_empty());
    match (words.next(), words.next()) {
        (None, _) if text.ends_with(b"\n") => Line::Empty,
        (Some([b'#', ..]), _) => Line::Empty,
        (Some(b"driver"), Some(name)) => Line::Driver(OsStr::from_bytes(name)),
        _ => Line::Refused,
    }
}

/// Whether `driver`, as the configuration spells it, is the provider called `provider`.
pub fn names_provider(driver: &OsStr, provider: &str) -> bool {
    driver == provider || driver.as_bytes().ends_with(format!("/lib{provider}").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_libibverbs_reads_them() {
        let driver = |name| Line::Driver(OsStr::new(name));
        assert_eq!(parse(b" \tdriver \t mlx4 # comment\n"), driver("mlx4"));
        assert_eq!(parse(b"driver mlx4"), driver("mlx4"));
        assert_eq!(parse(b"driver mlx4\r\n"), driver("mlx4\r"));
        assert_eq!(parse(b"  # driver mlx4\n"), Line::Empty);
        assert_eq!(parse(b" \n"), Line::Empty);
        for refused in [&b"Driver mlx4\n"[..], b"\xef\xbb\xbfdriver mlx4\n", b"\r\n", b"driver"] {
            assert_eq!(parse(refused), Line::Refused);
        }
    }
}
