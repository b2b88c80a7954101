//! Tickets, by which Kubernetes vouches for an operator: HostQueries, HostProbes and HostActions.
//!
//! The operator makes a key for the occasion, and creates an object that names the key and one command. RBAC decides
//! who may create which kind, and the audit log has the object. So the server never sees an operator's credentials.

use billet_api::identity::PublicKey;
use billet_api::ops::{HostCommand, Right};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How long a ticket is valid, in seconds.
pub const LIFETIME: u64 = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Query,
    Probe,
    Action,
}

/// What the server keeps of a rescue key, which stands in for a ticket while the API server is down.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rescuer {
    pub name: String,
    pub key: PublicKey,
    pub read_only: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Ticket {
    #[schemars(length(max = 253))]
    pub host: String,
    /// The one command that it allows.
    #[serde(rename = "order")]
    pub command: HostCommand,
    #[schemars(length(max = 128))]
    pub key: PublicKey,
    /// An admission policy requires this to be whoever creates it.
    #[schemars(length(max = 1024))]
    pub user: String,
    #[serde(skip)]
    pub created: u64,
}

impl Kind {
    pub fn of(command: &HostCommand) -> Self {
        match command.right() {
            Right::Read => Self::Query,
            Right::Probe => Self::Probe,
            Right::Change => Self::Action,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Query => "HostQuery",
            Self::Probe => "HostProbe",
            Self::Action => "HostAction",
        }
    }

    /// What it lets one do to a host.
    pub fn verb(self) -> &'static str {
        match self {
            Self::Query => "read",
            Self::Probe => "probe",
            Self::Action => "change",
        }
    }

    pub(crate) fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("billet.dev", "v1", self.name()))
    }
}

impl Ticket {
    pub(crate) fn read(object: &DynamicObject) -> Option<Self> {
        let created = object.creation_timestamp()?.0.as_second().try_into().ok()?;
        Some(Self { created, ..Self::deserialize(&object.data["spec"]).ok()? })
    }
}
