//! The machine's disks, as sysfs describes them, and the kernel's idea of their partitions.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_api::disk::{Drive, links};
use billet_disk::layout::Part;

use crate::files;

/// `struct blkpg_ioctl_arg` and `struct blkpg_partition` of `linux/blkpg.h`.
#[repr(C)]
struct PartitionChange {
    operation: i32,
    flags: i32,
    length: i32,
    partition: *const Partition,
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
    const QUIET: Duration = Duration::from_secs(3);
    let (start, mut seen, mut since) = (Instant::now(), list(), Instant::now());
    while since.elapsed() < QUIET && start.elapsed() < 10 * QUIET {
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
        size: first(&["size"])?.parse::<u64>().ok().filter(|sectors| *sectors > 0)? * 512,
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
    let device = format!("/dev/{disk}{}{number}", if disk.ends_with(|c: char| c.is_ascii_digit()) { "p" } else { "" });
    fs::exists(&device).ok()?.then_some(device)
}

/// The same, for a partition that must be there.
pub fn device(disk: &str, part: Part) -> Result<String> {
    partition_device(disk, part).with_context(|| format!("{disk} has no partition {}", part.label()))
}

/// Adds or grows one partition. The whole table cannot be read again while any is in use.
pub fn tell_kernel(file: &File, disk: &str, number: u32, extent: Range<u64>) -> nix::Result<()> {
    const ADD: i32 = 1;
    const RESIZE: i32 = 3;
    let partition = Partition { start: extent.start, length: extent.end - extent.start, number, names: [0; 128] };
    let operation = if numbered_device(disk, number).is_some() { RESIZE } else { ADD };
    let change = PartitionChange { operation, flags: 0, length: 152, partition: &partition };
    // SAFETY: both structures have the kernel's layout, and live until the call returns.
    unsafe { change_partition(file.as_raw_fd(), &change) }.map(drop)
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
