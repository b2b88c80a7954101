//! What `config` is told, and what it publishes.

use std::net::IpAddr;
use std::time::Duration;

use billet_api::config::{Config, Enrol, RemoteConfig};
use billet_api::enrol::control_plane::{RELAY, endpoint};
use billet_api::enrol::message::ConfigReport;
use billet_api::name::HostName;
use tokio::time::Instant;

use crate::model::credentials::{self, Enrolment};

/// The name under which the config from the cluster shows in the status.
pub const REMOTE_CONFIG: &str = "cluster config";
/// How often the server is called, and the services are asked, while something is on trial or not yet reported.
pub const TRIAL_PACE: Duration = Duration::from_secs(3);

/// All that the host runs by. The credentials are here too, so that no reader has them without the settings that came
/// with them.
#[derive(Clone, Default, PartialEq)]
pub struct EffectiveConfig {
    /// From the image, the ESP, the command line and the cluster, with its gaps filled from what the server said.
    pub config: Config,
    pub logins: RemoteConfig,
    pub enrolment: Option<Enrolment>,
    /// Whether the network settings may yet be undone.
    pub are_addresses_on_trial: bool,
}

impl EffectiveConfig {
    /// What the host holds and a log could repeat.
    pub fn secrets(&self) -> Vec<String> {
        let logins = self.logins.registry_logins.values().chain(&self.logins.proxy_login);
        let token = self.enrolment.as_ref().and_then(|held| held.client.issued.token.clone());
        logins.map(|login| login.password.clone()).chain(token).filter(|secret| !secret.is_empty()).collect()
    }

    pub fn fill(site: &Config, enrolment: Option<&Enrolment>) -> Config {
        let mut config = site.clone();
        if let Some(enrolment) = enrolment {
            enrolment.fill(&mut config.cluster);
        }
        if !config.cluster.api_servers.is_empty() {
            config.cluster.api_server = Some(endpoint(RELAY.0, RELAY.1));
        }
        config
    }

    /// The name that the host is enrolled under.
    pub fn name(&self) -> Option<&HostName> {
        Some(&self.enrolment.as_ref()?.name)
    }

    /// The host's address in a control plane, if it is in one.
    pub fn control_plane(&self) -> Option<IpAddr> {
        self.enrolment.as_ref()?.control_plane
    }

    pub fn trusted_servers(&self) -> Enrol {
        credentials::trusted(&self.config.enrol, self.enrolment.as_ref())
    }
}

/// What `enrol` has heard.
pub enum ConfigEvent {
    /// `billet serve` has answered a call that began at this time.
    Reached(Instant),
    /// Its answer to `report`.
    Offered { config: RemoteConfig, report: ConfigReport },
    /// It has sent nothing, for this cause.
    Withheld { cause: String, report: ConfigReport },
    /// kOps's node config, translated.
    FromKops(RemoteConfig),
}

#[derive(Clone, Default, PartialEq)]
pub struct ConfigStatus {
    pub report: ConfigReport,
    /// Whether the server has yet to hear that report.
    pub is_unreported: bool,
    /// Whether a trial needs the server to be called often, and on a new connection each time.
    pub needs_calls: bool,
    /// What a trial waits for, if there is one.
    pub trial: Option<String>,
    /// Why sources on the host itself are passed over.
    pub local_faults: Vec<String>,
    pub has_kops_config: bool,
}
