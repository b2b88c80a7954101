//! `billet netboot` on an operator's laptop, beside the site's own DHCP server.

use std::fs;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use billet_disk::layout::Part;
use billet_qemu::Lab;
use billet_qemu::network::DHCP6;
use billet_qemu::vm::{Machine, Netboot};

use super::{bare_network, comes_back_from_disk};
use crate::support::media::{build, folder, machine, says, serve};
use crate::support::{Host, Kit, Plan, Site, pods};

/// A blank machine installs itself and is approved once. It still tries the network first, and is left alone (PXE-2).
pub fn pxe(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let (folder, machine) = (folder(&site)?, machine(lab, 0x1a, Netboot::Pxe4)?);
    fs::create_dir(folder.join("hosts"))?;
    let own = "\u{feff}version = 1\r\nnode.name = 'rack-7'\r\ninstall.disk.serial = 'disk-*'\r\n";
    fs::write(folder.join("hosts/52:54:00:00:00:1A.toml"), own)?;
    let server = serve(kit, lab, &folder, &["--allow", &lab.write("allowed", "# rack 7\n52-54-00-00-00-1A top\n")?])?;

    let mut host = Host::boot(lab, &machine)?;
    comes_back_from_disk(&host, "installed on /dev/vda")?;
    host.approve(&site)?;
    let node = host.ready(&site)?;
    assert_eq!(host.name, "rack-7");
    host.untroubled()?;
    for step in ["asks by UEFI PXE over IPv4", "has billet.efi", "has the root", "has hosts/52-54-00-00-00-1a.toml"] {
        says(&server, &format!("52:54:00:00:00:1a  {step}"))?;
    }

    // A new ESP would have a new volume id.
    let volume = || {
        let mut id = [0; 4];
        machine.open_disk()?.read_exact_at(&mut id, Part::Esp.start() + 67).map_err(anyhow::Error::from).map(|()| id)
    };
    let before = volume()?;
    host.vm.reset()?;
    comes_back_from_disk(&host, "/dev/vda is already installed")?;
    host.ready_after(&site, &node)?;
    assert_eq!((volume()?, site.hosts()?.len()), (before, 1));
    Ok(())
}

/// With no IPv4 at all, a host runs from memory and keeps its key on its blank disk.
pub fn http6(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(
        kit,
        lab,
        &Plan { pods: "fd00:10:244::/48", services: "fd00:10:96::/108", dnsmasq: &[DHCP6], ..Plan::DUAL },
    )?;
    let server = serve(kit, lab, &folder(&site)?, &[])?;
    let host = Host::join(&site, &machine(lab, 1, Netboot::Http6)?)?;
    says(&server, "52:54:00:00:00:01  asks by UEFI HTTP over IPv6")?;
    host.vm.expect("runs from memory, with its key and data on /dev/vda")?;
    assert_eq!(host.listed(&site)?["facts"]["volatileKey"], false);
    assert!(Host::ips(&host.ready(&site)?).iter().all(std::net::IpAddr::is_ipv6));
    host.untroubled()
}

/// A BIOS machine with no disk runs a pod from memory, and says that its key will not last (DISK-7).
pub fn bios(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let folder = folder(&site)?;
    let server = serve(kit, lab, &folder, &[])?;
    let host = Host::join(&site, &Machine { controller: &[], ..machine(lab, 1, Netboot::Bios)? })?;
    says(&server, "52:54:00:00:00:01  has boot.ipxe")?;
    host.vm.expect("the key lasts only until the next boot")?;
    assert!(site.billet(&["host", "show", &host.name])?.contains("in memory only"));
    site.run(&pods::web("web"))?;
    host.untroubled()?;
    drop(host);

    fs::write(folder.join("billet.toml"), "version = 1\ninstall.mode = 'disk'")?;
    // QEMU's only ROM is iPXE. Under another name, one stands in for a maker's plain PXE ROM.
    let (mut plain, rom) = (machine(lab, 2, Netboot::Bios)?, kit.tools.path("ipxe").join("usr/lib/ipxe/ipxe.lkrn"));
    plain.extra =
        ["-kernel", &rom.to_string_lossy(), "-append", "set user-class plain && autoboot"].map(String::from).into();
    let host = Host::boot(lab, &plain)?;
    for step in ["asks by BIOS PXE", "has undionly.kpxe", "has boot.ipxe"] {
        says(&server, &format!("52:54:00:00:00:02  {step}"))?;
    }
    host.vm.expect("keep netbooting this BIOS machine")?;
    host.vm.reset()?;
    assert_eq!(Host::read_fingerprint(&host.vm)?, host.fingerprint);
    Ok(())
}

/// The other two ways in which UEFI asks, and a machine that is not on the list.
pub fn firmware(kit: &Kit, lab: &Lab) -> Result<()> {
    let _dnsmasq = bare_network(lab)?;
    let folder = build(kit, lab, "netboot", None)?;
    fs::write(folder.join("billet.toml"), "version = 1\ninstall.mode = 'ram'")?;
    let server = serve(kit, lab, &folder, &["--allow", "52:54:00:00:00:01,52:54:00:00:00:02", "--interface", "eth0"])?;
    for (number, netboot, how) in [(1, Netboot::Pxe6, "PXE over IPv6"), (2, Netboot::Http4, "HTTP over IPv4")] {
        let machine = machine(lab, number, netboot)?;
        let host = Host::boot(lab, &machine)?;
        says(&server, &format!("52:54:00:00:00:0{number}  asks by UEFI {how}"))?;
        assert!(host.record()?.statement.facts.volatile_key);
        assert_eq!(std::os::unix::fs::MetadataExt::blocks(&machine.disk.metadata()?), 0);
    }
    let stranger = machine(lab, 3, Netboot::Pxe4)?.start(lab)?;
    says(&server, "52:54:00:00:00:03  ignored: it is not on the allow list")?;
    stranger.expect("PXE-E")?;
    assert!(!server.log().contains("52:54:00:00:00:03  has"));
    Ok(())
}
