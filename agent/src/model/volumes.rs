//! What `storage` publishes, and what `enrol` asks of it.

use billet_api::ops::VolumeState;
use billet_api::trust::Encryption;
use billet_api::trust::envelope::Envelope;

#[derive(Clone, PartialEq)]
pub struct Volumes {
    /// The disk that STATE is on, unless that is in memory.
    pub system_disk: Option<String>,
    /// The disk whose STATE this boot could not open, because of its seal or of damage.
    pub locked_disk: Option<String>,
    pub encryption: Encryption,
    /// The secret of an encrypted disk, under the operator's recovery key.
    pub escrow: Option<Envelope>,
    pub data: DataVolume,
    /// Those of the site config, once each has been tried.
    pub declared: Option<Vec<VolumeState>>,
    /// Whether `billet host retire` has overwritten them.
    pub is_erased: bool,
}

#[derive(Clone, PartialEq)]
pub enum DataVolume {
    Pending,
    Failed(String),
    Mounted,
}

/// Those of a host that has found no disk yet.
impl Default for Volumes {
    fn default() -> Self {
        Self {
            system_disk: None,
            locked_disk: None,
            encryption: Encryption::NoDisk,
            escrow: None,
            data: DataVolume::Pending,
            declared: None,
            is_erased: false,
        }
    }
}

impl Volumes {
    /// The kernel's names for the system disk: its paths, or the members of its mirror.
    pub fn own_disks(&self) -> Vec<String> {
        self.system_disk.iter().flat_map(|disk| billet_sys::disks::below(disk)).collect()
    }

    pub fn has_data(&self) -> bool {
        self.data == DataVolume::Mounted
    }
}

/// A request to have the next boot erase DATA. The order is on the disk when the reply comes.
pub struct ResetData;
