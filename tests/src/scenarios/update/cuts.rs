//! Power cuts at seeded flushes of an update. After each the host must boot, as itself.

use anyhow::{Result, ensure};
use billet_qemu::power_cut::FragileDisk;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output, wait_for};
use serde_json::json;

use crate::support::cuts::Tally;
use crate::support::shop::{self, marked};
use crate::support::{Host, Kit, Site, seeded};

/// The stretches of an update: the console line that starts each, the flushes in which a cut may then fall, and how
/// many cuts it gets with `--soak`. Otherwise it gets one. Each cut also hits the recovery from the one before.
const STRETCHES: [(&str, u32, usize); 6] = [
    // Taking away the idle side's entry, and copying from the running root.
    ("update: looking for", 30, 14),
    // Fetching, and writing the kernel image to the ESP.
    ("update: fetching", 80, 22),
    // The note on STATE, and the new entry.
    ("is next to be booted", 14, 12),
    ("billet: rebooting", 6, 2),
    // The boot loader's count of tries.
    ("BdsDxe: starting", 1, 2),
    // Making the new entry a good one.
    ("is being kept", 14, 8),
];

pub fn update(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::start(kit, lab)?;
    site.open_shop()?;
    let _web = site.web_server()?;
    site.publish("1.0.0", "", &[])?;
    site.publish("2.0.0", &marked("2.0.0"), &[])?;
    let machine = site.machine_on(1, "1.0.0", "")?;
    let host = Host::join(&site, &machine)?;
    site.settled_on(&host.fingerprint, "1.0.0")?;
    host.vm.power_off()?;
    let reconcile = |release: &str| {
        let fleet =
            json!({ "release": release, "url": shop::url(), "groups": [{ "name": "*", "downloadAhead": true }] });
        site.reconcile(&fleet, &["--retry", "--allow-downgrade"])
    };
    output(reconcile("2.0.0")?.args(["--yes", "--no-wait"]))?;

    let mut random = seeded()?;
    let mut left = STRETCHES.map(|(.., cuts)| if kit.soaks { cuts } else { 1 });
    let mut tally = Tally::default();
    let mut target = "2.0.0";
    while let Some(stretch) = left.iter().position(|cuts| *cuts > 0) {
        let disk = FragileDisk::serve(&machine.disk, random.u64(..))?;
        let vm = Machine { nbd_port: Some(disk.port), ..machine.clone() }.start(lab)?;
        ensure!(Host::read_fingerprint(&vm)? == host.fingerprint, "a cut changed the fingerprint");
        let running = if vm.find("release 2.0.0").is_some() { "2.0.0" } else { "1.0.0" };
        let ((line, flushes, _), skipped) = (STRETCHES[stretch], vm.console().len());
        let (mut seen, mut is_armed) = (skipped, false);
        wait_for(&format!("a cut after {line:?}"), 600, || {
            for text in vm.console().into_iter().skip(seen).map(|line| line.text) {
                seen += 1;
                ensure!(!["on STATE", "the ESP:"].iter().any(|sign| text.contains(sign)), "after a cut: {text}");
                if text.contains(line) && !std::mem::replace(&mut is_armed, true) {
                    disk.cut_at(random.u32(1..=flushes));
                } else if !is_armed && text.contains(&format!("having gone back from {target}")) {
                    // Two cuts in one trial spend its tries.
                    output(reconcile(target)?.args(["--yes", "--no-wait"]))?;
                } else if !is_armed && text.contains(&format!("update: running {target}")) {
                    target = if target == "2.0.0" { "1.0.0" } else { "2.0.0" };
                    site.settled_on(&host.fingerprint, if target == "2.0.0" { "1.0.0" } else { "2.0.0" })?;
                    output(reconcile(target)?.args(["--yes", "--no-wait"]))?;
                }
            }
            vm.check().map(|()| disk.has_stopped().then_some(()))
        })?;
        tally.judge(&vm.console(), &mut Some(host.fingerprint.clone()))?;
        drop(vm);
        ensure!(tally.count([disk])?, "there was no cut");
        left[stretch] -= 1;
        println!("  on {running}, a cut after {line:?}");
    }
    tally.finish()?;

    let last = Host { name: host.name, ..Host::boot(lab, &machine)? };
    assert_eq!(last.fingerprint, host.fingerprint);
    last.vm.expect("update: running")?;
    last.ready(&site)?;
    let (is_done, said) = site.roll_out(reconcile(target)?)?;
    ensure!(is_done, "{said}");
    site.settled_on(&last.fingerprint, target).map(drop)
}
