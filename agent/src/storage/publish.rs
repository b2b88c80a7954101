//! Brings DATA up on a thread of its own, because a disk may hang, and tells how the volumes stand.

use std::convert::Infallible;
use std::fs;
use std::sync::Once;

use anyhow::Result;
use billet_api::trust::Encryption;
use billet_disk::layout::Part;
use billet_sys::disks::device;
use billet_sys::files::{self, DATA};
use billet_sys::paths;
use nix::mount::MsFlags;

use super::note::Data;
use super::vault::{self, Vault};
use super::{data, kept, upkeep};
use crate::model::channel::{Output, Requests};
use crate::model::state::State;
use crate::model::supervise::retry;
use crate::model::volumes::{DataVolume, ResetData, Volumes};

#[derive(Clone)]
pub struct Storage {
    pub state: State,
    pub volumes: Output<Volumes>,
}

impl Storage {
    /// STATE must be mounted, from `system_disk` or in memory.
    pub fn new(state: State, system_disk: Option<String>) -> Self {
        let volumes = Volumes { locked_disk: vault::locked(), ..Volumes::default() };
        let storage = Self { state, volumes: Output::new(volumes) };
        storage.publish(system_disk);
        storage
    }

    /// For whenever STATE has moved to another disk, or DATA may have been made anew.
    pub(super) fn publish(&self, system_disk: Option<String>) {
        let vault = Vault::open();
        let encryption = match (&vault, self.state.load::<Data>()) {
            _ if vault::locked().is_some() => Encryption::Locked,
            _ if system_disk.is_none() => Encryption::NoDisk,
            (None, _) => Encryption::None,
            (Some(_), Ok(Some(Data { encrypted: false, .. }))) => Encryption::State,
            (Some(_), _) => Encryption::All,
        };
        self.volumes.modify(|volumes| {
            volumes.system_disk = system_disk;
            volumes.encryption = encryption;
            volumes.escrow = vault.map(|vault| vault.escrow);
        });
    }

    /// Has DATA mounted and looked after, unless that has begun.
    pub fn start_data(&self) {
        static BEGUN: Once = Once::new();
        let storage = self.clone();
        let disk = self.volumes.get().system_disk.clone();
        let work = move || {
            let tell = |data: DataVolume| storage.volumes.modify(|volumes| volumes.data = data);
            retry("data", || {
                prepare_data(disk.as_deref(), &storage.state)
                    .inspect_err(|error| tell(DataVolume::Failed(format!("{error:#}"))))
            });
            let system_disk = storage.volumes.get().system_disk.clone();
            storage.publish(system_disk);
            tell(DataVolume::Mounted);
            upkeep::run(disk);
        };
        BEGUN.call_once(|| {
            std::thread::spawn(work);
            super::paths::watch();
        });
    }

    pub async fn serve(&self, resets: &Requests<ResetData, Result<()>>) -> Infallible {
        let reset = async |ResetData| {
            let state = self.state.clone();
            tokio::task::spawn_blocking(move || data::order_data_reset(&state)).await?
        };
        resets.serve(reset).await
    }
}

/// With no disk, DATA is in memory.
fn prepare_data(disk: Option<&str>, state: &State) -> Result<()> {
    match disk {
        _ if files::is_mount_point(DATA) => {}
        Some(disk) => data::mount(&device(disk, Part::Data)?, state)?,
        None => files::mount("tmpfs", DATA, "tmpfs", MsFlags::empty(), "mode=755,size=50%")?,
    }
    upkeep::make_room();
    upkeep::begin_boot()?;
    ["/run/cni", "/var/lib", "/var/log"].iter().try_for_each(fs::create_dir_all)?;
    // CNI's notes are about pods, none of which outlives a boot, and one torn by a power cut blocks its pod for good.
    for (link, target) in [("/var/run", "/run"), ("/var/lib/cni", "/run/cni")] {
        if fs::symlink_metadata(link).is_err() {
            std::os::unix::fs::symlink(target, link)?;
        }
    }
    // kubelet serves /var/log to those whom the cluster allows.
    if !files::is_mount_point("/var/log/billet") {
        files::mount(paths::LOGS, "/var/log/billet", "", MsFlags::MS_BIND, "")?;
    }
    kept::mount()
}
