//! `billet version check`

use anyhow::Result;
use billet_api::version::{self, Version};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say whether a kubelet may move between two Kubernetes versions
    Check {
        /// The version that it has
        #[arg(long, value_name = "VERSION")]
        from: Version,
        /// The version that it would get
        #[arg(long, value_name = "VERSION")]
        to: Version,
        /// The version of an API server that it would work with; give one for each
        #[arg(long, value_name = "VERSION")]
        api_server: Vec<Version>,
        /// Let it move to an older version
        #[arg(long)]
        allow_downgrade: bool,
    },
}

pub fn run(Command::Check { from, to, api_server, allow_downgrade }: Command) -> Result<()> {
    api_server.iter().try_for_each(|theirs| version::check_skew(&to, theirs))?;
    if !allow_downgrade {
        version::check_order("kubelet", &from, &to)?;
    }
    say!("kubelet may move from {from} to {to}");
    Ok(())
}
