//! Releases: rolling them out, and coming back from them.

pub mod config;
pub mod crowd;
pub mod cuts;
pub mod drain;
pub mod faults;
pub mod forgeries;
pub mod kubernetes;
pub mod released;

use anyhow::{Result, ensure};
use billet_qemu::{Lab, output};
use serde_json::json;

use crate::support::shop::marked;
use crate::support::{Host, Kit, Site, pods, refused};

/// A site whose one host runs release 1.0.0, with `extra` after `[update]` in its config.
fn one_host<'a>(kit: &'a Kit, lab: &'a Lab, extra: &str) -> Result<(Site<'a>, Host)> {
    let mut site = Site::start(kit, lab)?;
    site.open_shop()?;
    site.serve(&["--releases", "releases"])?;
    site.publish("1.0.0", "", &[])?;
    let host = Host::join(&site, &site.machine_on(1, "1.0.0", extra)?)?;
    site.settled_on(&host.fingerprint, "1.0.0")?;
    Ok((site, host))
}

/// Fails unless `said` has these pieces, in this order.
pub fn in_order(said: &str, pieces: &[&str]) -> Result<()> {
    let found = pieces.iter().try_fold(said, |rest, piece| Some(rest.split_once(piece)?.1));
    ensure!(found.is_some(), "expected {pieces:?} in:\n{said}");
    Ok(())
}

/// A channel's release and a new config reach a host from `billet serve`, past an old install's variable (UPD-4).
pub fn everyday(kit: &Kit, lab: &Lab) -> Result<()> {
    let (site, host) = one_host(kit, lab, "check_urls = ['http://127.0.0.1:10248/healthz']")?;
    site.publish("1.1.0", &marked("1.1.0"), &[])?;
    output(&mut site.release(&["channel", "stable", "--recommended", "1.1.0", "--required", "1.0.0"]))?;
    let name: String = "billet-000001-a.conf\0".chars().map(|c| format!("\\{:03o}\\000", u32::from(c))).collect();
    let mut probe = pods::probe("probe");
    let stale = format!(
        "mkdir /v; mount -t efivarfs none /v; mount -o remount,rw /v; \
         printf '\\007\\000\\000\\000{name}' > /tmp.bin || exit 1; \
         dd if=/tmp.bin of=/v/LoaderEntryDefault-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f || exit 1; \
         touch /set; trap 'sleep 3; echo pod: stopped in peace > /host/dev/ttyS0; exit 0' TERM; sleep 100000 & wait"
    );
    probe["spec"]["containers"][0]["args"] = json!([stale]);
    site.run(&probe)?;
    site.eventually("probe", "ls /set")?;

    let groups = json!([{ "name": "*", "drain": false }]);
    let fleet = json!({ "channel": "stable", "config": "version = 1\nkubelet.maxPods = 42", "groups": groups });
    let plan = output(&mut site.reconcile(&fleet, &[])?)?;
    in_order(&plan, &["Release 1.1.0", "without draining", &host.name, "1.0.0 to 1.1.0, new config"])?;
    assert!(site.rollout().is_err() && host.vm.find("update: looking").is_none());
    refused(&mut site.command(&["rollback", &host.name]), "holds no release")?;

    let (is_done, said) = site.roll_out(site.reconcile(&fleet, &[])?)?;
    ensure!(is_done, "{said}");
    in_order(&said, &["preparing", "updating", "on trial", "back in service", "Done"])?;
    let console: String = host.vm.console().iter().map(|line| format!("{}\n", line.text)).collect();
    in_order(&console, &["fetching 0.", "pod: stopped in peace", "release 1.1.0", "has passed its trial"])?;
    ensure!(!console.contains("Failed to rename"), "the boot loader could not count the try:\n{console}");
    let node = site.node_when(&host.name, "to have the config", |node| node["status"]["capacity"]["pods"] == "42")?;
    assert_eq!((&node["spec"]["unschedulable"], host.vm.boots()), (&json!(null), 2));
    assert_eq!(site.settled_on(&host.fingerprint, "1.1.0")?["previous"], "1.0.0");

    let before = site.rollout()?;
    assert!(site.billet(&["reconcile", "--yes"])?.contains("0 of 1 hosts to change"));
    assert_eq!(site.rollout()?["metadata"]["resourceVersion"], before["metadata"]["resourceVersion"]);
    refused(&mut site.reconcile(&json!({ "release": "1.0.0" }), &["--yes"])?, "needs --allow-downgrade")?;
    host.untroubled()
}
