//! Who a host or a server is: keys, and what they sign about themselves.

mod key;
pub mod record;
pub mod statement;
pub mod succession;

pub use self::key::{Fingerprint, HostKey, KopsKey, PublicKey, SecretKey, Seed};
