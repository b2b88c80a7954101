//! `billet image`

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use billet_api::arch::Arch;
use billet_api::config::Source;
use billet_api::text;
use billet_api::version::Version;
use billet_image::inputs::{Choice, Inputs, Options, Replacement, Wanted, With};
use billet_image::{BuildRequest, Format, Hardware, SiteConfig, preload};

use crate::io;

#[derive(clap::Args)]
pub struct Args {
    /// Site config to build in (`-` reads standard input)
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to put the artefacts [default: target/image, or target/image-arm64]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The hosts' architecture: `amd64` or `arm64`
    #[arg(long, default_value = "amd64")]
    arch: Arch,
    /// Which of `disk`, `iso` and `netboot` to build
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "disk,iso,netboot")]
    format: Vec<Format>,
    /// `all`, or `virtual` for a smaller image that has drivers for virtual machines only
    #[arg(long, value_name = "SET", default_value = "all")]
    drivers: Hardware,
    /// Take only the drivers, firmware and microcode that the hosts with these records need
    #[arg(long = "for", value_name = "RECORDS", num_args = 1.., conflicts_with = "drivers")]
    hosts: Vec<PathBuf>,
    /// Version of Kubernetes, such as 1.36 or 1.36.2 [default: the pinned one]
    #[arg(long, value_name = "VERSION")]
    kubernetes: Option<Wanted>,
    /// Take Kubernetes and what is paired with it from their official releases [default: for a version past the pinned one]
    #[arg(long)]
    upstream: bool,
    /// Take this official release of containerd, cni-plugins, etcd or coredns, or of runc in place of crun
    #[arg(long, value_name = "NAME=VERSION")]
    with: Vec<With>,
    /// Where the checksums of official releases are kept [default: billet.lock, beside the config]
    #[arg(long, value_name = "FILE")]
    lock: Option<PathBuf>,
    /// Leave out kubelet and kube-proxy: a host enrols and can be managed, but is no Node
    #[arg(long, conflicts_with_all = ["kubernetes", "control_plane"])]
    without_kubernetes: bool,
    /// Add etcd, Kubernetes's servers, CoreDNS and this `billet`, for `billet cluster init`
    #[arg(long)]
    control_plane: bool,
    /// Your own version for this image, by which it is rolled out [default: Billet's version]
    #[arg(long, value_name = "VERSION")]
    release: Option<Version>,
    /// Use this package, tar archive or program in place of a pinned input
    #[arg(long, value_name = "NAME=PATH-or-URL@sha256:HASH")]
    input: Vec<Replacement>,
    /// Build in a container image, from an archive that `docker save`, `podman save` or `skopeo copy` wrote
    #[arg(long, value_name = "[NAME=]FILE")]
    preload: Vec<preload::Archive>,
    /// The static agent [default: billet-agent beside this program, or one compiled from its source]
    #[arg(long, value_name = "FILE", env = "BILLET_AGENT")]
    agent: Option<PathBuf>,
    /// For --control-plane: the `billet` that its hosts run [default: this one]
    #[arg(long, value_name = "FILE", env = "BILLET_MANAGER")]
    manager: Option<PathBuf>,
    /// Where downloads and compressed roots are kept [default: $BILLET_CACHE, or ~/.cache/billet]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Use only what the cache holds
    #[arg(long)]
    offline: bool,
    /// Take nothing that is not pinned: no successor of a Debian package, and no release that the lock file lacks
    #[arg(long)]
    locked: bool,
    /// Only fill the cache, so that later builds are quick and work offline
    #[arg(long)]
    prepare: bool,
}

pub fn run(args: Args) -> Result<()> {
    let options = Options { arch: args.arch, cache: args.cache, offline: args.offline, locked: args.locked };
    let mut inputs = Inputs::pinned(&options)?;
    let choice = Choice {
        kubernetes: args.kubernetes,
        upstream: args.upstream,
        with: args.with,
        replacements: args.input,
        is_control_plane: args.control_plane,
        without_kubernetes: args.without_kubernetes,
        is_virtual: args.drivers == Hardware::Virtual,
        lock: args.lock.unwrap_or_else(|| args.config.clone().unwrap_or_default().with_file_name("billet.lock")),
    };
    for warning in inputs.choose(&choice, &text::timestamp(UNIX_EPOCH.elapsed()?.as_secs()))? {
        io::remark("warning", &warning);
    }
    let kubernetes = inputs.pin("kubernetes-node").ok().and_then(|pin| pin.version.parse().ok());
    let config = args.config.as_deref().map(|path| site_config(path, kubernetes.as_ref())).transpose()?;
    let needs = (!args.hosts.is_empty()).then(|| crate::hardware::needs(&mut inputs, &args.hosts)).transpose()?;
    let is_foreign = args.control_plane && args.manager.is_none() && args.arch != Arch::OWN;
    ensure!(!is_foreign, "give the `billet` of the package for {} with --manager", args.arch);
    let billet = std::env::current_exe()?;
    let agent = args.agent.map_or_else(|| crate::agent::find(&billet, args.arch, inputs.cache(), args.offline), Ok)?;
    let agent = std::fs::read(&agent).with_context(|| format!("cannot read the agent {}", agent.display()))?;
    let manager = args.manager.unwrap_or(billet);
    let request = BuildRequest {
        agent: &agent,
        name: args.release.as_ref(),
        config: config.as_ref(),
        images: &args.preload,
        formats: &args.format,
        hardware: if needs.is_some() { Hardware::Chosen } else { args.drivers },
        needs: needs.as_ref(),
        control_plane: args.control_plane.then_some(&manager),
    };
    if args.prepare {
        return billet_image::prepare(&mut inputs, &request);
    }
    let out = args.out.unwrap_or_else(|| {
        if args.arch.is_default() { "target/image".into() } else { format!("target/image-{}", args.arch).into() }
    });
    billet_image::build(&mut inputs, &request, &out)?;
    for name in args.format.iter().map(|format| format.name()).chain(["billet.efi", "root.erofs", "billet-agent"]) {
        let path = out.join(name);
        let size = if path.is_dir() { String::new() } else { format!("{:.1} MB", path.metadata()?.len() as f64 / 1e6) };
        say!("{size:>11}  {}", path.display());
    }
    Ok(())
}

/// Reads the config, and checks it for the image's own version of Kubernetes.
fn site_config(path: &Path, kubernetes: Option<&Version>) -> Result<SiteConfig> {
    let (name, bytes) = io::read(path)?;
    let source = Source::parse(&name, &bytes)?;
    source.check_static_pods(&name)?;
    Source::check_strictly(&[(&name, &source)], kubernetes)?;
    source.config().warnings().iter().for_each(|warning| io::remark("warning", &format!("{name}: {warning}")));
    Ok(SiteConfig { bytes, source, folder: path.parent().unwrap_or(path).into() })
}
