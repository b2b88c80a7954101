//! Notices a network plugin that is installed in the cluster, for which the built-in network steps aside.

use std::convert::Infallible;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use billet_sys::files;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep_until};

use super::cni::{self, FOLDER};
use crate::model::channel::{Input, Output};
use crate::model::kube::Nodes;
use crate::model::state::{State, Stored};

/// A reboot empties the folder, and a plugin that is being updated may take its file away. Only after this long, with the
/// cluster in reach, does it count as removed.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OtherPlugin {
    /// The name of its file.
    pub file: Option<String>,
}

impl Stored for OtherPlugin {
    const FILE: &str = "other-plugin.json";
}

fn find() -> Option<String> {
    let is_other =
        |name: &String| cni::is_other_network(name, &files::read_json(format!("{FOLDER}/{name}")).unwrap_or_default());
    files::names(FOLDER).into_iter().find(is_other)
}

/// `other` starts with what STATE has.
pub async fn follow(state: &State, other: &Output<OtherPlugin>, nodes: &Input<Option<Nodes>>) -> Result<Infallible> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    inotify.add_watch(
        FOLDER,
        AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE,
    )?;
    // SAFETY: it owns the descriptor, which stays open and the same until it is dropped.
    let events = unsafe { AsyncFd::register(inotify.as_fd().try_clone_to_owned()?) }?;
    nodes.wait_for(Option::is_some).await;
    let mut missing_since = None;
    loop {
        let found = find();
        let is_missing = found.is_none() && other.get().file.is_some();
        missing_since = is_missing.then(|| missing_since.unwrap_or_else(Instant::now));
        let deadline = missing_since.map(|since| since + PATIENCE).filter(|deadline| *deadline > Instant::now());
        if deadline.is_none() && found != other.get().file {
            state.remember(&OtherPlugin { file: found.clone() });
            other.set(OtherPlugin { file: found });
        }
        tokio::select! {
            ready = events.readable() => {
                ready?.clear_ready();
                while inotify.read_events().is_ok() {}
            }
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
        }
    }
}
