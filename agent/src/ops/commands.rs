//! Carries out operators' commands. Each comes on a connection that the host opened, and is answered on it.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use billet_api::ops::{Delivery, HostCommand};
use billet_api::text;
use billet_init::services;
use billet_sys::trust::seal::Purpose;
use billet_wire::{Client, Stream};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;

use super::doctor::Doctor;
use super::overview::Overview;
use super::{capture, logs, metrics, probes};
use crate::model::signer::Signer;
use crate::model::{events, status};
use crate::storage::{self, Storage, erase};
use crate::update::{self, Updates};

/// Logs and captures that are followed at once. The server allows a host eight connections.
const MAX_FOLLOWED: usize = 5;
/// Longer than PID 1 gives a service to stop, and shorter than the server waits for an answer.
const RESTART_DEADLINE: Duration = Duration::from_secs(20);

pub type Deliveries = UnboundedReceiver<(Delivery, Client)>;

pub struct Commands<'a> {
    pub signer: &'a Signer,
    pub overview: &'a Overview,
    pub doctor: &'a Doctor<'a>,
    pub metrics: &'a metrics::Sources,
    pub storage: &'a Storage,
    pub updates: &'a Updates,
}

pub async fn run(host: &Commands<'_>, mut deliveries: Deliveries) -> Infallible {
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some((delivery, client)) = deliveries.recv() => running.push(serve(host, delivery, client, running.len())),
            Some(()) = running.next() => {}
        }
    }
}

async fn serve(host: &Commands<'_>, Delivery { command, by }: Delivery, client: Client, others: usize) {
    let cause = format!("{} ordered {command}", text::brief(&by, 200));
    let answer = answer(host, &command, &client, &cause, others).await.map_err(|error| format!("{error:#}"));
    let ending = match command {
        HostCommand::Reboot | HostCommand::Rollback | HostCommand::Reset { .. } | HostCommand::Unlock { .. }
            if answer.is_ok() =>
        {
            Some(services::REBOOT)
        }
        HostCommand::Poweroff => Some(services::POWER_OFF),
        _ => None,
    };
    let Some(how) = ending else { return drop(client.answer(answer).await) };
    record(&cause);
    // The operator is told first, but a command that has come is carried out whether or not that succeeds.
    let _ = tokio::time::timeout(Duration::from_secs(5), client.answer(answer)).await;
    if let Err(error) = services::shut_down(how, &cause) {
        status::problem("operator", format!("{error:#}"));
    }
}

fn record(cause: &str) {
    status::fine("operator", cause);
    events::normal("OperatorOrder", cause);
}

async fn answer(
    host: &Commands<'_>,
    command: &HostCommand,
    client: &Client,
    cause: &str,
    others: usize,
) -> Result<Stream> {
    let volumes = host.storage.volumes.get();
    let is_locked = volumes.locked_disk.is_some();
    let json = match command {
        HostCommand::Status | HostCommand::Reboot | HostCommand::Poweroff => {
            serde_json::to_vec(&host.overview.status())?
        }
        HostCommand::Rollback => serde_json::to_vec(&update::roll_back(host.updates, cause).await?)?,
        HostCommand::Net => serde_json::to_vec(&host.overview.net().await?)?,
        HostCommand::Doctor => serde_json::to_vec(&host.doctor.examine(true).await)?,
        HostCommand::Metrics => host.metrics.page().into_bytes(),
        HostCommand::Logs(query) => {
            ensure!(
                !query.follow || others < MAX_FOLLOWED,
                "{MAX_FOLLOWED} logs of this host are being followed already"
            );
            return logs::open(query, host.overview.config.get().secrets());
        }
        HostCommand::Capture(wanted) => {
            ensure!(others < MAX_FOLLOWED, "{MAX_FOLLOWED} logs or captures of this host are being followed already");
            return capture::open(wanted, client.local_address()).inspect(|_| record(cause));
        }
        HostCommand::Probe(probe) => {
            record(cause);
            serde_json::to_vec(&probes::run(probe, &host.overview.network.get().state.dns).await?)?
        }
        HostCommand::Restart { service } => {
            restart(service, cause).await?;
            serde_json::to_vec(&host.overview.status())?
        }
        HostCommand::Reset { identity, etcd } => {
            let spares_etcd = !etcd && has_etcd(host);
            ensure!(!(*identity && spares_etcd), "this host may hold etcd's data; --etcd deletes that too");
            // The next boot does the work, so a power cut cannot leave it half done.
            match volumes.system_disk.as_ref().or(volumes.locked_disk.as_ref()) {
                Some(disk) if *identity => storage::condemn(disk)?,
                None if *identity && Purpose::Identity.key().is_ok() => {
                    bail!("this host's key comes from its TPM; for another, clear that in the firmware's setup")
                }
                _ if is_locked => {
                    bail!("this host is locked; unlock it, or give it up with --identity")
                }
                _ if *etcd => storage::order_data_erasure(&host.storage.state)?,
                Some(_) if spares_etcd && !volumes.has_data() => {
                    bail!("DATA is not mounted, so etcd's data on it cannot be spared; --etcd deletes that too")
                }
                _ => storage::order_data_reset(&host.storage.state)?,
            }
            serde_json::to_vec(&host.overview.status())?
        }
        HostCommand::PlanErase { .. } | HostCommand::Erase { .. }
            if host.overview.config.get().control_plane().is_some() =>
        {
            bail!("this host is in a control plane; take it out of the cluster file, and run `billet cluster init`")
        }
        HostCommand::PlanErase { .. } | HostCommand::Erase { .. } if is_locked => {
            bail!("this host is locked; unlock it first, or `billet reset --identity`")
        }
        HostCommand::PlanErase { .. } | HostCommand::Erase { .. } if !erase::has_begun() && has_etcd(host) => {
            bail!("this host may hold etcd's data; `billet reset --etcd` deletes that first")
        }
        HostCommand::Unlock { secret } => {
            storage::unlock(host.signer, secret).map(|()| serde_json::to_vec(&host.overview.status()))??
        }
        HostCommand::PlanErase { disks } => serde_json::to_vec(&erase::plan(volumes.system_disk.as_deref(), disks)?)?,
        HostCommand::Erase { disks } => {
            if erase::begin(host.storage, disks)? {
                record(cause);
            }
            serde_json::to_vec(&erase::progress().await)?
        }
        HostCommand::Unknown => bail!("this host's release does not know that command"),
    };
    Ok(json.into())
}

/// It goes by the disk, since a control-plane manager that has failed leaves the host without credentials.
fn has_etcd(host: &Commands<'_>) -> bool {
    if host.overview.config.get().control_plane().is_some() {
        return true;
    }
    let volumes = host.storage.volumes.get();
    let has_disk = volumes.system_disk.is_some() || volumes.locked_disk.is_some();
    has_disk && storage::may_hold_etcd()
}

/// Returns once another process runs.
async fn restart(name: &str, cause: &str) -> Result<()> {
    let declared = services::declared();
    ensure!(declared.contains_key(name), "this host runs no service {name:?}, only: {}", text::list(declared.keys()));
    let pid = || services::states().into_iter().find(|state| state.name == name)?.pid;
    let (old, deadline) = (pid(), Instant::now() + RESTART_DEADLINE);
    record(cause);
    services::restart(name)?;
    while pid().is_none_or(|new| Some(new) == old) {
        ensure!(Instant::now() < deadline, "{name} has not started again within {} s", RESTART_DEADLINE.as_secs());
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
