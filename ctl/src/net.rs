//! `billet net`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use billet_api::input::MAX_DUMP;
use billet_api::net::node_ip::{self, Network, iproute};
use billet_api::text;
use serde_json::json;

use crate::{ClusterArgs, io, ops};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Its name, or its fingerprint
    #[arg(required = true)]
    host: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    way: ops::Way,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show which node IPs a host would choose, and why
    Explain(Explain),
}

#[derive(clap::Args)]
pub struct Explain {
    /// The output of `ip -d -j addr` (`-` reads standard input)
    #[arg(long, value_name = "FILE")]
    addr: PathBuf,
    /// The output of `ip -j route` or of `ip -j -6 route`; give both
    #[arg(long, value_name = "FILE")]
    route: Vec<PathBuf>,
    /// The site config [default: none]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print `nodeIPs`, `reasons`, `warnings` and `kubeletFlags` as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(cluster: &ClusterArgs, Args { command, host, json, way }: Args) -> Result<()> {
    match command {
        Some(Command::Explain(args)) => explain(args),
        None => ops::status::net(
            cluster,
            ops::Reading { target: ops::Target { host: host.unwrap_or_default(), way }, json },
        ),
    }
}

fn explain(args: Explain) -> Result<()> {
    io::uses_standard_input(args.route.iter().chain([&args.addr]).chain(&args.config))?;
    let config = crate::config::load_or_default(args.config.as_deref())?;
    let mut network = Network::default();
    for path in &args.route {
        let (name, bytes) = io::read_up_to(MAX_DUMP, path)?;
        network.routes.extend(iproute::routes(&name, &bytes)?);
    }
    let (name, bytes) = io::read_up_to(MAX_DUMP, &args.addr)?;
    network.addresses = iproute::addresses(&name, &bytes, &network.routes)?;

    let choice = node_ip::choose(&config, &network, &[]);
    let ips = choice.patience().map(|_| choice.ips()).unwrap_or_default();
    let mut reasons: Vec<String> = choice.picks.iter().map(|pick| pick.reason.clone()).collect();
    let mut warnings = if ips.is_empty() { Vec::new() } else { choice.warnings.clone() };
    if let (Some(primary), true) = (choice.picks.first(), ips.is_empty() && !choice.ips().is_empty()) {
        reasons.push(format!("the host waits for an {} address, because that family comes first", primary.family));
    } else if let (Some(wait), true) = (choice.patience(), choice.is_short()) {
        warnings.push(format!(
            "the host waits {} s for its other family, and is single-stack until that comes",
            wait.as_secs()
        ));
    }
    warnings.extend(
        args.route.is_empty().then(|| "no --route was given, so the machine is taken to have no routes".into()),
    );
    reasons.extend(choice.picks.iter().flat_map(|pick| &pick.passed_over).map(|other| format!("not chosen: {other}")));
    reasons.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
    let flags = if ips.is_empty() { Vec::new() } else { node_ip::kubelet_flags(&config, &ips) };

    if args.json {
        io::json(&json!({ "nodeIPs": ips, "reasons": reasons, "warnings": warnings, "kubeletFlags": flags }));
    } else {
        say!("Node IPs: {}", if ips.is_empty() { "none".into() } else { text::list(&ips) });
        reasons.iter().for_each(|reason| say!("  {}", text::plain(reason)));
        flags.iter().take(1).for_each(|_| say!("kubelet gets {}", flags.join(" ")));
    }
    let missing = choice.picks.iter().filter(|pick| pick.ip.is_none()).map(|pick| pick.reason.as_str());
    ensure!(!ips.is_empty(), "there is no node IP: {}", missing.collect::<Vec<&str>>().join("; "));
    Ok(())
}
