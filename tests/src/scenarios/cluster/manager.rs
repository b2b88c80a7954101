//! What `billet cluster` must never lose or bring back, with real control-plane managers, etcd and API servers, and no
//! VM.

use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use billet_api::enrol::control_plane::{AUDIT_FOLDER, ETCD_FOLDER};
use billet_api::release::update::EtcdHealth;
use billet_qemu::{Lab, output, wait_for};
use serde_json::Value;

use super::manager_host::{ManagerHost, with_hosts};
use crate::scenarios::update::in_order;
use crate::support::{Kit, Simulated, Site, pods, refused, words};

const CONFIG: &str = "/state/control-plane.json";

pub fn safeguards(kit: &Kit, lab: &Lab) -> Result<()> {
    with_hosts(Site::planned(kit, lab, &[1], "")?, false, |site, hosts| {
        found(site, &hosts[0])?;
        check_defaults(site, &hosts[0])?;
        restore_twice(site, &hosts[0])?;
        shrink(site, hosts)?;
        lose_config(site, &hosts[0])
    })
}

/// A new cluster encrypts Secrets, refuses privileged pods outside the system's namespaces, and audits.
fn check_defaults(site: &Site, host: &ManagerHost) -> Result<()> {
    site.kubectl(&words("create secret generic unseen --from-literal=word=hunter2"))?;
    site.kubectl(&words("create configmap seen --from-literal=word=open-sesame"))?;
    wait_for("etcd to write its database", 30, || Ok(host.stores("open-sesame")?.then_some(())))?;
    assert!(host.stores("k8s:enc:secretbox:v1:key-1")? && !host.stores("hunter2")?);

    let admit = |namespace: &str, pod: Value| {
        // No controller manager makes this.
        let _ = site.kubectl(&["create", "serviceaccount", "default", "-n", namespace]);
        site.kubectl(&[
            "create",
            "--dry-run=server",
            "-n",
            namespace,
            "-f",
            &site.lab.write("pod.json", pod.to_string())?,
        ])
    };
    admit("default", pods::web("web"))?;
    admit("kube-system", pods::probe("probe"))?;
    assert!(
        admit("default", pods::probe("probe")).unwrap_err().to_string().contains("violates PodSecurity \"baseline")
    );
    assert!(site.config.contains("seccompDefault = true"));

    let log = fs::read_to_string(host.path(&format!("{AUDIT_FOLDER}/audit.log")))?;
    assert!(log.lines().any(|line| line.contains("\"name\":\"unseen\"") && line.contains("billet-admin")));
    assert!(!log.contains("aHVudGVyMg") && !log.contains("\"resource\":\"leases\""));
    Ok(())
}

fn until_etcd(host: &ManagerHost, members: usize, unhealthy: &[&str]) -> Result<()> {
    let expected = EtcdHealth { members, unhealthy: unhealthy.iter().map(ToString::to_string).collect() };
    host.until(&format!("{expected:?}"), |outcome| outcome.etcd.as_ref() == Some(&expected)).map(drop)
}

/// A copy of the secrets cannot know whether the cluster has run, and the original can.
fn found(site: &mut Site, host: &ManagerHost) -> Result<()> {
    output(Command::new("cp").args(words("-a secrets copy")).current_dir(site.lab.path("")))?;
    site.declare(&[1], "secrets = 'copy'")?;
    refused(&mut site.operate(&words("cluster init")), "give --new to begin edge with no data")?;
    refused(&mut site.operate(&words("cluster init --yes")), "begin an EMPTY cluster")?;
    assert!(!host.path(CONFIG).exists());
    site.declare(&[1], "")?;
    site.tend(&words("init --timeout=120"))?;
    until_etcd(host, 1, &[])
}

