//! Takes the fleet to a declared release and config. The decisions are here, and `serve/rollout.rs` acts on them.

mod declared;
mod etcd;
pub(crate) mod heartbeat;
mod member;
mod plan;
mod rollout;
pub(crate) mod step;
mod store;
mod window;

pub use self::declared::{Check, Fleet, Group, KIND, Manifest, NAME};
pub use self::member::Member;
pub(crate) use self::member::{Objects, config_name};
pub use self::plan::{Line, Plan};
pub use self::rollout::{Lateness, Order, Phase, Rollout, State, Step, Turn};
pub use self::store::{Snapshot, declare, declared, give, rollout};
