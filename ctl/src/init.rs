//! `billet init`: makes a site's folder by running the manual's commands, and shows each.

use std::io::IsTerminal;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use billet_api::config::Endpoint;
use billet_api::name::HostName;
use billet_api::text;
use billet_cluster::ClusterFile;
use billet_files::note;
use billet_server::client::key;

use crate::cluster_file::{self, DEFAULT_FILE};
use crate::{ClusterArgs, io};

const CONFIG: &str = "site.toml";
const SPARE: &str = "spare.key";

#[derive(clap::Args)]
pub struct Args {
    /// The site's folder. What it has already is kept, so the command can be run again
    #[arg(value_name = "DIR", default_value = "site")]
    folder: PathBuf,
    /// Install Billet into the kubeconfig's cluster, and make workers for that
    #[arg(long)]
    join: bool,
    /// With --join: where hosts reach `billet serve` [default: this machine, port 7443]
    #[arg(long, value_name = "URL", requires = "join")]
    server: Vec<Endpoint>,
    /// Plan a new cluster, whose control-plane hosts will have these addresses
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', conflicts_with = "join")]
    control_plane: Vec<IpAddr>,
    /// The new cluster's name
    #[arg(long, default_value = "edge", conflicts_with = "join")]
    name: HostName,
    /// Build no image
    #[arg(long)]
    no_image: bool,
    /// Further flags for `billet image`
    #[arg(last = true, value_name = "FLAGS")]
    image: Vec<String>,
}

/// None of its ranges has a control-plane address in it.
fn cluster_file(name: &HostName, addresses: &[IpAddr]) -> String {
    let is_in_ten = |ip: &IpAddr| matches!(ip, IpAddr::V4(ip) if matches!(ip.octets(), [10, 96..112 | 244, ..]));
    let (pods, services) = match addresses {
        [IpAddr::V6(_), ..] => ("fd00:10:244::/48", "fd00:10:96::/108"),
        _ if addresses.iter().any(is_in_ten) => ("172.24.0.0/16", "172.25.0.0/16"),
        _ => ("10.244.0.0/16", "10.96.0.0/12"),
    };
    let host =
        |(index, address)| format!("\n[[control_plane]]\nname = \"cp-{}\"\naddress = \"{address}\"\n", index + 1_usize);
    let hosts: String = addresses.iter().enumerate().map(host).collect();
    format!("version = 1\nname = \"{name}\"\npod_cidrs = [\"{pods}\"]\nservice_cidrs = [\"{services}\"]\n{hosts}")
}

fn billet(words: &[&str]) -> Result<Command> {
    note!("$ billet {}", text::plain(&words.join(" ")));
    let mut command = Command::new(std::env::current_exe()?);
    command.args(words).env_remove("BILLET_CLUSTER").stderr(Stdio::inherit());
    Ok(command)
}

/// Returns what it printed.
fn step(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output()?;
    ensure!(output.status.success(), "that step has failed; mend the cause, and run `billet init` again");
    Ok(output.stdout)
}

fn create(path: &Path, bytes: &[u8]) -> Result<()> {
    billet_files::create(path, bytes, 0o644).with_context(|| format!("cannot create {}", path.display()))
}

fn ask(cluster: &ClusterArgs, args: &mut Args) -> Result<()> {
    ensure!(
        std::io::stdin().is_terminal(),
        "give --join for a cluster that you have, or --control-plane for a new one"
    );
    if let Some(target) = cluster.target()? {
        let answer = io::ask(&format!("Install Billet into {}, and make workers for it? [y/N]", target.name()))?;
        args.join = ["y", "yes"].contains(&&*answer.to_lowercase());
    }
    if !args.join {
        let typed = io::ask("The fixed addresses of the new cluster's control-plane machines, one or three")?;
        let words = typed.split([',', ' ']).filter(|word| !word.is_empty());
        args.control_plane = words
            .map(|word| word.parse().map_err(|_| anyhow!("{word:?} is not an IP address")))
            .collect::<Result<_>>()?;
        ensure!(!args.control_plane.is_empty(), "nothing was done");
    }
    Ok(())
}