fn restore_twice(site: &Site, host: &ManagerHost) -> Result<()> {
    let [a, b, c] = [Simulated::new(site, "a")?, Simulated::new(site, "b")?, Simulated::new(site, "c")?];
    for worker in [&a, &b, &c] {
        fs::copy(worker.file(site)?, site.lab.path(&format!("hosts/{}.yaml", worker.statement.name)))?;
        worker.approve(site)?;
    }
    output(&mut site.operate(&words("key rescue on-call rescue.key --server https://192.0.2.11:7443")))?;
    site.tend(&words("snapshot edge.db"))?;
    let approved =
        || -> Result<String> { site.kubectl(&words("get hosts -n kops-system -o jsonpath={.items[*].metadata.name}")) };
    let keys = || site.billet(&words("key show --json"));

    // The running cluster knows of these. They are done far from the secrets' folder.
    for command in ["host revoke a", "key rotate", "key rescue on-call --remove"] {
        site.billet(&words(command))?;
    }
    let latest = keys()?;
    refused(&mut site.operate(&words("cluster restore edge.db")), "Plan for the cluster edge at 192.0.2.11")?;
    let logged = || Ok::<_, anyhow::Error>(fs::read_to_string(site.lab.path("h1-billet.log"))?);
    let earlier = logged()?.len();
    in_order(&site.tend(&words("restore edge.db --yes --timeout=120"))?, &["a stays revoked", "a stays out"])?;
    assert_eq!((&*approved()?, keys()?), ("b c h1 h2", latest));
    ensure!(!logged()?[earlier..].contains("key is now"), "`billet serve` ran with the snapshot's key");

    // Only the host's own copy knows of these, since etcd is down at the restore.
    site.billet(&words("key rotate"))?;
    site.billet(&words("host revoke b"))?;
    let latest = keys()?;
    wait_for("the host's copy of the revocations", 60, || {
        let copy: Value = serde_json::from_slice(&fs::read(host.path("/state/revocations.json"))?)?;
        Ok(copy.to_string().contains(&b.fingerprint()).then_some(()))
    })?;
    host.is_etcd_broken.store(true, Ordering::Relaxed);
    until_etcd(host, 1, &["h1"])?;
    fs::remove_file(site.lab.path("secrets/revocations.json"))?;
    in_order(&site.tend(&words("restore edge.db --yes --timeout=120"))?, &["as h1 last saw them", "b stays revoked"])?;
    assert_eq!((&*approved()?, keys()?), ("c h1 h2", latest));
    for saved in ["set-aside", "set-aside-1"] {
        assert!(host.path(&format!("{ETCD_FOLDER}/{saved}/data/member/snap/db")).exists(), "{saved}");
    }

    // Beside the cluster file, the folder learns of it at once, for when every host is lost.
    output(&mut site.operate(&words("host revoke c")))?;
    assert!(fs::read_to_string(site.lab.path("secrets/revocations.json"))?.contains(&c.fingerprint()));
    Ok(())
}

/// A cluster file from before h2 was added takes it out only once that is agreed to.
fn shrink(site: &mut Site, [first, second]: &[ManagerHost; 2]) -> Result<()> {
    site.declare(&[1, 2], "")?;
    site.tend(&words("init --timeout=120"))?;
    until_etcd(first, 2, &[])?;
    // What an earlier config and an interrupted write leave behind.
    let config = fs::read(second.path(CONFIG))?;
    for name in ["/state/earlier", "/state/.tmpAbCdEf"] {
        fs::write(second.path(name), &config)?;
        fs::File::open(second.path(name))?.sync_all()?;
    }
    fs::remove_file(second.path("/state/earlier"))?;
    let config: Value = serde_json::from_slice(&config)?;
    let key = config["authorities"]["cluster"]["key"].as_str().and_then(|pem| pem.lines().nth(2)).context("no key")?;
    let is_on_disk =
        || Ok::<_, anyhow::Error>(memchr::memmem::find(&fs::read(&second.disk)?, key.as_bytes()).is_some());
    assert!(is_on_disk()?);

    site.declare(&[1], "")?;
    let (is_done, said) = site.to_its_end("cluster", site.operate(&words("cluster init")).stdin(Stdio::null()), 120)?;
    in_order(&said, &["Plan for the cluster edge", "remove h2 at", "have h2 at 192.0.2.12 delete", "--yes"])?;
    assert!(!is_done && second.path(CONFIG).exists());
    until_etcd(first, 2, &[])?;

    in_order(&site.tend(&words("init --yes --timeout=120"))?, &["is removed", "h2 has deleted the cluster's secrets"])?;
    second.until("the dismissal", |outcome| outcome.is_dismissed && !outcome.is_problem)?;
    assert!(!is_on_disk()? && !second.path(ETCD_FOLDER).exists());
    Ok(())
}

/// Neither a damaged config nor a missing one is a dismissal.
fn lose_config(site: &Site, host: &ManagerHost) -> Result<()> {
    fs::write(host.path(CONFIG), "{")?;
    assert!(!host.until("the damage to be told", |outcome| outcome.state.contains("is damaged"))?.is_dismissed);
    fs::remove_file(host.path(CONFIG))?;
    let outcome = host.until("the loss to be told", |outcome| outcome.state.contains("is missing"))?;
    assert!(outcome.is_problem && !outcome.is_dismissed && outcome.credentials.is_some());
    site.kubectl(&words("create configmap written"))?;
    site.tend(&words("init --timeout=120"))?;
    host.until("the control-plane config to be back", |outcome| outcome.state.contains("serving edge")).map(drop)
}
