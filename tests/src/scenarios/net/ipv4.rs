//! DHCPv4 from Kea, on a network with no IPv6 router.

use anyhow::Result;
use billet_qemu::network::{self, BRIDGE, IPV4};
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use crate::support::{Host, Kit, Plan, Site, pods};

const PLAN: Plan = Plan { dnsmasq: &[], ..Plan::IPV4 };

/// Every option that a lease can bring, and a first address that another machine already has.
pub fn only(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &PLAN)?;
    network::ip(&format!("address add 192.0.2.100/24 dev {BRIDGE}"))?;
    let options = [
        ("routers", "192.0.2.254".into()),
        ("classless-static-route", format!("10.5.0.0/16 - 192.0.2.8, 0.0.0.0/0 - {IPV4}")),
        ("domain-name-servers", IPV4.to_string()),
        ("domain-search", "a.lab.test, b.lab.test".into()),
        ("ntp-servers", IPV4.to_string()),
        ("interface-mtu", "1400".into()),
        ("host-name", "Worker_5".into()),
    ];
    let (kea, _chrony) = (
        site.kea4(json!({ "option-data": options.map(|(name, data)| json!({ "name": name, "data": data })) }))?,
        site.chrony()?,
    );

    let mut host = Host::boot(lab, &site.machine(1, "")?)?;
    host.vm.expect("DHCP gave 192.0.2.100, which 02:00:00:00:00:01 has")?;
    host.vm.forget();
    host.vm.expect("eth0: 192.0.2.101/24")?;
    assert!(kea.log().contains("DHCP4_DECLINE_LEASE"));
    wait_for("the offered name", 120, || Ok(site.hosts()?.into_iter().find(|entry| entry["name"] == "worker-5")))?;
    site.billet(&["host", "approve", "worker-5", "--fingerprint", &host.fingerprint])?;
    host.name = "worker-5".into();
    assert_eq!(host.node_ips(&site)?, "192.0.2.101");
    host.vm.expect(&format!("clock: following {IPV4}"))?;

    site.apply(&pods::web("web"))?;
    site.run(&pods::probe("probe"))?;
    let routes = site.exec("probe", "ip route")?;
    assert!(
        routes.contains("10.5.0.0/16 via 192.0.2.8") && routes.contains(&format!("default via {IPV4} ")),
        "{routes}"
    );
    assert!(!routes.contains("192.0.2.254"), "{routes}");
    assert_eq!(
        site.exec("probe", "cat /host/etc/resolv.conf")?,
        format!("nameserver {IPV4}\nsearch a.lab.test b.lab.test")
    );
    assert_eq!(site.running("web")?["status"]["podIPs"].as_array().map(Vec::len), Some(1));
    assert_eq!(site.exec("web", "cat /sys/class/net/eth0/mtu")?, "1400");
    host.untroubled()
}

/// Three in ten DHCP packets are lost each way, and the server is away past T1 and T2, and then across a reboot.
pub fn outage(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &PLAN)?;
    // The loss follows a pattern, so that no run is unlucky.
    let lose = "udp dport { 67, 68 } numgen inc mod 10 { 0, 3, 6 } counter name lost drop";
    site.nft(&format!(
        "table bridge lab {{\ncounter renewals {{}}\ncounter rebinds {{}}\ncounter lost {{}}\n\
         chain in {{\ntype filter hook input priority 0;\n\
         ip saddr != 0.0.0.0 ip daddr {IPV4} udp dport 67 counter name renewals\n\
         ip saddr != 0.0.0.0 ip daddr 255.255.255.255 udp dport 67 counter name rebinds\n{lose}\n}}\n\
         chain out {{\ntype filter hook output priority 0;\n{lose}\n}}\n}}"
    ))?;
    let count = |name: &str| site.counted(&format!("bridge lab {name}"), "packets");
    let options = json!([{ "name": "routers", "data": IPV4 }, { "name": "domain-name-servers", "data": IPV4 }]);
    let subnet = json!({ "valid-lifetime": 120, "renew-timer": 15, "rebind-timer": 35, "option-data": options });
    let kea = site.kea4(subnet.clone())?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.run(&pods::probe("probe"))?;
    let kubelet = site.pids("probe", "/usr/bin/kubelet")?;
    let left = || {
        let script = "ip -o -4 address show dev eth0 | grep -o 'valid_lft [0-9]*' | cut -d' ' -f2";
        anyhow::Ok(site.exec("probe", script)?.parse::<u32>()?)
    };
    let renewed = || wait_for("a fresh lease", 120, || Ok((left()? > 108).then_some(())));

    renewed()?;
    drop(kea);
    let (renewals, rebinds) = (count("renewals")?, count("rebinds")?);
    wait_for("a broadcast after T2", 90, || Ok((count("rebinds")? > rebinds).then_some(())))?;
    assert!(count("renewals")? > renewals && left()? < 90 && count("lost")? > 0);
    let kea = site.kea4(subnet)?;
    renewed()?;
    assert_eq!(site.pids("probe", "/usr/bin/kubelet")?, kubelet);
    assert!(host.vm.find("no address").is_none());
    host.untroubled()?;

    drop(kea);
    let before = host.ready(&site)?;
    host.vm.reset()?;
    assert_eq!(Host::ips(&host.ready_after(&site, &before)?), Host::ips(&before));
    Ok(())
}
