//! The machine's disks, as sysfs describes them, and the kernel's idea of their partitions.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_api::disk::{Drive, links};
use billet_disk::layout::Part;

use crate::{busy, files, mapper};

/// `struct blkpg_ioctl_arg` and `struct blkpg_partition` of `linux/blkpg.h`.
#[repr(C)]
struct PartitionChange {
    operation: Operation,
    flags: i32,
    length: i32,
    partition: *const Partition,
}

#[repr(i32)]
enum Operation {
    Add = 1,
    Delete,
    Resize,
}

#[repr(C)]
struct Partition {
    start: u64,
    length: u64,
    number: u32,
    names: [u8; 128],
}

nix::ioctl_write_ptr_bad!(change_partition, nix::request_code_none!(0x12, 105), PartitionChange);
nix::ioctl_none!(read_partitions, 0x12, 95);

/// What lsblk would say of each disk. None is opened, so their contents are not filled in.
pub fn list() -> Vec<Drive> {
    let is_disk = |name: &String| !name.starts_with("sr") && !name.starts_with("fd") && !name.contains("boot");
    files::names("/sys/block").into_iter().filter(is_disk).filter_map(|name| describe(&name)).collect()
}

/// The disks count as all there once none has come for three seconds.
pub fn wait_until_settled() {
    settle(&mut || ());
}

/// The same, for a caller that must load the drivers `meanwhile`.
pub fn settle(meanwhile: &mut dyn FnMut()) {
    const QUIET: Duration = Duration::from_secs(3);
    let (start, mut seen, mut since) = (Instant::now(), list(), Instant::now());
    while since.elapsed() < QUIET && start.elapsed() < 10 * QUIET {
        meanwhile();
        std::thread::sleep(QUIET / 12);
        if std::mem::replace(&mut seen, list()) != seen {
            since = Instant::now();
        }
    }
}

fn describe(name: &str) -> Option<Drive> {
    let folder = format!("/sys/block/{name}");
    let first = |names: &[&str]| {
        names.iter().map(|file| files::label(&format!("{folder}/{file}"))).find(|text| !text.is_empty())
    };
    let is_set = |file: &str| first(&[file]).is_some_and(|value| value == "1");
    let device = fs::canonicalize(format!("{folder}/device")).ok().filter(|_| !is_set("hidden"))?;
    let place = format!("{}/{name}", device.display());
    let marks = [
        ("/usb", "usb"),
        ("/nvme", "nvme"),
        ("/mmc", "mmc"),
        ("/ata", "sata"),
        ("/end_device", "sas"),
        ("/rport", "fc"),
        ("/session", "iscsi"),
        ("/vd", "virtio"),
    ];
    let transport = marks.into_iter().find(|(mark, _)| place.contains(mark)).map_or("", |(_, name)| name);

    let page = |code: &str| fs::read(format!("{folder}/device/vpd_pg{code}")).unwrap_or_default();
    let text = |bytes: Vec<u8>| {
        let visible: String = bytes.into_iter().filter(|byte| (b' '..=b'~').contains(byte)).map(char::from).collect();
        Some(visible.trim().to_owned()).filter(|text| !text.is_empty())
    };
    // SCSI cuts an ATA disk's model to 16 characters. The whole one is in a VPD page, with its bytes swapped.
    let ata_model = text(page("89").chunks(2).skip(57).take(20).flat_map(|pair| pair.iter().rev()).copied().collect());
    let scsi_serial = || text(page("80").into_iter().skip(4).take(80).collect());
    let usb_serial = || {
        let stick = device.ancestors().find(|above| above.join("idVendor").exists())?;
        Some(files::label(&format!("{}/serial", stick.display())))
    };
    let drive = Drive {
        path: format!("/dev/{name}"),
        size: size(name).ok().filter(|size| *size > 0)?,
        model: ata_model.or_else(|| first(&["device/model", "device/name"])).unwrap_or_default(),
        serial: first(&["serial", "device/serial"]).or_else(scsi_serial).or_else(usb_serial).unwrap_or_default(),
        wwn: first(&["wwid", "device/wwid"]).filter(|id| !id.starts_with("t10.")).unwrap_or_default(),
        transport: transport.into(),
        removable: is_set("removable"),
        read_only: is_set("ro"),
        ..Drive::default()
    };
    let [vendor, namespace] = ["device/vendor", "nsid"].map(|file| first(&[file]).unwrap_or_default());
    Some(Drive { ids: links::ids(&drive, &vendor, &namespace), ..drive })
}

/// The kernel's name for it.
pub fn name(drive: &Drive) -> &str {
    drive.path.trim_start_matches("/dev/")
}

pub fn open(disk: &str) -> Result<File> {
    File::options().read(true).write(true).open(format!("/dev/{disk}")).with_context(|| format!("cannot open {disk}"))
}

pub fn sector_size(disk: &str) -> Result<u16> {
    let size = files::attribute(format!("/sys/block/{disk}/queue/logical_block_size"));
    size.parse().ok().filter(|size| [512, 4096].contains(size)).with_context(|| format!("{disk} has sectors of {size}"))
}

