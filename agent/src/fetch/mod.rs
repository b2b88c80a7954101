//! `billet-agent fetch`: in the initramfs of the ISO or of a netboot, brings the root and the config into memory.

mod http;
mod iso;
mod network;
mod probe;

use std::fs;

use anyhow::Result;
use billet_api::release::{MEDIUM_FILE, Medium};
use billet_sys::boot::LIVE_OUTCOME;
use billet_sys::drivers::Drivers;
use billet_sys::{console, files};

use crate::model::supervise::retry;
use crate::model::{kernel_log, status};

pub fn run() -> Result<()> {
    console::report_panics();
    let medium: Medium = files::read_json(format!("/{MEDIUM_FILE}"))?;
    fs::create_dir_all("/live")?;
    std::thread::spawn(|| retry("drivers", || Drivers::default().follow(|| ())));
    std::thread::spawn(kernel_log::follow);
    std::thread::spawn(status::remind);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let live =
        if medium.is_iso { runtime.block_on(iso::load(medium)) } else { runtime.block_on(network::load(medium)) };
    // A name lookup may still hang in one of its threads.
    runtime.shutdown_background();
    files::write(LIVE_OUTCOME, serde_json::to_vec(&live)?, files::PUBLIC)
}
