//! Has a host's TPM vouch for one connection, and approves the machines that a TrustPolicy lists.

use std::sync::{MutexGuard, PoisonError};

use anyhow::{Context, Result};
use billet_api::enrol::message::Claim;
use billet_api::identity::record::Record;
use billet_api::identity::statement::Statement;
use billet_api::trust::policy::Mode;
use billet_api::trust::{Attestation, Challenge, Digest, Evidence};
use billet_tpm::remote::{self, Expectation};
use hyper::StatusCode;

use super::{Caller, Refused, Service};
use crate::client::review::approval;
use crate::client::review::assign::Options;
use crate::rules::trust::{self, Proof};

/// Each costs the server a public-key operation, and an honest host needs one.
const MAX_CHALLENGES: u8 = 4;
const MAX_EVENTS: usize = 64;

/// How far a connection has got.
#[derive(Default)]
pub struct Progress {
    is_asked: bool,
    challenges: u8,
    /// With the hash of the endorsement key.
    pending: Option<(Expectation, Digest)>,
    outcome: Option<Result<Proof, String>>,
}

pub enum Judgement {
    NotWanted,
    /// The host has yet to be asked.
    Open,
    Made(Attestation),
}

impl Caller {
    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.attestation.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn challenge(&self, Claim { record, attestation_key }: Claim) -> Result<Challenge, Refused> {
        let mut progress = self.progress();
        if progress.challenges >= MAX_CHALLENGES {
            return Err(Refused(StatusCode::TOO_MANY_REQUESTS, "this connection has had its challenges".into()));
        }
        progress.challenges += 1;
        let statement = self.own(&record)?;
        let made = statement.facts.tpm().context("the record names no TPM").and_then(|tpm| {
            remote::challenge(tpm, &attestation_key)
                .map(|(challenge, expectation)| (challenge, expectation, tpm.hash()))
        });
        let (challenge, expectation, key) =
            made.map_err(|error| Refused(StatusCode::BAD_REQUEST, error.to_string()))?;
        progress.pending = Some((expectation, key));
        Ok(challenge)
    }

    /// A challenge is good for one answer.
    pub fn attest(&self, evidence: Evidence) -> Result<(), Refused> {
        let mut progress = self.progress();
        let outcome = match progress.pending.take() {
            None => Err("it has answered a challenge that it was not given".into()),
            Some(_) if evidence.boot.settings.len() + evidence.boot.verifications.len() > MAX_EVENTS => {
                Err(format!("its firmware's log has more than {MAX_EVENTS} events in PCR 7"))
            }
            Some((expectation, endorsement_key)) => match expectation.check(&evidence, &self.connection) {
                Ok(()) => Ok(Proof { endorsement_key, boot: evidence.boot }),
                Err(error) => Err(error.to_string()),
            },
        };
        progress
            .outcome
            .insert(outcome)
            .as_ref()
            .map(drop)
            .map_err(|cause| Refused(StatusCode::FORBIDDEN, cause.clone()))
    }
}

impl Service {
    fn verdict(&self, caller: &Caller, claimed: &Statement, reviewed: &Statement) -> Attestation {
        let progress = caller.progress();
        let proof = match (&progress.outcome, &claimed.facts.trust) {
            (Some(outcome), _) => outcome.as_ref().map_err(String::as_str),
            (None, None) => Err("it has not attested; its release may be too old for that"),
            (None, Some(trust)) if trust.tpm.is_none() => Err("it has no TPM 2.0"),
            (None, Some(_)) => Err("it has not attested; `billet status` may say why"),
        };
        trust::judge(&self.view.policies.lock(), proof, reviewed)
    }

    /// For an announcement. A host with a TPM is asked once on each connection.
    pub(super) fn judge(&self, caller: &Caller, statement: &Statement, host: Option<&Record>) -> Judgement {
        if !trust::is_wanted(&self.view.policies.lock(), statement) {
            return Judgement::NotWanted;
        }
        let is_new = {
            let mut progress = caller.progress();
            statement.facts.tpm().is_some()
                && progress.outcome.is_none()
                && !std::mem::replace(&mut progress.is_asked, true)
        };
        match is_new {
            true => Judgement::Open,
            false => Judgement::Made(self.verdict(caller, statement, host.map_or(statement, |host| &host.statement))),
        }
    }

    pub(super) fn requires_attestation(&self) -> bool {
        trust::mode(&self.view.policies.lock()) == Mode::Require
    }

    /// The caller's Host, if the caller may have what that is good for.
    pub(super) fn trusted_host(&self, caller: &Caller) -> Result<Record, Refused> {
        let host = self.approved_host(caller.key)?;
        match self.requires_attestation().then(|| self.verdict(caller, &host.statement, &host.statement).faults) {
            Some(faults) if !faults.is_empty() => Err(Refused(StatusCode::FORBIDDEN, faults.join("; "))),
            _ => Ok(host),
        }
    }

    /// Writes the Host of a listed machine. One TPM admits one key: any later one needs a person.
    pub(super) async fn admit(&self, statement: &Statement, verdict: &Attestation) -> Result<()> {
        let Some(machine) = trust::admission(&self.view.policies.lock(), verdict, statement).cloned() else {
            return Ok(());
        };
        let is_same = |other: &Statement| other.facts.tpm().is_some_and(|tpm| tpm.hash() == machine.endorsement_key);
        let is_hosted = self.view.hosts.lock().values().flatten().any(|host| is_same(&host.statement));
        if is_hosted || self.view.reports.lock().values().flatten().any(|old| old.rejected && is_same(&old.statement)) {
            return Ok(());
        }
        let instance_group = machine.instance_group.as_ref().map(ToString::to_string);
        let record = Record { name: machine.name.clone(), instance_group, ..statement.clone().into() };
        let approval = approval::approve(&self.cluster, record, Options::default())
            .await
            .with_context(|| format!("it is listed as {}, but (see `billet install --admit-listed`)", machine.name))?;
        tracing::info!("{approval} by its TPM, with fingerprint {}", statement.fingerprint);
        Ok(())
    }
}
