//! What firmware, systemd's stub and the agent put in the PCRs (TCG PC Client Platform Firmware Profile, 3.3.4.8
//! and 10).

use anyhow::{Context, Result, ensure};
use billet_api::trust::{Bytes, Digest, Measurements, own_entry};

use crate::event_log::{self, Event};

/// The kernel image, and whatever was added to it as it started, which must be nothing.
pub const SIGNED: [u8; 2] = [11, 12];
pub const QUOTED: [u8; 3] = [7, 11, 12];
/// The agent puts this in PCR 11 at every boot, and so closes the seal until the next.
pub const LEAVE_INITRD: &str = "leave-initrd";
/// And then this, before it reads a STATE that has ever been unencrypted.
pub const INHERITED: &str = "billet-inherited";

/// The stub measures these sections of a kernel image, in this order.
const SECTIONS: [&str; 9] = [".linux", ".osrel", ".cmdline", ".initrd", ".ucode", ".splash", ".dtb", ".uname", ".sbat"];
/// The vendors of the variables, in the byte order of UEFI.
pub const GLOBAL: &[u8; 16] = b"\x61\xdf\xe4\x8b\xca\x93\xd2\x11\xaa\x0d\x00\xe0\x98\x03\x2b\x8c";
pub const SECURITY_DATABASE: &[u8; 16] = b"\xcb\xb2\x19\xd7\x3a\x3d\x96\x45\xa3\xbc\xda\xd0\x0e\x67\x65\x6f";
const SHIM: &[u8; 16] = b"\x50\xab\x5d\x60\x46\xe0\x00\x43\xab\xb6\x3d\xd8\x10\xdd\x8b\x23";
const SEPARATOR: [u8; 4] = [0; 4];
const DEBUG_MODE: &[u8] = b"UEFI Debug Mode";

/// PCR 11 as the kernel starts.
pub fn kernel_image<'a>(section: impl Fn(&str) -> Option<&'a [u8]>) -> Digest {
    let present = SECTIONS.into_iter().filter_map(|name| Some((name, section(name)?)));
    present.fold(Digest::default(), |pcr, (name, bytes)| {
        pcr.extend(Digest::of(&[name.as_bytes(), &[0]])).extend(Digest::of(&[bytes]))
    })
}

pub fn after(pcr: Digest, event: &str) -> Digest {
    pcr.extend(Digest::of(&[event.as_bytes()]))
}

/// What a quote must name. Only the right TPM learns the `secret`.
pub fn nonce(secret: &[u8], connection: &Digest) -> Digest {
    Digest::of(&[b"billet quote v1\0", &connection.0, secret])
}

/// PCR 7's events: the digests before its separator, and the data after it.
pub fn read_log(log: &[u8]) -> Result<(Vec<Digest>, Vec<Bytes>)> {
    let mut settings = Vec::new();
    let mut verifications: Option<Vec<Bytes>> = None;
    for Event { digest, data, .. } in event_log::events(log)?.into_iter().filter(|event| event.pcr == 7) {
        match &mut verifications {
            Some(verifications) => verifications.push(Bytes(data.into())),
            None if digest == Digest::of(&[&SEPARATOR]) => verifications = Some(Vec::new()),
            None => settings.push(digest),
        }
    }
    Ok((settings, verifications.unwrap_or_default()))
}

/// A `UEFI_VARIABLE_DATA`.
fn variable(vendor: &[u8; 16], name: &str, value: &[u8]) -> Vec<u8> {
    let wide: Vec<u8> = name.bytes().flat_map(|byte| [byte, 0]).collect();
    [&vendor[..], &(name.len() as u64).to_le_bytes(), &(value.len() as u64).to_le_bytes(), &wide, value].concat()
}

/// The event by which firmware says that it has trusted a certificate in `db`.
pub fn verification(certificate: &[u8]) -> Bytes {
    Bytes(variable(SECURITY_DATABASE, "db", &[&[0; 16], certificate].concat()))
}

/// The event by which it says whether Secure Boot is on.
pub fn secure_boot(is_on: bool) -> Vec<u8> {
    variable(GLOBAL, "SecureBoot", &[is_on.into()])
}

/// PCR 7, by the log.
pub fn replay(boot: &Measurements) -> Digest {
    let later = [&SEPARATOR[..]].into_iter().chain(boot.verifications.iter().map(|data| &data.0[..]));
    boot.settings.iter().copied().chain(later.map(|data| Digest::of(&[data]))).fold(Digest::default(), Digest::extend)
}

/// What PCR 7 would be if `db` had the value `to` in place of `from`, and the same programs were signed for that.
pub fn with_other_db(boot: &Measurements, from: &[u8], to: &[u8]) -> Result<Digest> {
    ensure!(replay(boot) == boot.pcr7, "the firmware's log does not add up to PCR 7");
    let [old, new] = [from, to].map(|db| Digest::of(&[&variable(SECURITY_DATABASE, "db", db)]));
    let [old_entry, new_entry] =
        [from, to].map(|db| Bytes(variable(SECURITY_DATABASE, "db", own_entry(db).unwrap_or_default())));
    let is_on = boot.settings.contains(&Digest::of(&[&secure_boot(true)]));
    let is_plain = boot.settings.contains(&old) && (!is_on || boot.verifications.contains(&old_entry));
    ensure!(is_plain, "the firmware does not measure its keys as the TCG lays down");
    let mut other = boot.clone();
    other.settings.iter_mut().filter(|digest| **digest == old).for_each(|digest| *digest = new);
    other.verifications.iter_mut().filter(|event| **event == old_entry).for_each(|event| *event = new_entry.clone());
    Ok(replay(&other))
}

