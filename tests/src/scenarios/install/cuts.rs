//! Power cuts at seeded flushes. After each the host must boot again, and never show a second fingerprint.

use anyhow::{Context, Result, ensure};
use billet_api::identity::record::Record;
use billet_disk::esp::{self, Esp};
use billet_qemu::power_cut::FragileDisk;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, wait_for};

use super::bare_network;
use super::media::CD;
use crate::support::cuts::Tally;
use crate::support::media::build;
use crate::support::{Host, Kit, Site, seeded};

/// The cuts in each of the three scenarios, without `--soak` and with it.
const SAMPLE: u32 = 5;
const SOAK: u32 = 60;

/// One stretch of a host's life, by the console lines that it starts and ends with.
struct Stretch<'a> {
    from: &'a str,
    to: &'a str,
    /// How much further each boot may get than the one before, in flushes.
    stride: u32,
}

struct Run<'a> {
    lab: &'a Lab,
    random: fastrand::Rng,
    tally: Tally,
    wanted: u32,
}

impl<'a> Run<'a> {
    fn new(kit: &Kit, lab: &'a Lab) -> Result<Self> {
        let wanted = if kit.soaks { SOAK } else { SAMPLE };
        Ok(Self { lab, random: seeded()?, tally: Tally::default(), wanted })
    }

    fn wants_more(&self) -> bool {
        self.tally.cuts < self.wanted
    }

    /// Boots and cuts until the machine gets through the stretch, and returns the fingerprint. So every cut but
    /// the first also hits the recovery from the one before.
    fn chain(&mut self, machine: &Machine, stretch: &Stretch<'_>) -> Result<String> {
        let mut shown: Option<String> = None;
        for round in 1.. {
            let disk = FragileDisk::serve(&machine.disk, self.random.u64(..))?;
            let flush = self.random.u32(1 + (round - 1) * stretch.stride / 2..=round * stretch.stride);
            let vm = Machine { nbd_port: Some(disk.port), ..machine.clone() }.start(self.lab)?;
            vm.expect(stretch.from)?;
            disk.cut_at(if self.wants_more() { flush } else { 0 });
            // The cut may have fallen between the note of a restart and its end, which costs one boot from memory.
            let published = wait_for("the cut, or the end and a whole record on the ESP", 300, || {
                let record = vm.find(stretch.to).and_then(|_| record_on(machine).ok());
                let has_ended = record.is_some() || disk.has_stopped() || vm.find("led back here").is_some();
                vm.check().map(|()| has_ended.then(|| record.map(|record| record.fingerprint().to_string())))
            })?;
            disk.cut_at(0);
            let console = vm.console();
            drop(vm);
            self.tally.judge(&console, &mut shown)?;
            for text in console.iter().map(|line| &line.text).filter(|text| text.contains("PROBLEM")) {
                ensure!(text.contains("led back here"), "after cut {}: {text}", self.tally.cuts);
            }
            if !self.tally.count([disk])? && published.is_some() {
                ensure!(published == shown, "the record on the ESP is of another key");
                break;
            }
        }
        shown.context("no fingerprint was shown")
    }
}

fn record_on(machine: &Machine) -> Result<Record> {
    Ok(Record::parse(esp::RECORD, &Esp::open(&machine.open_disk()?)?.read(esp::RECORD)?)?)
}

/// Laying out the disk, making the key, formatting DATA and writing the record.
pub fn first_boot(kit: &Kit, lab: &Lab) -> Result<()> {
    let (_dnsmasq, image, mut run) = (bare_network(lab)?, build(kit, lab, "disk", None)?, Run::new(kit, lab)?);
    while run.wants_more() {
        let machine = Machine::flashed(lab, 1, &image)?;
        run.chain(&machine, &Stretch { from: "billet: version", to: "billet: phase awaiting-approval", stride: 4 })?;
    }
    run.tally.finish()
}

/// From a disk with another system's data, through the install, to the first boot from it.
pub fn install(kit: &Kit, lab: &Lab) -> Result<()> {
    let iso = build(kit, lab, "iso", Some("version = 1\ninstall = { disk.serial = 'DISK-1', wipe = true }"))?;
    let (_dnsmasq, mut run) = (bare_network(lab)?, Run::new(kit, lab)?);
    while run.wants_more() {
        let mut machine = Machine::blank(lab, 1)?;
        std::fs::write(&machine.disk, b"XFSB".repeat(1 << 20))?;
        machine.open_disk()?.set_len(8 << 30)?;
        machine.attach(&iso, CD);
        run.chain(&machine, &Stretch { from: "billet: version", to: "the record is on the ESP", stride: 4 })?;
    }
    run.tally.finish()
}

/// An approved host stores its lease, its config and its credentials, and is Ready in the end.
pub fn enrolment(kit: &Kit, lab: &Lab) -> Result<()> {
    let (site, mut run) = (Site::start(kit, lab)?, Run::new(kit, lab)?);
    let original = site.machine(2, "")?;
    let mut host = Host::boot(lab, &original)?;
    host.listed(&site)?;
    host.vm.power_off()?;
    host.approve(&site)?;
    let mut machine = original.clone();
    while run.wants_more() {
        machine = Machine::flashed(lab, 1, &original.disk)?;
        let stretch = Stretch { from: "billet: phase network", to: "billet: phase kubelet", stride: 6 };
        assert_eq!(run.chain(&machine, &stretch)?, host.fingerprint);
    }
    let last = Host { name: host.name, ..Host::boot(lab, &machine)? };
    last.ready(&site)?;
    last.untroubled().and(run.tally.finish())
}
