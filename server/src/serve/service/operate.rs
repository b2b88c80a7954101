//! Takes an operator's command to a host, and the answer back.

use std::sync::atomic::Ordering;
use std::time::Duration;

use billet_api::config::MAX_RESPONSE;
use billet_api::name::HostName;
use billet_api::ops::{Call, Delivery, HostCommand, Right};
use billet_api::text;
use http_body_util::{BodyExt, Limited};
use hyper::StatusCode;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{Caller, Refused, Service};
use crate::client::mirror::Mirror;
use crate::crds::objects::{ByName, PowerOff};
use crate::crds::ticket::{Kind, LIFETIME, Ticket};
use crate::now;
use crate::rules::access;
use crate::serve::router::{self, Body};

/// How long a ticket may take to come through the watch.
const LAG: Duration = Duration::from_secs(3);
/// A host is away for a moment after each command, and whenever it calls anew.
const PATIENCE: Duration = Duration::from_secs(4);
const SPEND_DEADLINE: Duration = Duration::from_secs(5);
const ANSWER_DEADLINE: Duration = Duration::from_secs(30);

fn not_here(name: &str) -> Refused {
    Refused(StatusCode::MISDIRECTED_REQUEST, format!("{name} is not connected to it"))
}

impl Service {
    /// Probes are rare, and are not watched, so that the server starts in a cluster that lacks their kind.
    fn watched(&self, kind: Kind) -> Option<&Mirror<Option<Ticket>>> {
        match kind {
            Kind::Query => Some(&self.view.queries),
            Kind::Probe => None,
            Kind::Action => Some(&self.view.actions),
        }
    }

    async fn find_ticket(&self, kind: Kind, name: &str) -> Result<Option<Ticket>, Refused> {
        let Some(tickets) = self.watched(kind) else {
            self.spend(None)?;
            let Ok(name) = name.parse::<HostName>() else { return Ok(None) };
            let found = timeout(SPEND_DEADLINE, self.cluster.tickets(kind).get_opt(name.as_str())).await;
            let found = found.map_err(|_| anyhow::anyhow!("the API server does not answer"))?;
            return Ok(found
                .map_err(self.cluster.failed("read the command's ticket"))?
                .as_ref()
                .and_then(Ticket::read));
        };
        let find = || tickets.lock().get(name).cloned().flatten();
        let arrival = async {
            while find().is_none() {
                sleep(LAG / 100).await;
            }
        };
        let _ = timeout(LAG, arrival).await;
        Ok(find())
    }

    async fn authorise(&self, caller: &Caller, call: &Call) -> Result<String, Refused> {
        let by = match &call.ticket {
            Some(name) => access::by_ticket(
                call,
                caller.key,
                self.find_ticket(Kind::of(&call.command), name).await?.as_ref(),
                now(),
            ),
            None => access::by_rescue_key(call, caller.key, &self.view.rescuers.borrow()),
        };
        by.map_err(|cause| Refused(StatusCode::FORBIDDEN, cause))
    }

    /// So that nobody has to wait for a host that is off, to learn why it does not answer.
    async fn note_power_off(&self, label: &str, by: &str) {
        let Some(boot) = self.view.reports.lock().get(label).and_then(|report| report.as_ref()?.boot.clone()) else {
            return;
        };
        let patch =
            Patch::Merge(json!({ "spec": { "powerOff": PowerOff { by: text::brief(by, 200), at: now(), boot } } }));
        if !self.view.outage.load(Ordering::Relaxed) {
            let _ = timeout(SPEND_DEADLINE, self.cluster.reports().patch(label, &PatchParams::default(), &patch)).await;
        }
    }

    /// Only one replica can delete a ticket, and only once.
    async fn spend_ticket(&self, call: &Call) -> Result<(), Refused> {
        let Some(name) = &call.ticket else { return Ok(()) };
        let api = self.cluster.tickets(Kind::of(&call.command));
        match timeout(SPEND_DEADLINE, api.delete(name, &DeleteParams::default())).await {
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => {
                Err(Refused(StatusCode::FORBIDDEN, "the ticket for this command has been used".into()))
            }
            Ok(result) => Ok(result.map(drop).map_err(self.cluster.failed("use up the command's ticket"))?),
            Err(_) => Err(anyhow::anyhow!("the API server does not answer").into()),
        }
    }

    pub async fn call(&self, caller: &Caller, call: Call) -> Result<Body, Refused> {
        let by = self.authorise(caller, &call).await?;
        let found = access::addressee(&call.host, &self.view.hosts.lock(), &self.view.reports.lock())
            .map(|one| (one.key, one.fingerprint));
        let (host, fingerprint) = found.map_err(|cause| Refused(StatusCode::NOT_FOUND, cause))?;
        let line = self.router.find(host, PATIENCE).await.ok_or_else(|| not_here(&call.host))?;
        self.router.release(host, line);
        self.spend_ticket(&call).await?;

        let (reply, answer) = oneshot::channel();
        let delivery = Delivery { command: call.command.clone(), by: by.clone() };
        let line = self.router.find(host, 2 * PATIENCE).await;
        line.and_then(|line| line.send((delivery, reply)).ok()).ok_or_else(|| not_here(&call.host))?;
        if call.command.right() != Right::Read || matches!(call.command, HostCommand::Logs(_)) {
            let what = if let HostCommand::Logs(query) = &call.command {
                format!("the log {}", query.source)
            } else {
                call.command.to_string()
            };
            tracing::info!(
                "{}",
                text::brief(&format!("{}: {by} ordered {what}, from {}", call.host, caller.source), 600)
            );
        }
        match timeout(ANSWER_DEADLINE, answer).await {
            Ok(Ok(Ok(answer))) if call.command == HostCommand::Poweroff => {
                // The host does not wait for long, and must have been heard out by then.
                let whole = timeout(SPEND_DEADLINE, Limited::new(answer, MAX_RESPONSE).collect()).await;
                self.note_power_off(&fingerprint.label(), &by).await;
                Ok(router::whole(
                    whole.ok().and_then(Result::ok).map(|body| body.to_bytes()).unwrap_or_default().into(),
                ))
            }
            Ok(Ok(answer)) => answer.map_err(|cause| Refused(StatusCode::UNPROCESSABLE_ENTITY, cause)),
            Ok(Err(_)) => Err(Refused(StatusCode::BAD_GATEWAY, "the host hung up before it answered".into())),
            Err(_) => Err(Refused(
                StatusCode::GATEWAY_TIMEOUT,
                format!("the host did not answer within {} s", ANSWER_DEADLINE.as_secs()),
            )),
        }
    }

    /// Never returns. Deletes the tickets that nobody has used.
    pub async fn sweep(&self) {
        loop {
            sleep(Duration::from_secs(LIFETIME / 2)).await;
            for kind in [Kind::Query, Kind::Probe, Kind::Action] {
                let mut stale: ByName<Option<Ticket>> = match self.watched(kind) {
                    Some(tickets) => tickets.copy(),
                    None => {
                        let listed = self.cluster.tickets(kind).list(&ListParams::default()).await;
                        listed.iter().flatten().map(|object| (object.name_any(), Ticket::read(object))).collect()
                    }
                };
                stale.retain(|_, ticket| ticket.as_ref().is_none_or(|ticket| ticket.created + LIFETIME < now()));
                for name in stale.keys() {
                    let _ = self.cluster.tickets(kind).delete(name, &DeleteParams::default()).await;
                }
            }
        }
    }
}
