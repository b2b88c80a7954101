//! Gives the operator's Secure Boot keys to firmware in setup mode, where that is safe.

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::trust::{KEYS_ON_ESP, KeyEnrolment};
use billet_init::services;
use billet_sys::boot::{Boot, Start};
use billet_sys::paths::KEYS_DECLINED;
use billet_sys::trust::secure_boot::{self, Machine, Verdict};
use billet_sys::{esp, files, trust};
use billet_tpm::event_log::{self, DRIVER_PCR};

use crate::model::status;
use crate::model::supervise::retry;

const SECURE_BOOT: &str = "secure boot";

/// Does not return if the firmware has taken the keys. This comes before anything is sealed, since it changes PCR 7.
pub fn enrol_keys(boot: &Boot, setting: impl Fn() -> KeyEnrolment, is_sealed: impl Fn() -> bool) {
    let read = |name: &str| match &boot.start {
        Start::Disk(disk) => esp::read(disk, &format!("{KEYS_ON_ESP}/{name}")).ok()?,
        Start::Live(_) => trust::signing_file(name),
    };
    let Some(keys) = secure_boot::keys_to_enrol(read) else { return };
    let verdict = match std::fs::read_to_string(KEYS_DECLINED) {
        Ok(message) => Verdict::Unsafe(message),
        Err(_) => secure_boot::judge(setting(), &machine(is_sealed())),
    };
    let message = match verdict {
        Verdict::Off => return status::fine(SECURE_BOOT, "the firmware is left in setup mode, as the config asks"),
        Verdict::Unsafe(message) => message,
        Verdict::Enrol => match secure_boot::enrol(&keys) {
            Ok(()) => restart_under_keys(),
            Err(error) => format!("{error:#}; enrol {KEYS_ON_ESP}/*.auth in its setup"),
        },
    };
    retry(SECURE_BOOT, || files::write(KEYS_DECLINED, &message, files::PUBLIC));
    status::problem(SECURE_BOOT, message);
}

fn restart_under_keys() -> ! {
    status::fine(SECURE_BOOT, "the firmware has taken this image's keys; restarting under them");
    retry(SECURE_BOOT, || services::shut_down(services::REBOOT, "it enrolled its Secure Boot keys"));
    loop {
        std::thread::park();
    }
}

fn machine(is_sealed: bool) -> Machine {
    let cpus = files::attribute("/proc/cpuinfo");
    let mut flags = cpus.lines().filter(|line| line.starts_with("flags")).flat_map(str::split_whitespace);
    Machine {
        is_virtual: flags.any(|flag| flag == "hypervisor"),
        external_drivers: external_drivers().map_err(|error| format!("{error:#}")),
        is_sealed,
    }
}

fn external_drivers() -> Result<usize> {
    ensure!(trust::has_tpm(), "there is no TPM 2.0");
    let pcr = files::attribute(format!("/sys/class/tpm/tpm0/pcr-sha256/{DRIVER_PCR}"));
    let pcr = pcr.parse().map_err(|_| anyhow!("the TPM has no SHA-256 bank"))?;
    event_log::external_drivers(&trust::firmware_log()?, pcr).context("the TPM's log is of no use")
}
