//! Answers the server's challenge to the TPM.

use anyhow::Context;
use billet_api::identity::statement::Statement;
use billet_sys::trust;
use billet_wire::Client;
use tokio::task::spawn_blocking;

use crate::model::status;

const COMPONENT: &str = "attestation";

/// A failure is shown here, and the server draws its own conclusion.
pub async fn prove(client: &mut Client, statement: &Statement) {
    let attempt = async {
        let (_, key) = trust::tpm_keys().and_then(|keys| keys.as_ref().ok()).context("there is no TPM")?;
        let (challenge, connection) = client.challenge(statement, key.clone()).await?;
        let answer = move || {
            let log = trust::firmware_log().unwrap_or_default();
            trust::tpm()?.attest(&challenge, &connection, &log)
        };
        anyhow::Ok(client.attest(&spawn_blocking(answer).await??).await?)
    };
    match attempt.await {
        Ok(()) => status::clear(COMPONENT),
        Err(error) => status::problem(COMPONENT, format!("{error:#}")),
    }
}
