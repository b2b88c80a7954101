//! Shops behind NAT, each with the same private range, and a capture of the network between them.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};
use billet_qemu::network::{self, BRIDGE, IPV4, Neighbour};
use billet_qemu::output;
use socket2::{Domain, Socket, Type};

use super::Site;

/// A host's settings in any shop.
pub fn config() -> String {
    format!(
        "[network]\ndns = ['{IPV4}']\n[network.links.shop]\naddresses = ['192.168.1.10/24']\ngateways = ['192.168.1.1']\n"
    )
}

/// Puts a machine that is on behind a router of its own, whose public address ends in `last`.
pub fn router(site: &Site, machine: u8, last: u8, masquerade: &str) -> Result<Neighbour> {
    let router = Neighbour::numbered(last)?;
    set_nat(site, &router, masquerade)?;
    router.route(&format!("vm{machine}n0"), "192.168.1.1/24")?;
    Ok(router)
}

/// As a home router, it takes in only answers. `masquerade random` gives each destination another port.
pub fn set_nat(site: &Site, router: &Neighbour, masquerade: &str) -> Result<()> {
    let guard = "iifname eth0 ct state new meta l4proto { tcp, udp } drop";
    let rules = format!(
        "flush ruleset\ntable ip nat {{\n\
         chain out {{ type nat hook postrouting priority 100; oifname eth0 {masquerade}; }}\n\
         chain own {{ type filter hook input priority 0; {guard}; }}\n\
         chain through {{ type filter hook forward priority 0; {guard}; }}\n}}\n"
    );
    output(router.enter(site.kit.tools.command("nftables", "nft")?)?.args(["-f", &site.lab.write("nat.nft", rules)?]))
        .map(drop)
}

/// Every frame that crosses the lab's bridge during `work`.
pub fn capture(work: impl FnOnce() -> Result<()> + Send) -> Result<Vec<u8>> {
    const EVERY_PROTOCOL: u16 = 3;
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(i32::from(EVERY_PROTOCOL.to_be()).into()))?;
    socket.set_read_timeout(Some(std::time::Duration::from_millis(200)))?;
    network::ip(&format!("link set {BRIDGE} promisc on"))?;
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let listener = scope.spawn(|| {
            let (mut all, mut frame) = (Vec::new(), vec![0; 1 << 16]);
            while !is_over.load(Ordering::Relaxed) {
                let length = (&socket).read(&mut frame).unwrap_or(0);
                all.extend(&frame[..length]);
            }
            all
        });
        let outcome = scope.spawn(work).join();
        is_over.store(true, Ordering::Relaxed);
        let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        outcome.and(listener.join().map_err(|_| anyhow!("the capture has failed")))
    })
}
