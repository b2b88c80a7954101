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

/// Getting an address is mostly waiting, and the other drivers can load meanwhile. Ports keep their order, which gives
/// them their names.
fn ports_first(mut aliases: Vec<String>) -> Vec<String> {
    aliases.sort_by_key(|alias| !(alias.starts_with("virtio:d00000001v") || alias.contains("bc02sc")));
    aliases
}

impl Drivers {
    /// Loads drivers for the devices that have appeared since the last scan.
    pub fn scan(&mut self, index: &Index) {
        let aliases = devices().iter().map(|device| modalias(device)).collect();
        ports_first(aliases).iter().for_each(|alias| self.offer(index, alias));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_get_their_drivers_first_and_in_their_order() {
        let found = [
            "acpi:PNP0C0C:",
            "pci:v00008086d00002922sv00001AF4sd00001100bc01sc06i01",
            "pci:v00008086d000010D3sv00008086sd00000000bc02sc00i00",
            "pci:v00008086d0000100Esv00001AF4sd0000BC02bc0Csc05i00",
            "pci:v000014E4d0000165Fsv00001028sd00001F5Bbc02sc00i00",
            "virtio:d00000002v00001AF4",
            "virtio:d00000001v00001AF4",
        ];
        assert_eq!(ports_first(found.map(String::from).into()), [2, 4, 6, 0, 1, 3, 5].map(|at| found[at]));
    }
}