/// The hashes of the certificates by which the firmware has verified all that it ran. A log does not prove the types
/// of its events, so only their digests and their order count.
pub fn authorities(boot: &Measurements) -> Result<Vec<Digest>> {
    ensure!(replay(boot) == boot.pcr7, "the firmware's log does not add up to PCR 7");
    let has = |event: &[u8]| boot.settings.contains(&Digest::of(&[event]));
    ensure!(has(&secure_boot(true)) && !has(&secure_boot(false)), "Secure Boot is off");
    ensure!(!has(&SEPARATOR), "the firmware's log has been rearranged");
    let is_debugged = has(DEBUG_MODE) || boot.verifications.iter().any(|Bytes(event)| event.starts_with(DEBUG_MODE));
    ensure!(!is_debugged, "the firmware has its debugger on");
    let verifications: Vec<&Bytes> = boot.verifications.iter().filter(|Bytes(event)| !is_remark(event)).collect();
    ensure!(!verifications.is_empty(), "the firmware has not said by which key it verified the image");
    let authority = |Bytes(event): &Bytes| {
        // After the variable's head, its name and the GUID of the entry's owner.
        let is_of_db = event.starts_with(SECURITY_DATABASE) && event.get(32..36) == Some(b"d\0b\0");
        let certificate = event.get(52..).filter(|_| is_of_db);
        Ok(Digest::of(&[certificate.context("something other than the firmware's db has vouched for a program")?]))
    };
    verifications.into_iter().map(authority).collect()
}

/// Whether an event cannot be one that vouches for a program, whatever type the log gives it. Firmware adds such
/// events after the separator: a text like "DMA Protection Disabled", or a variable of its vendor's.
fn is_remark(event: &[u8]) -> bool {
    // The shortest entry of `db` is a GUID and a SHA-256 hash.
    if event.len() < 48 {
        return true;
    }
    let length = |at: usize| event[at..].first_chunk().map_or(0, |bytes| u128::from(u64::from_le_bytes(*bytes)));
    let is_variable = 32 + 2 * length(16) + length(24) == event.len() as u128;
    is_variable && ![GLOBAL, SECURITY_DATABASE, SHIM].iter().any(|vendor| event.starts_with(*vendor))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn boot(settings: &[Digest], verifications: &[Bytes]) -> Measurements {
        let boot =
            Measurements { settings: settings.into(), verifications: verifications.into(), ..Default::default() };
        Measurements { pcr7: replay(&boot), ..boot }
    }

    #[test]
    fn only_a_log_in_which_secure_boot_was_on_from_the_start_names_authorities() {
        let ([on, off], own) = ([true, false].map(|is_on| Digest::of(&[&secure_boot(is_on)])), [verification(b"own")]);
        assert_eq!(authorities(&boot(&[on], &own)).unwrap(), [Digest::of(&[b"own"])]);
        let remarks = [Bytes(b"DMA Protection Disabled".into()), Bytes(variable(&[7; 16], "VendorSetting", &[1; 99]))];
        assert_eq!(authorities(&boot(&[on], &[&remarks[..], &own].concat())).unwrap(), [Digest::of(&[b"own"])]);
        let with_own = |event: Vec<u8>| boot(&[on], &[own[0].clone(), Bytes(event)]);
        let (separator, other) = (Digest::of(&[&SEPARATOR]), Digest::of(&[&verification(b"other").0]));
        for (boot, cause) in [
            (boot(&[off], &[]), "is off"),
            (boot(&[off, separator, on], &own), "is off"),
            (boot(&[on, separator, other], &own), "rearranged"),
            (boot(&[on], &[]), "has not said"),
            (boot(&[on], &remarks), "has not said"),
            (boot(&[on, Digest::of(&[DEBUG_MODE])], &own), "debugger"),
            (with_own(DEBUG_MODE.into()), "debugger"),
            (with_own(variable(SHIM, "Shim", &[0; 99])), "something other"),
            // An entry of `db` without its variable's head, as some firmware has hashed it.
            (with_own(vec![b'a'; 48]), "something other"),
            (boot(&[on], &[own[0].clone(), Bytes(variable(GLOBAL, "MokList", &[0; 99]))]), "something other"),
            (Measurements { pcr7: on, ..boot(&[on], &own) }, "does not add up"),
        ] {
            assert!(authorities(&boot).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }

    #[test]
    fn a_change_of_db_is_predicted_both_ways_and_only_from_a_log_that_shows_it() {
        let db = |certificate: u8| [&[0; 16][..], &[45, 0, 0, 0], &[0; 24], &[certificate], b"further lists"].concat();
        let under = |certificate: u8| {
            let settings = [secure_boot(true), variable(SECURITY_DATABASE, "db", &db(certificate))];
            boot(&settings.map(|event| Digest::of(&[&event])), &[verification(b"rom"), verification(&[certificate])])
        };
        assert_eq!(with_other_db(&under(1), &db(1), &db(2)).unwrap(), under(2).pcr7);
        assert_eq!(with_other_db(&under(2), &db(2), &db(1)).unwrap(), under(1).pcr7);
        assert!(with_other_db(&under(3), &db(1), &db(2)).is_err());
        assert!(with_other_db(&boot(&under(1).settings, &[]), &db(1), &db(2)).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(9), ..Default::default() })]
        #[test]
        fn events_that_are_noise_give_none_out_of_thin_air(noise in prop::collection::vec(0_u8..12, 0..300)) {
            let first = [&[0; 28][..], &[32, 0, 0, 0], &[0; 24], &[1, 0, 0, 0, 0x0b, 0, 32, 0]].concat();
            if let Ok((settings, verifications)) = read_log(&[first, noise.clone()].concat()) {
                prop_assert!(50 * (settings.len() + verifications.len()) <= noise.len());
            }
        }
    }
}
