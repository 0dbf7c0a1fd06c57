//! The `env` command.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use crate::libraries::Libraries;

#[derive(clap::Args)]
#[command(after_help = "Use it as: eval \"$(gilboa env)\"")]
pub struct Args {}

pub fn main(_: Args) -> anyhow::Result<ExitCode> {
    let (name, value) = Libraries::unpack()?.select_plugin();
    let pieces: Vec<_> = value.as_bytes().split(|&byte| byte == b'\'').collect();
    let quoted = pieces.join(&b"'\\''"[..]);
    io::stdout().write_all(&[b"export ", name.as_bytes(), b"='", &quoted, b"'\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}
