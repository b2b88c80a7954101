//! Management: what an operator asks of a host, and what the host answers.
//!
//! An operator posts a [`Call`] to the server, which hands a [`Delivery`] to the host as the answer to its wait. The
//! host posts its answer on that connection, and the server passes it on unread.

mod answers;
pub mod health;
pub mod log_line;
pub mod metrics;
pub mod probe;
mod volume;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::answers::{
    Erasure, Finding, FirewallState, Lease, Level, LinkState, NetState, Part, PeerState, Problem, RouteState,
    ServiceState, Status, Step, TunnelState, Verdict,
};
use self::probe::{Capture, Probe};
pub use self::volume::{Space, VolumeState};
use crate::config::Endpoint;
use crate::identity::PublicKey;
use crate::trust::envelope::Envelope;

/// Takes a [`Call`], gives the host's answer. Status 421 means that the host is not at this replica just now.
pub const CALL: &str = "/v1/call";
/// Takes the answer to the last [`Delivery`] on this connection.
pub const ANSWER: &str = "/v1/answer";
/// Takes, in its place, the cause for which the host will not do it.
pub const DECLINE: &str = "/v1/decline";
/// Sent now and then on a line of its own in a log that is followed, so that a NAT keeps the connection.
pub const KEEP_ALIVE: u8 = 0;
/// The logs that every host has.
pub const LOGS: [&str; 5] = ["agent", "kernel", "containerd", "kubelet", "kube-proxy"];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(tag = "verb", rename_all = "kebab-case")]
pub enum HostCommand {
    /// Gives a [`Status`].
    Status,
    /// Gives a [`NetState`].
    Net,
    /// Gives a list of [`Finding`]s.
    Doctor,
    /// Gives Prometheus's text format.
    Metrics,
    /// Gives text.
    Logs(LogQuery),
    /// Gives a list of [`probe::Attempt`]s.
    Probe(Probe),
    /// Gives a [`probe::Captured`] on each line, until the operator leaves.
    Capture(Capture),
    /// Gives a [`Status`], once the service runs again.
    Restart {
        service: String,
    },
    Reboot,
    Poweroff,
    /// Reboots into the release in the other slot, on trial. Gives its version.
    Rollback,
    /// Reboots to a new DATA, and with `identity` to a new key. etcd's data stays, unless `etcd` is set.
    Reset {
        identity: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        etcd: bool,
    },
    /// Gives the paths of the disks that [`HostCommand::Erase`] would erase whole.
    PlanErase {
        disks: Vec<String>,
    },
    /// Starts to erase DATA, STATE and these other disks, unless that has begun. Gives an [`Erasure`].
    Erase {
        disks: Vec<String>,
    },
    /// Has a locked host seal this secret of its disk anew, and reboot.
    Unlock {
        secret: Envelope,
    },
    /// From a later release.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct LogQuery {
    /// A service, `kernel`, or a pod as `NAMESPACE/NAME[/CONTAINER]`.
    pub source: String,
    /// Of the boot before this one; or for a pod, of its container's run before this one.
    pub previous: bool,
    pub follow: bool,
    /// Only so many of the last lines.
    pub lines: Option<usize>,
    /// Only the lines of the last so many seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<u32>,
}

/// What an operator must be allowed, for a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Right {
    Read,
    /// To see the host's traffic, and to send from its addresses.
    Probe,
    Change,
}

impl HostCommand {
    /// What is not known to be harmless takes the right to change a host.
    pub fn right(&self) -> Right {
        match self {
            Self::Status | Self::Net | Self::Doctor | Self::Metrics | Self::Logs(_) | Self::PlanErase { .. } => {
                Right::Read
            }
            Self::Probe(_) | Self::Capture(_) => Right::Probe,
            Self::Reboot
            | Self::Restart { .. }
            | Self::Rollback
            | Self::Poweroff
            | Self::Reset { .. }
            | Self::Erase { .. }
            | Self::Unlock { .. }
            | Self::Unknown => Right::Change,
        }
    }
}

impl fmt::Display for HostCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Probe(probe) => probe.fmt(f),
            Self::Capture(capture) => capture.fmt(f),
            Self::Restart { service } => write!(f, "a restart of {}", crate::text::brief(service, 64)),
            Self::Reboot => f.write_str("a reboot"),
            Self::Rollback => f.write_str("a rollback"),
            Self::Poweroff => f.write_str("a power-off"),
            Self::Reset { identity: false, etcd: false } => f.write_str("a reset of DATA"),
            Self::Reset { identity: false, etcd: true } => f.write_str("a reset of DATA and etcd"),
            Self::Reset { identity: true, .. } => f.write_str("a reset of DATA and the identity"),
            Self::Erase { disks } if disks.is_empty() => f.write_str("the erasure of DATA and STATE"),
            Self::Erase { disks } => write!(f, "the erasure of DATA, STATE and {}", disks.join(", ")),
            Self::Unlock { .. } => f.write_str("the unlocking of its disk"),
            Self::Unknown => f.write_str("something that needs a later release"),
            _ => f.write_str("a reading"),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Call {
    /// A name or a fingerprint.
    pub host: String,
    #[serde(rename = "order")]
    pub command: HostCommand,
    /// The name of the HostQuery or HostAction that allows it. A rescue key needs none.
    pub ticket: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivery {
    #[serde(rename = "order")]
    pub command: HostCommand,
    /// Who asked, for the host's log.
    pub by: String,
}

/// Where a host last found the server, which is where an operator can find the host.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Via {
    pub server: Endpoint,
    pub key: PublicKey,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_known_to_be_harmless_is_a_reading() {
        for (json, right) in [
            (r#"{"verb": "status"}"#, Right::Read),
            (r#"{"verb": "logs", "source": "agent", "later": 1}"#, Right::Read),
            (r#"{"verb": "plan-erase", "disks": []}"#, Right::Read),
            (r#"{"verb": "capture"}"#, Right::Probe),
            (r#"{"verb": "probe", "method": "dns", "target": "a"}"#, Right::Probe),
            (r#"{"verb": "restart", "service": "kubelet"}"#, Right::Change),
            (r#"{"verb": "reboot"}"#, Right::Change),
            (r#"{"verb": "poweroff"}"#, Right::Change),
            (r#"{"verb": "rollback"}"#, Right::Change),
            (r#"{"verb": "reset", "identity": false}"#, Right::Change),
            (r#"{"verb": "erase", "disks": []}"#, Right::Change),
            (r#"{"verb": "upgrade", "to": "2"}"#, Right::Change),
        ] {
            assert_eq!(serde_json::from_str::<HostCommand>(json).unwrap().right(), right, "{json}");
        }
    }
}
