//! The lab's network: a bridge on which this machine is router, DHCP server and resolver, and forwards nothing.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, anyhow};
use nix::sched::{CloneFlags, setns, unshare};

use crate::{Lab, Process, output, system_command, wait_for};

pub const BRIDGE: &str = "lab0";
/// The lab's own addresses, in 192.0.2.0/24 and 2001:db8:0:1::/64.
pub const IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const IPV6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 1, 0, 0, 0, 1);
/// Every name below this resolves to the lab.
pub const DOMAIN: &str = "lab.test";

/// Runs `ip` with these words.
pub fn ip(words: &str) -> Result<String> {
    output(system_command("ip", "iproute2")?.args(words.split(' ')))
}

pub fn create_bridge() -> Result<()> {
    ip("link set lo up")?;
    // With an address of its own, the bridge does not take another each time that a VM comes or goes.
    ip(&format!("link add {BRIDGE} address 02:00:00:00:00:01 type bridge mcast_snooping 0"))?;
    std::fs::write(format!("/proc/sys/net/ipv6/conf/{BRIDGE}/accept_dad"), "0")?;
    // A port that stays keeps the bridge's carrier up between VMs.
    ip("link add keep0 type veth peer name keep1")?;
    std::fs::write("/proc/sys/net/ipv6/conf/keep1/disable_ipv6", "1")?;
    for words in [
        "link set keep1 up arp off".into(),
        format!("link set keep0 master {BRIDGE} up"),
        format!("link set {BRIDGE} up"),
    ] {
        ip(&words)?;
    }
    ip(&format!("address add {IPV4}/24 dev {BRIDGE}"))?;
    ip(&format!("address add {IPV6}/64 dev {BRIDGE} nodad")).map(drop)
}

/// A second machine on the bridge, such as an operator's laptop, whose `eth0` has these addresses.
pub struct Neighbour(File);

impl Neighbour {
    pub const IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
    pub const IPV6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 1, 0, 0, 0, 2);

    pub fn join() -> Result<Self> {
        Self::numbered(2)
    }

    /// One whose addresses end in another number.
    pub fn numbered(number: u8) -> Result<Self> {
        let made =
            std::thread::spawn(|| unshare(CloneFlags::CLONE_NEWNET).map(|()| File::open("/proc/thread-self/ns/net")));
        let neighbour = Self(made.join().map_err(|_| anyhow!("cannot make a namespace"))???);
        ip(&format!("link add near{number} type veth peer name eth0 netns {}", neighbour.namespace()))?;
        ip(&format!("link set near{number} master {BRIDGE} up"))?;
        neighbour.ip("link set lo up")?;
        neighbour.ip("link set eth0 up")?;
        neighbour.ip(&format!("address add 192.0.2.{number}/24 dev eth0"))?;
        neighbour.ip(&format!("address add 2001:db8:0:1::{number}/64 dev eth0 nodad"))?;
        Ok(neighbour)
    }

    fn namespace(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    pub fn ip(&self, words: &str) -> Result<String> {
        output(self.enter(system_command("ip", "iproute2")?)?.args(words.split(' ')))
    }

    /// Takes a link off the lab's bridge, and becomes the IPv4 router for what is on it.
    pub fn route(&self, link: &str, address: &str) -> Result<()> {
        ip(&format!("link set {link} netns {}", self.namespace()))?;
        self.ip(&format!("address add {address} dev {link}"))?;
        self.ip(&format!("link set {link} up"))?;
        let mut shell = self.enter(system_command("sh", "dash")?)?;
        output(shell.args(["-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"])).map(drop)
    }

    /// Does the work there, on a thread of its own.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let there = || setns(&self.0, CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| work());
        std::thread::scope(|scope| scope.spawn(there).join()).map_err(|_| anyhow!("the work has panicked"))?
    }

    /// Has the command run there.
    pub fn enter(&self, mut command: Command) -> Result<Command> {
        let namespace = self.0.try_clone()?;
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setns(&namespace, CloneFlags::CLONE_NEWNET)?)) };
        Ok(command)
    }
}

/// DHCP with the shortest lease that dnsmasq gives, so that renewals happen within a scenario.
pub const DHCP4: &str = "--dhcp-range=192.0.2.100,192.0.2.199,2m";
/// Router advertisements for SLAAC, with the lab as resolver.
pub const SLAAC: &str = "--dhcp-range=2001:db8:0:1::,ra-only,64";

/// Addresses by DHCPv6 too, without which UEFI does not boot over IPv6.
pub const DHCP6: &str = "--dhcp-range=2001:db8:0:1::100,2001:db8:0:1::1ff,slaac,64,1h";

/// Starts dnsmasq as resolver and, by `options` such as [`DHCP4`] and [`SLAAC`], as whatever else.
pub fn dnsmasq(lab: &Lab, options: &[&str]) -> Result<Process> {
    let mut command = system_command("dnsmasq", "dnsmasq-base")?;
    command.args(["--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--no-ping", "--quiet-ra"]);
    command.args(["--dhcp-authoritative", "--dhcp-leasefile=leases", "--log-facility=/dev/null", "--local=/#/"]);
    command.args([format!("--address=/{DOMAIN}/{IPV4}"), format!("--address=/{DOMAIN}/{IPV6}")]);
    command.arg(format!("--dhcp-option=option6:dns-server,[{IPV6}]")).args(options);
    let process = lab.spawn("dnsmasq", command)?;
    wait_for("dnsmasq", 30, || process.check().map(|()| TcpStream::connect((IPV4, 53)).ok()))?;
    Ok(process)
}

/// Relays connections from a listener, which was opened outside the lab, to an address inside it.
pub fn forward(listener: TcpListener, to: SocketAddr) {
    std::thread::spawn(move || {
        for outer in listener.incoming().flatten() {
            let _ = TcpStream::connect(to).and_then(|inner| join(&outer, &inner));
        }
    });
}

/// Has what comes on either connection sent on the other, until both have ended.
pub fn join(one: &TcpStream, other: &TcpStream) -> io::Result<()> {
    for (from, to) in [(one, other), (other, one)] {
        let (mut from, mut to) = (from.try_clone()?, to.try_clone()?);
        to.set_nodelay(true)?;
        std::thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
    }
    Ok(())
}
