//! `billet-agent stop-pods`: stops the pods through the runtime, in the steps that Kubernetes defines.
//!
//! kubelet's own graceful shutdown would mark each pod as failed for good. At a site that has lost its API server, and
//! for a pod with no controller, nothing would then make it anew.

mod cri;
mod endpoints;
mod hook;
pub mod notes;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use billet_api::text;
use billet_init::workloads::{Pod, ShutdownPods};
use billet_sys::paths::SHUTDOWN_PODS;
use billet_sys::{files, logs};
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use self::cri::Container;

/// What a container gets after its signal, even if its hook has taken all the time. kubelet gives the same.
const MIN_SECONDS: u32 = 2;

/// What this leaves running, its caller signals.
pub fn run() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(stop_all());
    // A lookup of the API server's name may still hang.
    runtime.shutdown_background();
    outcome.inspect_err(|error| logs::announce(&format!("cannot stop the pods in order: {error:#}")))
}

async fn stop_all() -> Result<()> {
    let begun = Instant::now();
    let plan: ShutdownPods = files::read_json(SHUTDOWN_PODS).unwrap_or_default();
    let mut by_uid = BTreeMap::<String, Vec<Container>>::new();
    for container in cri::running_containers().await? {
        by_uid.entry(container.label("pod.uid").into()).or_default().push(container);
    }
    let pods: Vec<Pod> = by_uid.keys().map(|uid| plan.find(uid)).collect();
    let (mut last, mut has_api_server) = (None, true);
    while let Some((priority, _)) = plan.next_turn(&pods, last, begun.elapsed()) {
        let turn: Vec<(&Pod, &Vec<Container>)> =
            pods.iter().zip(by_uid.values()).filter(|(pod, _)| pod.priority == priority).collect();
        logs::announce(&format!("stopping {} pods of priority {priority}", turn.len()));
        let firsts = turn.iter().filter_map(|(_, containers)| containers.first());
        let names: Vec<(&str, &str)> = firsts.map(|one| (one.label("pod.namespace"), one.label("pod.name"))).collect();
        if has_api_server && let Err(error) = endpoints::withdraw(&names).await {
            logs::announce(&format!("the pods stay in their Services: {error:#}"));
            has_api_server = false;
        }
        // That took its time from the budget, and none from the pods' own grace periods.
        let allowance = plan.next_turn(&pods, last, begun.elapsed()).map(|(_, time)| time).unwrap_or_default();
        join_all(turn.iter().map(|(pod, containers)| stop_pod(pod, containers, pod.grace().min(allowance)))).await;
        last = Some(priority);
    }
    Ok(())
}

/// All hooks start at once. Sidecars get their signals after the other containers have ended, the last one first.
async fn stop_pod(pod: &Pod, containers: &[Container], time: Duration) {
    let end = Instant::now() + time;
    let named = |name: &String| containers.iter().find(|container| container.label("container.name") == name);
    let sidecars: Vec<&Container> = pod.sidecars.iter().rev().filter_map(named).collect();
    let first_step = containers.iter().map(async |container| {
        run_hook(pod, container, end).await;
        if sidecars.iter().all(|sidecar| sidecar.id != container.id) {
            signal(container, end).await;
        }
    });
    join_all(first_step).await;
    for sidecar in sidecars {
        signal(sidecar, end).await;
    }
}

async fn run_hook(pod: &Pod, container: &Container, end: Instant) {
    match timeout_at(end, hook::pre_stop(pod, container, seconds_until(end))).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => report(container, &format!("its preStop hook failed: {error:#}")),
        Err(_) => report(container, "its preStop hook did not end in time"),
    }
}

async fn signal(container: &Container, end: Instant) {
    let stop = async || cri::stop(container, seconds_until(end)).await;
    // containerd gives an error if the container ends by itself during the call.
    if stop().await.is_err()
        && let Err(error) = stop().await
    {
        report(container, &format!("cannot stop it: {error:#}"));
    }
}

fn seconds_until(end: Instant) -> u32 {
    let left = end.saturating_duration_since(Instant::now());
    u32::try_from(left.as_millis().div_ceil(1000)).unwrap_or(u32::MAX).max(MIN_SECONDS)
}

fn report(container: &Container, fault: &str) {
    let name = ["pod.namespace", "pod.name", "container.name"].map(|label| container.label(label)).join("/");
    logs::announce(&format!("{name}: {}", text::brief(fault, 300)));
}
