//! How the host stands with the servers that enrol it, as `enrol` publishes that.

use std::net::SocketAddr;

use billet_api::identity::record::PORT;
use tokio::time::Instant;

use crate::model::network::View;

#[derive(Clone, Default, PartialEq)]
pub struct LinkStatus {
    /// How the last round of calls went.
    pub standing: Standing,
    /// Whether a server has approved the host, as far as that decides who may read its record over HTTP.
    pub is_approved: Option<bool>,
    pub last_approval: Option<Approval>,
    /// How the last call on kops-controller went, for a person to read.
    pub kops_outcome: String,
}

/// An answer of `billet serve` that the host is approved.
#[derive(Clone, Copy, PartialEq)]
pub struct Approval {
    pub at: Instant,
    /// Whether it said that the API server is down.
    pub is_outage: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Standing {
    #[default]
    NoServer,
    NoCluster,
    Unanswered(String),
    /// A server answers, with a key that the host does not trust.
    UnknownKey(String),
    Pending,
    Free,
    Refused(String),
    Approved(String),
}

/// How much of the record anyone who reaches the host may read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exposure {
    Whole,
    /// Pods may be running.
    WithoutEscrow,
    Withdrawn,
}

impl Exposure {
    /// A locked host cannot read its enrolment, and so counts as one that has none.
    pub fn of(has_enrolled: bool, is_approved: Option<bool>) -> Self {
        match (has_enrolled, is_approved) {
            (_, Some(true)) | (true, None) => Self::Withdrawn,
            (true, Some(false)) => Self::WithoutEscrow,
            (false, _) => Self::Whole,
        }
    }

    /// Where a reviewer can fetch the record, if the host has an address and has not withdrawn it.
    pub fn url(self, view: &View) -> Option<String> {
        if self == Self::Withdrawn {
            return None;
        }
        Some(format!("http://{}/host.yaml", SocketAddr::new(view.reachable().min()?, PORT)))
    }
}
