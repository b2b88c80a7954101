//! Several NICs, bonds, VLANs and bridges, with cables that come and go.

use anyhow::Result;
use billet_qemu::network::{self, IPV4, IPV6};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use crate::support::{Host, Kit, Site, get, pods, scripted};

/// Waits until the host answers on each of its node IPs.
fn reached(site: &Site, host: &Host) -> Result<()> {
    Host::ips(&site.get("node", &host.name)?).into_iter().try_for_each(|ip| {
        let url = format!("http://{}/metrics", std::net::SocketAddr::new(ip, 7480));
        wait_for(&url, 90, || Ok(get(&url).ok().map(drop)))
    })
}

/// The storage network is there first, and a floating address comes later. Neither becomes the node's.
pub fn storage(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let config = "[network.links.storage]\nmatch.pci = '00:10.0'\nmtu = 9000\naddresses = ['10.9.0.5/24', 'fd00:9::5/64']\n\
                  [network.links.later]\nmatch.driver = 'e1000'\ndhcp4 = false";
    let mut machine = site.machine(1, config)?;
    machine.nics.push("virtio-net-pci,addr=10.0");
    machine.extra =
        ["-device", "pcie-pci-bridge,id=slots", "-netdev", "hubport,id=spare,hubid=0"].map(String::from).into();
    let vm = machine.start(lab)?;
    vm.cable(0, false)?;
    network::ip("link set vm1n1 nomaster")?;
    network::ip("address add 10.9.0.1/24 dev vm1n1")?;
    let mut host = Host::on(vm)?;
    host.vm.expect("eth1: 10.9.0.5/24, fd00:9::5/64")?;
    host.vm.qmp(
        "device_add",
        json!({ "driver": "e1000", "netdev": "spare", "bus": "slots", "addr": "1", "romfile": "" }),
    )?;
    host.vm.cable(0, true)?;
    host.approve(&site)?;
    // Until it had its cable, it rightly said that the server was out of reach.
    host.vm.forget();
    let ips = host.node_ips(&site)?;
    assert!(ips.starts_with("192.0.2.") && ips.ends_with(", 2001:db8:0:1:5054:ff:fe00:1"), "{ips}");
    assert!(get("http://10.9.0.5:7480/metrics")?.contains("billet_phase"));
    assert!(site.kubectl(&["get", "hostreports", "-A", "-o", "json"])?.contains("e1000"));

    site.run(&pods::probe("probe"))?;
    assert_eq!(site.exec("probe", "cd /sys/class/net; cat eth1/mtu eth2/operstate")?, "9000\nup");
    let kubelet = site.pids("probe", "/usr/bin/kubelet")?;
    let theirs = "ip address add 192.0.2.2/32 dev eth0; ip address add 2001:db8:0:1::2/128 dev eth0; \
                  ip route add 10.77.0.0/16 via 10.9.0.1; ip rule add from 10.77.0.0/16 lookup 77";
    site.exec("probe", theirs)?;
    host.untroubled()?;
    for (nic, name) in [(1, "eth1"), (0, "eth0")] {
        host.vm.cable(nic, false)?;
        host.vm.expect(&format!("{name}: {} has no carrier", machine.mac(nic)))?;
        host.vm.cable(nic, true)?;
    }
    reached(&site, &host)?;
    let state = site.eventually("probe", "ip address show dev eth0; ip route; ip rule")?;
    for kept in ["192.0.2.2/32", "2001:db8:0:1::2/128", "10.77.0.0/16 via 10.9.0.1", "lookup 77"] {
        assert!(state.contains(kept), "{kept} is gone from {state}");
    }
    assert_eq!((host.node_ips(&site)?, site.pids("probe", "/usr/bin/kubelet")?), (ips, kubelet));
    Ok(())
}

/// Speaks LACP on two ports, and bridges their VLAN 10, and nothing else, to the lab.
const SWITCH: &str = "/usr/bin/modprobe virtio_net bonding 8021q bridge
cd /sys/class/net; echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6; echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6
echo +trunk > bonding_masters; echo 802.3ad > trunk/bonding/mode; echo 100 > trunk/bonding/miimon; echo fast > trunk/bonding/lacp_rate
echo +eth1 > trunk/bonding/slaves; echo +eth2 > trunk/bonding/slaves; ip link set trunk up
ip link add link trunk name tagged type vlan id 10
brctl addbr fabric; brctl addif fabric eth0; brctl addif fabric tagged; echo 0 > fabric/bridge/multicast_snooping
for link in eth0 tagged fabric; do ip link set $link up; done
echo 'switch: up'; sleep 100000
";

