//! udev's records of block devices, and the links in `/dev/disk` that go by a device's contents.
//!
//! lsblk and ceph-volume believe a record. So a device that cannot be probed has none, or it would pass for blank.

mod device;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fs;
use std::os::fd::AsFd;

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

pub use self::device::Device;
use self::device::LINKS;
use crate::uevents::Uevents;
use crate::{disk_links, disks, files};

const RECORDS: &str = "/run/udev/data";
const DEVICES: &str = "/sys/class/block";

/// Learns of a change from the kernel, and from a program that closes a device which it has written to, as mkfs does.
struct Changes {
    uevents: Uevents,
    inotify: Inotify,
    watched: BTreeMap<WatchDescriptor, String>,
}

impl Changes {
    fn watch(&mut self, name: &str) {
        self.watched.retain(|_, other| other != name);
        if let Ok(watch) = self.inotify.add_watch(format!("/dev/{name}").as_str(), AddWatchFlags::IN_CLOSE_WRITE) {
            self.watched.insert(watch, name.into());
        }
    }

    /// Waits, and returns the devices that may have changed. `None` stands for all.
    fn wait(&self) -> nix::Result<Option<BTreeSet<String>>> {
        let mut names = BTreeSet::new();
        while names.is_empty() {
            let mut sources = [self.uevents.as_fd(), self.inotify.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut sources, PollTimeout::NONE) {
                Err(Errno::EINTR) => continue,
                outcome => outcome?,
            };
            let [has_uevent, has_closed] = sources.map(|source| source.any() == Some(true));
            if has_uevent {
                let Some(event) = self.uevents.receive()? else { return Ok(None) };
                if event.field("SUBSYSTEM") == "block" {
                    names.insert(event.field("DEVNAME").to_owned());
                }
            }
            if has_closed {
                for event in self.inotify.read_events()? {
                    if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                        return Ok(None);
                    }
                    names.extend(self.watched.get(&event.wd).cloned());
                }
            }
        }
        Ok(Some(names))
    }
}

/// Keeps the records and the links. `found` is given each device that is new or has changed.
pub fn follow(found: fn(&Device)) -> Result<Infallible> {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC)?;
    let mut changes = Changes { uevents: Uevents::subscribe()?, inotify, watched: BTreeMap::new() };
    let mut known = BTreeMap::<String, Device>::new();
    let mut stale: Option<BTreeSet<String>> = None;
    fs::create_dir_all(RECORDS)?;
    loop {
        let drives = disks::list();
        let all = || files::names(DEVICES).into_iter().chain(known.keys().cloned()).collect::<BTreeSet<String>>();
        for name in stale.unwrap_or_else(all) {
            changes.watch(&name);
            let old = known.remove(&name);
            match Device::probe(&name, &drives) {
                Ok(Some(device)) => {
                    if old.as_ref() != Some(&device) {
                        files::write(format!("{RECORDS}/b{}", device.number), device.record(), files::PUBLIC)?;
                        found(&device);
                    }
                    known.insert(name, device);
                }
                Ok(None) => {}
                Err(error) => tracing::warn!("cannot probe {name}: {error:#}"),
            }
        }
        tidy(&known);
        stale = changes.wait()?;
    }
}

/// Removes the records of other devices, and brings the links in line.
fn tidy(known: &BTreeMap<String, Device>) {
    let records: BTreeSet<String> = known.values().map(|device| format!("b{}", device.number)).collect();
    for name in files::names(RECORDS).iter().filter(|name| name.starts_with('b') && !records.contains(*name)) {
        let _ = fs::remove_file(format!("{RECORDS}/{name}"));
    }
    let links = known.values().flat_map(|device| device.links().map(move |link| (link, device.name.clone())));
    disk_links::replace(&LINKS.map(|(folder, _)| folder), &links.collect::<Vec<(String, String)>>());
}
