//! Finds the ISO, in a drive or on a stick. It is copied from, so a BMC may drop it once the host is up.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Result;
use billet_api::input::MAX_FILE;
use billet_api::release::Medium;
use billet_disk::contents::{ISO_LABEL, iso_label};
use billet_disk::esp::{CONFIG, Esp};
use billet_disk::layout;
use billet_sys::boot::{LIVE_ROOT, Live, Source};
use billet_sys::files;

use crate::model::{medium, status};

const COMPONENT: &str = "iso";

pub async fn load(medium: Medium) -> Live {
    let start = Instant::now();
    loop {
        let mut faults = Vec::new();
        for drive in files::names("/sys/block") {
            let Ok(file) = File::open(format!("/dev/{drive}")) else { continue };
            if iso_label(&file).is_some_and(|label| label == ISO_LABEL) {
                status::fine(&drive, "reading the root from the ISO");
                let source = Source::Drive(drive);
                match medium::complete(&source, &medium.root, LIVE_ROOT).await.and_then(|()| config(&file)) {
                    Ok(configs) => return Live { medium, source, configs },
                    Err(error) => faults.push(format!("{error:#}")),
                }
            }
        }
        if !faults.is_empty() {
            status::problem(COMPONENT, format!("{}; trying again", faults.join("; ")));
        } else if start.elapsed() > Duration::from_secs(10) {
            status::waiting(COMPONENT, "waiting for a drive with the ISO; a stick must hold it as a raw copy");
        }
        tokio::time::sleep(Duration::from_millis(if faults.is_empty() { 200 } else { 5000 })).await;
    }
}

/// What `billet flash --config` has put on the ISO's own ESP.
fn config(drive: &File) -> Result<Vec<(String, Vec<u8>)>> {
    // A copy that was made as a CD may end before it.
    if layout::find_esp(drive).is_err() {
        return Ok(Vec::new());
    }
    let bytes = Esp::open(drive)?.read_up_to(MAX_FILE, CONFIG)?;
    Ok(Vec::from_iter(bytes.map(|bytes| (format!("{CONFIG} on the ISO"), bytes))))
}