/// Two NICs, each with a cable straight to the other machine: a bridge would swallow LACP.
fn trunk(machine: &mut Machine, near: u16, far: u16) {
    for nic in [1, 2] {
        let cable = format!("socket,id=net{nic},localaddr=127.0.0.1:{},udp=127.0.0.1:{}", near + nic, far + nic);
        let mac = machine.mac(nic.into());
        let device = format!("virtio-net-pci,id=nic{nic},netdev=net{nic},mac={mac},romfile=,speed=1000,duplex=full");
        machine.extra.extend(["-netdev".into(), cable, "-device".into(), device]);
    }
}

/// A VLAN on an 802.3ad bond, set up by kernel arguments. Each member is pulled in turn.
pub fn bond(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let mut switch = Machine { memory_mib: 384, ..scripted::machine(&site, 9, SWITCH, Vec::new())? };
    trunk(&mut switch, 7010, 7020);
    let switch = switch.start(lab)?;
    switch.expect("switch: up")?;

    let mut machine = Machine { nics: Vec::new(), ..site.machine(1, "")? };
    trunk(&mut machine, 7020, 7010);
    machine.kernel_arguments(
        "bond=bond0:eth1,eth0:mode=802.3ad,lacp_rate=fast,miimon=100 vlan=bond0.10:bond0 ip=bond0.10:dhcp ip=bond0:off",
    );
    let host = Host::join(&site, &machine)?;
    // The bond has the address of the member that is named first.
    let ips = host.node_ips(&site)?;
    assert!(ips.starts_with("192.0.2.") && ips.ends_with(", 2001:db8:0:1:5054:ff:fe00:201"), "{ips}");
    site.run(&pods::probe("probe"))?;
    let state = site.exec("probe", "cat /proc/net/bonding/bond0")?;
    assert!(
        state.contains("Number of ports: 2") && state.contains("Partner Mac Address: 52:54:00:00:01:09"),
        "{state}"
    );

    let kubelet = site.pids("probe", "/usr/bin/kubelet")?;
    for nic in [1, 2] {
        [&switch, &host.vm].iter().try_for_each(|end| end.cable(nic, false))?;
        host.vm.expect(&format!("{} has no carrier", machine.mac(nic)))?;
        reached(&site, &host)?;
        [&switch, &host.vm].iter().try_for_each(|end| end.cable(nic, true))?;
        site.eventually("probe", "grep -c 'port state: 63' /proc/net/bonding/bond0 | grep 4")?;
    }
    assert_eq!((host.node_ips(&site)?, site.pids("probe", "/usr/bin/kubelet")?), (ips, kubelet));
    host.untroubled()
}

/// A bridge with static addresses on an active-backup bond. The agent's child is killed, and a member is pulled.
pub fn bridge(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let config = format!(
        "[network.bonds.pair]\nmembers = ['52:54:00:00:00:01', {{ driver = 'e1000' }}]\n\
         [network.bridges.br0]\nmembers = ['pair']\nmtu = 1450\nslaac = false\n\
         addresses = ['192.0.2.10/24', '2001:db8:0:1::10/64']\ngateways = ['{IPV4}', '{IPV6}']\n[network]\ndns = ['{IPV4}']"
    );
    let machine = Machine { nics: vec!["virtio-net-pci", "e1000"], ..site.machine(1, &config)? };
    let host = Host::join(&site, &machine)?;
    assert_eq!(host.node_ips(&site)?, "192.0.2.10, 2001:db8:0:1::10");
    site.run(&pods::probe("probe"))?;
    let links = "cd /sys/class/net; cat br0/address pair/mtu br0/ifindex pair/ifindex";
    let before = site.exec("probe", links)?;
    assert!(before.starts_with("52:54:00:00:00:01\n1450\n"), "{before}");
    host.untroubled()?;

    // The next child knows the links as its own, and leaves them be.
    host.vm.forget();
    site.exec("probe", &format!("kill -9 {}", site.pids("probe", "/usr/bin/billet-agent node")?[0]))?;
    host.vm.expect("br0: 192.0.2.10/24")?;
    assert_eq!(site.exec("probe", links)?, before);

    let active =
        site.exec("probe", "cd /sys/class/net; cat $(cat pair/bonding/active_slave)/bonding_slave/perm_hwaddr")?;
    host.vm.cable(usize::from(active != machine.mac(0)), false)?;
    host.vm.expect(&format!("{active} has no carrier"))?;
    reached(&site, &host)
}
