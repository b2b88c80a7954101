//! The netboot folder on a site's own dnsmasq and static web server, set up as docs/netboot.md says.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_qemu::network::{self, DHCP4, IPV4};
use billet_qemu::vm::{Machine, Netboot};
use billet_qemu::{Lab, wait_for};

use crate::support::media::{build, machine};
use crate::support::{Host, Kit};

const GUIDE: &str = include_str!("../../../../docs/netboot.md");

/// The script boots under both firmwares (PXE-1). Fetching outlasts a dead link and a broken file, over a bond (PXE-3).
pub fn dnsmasq(kit: &Kit, lab: &Lab) -> Result<()> {
    network::create_bridge()?;
    let config = "version = 1\nimage.kernel_arguments = ['bond=bond0:eth0:mode=active-backup']";
    let folder = build(kit, lab, "netboot", Some(config))?;
    let settings = GUIDE.split("```ini\n").nth(1).and_then(|rest| rest.split("```").next()).context("no settings")?;
    let settings = settings.replace("/srv/netboot", &folder.to_string_lossy()).replace("192.0.2.10", &IPV4.to_string());
    let _dnsmasq = network::dnsmasq(lab, &[DHCP4, &format!("--conf-file={}", lab.write("dnsmasq.conf", settings)?)])?;
    let mut command = std::process::Command::new(kit.tools.program("busybox", "busybox")?);
    command.args(["httpd", "-f", "-vv", "-h"]).arg(folder.with_file_name(""));
    let httpd = lab.spawn("httpd", command)?;

    let diskless =
        |number: u8, netboot: Netboot| anyhow::Ok(Machine { controller: &[], ..machine(lab, number, netboot)? });
    fs::create_dir(folder.join("hosts"))?;
    fs::write(folder.join("hosts/52-54-00-00-00-01.toml"), "version = 1\nnode.name = 'first'")?;
    assert_eq!(Host::boot(lab, &diskless(1, Netboot::Bios)?)?.record()?.name.as_str(), "first");

    let is_root = |path: &std::path::PathBuf| path.extension().is_some_and(|end| end == "erofs");
    let root = fs::read_dir(&folder)?.flatten().map(|entry| entry.path()).find(is_root).context("no root")?;
    let whole = fs::read(&root)?;
    let mut damaged = whole.clone();
    damaged[5_000_000] ^= 1;
    fs::write(&root, damaged)?;
    let vm = diskless(2, Netboot::Pxe4)?.start(lab)?;
    vm.expect("billet: version")?;
    vm.cable(0, false)?;
    std::thread::sleep(Duration::from_secs(75));
    vm.cable(0, true)?;
    vm.expect("bond0: ")?;
    vm.expect("it is damaged")?;
    fs::write(&root, &whole[..40_000_000])?;
    vm.expect("with 40 MB here")?;
    fs::write(root.with_extension("new"), &whole)?;
    fs::rename(root.with_extension("new"), &root)?;
    let host = Host::on(vm)?;
    wait_for("a resumed transfer", 10, || Ok(httpd.log().find("response:206")))?;
    assert_eq!(host.vm.console().iter().filter(|line| line.text.contains("billet: version")).count(), 1);
    Ok(())
}
