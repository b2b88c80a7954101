//! Loop devices (`linux/loop.h`).

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use billet_api::release::Extent;

use crate::files;
use crate::modules::Index;

const DIRECT_IO: u32 = 16;

/// `struct loop_config`, as far as it is used. A file that is open for reading gives a read-only device.
#[derive(Default)]
#[repr(C)]
struct Settings {
    file: i32,
    block_size: u32,
    identity: [u64; 3],
    offset: u64,
    size: u64,
    unused: [u32; 3],
    flags: u32,
    rest: [u64; 30],
}

const _: () = assert!(size_of::<Settings>() == 304);

nix::ioctl_none_bad!(next_free, 0x4c82);
nix::ioctl_none_bad!(clear, 0x4c01);
nix::ioctl_write_ptr_bad!(configure, 0x4c0a, Settings);

/// Returns a read-only device for a part of a file. A size of 0 stands for all the rest.
pub fn attach(modules: &Index, path: &str, Extent { offset, size }: Extent) -> Result<String> {
    modules.require("loop")?;
    set_up(&File::open(path)?, Settings { offset, size, ..Settings::default() })
        .with_context(|| format!("cannot attach {path}"))
}

/// The device for a whole file, which is attached for writing unless it already is.
pub fn attach_writable(modules: &Index, path: &str) -> Result<String> {
    if let Some((device, _)) = attached().into_iter().find(|(_, file)| file == path) {
        return Ok(device);
    }
    modules.require("loop")?;
    // An encrypted DATA takes direct I/O only in blocks of this size.
    let settings = Settings { block_size: 4096, flags: DIRECT_IO, ..Settings::default() };
    let file = File::options().read(true).write(true).open(path)?;
    set_up(&file, settings).with_context(|| format!("cannot attach {path}"))
}

fn set_up(file: &File, settings: Settings) -> Result<String> {
    // SAFETY: the call takes no argument.
    let device = format!("/dev/loop{}", unsafe { next_free(File::open("/dev/loop-control")?.as_raw_fd()) }?);
    let node = File::options().read(true).write(true).open(&device)?;
    // SAFETY: the structure has the size and layout that the kernel reads.
    unsafe { configure(node.as_raw_fd(), &Settings { file: file.as_raw_fd(), ..settings }) }?;
    Ok(device)
}

/// Each device that is in use, with its file.
pub fn attached() -> Vec<(String, String)> {
    let file =
        |name: String| (format!("/dev/{name}"), files::attribute(format!("/sys/block/{name}/loop/backing_file")));
    files::names("/sys/block").into_iter().map(file).filter(|(_, file)| !file.is_empty()).collect()
}

/// Has a device let go of its file, as soon as nothing holds it.
pub fn detach(device: &str) {
    // SAFETY: the call takes no argument.
    let _ = File::open(device).map(|node| unsafe { clear(node.as_raw_fd()) });
}
