//! What a host that runs from memory does with the disk that was chosen. Nothing is touched here.

use billet_api::config::InstallMode;
use billet_api::disk::{Contents, Drive};
use billet_sys::disks;

use crate::model::status;

pub struct Situation<'a> {
    pub mode: InstallMode,
    pub chosen: Result<&'a Drive, String>,
    /// The disk that the key in use is on.
    pub system_disk: Option<&'a str>,
    pub has_tpm_key: bool,
    pub is_uefi: bool,
    /// The last boot restarted into the disk, and the firmware came here instead.
    pub came_back: bool,
    pub has_faults: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Erase the disk, and move STATE to it.
    pub claims: bool,
    /// Write the root and the ESP.
    pub installs: bool,
    pub restarts: bool,
    /// Whether the outcome is not what the config asks for.
    is_problem: bool,
    outcome: String,
}

impl Plan {
    pub fn tell(&self, part: &str) {
        (if self.is_problem { status::problem } else { status::fine })(part, self.outcome.clone());
    }
}

pub fn plan(situation: &Situation<'_>) -> Plan {
    let Situation { mode, system_disk, is_uefi, came_back, has_faults, .. } = *situation;
    let key = match system_disk {
        Some(disk) => format!("the key is on {disk}"),
        None if situation.has_tpm_key => "the key comes from the TPM".into(),
        None => "the key lasts only until the next boot".into(),
    };
    let nothing = |is_problem: bool, cause: &str| Plan {
        is_problem,
        outcome: format!("{cause}; nothing is written, the host runs from memory, and {key}"),
        ..Plan::default()
    };
    let drive = match &situation.chosen {
        _ if mode == InstallMode::Ram => return nothing(false, "install.mode is \"ram\""),
        Err(cause) => return nothing(mode == InstallMode::Disk, cause),
        Ok(drive) => drive,
    };
    let (path, claims) = (&drive.path, system_disk != Some(disks::name(drive)));
    let is_installed = drive.contents == Contents::Installed;
    let installs = mode == InstallMode::Disk && is_uefi && !is_installed;
    if claims && drive.has_state() {
        return nothing(true, &format!("{path} holds another key than the one in use"));
    } else if has_faults && (claims || installs) {
        return nothing(true, "the config has a fault");
    }
    let restarts = installs || (is_installed && is_uefi && !came_back);
    let stays = format!("the host runs from memory, with its key and data on {path}");
    let (is_problem, outcome) = match () {
        () if installs => (false, format!("installed on {path}; restarting into it")),
        () if restarts => (false, format!("{path} is already installed; restarting into it")),
        () if is_installed && is_uefi => (true, format!("the restart into the installed disk led back here; {stays}")),
        () if mode == InstallMode::Disk => {
            (false, format!("installed disks boot only under UEFI, so keep netbooting this BIOS machine; {stays}"))
        }
        () => (false, stays),
    };
    Plan { claims, installs, restarts, is_problem, outcome }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_case(check: impl Fn(&Situation<'_>, &Contents, Plan)) {
        let foreign = Contents::Foreign("x".into());
        for contents in [Contents::Blank, Contents::Image, Contents::Identity, Contents::Installed, foreign] {
            let drive = Drive { path: "/dev/sda".into(), contents: contents.clone(), ..Drive::default() };
            for mode in [InstallMode::Ram, InstallMode::Identity, InstallMode::Disk] {
                for (bits, system_disk) in
                    (0..16).flat_map(|bits| [None, Some("sda"), Some("sdb")].map(|system_disk| (bits, system_disk)))
                {
                    let [is_chosen, is_uefi, came_back, has_faults] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
                    let chosen = Some(&drive).filter(|_| is_chosen).ok_or_else(|| "none".into());
                    let situation =
                        Situation { mode, chosen, system_disk, has_tpm_key: false, is_uefi, came_back, has_faults };
                    check(&situation, &contents, plan(&situation));
                }
            }
        }
    }

    #[test]
    fn pxe_2_a_disk_with_a_key_is_never_erased_nor_installed_twice() {
        every_case(|situation, contents, plan| {
            assert!(!(plan.claims && matches!(contents, Contents::Identity | Contents::Installed)));
            if *contents == Contents::Installed {
                assert_eq!((plan.installs, plan.restarts && situation.came_back), (false, false));
            }
        });
    }

    #[test]
    fn nothing_is_written_without_a_choice_a_sound_config_and_leave_to() {
        every_case(|situation, _, plan| {
            if situation.chosen.is_err() || situation.has_faults || situation.mode == InstallMode::Ram {
                assert!(!plan.claims && !plan.installs);
            }
            assert!(situation.is_uefi || !(plan.installs || plan.restarts));
        });
    }

    #[test]
    fn a_blank_disk_is_installed_under_uefi_and_a_bios_is_told_to_keep_netbooting() {
        every_case(|situation, contents, plan| {
            let is_plain = situation.chosen.is_ok() && !situation.has_faults && situation.system_disk.is_none();
            if is_plain && *contents == Contents::Blank && situation.mode == InstallMode::Disk {
                assert_eq!((plan.claims, plan.installs, plan.restarts), (true, situation.is_uefi, situation.is_uefi));
                assert_eq!(plan.outcome.contains("keep netbooting"), !situation.is_uefi);
            }
        });
    }
}
