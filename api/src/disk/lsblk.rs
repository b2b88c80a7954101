//! Reads the output of `lsblk -J -O -b`, from any release of util-linux.

use serde_json::Value;

use super::volumes::{self, Partition};
use super::{Contents, Drive, LAYOUT, is_disk, links};
use crate::input::{self, InputError, MAX_DUMP};
use crate::text;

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
        if word(device, "type") != "disk" || !is_disk(name) {
            continue;
        } else if name.is_empty() {
            return Err(fail("name", "expected the name of a device"));
        }
        let size = number(device, "size");
        // A list, as `lsblk -l` prints it, has partitions beside their disk and not inside it.
        let mut parts = descendants(device);
        parts.extend(devices.iter().filter(|other| word(other, "pkname").trim_start_matches("/dev/") == name));
        let drive = Drive {
            path: format!("/dev/{name}"),
            size: size.ok_or_else(|| fail("size", "expected a number of bytes"))?,
            model: word(device, "model").into(),
            serial: word(device, "serial").into(),
            wwn: word(device, "wwn").into(),
            transport: transport(device, name).into(),
            removable: flag(device, "rm"),
            read_only: flag(device, "ro"),
            // What this Linux runs from, or an ISO in a partition, means nothing to the host.
            boot_medium: word(device, "fstype") == "iso9660",
            contents: contents(device, &parts),
            partitions: volume_partitions(&parts),
            ..Drive::default()
        };
        let namespace = name.rsplit('n').next().unwrap_or_default();
        drives.push(Drive { ids: links::ids(&drive, word(device, "vendor"), namespace), ..drive });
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

fn number(device: &Value, key: &str) -> Option<u64> {
    device[key].as_u64().or_else(|| word(device, key).parse().ok())
}

fn descendants(device: &Value) -> Vec<&Value> {
    let children = device["children"].as_array().into_iter().flatten();
    children.flat_map(|child| [child].into_iter().chain(descendants(child))).collect()
}

/// In the host's words. Older releases name none for some kinds of disk.
fn transport<'a>(device: &'a Value, name: &str) -> &'a str {
    let by_name = [("vd", "virtio"), ("mmcblk", "mmc"), ("nvme", "nvme")];
    match word(device, "tran") {
        "" => by_name.iter().find(|(start, _)| name.starts_with(start)).map_or("", |(_, transport)| transport),
        "ata" => "sata",
        "fcoe" => "fc",
        "spi" => "",
        given => given,
    }
}

/// The host knows its partitions by where they start, which newer releases give in units of 512 bytes.
fn is_ours(partition: &Value) -> bool {
    let own = LAYOUT.iter().find(|(label, _)| *label == word(partition, "partlabel"));
    own.is_some_and(|(_, mib)| number(partition, "start").is_none_or(|start| start == mib * 2048))
}

fn volume_partitions(parts: &[&Value]) -> Vec<Partition> {
    let read = |part: &&Value| Partition {
        volume: word(part, "partlabel").strip_prefix(volumes::PREFIX).map(String::from),
        id: word(part, "partuuid").into(),
        size: number(part, "size").unwrap_or(0),
        ..Partition::default()
    };
    let all: Vec<Partition> = parts.iter().filter(|part| word(part, "type") == "part").map(read).collect();
    if all.iter().any(|partition| partition.volume.is_some()) { all } else { Vec::new() }
}

fn contents(disk: &Value, parts: &[&Value]) -> Contents {
    let partitions: Vec<&&Value> = parts.iter().filter(|part| word(part, "type") == "part").collect();
    let find = |label: &str| partitions.iter().find(|part| word(part, "partlabel") == label);
    // multipathd marks each path, and maps the disk, whatever is on it.
    let is_format = |kind: &&str| !["", "mpath_member"].contains(kind);
    let is_whole = |part: &&Value| word(part, "type") == "mpath";
    let wholes: Vec<&Value> = parts.iter().copied().filter(is_whole).chain([disk]).collect();
    let has_table_only = !wholes.iter().any(|whole| is_format(&word(whole, "fstype")));
    let all_ours = has_table_only && partitions.iter().all(|part| is_ours(part));
    let mut kinds: Vec<&str> = parts.iter().chain([&disk]).map(|part| word(part, "fstype")).filter(is_format).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let is_mounted = !word(disk, "mountpoint").is_empty() || disk["mountpoints"][0].is_string();
    match (find("BILLET-ESP"), find("BILLET-STATE")) {
        (Some(esp), Some(_)) if all_ours && word(esp, "fstype") == "vfat" => Contents::Installed,
        (_, Some(_)) if all_ours => Contents::Identity,
        (Some(_), None) if all_ours => Contents::Image,
        _ if parts.iter().all(is_whole) && kinds.is_empty() && !is_mounted => Contents::Blank,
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
