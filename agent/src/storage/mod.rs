//! The host's disks: the layout, STATE, DATA and declared volumes, their encryption and repair, installing and erasing.

mod data;
pub mod declared;
mod e2fs;
pub mod erase;
#[cfg(test)]
mod images;
mod index;
pub mod install;
mod kept;
pub mod mirror;
mod note;
mod panic_trace;
mod paths;
mod publish;
mod repair;
mod state_volume;
mod survey;
#[cfg(test)]
mod tests;
mod trim;
mod upkeep;
mod vault;

pub use self::data::{may_hold_etcd, order_data_erasure, order_data_reset};
#[cfg(test)]
pub use self::note::Data;
pub use self::publish::Storage;
pub use self::state_volume::{condemn, state};
pub use self::upkeep::{last_shutdown, space};
pub use self::vault::{is_any_disk_sealed, unlock};
