//! Gives each device its driver, going by the modalias that the kernel publishes for it.

use std::collections::HashSet;
use std::convert::Infallible;

use anyhow::Result;
use billet_api::identity::statement::Device;
use nix::errno::Errno;

use crate::modules::Index;
use crate::uevents::Uevents;
use crate::{console, files};

/// The modaliases that have been dealt with.
#[derive(Default)]
pub struct Drivers(HashSet<String>);

impl Drivers {
    /// Loads drivers for the devices that have appeared since the last scan.
    pub fn scan(&mut self, index: &Index) {
        for bus in files::names("/sys/bus").into_iter().filter(|bus| bus != "memory") {
            for device in files::names(format!("/sys/bus/{bus}/devices")) {
                self.offer(index, &files::attribute(format!("/sys/bus/{bus}/devices/{device}/modalias")));
            }
        }
        // The processors' features, by which KVM is found.
        self.offer(index, &files::attribute("/sys/devices/system/cpu/modalias"));
    }

    fn offer(&mut self, index: &Index, alias: &str) {
        if !alias.is_empty()
            && self.0.insert(alias.into())
            && let Err(error) = index.load(alias)
            // A driver that finds its hardware absent after all is nothing to report.
            && error.downcast_ref() != Some(&Errno::ENODEV)
        {
            console::line(&format!("drivers: {error:#}"));
        }
    }

    /// Covers the devices that are there, then those that come. `changed` is called after each event about a disk,
    /// input or a node that pods may open.
    pub fn follow(mut self, mut changed: impl FnMut()) -> Result<Infallible> {
        let events = Uevents::subscribe()?;
        let index = Index::open()?;
        loop {
            self.scan(&index);
            changed();
            // Until events are lost.
            while let Some(event) = events.receive()? {
                self.offer(&index, event.field("MODALIAS"));
                if ["block", "drm", "input", "misc"].contains(&event.field("SUBSYSTEM")) {
                    changed();
                }
            }
        }
    }
}

/// The PCI devices that a node could use and that no driver has taken. Bridges and the like need none.
pub fn driverless() -> Vec<Device> {
    let device = |address: String| {
        let folder = format!("/sys/bus/pci/devices/{address}");
        let number = |name: &str| files::attribute(format!("{folder}/{name}")).trim_start_matches("0x").to_owned();
        let class = number("class");
        let kinds = [
            ("01", "storage"),
            ("02", "network"),
            ("03", "display"),
            ("0c03", "USB"),
            ("0c04", "Fibre Channel"),
            ("0c06", "InfiniBand"),
            ("12", "accelerator"),
        ];
        let (_, kind) = kinds.into_iter().find(|(start, _)| class.starts_with(start))?;
        // The firmware's framebuffer serves the screen that the machine boots with.
        let is_served = std::fs::exists(format!("{folder}/driver")).ok()? || number("boot_vga") == "1";
        let id = format!("{}:{}", number("vendor"), number("device"));
        (!is_served).then(|| Device { address, id, kind: kind.into() })
    };
    files::names("/sys/bus/pci/devices").into_iter().filter_map(device).collect()
}
