//! Stands in for each command that needs Linux, in a `billet` that lacks them.

use anyhow::Result;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// They are not looked at
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<std::ffi::OsString>,
}

pub fn run(_: Args) -> Result<()> {
    crate::needs_linux()
}
