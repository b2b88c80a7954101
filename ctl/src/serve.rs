//! `billet install` and `billet serve`

use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::config::ENROL_PORT;
use billet_server::serve::{Server, Settings};
use billet_server::{install, key};
use ipnet::IpNet;
use tokio::signal::unix::{SignalKind, signal};

use crate::ClusterArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen for hosts
    #[arg(long, value_name = "ADDRESS:PORT", default_value_t = (Ipv6Addr::UNSPECIFIED, ENROL_PORT).into())]
    listen: SocketAddr,
    /// How long certificates last, from 10m to 365d. Hosts renew them halfway
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = lifetime)]
    certificate_lifetime: Duration,
    /// A range that no serving certificate may name, beside the cluster's own
    #[arg(long, value_name = "CIDR")]
    reserve: Vec<IpNet>,
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let units = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)];
    let seconds =
        units.iter().find_map(|(unit, size)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(*size));
    let seconds = seconds.filter(|seconds| (600..=365 * 86_400).contains(seconds));
    seconds.map(Duration::from_secs).ok_or_else(|| "expected a time from 10m to 365d, such as 12h".into())
}

pub fn install(cluster: &ClusterArgs, print: bool) -> Result<()> {
    if print {
        crate::io::print(install::MANIFESTS);
        return Ok(());
    }
    cluster.with(async |cluster| {
        install::apply(cluster, |line| say!("{line}")).await?;
        say!("server key {}", key::ensure(cluster).await?.public());
        Ok(())
    })
}

pub fn run(cluster: &ClusterArgs, args: Args) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    crate::runtime()?.block_on(async {
        let settings = Settings { listen: args.listen, lifetime: args.certificate_lifetime, reserved: args.reserve };
        let starting =
            tokio::time::timeout(Duration::from_secs(120), Server::start(cluster.connect().await?, settings));
        let server = starting.await.context("the API server did not answer within 120 s")??;
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        say!("server key {}", server.key());
        say!("listening on {}", server.address()?);
        tokio::select! {
            () = server.run() => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    })
}
