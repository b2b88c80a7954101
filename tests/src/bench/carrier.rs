//! The time from carrier to usable addresses, for the agent and for systemd-networkd on the same kernel and lab.
//!
//! Both are timed from outside: an address is usable once the machine answers on it.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use billet_qemu::Lab;
use billet_qemu::network::{self, BRIDGE, DHCP4, SLAAC};
use billet_qemu::vm::Machine;

use super::report::Runs;
use super::{Measure, measure};
use crate::support::{Kit, Plan, Site, scripted};

/// Each trial has a NIC of its own, which has never had an address.
const TRIALS: usize = 9;
/// How long a machine is left alone before each trial.
const REST: Duration = Duration::from_secs(3);

/// Without udev, networkd needs a read-only /sys to know that it should not wait for it.
const NETWORKD: &str = "/usr/bin/modprobe virtio_net
mkdir -p /etc/systemd/network /run/systemd/netif; chown 998:998 /run/systemd/netif; mount -o remount,ro,bind /sys
printf '[Match]\\nName=eth*\\n[Network]\\nDHCP=ipv4\\nIPv6AcceptRA=yes\\n[DHCPv4]\\nClientIdentifier=mac\\n' > /etc/systemd/network/all.network
echo systemd-network:x:998:998::/:/ > /etc/passwd; echo systemd-network:x:998: > /etc/group
echo 0123456789abcdef0123456789abcdef > /etc/machine-id
/etc/ld-linux-x86-64.so.2 --library-path /etc /etc/systemd-networkd; sleep 100000
";

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let mut site = Site::with(kit, lab, &Plan { dnsmasq: &[], ..Plan::DUAL })?;
    let program = kit.tools.program("networkd", "systemd-networkd")?;
    let files = kit.tools.libraries_of(&program)?.into_iter().chain([("systemd-networkd".into(), program)]);
    let files = files.map(|(name, path)| Ok((name, std::fs::read(path)?))).collect::<Result<Vec<_>>>()?;
    let machines = [site.machine(1, "")?, scripted::machine(&site, 2, NETWORKD, files)?];
    let machines = machines.map(|machine| Machine { nics: vec!["virtio-net-pci"; TRIALS], ..machine });

    let mut options = vec![DHCP4.to_owned(), SLAAC.to_owned()];
    for (machine, nic) in machines.iter().flat_map(|machine| (0..TRIALS).map(move |nic| (machine, nic))) {
        options.push(format!("--dhcp-host={},{}", machine.mac(nic), addresses(machine, nic)?[0]));
        // Otherwise the lab's own search for a neighbour, once a second, would be measured too.
        for ip in addresses(machine, nic)? {
            network::ip(&format!("neighbour add {ip} lladdr {} dev {BRIDGE} nud permanent", machine.mac(nic)))?;
        }
    }
    site.dnsmasq = None;
    site.dnsmasq = Some(network::dnsmasq(lab, &options.iter().map(String::as_str).collect::<Vec<&str>>())?);

    let (ours, theirs) =
        (medians(lab, &machines[0], "the record is on the ESP")?, medians(lab, &machines[1], "eth0: Link UP")?);
    let rows = ["ipv4", "ipv6"].into_iter().zip(ours).zip(theirs).flat_map(|((family, ours), theirs)| {
        let theirs = measure(&format!("networkd_carrier_to_{family}"), theirs, "s", None);
        [measure(&format!("carrier_to_{family}"), ours, "s", Some(theirs.value)), theirs]
    });
    Ok(rows.collect())
}

fn addresses(machine: &Machine, nic: usize) -> Result<[IpAddr; 2]> {
    let number = usize::from(machine.number);
    Ok([
        format!("192.0.2.{}", 100 + 20 * number + nic).parse()?,
        format!("2001:db8:0:1:5054:ff:fe00:{:x}", nic << 8 | number).parse()?,
    ])
}

fn medians(lab: &Lab, machine: &Machine, ready: &str) -> Result<[f64; 2]> {
    let vm = machine.start(lab)?;
    (0..TRIALS).try_for_each(|nic| vm.cable(nic, false))?;
    vm.expect(ready)?;
    std::thread::sleep(4 * REST);
    let mut times = <[Runs; 2]>::default();
    for nic in 0..TRIALS {
        std::thread::sleep(REST);
        let ips = addresses(machine, nic)?;
        ensure!(!ips.into_iter().any(answers), "the machine answers without a cable");
        vm.cable(nic, true)?;
        let start = Instant::now();
        for (ip, times) in ips.into_iter().zip(&mut times) {
            while !answers(ip) {
                ensure!(start.elapsed() < Duration::from_secs(60), "{ip} did not answer within 60 s");
            }
            times.add_time(start.elapsed());
        }
        vm.cable(nic, false)?;
    }
    Ok(times.map(|times| times.median()))
}

/// Nothing listens on the port, so the answer comes from the kernel.
fn answers(ip: IpAddr) -> bool {
    let attempt = TcpStream::connect_timeout(&SocketAddr::new(ip, 9), Duration::from_millis(10));
    attempt.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
