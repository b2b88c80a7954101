//! What a release that is kept does to all that comes before its kernel image: the boot loader, and the firmware's keys.
//!
//! A boot loader takes the place of the last only after the firmware has started it once. The firmware gets new keys
//! only when all that it would start is signed with those, and STATE would open.

use std::future::pending;

use anyhow::{Context, Result, bail, ensure};
use billet_api::trust::{Digest, KEYS_ON_ESP, Rotation};
use billet_disk::esp::{LOADER, NEXT_LOADER};
use billet_init::services;
use billet_sys::boot_entry;
use billet_sys::trust;
use billet_sys::trust::rotation::{self, Firmware, Seal};

use super::{Ledger, Updater};
use crate::model::{events, status};

const COMPONENT: &str = "boot chain";
/// It takes two. More would mean that the firmware forgets.
const MAX_RESTARTS: u8 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Loader {
    /// The firmware starts this release's.
    Own,
    /// It will try that at the next boot.
    Scheduled,
    PassedOver,
}

#[derive(Debug, PartialEq, Eq)]
enum Step {
    Done,
    Restart,
    GiveKeys,
    Stuck(&'static str),
}

fn next(loader: Loader, firmware: Firmware, seal: Option<Seal>, restarts: u8) -> Step {
    match (firmware, loader, seal) {
        (Firmware::Ready, _, None) => Step::Done,
        (Firmware::Foreign, ..) => Step::Stuck("its firmware's db was not written by Billet; add the new db.crt there"),
        _ if restarts >= MAX_RESTARTS => Step::Stuck("restarts have not brought it further"),
        (Firmware::Ready, ..) => Step::Restart,
        (_, _, Some(Seal::Behind)) => Step::Stuck("STATE might not open afterwards; see `billet logs NAME agent`"),
        (_, Loader::PassedOver, _) => Step::Stuck("its firmware has not started the new boot loader"),
        (_, Loader::Scheduled, _) => Step::Restart,
        (_, Loader::Own, _) => Step::GiveKeys,
    }
}

impl Updater<'_> {
    async fn renew_loader(&self) -> Result<Loader> {
        let hash_of = async |path: &'static str| {
            self.slots.on_esp(move |esp| Ok(esp.read(path).ok().map(|bytes| Digest::of(&[&bytes])))).await
        };
        let (own, tried) = (trust::boot_loader()?, self.updates.state.recall::<Ledger>().loader);
        if tried.is_some() && boot_entry::has_come_by_next_loader() && hash_of(NEXT_LOADER).await? == tried {
            self.slots.on_esp(|esp| esp.exchange([LOADER, NEXT_LOADER])).await?;
            self.note(|ledger| ledger.loader = None)?;
            status::fine(COMPONENT, "the new boot loader has started this host, and is kept");
        }
        let hash = Some(Digest::of(&[&own]));
        if hash_of(LOADER).await? == hash {
            return Ok(Loader::Own);
        } else if self.updates.state.recall::<Ledger>().loader == hash {
            return Ok(if boot_entry::has_next() { Loader::Scheduled } else { Loader::PassedOver });
        }
        self.slots.on_esp(move |esp| esp.overwrite(NEXT_LOADER, &mut &own[..])).await?;
        ensure!(hash_of(NEXT_LOADER).await? == hash, "the ESP gives back other bytes than were written to it");
        boot_entry::try_next_loader(self.updates.volumes.get().own_disks().first().context("it has no disk")?)?;
        self.note(|ledger| ledger.loader = hash)?;
        Ok(Loader::Scheduled)
    }

    /// Firmware that is put in setup mode takes its keys from the ESP, and must then start the loader that is there.
    async fn renew_keys_on_esp(&self, rotation: &Rotation) -> Result<()> {
        let (path, update) = (format!("{KEYS_ON_ESP}/db.auth"), rotation.update.0.clone());
        let renew = move |esp: &billet_disk::esp::Esp<'_>| match esp.read(&path) {
            Ok(old) if old != update => esp.overwrite(&path, &mut &update[..]),
            _ => Ok(()),
        };
        self.slots.on_esp(renew).await
    }

    async fn rotate(&self, rotation: &Rotation, loader: Loader) -> Result<()> {
        if loader == Loader::Own {
            self.renew_keys_on_esp(rotation).await?;
        }
        let restarts = self.updates.state.recall::<Ledger>().restarts_for_keys.unwrap_or(0);
        let step = next(loader, rotation::firmware(rotation), rotation::seal(), restarts);
        match step {
            Step::Done => return Ok(()),
            Step::Stuck(cause) => bail!(cause),
            Step::Restart | Step::GiveKeys => self.note(|ledger| ledger.restarts_for_keys = Some(restarts + 1))?,
        }
        ensure!(!self.updates.is_leaving.get(), "a rollback has begun");
        // From here on, the release before would not boot, or not unseal.
        if step == Step::GiveKeys || rotation::firmware(rotation) == Firmware::Ready {
            let idle = self.slots.booted.other();
            self.note(|ledger| drop(ledger.sides.remove(&idle)))?;
            self.slots.on_esp(move |esp| esp.drop_side(idle)).await?;
        }
        if step == Step::GiveKeys {
            rotation::give_firmware(rotation)?;
            events::normal("KeysRotated", "the firmware has taken the new Secure Boot key");
        }
        self.updates.is_leaving.set(true);
        services::shut_down(services::REBOOT, "it is changing its keys")?;
        pending().await
    }

    /// It does not return if it restarts the host. A failure leaves the host as able to boot as it was.
    pub(super) async fn renew_boot_chain(&self) {
        let loader = match self.renew_loader().await {
            Ok(Loader::PassedOver) => {
                status::note(COMPONENT, "the firmware has not started this release's boot loader, so the last stays");
                Loader::PassedOver
            }
            Ok(loader) => loader,
            Err(error) => {
                status::note(COMPONENT, &format!("the boot loader stays as it is: {error:#}"));
                Loader::PassedOver
            }
        };
        if let Some(rotation) = rotation::of_release()
            && let Err(error) = self.rotate(&rotation, loader).await
        {
            status::problem(COMPONENT, format!("this host stays with the former keys: {error:#}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_firmware_gets_new_keys_only_when_the_host_would_boot_and_unseal_under_them() {
        for loader in [Loader::Own, Loader::Scheduled, Loader::PassedOver] {
            for firmware in [Firmware::Ready, Firmware::Former, Firmware::Foreign] {
                for seal in [None, Some(Seal::Behind), Some(Seal::Bridged)] {
                    let is_safe = loader == Loader::Own && firmware == Firmware::Former && seal != Some(Seal::Behind);
                    assert_eq!(next(loader, firmware, seal, 0) == Step::GiveKeys, is_safe);
                    assert!(matches!(next(loader, firmware, seal, MAX_RESTARTS), Step::Done | Step::Stuck(_)));
                }
            }
        }
        assert_eq!(next(Loader::Scheduled, Firmware::Former, Some(Seal::Bridged), 0), Step::Restart);
        assert_eq!(next(Loader::PassedOver, Firmware::Ready, Some(Seal::Behind), 0), Step::Restart);
        assert_eq!(next(Loader::Scheduled, Firmware::Ready, None, 0), Step::Done);
    }
}
