//! Loop devices (`linux/loop.h`).

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use billet_api::release::Extent;

use crate::modules::Index;

/// `struct loop_config`, as far as it is used. A file that is open for reading gives a read-only device.
#[repr(C)]
struct Settings {
    file: i32,
    block_size: u32,
    identity: [u64; 3],
    offset: u64,
    size: u64,
    rest: [u64; 32],
}

const _: () = assert!(size_of::<Settings>() == 304);

nix::ioctl_none_bad!(next_free, 0x4c82);
nix::ioctl_write_ptr_bad!(configure, 0x4c0a, Settings);

/// Returns a read-only device for a part of a file. A size of 0 stands for all the rest.
pub fn attach(modules: &Index, path: &str, Extent { offset, size }: Extent) -> Result<String> {
    modules.require("loop")?;
    let file = File::open(path)?;
    let settings = Settings { file: file.as_raw_fd(), block_size: 0, identity: [0; 3], offset, size, rest: [0; 32] };
    // SAFETY: the call takes no argument.
    let device = format!("/dev/loop{}", unsafe { next_free(File::open("/dev/loop-control")?.as_raw_fd()) }?);
    // SAFETY: the structure has the size and layout that the kernel reads.
    unsafe { configure(File::open(&device)?.as_raw_fd(), &settings) }
        .with_context(|| format!("cannot attach {path}"))?;
    Ok(device)
}
