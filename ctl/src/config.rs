//! `billet config`

use std::io::Write;
use std::net::{IpAddr, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use billet_api::config::{self, ENROL_PORT, Endpoint, Enrol, Kops, Peer, Source, host_config};
use billet_api::identity::PublicKey;
use billet_api::input::{self, MAX_DUMP};
use billet_api::name::DnsName;
use billet_cluster::ClusterFile;
use billet_server::fleet::Fleet;
use billet_server::{discover, key};
use serde::Serialize;

use crate::{ClusterArgs, io};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a site config for joining the current cluster
    Init(Init),
    /// Check a site config, a manifest of HostConfigs, a Fleet or a cluster file (`-` reads standard input)
    Check {
        /// A file of TOML or YAML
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
    /// Write to this new file instead of standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    match command {
        Command::Init(args) => init(cluster, args),
        Command::Check { file, json } => check_file(&file, json),
        Command::Schema => {
            io::json(&config::schema::generate());
            Ok(())
        }
        Command::Show { host, json } => crate::config_show::run(cluster, &host, json),
    }
}

fn check_file(path: &Path, json: bool) -> Result<()> {
    let verdict = io::read_up_to(MAX_DUMP, path).and_then(|(name, bytes)| {
        let configs = input::decode_up_to(MAX_DUMP, &name, &bytes).ok().filter(|text| host_config::is_manifest(text));
        // A Fleet that is too broken to be read as YAML is still no TOML.
        let names_fleet = |line: &str| line.starts_with("kind:") && line.to_lowercase().contains("fleet");
        let seems_fleet = String::from_utf8_lossy(&bytes).lines().any(names_fleet);
        let has_fleet = input::manifest(&name, &bytes).is_ok_and(|all| all.iter().any(|one| one["kind"] == "Fleet"));
        if has_fleet || (seems_fleet && configs.is_none()) {
            return Ok(Fleet::parse(&name, &bytes).map(|_| ("the Fleet is valid".into(), Vec::new()))?);
        }
        let table = input::decode(&name, &bytes).ok().and_then(|text| text.parse::<toml::Table>().ok());
        if table.is_some_and(|table| table.contains_key("control_plane")) {
            let warnings = ClusterFile::parse(&name, &bytes)?.warnings();
            warnings.iter().for_each(|warning| io::remark("warning", warning));
            return Ok(("the cluster file is valid".into(), warnings));
        }
        Ok(match configs {
            Some(text) => match host_config::check_manifest(&name, &text)? {
                1 => ("the HostConfig is valid".into(), Vec::new()),
                count => (format!("the {count} HostConfigs are valid"), Vec::new()),
            },
            None => ("the config is valid".into(), check(&name, &bytes)?.config().warnings()),
        })
    });
    if json {
        let warnings = verdict.as_ref().map_or(&[][..], |(_, warnings)| warnings);
        let error = verdict.as_ref().err().map(|error| format!("{error:#}"));
        io::json(&serde_json::json!({ "valid": verdict.is_ok(), "error": error, "warnings": warnings }));
    } else if let Ok((line, _)) = &verdict {
        say!("{line}");
    }
    verdict.map(drop)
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

fn check(name: &str, bytes: &[u8]) -> Result<Source> {
    let source = Source::parse(name, bytes)?;
    source.check_static_pods(name)?;
    source.config().warnings().iter().for_each(|warning| io::remark("warning", &format!("{name}: {warning}")));
    Ok(source)
}

fn init(cluster: &ClusterArgs, args: Init) -> Result<()> {
    #[derive(Serialize)]
    struct File {
        version: u32,
        enrol: Option<Enrol>,
        kops: Option<Kops>,
        cluster: config::Cluster,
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
        discover::site_config(cluster).await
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

    let body = toml::to_string(&File { version: config::VERSION, enrol: is_native.then_some(enrol), kops, cluster })?;
    let text = format!("# Billet site config. It holds no secret.\n{body}");
    check("the derived config", text.as_bytes())?;
    match args.out.filter(|path| path != Path::new("-")) {
        Some(path) => create(&path, &text).with_context(|| format!("cannot create {}", path.display())),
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

/// Never overwrites: the file there may hold an operator's edits.
fn create(path: &Path, text: &str) -> std::io::Result<()> {
    let mut file = std::fs::File::create_new(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}
