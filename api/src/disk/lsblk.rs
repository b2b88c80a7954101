//! Reads the output of `lsblk -J -O -b`, from any release of util-linux.

use serde_json::Value;

use super::{Contents, Drive};
use crate::input::{self, InputError, MAX_DUMP};
use crate::text;

/// Where a running system has the files that it was started from.
const BOOT_MOUNTS: [&str; 10] = [
    "/",
    "/boot",
    "/cdrom",
    "/efi",
    "/lib/live/mount/medium",
    "/run/archiso/bootmnt",
    "/run/initramfs/live",
    "/run/live/medium",
    "/run/media/iso",
    "/sysroot",
];
/// Devices that lsblk calls disks, and that are none.
const NO_DISKS: [&str; 7] = ["fd", "loop", "nbd", "pmem", "ram", "rbd", "zram"];

pub fn drives(file: &str, bytes: &[u8]) -> Result<Vec<Drive>, InputError> {
    const ADVICE: &str = "give the output of `lsblk -J -O -b`";
    let json = input::decode_up_to(MAX_DUMP, file, bytes)?;
    let all: Value = serde_json::from_str(&json).map_err(|error| InputError {
        line: Some(error.line()),
        ..InputError::new(file, "", format!("not valid JSON ({error}); {ADVICE}"))
    })?;
    let devices = all["blockdevices"].as_array();
    let devices = devices.ok_or_else(|| InputError::new(file, "blockdevices", format!("missing; {ADVICE}")))?;
    let mut drives: Vec<Drive> = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        let fail = |key: &str, cause: &str| {
            InputError::new(file, &format!("blockdevices[{index}].{key}"), format!("{cause}; {ADVICE}"))
        };
        // Without these, a disk full of data would pass for a blank one.
        if let Some(key) = ["name", "type", "size", "fstype"].iter().find(|key| device.get(**key).is_none()) {
            return Err(fail(key, "missing"));
        }
        let name = word(device, "name").trim_start_matches("/dev/");
        let is_boot_area = name.starts_with("mmcblk") && (name.contains("boot") || name.contains("rpmb"));
        if word(device, "type") != "disk" || is_boot_area || NO_DISKS.iter().any(|start| name.starts_with(start)) {
            continue;
        } else if name.is_empty() {
            return Err(fail("name", "expected the name of a device"));
        }
        let size = device["size"].as_u64().or_else(|| word(device, "size").parse().ok());
        // A list, as `lsblk -l` prints it, has partitions beside their disk and not inside it.
        let mut parts = descendants(device);
        parts.extend(devices.iter().filter(|other| word(other, "pkname").trim_start_matches("/dev/") == name));
        drives.push(Drive {
            path: format!("/dev/{name}"),
            size: size.ok_or_else(|| fail("size", "expected a number of bytes"))?,
            model: word(device, "model").into(),
            serial: word(device, "serial").into(),
            wwn: word(device, "wwn").into(),
            transport: transport(device, name).into(),
            removable: flag(device, "rm"),
            read_only: flag(device, "ro"),
            boot_medium: parts.iter().chain([&device]).any(|part| is_booted_from(part)),
            contents: contents(device, &parts),
        });
        if drives.len() > 1024 {
            return Err(InputError::new(file, "blockdevices", "the limit is 1024 disks"));
        }
    }
    Ok(drives)
}

fn word<'a>(device: &'a Value, key: &str) -> &'a str {
    device[key].as_str().unwrap_or_default().trim()
}

/// Older releases print every value as text.
fn flag(device: &Value, key: &str) -> bool {
    device[key] == true || device[key] == 1 || device[key] == "1"
}

fn descendants(device: &Value) -> Vec<&Value> {
    let children = device["children"].as_array().into_iter().flatten();
    children.flat_map(|child| [child].into_iter().chain(descendants(child))).collect()
}

/// Older releases name none for some kinds of disk.
fn transport<'a>(device: &'a Value, name: &str) -> &'a str {
    let by_name = [("vd", "virtio"), ("mmcblk", "mmc"), ("nvme", "nvme")];
    let implied = by_name.iter().find(|(start, _)| name.starts_with(start)).map_or("", |(_, transport)| transport);
    Some(word(device, "tran")).filter(|given| !given.is_empty()).unwrap_or(implied)
}

fn is_booted_from(device: &Value) -> bool {
    let several = device["mountpoints"].as_array().into_iter().flatten();
    let mut mounts = several.chain([&device["mountpoint"]]).filter_map(Value::as_str);
    word(device, "fstype") == "iso9660" || mounts.any(|path| BOOT_MOUNTS.contains(&path) || path.starts_with("/boot/"))
}

fn contents(disk: &Value, parts: &[&Value]) -> Contents {
    let partitions: Vec<&&Value> = parts.iter().filter(|part| word(part, "type") == "part").collect();
    let find = |label: &str| partitions.iter().find(|part| word(part, "partlabel") == label);
    let all_ours = partitions.iter().all(|part| word(part, "partlabel").starts_with("BILLET-"));
    let mut kinds: Vec<&str> = parts.iter().chain([&disk]).map(|part| word(part, "fstype")).collect();
    kinds.retain(|kind| !kind.is_empty());
    kinds.sort_unstable();
    kinds.dedup();
    let is_mounted = !word(disk, "mountpoint").is_empty() || disk["mountpoints"][0].is_string();
    match (find("BILLET-ESP"), find("BILLET-STATE")) {
        (Some(esp), Some(_)) if all_ours && word(esp, "fstype") == "vfat" => Contents::Installed,
        (_, Some(_)) if all_ours => Contents::Identity,
        (Some(_), None) if all_ours => Contents::Image,
        _ if parts.is_empty() && kinds.is_empty() && !is_mounted => Contents::Blank,
        _ => {
            let count = match partitions.len() {
                0 => kinds.is_empty().then(|| "in use".to_owned()),
                1 => Some("1 partition".into()),
                count => Some(format!("{count} partitions")),
            };
            Contents::Foreign(text::list(count.as_deref().into_iter().chain(kinds)))
        }
    }
}
