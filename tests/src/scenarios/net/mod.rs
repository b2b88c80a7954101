//! Networks other than the plain one with DHCP, SLAAC and the built-in plugin.

pub mod closed;
pub mod config;
pub mod firewall;
pub mod ipv4;
pub mod ipv6;
pub mod links;
pub mod mesh;
pub mod node_ips;
pub mod pod_networks;
pub mod policy;

use anyhow::Result;
use billet_qemu::Lab;
use billet_qemu::network::{DHCP4, IPV4, IPV6, SLAAC};
use serde_json::json;

use crate::support::{Host, Kit, Plan, Site, pods};

/// Static addresses with no DHCP or RA server, a clock that is years ahead, and a config that names only the server.
pub fn fixed(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan { dnsmasq: &[], ..Plan::DUAL })?;
    let _chrony = site.chrony()?;
    site.name_only_the_server();
    let links = format!(
        "[network]\ndns = ['{IPV6}']\n[[network.links]]\nmatch.mac = '52-54-00-00-00-01'\nmtu = 1400\n\
         addresses = ['192.0.2.10/24', '2001:DB8:0:1::10/64']\n\
         routes = [{{ to = '0.0.0.0/0', via = '{IPV4}' }}, {{ to = '::/0', via = '{IPV6}' }}]"
    );
    let mut machine = site.machine(1, &links.replace('\n', "\r\n"))?;
    machine.extra = ["-rtc", "base=2040-01-01T00:00:00"].map(String::from).into();
    machine.kernel_arguments(&format!("billet.node.name=fixed billet.time.servers={IPV4}"));

    let host = Host::join(&site, &machine)?;
    assert_eq!((host.name.as_str(), host.node_ips(&site)?), ("fixed", "192.0.2.10, 2001:db8:0:1::10".into()));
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

/// A board with no battery: the clock starts at the image's date, nothing waits for NTP, and NTP wins once it answers.
pub fn clock(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(
        kit,
        lab,
        &Plan { dnsmasq: &[DHCP4, SLAAC, "--dhcp-option=option:ntp-server,192.0.2.1"], ..Plan::DUAL },
    )?;
    let mut machine = site.machine(1, "")?;
    machine.extra = ["-rtc", "base=1970-01-02T00:00:00"].map(String::from).into();
    let vm = machine.start(lab)?;
    // The firmware takes the year 70 for 2070. Once it has had its say, the century in the CMOS is set back to 19.
    vm.expect("BdsDxe: starting")?;
    for command in ["stop", "o /b 0x70 0x32", "o /b 0x71 0x19", "cont"] {
        vm.qmp("human-monitor-command", json!({ "command-line": command }))?;
    }
    let line = vm.expect("going by the last known time")?.text;
    let moved = line.split_whitespace().find_map(|word| word.parse::<u64>().ok());
    assert!(moved > Some(55 * 365 * 86_400), "{line}");

    let mut host = Host::on(vm)?;
    host.approve(&site)?;
    host.ready(&site)?;
    host.vm.expect(&format!("not synchronised: no answer from {IPV4}"))?;
    let _chrony = site.chrony()?;
    host.vm.expect(&format!("clock: following {IPV4}"))?;
    site.run(&pods::probe("probe"))?;
    let (theirs, ours) = (site.exec("probe", "date +%s")?.parse::<u64>()?, std::time::UNIX_EPOCH.elapsed()?.as_secs());
    assert!(theirs.abs_diff(ours) < 120, "{theirs} against {ours}");
    Ok(())
}
