//! What the drivers of the enrolment read, write and ask for.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use billet_api::config::Enrol;
use billet_api::identity::statement::Statement;
use billet_api::ops::{Delivery, Level, Problem};
use billet_api::release::update::{Report, Wanted};
use billet_sys::boot::Boot;
use billet_wire::Client;
use tokio::sync::mpsc::UnboundedSender;

use super::turn::Turn;
use crate::model::channel::{Input, Output, Requester};
use crate::model::clock::{ClockStatus, ServerTime, now};
use crate::model::config::{ConfigEvent, ConfigStatus, EffectiveConfig};
use crate::model::credentials::{self, Enrolment};
use crate::model::kube::KubeletHolds;
use crate::model::link::{Exposure, LinkStatus};
use crate::model::network::View;
use crate::model::signer::Signer;
use crate::model::state::State;
use crate::model::status;
use crate::model::volumes::{ResetData, Volumes};

pub const NATIVE: &str = "enrolment";
pub const KOPS: &str = "kops";
const UNREADABLE: &str = "credentials";

/// The credentials, on STATE and for the other components.
#[derive(Clone)]
pub struct CredentialStore {
    pub state: State,
    pub enrolment: Output<Option<Enrolment>>,
}

impl CredentialStore {
    /// Credentials that cannot be read count as none: the host key gets new ones.
    pub fn load(state: State) -> Self {
        let tell = |error: &anyhow::Error| status::problem(UNREADABLE, format!("{error:#}; enrolling again"));
        let mut enrolment = state.load::<Enrolment>().inspect_err(tell).ok().flatten();
        // The control-plane manager signs anew at each boot, and kubelet had better wait for that than be restarted.
        if let Some(held) = enrolment.as_mut().filter(|held| held.control_plane.is_some()) {
            held.serving = None;
        }
        Self { state, enrolment: Output::new(enrolment) }
    }

    pub fn held(&self) -> Option<Enrolment> {
        Option::clone(&self.enrolment.get())
    }

    /// Whether the host holds credentials that it may run kubelet by.
    pub fn is_enrolled(&self) -> bool {
        self.held().is_some_and(|held| !held.revoked)
    }

    pub fn is_control_plane(&self) -> bool {
        self.held().is_some_and(|held| held.control_plane.is_some())
    }

    pub fn store(&self, enrolment: Enrolment) {
        let enrolment = enrolment.after(self.held().as_ref(), now());
        self.state.remember(&enrolment);
        status::clear(UNREADABLE);
        self.enrolment.set(Some(enrolment));
    }
}

pub struct Session {
    pub boot: Arc<Boot>,
    pub signer: Signer,
    pub config: Input<EffectiveConfig>,
    pub config_status: Input<ConfigStatus>,
    pub clock: Input<ClockStatus>,
    pub network: Input<View>,
    pub node_ips: Input<Vec<IpAddr>>,
    pub statement: Input<Option<Statement>>,
    pub update_report: Input<Option<Report>>,
    pub problem: Input<Option<Problem>>,
    pub volumes: Input<Volumes>,

    pub to_config: Requester<ConfigEvent, ()>,
    pub to_clock: Requester<ServerTime, bool>,
    pub to_storage: Requester<ResetData, Result<()>>,
    /// Each with the connection that it came on. The server hands out one at a time.
    pub to_ops: UnboundedSender<(Delivery, Client)>,
    pub kubelet_holds: KubeletHolds,

    pub credentials: CredentialStore,
    pub link: Output<LinkStatus>,
    pub wanted_release: Output<Option<Wanted>>,
    /// How the last call on `billet serve` went, for a person to read.
    pub native_outcome: RefCell<String>,
    pub turn: Cell<Turn>,
}

impl Session {
    /// It goes by the newest credentials, which the effective config has only a moment later.
    pub(super) fn trusted_servers(&self) -> Enrol {
        credentials::trusted(&self.config.get().config.enrol, self.credentials.held().as_ref())
    }

    pub(super) fn has_kops(&self) -> bool {
        self.config.get().config.kops.cluster.is_some()
    }

    pub(super) fn set_approved(&self, is_approved: Option<bool>) {
        self.link.modify(|link| link.is_approved = is_approved);
    }

    /// The end of a line on the console, if the record can be had.
    pub(super) fn record_hint(&self) -> String {
        let exposure = Exposure::of(self.credentials.held().is_some(), self.link.get().is_approved);
        exposure.url(&self.network.get()).map(|url| format!("; the record is at {url}")).unwrap_or_default()
    }

    pub(super) fn tell(&self, level: Level, outcome: impl Into<String>) {
        self.native_outcome.replace(outcome.into());
        status::set(NATIVE, level, self.native_outcome.borrow().clone());
    }

    pub(super) fn tell_of_kops(&self, level: Level, outcome: impl Into<String>) {
        let outcome = outcome.into();
        status::set(KOPS, level, outcome.clone());
        self.link.modify(|link| link.kops_outcome = outcome);
    }
}
