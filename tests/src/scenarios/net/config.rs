//! Config that is kept in the cluster.

use anyhow::Result;
use billet_qemu::network::IPV4;
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, refused};

/// A host gets its address from three layers, undoes a change that cuts it off, and boots without the server.
pub fn layers(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    let own = |address: &str| format!("network.links.uplink.addresses = ['{address}']");
    site.host_config(
        "site",
        json!({}),
        &format!("network.dns = ['{IPV4}']\n[network.links.uplink]\nmatch.name = 'en*'\nmtu = 1400"),
    )?;
    site.host_config(
        "edge",
        json!({ "instanceGroup": "edge" }),
        &format!("[network.links.uplink]\nmtu = 1450\ngateways = ['{IPV4}']"),
    )?;
    site.host_config("core", json!({ "instanceGroup": "core" }), "network.links.uplink.mtu = 1300")?;
    site.host_config("edge-7", json!({ "host": "edge-7" }), &own("192.0.2.17/24"))?;
    assert!(site.host_config("both", json!({ "host": "a", "instanceGroup": "b" }), "").is_err());

    let mut machine = site.machine(1, "")?;
    machine.kernel_arguments("billet.node.name=edge-7");
    let host = Host { name: "edge-7".into(), ..Host::boot(lab, &machine)? };
    host.listed(&site)?;
    refused(&mut site.command(&["config", "show", "edge-7"]), "no approved host is called edge-7")?;
    site.billet(&["host", "approve", "edge-7", "--fingerprint", &host.fingerprint, "--instance-group", "edge"])?;
    let ips = host.node_ips(&site)?;
    assert_eq!(ips, "192.0.2.17, 2001:db8:0:1:5054:ff:fe00:1");
    let starts = host.vm.console().iter().filter(|line| line.text.starts_with("billet: node-ip: 192.0.2.")).count();
    assert_eq!(starts, 1, "the address from DHCP must never have been the node's");

    let show = |site: &Site, is_awaited: fn(&Value) -> bool| {
        let read = || {
            Ok(Some(serde_json::from_str::<Value>(&site.billet(&["config", "show", "edge-7", "--json"])?)?)
                .filter(is_awaited))
        };
        wait_for("`billet config show`", 240, read)
    };
    let shown = show(&site, |shown| shown["inForce"] == true)?;
    for (key, source) in [
        ("enrol.servers", "billet.toml on the ESP"),
        ("node.name", "kernel command line"),
        ("network.links.uplink.match.name", "HostConfig site (site)"),
        ("network.links.uplink.mtu", "HostConfig edge (instance group edge)"),
        ("network.links.uplink.addresses", "HostConfig edge-7 (host edge-7)"),
    ] {
        let mut settings = shown["settings"].as_array().into_iter().flatten();
        assert!(settings.any(|setting| setting["key"] == key && setting["source"] == source), "{key} in {shown:#}");
    }
    host.untroubled()?;

    // An address in a subnet that the lab does not route.
    host.vm.forget();
    site.host_config("edge-7", json!({ "host": "edge-7" }), &own("198.51.100.17/24"))?;
    host.vm.expect("eth0: 198.51.100.17/24")?;
    host.vm.expect("did not reach the server in 120 s; the last good config stays in force")?;
    assert_eq!(show(&site, |shown| shown["hostFault"].is_string())?["inForce"], false);

    site.host_config("edge-7", json!({ "host": "edge-7" }), "network.links.uplink.adresses = []")?;
    let output = site.command(&["config", "show", "edge-7"]).output()?;
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("edge-7):2: network.links.uplink.adresses")
    );

    (site.server, site.dnsmasq) = (None, None);
    let _radvd = site.radvd("")?;
    let before = site.get("node", &host.name)?;
    host.vm.reset()?;
    assert_eq!(Host::listed_ips(&host.ready_after(&site, &before)?), ips);
    Ok(())
}
