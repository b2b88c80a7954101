//! Notes the priority and grace period of the host's pods, so that a shutdown needs no API server.

use std::collections::BTreeMap;
use std::convert::Infallible;

use anyhow::Result;
use billet_init::workloads::{Pod, ShutdownPods};
use billet_sys::files;
use billet_sys::paths::SHUTDOWN_PODS;

use crate::model::channel::Output;
use crate::probe::access::{Access, ApiAccess};
use crate::probe::object::Object;
use crate::probe::watch::Watch;

fn pod(pod: &Object) -> Pod {
    let grace = pod.spec.termination_grace_period_seconds.map(|seconds| u32::try_from(seconds).unwrap_or(u32::MAX));
    let sidecars = pod.spec.init_containers.iter().filter(|container| container.restart_policy == "Always");
    Pod {
        sidecars: sidecars.map(|container| container.name.clone()).collect(),
        host_ip: pod.status.host_ip.clone(),
        ..Pod::new(pod.metadata.running_uid(), pod.spec.priority, grace)
    }
}

fn source(api: &ApiAccess) -> Option<(Access, String)> {
    let access = api.as_kubelet()?;
    let path = access.own_pods_path();
    Some((access, path))
}

pub async fn run(api: &ApiAccess) -> Result<Infallible> {
    let copy = Output::<Option<BTreeMap<String, Pod>>>::default();
    let note = async {
        let (mut configs, mut copies) = (api.config.clone(), copy.input());
        // An earlier child's notes serve until the cluster answers.
        let mut plan: ShutdownPods = files::read_json(SHUTDOWN_PODS).unwrap_or_default();
        loop {
            plan.budget_seconds = configs.latest().config.shutdown.grace_seconds;
            files::write(SHUTDOWN_PODS, serde_json::to_vec(&plan)?, files::PUBLIC)?;
            tokio::select! {
                () = configs.changed() => {}
                () = copies.changed() => {
                    plan.pods = copies.latest().iter().flat_map(BTreeMap::values).cloned().collect();
                }
            }
        }
    };
    let watch = Watch { api, source, digest: pod, copy: &copy, outage: &|_| {} };
    tokio::select! {
        failed = note => failed,
        never = watch.run() => match never {},
    }
}
