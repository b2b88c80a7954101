//! Who the host is: its key, its signed record, and the firmware's keys.

mod facts;
mod key;
pub mod record;
mod secure_boot;

pub use self::key::load_or_create;
pub use self::secure_boot::enrol_keys;
