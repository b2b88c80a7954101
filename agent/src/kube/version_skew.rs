//! Keeps a kubelet from joining an API server whose minor version is older than its own.
//!
//! It is asked once for each kubelet. A node that has joined is not stopped if the control plane goes back later.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use billet_api::version::{Broken, Version, check_skew};
use billet_wire::{ApiServer, LinkError};
use tokio::time::{sleep, timeout};

use super::object::Object;
use super::watch::Access;
use crate::node::state::Joined;
use crate::node::{Node, status, update};

const PART: &str = "version";
const DEADLINE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(10);

pub async fn version(server: &mut ApiServer) -> Result<Version, LinkError> {
    Object::read(server, "/version").await?.git_version.parse().map_err(LinkError::Unreachable)
}

pub async fn run(node: &Node) -> Result<Infallible> {
    let own = node.boot.release.kubernetes.parse::<Version>().ok();
    if let Some(own) = own.filter(|own| node.state.recall::<Joined>().kubelet.as_ref() != Some(own)) {
        node.enrolment.subscribe().wait_for(Option::is_some).await?;
        node.node_ips.subscribe().wait_for(|ips| !ips.is_empty()).await?;
        // A control-plane host brings an API server of its own version.
        while node.control_plane().is_none() {
            let ask = async { version(&mut Access::as_kubelet(node)?.connect().await.ok()?).await.ok() };
            match timeout(DEADLINE, ask).await.ok().flatten().map(|theirs| check_skew(&own, &theirs)) {
                Some(Err(broken @ Broken::TooNew(..))) => {
                    status::problem(PART, format!("this host does not join: {broken}"));
                    update(&node.is_admitted, Some(false));
                }
                Some(_) => break,
                // The API server may be a static pod of this very kubelet.
                None if node.is_admitted.borrow().is_none() => update(&node.is_admitted, Some(true)),
                None => {}
            }
            sleep(PAUSE).await;
        }
        node.state.remember(&Joined { kubelet: Some(own) });
        status::clear(PART);
    }
    update(&node.is_admitted, Some(true));
    std::future::pending().await
}
