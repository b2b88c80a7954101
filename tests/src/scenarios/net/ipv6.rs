//! IPv6 from radvd and Kea: alone, first, and late.

use anyhow::Result;
use billet_qemu::network::{DHCP4, IPV6};
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use crate::support::{Host, Kit, Plan, Site, pods};

const ONLY: Plan = Plan { pods: "fd00:10:244::/48", services: "fd00:10:96::/108", dnsmasq: &[], ..Plan::DUAL };
/// What machine 1 forms in the lab's prefix.
const FORMED: &str = "2001:db8:0:1:5054:ff:fe00:1";

/// Addresses, routes and resolvers come from advertisements, and a time server from stateless DHCPv6.
pub fn slaac(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &ONLY)?;
    let options = "AdvOtherConfigFlag on; AdvLinkMTU 1400; route fd00:5::/64 { AdvRouteLifetime 600; RemoveRoute off; }; DNSSL lab.test {};";
    let radvd = site.radvd(&format!("AdvDefaultLifetime 24; {options}"))?;
    let _servers = (site.kea6(json!({ "option-data": [{ "name": "sntp-servers", "data": IPV6 }] }))?, site.chrony()?);
    let host = Host::join(&site, &site.machine(1, "[pods]\nmasquerade_ipv6 = true")?)?;
    assert_eq!(host.node_ips(&site)?, FORMED);
    host.vm.expect(&format!("clock: following {IPV6}"))?;

    site.apply(&pods::web("web"))?;
    site.run(&pods::probe("probe"))?;
    assert_eq!(site.exec("probe", "cat /host/etc/resolv.conf")?, format!("nameserver {IPV6}\nsearch lab.test"));
    assert_eq!(site.exec("probe", "cd /proc/sys/net/ipv6/conf; cat all/forwarding eth0/mtu")?, "1\n1400");
    // The lab has no route back to pods.
    assert_eq!(site.eventually("web", &format!("timeout 5 wget -qO- http://[{IPV6}]:5000/v2/"))?, "{}");
    // The default route outlives its first lifetime while the node forwards, whatever a plugin sets.
    let routes = site.exec("probe", "echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_ra; sleep 26; ip -6 route")?;
    assert!(routes.contains("default via fe80::") && routes.contains("fd00:5::/64 via fe80::"), "{routes}");
    assert!(host.vm.find("no IPv6 default route").is_none());

    // A router that stops being the gateway keeps its other routes, and the node its address.
    drop(radvd);
    let _radvd = site.radvd(&format!("AdvDefaultLifetime 0; {options}"))?;
    host.vm.expect("there is no IPv6 default route")?;
    let routes = site.exec("probe", "ip -6 route")?;
    assert!(!routes.contains("default") && routes.contains("fd00:5::/64 via fe80::"), "{routes}");
    assert_eq!(host.node_ips(&site)?, FORMED);
    host.untroubled()
}

/// The address is reserved by DUID, and is waited for although SLAAC has already given one.
pub fn dhcp(kit: &Kit, lab: &Lab) -> Result<()> {
    const DUID: &str = "00:03:00:01:52:54:00:00:00:01";
    const RESERVED: &str = "2001:db8:0:1:f14c::1";
    let site = Site::with(kit, lab, &ONLY)?;
    let _radvd = site.radvd("AdvManagedFlag on;")?;
    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    host.vm.expect(&format!("eth0 dhcp6: asking as DUID {DUID}"))?;
    host.approve(&site)?;
    host.vm.expect("DHCPv6 on eth0 may give a better one")?;
    let kea = site.kea6(json!({
        "reservations": [{ "duid": DUID, "ip-addresses": [RESERVED] }],
        "pools": [{ "pool": "2001:db8:0:1::100-2001:db8:0:1::1ff" }],
        "option-data": [{ "name": "domain-search", "data": "six.lab.test" }],
        "renew-timer": 15, "rebind-timer": 100, "preferred-lifetime": 500, "valid-lifetime": 600,
    }))?;
    assert_eq!(host.node_ips(&site)?, RESERVED);
    host.vm.expect(&format!("not chosen: {FORMED} on eth0"))?;
    site.run(&pods::probe("probe"))?;
    assert_eq!(site.exec("probe", "cat /host/etc/resolv.conf")?, format!("nameserver {IPV6}\nsearch six.lab.test"));
    wait_for("a renewal", 60, || Ok(kea.log().find("DHCP6_LEASE_RENEW")))?;
    host.untroubled()?;

    // The same machine with an empty disk has the same DUID, and so the same address.
    drop(host);
    Host::boot(lab, &site.machine(1, "")?)?.vm.expect(&format!("eth0 dhcp6: {RESERVED} for DUID {DUID}")).map(drop)
}

/// In a cluster whose first family is IPv6, IPv4 alone makes no Node.
pub fn primary(kit: &Kit, lab: &Lab) -> Result<()> {
    let plan = Plan {
        pods: "fd00:10:244::/48,10.244.0.0/16",
        services: "fd00:10:96::/108,10.96.0.0/12",
        dnsmasq: &[DHCP4],
        ..Plan::DUAL
    };
    let site = Site::with(kit, lab, &plan)?;
    let mut host = Host::boot(lab, &site.machine(1, "[node]\nip_families = 'ipv6-primary'")?)?;
    host.approve(&site)?;
    host.vm.expect(
        "node-ip: waiting: no IPv6 address: no link has one yet (waiting for a router advertisement on eth0)",
    )?;
    assert!(host.vm.find("phase kubelet").is_none());

    let _radvd = site.radvd("")?;
    assert!(host.node_ips(&site)?.starts_with(&format!("{FORMED}, 192.0.2.")));
    let web = site.run(&pods::web("web"))?;
    assert!(web["status"]["podIP"].to_string().contains("fd00:10:244:") && web["status"]["hostIP"] == FORMED, "{web}");
    assert_eq!(site.exec("web", "cat /www/index.html")?, "web");
    host.untroubled()
}

/// The second family is waited for, then done without, then added under a running pod.
pub fn late(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &Plan { dnsmasq: &[DHCP4], ..Plan::DUAL })?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    host.vm.expect("PROBLEM: single-stack until the other family comes")?;
    let first = host.node_ips(&site)?;
    assert!(first.starts_with("192.0.2.") && !first.contains(':'), "{first}");
    site.run(&pods::web("web"))?;

    host.vm.forget();
    let _radvd = site.radvd("")?;
    let both = format!("{first}, {FORMED}");
    wait_for("the second address", 180, || {
        Ok((Host::listed_ips(&site.get("node", &host.name)?) == both).then_some(()))
    })?;
    assert_eq!(site.eventually("web", "cat /www/index.html")?, "web");
    assert_eq!(site.running("web")?["status"]["containerStatuses"][0]["restartCount"], 0);
    host.untroubled()
}
