//! The `install` command.

#[derive(clap::Args)]
pub struct Args {}

pub fn install(_: Args) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("this command is not built yet")
}

pub fn uninstall(_: Args) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("this command is not built yet")
}
