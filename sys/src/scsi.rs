//! Asks SCSI and SATA disks how they fare, by `SG_IO` (`scsi/sg.h`).

use std::fs::File;
use std::os::fd::AsRawFd;

use crate::files;

const TIMEOUT_MS: u32 = 5000;

/// `struct sg_io_hdr`.
#[derive(Default)]
#[repr(C)]
struct Header {
    interface: i32,
    direction: i32,
    command_length: u8,
    sense_room: u8,
    pieces: u16,
    data_length: u32,
    data: usize,
    command: usize,
    sense: usize,
    timeout_ms: u32,
    unused: [u32; 5],
    status: u8,
    more_status: [u8; 3],
    host_status: u16,
    driver_status: u16,
    rest: [u32; 3],
}

const _: () = assert!(size_of::<Header>() == 88 && std::mem::offset_of!(Header, status) == 64);

nix::ioctl_readwrite_bad!(submit, 0x2285, Header);

/// Returns `None` if the disk is out of reach, and the sense data if it refuses.
fn ask(disk: &str, command: &[u8], answer: &mut [u8]) -> Option<Result<(), [u8; 32]>> {
    const NO_DATA: i32 = -1;
    const FROM_DEVICE: i32 = -3;
    let mut sense = [0; 32];
    let mut header = Header {
        interface: b'S'.into(),
        direction: if answer.is_empty() { NO_DATA } else { FROM_DEVICE },
        command_length: command.len().try_into().ok()?,
        sense_room: 32,
        data_length: answer.len().try_into().ok()?,
        data: answer.as_mut_ptr() as usize,
        command: command.as_ptr() as usize,
        sense: sense.as_mut_ptr() as usize,
        timeout_ms: TIMEOUT_MS,
        ..Header::default()
    };
    let device = File::open(format!("/dev/{disk}")).ok()?;
    // SAFETY: the structure has the kernel's layout, and names buffers of their lengths that outlive the call.
    unsafe { submit(device.as_raw_fd(), &mut header) }.ok().filter(|_| header.host_status == 0)?;
    Some(if header.status == 0 { Ok(()) } else { Err(sense) })
}

/// Whether a path leads to a disk that works, or to a controller that stands by for it.
pub fn is_reachable(disk: &str) -> bool {
    const TEST_UNIT_READY: [u8; 6] = [0; 6];
    // A path that is blocked would hold the question until its driver gives up.
    files::attribute(format!("/sys/block/{disk}/device/state")) == "running"
        && ask(disk, &TEST_UNIT_READY, &mut []).is_some_and(|answer| answer.err().is_none_or(is_harmless))
}

/// Whether the sense data tells of a change, or of a port that stands by (SPC-5, 4.4).
fn is_harmless(sense: [u8; 32]) -> bool {
    let (key, code) = match sense {
        [0x72 | 0x73, key, first, second, ..] => (key, [first, second]),
        [_, _, key, _, _, _, _, _, _, _, _, _, first, second, ..] => (key, [first, second]),
    };
    matches!((key & 0xf, code), (6, _) | (2, [4, 0x0b]))
}

/// How much of its rated writes a SATA or SAS flash disk has had, in percent.
pub fn percent_used(disk: &str) -> Option<u8> {
    /// READ LOG EXT through ATA PASS-THROUGH, for page 7 of the device statistics.
    const ATA: [u8; 16] = [0x85, 0x09, 0x0e, 0, 0, 0, 1, 0, 4, 0, 7, 0, 0, 0, 0x2f, 0];
    /// LOG SENSE for the page on solid state media.
    const SCSI: [u8; 10] = [0x4d, 0, 0x40 | 0x11, 0, 0, 0, 0, 0, 12, 0];
    let mut page = [0; 512];
    if files::attribute(format!("/sys/block/{disk}/device/vendor")) == "ATA" {
        ask(disk, &ATA, &mut page)?.ok().and_then(|()| in_statistics(&page))
    } else {
        ask(disk, &SCSI, &mut page[..12])?.ok().and_then(|()| in_log_page(&page))
    }
}

/// ACS-4, 9.5.7. The two highest bits say that the value is supported and valid.
fn in_statistics(page: &[u8; 512]) -> Option<u8> {
    (page[2] == 7 && page[15] >> 6 == 3).then_some(page[8])
}

/// SBC-4, 6.4.9: the parameter with the code 1.
fn in_log_page(page: &[u8; 512]) -> Option<u8> {
    (page[0] & 0x3f == 0x11 && page[4..6] == [0, 1]).then_some(page[11])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
        std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
    }

    #[test]
    fn wear_is_read_only_from_a_page_that_vouches_for_it() {
        for (page, flags, expected) in [(7, 0xc0, Some(12)), (7, 0x80, None), (7, 0, None), (0, 0xc0, None)] {
            assert_eq!(in_statistics(&padded(&[1, 0, page, 0, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0, 0, flags])), expected);
        }
        for (page, code, expected) in [(0x11, 1, Some(97)), (0x91, 1, Some(97)), (0x11, 2, None), (0, 1, None)] {
            assert_eq!(in_log_page(&padded(&[page, 0, 0, 8, 0, code, 3, 4, 0, 0, 0, 97])), expected);
        }
    }

    #[test]
    fn a_port_that_stands_by_is_no_lost_path() {
        for (key, code, expected) in
            [(2, [4, 0x0b], true), (6, [0x29, 0], true), (2, [4, 0x0c], false), (5, [0x25, 0], false)]
        {
            assert_eq!(is_harmless(padded(&[0x72, key, code[0], code[1]])), expected);
            assert_eq!(is_harmless(padded(&[0x70, 0, key, 0, 0, 0, 0, 10, 0, 0, 0, 0, code[0], code[1]])), expected);
        }
    }
}
