//! Finds the disk that was booted.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use billet_disk::layout::{self, Guid, Part, Table};
use billet_disk::verity::Verity;
use billet_sys::disks::{self, partition_device};
use billet_sys::drivers::Drivers;
use billet_sys::modules::Index;
use billet_sys::{console, files, firmware};

const DISK_DEADLINE: Duration = Duration::from_secs(180);

/// The disk that was booted, and the device of its slot that holds this release's root.
pub fn find_root(modules: &Index, verity: &Verity) -> Result<(String, String)> {
    let booted = firmware::loader_text("LoaderDevicePartUUID").and_then(|text| layout::parse_guid(&text));
    let (start, mut drivers, mut told) = (Instant::now(), Drivers::default(), false);
    loop {
        drivers.scan(modules);
        let mut found: Vec<_> =
            files::names("/sys/block").into_iter().filter_map(|disk| examine(disk, booted, verity)).collect();
        if found.len() > 1 {
            let further = further_paths(&found);
            found.retain(|(disk, _)| !further.contains(disk));
        }
        match &found[..] {
            [(disk, Some(slot))] => {
                // The kernel announces a disk a moment before its partitions.
                if let Some(device) = partition_device(disk, *slot) {
                    return Ok((disk.clone(), device));
                }
            }
            [(disk, None)] => bail!("no slot on {disk} holds the root {}; flash the disk again", verity.root_hash),
            [] => {}
            several => {
                let disks = billet_api::text::list(several.iter().map(|(disk, _)| disk));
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

/// Those that are only another path to one of the others.
fn further_paths(found: &[(String, Option<Part>)]) -> Vec<String> {
    let mut drives = disks::list();
    drives.retain(|drive| found.iter().any(|(disk, _)| disk == disks::name(drive)));
    let firsts = billet_api::disk::one_path_each(drives.iter().collect());
    drives.iter().filter(|drive| !firsts.contains(drive)).map(|drive| disks::name(drive).into()).collect()
}

/// The disk and its slot with our root, if it is the booted one. Where no boot loader says, any with our root is.
fn examine(disk: String, booted: Option<Guid>, verity: &Verity) -> Option<(String, Option<Part>)> {
    let file = File::open(format!("/dev/{disk}")).ok()?;
    let table = Table::read(&file).ok().filter(|table| booted.is_none() || table.guid(Part::Esp) == booted)?;
    let holds_root = |slot: &Part| table.extent(*slot).is_some_and(|at| verity.is_on(&file, at.start).unwrap_or(false));
    let slot = [Part::RootA, Part::RootB].into_iter().find(holds_root);
    (booted.is_some() || slot.is_some()).then_some((disk, slot))
}
