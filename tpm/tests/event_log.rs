//! Finding option ROMs in the firmware's log. tpm2-tools reads each log too, and works out its PCR.

use std::process::Command;

use billet_api::trust::Digest;
use billet_tpm::event_log::external_drivers;

const SEPARATOR: u32 = 4;
const APPLICATION: u32 = 0x8000_0003;
const DRIVER: u32 = 0x8000_0004;
const RUNTIME_DRIVER: u32 = 0x8000_0005;
const FIRMWARE_BLOB: u32 = 0x8000_0008;

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap().to_le_bytes(), bytes].concat()
}

/// A `TCG_PCR_EVENT2`.
fn event(pcr: u32, kind: u32, data: &[u8]) -> Vec<u8> {
    let head = [pcr, kind, 1].map(u32::to_le_bytes).concat();
    [&head[..], &[0x0b, 0], &Digest::of(&[data]).0, &sized(data)].concat()
}

fn log(events: &[&[u8]]) -> Vec<u8> {
    let spec = [&b"Spec ID Event03\0"[..], &[0, 0, 0, 0, 0, 2, 0, 2], &[1, 0, 0, 0, 0x0b, 0, 32, 0, 0]].concat();
    [&[0, 0, 0, 0, 3, 0, 0, 0][..], &[0; 20], &sized(&spec), &events.concat()].concat()
}

/// A `UEFI_IMAGE_LOAD_EVENT`, from the type, subtype and length of each node of its device path.
fn image(nodes: &[[u8; 3]]) -> Vec<u8> {
    let node =
        |&[kind, subtype, length]: &[u8; 3]| [vec![kind, subtype, length], vec![0; (length - 3).into()]].concat();
    let path: Vec<u8> = nodes.iter().chain([&[0x7f, 0xff, 4]]).flat_map(node).collect();
    [&[1; 24][..], &(path.len() as u64).to_le_bytes(), &path].concat()
}

fn pcr2(log: &[u8]) -> Digest {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, log).unwrap();
    let output = Command::new("tpm2_eventlog").arg(file.path()).output().expect("install the package tpm2-tools");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().find_map(|line| line.trim().strip_prefix("2  : ")).unwrap().parse().unwrap()
}

#[test]
fn what_ran_from_a_card_or_a_disk_counts_and_the_firmwares_own_drivers_do_not() {
    let end = event(2, SEPARATOR, &[0; 4]);
    // PciRoot, Pci, and the offset in the ROM.
    let rom = event(2, DRIVER, &image(&[[2, 1, 12], [1, 1, 6], [4, 8, 24]]));
    let on_disk = image(&[[2, 1, 12], [1, 1, 6], [4, 1, 42]]);
    let loader = event(4, APPLICATION, &on_disk);
    let own = [[4, 7, 20], [1, 3, 24]].map(|volume| event(2, DRIVER, &image(&[volume, [4, 6, 20]])));
    for (events, count) in [
        (&[&end[..], &loader][..], 0),
        (&[&own[0], &own[1], &end], 0),
        (&[&rom, &end, &loader], 1),
        (&[&rom, &end, &rom], 2),
        (&[&event(2, RUNTIME_DRIVER, &on_disk), &end], 1),
        (&[&event(2, DRIVER, &image(&[[1, 3, 24]])), &end], 1),
        (&[&event(2, FIRMWARE_BLOB, &[1; 16]), &end], 1),
    ] {
        let log = log(events);
        assert_eq!(external_drivers(&log, pcr2(&log)).unwrap(), count);
    }
}

#[test]
fn a_log_that_is_not_whole_shows_nothing() {
    let end = event(2, SEPARATOR, &[0; 4]);
    let whole = log(&[&end, &event(2, DRIVER, &image(&[[2, 1, 12]]))]);
    let pcr = pcr2(&whole);
    for length in 0..whole.len() {
        assert!(external_drivers(&whole[..length], pcr).is_err(), "{length}");
    }
    assert!(external_drivers(&log(&[]), Digest::default()).is_err());
}
