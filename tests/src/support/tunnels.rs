//! The mesh and declared WireGuard links, as an operator sets them up and sees them.

use anyhow::{Context, Result};
use billet_qemu::wait_for;
use serde_json::{Value, json};

use super::{Host, Site};

pub const MESH: &str = "[mesh]\nenabled = true\n";

/// The entry of a peer in `billet net`, once its path is as `expected`.
pub fn peer(site: &Site, host: &Host, name: &str, expected: &str) -> Result<Value> {
    let mut net = Value::Null;
    let found = wait_for(&format!("the path from {} to {name} to be {expected:?}", host.name), 240, || {
        net = site.json(&["net", &host.name]).unwrap_or_default()["tunnels"].take();
        let mut peers = net.as_array().into_iter().flatten().flat_map(|tunnel| tunnel["peers"].as_array()).flatten();
        let peer = peers.find(|peer| peer["name"] == name).cloned().unwrap_or_default();
        Ok((!net.is_null() && peer["path"].as_str().unwrap_or_default() == expected).then_some(peer))
    });
    found.with_context(|| format!("{net:#}"))
}

/// Has two hosts declare a link to each other, with the addresses 10.8.0.1 and 10.8.0.2. The first must be reachable.
pub fn declare_vpn(site: &Site, hosts: [&Host; 2], endpoint: &str) -> Result<()> {
    let own =
        |index: usize| format!("[network.wireguard.vpn]\nport = 51000\naddresses = ['10.8.0.{}/24']\n", index + 1);
    let apply = |index: usize, more: &str| {
        site.host_config(&format!("vpn{index}"), json!({ "host": hosts[index].name }), &(own(index) + more))
    };
    (0..2).try_for_each(|index| apply(index, ""))?;
    for (index, other, endpoint) in [(0, 1, String::new()), (1, 0, format!("endpoint = '{endpoint}:51000'"))] {
        let said = hosts[other].vm.expect("vpn: its public key is ")?.text;
        let key = said.rsplit(' ').next().unwrap_or_default();
        apply(
            index,
            &format!(
                "[network.wireguard.vpn.peers.other]\npublic_key = '{key}'\nallowed_ips = ['10.8.0.{}/32']\n{endpoint}",
                other + 1
            ),
        )?;
    }
    peer(site, hosts[1], "other", "direct").map(drop)
}
