//! The decisions that take a fleet to a declared release and config. `controllers::rollout` acts on them.

pub(crate) mod etcd;
pub(crate) mod heartbeat;
pub mod member;
pub mod plan;
pub mod request;
pub(crate) mod step;
pub(crate) mod world;
