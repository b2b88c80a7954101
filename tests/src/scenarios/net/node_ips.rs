//! The choice of node IPs: explained for another machine, and left to a cloud controller.

use anyhow::Result;
use billet_qemu::network::ip;
use billet_qemu::network::{IPV4, IPV6};
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use crate::support::{Host, Kit, Site, pods};

/// `billet net explain` on what the real `ip` says of a machine with overlays, a storage network and a floating
/// address.
pub fn explain(kit: &Kit, lab: &Lab) -> Result<()> {
    for link in ["eth0", "eth1", "inner"] {
        ip(&format!("link add name {link} up type veth peer name {link}-far"))?;
        ip(&format!("link set {link}-far up"))?;
    }
    for command in [
        "link add name fan-252 up type bridge",
        "link add name guests up type bridge",
        "link set inner master guests",
        "address add 252.6.0.1/8 dev fan-252",
        "address add 10.0.0.1/24 dev guests",
        "address add 10.9.0.5/24 dev eth1",
        "address add 192.0.2.2/32 dev eth0",
        "address add 192.0.2.50/24 dev eth0 valid_lft 600 preferred_lft 600",
        "address add 2001:db8::2/64 dev eth0 nodad valid_lft 600 preferred_lft 0",
        "address add 2001:db8::50/64 dev eth0 nodad valid_lft 600 preferred_lft 600",
        "route add default via 192.0.2.1",
        "route add blackhole default metric 1",
    ] {
        ip(command)?;
    }
    wait_for("carrier", 30, || Ok((!ip("link show eth0")?.contains("NO-CARRIER")).then_some(())))?;
    let mut arguments = Vec::new();
    for (flag, file, words) in
        [("--addr", "a", "-d -j addr"), ("--route", "r4", "-j route"), ("--route", "r6", "-j -6 route")]
    {
        arguments.extend([flag.into(), lab.write(file, ip(words)?)?]);
    }
    let explain = |config: &str| {
        let mut command = std::process::Command::new(&kit.billet);
        command.args([
            "net",
            "explain",
            "--json",
            "--config",
            &lab.write("site.toml", format!("version = 1\n{config}"))?,
        ]);
        anyhow::Ok(serde_json::from_str::<Value>(&output(command.args(&arguments))?)?)
    };
    let plain = explain("")?;
    assert_eq!(plain["nodeIPs"], json!(["192.0.2.50", "2001:db8::50"]));
    assert!(plain["warnings"].to_string().contains("no IPv6 default route"), "{plain}");
    assert_eq!(
        explain("node.ip_subnets = ['10.0.0.0/8']\nnode.ip_families = 'ipv6-primary'")?["nodeIPs"],
        json!(["2001:db8::50", "10.9.0.5"])
    );
    assert_eq!(explain("node.ips = ['252.6.0.1']\nnode.ip_families = 'ipv4'")?["nodeIPs"], json!(["252.6.0.1"]));
    Ok(())
}

/// The lab has no cloud controller, so the taint lasts until the scenario does with kubectl what one would do.
pub fn cloud(kit: &Kit, lab: &Lab) -> Result<()> {
    const TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";
    const ANNOTATION: &str = "alpha.kubernetes.io/provided-node-ip";
    let site = Site::start(kit, lab)?;
    site.host_config("site", json!({}), "cluster.cloud_controller = true")?;
    let links = "[[network.links]]\ndhcp4 = true\naddresses = ['10.9.0.5/24']";
    let mut host = Host::boot(lab, &site.machine(1, links)?)?;
    host.approve(&site)?;
    host.vm.expect(&format!("PROBLEM: {TAINT} keeps pods away: no cloud controller has taken the Node on"))?;
    let node = site.get("node", &host.name)?;
    assert!(
        node["spec"]["taints"].to_string().contains(TAINT) && node["metadata"]["annotations"][ANNOTATION].is_null()
    );

    // The controller's address is not the one that the host would choose, and `exec` needs a certificate for it.
    host.vm.forget();
    ip("address add 10.9.0.1/24 dev lab0")?;
    let addresses = json!({ "status": { "addresses": [{ "type": "InternalIP", "address": "10.9.0.5" }] } });
    site.kubectl(&["patch", "node", &host.name, "--subresource=status", "--type=merge", "-p", &addresses.to_string()])?;
    site.kubectl(&["taint", "node", &host.name, &format!("{TAINT}-")])?;
    site.run(&pods::probe("probe"))?;
    let flags = site.eventually("probe", "cat /proc/$(pidof kubelet)/cmdline | tr '\\0' ' '")?;
    assert!(flags.contains(" --cloud-provider=external --node-ip=0.0.0.0"), "{flags}");

    site.host_config("own", json!({ "host": host.name }), "node.ip_subnets = ['10.9.0.0/24']")?;
    let annotation =
        || Ok(site.get("node", &host.name)?["metadata"]["annotations"][ANNOTATION].as_str().map(String::from));
    assert_eq!(wait_for("the annotation", 180, annotation)?, "10.9.0.5");
    host.untroubled()
}

/// Two ports share a subnet, and SLAAC gives addresses beside a static one. The node IPs are those that the kernel would
/// not send from.
pub fn source(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let config = "[node]\nips = ['192.0.2.21', '2001:db8:0:1::20']\n\
                  [network.links.a]\nmatch.name = 'eth0'\naddresses = ['192.0.2.20/24', '2001:db8:0:1::20/64']\n\
                  [network.links.b]\nmatch.name = 'eth1'\naddresses = ['192.0.2.21/24']\n";
    let mut machine = site.machine(1, config)?;
    machine.nics.push("virtio-net-pci");
    let host = Host::join(&site, &machine)?;
    site.run(&pods::probe("probe"))?;
    site.eventually("probe", "test $(ip -o -6 address | grep -c '2001:db8:0:1:5054') = 2")?;
    let listener = std::net::TcpListener::bind("[::]:9000")?;
    for (target, own) in [IPV4.to_string(), IPV6.to_string()].iter().zip(Host::ips(&host.ready(&site)?)) {
        site.exec("probe", &format!("nc -w 5 {target} 9000 -e true"))?;
        assert_eq!(listener.accept()?.1.ip().to_canonical(), own);
    }
    host.untroubled()
}
