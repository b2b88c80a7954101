//! Signs the host's record, and puts it on the ESP and, while it awaits review, on HTTP.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use billet_api::identity::Fingerprint;
use billet_api::identity::record::{Record, SIGNATURE_ANNOTATION, STATEMENT_ANNOTATION};
use billet_api::identity::statement::{Facts, Hardware, Signed, Statement};
use billet_api::name::HostName;
use billet_disk::esp::RECORD;
use billet_sys::boot::{Boot, Start};
use billet_sys::trust::seal::Purpose;
use billet_sys::{esp, hardware};
use tokio::task::spawn_blocking;

use super::facts;
use crate::model::channel::{Input, Output};
use crate::model::config::EffectiveConfig;
use crate::model::link::{Exposure, LinkStatus};
use crate::model::network::View;
use crate::model::signer::Signer;
use crate::model::status;
use crate::model::volumes::Volumes;

pub struct RecordPublisher {
    pub boot: Arc<Boot>,
    pub signer: Signer,
    pub config: Input<EffectiveConfig>,
    pub network: Input<View>,
    pub volumes: Input<Volumes>,
    pub link: Input<LinkStatus>,
    /// Whether every device has been offered a driver.
    pub drivers_loaded: Input<bool>,
    pub statement: Output<Option<Statement>>,
    /// The record as anyone may read it over HTTP, if at all.
    pub public_record: Output<Option<String>>,
}

/// Keeps the statement true as ports and addresses come and go.
pub async fn sign(publisher: &RecordPublisher) -> Result<Infallible> {
    let mut network = publisher.network.clone();
    let mut volumes = publisher.volumes.clone();
    let mut drivers_loaded = publisher.drivers_loaded.clone();
    let configured = publisher.config.get().config.node.name.clone();
    let label = publisher.signer.fingerprint().label();
    let fallback: HostName =
        format!("billet-{}", label.get(..8).unwrap_or_default()).parse().map_err(|e| anyhow!("{e}"))?;
    let mut signed = None;
    let mut described: Option<(Vec<String>, Hardware)> = None;
    loop {
        let view = network.latest();
        let offered = view.host_name.as_deref().and_then(HostName::normalise);
        if let (Some(raw), None) = (&view.host_name, &configured)
            && offered.as_ref().is_none_or(|name| name.as_str() != raw)
        {
            status::fine(
                "name",
                format!("DHCP offers the name {raw:?}; proposing {}", offered.as_ref().unwrap_or(&fallback)),
            );
        }
        let name = configured.clone().or(offered).unwrap_or_else(|| fallback.clone());
        let disks = volumes.latest();
        let volatile_key = disks.system_disk.is_none() && Purpose::Identity.key().is_err();
        let trust = Some(Box::new(facts::of_trust(&disks, &publisher.signer).await?));
        let has_drivers = *drivers_loaded.latest();
        let devices_without_driver = if has_drivers { hardware::driverless() } else { Vec::new() };
        // It takes a walk through all devices, so it is not done for each new address.
        let ports: Vec<String> = view.nics.iter().map(|nic| nic.name.clone()).collect();
        if has_drivers && described.as_ref().is_none_or(|(known, _)| *known != ports) {
            described = Some((ports, spawn_blocking(hardware::describe).await?));
        }
        let hardware = described.as_ref().map(|(_, hardware)| hardware.clone());
        let devices = (devices_without_driver.clone(), hardware.clone());
        let subject = Some((name.clone(), view.nics.clone(), volatile_key, devices, trust.clone()));
        if signed != subject {
            let facts = Facts {
                nics: view.nics.clone(),
                volatile_key,
                devices_without_driver,
                hardware,
                trust,
                ..facts::gather(&publisher.boot.release)?
            };
            publisher.statement.set(Some(publisher.signer.sign(&name, &facts)?));
            signed = subject;
        }
        tokio::select! {
            () = network.changed() => {}
            () = drivers_loaded.changed() => {}
            () = volumes.changed() => {}
        }
    }
}

fn record(statement: Option<&Statement>) -> Option<String> {
    statement.map(|statement| Record::from(statement.clone()).to_yaml())
}

/// Whose record this is, if it is whole and as a host writes it. A YAML parser would not fit in the agent.
fn author(file: &[u8]) -> Option<Fingerprint> {
    let text = str::from_utf8(file).ok()?;
    let signature = text.split_once(SIGNATURE_ANNOTATION)?.1.lines().next()?.trim_matches([':', ' ', '"']).into();
    let block = text.split_once(STATEMENT_ANNOTATION)?.1.lines().skip(1).map_while(|line| line.strip_prefix("      "));
    let statement = Signed { statement: block.collect::<Vec<&str>>().join("\n"), signature }.verify().ok()?;
    (record(Some(&statement))?.trim_end() == text.trim_end()).then_some(statement.fingerprint)
}

