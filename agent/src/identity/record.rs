//! Signs the host's record, and puts it on the ESP and, while it awaits review, on HTTP, where the metrics are too.

use std::convert::Infallible;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow};
use billet_api::identity::{Fingerprint, HostKey};
use billet_api::name::HostName;
use billet_api::record::{PORT, Record, SIGNATURE_ANNOTATION, STATEMENT_ANNOTATION};
use billet_api::statement::{Facts, Signed, Statement};
use billet_disk::esp::RECORD;
use tokio::sync::watch::Sender;
use tokio::task::spawn_blocking;

use super::{Node, attest, esp, facts, http, manage, status, update, vault};
use crate::drivers;
use crate::init::Start;
use crate::trust::seal::Purpose;

/// Keeps the statement true as ports and addresses come and go.
pub async fn sign(node: &Node) -> Result<Infallible> {
    let (mut network, mut scanned) = (node.network.subscribe(), node.scanned.subscribe());
    let mut home = node.home.subscribe();
    let (mut signed, configured) = (None, node.site_config.borrow().node.name.clone());
    let label = node.key.fingerprint().label();
    let fallback: HostName =
        format!("billet-{}", label.get(..8).unwrap_or_default()).parse().map_err(|e| anyhow!("{e}"))?;
    loop {
        let view = network.borrow_and_update().clone();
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
        let volatile_key = home.borrow_and_update().is_none() && Purpose::Identity.key().is_err();
        let trust = Some(Box::new(attest::facts(node).await?));
        let devices_without_driver = if *scanned.borrow_and_update() { drivers::driverless() } else { Vec::new() };
        let subject =
            Some((name.clone(), view.nics.clone(), volatile_key, devices_without_driver.clone(), trust.clone()));
        if signed != subject {
            let facts = Facts {
                nics: view.nics,
                volatile_key,
                devices_without_driver,
                trust,
                ..facts::gather(&node.boot.release)?
            };
            update(&node.statement, Some(Statement::sign(&node.key, &name, &facts)?));
            signed = subject;
        }
        tokio::select! {
            changed = network.changed() => changed?,
            changed = scanned.changed() => changed?,
            changed = home.changed() => changed?,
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
pub async fn to_esp(node: &Node) -> Result<Infallible> {
    let (mut statements, mut pause) = (node.statement.subscribe(), Duration::from_secs(2));
    let (Start::Disk(disk), None) = (&node.boot.start, vault::locked()) else { return std::future::pending().await };
    let to_read = disk.clone();
    let mut on_esp = spawn_blocking(move || esp::read(&to_read, RECORD)).await??.unwrap_or_default();
    loop {
        let keep = node.enrolment.borrow().is_some() && author(&on_esp) == Some(node.key.fingerprint());
        let text = record(statements.borrow_and_update().as_ref());
        if let Some(text) = text.filter(|text| !keep && text.trim_end().as_bytes() != on_esp.trim_ascii_end()) {
            let disk = disk.clone();
            on_esp = spawn_blocking(move || esp::write(&disk, RECORD, &text).map(|()| text.into_bytes())).await??;
            status::fine("esp", format!("the record is on the ESP as {RECORD}"));
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(3600));
        }
        statements.changed().await?;
    }
}

/// How much of the record anyone who reaches the host may read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Exposure {
    Whole,
    /// Pods may be running.
    WithoutEscrow,
    Withdrawn,
}

/// A locked host cannot read its enrolment, and so counts as one that has none.
fn exposure(has_enrolled: bool, is_approved: Option<bool>) -> Exposure {
    match (has_enrolled, is_approved) {
        (_, Some(true)) | (true, None) => Exposure::Withdrawn,
        (true, Some(false)) => Exposure::WithoutEscrow,
        (false, _) => Exposure::Whole,
    }
}

fn present_exposure(node: &Node) -> Exposure {
    exposure(node.enrolment.borrow().is_some(), *node.is_approved.borrow())
}

fn public_record(statement: Option<&Statement>, key: &HostKey, exposure: Exposure) -> Option<String> {
    match exposure {
        Exposure::Whole => record(statement),
        Exposure::Withdrawn => None,
        Exposure::WithoutEscrow => {
            let statement = statement?;
            let mut facts = statement.facts.clone();
            facts.trust.iter_mut().for_each(|trust| trust.escrow = None);
            record(Statement::sign(key, &statement.name, &facts).ok().as_ref())
        }
    }
}

pub async fn over_http(node: &Node) -> Result<Infallible> {
    let shown = Sender::<Option<String>>::default();
    let records = shown.subscribe();
    let metrics = manage::metrics::Sources::of(node);
    let find = move |uri: &hyper::Uri| {
        if uri.path() == "/metrics" {
            let page = metrics.public_page().into_bytes();
            return Some(billet_wire::Document::new(billet_api::ops::metrics::MEDIA_TYPE, page));
        }
        let text = records.borrow().clone().filter(|_| uri.path() == "/host.yaml")?;
        Some(billet_wire::Document::new("text/plain; charset=utf-8", text.into_bytes()))
    };
    tokio::select! {
        failed = keep_current(node, &shown) => failed,
        failed = http::serve((Ipv6Addr::UNSPECIFIED, PORT).into(), Duration::from_secs(30), find) => failed,
    }
}

async fn keep_current(node: &Node, shown: &Sender<Option<String>>) -> Result<Infallible> {
    let mut statements = node.statement.subscribe();
    let mut enrolments = node.enrolment.subscribe();
    let mut approvals = node.is_approved.subscribe();
    loop {
        shown.send_replace(public_record(statements.borrow().as_ref(), &node.key, present_exposure(node)));
        tokio::select! {
            changed = statements.changed() => changed?,
            changed = enrolments.changed() => changed?,
            changed = approvals.changed() => changed?,
        }
    }
}

/// Where a reviewer can fetch the record, if the host has an address and has not withdrawn it.
pub fn url(node: &Node) -> Option<String> {
    if present_exposure(node) == Exposure::Withdrawn {
        return None;
    }
    let ip = node.network.borrow().reachable().min()?;
    Some(format!("http://{}/host.yaml", SocketAddr::new(ip, PORT)))
}

#[cfg(test)]
mod tests {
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
            let text = public_record(Some(&statement), &key, exposure(has_enrolled, is_approved));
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
