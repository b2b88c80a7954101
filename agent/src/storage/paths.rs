//! Takes back the paths to a disk that have recovered, and reports those that are lost.

use std::collections::BTreeMap;
use std::sync::Once;
use std::time::Duration;

use billet_api::text;
use billet_sys::multipath;

use crate::model::status;

const INTERVAL: Duration = Duration::from_secs(5);

/// Begins to, unless it has begun or no disk is used by its paths.
pub fn watch() {
    static BEGUN: Once = Once::new();
    if !multipath::devices().is_empty() {
        BEGUN.call_once(|| drop(std::thread::spawn(run)));
    }
}

/// It reads no file of the root's, which may be out of reach.
fn run() {
    // The most paths that each device has had at once.
    let mut most: BTreeMap<String, usize> = BTreeMap::new();
    loop {
        for device in multipath::devices() {
            let component = format!("paths of {device}");
            let expected = most.entry(device.clone()).or_default();
            match multipath::mend(&device) {
                Err(error) => status::problem(&component, format!("{error:#}")),
                Ok(paths) if paths.is_empty() => status::problem(&component, "none works"),
                Ok(paths) if paths.len() < *expected => {
                    status::problem(&component, format!("{} of {expected} work: {}", paths.len(), text::list(paths)));
                }
                Ok(paths) => {
                    *expected = paths.len();
                    status::fine(&component, text::list(paths));
                }
            }
        }
        std::thread::sleep(INTERVAL);
    }
}
