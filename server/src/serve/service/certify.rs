//! Issues credentials to an approved host.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use billet_api::enrol::message::{CertificateRequest, Issued, Usage};
use billet_api::identity::record::Record;
use billet_api::labels::POOL_LABEL;
use billet_api::text;
use billet_api::trust::Digest;
use hyper::StatusCode;
use tokio::sync::Semaphore;

use super::{Caller, Refused, Service, not_approved};
use crate::client::register::{CERTIFIED, Register};
use crate::client::{Cluster, discover, review};
use crate::crds::objects::{self, ByName};
use crate::now;
use crate::rules::{certified, csr};
use crate::serve::signer;

/// The cluster's signer does about 20 a second. More at once would only wait there, and miss their deadline.
const AT_ONCE: usize = 16;
const QUEUE_DEADLINE: Duration = Duration::from_secs(10);

pub struct CsrQueue {
    places: Semaphore,
    /// Names and expiries that the register lacks. Whoever has the turn writes them all.
    unnoted: Mutex<ByName<u64>>,
    turn: tokio::sync::Mutex<()>,
}

impl Default for CsrQueue {
    fn default() -> Self {
        Self { places: Semaphore::new(AT_ONCE), unnoted: Mutex::default(), turn: tokio::sync::Mutex::default() }
    }
}

impl CsrQueue {
    fn unnoted(&self) -> MutexGuard<'_, ByName<u64>> {
        self.unnoted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts a name under the admission policies, before it has a certificate to get round them with.
    async fn note(&self, cluster: &Cluster, name: &str, until: u64) -> Result<()> {
        self.unnoted().insert(name.into(), until);
        let _turn = self.turn.lock().await;
        let batch = self.unnoted().clone();
        if batch.contains_key(name) {
            Register::change(cluster, CERTIFIED, |entries| certified::note(entries, &batch, now())).await?;
            self.unnoted().retain(|name, until| batch.get(name) != Some(until));
        }
        Ok(())
    }
}

impl Service {
    pub async fn certify(&self, caller: &Caller, request: CertificateRequest) -> Result<Issued, Refused> {
        let host = self.trusted_host(caller)?;
        if host.labels.contains_key(POOL_LABEL) && self.claim(&host).is_none() {
            return Err(Refused(StatusCode::FORBIDDEN, "this host is free in its pool".into()));
        }
        let queued = |_| Refused(StatusCode::ACCEPTED, "many hosts are ahead of this one".into());
        let _place = tokio::time::timeout(QUEUE_DEADLINE, self.csrs.places.acquire()).await.map_err(queued)?;
        self.spend(Some(caller.key))?;
        self.confirm(&host).await?;

        let (name, is_client) = (&host.name, request.usage == Usage::Client);
        let (kind, lifetime) = if is_client {
            ("client", self.settings.client_lifetime)
        } else {
            ("serving", self.settings.serving_lifetime)
        };
        let forbid = |cause: String| {
            tracing::warn!("refused {name} a {kind} certificate: {}", text::plain(&cause));
            Refused(StatusCode::FORBIDDEN, cause)
        };
        let ips = csr::check_request(&request.csr, request.usage, name).map_err(forbid)?;
        if is_client {
            self.csrs.note(&self.cluster, name.as_str(), now() + lifetime.as_secs()).await?;
        } else {
            let mut reserved = discover::reserved(&self.cluster).await?;
            reserved.other_ranges.clone_from(&self.settings.reserved);
            csr::check_serving(name, &ips, &reserved, &self.view.nodes.lock()).map_err(forbid)?;
        }
        let certificate = signer::sign(&self.cluster, name, &request, lifetime).await?;
        let (not_before, not_after) = csr::check_issued(&certificate, request.usage, name, &ips).map_err(forbid)?;
        let mut issued = Issued { certificate, not_before, not_after, renew_at: None, token: None };
        if is_client {
            let (token, expires) = signer::node_token(&self.cluster, lifetime).await?;
            (issued.token, issued.not_after) = (Some(token), not_after.min(expires));
        }
        // Each request has a new key, so this is as good as a throw of dice.
        let [chance, ..] = Digest::of(&[request.csr.as_bytes()]).0;
        issued.renew_at = Some(csr::renewal(request.usage, now(), issued.not_after, chance));
        tracing::info!("issued {name} a {kind} certificate");
        Ok(issued)
    }

    /// The mirror may lag, and a revocation must not.
    async fn confirm(&self, host: &Record) -> Result<(), Refused> {
        let label = host.fingerprint().label();
        let was_rejected = self.view.reports.lock().get(&label).into_iter().flatten().any(|report| report.rejected);
        let live =
            self.cluster.hosts().get_opt(host.name.as_str()).await.map_err(self.cluster.failed("read the Host"))?;
        if !live.is_some_and(|live| objects::host(&live).is_ok_and(|live| live.statement.key == host.statement.key)) {
            return Err(not_approved());
        }
        // It was approved by kubectl since. Left there, the mark would stop the host if its Host ever went missing.
        if was_rejected {
            review::mark_rejected(&self.cluster, host.fingerprint(), false).await?;
        }
        Ok(())
    }
}
