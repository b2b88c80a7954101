//! Finds the disk that was booted.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use billet_disk::layout::{self, Guid, Part, Table};
use billet_disk::verity::Verity;
use billet_sys::disks::{self, partition_device};
use billet_sys::drivers::Drivers;
use billet_sys::modules::Index;
use billet_sys::{console, files, firmware, system_disk};

const DISK_DEADLINE: Duration = Duration::from_secs(180);
const SLOTS: [Part; 2] = [Part::RootA, Part::RootB];

/// The device by which the booted disk is used, and the device of its slot that holds this release's root.
pub fn find_root(modules: &Index, verity: &Verity) -> Result<(String, String)> {
    let mut drivers = Drivers::default();
    let mut scan = || drivers.scan(modules);
    let booted = find_booted(verity, &mut scan)?;
    let disk = system_disk::open(&booted, true, &mut scan)?;
    let holds_root = |slot: &String| File::open(slot).and_then(|file| verity.is_on(&file, 0)).unwrap_or(false);
    let slot = SLOTS.into_iter().filter_map(|slot| partition_device(&disk, slot)).find(holds_root);
    let slot =
        slot.with_context(|| format!("no slot on {booted} holds the root {}; flash the disk again", verity.root_hash))?;
    Ok((disk, slot))
}

fn find_booted(verity: &Verity, scan: &mut dyn FnMut()) -> Result<String> {
    let booted = firmware::loader_text("LoaderDevicePartUUID").and_then(|text| layout::parse_guid(&text));
    let (start, mut told) = (Instant::now(), false);
    loop {
        scan();
        let mut found = files::names("/sys/block");
        found.retain(|disk| is_booted(disk, booted, verity));
        if found.len() > 1 {
            let mut drives = disks::list();
            drives.retain(|drive| found.iter().any(|disk| disk == disks::name(drive)));
            let firsts = system_disk::one_each(drives.clone());
            found.retain(|disk| drives.iter().all(|drive| disks::name(drive) != disk || firsts.contains(drive)));
        }
        match &found[..] {
            [disk] => return Ok(disk.clone()),
            [] => {}
            several => {
                let disks = billet_api::text::list(several);
                bail!(
                    "cannot tell which was booted of the disks {disks}, which hold the same image; remove all but one"
                );
            }
        }
        if start.elapsed() > DISK_DEADLINE {
            let seen = billet_api::text::list(files::names("/sys/block"));
            bail!("the boot disk did not appear (seen: {seen}); this image may lack its controller's driver");
        } else if start.elapsed() > Duration::from_secs(10) && !std::mem::replace(&mut told, true) {
            console::line(&format!("waiting up to {} s for the boot disk", DISK_DEADLINE.as_secs()));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Where no boot loader says, any disk with our root is.
fn is_booted(disk: &str, booted: Option<Guid>, verity: &Verity) -> bool {
    let Ok(file) = File::open(format!("/dev/{disk}")) else { return false };
    let Ok(table) = Table::read(&file) else { return false };
    let holds_root = |slot: Part| table.extent(slot).is_some_and(|at| verity.is_on(&file, at.start).unwrap_or(false));
    // The kernel announces a disk a moment before its partitions.
    let is_announced = |slot: Part| table.extent(slot).is_none() || partition_device(disk, slot).is_some();
    let is_meant = if booted.is_some() { table.guid(Part::Esp) == booted } else { SLOTS.into_iter().any(holds_root) };
    is_meant && SLOTS.into_iter().all(is_announced)
}