/// The boot files are beside it. So the record is written at once where it is missing or torn, kept
/// current only until enrolment, and at ever longer intervals.
pub async fn to_esp(publisher: &RecordPublisher) -> Result<Infallible> {
    let (mut statements, mut pause) = (publisher.statement.input(), Duration::from_secs(2));
    let (Start::Disk(disk), None) = (&publisher.boot.start, publisher.volumes.get().locked_disk.clone()) else {
        return std::future::pending().await;
    };
    let to_read = disk.clone();
    let mut on_esp = spawn_blocking(move || esp::read(&to_read, RECORD)).await??.unwrap_or_default();
    loop {
        let keep =
            publisher.config.get().enrolment.is_some() && author(&on_esp) == Some(publisher.signer.fingerprint());
        let text = record(Option::as_ref(&statements.latest()));
        if let Some(text) = text.filter(|text| !keep && text.trim_end().as_bytes() != on_esp.trim_ascii_end()) {
            let disk = disk.clone();
            on_esp = spawn_blocking(move || esp::write(&disk, RECORD, &text).map(|()| text.into_bytes())).await??;
            status::fine("esp", format!("the record is on the ESP as {RECORD}"));
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(3600));
        }
        statements.changed().await;
    }
}

fn public_record(statement: Option<&Statement>, signer: &Signer, exposure: Exposure) -> Option<String> {
    match exposure {
        Exposure::Whole => record(statement),
        Exposure::Withdrawn => None,
        Exposure::WithoutEscrow => {
            let statement = statement?;
            let mut facts = statement.facts.clone();
            facts.trust.iter_mut().for_each(|trust| trust.escrow = None);
            record(signer.sign(&statement.name, &facts).ok().as_ref())
        }
    }
}

pub async fn expose(publisher: &RecordPublisher) -> Infallible {
    let mut statement = publisher.statement.input();
    let mut config = publisher.config.clone();
    let mut link = publisher.link.clone();
    loop {
        let exposure = Exposure::of(config.latest().enrolment.is_some(), link.latest().is_approved);
        publisher.public_record.set(public_record(Option::as_ref(&statement.latest()), &publisher.signer, exposure));
        tokio::select! {
            () = statement.changed() => {}
            () = config.changed() => {}
            () = link.changed() => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use billet_api::identity::HostKey;
    use billet_api::trust::envelope::Recipient;
    use billet_api::trust::{self, Digest, DiskSecret};

    use super::*;

    #[test]
    fn the_record_is_served_only_for_review_and_its_escrow_never_beside_pods() {
        let key = HostKey::from_seed(&[1; 32]);
        let escrow = Recipient::of(&Digest([2; 32])).seal(&DiskSecret { secret: Digest([3; 32]), inherited: false });
        let facts = Facts { trust: Some(trust::Facts { escrow, ..Default::default() }.into()), ..Facts::default() };
        let statement = Statement::sign(&key, &"a".parse().unwrap(), &facts).unwrap();
        for (has_enrolled, is_approved, has_escrow) in [
            (false, None, Some(true)),
            (false, Some(false), Some(true)),
            (false, Some(true), None),
            (true, Some(true), None),
            (true, None, None),
            (true, Some(false), Some(false)),
        ] {
            let text =
                public_record(Some(&statement), &Signer::new(key.clone()), Exposure::of(has_enrolled, is_approved));
            assert_eq!(text.as_ref().map(|text| text.contains("escrow")), has_escrow, "{has_enrolled} {is_approved:?}");
            assert!(text.is_none_or(|text| author(text.as_bytes()) == Some(key.fingerprint())));
        }
    }

    #[test]
    fn a_record_with_a_sector_of_another_has_no_author() {
        for seed in 0..20 {
            let key = HostKey::from_seed(&[seed; 32]);
            let [old, new] = ["a", "longer"].map(|name| {
                let statement = Statement::sign(&key, &name.parse().unwrap(), &Facts::default()).unwrap();
                record(Some(&statement)).unwrap().into_bytes()
            });
            assert_eq!(author(&[&old[..], b"\n\n"].concat()), Some(key.fingerprint()));
            for border in (512..old.len()).step_by(512) {
                assert_eq!([author(&[&new[..border], &old[border..]].concat()), author(&new[..border])], [None, None]);
            }
        }
    }
}
