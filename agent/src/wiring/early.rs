//! The steps that come one after the other, before any component runs: drivers, STATE, the clock and the key.

use std::sync::Arc;

use billet_sys::boot::{Boot, Start};
use billet_sys::drivers::Drivers;
use billet_sys::trust::seal::Purpose;
use billet_sys::{device_nodes, disk_links};

use crate::config::local::{self, Local};
use crate::enrol::CredentialStore;
use crate::model::channel::{Input, Output};
use crate::model::kernel_log;
use crate::model::signer::Signer;
use crate::model::status::{self, Phase};
use crate::model::supervise::retry;
use crate::ops::power::Buttons;
use crate::storage::install::{self, LocalSettings};
use crate::storage::{self, Storage};
use crate::time::Clock;
use crate::{identity, kube};

pub struct Foundation {
    pub boot: Arc<Boot>,
    pub storage: Storage,
    pub signer: Signer,
    pub credentials: CredentialStore,
    pub clock: Clock,
    pub local: Local,
    /// Whether every device has been offered a driver.
    pub drivers_loaded: Input<bool>,
}

pub fn start(boot: Arc<Boot>) -> Foundation {
    let drivers_loaded = follow_devices();
    std::thread::spawn(kube::daemons::read_ahead);
    std::thread::spawn(kernel_log::follow);
    std::thread::spawn(status::remind);

    let key_enrolment = || local::peek(&boot).config().install.secure_boot.unwrap_or_default();
    identity::enrol_keys(&boot, key_enrolment, storage::is_any_disk_sealed);
    let state = storage::state();
    let system_disk = retry("disk", || install::mount_state(&boot, &state, || install_settings(&local::peek(&boot))));
    let clock = Clock::start(boot.release.built, &state);
    let seed = if system_disk.is_none() { Purpose::Identity.key().ok().map(|seed| seed.0) } else { None };
    let storage = Storage::new(state.clone(), system_disk);
    // A host that runs from memory may be about to restart into its disk.
    if matches!(boot.start, Start::Disk(_)) {
        storage.start_data();
    }
    let local = local::load(&boot, &state);

    let signer = Signer::new(retry("identity", || identity::load_or_create(&state, seed)));
    let credentials = CredentialStore::load(state);
    status::identify(signer.fingerprint(), credentials.is_enrolled());
    status::enter(Phase::Identity);
    Foundation { boot, storage, signer, credentials, clock, local, drivers_loaded }
}

pub fn install_settings(local: &Local) -> LocalSettings {
    LocalSettings { install: local.config().install, has_faults: !local.faults.is_empty(), for_esp: local.for_esp() }
}

fn follow_devices() -> Input<bool> {
    let drivers_loaded = Output::new(false);
    let input = drivers_loaded.input();
    let mut buttons = Buttons::default();
    let mut after_scan = move || {
        buttons.rescan();
        device_nodes::converge();
        disk_links::converge();
        drivers_loaded.set(true);
    };
    std::thread::spawn(move || retry("drivers", || Drivers::default().follow(&mut after_scan)));
    input
}
