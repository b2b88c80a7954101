//! Takes an operator's command to a host, and the answer back.

use std::time::Duration;

use billet_api::ops::{Call, Delivery, HostCommand};
use billet_api::text;
use hyper::StatusCode;
use kube::api::DeleteParams;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{Caller, Refused, Service};
use crate::client::mirror::Mirror;
use crate::crds::ticket::{Kind, LIFETIME, Ticket};
use crate::now;
use crate::rules::access;
use crate::serve::router::Body;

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
    fn tickets(&self, kind: Kind) -> &Mirror<Option<Ticket>> {
        if kind == Kind::Action { &self.view.actions } else { &self.view.queries }
    }

    async fn authorise(&self, caller: &Caller, call: &Call) -> Result<String, String> {
        let Some(name) = &call.ticket else {
            return access::by_rescue_key(call, caller.key, &self.view.rescuers.borrow());
        };
        let find = || self.tickets(Kind::of(&call.command)).lock().get(name).cloned().flatten();
        let arrival = async {
            while find().is_none() {
                sleep(LAG / 100).await;
            }
        };
        let _ = timeout(LAG, arrival).await;
        access::by_ticket(call, caller.key, find().as_ref(), now())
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
        let by = self.authorise(caller, &call).await.map_err(|cause| Refused(StatusCode::FORBIDDEN, cause))?;
        let found =
            access::addressee(&call.host, &self.view.hosts.lock(), &self.view.reports.lock()).map(|one| one.key);
        let host = found.map_err(|cause| Refused(StatusCode::NOT_FOUND, cause))?;
        let line = self.router.find(host, PATIENCE).await.ok_or_else(|| not_here(&call.host))?;
        self.router.release(host, line);
        self.spend_ticket(&call).await?;

        let (reply, answer) = oneshot::channel();
        let delivery = Delivery { command: call.command.clone(), by: by.clone() };
        let line = self.router.find(host, 2 * PATIENCE).await;
        line.and_then(|line| line.send((delivery, reply)).ok()).ok_or_else(|| not_here(&call.host))?;
        if call.command.changes() || matches!(call.command, HostCommand::Logs(_)) {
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
            for kind in [Kind::Query, Kind::Action] {
                let mut stale = self.tickets(kind).lock().clone();
                stale.retain(|_, ticket| ticket.as_ref().is_none_or(|ticket| ticket.created + LIFETIME < now()));
                for name in stale.keys() {
                    let _ = self.cluster.tickets(kind).delete(name, &DeleteParams::default()).await;
                }
            }
        }
    }
}
