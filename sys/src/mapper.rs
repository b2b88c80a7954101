//! Sets up device-mapper devices that have one target, with the few calls that this takes (`linux/dm-ioctl.h`).

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use nix::sys::stat::minor;

use crate::files;

const READ_ONLY: u32 = 1;
/// A new table takes over without waiting for the file systems, or for requests that the old one cannot serve.
const AT_ONCE: u32 = 1 << 10 | 1 << 11;
/// Has the kernel wipe its copies of the request.
const SECURE_DATA: u32 = 1 << 15;

/// `struct dm_ioctl`, followed by what the call takes.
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
    payload: [u8; PAYLOAD_SIZE as usize],
}

const HEADER_SIZE: u32 = 312;
const PAYLOAD_SIZE: u32 = 1024;
const _: () = assert!(std::mem::offset_of!(Request, payload) == HEADER_SIZE as usize);

nix::ioctl_readwrite_bad!(create, nix::request_code_readwrite!(0xfd, 3, HEADER_SIZE), Request);
nix::ioctl_readwrite_bad!(delete, nix::request_code_readwrite!(0xfd, 4, HEADER_SIZE), Request);
nix::ioctl_readwrite_bad!(resume, nix::request_code_readwrite!(0xfd, 6, HEADER_SIZE), Request);
nix::ioctl_readwrite_bad!(load_table, nix::request_code_readwrite!(0xfd, 9, HEADER_SIZE), Request);
nix::ioctl_readwrite_bad!(send, nix::request_code_readwrite!(0xfd, 14, HEADER_SIZE), Request);

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

fn request(name: &str, flags: u32, payload: &[u8]) -> Request {
    Request {
        version: [4, 0, 0],
        data_size: HEADER_SIZE + PAYLOAD_SIZE,
        data_start: HEADER_SIZE,
        target_count: 1,
        open_count: 0,
        flags,
        event_nr: 0,
        padding: 0,
        dev: 0,
        name: padded(name.as_bytes()),
        uuid: padded(&[]),
        data: padded(&[]),
        payload: padded(payload),
    }
}

fn control() -> Result<File> {
    File::options().read(true).write(true).open("/dev/mapper/control").context("no device-mapper")
}

/// Returns the path of a new device of `size` bytes, with one target of this kind.
pub fn open(name: &str, kind: &str, size: u64, parameters: &str) -> Result<String> {
    let mut created = request(name, 0, &[]);
    // SAFETY: the request has the layout that the kernel expects, and `data_size` is its true size.
    unsafe { create(control()?.as_raw_fd(), &mut created) }
        .with_context(|| format!("cannot make the device {name}"))?;
    set_target(name, kind, size, parameters).inspect_err(|_| remove(name))?;
    Ok(format!("/dev/dm-{}", minor(created.dev)))
}

/// The device may be in use.
pub fn set_target(name: &str, kind: &str, size: u64, parameters: &str) -> Result<()> {
    // A `struct dm_target_spec`: the start, the length, two fields that stay zero, and the kind.
    let length = (size / 512).to_ne_bytes();
    let target = [&[0; 8][..], &length, &[0; 8], &padded::<16>(kind.as_bytes()), parameters.as_bytes()].concat();
    ensure!(target.len() < PAYLOAD_SIZE as usize, "the {kind} parameters are too long");
    let (control, flags) = (control()?, if kind == "verity" { READ_ONLY } else { SECURE_DATA });
    // SAFETY: as above.
    let set = unsafe {
        load_table(control.as_raw_fd(), &mut request(name, flags, &target))
            .and_then(|_| resume(control.as_raw_fd(), &mut request(name, flags | AT_ONCE, &[])))
    };
    set.map(drop).with_context(|| format!("cannot set up the {kind} device {name}"))
}

/// Sends its target a message.
pub fn tell(name: &str, message: &str) -> Result<()> {
    // SAFETY: as above.
    unsafe { send(control()?.as_raw_fd(), &mut request(name, 0, &[&[0; 8], message.as_bytes()].concat())) }?;
    Ok(())
}

/// Unless there is none, or it is in use.
pub fn remove(name: &str) {
    // SAFETY: as above.
    let _ = control().map(|control| unsafe { delete(control.as_raw_fd(), &mut request(name, 0, &[])) });
}

/// The device with this name.
pub fn find(name: &str) -> Option<String> {
    files::names("/sys/block").into_iter().find(|device| name_of(device) == name).map(|device| format!("/dev/{device}"))
}

/// Takes the kernel's name for a device, such as `dm-3`. The result is empty for any other kind.
pub fn name_of(device: &str) -> String {
    files::attribute(format!("/sys/block/{device}/dm/name"))
}