fn join(cluster: &ClusterArgs, args: &Args) -> Result<()> {
    let (flags, at) = (cluster.kubeconfig_flags()?, |name: &str| args.folder.join(name).display().to_string());
    let on_cluster = |words: &[&str]| step(billet(words)?.args(&flags));
    if !args.folder.join(".gitignore").exists() {
        create(&args.folder.join(".gitignore"), b"*.key\n/image/\n")?;
    }
    on_cluster(&["install"])?;
    if cluster.with(async |cluster| key::read(cluster).await)?.is_some_and(|keyring| keyring.spare.is_none()) {
        on_cluster(&["key", "spare", &at(SPARE)])?;
    }
    let servers: Vec<String> = args.server.iter().map(|url| format!("--server={url}")).collect();
    let (key, out) = (at("release.key"), at(CONFIG));
    let words =
        ["config", "init", "--release-key", &key, "--out", &out].into_iter().chain(servers.iter().map(String::as_str));
    on_cluster(&words.collect::<Vec<&str>>()).map(drop)
}

pub fn run(cluster: &ClusterArgs, mut args: Args) -> Result<()> {
    let [config, planned, image] = [CONFIG, DEFAULT_FILE, "image"].map(|name| args.folder.join(name));
    if !args.join && args.control_plane.is_empty() && !config.exists() && !planned.exists() {
        ask(cluster, &mut args)?;
    }
    let plan = (!args.control_plane.is_empty()).then(|| cluster_file(&args.name, &args.control_plane));
    plan.iter().try_for_each(|text| ClusterFile::parse("--control-plane", text.as_bytes()).map(drop))?;
    let is_as_planned = |file: ClusterFile| file.control_plane.iter().map(|host| &host.address).eq(&args.control_plane);
    match (&plan, planned.exists()) {
        (Some(_), true) => ensure!(
            is_as_planned(cluster_file::read(&planned)?),
            "{} lists other addresses; edit it",
            planned.display()
        ),
        (Some(_), false) if config.exists() => bail!("{} is of another cluster; give another folder", config.display()),
        (None, true) if args.join => bail!("{} is of a cluster of its own; give another folder", planned.display()),
        _ => {}
    }
    std::fs::create_dir_all(&args.folder).with_context(|| format!("cannot create {}", args.folder.display()))?;
    if let Some(text) = plan.filter(|_| !planned.exists()) {
        create(&planned, text.as_bytes())?;
    }
    if config.exists() {
        io::remark("note", &format!("{} is kept as it is", config.display()));
    } else if planned.exists() {
        create(&config, &step(&mut billet(&["cluster", "config", "--cluster", &planned.to_string_lossy()])?)?)?;
    } else {
        join(cluster, &args)?;
    }

    let (config, image) = (config.to_string_lossy(), image.to_string_lossy());
    let mut build = vec!["image", "--config", &config, "--out", &image];
    build
        .extend(planned.exists().then_some("--control-plane").into_iter().chain(args.image.iter().map(String::as_str)));
    let mut next = Vec::new();
    if args.no_image || !cfg!(linux_commands) {
        next.push((format!("billet {}", build.join(" ")), "on Linux"));
    } else {
        step(&mut billet(&build)?)?;
    }
    next.push((
        format!("sudo billet netboot {image}"),
        "or `billet flash` it to each disk; then switch the machines on",
    ));
    let secrets = if planned.exists() {
        next.push((
            format!("billet cluster init --cluster {}", planned.display()),
            "it asks for the fingerprints on their screens",
        ));
        format!(
            "Keep a copy of {} somewhere safe: whoever has it owns the cluster.",
            args.folder.join("secrets").display()
        )
    } else {
        next.push(("billet serve".into(), "keep it running where hosts reach it"));
        next.push((
            "billet host approve NAME --fingerprint FP".into(),
            "with the fingerprint on each machine's screen",
        ));
        format!("Keep a copy of the .key files in {}, and {SPARE} away from the cluster.", args.folder.display())
    };
    say!("{}\nNext:", text::plain(&secrets));
    crate::show::table(&Vec::from_iter(
        next.into_iter().map(|(command, why)| vec![String::new(), command, format!("# {why}")]),
    ));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_planned_cluster_is_sound_wherever_its_hosts_are() {
        for addresses in ["192.0.2.11", "10.100.0.1 10.100.0.2 10.100.0.3", "10.244.0.1", "10.0.0.1", "2001:db8::11"] {
            let addresses: Vec<IpAddr> = addresses.split(' ').map(|word| word.parse().unwrap()).collect();
            let file = ClusterFile::parse("f", cluster_file(&"a".parse().unwrap(), &addresses).as_bytes()).unwrap();
            assert_eq!(file.control_plane.len(), addresses.len());
            assert!(
                file.pod_cidrs
                    .iter()
                    .chain(&file.service_cidrs)
                    .all(|range| !addresses.iter().any(|ip| range.contains(ip)))
            );
        }
    }
}
