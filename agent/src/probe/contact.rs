//! Whether the host is in touch with its control plane, which the trials of a config and of a release both need.

use std::time::Duration;

use billet_api::enrol::control_plane::{API_PORT, endpoint};
use billet_api::version::Version;
use billet_sys::boot_id;
use billet_wire::LinkError;
use tokio::time::timeout;

use super::access::{ApiAccess, server_version};
use super::object::Object;
use crate::model::channel::Input;
use crate::model::link::LinkStatus;

const DEADLINE: Duration = Duration::from_secs(20);
/// A host calls its server at least twice in this time.
const RECENT: Duration = Duration::from_secs(180);

/// What the control plane says.
pub struct Contact {
    pub api_server: Version,
    /// Why the Node is not Ready in this boot, if it is not.
    pub unready: Option<String>,
}

pub enum NoContact {
    /// The host is in touch with `billet serve`, and has been told that the API server is down.
    Outage,
    /// There is no telling whether the host or the control plane is at fault.
    Silence(String),
    Refused(LinkError),
}

impl std::fmt::Display for NoContact {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Outage => f.write_str("the API server is down"),
            Self::Silence(cause) => f.write_str(cause),
            Self::Refused(error) => write!(f, "at the API server, {error}"),
        }
    }
}

/// Both the API server and `billet serve` must answer: without the second, no later release could reach the host.
pub async fn contact(api: &ApiAccess, link: &Input<LinkStatus>) -> Result<Contact, NoContact> {
    let answer = timeout(DEADLINE, ask(api)).await.unwrap_or(Err(LinkError::Unreachable("no answer".into())));
    let Some(approval) = link.get().last_approval.filter(|approval| approval.at.elapsed() < RECENT) else {
        return Err(NoContact::Silence("`billet serve` has not answered".into()));
    };
    answer.map_err(|error| match error {
        _ if api.config.get().control_plane().is_some() => {
            NoContact::Silence(format!("its own API server does not serve: {error}"))
        }
        _ if approval.is_outage => NoContact::Outage,
        LinkError::Refused { status: 500.., .. } => NoContact::Outage,
        LinkError::Refused { .. } => NoContact::Refused(error),
        LinkError::Unreachable(_) => NoContact::Silence(format!("the API server cannot be reached: {error}")),
    })
}

async fn ask(api: &ApiAccess) -> Result<Contact, LinkError> {
    let mut access = api.as_kubelet().ok_or(LinkError::Unreachable("the host has no node IP".into()))?;
    // A control-plane host must show that its own API server works.
    if let Some(address) = api.config.get().control_plane() {
        access = access.at(endpoint(address, API_PORT));
    }
    let mut server = access.connect().await?;
    let api_server = server_version(&mut server).await?;
    let nodes = Object::read(&mut server, &access.own_node_path()).await?;
    let this_boot = boot_id();
    let unready = match nodes.items.iter().find(|own| own.status.node_info.boot_id == this_boot) {
        Some(own) => own.unready(),
        None => Some("kubelet has not reported".into()),
    };
    Ok(Contact { api_server, unready })
}
