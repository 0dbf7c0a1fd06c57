//! Whether the loader will preload a library into a program.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Result, ensure};

use crate::libraries::{Architecture, locate_program};

/// Fails, saying why, if the preloaded simulator cannot show its cards to `program`.
pub fn check_preloadable(program: &OsStr) -> Result<()> {
    ensure!(
        Architecture::NATIVE != Architecture::Aarch64,
        "the simulator decodes x86 instructions, and cannot run on {}",
        Architecture::NATIVE.name()
    );
    let Some(file) = locate_program(program).and_then(|path| File::open(path).ok()) else {
        return Ok(());
    };
    let (name, metadata) = (program.display(), file.metadata()?);
    // SAFETY: it takes no argument.
    let changes_user =
        metadata.mode() & libc::S_ISUID != 0 && metadata.uid() != unsafe { libc::getuid() };
    ensure!(
        !changes_user,
        "{name} is set-user-ID, so the simulator's library cannot be preloaded into it"
    );
    let is_the_loader = name.to_string().contains("/ld-");
    ensure!(
        is_the_loader || has_interpreter(&file) != Some(false),
        "{name} is linked statically, so the simulator's library cannot be preloaded into it: \
         link it dynamically, or use --vm"
    );
    Ok(())
}

/// Whether an ELF file names a loader; `None` for any other file.
fn has_interpreter(file: &File) -> Option<bool> {
    let field = |offset: u64, width: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..width], offset).ok().map(|()| u64::from_le_bytes(bytes))
    };
    let (table, entry_size, entries) = match &field(0, 5)?.to_le_bytes()[..5] {
        b"\x7fELF\x01" => (field(28, 4)?, field(42, 2)?, field(44, 2)?),
        b"\x7fELF\x02" => (field(32, 8)?, field(54, 2)?, field(56, 2)?),
        _ => return None,
    };
    Some((0..entries).any(|index| {
        field(table.saturating_add(index * entry_size), 4) == Some(libc::PT_INTERP.into())
    }))
}
