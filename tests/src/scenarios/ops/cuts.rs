//! Power cuts on a machine with several disks: while a mirror or volumes are made, and while a pod writes to them.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use billet_qemu::power_cut::FragileDisk;
use billet_qemu::vm::{Line, Machine, Vm};
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use super::hardware::redundancy::{SIZE, WHOLE};
use crate::support::cuts::Tally;
use crate::support::{Host, Kit, Site, pods, seeded};

/// The cuts in each half of a scenario, without `--soak` and with it.
const SAMPLE: u32 = 4;
const SOAK: u32 = 15;
const VOLUMES: &str = "
[volumes]
db.disk.serial = 'DB'
logs = { disk.serial = 'LOGS', format = 'xfs' }
pair = { raid = 1, disks = [{ serial = 'LEFT' }, { serial = 'RIGHT' }] }
";
/// Says on the console how far each earlier file counts, and then counts in new ones, and says what is synced.
const WRITER: &str = r#"exec > /dev/ttyS0; trap 'exit 0' TERM
for file in /data*/*.log; do
    test -e $file && echo "writer: found $file $(awk '$1 != NR { exit } { n = NR } END { print n + 0 }' $file) ."
done
echo writer: begins; name=$(cat /proc/sys/kernel/random/uuid); n=0
while n=$((n + 1)); do for folder in /data*; do
    echo $n | dd of=$folder/$name.log oflag=append conv=notrunc,fsync 2> /dev/null || exit 1
    echo "writer: synced $folder/$name.log $n ."
done; done"#;

struct Rig<'a> {
    site: &'a Site<'a>,
    bare: Machine,
    /// Its further disks, each with QEMU's device.
    disks: Vec<(PathBuf, String)>,
    random: fastrand::Rng,
    fingerprint: Option<String>,
    /// How far each file has been said to be on the disk.
    synced: BTreeMap<String, u32>,
    tally: Tally,
}

fn counts(console: &[Line], start: &str) -> BTreeMap<String, u32> {
    let read = |line: &Line| {
        let (file, count) = line.text.strip_prefix(start)?.strip_suffix(" .")?.split_once(' ')?;
        Some((file.to_owned(), count.parse().ok()?))
    };
    console.iter().filter_map(read).collect()
}

impl<'a> Rig<'a> {
    /// `disks` are serial numbers and sizes.
    fn new(site: &'a Site, bare: Machine, disks: &[(&str, u64)]) -> Result<Self> {
        let disk = |(serial, size): &(&str, u64)| {
            File::create(site.lab.path(serial))?.set_len(*size)?;
            Ok((site.lab.path(serial), format!("scsi-hd,serial={serial}")))
        };
        Ok(Self {
            site,
            bare: Machine { controller: &["virtio-scsi-pci", "scsi-hd"], ..bare },
            disks: disks.iter().map(disk).collect::<Result<_>>()?,
            random: seeded()?,
            fingerprint: None,
            synced: BTreeMap::new(),
            tally: Tally::default(),
        })
    }

    fn wanted(&self) -> u32 {
        if self.site.kit.soaks { SOAK } else { SAMPLE }
    }

    fn on_mains(&self) -> Machine {
        let mut machine = self.bare.clone();
        self.disks.iter().for_each(|(path, device)| machine.attach(path, device));
        machine
    }

    /// The host must be itself, and have all that it has called synced.
    fn judge(&mut self, vm: Vm) -> Result<()> {
        let console = vm.console();
        self.tally.judge(&console, &mut self.fingerprint)?;
        if console.iter().any(|line| line.text == "writer: begins") {
            let found = counts(&console, "writer: found ");
            for (file, count) in &self.synced {
                ensure!(found.get(file) >= Some(count), "{file} had {count} lines, and has {:?}", found.get(file));
            }
        }
        self.synced.extend(counts(&console, "writer: synced "));
        Ok(())
    }

    /// Boots, and cuts the power so many flushes after the line `from`, unless the line `to` comes first.
    fn cut(&mut self, from: &str, flushes: u32, to: &str) -> Result<bool> {
        let first = FragileDisk::serve(&self.bare.disk, self.random.u64(..))?;
        let (mut machine, mut others) = (Machine { nbd_port: Some(first.port), ..self.bare.clone() }, Vec::new());
        for (path, device) in &self.disks {
            let disk = first.beside(path, self.random.u64(..))?;
            machine.attach_served(disk.port, device);
            others.push(disk);
        }
        let vm = machine.start(self.site.lab)?;
        vm.expect(from)?;
        first.cut_at(flushes);
        let has_ended = || first.has_stopped() || vm.find(to).is_some();
        wait_for(&format!("a cut, or {to:?}"), 600, || vm.check().map(|()| has_ended().then_some(())))?;
        first.cut_at(0);
        self.judge(vm)?;
        self.tally.count(others.into_iter().chain([first]))
    }

    /// Each boot may get further than the one before, so the cuts also hit the recoveries.
    fn cut_between(&mut self, from: &str, to: &str) -> Result<()> {
        let stride = 2 * SOAK / self.wanted();
        for round in 1..=self.wanted() {
            let flushes = self.random.u32(1 + (round - 1) * stride / 2..=round * stride);
            if !self.cut(from, flushes, to)? {
                break;
            }
        }
        Ok(())
    }

    /// Makes up the number of cuts.
    fn cut_while_writing(&mut self, host: Host, folders: &[&str]) -> Result<()> {
        let mut pod = pods::with_folders("writer", WRITER, folders);
        pod["spec"]["containers"][0]["securityContext"] = json!({ "privileged": true });
        self.site.run(&pod)?;
        host.vm.power_off()?;
        self.judge(host.vm)?;
        while self.tally.cuts < 2 * self.wanted() {
            let flushes = self.random.u32(1..200);
            self.cut("writer: synced", flushes, "billet: powering off")?;
        }
        ensure!(!self.synced.is_empty(), "nothing was written");
        self.tally.finish()
    }
}

/// Few cuts do this. A mount raises a count in the first sector, and the checksum in the second does not follow.
fn tear_superblock(disk: &Path) -> Result<()> {
    const COUNT: u64 = (1 << 20) + 1024 + 0x34;
    let (file, mut fields) = (File::options().read(true).write(true).open(disk)?, [0; 6]);
    file.read_exact_at(&mut fields, COUNT)?;
    ensure!(fields[4..] == [0x53, 0xef], "the first partition has no ext4 superblock");
    Ok(file.write_all_at(&[fields[0].wrapping_add(1)], COUNT)?)
}

pub fn volumes(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let bare = Machine::flashed(lab, 1, &site.image(Some(&format!("{}{VOLUMES}", site.config)))?)?;
    let disks = [("DB", 64 << 20), ("LOGS", 400 << 20), ("LEFT", 64 << 20), ("RIGHT", 64 << 20)];
    let mut rig = Rig::new(&site, bare, &disks)?;
    let mut host = Host::boot(lab, &rig.on_mains())?;
    host.listed(&site)?;
    host.vm.power_off()?;
    host.approve(&site)?;
    rig.judge(host.vm)?;
    rig.cut_between("billet: phase enrolled", "billet: phase kubelet")?;

    let host = Host::wake(&site, &rig.on_mains(), &host.name)?;
    rig.cut_while_writing(host, &["/volumes/db", "/volumes/logs", "/volumes/pair"])?;
    tear_superblock(&lab.path("DB"))?;
    rig.tally.repairs_due += 1;
    let vm = rig.on_mains().start(lab)?;
    vm.expect("the volume db had errors, and was repaired")?;
    vm.expect("writer: begins")?;
    ensure!(vm.find("PROBLEM: its array").is_none(), "the array has lost a disk");
    rig.judge(vm)
}

pub fn mirror(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let bare = site.machine(1, "[install]\nmirror.serial = 'DISK-*'")?;
    bare.open_disk()?.set_len(SIZE)?;
    let mut rig = Rig::new(&site, bare, &[("DISK-2", SIZE)])?;
    rig.cut_between("billet: version", WHOLE)?;

    let host = Host::join(&site, &rig.on_mains())?;
    host.vm.expect(WHOLE)?;
    rig.cut_while_writing(host, &["/var/written"])?;
    // What was synced is on each disk, so the second serves alone, with no chance to catch up.
    let vm = Machine { disk: lab.path("DISK-2"), ..rig.bare.clone() }.start(lab)?;
    vm.expect("writer: begins")?;
    rig.judge(vm)
}
