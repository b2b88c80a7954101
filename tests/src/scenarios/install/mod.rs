//! Onto real machines: flashing, netboot, the ISO, install, review of many hosts, and power cuts.

pub mod cuts;
pub mod extras;
pub mod media;
pub mod netboot;
pub mod own_server;
pub mod recovery;
pub mod review;
pub mod server;

use std::process::Command;

use anyhow::Result;
use billet_qemu::network::{self, DHCP4, DHCP6};
use billet_qemu::{Lab, Process};

use crate::support::{Host, Kit};

/// A network with no cluster on it.
fn bare_network(lab: &Lab) -> Result<Process> {
    network::create_bridge()?;
    network::dnsmasq(lab, &[DHCP4, DHCP6])
}

fn billet(kit: &Kit, arguments: &[&str]) -> Command {
    let mut command = Command::new(&kit.billet);
    command.args(arguments);
    command
}

/// Waits for the restart that `announcement` tells of, and checks that the disk boots with the same key.
pub fn comes_back_from_disk(host: &Host, announcement: &str) -> Result<()> {
    host.vm.expect(announcement)?;
    host.vm.expect("billet: rebooting")?;
    host.vm.forget();
    assert_eq!(Host::read_fingerprint(&host.vm)?, host.fingerprint);
    assert!(host.vm.expect("BdsDxe: starting")?.text.contains("\"Billet\""));
    assert!(host.vm.find("the root").is_none());
    Ok(())
}
