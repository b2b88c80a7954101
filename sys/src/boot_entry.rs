//! The firmware's boot entry for an installed disk, or for a member of a mirror (UEFI 3.1.3 and 10.3.5).

use std::ops::Range;

use anyhow::{Context, Result};
use billet_disk::esp::{LOADER, NEXT_LOADER};
use billet_disk::layout::{Guid, Part, Table};

use crate::disks;
use crate::firmware::{self, GLOBAL, global as read};

fn wide(text: &str) -> Vec<u8> {
    text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

/// An `EFI_LOAD_OPTION` for a loader on the partition with these sectors and this GUID.
fn load_option(title: &str, loader: &str, sectors: Range<u64>, guid: Guid) -> Vec<u8> {
    let length = |bytes: usize| u16::try_from(bytes).unwrap_or(0).to_le_bytes();
    let node = |kind: [u8; 2], body: &[u8]| [&kind[..], &length(body.len() + 4), body].concat();
    let (start, size) = (sectors.start.to_le_bytes(), (sectors.end - sectors.start).to_le_bytes());
    let partition = [&Part::Esp.number().to_le_bytes()[..], &start, &size, &guid, &[2, 2]].concat();
    let file = wide(&format!("\\{}", loader.replace('/', "\\")));
    let path = [node([4, 1], &partition), node([4, 4], &file), node([0x7f, 0xff], &[])].concat();
    [&[1, 0, 0, 0][..], &length(path.len()), &wide(title), &path].concat()
}

fn write(name: &str, value: &[u8]) -> Result<()> {
    firmware::store(&format!("{name}-{GLOBAL}"), value)
}

/// Returns the entry's number. An earlier one with this title is used again.
fn add(title: &str, loader: &str, disk: &str) -> Result<[u8; 2]> {
    let table = Table::read(&disks::open(disk)?)?;
    let (extent, guid) = table.extent(Part::Esp).zip(table.guid(Part::Esp)).context("the disk has no ESP")?;
    let option = load_option(title, loader, extent.start / table.sector_size()..extent.end / table.sector_size(), guid);
    let entries: Vec<Option<Vec<u8>>> = (0..256).map(|number| read(&format!("Boot{number:04X}"))).collect();
    let is_ours = |entry: &Option<Vec<u8>>| {
        entry.as_ref().and_then(|entry| entry.get(6..)).is_some_and(|rest| rest.starts_with(&wide(title)))
    };
    let place = entries.iter().position(is_ours).or_else(|| entries.iter().position(Option::is_none));
    let number = u16::try_from(place.context("the firmware has no room")?)?;
    write(&format!("Boot{number:04X}"), &option)?;
    Ok(number.to_le_bytes())
}

/// Names the disk for the next boot, since a BMC may override the order, and puts it first there unless that is `kept`.
pub fn make_next(disk: &str, kept: bool) -> Result<()> {
    let (first, order) = (add("Billet", LOADER, disk)?, read("BootOrder").unwrap_or_default());
    let order: Vec<u8> =
        [&first[..]].into_iter().chain(order.chunks(2).filter(|other| *other != first)).flatten().copied().collect();
    write("BootNext", &first)?;
    if kept { Ok(()) } else { write("BootOrder", &order) }
}

/// Has the firmware try a mirror's member if the way that it came this time fails. An entry at the end could lie behind
/// one that never returns, such as a shell. `place` is 1 or 2.
pub fn add_fallback(disk: &str, place: usize) -> Result<()> {
    let (number, order) =
        (add(&format!("Billet mirror {place}"), LOADER, disk)?, read("BootOrder").unwrap_or_default());
    let mut order: Vec<&[u8]> = order.chunks(2).collect();
    if !order.contains(&&number[..]) {
        let current = read("BootCurrent").and_then(|current| order.iter().position(|other| *other == current));
        order.insert(current.map_or(order.len(), |at| at + 1), &number);
    }
    write("BootOrder", &order.concat())
}

/// Has the firmware start [`NEXT_LOADER`] once. If that fails or hangs, the boot after it is as before.
pub fn try_next_loader(disk: &str) -> Result<()> {
    write("BootNext", &add("Billet trial", NEXT_LOADER, disk)?)
}

pub fn has_next() -> bool {
    read("BootNext").is_some()
}

pub fn has_come_by_next_loader() -> bool {
    firmware::loader_text("LoaderImageIdentifier").is_some_and(|path| path.replace('\\', "/").ends_with(NEXT_LOADER))
}
