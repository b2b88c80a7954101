//! Reads temperatures, memory errors, the wear of flash disks, and the microcode's revision.

use std::fs::{self, File};
use std::os::fd::AsRawFd;

use billet_api::disk::Drive;
use billet_api::ops::health::{Health, MemoryErrors, Temperature, Wear};

use crate::{disks, files, hardware, scsi};

/// The bits of an NVMe controller's critical warning, from the lowest.
const NVME_WARNINGS: [&str; 5] = [
    "it is running out of spare blocks",
    "it is too hot or too cold",
    "it is no longer reliable",
    "it has become read-only",
    "its protection against power cuts has failed",
];

/// `struct nvme_passthru_cmd` of `linux/nvme_ioctl.h`.
#[derive(Default)]
#[repr(C)]
struct AdminCommand {
    opcode: u32,
    namespace: u32,
    unused: [u64; 2],
    address: u64,
    metadata_length: u32,
    length: u32,
    words: [u32; 6],
    timeout_ms: u32,
    result: u32,
}

const _: () = assert!(size_of::<AdminCommand>() == 72);

nix::ioctl_readwrite!(admin_command, b'N', 0x41, AdminCommand);

pub fn read() -> Health {
    let microcode = hardware::cpu_info().into_iter().find(|(key, _)| key == "microcode").map(|(_, value)| value);
    let emmc = files::names("/sys/block").into_iter().filter_map(emmc_wear);
    let scsi = disks::list().into_iter().filter_map(|drive| scsi_wear(&drive));
    refresh(Health { disks: emmc.chain(scsi).collect(), microcode: microcode.unwrap_or_default(), ..Health::default() })
}

/// Reads only what changes within minutes, as an NVMe disk's warnings do.
pub fn refresh(old: Health) -> Health {
    let temperatures = files::names("/sys/class/hwmon").iter().filter_map(|chip| hottest(chip)).collect();
    let nvme = files::names("/sys/class/nvme").into_iter().filter_map(nvme_wear);
    let others = old.disks.into_iter().filter(|wear| !wear.disk.starts_with("nvme"));
    Health { temperatures, memory_errors: memory_errors(), disks: nvme.chain(others).collect(), ..old }
}

/// A sensor that is too hot goes before any other.
fn hottest(chip: &str) -> Option<Temperature> {
    let folder = format!("/sys/class/hwmon/{chip}");
    let device = fs::canonicalize(format!("{folder}/device")).unwrap_or_default();
    let device = device.file_name().map_or(chip.into(), |name| name.to_string_lossy());
    let kind = files::label(&format!("{folder}/name"));
    let sensor = if device.starts_with(&kind) { device.into() } else { format!("{kind}-{device}") };
    // A sensor that is not wired up gives nonsense.
    let celsius = |file: &str| {
        let millidegrees: i32 = files::attribute(format!("{folder}/{file}")).parse().ok()?;
        Some(millidegrees / 1000).filter(|degrees| (-50..150).contains(degrees))
    };
    let read = |file: String| {
        let stem = file.strip_suffix("_input").filter(|stem| stem.starts_with("temp"))?;
        let critical = celsius(&format!("{stem}_crit")).filter(|critical| *critical > 40);
        Some(Temperature { sensor: sensor.clone(), celsius: celsius(&file)?, critical })
    };
    files::names(&folder).into_iter().filter_map(read).max_by_key(|one| (one.is_too_hot(), one.celsius))
}

fn memory_errors() -> Option<MemoryErrors> {
    const FOLDER: &str = "/sys/devices/system/edac/mc";
    let total = |file: &str| {
        let count = |controller: String| files::attribute(format!("{FOLDER}/{controller}/{file}")).parse::<u64>().ok();
        files::names(FOLDER).into_iter().filter_map(count).reduce(u64::saturating_add)
    };
    Some(MemoryErrors { corrected: total("ce_count")?, uncorrected: total("ue_count")? })
}

/// From the controller's SMART log (NVMe 2.0, 5.16.1.3).
fn nvme_wear(controller: String) -> Option<Wear> {
    const GET_LOG_PAGE: u32 = 2;
    const SMART: u32 = 2;
    let mut log = [0_u8; 512];
    let mut command = AdminCommand {
        opcode: GET_LOG_PAGE,
        namespace: u32::MAX,
        address: log.as_mut_ptr() as u64,
        length: 512,
        words: [(512 / 4 - 1) << 16 | SMART, 0, 0, 0, 0, 0],
        ..AdminCommand::default()
    };
    let device = File::open(format!("/dev/{controller}")).ok()?;
    // SAFETY: the structure has the kernel's layout, and names a buffer of its length that outlives the call.
    unsafe { admin_command(device.as_raw_fd(), &mut command) }.ok().filter(|status| *status == 0)?;
    let [flags, _, _, _, _, used, ..] = log;
    let warnings = (0..).zip(NVME_WARNINGS).filter(|(bit, _)| flags >> bit & 1 == 1).map(|(_, text)| text.into());
    Some(Wear { disk: controller, percent_used: used.into(), warnings: warnings.collect() })
}

/// An eMMC gives two estimates, in which 1 means up to a tenth.
fn emmc_wear(disk: String) -> Option<Wear> {
    let numbers = |file: &str| {
        let text = files::attribute(format!("/sys/block/{disk}/device/{file}"));
        text.split(' ').filter_map(|word| u32::from_str_radix(word.trim_start_matches("0x"), 16).ok()).max()
    };
    let tenths = numbers("life_time").filter(|tenths| *tenths > 0 && !disk.contains("boot"))?;
    let warnings = (numbers("pre_eol_info") > Some(1)).then(|| "it is running out of spare blocks".into());
    Some(Wear { percent_used: (tenths - 1).saturating_mul(10), warnings: warnings.into_iter().collect(), disk })
}

/// A disk that spins has no such wear, and the question would wake it.
fn scsi_wear(drive: &Drive) -> Option<Wear> {
    let disk = disks::name(drive);
    let is_flash = files::attribute(format!("/sys/block/{disk}/queue/rotational")) == "0";
    let used = (is_flash && ["sata", "sas"].contains(&&*drive.transport)).then(|| scsi::percent_used(disk))??;
    Some(Wear { disk: disk.into(), percent_used: used.into(), warnings: Vec::new() })
}
