//! Keeps a kubelet from joining an API server whose minor version is older than its own.
//!
//! It is asked once for each kubelet. A node that has joined is not stopped if the control plane goes back later.

use std::convert::Infallible;
use std::time::Duration;

use billet_api::version::{Broken, Version, check_skew};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::model::channel::Output;
use crate::model::kube::{Hold, KubeStatus, KubeletHolds, VersionSkew};
use crate::model::state::{State, Stored};
use crate::model::status;
use crate::probe::access::{ApiAccess, server_version};

const COMPONENT: &str = "version";
const DEADLINE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(10);

/// The last kubelet that was found to suit the API server.
#[derive(Default, Serialize, Deserialize)]
pub struct Joined {
    pub kubelet: Option<Version>,
}

impl Stored for Joined {
    const FILE: &str = "joined.json";
}

pub struct SkewCheck {
    pub kubelet: Option<Version>,
    pub state: State,
    pub api: ApiAccess,
    pub holds: KubeletHolds,
    pub status: Output<KubeStatus>,
}

impl SkewCheck {
    pub async fn run(&self) -> Infallible {
        if let Some(own) = &self.kubelet
            && self.state.recall::<Joined>().kubelet.as_ref() != Some(own)
        {
            self.wait_for_fit(own).await;
            self.state.remember(&Joined { kubelet: Some(own.clone()) });
            status::clear(COMPONENT);
        }
        self.publish(VersionSkew::Fits);
        std::future::pending().await
    }

    async fn wait_for_fit(&self, own: &Version) {
        self.api.config.wait_for(|effective| effective.enrolment.is_some()).await;
        self.api.node_ips.wait_for(|ips| !ips.is_empty()).await;
        // A control-plane host brings an API server of its own version.
        while self.api.config.get().control_plane().is_none() {
            let ask = async { server_version(&mut self.api.as_kubelet()?.connect().await.ok()?).await.ok() };
            match timeout(DEADLINE, ask).await.ok().flatten().map(|theirs| check_skew(own, &theirs)) {
                Some(Err(broken @ Broken::TooNew(..))) => {
                    let cause = format!("this host does not join: {broken}");
                    status::problem(COMPONENT, &cause);
                    self.publish(VersionSkew::TooNew(cause));
                }
                Some(_) => return,
                // The API server may be a static pod of this very kubelet.
                None if self.status.get().version_skew == VersionSkew::Unchecked => self.publish(VersionSkew::Fits),
                None => {}
            }
            sleep(PAUSE).await;
        }
    }

    fn publish(&self, skew: VersionSkew) {
        self.holds.set(Hold::VersionSkew, matches!(skew, VersionSkew::TooNew(_)));
        self.status.modify(|status| status.version_skew = skew);
    }
}
