//! Sets up dm-verity and dm-crypt devices, with the four device-mapper calls that this takes (`linux/dm-ioctl.h`).

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use nix::sys::stat::minor;

use crate::files;

const READ_ONLY: u32 = 1;
/// Has the kernel wipe its copies of the request.
const SECURE_DATA: u32 = 1 << 15;

/// `struct dm_ioctl`, followed by one `struct dm_target_spec` and its parameters.
#[repr(C)]
struct Request {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: i32,
    flags: u32,
    event_nr: u32,
    padding: u32,
    dev: u64,
    name: [u8; 128],
    uuid: [u8; 129],
    data: [u8; 7],
    target: Target,
}

#[repr(C)]
struct Target {
    sector_start: u64,
    length: u64,
    status: i32,
    next: u32,
    kind: [u8; 16],
    parameters: [u8; 512],
}

const HEADER_SIZE: u32 = 312;
const TARGET_SIZE: u32 = 552;
const _: () = assert!(
    std::mem::offset_of!(Request, target) == HEADER_SIZE as usize && size_of::<Target>() == TARGET_SIZE as usize
);

nix::ioctl_readwrite_bad!(create, nix::request_code_readwrite!(0xfd, 3, HEADER_SIZE), Request);
nix::ioctl_readwrite_bad!(delete, nix::request_code_readwrite!(0xfd, 4, HEADER_SIZE), Request);
nix::ioctl_readwrite_bad!(resume, nix::request_code_readwrite!(0xfd, 6, HEADER_SIZE), Request);
nix::ioctl_readwrite_bad!(load_table, nix::request_code_readwrite!(0xfd, 9, HEADER_SIZE), Request);

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn request(name: &str, kind: &str, size: u64, parameters: &str) -> Request {
    Request {
        version: [4, 0, 0],
        data_size: HEADER_SIZE + TARGET_SIZE,
        data_start: HEADER_SIZE,
        target_count: 1,
        open_count: 0,
        flags: if kind == "verity" { READ_ONLY } else { SECURE_DATA },
        event_nr: 0,
        padding: 0,
        dev: 0,
        name: padded(name),
        uuid: padded(""),
        data: padded(""),
        target: Target {
            sector_start: 0,
            length: size / 512,
            status: 0,
            next: 0,
            kind: padded(kind),
            parameters: padded(parameters),
        },
    }
}

fn control() -> Result<File> {
    File::options().read(true).write(true).open("/dev/mapper/control").context("no device-mapper")
}

/// Returns the path of a new device of `size` bytes, with one target of this kind.
pub fn open(name: &str, kind: &str, size: u64, parameters: &str) -> Result<String> {
    ensure!(parameters.len() < 512, "the {kind} parameters are too long");
    let (control, request) = (control()?, || request(name, kind, size, parameters));
    let mut created = request();
    // SAFETY: each request has the layout that the kernel expects, and `data_size` is its true size.
    let made = unsafe {
        create(control.as_raw_fd(), &mut created)
            .and_then(|_| load_table(control.as_raw_fd(), &mut request()))
            .and_then(|_| resume(control.as_raw_fd(), &mut request()))
    };
    made.with_context(|| format!("cannot set up the {kind} device {name}"))?;
    Ok(format!("/dev/dm-{}", minor(created.dev)))
}

/// Unless there is none, or it is in use.
pub fn remove(name: &str) {
    // SAFETY: as above.
    let _ = control().map(|control| unsafe { delete(control.as_raw_fd(), &mut request(name, "", 0, "")) });
}

/// The device with this name.
pub fn find(name: &str) -> Option<String> {
    files::names("/sys/block").into_iter().find(|device| name_of(device) == name).map(|device| format!("/dev/{device}"))
}

/// Takes the kernel's name for a device, such as `dm-3`. The result is empty for any other kind.
pub fn name_of(device: &str) -> String {
    files::attribute(format!("/sys/block/{device}/dm/name"))
}
