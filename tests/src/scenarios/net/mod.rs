//! Networks other than the plain one with DHCP, SLAAC and the built-in plugin.

use anyhow::Result;
use billet_api::text;
use billet_qemu::Lab;
use billet_qemu::network::{self, IPV4, IPV6};
use serde_json::json;

use crate::support::{Host, Kit, Site, pods};

/// Static addresses with no DHCP or RA server, a clock that is years ahead, and a config that names only the server.
pub fn fixed(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.dnsmasq = None;
    site.dnsmasq = Some(network::dnsmasq(lab, &[])?);
    let _chrony = site.chrony()?;
    site.config =
        site.config[..site.config.find("[cluster]").unwrap_or_default()].to_owned() + &pods::registry_config();
    let links = format!(
        "[network]\ndns = ['{IPV6}']\n[[network.links]]\nmatch.mac = '52-54-00-00-00-01'\nmtu = 1400\n\
         addresses = ['192.0.2.10/24', '2001:DB8:0:1::10/64']\n\
         routes = [{{ to = '0.0.0.0/0', via = '{IPV4}' }}, {{ to = '::/0', via = '{IPV6}' }}]"
    );
    let mut machine = site.machine(1, &links.replace('\n', "\r\n"))?;
    let arguments =
        format!("type=11,value=io.systemd.stub.kernel-cmdline-extra=billet.node.name=fixed billet.time.servers={IPV4}");
    machine.extra = ["-smbios", &arguments, "-rtc", "base=2040-01-01T00:00:00"].map(String::from).into();

    let host = Host::join(&site, &machine)?;
    assert_eq!(
        (host.name.as_str(), text::list(Host::ips(&host.ready(&site)?))),
        ("fixed", "192.0.2.10, 2001:db8:0:1::10".into())
    );
    host.vm.expect(&format!("clock: following {IPV4}"))?;
    site.run(&pods::probe("probe"))?;
    let (theirs, ours) = (site.exec("probe", "date +%s")?.parse::<u64>()?, std::time::UNIX_EPOCH.elapsed()?.as_secs());
    assert!(theirs.abs_diff(ours) < 600, "{theirs} against {ours}");
    assert_eq!(site.exec("probe", "cat /sys/class/net/eth0/mtu")?, "1400");
    assert!(site.exec("probe", "ip -6 route")?.contains(&format!("default via {IPV6}")));

    // What is taken away is put back.
    site.exec("probe", "ip route del default")?;
    site.eventually("probe", &format!("ip route | grep 'default via {IPV4}'"))?;
    host.untroubled()
}

/// The cluster brings its own plugin and Service routing: a pod installs them, as such a DaemonSet would.
pub fn own_plugin(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.config = site.config.replace("kube_proxy = true", "kube_proxy = false").replace("\"builtin\"", "\"none\"");
    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    host.approve(&site)?;
    let mut installer = pods::probe("installer");
    installer["spec"]["tolerations"] = json!([{ "operator": "Exists" }]);
    site.run(&installer)?;
    assert!(site.get("node", &host.name)?["spec"]["taints"].to_string().contains("not-ready"));
    assert_eq!(
        (site.pids("installer", "/usr/bin/kube-proxy")?, site.exec("installer", "ls /host/etc/cni/net.d")?),
        (vec![], String::new())
    );

    let plugin =
        json!({ "type": "theirs", "bridge": "their0", "ipam": { "type": "host-local", "subnet": "10.244.77.0/24" } });
    let list = json!({ "cniVersion": "1.0.0", "name": "theirs", "plugins": [plugin] });
    site.exec(
        "installer",
        &format!("cd /host; cp opt/cni/bin/bridge opt/cni/bin/theirs; echo '{list}' > etc/cni/net.d/theirs.conflist"),
    )?;
    host.ready(&site)?;
    assert!(site.run(&pods::web("web"))?["status"]["podIP"].to_string().contains("10.244.77."));
    host.untroubled()
}
