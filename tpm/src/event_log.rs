//! The firmware's log of what it measured (TCG PC Client Platform Firmware Profile, 10).

use anyhow::{Context, Result, ensure};
use billet_api::trust::Digest;

use crate::codec::{Reader, SHA256};

/// The type of an event that is logged but not measured.
const NO_ACTION: usize = 3;
const SEPARATOR: usize = 4;
const ACTION: usize = 5;
const EFI_BOOT_SERVICES_DRIVER: usize = 0x8000_0004;
const EFI_RUNTIME_SERVICES_DRIVER: usize = 0x8000_0005;
const EFI_ACTION: usize = 0x8000_0007;
/// Where firmware measures the code that it runs from cards and from other places than its own flash.
pub const DRIVER_PCR: usize = 2;

pub(crate) struct Event<'a> {
    pub pcr: usize,
    kind: usize,
    pub digest: Digest,
    pub data: &'a [u8],
}

/// The events that were measured into the SHA-256 bank.
pub(crate) fn events(log: &[u8]) -> Result<Vec<Event<'_>>> {
    let mut log = Reader(log);
    // The first event has an older form, and lists the algorithms with their sizes.
    let length = log.take(28).and_then(|_| log.little())?;
    let mut first = Reader(log.take(length)?);
    let count = first.take(24).and_then(|_| first.little())?;
    let algorithms = first.take(count.saturating_mul(4))?.as_chunks::<4>().0;
    let mut events = Vec::new();
    while !log.0.is_empty() {
        let pcr = log.little()?;
        let kind = log.little()?;
        let mut digest = None;
        for _ in 0..log.little()? {
            let [low, high] = log.array()?;
            let [.., size, _] = algorithms.iter().find(|known| known[..2] == [low, high]).context("unknown hash")?;
            let value = log.take((*size).into())?;
            if digest.is_none() && [high, low] == SHA256 {
                digest = value.try_into().ok().map(Digest);
            }
        }
        let length = log.little()?;
        let data = log.take(length)?;
        if let Some(digest) = digest
            && kind != NO_ACTION
        {
            events.push(Event { pcr, kind, digest, data });
        }
    }
    Ok(events)
}

/// How many option ROMs and other drivers ran that Secure Boot would verify. `pcr` is the TPM's own value of
/// [`DRIVER_PCR`]: firmware goes on measuring when its log is full, so only a log that adds up to it is whole.
pub fn external_drivers(log: &[u8], pcr: Digest) -> Result<usize> {
    let mut events = events(log)?;
    events.retain(|event| event.pcr == DRIVER_PCR);
    ensure!(events.iter().any(|event| event.kind == SEPARATOR), "the firmware does not measure drivers");
    let replayed = events.iter().fold(Digest::default(), |pcr, event| pcr.extend(event.digest));
    ensure!(replayed == pcr, "it does not add up to PCR {DRIVER_PCR}");
    let is_external = |event: &&Event<'_>| match event.kind {
        SEPARATOR | ACTION | EFI_ACTION => false,
        EFI_BOOT_SERVICES_DRIVER | EFI_RUNTIME_SERVICES_DRIVER => !is_built_in(event.data),
        // Such as a card's ROM for a BIOS, which Secure Boot stops as well.
        _ => true,
    };
    Ok(events.iter().filter(is_external).count())
}

/// Whether a `UEFI_IMAGE_LOAD_EVENT` is of a file in one of the firmware's own volumes, which it does not verify.
fn is_built_in(event: &[u8]) -> bool {
    // The type, subtype and length of nodes of a device path (UEFI 10.3).
    const MEMORY_RANGE: [u8; 4] = [1, 3, 24, 0];
    const FIRMWARE_VOLUME: [u8; 4] = [4, 7, 20, 0];
    const FIRMWARE_FILE: [u8; 4] = [4, 6, 20, 0];

    let path = event.get(32..).unwrap_or_default();
    [MEMORY_RANGE, FIRMWARE_VOLUME].iter().any(|volume| {
        path.starts_with(volume) && path.get(volume[2].into()..).is_some_and(|rest| rest.starts_with(&FIRMWARE_FILE))
    })
}

#[cfg(test)]
mod tests {
    use billet_api::trust::Measurements;

    use super::*;
    use crate::measure;

    fn event(pcr: u32, kind: u32, data: &[u8]) -> Vec<u8> {
        let (head, length) = ([pcr, kind, 1].map(u32::to_le_bytes).concat(), u32::try_from(data.len()).unwrap());
        [&head[..], &[0x0b, 0], &Digest::of(&[data]).0, &length.to_le_bytes(), data].concat()
    }

    #[test]
    fn fuzz_firmware_log() {
        let first = [&[0; 28][..], &[32, 0, 0, 0], &[0; 24], &[1, 0, 0, 0, 0x0b, 0, 32, 0]].concat();
        let driver = event(2, 0x8000_0004, &[&[0; 32][..], &[4, 7, 20, 0], &[0; 16], &[4, 6, 20, 0]].concat());
        let [end_of_drivers, end_of_settings] = [2, 7].map(|pcr| event(pcr, 4, &[0; 4]));
        let [on, trusted] =
            [measure::secure_boot(true), measure::verification(b"key").0].map(|data| event(7, 1, &data));
        billet_fuzz::run(&[[first, driver, end_of_drivers, on, end_of_settings, trusted].concat()], |log| {
            let Ok((settings, verifications)) = measure::read_log(log) else { return false };
            // A host can make any PCR's value fit its log.
            let of_drivers = events(log).unwrap().into_iter().filter(|event| event.pcr == DRIVER_PCR);
            let _ = external_drivers(log, of_drivers.fold(Digest::default(), |pcr, event| pcr.extend(event.digest)));
            let mut boot = Measurements { settings, verifications, ..Measurements::default() };
            boot.pcr7 = measure::replay(&boot);
            let _ = (measure::authorities(&boot), measure::with_other_db(&boot, log, b""));
            true
        });
    }
}
