//! Answers the CNI plugin: a new pod may start once the rules that it is under are in the kernel.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, bail};
use billet_sys::paths::POLICY_SOCKET;
use billet_wire::LinkError;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::enforcer::{Enforcer, is_wanted};
use super::objects::{self, ByKey, Policy, within};
use crate::model::attachment::{ADMITTED, Attachment};
use crate::probe::object::Object;

/// For the API server to answer, for the lists to catch up with its answer, and for the pod to show in them.
const PATIENCE: Duration = Duration::from_secs(15);

pub async fn serve(enforcer: &Enforcer<'_>) -> Result<Infallible> {
    let _ = std::fs::remove_file(POLICY_SOCKET);
    let (listener, mut calls) = (UnixListener::bind(POLICY_SOCKET)?, FuturesUnordered::new());
    loop {
        tokio::select! {
            call = listener.accept() => calls.push(answer(enforcer, call?.0)),
            Some(()) = calls.next() => {}
        }
    }
}

async fn answer(enforcer: &Enforcer<'_>, mut plugin: UnixStream) {
    let mut request = Vec::new();
    let _ = timeout(PATIENCE, (&mut plugin).take(4096).read_to_end(&mut request)).await;
    let outcome = match serde_json::from_slice(&request) {
        Ok(attachment) => admit(enforcer, &attachment).await,
        // A pod has gone.
        Err(_) => enforcer.enforce().await,
    };
    let _ = plugin.write_all(outcome.map_or_else(|error| format!("{error:#}"), |()| ADMITTED.into()).as_bytes()).await;
}

/// A watch can lag, or be dead for a while unnoticed. `None` if the API server is out of reach.
async fn present_policies(enforcer: &Enforcer<'_>, namespace: &str) -> Result<Option<ByKey<Policy>>> {
    let Some(access) = enforcer.api.as_proxy() else { bail!("this host has no credential to read them with") };
    let path = format!("/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies");
    match timeout(PATIENCE, async { Object::read(&mut access.connect().await?, &path).await }).await {
        Ok(Ok(list)) => Ok(Some(list.items.iter().map(|one| (one.metadata.key(), objects::policy(one))).collect())),
        Ok(Err(refusal @ LinkError::Refused { status: ..500, .. })) => Err(refusal.into()),
        _ => Ok(None),
    }
}

async fn admit(enforcer: &Enforcer<'_>, attachment: &Attachment) -> Result<()> {
    let (mut copies, namespace) = (enforcer.copies.clone(), &attachment.namespace);
    if !is_wanted(enforcer.api) {
        return Ok(());
    }
    let present = present_policies(enforcer, namespace).await?;
    let known = || {
        let all = enforcer.copies.policies.get();
        all.iter().flat_map(|all| within(all, namespace)).map(|(key, one)| (key.clone(), one.clone())).collect()
    };
    let has_caught_up = || enforcer.copies.are_whole() && present.as_ref().is_none_or(|present| *present == known());
    let has_pod = || {
        let is_listed =
            |all: &ByKey<objects::Pod>| all.get(&attachment.key()).is_some_and(|pod| *pod.uid == attachment.uid);
        ByKey::is_empty(&known()) || enforcer.copies.pods.get().iter().any(is_listed)
    };
    let mut has_been_current = false;
    let wait = async {
        loop {
            has_been_current |= has_caught_up();
            if has_been_current && has_pod() {
                break;
            }
            copies.changed().await;
        }
    };
    // A pod that does not show, such as a static one with no mirror, starts cut off.
    if timeout(PATIENCE, wait).await.is_err() && !has_been_current {
        bail!("this host's list of them is behind the cluster's");
    }
    enforcer.enforce().await
}
