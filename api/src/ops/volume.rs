//! How a declared volume stands, and what becomes of it when its host is reset or retired.

use serde::{Deserialize, Serialize};

use crate::text;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Space {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeState {
    pub name: String,
    /// Such as "xfs on RAID 1".
    pub kind: String,
    /// Whether it is a share of the system disk.
    pub share: bool,
    /// Those of its disks that are there.
    pub disks: Vec<String>,
    pub encrypted: bool,
    /// Whether pods can use it.
    pub open: bool,
    /// Why it is not open, or what it lacks.
    pub problem: Option<String>,
    pub space: Option<Space>,
}

impl VolumeState {
    /// `identity` says whether STATE goes too, and with it the key.
    pub fn after_reset(&self, identity: bool) -> String {
        let fate = match self {
            Self { share: true, .. } => "is erased, because it is on DATA",
            Self { encrypted: true, .. } if identity => "is LOST, because its key is erased",
            _ => "is kept",
        };
        format!("the volume {} {fate}", self.name)
    }

    /// `erased` are the paths of the disks that are erased whole.
    pub fn after_retiring(&self, erased: &[String]) -> String {
        let left = text::list(self.disks.iter().filter(|disk| !erased.contains(disk)));
        let fate = match self {
            Self { share: true, .. } => "is erased, because it is on DATA".into(),
            Self { disks, .. } if disks.is_empty() => "is on no disk that the host has now, and is not erased".into(),
            _ if left.is_empty() => "is erased with its disks".into(),
            Self { encrypted: true, .. } => format!("stays on {left}, and is LOST, because its key is erased"),
            _ => format!("stays on {left}, where it can be read; --disk erases a disk"),
        };
        format!("the volume {} {fate}", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_volume_is_told_its_fate() {
        for (share, encrypted, disks, fates) in [
            (true, true, &[][..], ["is erased", "is erased", "is erased"]),
            (false, false, &["/dev/a"], ["is kept", "is kept", "is erased with its disks"]),
            (false, false, &["/dev/a", "/dev/b"], ["is kept", "is kept", "stays on /dev/b, where it can be read"]),
            (false, true, &["/dev/b"], ["is kept", "is LOST", "stays on /dev/b, and is LOST"]),
            (false, false, &[], ["is kept", "is kept", "is not erased"]),
        ] {
            let disks = disks.iter().map(ToString::to_string).collect();
            let volume = VolumeState { name: "v".into(), share, encrypted, disks, ..VolumeState::default() };
            let told = [volume.after_reset(false), volume.after_reset(true), volume.after_retiring(&["/dev/a".into()])];
            assert!(told.iter().zip(fates).all(|(told, fate)| told.contains(fate)), "{told:?}");
        }
    }
}
