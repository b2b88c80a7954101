//! The mesh's throughput between two hosts, beside that of a plain WireGuard link between the same two.

use std::net::IpAddr;

use anyhow::{Context, Result};
use billet_qemu::Lab;
use serde_json::json;

use super::report::Runs;
use super::{Measure, measure};
use crate::support::tunnels::{MESH, declare_vpn, peer};
use crate::support::{Host, Kit, Site, pods};

const MEGABYTES: u32 = 15;
/// Single transfers differ by more than the budget, so it takes many.
const PAIRS: usize = 12;

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let site = Site::start(kit, lab)?;
    let mut hosts = [1, 2]
        .into_iter()
        .map(|number| Host::boot(lab, &site.machine(number, MESH)?))
        .collect::<Result<Vec<Host>>>()?;
    hosts.iter_mut().try_for_each(|host| host.approve(&site))?;
    let address = site.json(&["status", &hosts[0].name])?["addresses"].take();
    let gateway = address[0].as_str().context("the host has no address")?;
    billet_qemu::network::ip(&format!("route add 10.244.0.0/16 via {gateway}"))?;
    peer(&site, &hosts[1], &hosts[0].name, "direct")?;
    declare_vpn(&site, [&hosts[0], &hosts[1]], gateway)?;
    for (host, name) in hosts.iter().zip(["sink", "source"]) {
        let mut probe = pods::probe(name);
        probe["spec"]["nodeName"] = json!(host.name);
        site.run(&probe)?;
    }
    site.eventually("sink", "nc -ll -p 9000 -e sh -c 'cat > /dev/null' > /dev/null 2>&1 &")?;
    let in_mesh: IpAddr = Host::ips(&hosts[0].ready(&site)?)[0];

    let [mut mesh, mut plain]: [Runs; 2] = Default::default();
    for pair in 0..PAIRS {
        let mut turns = [(&mut mesh, in_mesh.to_string()), (&mut plain, "10.8.0.1".into())];
        turns.rotate_left(pair % 2);
        for (runs, target) in turns {
            let send = format!("dd if=/dev/zero bs=1000000 count={MEGABYTES} 2> /dev/null | nc {target} 9000");
            let clock = "cut -d ' ' -f 1 /proc/uptime";
            let said = site.eventually("source", &format!("{clock} && {send} && {clock}"))?;
            let times = said.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
            runs.add(f64::from(8 * MEGABYTES) / (times[1] - times[0]));
        }
    }
    Ok(vec![
        mesh.measure("mesh_throughput", "Mbit/s", None),
        plain.measure("wireguard_throughput", "Mbit/s", None),
        measure("mesh_loss", 100.0 * (1.0 - mesh.median() / plain.median()), "%", Some(10.0)),
    ])
}
