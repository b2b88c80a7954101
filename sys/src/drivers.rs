//! Gives each device its driver, as udev would: by the modalias in its `uevent`.

use std::collections::HashSet;
use std::convert::Infallible;

use anyhow::Result;
use nix::errno::Errno;

use crate::modules::Index;
use crate::uevents::Uevents;
use crate::{console, files};

/// What a driver answers that finds its hardware absent, switched off in the firmware, or served by another driver.
const DECLINED: [Errno; 4] = [Errno::ENODEV, Errno::ENXIO, Errno::EOPNOTSUPP, Errno::EBUSY];
/// The milliseconds without an event after which the index of modules is let go. It is a third of the agent's heap.
const KEEP_INDEX: u16 = 3000;

/// The modaliases that have been dealt with.
#[derive(Default)]
pub struct Drivers(HashSet<String>);

/// The folder of each device that a driver may be meant for.
pub(crate) fn devices() -> Vec<String> {
    let buses = files::names("/sys/bus").into_iter().filter(|bus| bus != "memory");
    let folders = buses
        .map(|bus| format!("/sys/bus/{bus}/devices"))
        .chain(["/sys/class/dmi", "/sys/class/input"].map(String::from));
    folders.flat_map(|folder| files::names(&folder).into_iter().map(move |name| format!("{folder}/{name}"))).collect()
}

/// Processors, MMC cards and auxiliary devices give theirs only in this file.
pub(crate) fn modalias(device: &str) -> String {
    let fields = files::attribute(format!("{device}/uevent"));
    fields.lines().find_map(|line| line.strip_prefix("MODALIAS=")).unwrap_or_default().into()
}

impl Drivers {
    /// Loads drivers for the devices that have appeared since the last scan.
    pub fn scan(&mut self, index: &Index) {
        devices().iter().for_each(|device| self.offer(index, &modalias(device)));
    }

    fn offer(&mut self, index: &Index, alias: &str) {
        // The processors' alias ends in a line break.
        let alias = alias.trim_end();
        if !alias.is_empty()
            && self.0.insert(alias.into())
            && let Err(error) = index.load(alias)
            && !error.downcast_ref().is_some_and(|errno| DECLINED.contains(errno))
        {
            console::line(&format!("drivers: {error:#}"));
        }
    }

    /// Covers the devices that are there, then those that come. `changed` is called after each event about a disk,
    /// input or a node that pods may open.
    pub fn follow(mut self, mut changed: impl FnMut()) -> Result<Infallible> {
        let events = Uevents::subscribe()?;
        loop {
            let mut kept = Index::open().inspect(|index| self.scan(index)).map(Some)?;
            changed();
            // Until events are lost.
            loop {
                kept.take_if(|_| events.stays_quiet(KEEP_INDEX));
                let Some(event) = events.receive()? else { break };
                let alias = event.field("MODALIAS").trim_end();
                if !alias.is_empty() && !self.0.contains(alias) {
                    let index = kept.take().map_or_else(Index::open, Ok)?;
                    self.offer(kept.insert(index), alias);
                }
                if ["block", "drm", "input", "misc"].contains(&event.field("SUBSYSTEM")) {
                    changed();
                }
            }
        }
    }
}
