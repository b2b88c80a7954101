//! `billet config`

mod check;
mod show;

use std::net::{IpAddr, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use billet_api::config::{self, ENROL_PORT, Endpoint, Enrol, Kops, Peer, Source};
use billet_api::identity::PublicKey;
use billet_api::name::DnsName;
use billet_server::client::{discover, key};
use serde::Serialize;

use crate::{ClusterArgs, io};

/// In the home folder.
const RELEASE_KEY: &str = "release.key";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a site config for joining the current cluster
    Init(Init),
    /// Check a site config, a cluster file, or a manifest of HostConfigs, Fleets, PodPools and TrustPolicies (`-` reads
    /// standard input)
    Check {
        /// A file of TOML, YAML or JSON
        file: PathBuf,
        /// Print `valid`, `error` and `warnings` as JSON
        #[arg(long)]
        json: bool,
    },
    /// Print the JSON Schema of the site config, for an editor
    Schema,
    /// Show each value of an approved host's config, and its source
    Show {
        /// Its name
        host: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct Init {
    /// Where hosts reach `billet serve` [default: this machine, port 7443]
    #[arg(long, value_name = "URL")]
    server: Vec<Endpoint>,
    /// Its public key [default: the one that `billet install` made]
    #[arg(long, value_name = "KEY")]
    server_key: Vec<PublicKey>,
    /// Where hosts reach the API server [default: what the cluster says]
    #[arg(long, value_name = "URL")]
    api_server: Option<Endpoint>,
    /// Join through kops-controller: the name of the kOps cluster. `billet serve` is then used only with --server
    #[arg(long, value_name = "CLUSTER")]
    kops: Option<DnsName>,
    /// Where hosts reach kOps's control plane [default: the API server's addresses]
    #[arg(long, value_name = "ADDRESS", requires = "kops")]
    kops_address: Vec<IpAddr>,
    /// The file of the key that will sign updates, which is made if need be, or its public half [default:
    /// ~/release.key]
    #[arg(long, value_name = "FILE", env = "BILLET_RELEASE_KEY")]
    release_key: Option<PathBuf>,
    /// Leave out [update]. Hosts that start with no release key can never be updated
    #[arg(long)]
    no_release_key: bool,
    /// Write to this new file instead of standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    match command {
        Command::Init(args) => init(cluster, args),
        Command::Check { file, json } => check::run(&file, json),
        Command::Schema => {
            io::json(&config::schema::generate());
            Ok(())
        }
        Command::Show { host, json } => show::run(cluster, &host, json),
    }
}

/// Reads and checks a site config, and shows its warnings.
pub fn load(path: &Path) -> Result<(Vec<u8>, Source)> {
    let (name, bytes) = io::read(path)?;
    let source = check(&name, &bytes)?;
    Ok((bytes, source))
}

/// The config in a file, or the defaults if none is given.
pub fn load_or_default(path: Option<&Path>) -> Result<config::Config> {
    path.map_or_else(|| Ok(config::Config::default()), |path| Ok(load(path)?.1.config().clone()))
}

pub fn parse(name: &str, bytes: &[u8]) -> Result<Source> {
    let source = Source::parse(name, bytes)?;
    source.check_static_pods(name)?;
    Source::check_strictly(&[(name, &source)], None)?;
    Ok(source)
}

fn check(name: &str, bytes: &[u8]) -> Result<Source> {
    let source = parse(name, bytes)?;
    source.config().warnings().iter().for_each(|warning| io::remark("warning", &format!("{name}: {warning}")));
    Ok(source)
}

/// A host learns its release keys only from its image or its ESP, so one that starts with none is never updated.
fn release_key(given: Option<PathBuf>) -> Result<PublicKey> {
    let in_home = || std::env::home_dir().map(|home| home.join(RELEASE_KEY));
    let path = given.or_else(in_home).context("there is no home folder for the release key; give --release-key")?;
    match path.to_str().filter(|text| text.starts_with("ed25519:")) {
        Some(public) => public.parse().map_err(|cause| anyhow!("--release-key: {cause}")),
        None => crate::release::ensure_key(&path).context("--release-key"),
    }
}

fn init(cluster: &ClusterArgs, args: Init) -> Result<()> {
    #[derive(Serialize)]
    struct File {
        version: u32,
        enrol: Option<Enrol>,
        kops: Option<Kops>,
        update: Option<Update>,
        cluster: config::Cluster,
    }
    #[derive(Serialize)]
    struct Update {
        keys: [PublicKey; 1],
    }

    let mut enrol = Enrol { servers: args.server, server_keys: args.server_key };
    let mut kops = args.kops.map(|name| Kops { cluster: Some(name), addresses: args.kops_address });
    let is_native = kops.is_none() || !enrol.servers.is_empty();
    let (mut cluster, mut remarks) = cluster.with(async |cluster| {
        if is_native && enrol.server_keys.is_empty() {
            enrol.server_keys.extend(key::read(cluster).await?.iter().flat_map(key::Keyring::public));
        }
        if let Some(kops) = &mut kops {
            let found =
                discover::kops_addresses(cluster, &kops.api_server().context("--kops: the name is too long")?.host())
                    .await?;
            kops.addresses = if kops.addresses.is_empty() { found } else { kops.addresses.clone() };
        }
        if kops.is_some() { discover::kops_site_config(cluster).await } else { discover::site_config(cluster).await }
    })?;
    cluster.api_server = args.api_server.or(kops.as_ref().and_then(Kops::api_server)).or(cluster.api_server);
    if is_native && enrol.server_keys.is_empty() {
        remarks.push("the cluster has no server key yet; run `billet install`, then this command again".into());
    }
    if !is_native {
        remarks.push(
            "kOps knows a host only by the name that it proposes: approve it with --instance-group, and without --name"
                .into(),
        );
    } else if enrol.servers.is_empty() {
        enrol.servers.extend(cluster.api_server.as_ref().and_then(this_machine));
        remarks.push(match enrol.servers.first() {
            Some(server) => {
                format!("taking it that `billet serve` will run here, at {server}; --server says otherwise")
            }
            None => "set enrol.servers to where hosts reach `billet serve`, or give --server".into(),
        });
    }
    remarks.iter().for_each(|remark| io::remark("note", remark));

    let update = if args.no_release_key { None } else { Some(Update { keys: [release_key(args.release_key)?] }) };
    let enrol = is_native.then_some(enrol);
    let body = toml::to_string(&File { version: config::VERSION, enrol, kops, update, cluster })?;
    let text = format!("# Billet site config. It holds no secret.\n{body}");
    check("the derived config", text.as_bytes())?;
    match args.out.filter(|path| path != Path::new("-")) {
        // The file there may hold an operator's edits.
        Some(path) => billet_files::create(&path, text.as_bytes(), 0o644)
            .with_context(|| format!("cannot create {}", path.display())),
        None => {
            io::print(&text);
            Ok(())
        }
    }
}

/// This machine's address on the way to the API server. Connecting a UDP socket sends nothing.
fn this_machine(api_server: &Endpoint) -> Option<Endpoint> {
    let route = |any: &str| {
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect((api_server.host(), api_server.port)).ok()?;
        socket.local_addr().ok()
    };
    let ip = route("0.0.0.0").or_else(|| route("::"))?.ip().to_canonical();
    Some(Endpoint { peer: Peer::Ip(ip), port: ENROL_PORT })
}
