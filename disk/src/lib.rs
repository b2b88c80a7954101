//! Billet's on-disk formats. Everything here works on plain files as well as on devices, and mounts nothing.

pub mod chunks;
pub mod contents;
pub mod entries;
pub mod esp;
pub mod ext4;
pub mod layout;
pub mod luks;
pub mod mirror;
mod seek;
pub mod verity;
pub mod volumes;
