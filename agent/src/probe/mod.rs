//! Questions to the API server and to the host's services, which several components ask. None changes anything.

pub mod access;
pub mod contact;
pub mod liveness;
pub mod network_policy;
pub mod object;
pub mod watch;