/// Such as `/dev/nvme0n1p4`, if the kernel knows the partition.
pub fn partition_device(disk: &str, part: Part) -> Option<String> {
    numbered_device(disk, part.number())
}

/// The same for any partition.
pub fn numbered_device(disk: &str, number: u32) -> Option<String> {
    if let Some(name) = mapped_partition(disk, number) {
        return mapper::find(&name);
    }
    let device = format!("/dev/{}", partition_name(disk, number));
    fs::exists(&device).ok()?.then_some(device)
}

pub(crate) fn partition_name(disk: &str, number: u32) -> String {
    format!("{disk}{}{number}", if disk.ends_with(|c: char| c.is_ascii_digit()) { "p" } else { "" })
}

/// A mapped disk can have no partitions of the kernel's, and an array [must not](in_order). Each is a mapping of its own,
/// with this name.
fn mapped_partition(disk: &str, number: u32) -> Option<String> {
    let whole = if disk.starts_with("md") { mapping_of(disk) } else { mapper::name_of(disk) };
    (!whole.is_empty()).then(|| format!("{whole}-part{number}"))
}

fn mapping_of(array: &str) -> String {
    format!("billet-{array}")
}

/// The device through which to write to an md array.
///
/// A journal's commit asks for a flush and then a write. Linux 6.12's `md_flush_request` starts both at once, so that a
/// power cut can leave the commit without what it commits, and the whole journal is refused. A mapping keeps the order.
pub fn in_order(array: &str) -> Result<String> {
    let array = array.trim_start_matches("/dev/");
    let name = mapping_of(array);
    mapper::find(&name).map_or_else(|| mapper::open(&name, "linear", size(array)?, &format!("/dev/{array} 0")), Ok)
}

/// In bytes.
pub fn size(disk: &str) -> Result<u64> {
    let sectors = files::attribute(format!("/sys/block/{disk}/size")).parse::<u64>();
    Ok(sectors.with_context(|| format!("{disk} has gone"))? * 512)
}

/// A partition that must be there.
pub fn device(disk: &str, part: Part) -> Result<String> {
    partition_device(disk, part).with_context(|| format!("{disk} has no partition {}", part.label()))
}

/// Adds or grows one partition. The whole table cannot be read again while any is in use.
pub fn tell_kernel(file: &File, disk: &str, number: u32, extent: Range<u64>) -> Result<()> {
    let (size, parameters) = (extent.end - extent.start, format!("/dev/{disk} {}", extent.start / 512));
    match (mapped_partition(disk, number), numbered_device(disk, number)) {
        (Some(name), Some(_)) => mapper::set_target(&name, "linear", size, &parameters),
        (Some(name), None) => mapper::open(&name, "linear", size, &parameters).map(drop),
        (None, Some(_)) => change(file, Operation::Resize, number, extent),
        (None, None) => change(file, Operation::Add, number, extent),
    }
}

fn change(file: &File, operation: Operation, number: u32, extent: Range<u64>) -> Result<()> {
    let partition = Partition { start: extent.start, length: extent.end - extent.start, number, names: [0; 128] };
    let change = PartitionChange { operation, flags: 0, length: 152, partition: &partition };
    // SAFETY: both structures have the kernel's layout, and live until the call returns.
    unsafe { change_partition(file.as_raw_fd(), &change) }?;
    Ok(())
}

/// Has the kernel forget the partitions of a disk that is used only through an array or a mapping. The table stays.
pub fn forget_partitions(disk: &str) -> Result<()> {
    let (file, folder) = (File::open(format!("/dev/{disk}"))?, format!("/sys/block/{disk}"));
    let number = |name: String| files::attribute(format!("{folder}/{name}/partition")).parse().ok();
    let mut numbers = files::names(&folder).into_iter().filter_map(number);
    numbers.try_for_each(|number| busy::outwait(|| change(&file, Operation::Delete, number, 0..0)))
}

/// The kernel's names for the disks that an array or a mapping is built on. For any other disk, its own.
pub fn below(disk: &str) -> Vec<String> {
    let whole = |device: String| {
        let folder = fs::canonicalize(format!("/sys/class/block/{device}")).ok()?;
        let folder = if folder.join("partition").exists() { folder.parent()? } else { &folder };
        Some(folder.file_name()?.to_string_lossy().into_owned())
    };
    match files::names(format!("/sys/block/{disk}/slaves")) {
        none if none.is_empty() => vec![disk.into()],
        devices => devices.into_iter().filter_map(whole).collect(),
    }
}

/// Has the kernel read the table again.
pub fn rescan(file: &File) -> nix::Result<()> {
    // SAFETY: the call takes no argument.
    unsafe { read_partitions(file.as_raw_fd()) }.map(drop)
}

/// The kernel's names for the devices that are built on this one, such as an array or a mapping.
pub fn holders(device: &str) -> Vec<String> {
    files::names(format!("/sys/class/block/{}/holders", device.trim_start_matches("/dev/")))
}
