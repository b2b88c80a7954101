//! The server's checks, against hosts without a VM whose TPMs can be made to say anything.

use std::net::TcpStream;

use anyhow::Result;
use billet_api::enrol::message::Standing;
use billet_api::identity::statement::{Facts, Statement};
use billet_api::trust::{self, Bytes, Digest, Evidence};
use billet_qemu::tpm::Chip;
use billet_qemu::{Lab, Process, wait_for};
use billet_tpm::{Tpm, measure};
use billet_wire::{Client, LinkError, Request};
use serde_json::json;

use crate::support::{Kit, Simulated, Site};

const KERNEL: &str = "a kernel";
const AUTHORITY: &[u8] = b"a certificate";

/// A TPM after a boot that is as it should be.
struct Booted {
    port: u16,
    hash: Digest,
    _process: Process,
}

impl Booted {
    fn new(site: &Site, port: u16) -> Result<Self> {
        let chip = Chip::new(site.lab, &format!("tpm{port}"))?;
        let booted = Self { port, hash: site.endorsement_key(&chip)?, _process: chip.start(site.lab, Some(port))? };
        let mut tpm = wait_for("the TPM", 60, || Ok(booted.tpm().ok()))?;
        let firmware = [measure::secure_boot(true), vec![0; 4], measure::verification(AUTHORITY).0];
        firmware.iter().try_for_each(|event| tpm.extend(7, event))?;
        [".linux\0", KERNEL, measure::LEAVE_INITRD].iter().try_for_each(|event| tpm.extend(11, event))?;
        Ok(booted)
    }

    fn tpm(&self) -> Result<Tpm<TcpStream>> {
        Ok(Tpm(TcpStream::connect(("127.0.0.1", self.port))?))
    }

    fn record(&self, host: &Simulated) -> Result<Statement> {
        let trust = trust::Facts { tpm: Some(self.tpm()?.identify()?), ..trust::Facts::default() };
        Ok(Statement::sign(&host.key, &host.statement.name, &Facts { trust: Some(trust.into()), ..Facts::default() })?)
    }

    fn host(&self, site: &Site, name: &str) -> Result<Simulated> {
        let host = Simulated::new(site, name)?;
        Ok(Simulated { statement: self.record(&host)?, ..host })
    }

    /// `relayed` stands for another connection than the one that the challenge came on.
    async fn answer(&self, client: &mut Client, record: &Statement, relayed: Option<Digest>) -> Result<Evidence> {
        let key: Bytes = self.tpm()?.attestation_key()?;
        let (challenge, connection) = client.challenge(record, key).await?;
        let mut evidence = self.tpm()?.attest(&challenge, &relayed.unwrap_or(connection), &[])?;
        evidence.boot.settings = vec![Digest::of(&[&measure::secure_boot(true)])];
        evidence.boot.verifications = vec![measure::verification(AUTHORITY)];
        Ok(evidence)
    }

    /// Attests as a host would, and announces it. Then, if it is approved, asks for a certificate.
    fn visit(&self, host: &Simulated) -> Result<Standing> {
        let record = self.record(host)?;
        host.talk(async |mut client| {
            let visit = async {
                let evidence = self.answer(&mut client, &record, None).await?;
                client.attest(&evidence).await?;
                let standing = client.announce(&record).await?.standing;
                if let Standing::Approved { name, .. } = &standing {
                    client.certificate(&Request::client(name)?.message).await?;
                }
                Ok(standing)
            };
            Ok(visit.await)
        })?
    }

    fn until(&self, host: &Simulated, word: &str) -> Result<()> {
        wait_for(word, 60, || Ok(format!("{:?}", self.visit(host)?).contains(word).then_some(())))
    }
}

pub fn checked(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let (own, other) = (Booted::new(&site, 2321)?, Booted::new(&site, 2331)?);
    let (host, bare) = (own.host(&site, "a")?, Simulated::new(&site, "bare")?);
    [&host, &bare].into_iter().try_for_each(|host| host.approve(&site))?;
    let request = Request::client(&host.statement.name)?;

    site.policy("site", &json!({ "attestation": "report" }))?;
    wait_for("a verdict", 60, || Ok(bare.announce().ok().and(site.hosts()?[1]["attestation"].as_object().map(drop))))?;
    bare.ask(&Request::client(&bare.statement.name)?)?;
    site.policy("site", &json!({ "attestation": "require" }))?;
    own.until(&host, "no TrustPolicy lists its release")?;
    let pcr11 = measure::kernel_image(|name| (name == ".linux").then_some(KERNEL.as_bytes()));
    let releases = json!([{ "name": "1.0.0", "pcr11": [pcr11], "authorities": [Digest::of(&[AUTHORITY])] }]);
    site.policy("release", &json!({ "releases": releases }))?;
    own.until(&host, "Approved")?;

    // The host's key is not enough: not alone, not with another TPM, and not with a quote that was once good.
    host.refused(&request, "has not attested");
    assert!(matches!(host.provision(), Err(LinkError::Refused { status: 403, .. })));
    assert!(matches!(bare.announce()?, Standing::Untrusted { .. }));
    other.until(&host, "was approved")?;
    own.until(&bare, "names no TPM")?;
    site.billet(&["host", "approve", "bare", "--fingerprint", &bare.fingerprint(), "--replace"])?;
    own.until(&bare, "Approved")?;
    let old = host.talk(async |mut client| Ok(own.answer(&mut client, &host.statement, None).await))??;
    for (is_challenged, is_replayed) in [(false, true), (true, true), (true, false)] {
        let answers = host.talk(async |mut client| {
            let relayed =
                if is_challenged { own.answer(&mut client, &host.statement, Some(pcr11)).await.ok() } else { None };
            let evidence = relayed.filter(|_| !is_replayed).unwrap_or_else(|| old.clone());
            Ok([client.attest(&evidence).await.err(), client.certificate(&request.message).await.err()])
        })?;
        let cause = if is_challenged { "another challenge or another connection" } else { "was not given" };
        assert!(
            answers.iter().all(|error| error.as_ref().is_some_and(|error| error.to_string().contains(cause))),
            "{answers:?}"
        );
    }

    // A list admits its machines only once the server may write Hosts, and each TPM once.
    let (ordered, unlisted) = (other.host(&site, "proposed")?, Booted::new(&site, 2341)?);
    site.policy(
        "delivery",
        &json!({ "machines": [{ "endorsementKey": format!("sha256:{}", other.hash), "name": "b" }] }),
    )?;
    wait_for("the lack of rights", 60, || {
        other.visit(&ordered)?;
        Ok(site.billet(&["host", "show", "proposed"])?.contains("--admit-listed").then_some(()))
    })?;
    site.billet(&["install", "--admit-listed"])?;
    assert_eq!(other.host(&site, "claims")?.announce()?, Standing::Pending);
    assert_eq!(unlisted.visit(&unlisted.host(&site, "c")?)?, Standing::Pending);
    other.until(&ordered, "Approved")?;
    assert_eq!(other.visit(&other.host(&site, "second")?)?, Standing::Pending);
    site.billet(&["host", "revoke", "b"])?;
    other.until(&ordered, "Rejected")?;
    assert_eq!(other.visit(&other.host(&site, "wiped")?)?, Standing::Pending);
    assert_eq!(
        site.kubectl(&["get", "hosts", "-n", "kops-system", "-o", "jsonpath={.items[*].metadata.name}"])?,
        "a bare"
    );
    Ok(())
}
