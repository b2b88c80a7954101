//! How a host gets its credentials and its config: from `billet serve`, from kOps or from its own control plane.

pub mod control_plane;
pub mod logins;
pub mod message;
pub mod nodeup;
