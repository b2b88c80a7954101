//! `billet install`, `billet serve` and `billet server-image`

use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::config::ENROL_PORT;
use billet_image::inputs::{Inputs, Options};
use billet_server::client::{Cluster, key};
use billet_server::operator::{deployment, install, provider};
use billet_server::serve::page::Listener;
use billet_server::serve::{OPEN_FILES, Server, Settings};
use ipnet::IpNet;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::{ClusterArgs, io};

const DAY: Duration = Duration::from_secs(86_400);

#[derive(clap::Args)]
pub struct Install {
    /// Print the manifests instead, and touch no cluster
    #[arg(long)]
    print: bool,
    /// Also let kops-controller read Hosts
    #[arg(long)]
    kops: bool,
    /// Also add the kinds and rights of the Cluster API provider
    #[arg(long)]
    cluster_api: bool,
    /// Also let the server approve the machines that a TrustPolicy lists. It can then write any Host
    #[arg(long)]
    admit_listed: bool,
    /// Also run two replicas of `billet serve` on the control plane, from this image
    #[arg(long, value_name = "NAME:TAG", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    image: Option<String>,
}

#[derive(clap::Args)]
pub struct Pack {
    /// The OCI archive to write
    #[arg(long, value_name = "FILE", default_value = "billet-server.tar")]
    out: PathBuf,
    /// Use only what the cache holds
    #[arg(long)]
    offline: bool,
}

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen for hosts
    #[arg(long, value_name = "ADDRESS:PORT", default_value_t = (Ipv6Addr::UNSPECIFIED, ENROL_PORT).into())]
    listen: SocketAddr,
    /// Where to answer /healthz, /readyz and /metrics, over plain HTTP
    #[arg(long, value_name = "ADDRESS:PORT")]
    health: Option<SocketAddr>,
    /// Where to serve the fleet page. Any address but a loopback one needs a certificate
    #[arg(long, value_name = "ADDRESS:PORT")]
    review: Option<SocketAddr>,
    /// The fleet page's certificate and its chain, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["review", "review_key"])]
    review_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "review_cert")]
    review_key: Option<PathBuf>,
    /// How long certificates last, from 10m to 365d [default: 3d for client ones, 365d for serving ones]
    #[arg(long, value_name = "TIME", value_parser = |text: &str| lifetime(text, 365))]
    certificate_lifetime: Option<Duration>,
    /// A range that no serving certificate may name, beside the cluster's own
    #[arg(long, value_name = "CIDR")]
    reserve: Vec<IpNet>,
    /// A folder that `billet release` keeps, to serve to hosts
    #[arg(long, value_name = "DIR")]
    releases: Option<PathBuf>,
    /// Wait for the API server, and for Billet to be installed in it, instead of failing
    #[arg(long)]
    wait: bool,
}

pub fn lifetime(text: &str, most_days: u64) -> Result<Duration, String> {
    let units = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)];
    let seconds =
        units.iter().find_map(|(unit, size)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(*size));
    let seconds = seconds.filter(|seconds| (600..=most_days * 86_400).contains(seconds));
    seconds.map(Duration::from_secs).ok_or_else(|| format!("expected a time from 10m to {most_days}d, such as 12h"))
}

pub fn install(cluster: &ClusterArgs, args: Install) -> Result<()> {
    let mut manifests = install::manifests(args.kops, args.image.as_deref());
    if args.cluster_api {
        manifests += &format!("---\n{}", provider::components());
    }
    if args.admit_listed {
        manifests += &format!("---\n{}", install::ADMIT_LISTED);
    }
    if args.print {
        io::print(&manifests);
        return Ok(());
    }
    cluster.with(async |cluster| {
        install::apply(cluster, &manifests, |line| say!("{line}")).await?;
        crate::key::print(&key::ensure(cluster).await?);
        if args.image.is_some() {
            io::remark(
                "note",
                &format!("hosts reach the server on port {} of the control plane's nodes", deployment::NODE_PORT),
            );
        }
        Ok(())
    })
}

pub fn pack(args: Pack) -> Result<()> {
    let mut inputs =
        Inputs::pinned(&Options { arch: billet_api::arch::Arch::OWN, offline: args.offline, ..Options::default() })?;
    let name = concat!("billet-server:", env!("CARGO_PKG_VERSION"));
    let archive = billet_image::container::server(&mut inputs, &std::env::current_exe()?, name)?;
    billet_files::write(&args.out, &archive, 0o644).with_context(|| format!("cannot write {}", args.out.display()))?;
    say!("{:.1} MB  {}", archive.len() as f64 / 1e6, args.out.display());
    Ok(())
}

async fn until_installed(cluster: &Cluster) {
    let mut last = String::new();
    loop {
        let cause = match crate::answered(Duration::from_secs(20), key::read(cluster)).await {
            Ok(Some(_)) => break,
            Ok(None) => "the cluster has no server key yet".into(),
            Err(error) => format!("{error:#}"),
        };
        if std::mem::replace(&mut last, cause) != last {
            io::remark("waiting", &last);
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

pub fn run(cluster: &ClusterArgs, args: Args) -> Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false).init();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    if most < OPEN_FILES {
        io::remark(
            "warning",
            &format!("each host keeps a connection open, and this process may have only {most} files"),
        );
    }
    if let Some(folder) = &args.releases {
        std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    }
    let settings = Settings {
        listen: args.listen,
        health: args.health,
        client_lifetime: args.certificate_lifetime.unwrap_or(3 * DAY),
        serving_lifetime: args.certificate_lifetime.unwrap_or(365 * DAY),
        reserved: args.reserve,
        releases: args.releases,
    };
    crate::runtime()?.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut stop = std::pin::pin!(async {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        });
        let (cluster, tls) = (cluster.connect().await?, args.review_cert.as_deref().zip(args.review_key.as_deref()));
        if args.wait {
            tokio::select! {
                () = until_installed(&cluster) => {}
                () = &mut stop => return Ok(()),
            }
        }
        let page = match args.review {
            Some(address) => Some(Listener::open(address, tls).await?),
            None => None,
        };
        let starting = tokio::time::timeout(Duration::from_secs(120), Server::start(cluster, settings));
        let server = tokio::select! {
            started = starting => started.ok().context("the API server did not answer within 120 s")??,
            () = &mut stop => return Ok(()),
        };
        say!("server key {}", server.key());
        say!("listening on {}", server.address()?);
        if let Some(page) = page {
            say!("the fleet page is at {}", page.start(&server)?);
        }
        billet_server::run_until(server, stop).await
    })
}
