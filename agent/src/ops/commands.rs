//! Carries out operators' orders. Each comes on a connection that the host opened, and is answered on it.

mod erase;
mod logs;
pub mod metrics;

use std::convert::Infallible;

use anyhow::{Result, bail, ensure};
use billet_api::ops::{Delivery, NetState, Order, Status};
use billet_wire::{Client, Stream};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;

pub use self::erase::is_done as is_erased;
use super::{Node, attest, events, health, recover, state_volume, status, storage, update, vault};
use crate::trust::seal::Purpose;
use crate::{files, services};

/// Logs that are followed at once. The server allows a host eight connections.
const MAX_FOLLOWED: usize = 5;

pub type Orders = UnboundedReceiver<(Delivery, Client)>;

/// Never returns.
pub async fn run(node: &Node, mut orders: Orders) -> Infallible {
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some((delivery, client)) = orders.recv() => running.push(serve(node, delivery, client, running.len())),
            Some(()) = running.next() => {}
        }
    }
}

async fn serve(node: &Node, Delivery { order, by }: Delivery, client: Client, others: usize) {
    let cause = format!("{} ordered {order}", billet_api::text::brief(&by, 200));
    let answer = answer(node, &order, &cause, others).await.map_err(|error| format!("{error:#}"));
    let ending = match order {
        Order::Reboot | Order::Rollback | Order::Reset { .. } | Order::Unlock { .. } if answer.is_ok() => {
            Some(services::REBOOT)
        }
        Order::Poweroff => Some(services::POWER_OFF),
        _ => None,
    };
    let Some(how) = ending else { return drop(client.answer(answer).await) };
    record(&cause);
    // The operator is told first, but an order that has come is carried out whether or not that succeeds.
    let _ = tokio::time::timeout(std::time::Duration::from_secs(5), client.answer(answer)).await;
    if let Err(error) = services::shut_down(how, &cause) {
        status::problem("operator", format!("{error:#}"));
    }
}

fn record(cause: &str) {
    status::fine("operator", cause);
    events::normal("OperatorOrder", cause);
}

async fn answer(node: &Node, order: &Order, cause: &str, others: usize) -> Result<Stream> {
    let home = node.home.borrow().clone();
    let json = match order {
        Order::Status | Order::Reboot | Order::Poweroff => serde_json::to_vec(&read_status(node))?,
        Order::Rollback => serde_json::to_vec(&update::roll_back(node, cause).await?)?,
        Order::Net => serde_json::to_vec(&read_net(node))?,
        Order::Doctor => serde_json::to_vec(&health::examine(node, true).await)?,
        Order::Metrics => metrics::Sources::of(node).page().into_bytes(),
        Order::Logs(query) => {
            ensure!(
                !query.follow || others < MAX_FOLLOWED,
                "{MAX_FOLLOWED} logs of this host are being followed already"
            );
            return logs::open(query, secrets(node));
        }
        Order::Reset { identity, etcd } => {
            let spares_etcd = !etcd && has_etcd(node);
            ensure!(!(*identity && spares_etcd), "this host may hold etcd's data; --etcd deletes that too");
            // The next boot does the work, so a power cut cannot leave it half done.
            match home.or_else(vault::locked) {
                Some(disk) if *identity => state_volume::condemn(&disk)?,
                None if *identity && Purpose::Identity.key().is_ok() => {
                    bail!("this host's key comes from its TPM; for another, clear that in the firmware's setup")
                }
                _ if vault::locked().is_some() => {
                    bail!("this host is locked; unlock it, or give it up with --identity")
                }
                _ if *etcd => storage::order_data_erasure(&node.state)?,
                Some(_) if spares_etcd && !*node.data.borrow() => {
                    bail!("DATA is not mounted, so etcd's data on it cannot be spared; --etcd deletes that too")
                }
                _ => storage::order_data_reset(&node.state)?,
            }
            serde_json::to_vec(&read_status(node))?
        }
        Order::PlanErase { .. } | Order::Erase { .. } if node.control_plane().is_some() => {
            bail!("this host is in a control plane; take it out of the cluster file, and run `billet cluster init`")
        }
        Order::PlanErase { .. } | Order::Erase { .. } if vault::locked().is_some() => {
            bail!("this host is locked; unlock it first, or `billet reset --identity`")
        }
        Order::PlanErase { .. } | Order::Erase { .. } if !erase::has_begun() && has_etcd(node) => {
            bail!("this host may hold etcd's data; `billet reset --etcd` deletes that first")
        }
        Order::Unlock { secret } => attest::unlock(node, secret).map(|()| serde_json::to_vec(&read_status(node)))??,
        Order::PlanErase { disks } => serde_json::to_vec(&erase::plan(home.as_deref(), disks)?)?,
        Order::Erase { disks } => {
            if erase::begin(home, disks)? {
                record(cause);
            }
            serde_json::to_vec(&erase::progress().await)?
        }
        Order::Unknown => bail!("this host's release does not know that order"),
    };
    Ok(json.into())
}

/// It goes by the disk, since a control-plane manager that has failed leaves the host without credentials.
fn has_etcd(node: &Node) -> bool {
    if node.control_plane().is_some() {
        return true;
    }
    let has_disk = node.home.borrow().is_some() || vault::locked().is_some();
    has_disk && storage::may_hold_etcd()
}

/// What the host holds and a log could repeat.
fn secrets(node: &Node) -> Vec<String> {
    let logins = node.logins.borrow();
    let passwords = logins.registry_logins.values().chain(&logins.proxy_login).map(|login| login.password.clone());
    let token = node.enrolment.borrow().as_ref().and_then(|held| held.client.issued.token.clone());
    passwords.chain(token).filter(|secret| !secret.is_empty()).collect()
}

/// The approved name, or else the proposed one.
pub fn name(node: &Node) -> String {
    let approved = node.enrolment.borrow().as_ref().map(|held| held.name.to_string());
    approved.or_else(|| Some(node.statement.borrow().as_ref()?.name.to_string())).unwrap_or_default()
}

pub fn read_status(node: &Node) -> Status {
    Status {
        name: name(node),
        fingerprint: node.key.fingerprint().to_string(),
        version: node.boot.release.version.clone(),
        kubernetes: node.boot.release.kubernetes.clone(),
        phase: status::phase().into(),
        uptime_seconds: crate::uptime().as_secs(),
        boot_id: files::attribute("/proc/sys/kernel/random/boot_id"),
        last_shutdown: recover::last_shutdown(),
        addresses: node.network.borrow().reachable().collect(),
        node_ips: node.node_ips.borrow().clone(),
        data: recover::space(),
        services: services::states(),
        parts: status::parts(),
        update: node.updates.borrow().clone(),
    }
}

fn read_net(node: &Node) -> NetState {
    let mut state = node.network.borrow().state_now();
    state.node_ips.clone_from(&node.node_ips.borrow());
    let not_chosen = Some(status::message("not chosen")).filter(|text| !text.is_empty());
    let reasons = [status::message("node-ip"), status::message("routes")].into_iter().filter(|text| !text.is_empty());
    state.reasons = reasons.chain(not_chosen.map(|text| format!("not chosen: {text}"))).collect();
    state
}
