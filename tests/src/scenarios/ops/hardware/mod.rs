//! Other machines than the lab's usual one.

mod boots;
mod coverage;
pub mod redundancy;
mod tailored;

pub use self::boots::{consoles, devices};
pub use self::coverage::{catalog, coverage};
pub use self::redundancy::{mirror, paths, rented};
pub use self::tailored::one_host;
