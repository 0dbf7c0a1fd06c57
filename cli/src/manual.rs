//! A hidden command that writes the man pages and shell completions, for packagers.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::files;

/// Each shell, and where it looks for completions under `/usr/share`.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/gilboa"),
    (Shell::Fish, "fish/vendor_completions.d/gilboa.fish"),
    (Shell::Zsh, "zsh/vendor-completions/_gilboa"),
];

#[derive(clap::Args)]
pub struct Args {
    /// The directory that stands for /usr/share
    directory: PathBuf,
}

pub fn main(args: Args, command: clap::Command) -> Result<ExitCode> {
    let pages = args.directory.join("man/man1");
    files::create_directories(&pages)?;
    clap_mangen::generate_to(command.clone(), &pages)
        .with_context(|| format!("cannot write to {}", pages.display()))?;

    // The generators would offer hidden commands too.
    let shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("gilboa").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    for (shell, place) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "gilboa", &mut script);
        let path = args.directory.join(place);
        files::create_directories(files::parent(&path))?;
        fs::write(&path, script).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
