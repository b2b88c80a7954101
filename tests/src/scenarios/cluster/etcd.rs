//! etcd looks after itself, with real managers, etcd and API servers at their true pace, and no VM.

use std::fs;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use billet_api::enrol::control_plane::ETCD_FOLDER;
use billet_image::inputs::{Inputs, Options, Unpacked};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use super::manager_host::{ManagerHost, with_hosts};
use crate::support::{Kit, Site, refused, words};

const INIT: [&str; 2] = ["init", "--timeout=180"];

/// `billet cluster status`, also when it fails.
fn members(site: &Site) -> Result<Vec<Value>> {
    let printed = site.operate(&words("cluster status --json")).output()?.stdout;
    Ok(serde_json::from_value(serde_json::from_slice::<Value>(&printed)?["members"].take())?)
}

fn until_all(site: &Site, what: &str, seconds: u64, expected: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
    let found = wait_for(what, seconds, || Ok(Some(members(site)?).filter(|all| all.iter().all(&expected))));
    found.with_context(|| format!("{:?}", members(site)))
}

/// Writes 700 kB under each name, until etcd refuses.
fn fill(site: &Site, name: impl Fn(u32) -> String) -> Result<()> {
    for round in 0..200 {
        let data = json!({ "text": format!("{round:07}").repeat(100_000) });
        let map = json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": name(round) }, "data": data });
        match site.kubectl(&["apply", "--server-side", "-f", &site.lab.write("large.json", map.to_string())?]) {
            Err(error) if error.to_string().contains("database space exceeded") => return Ok(()),
            written => written?,
        };
    }
    anyhow::bail!("etcd never fills up")
}

/// The member is defragmented, and still not below the nine tenths of its quota at which the alarm is cleared.
fn is_stuck(member: &Value) -> bool {
    let [size, in_use, quota] = ["size", "inUse", "quota"].map(|field| member["usage"][field].as_u64().unwrap_or(0));
    size > quota / 10 * 9 && size < in_use + 100_000
}

fn until_written(site: &Site, name: &str) -> Result<()> {
    let write = || site.kubectl(&["--request-timeout=3s", "create", "configmap", name]);
    wait_for("a write", 180, || {
        Ok((write().is_ok() || site.get("configmap", name).is_ok_and(|map| map.is_object())).then_some(()))
    })
}

/// It fills up with history, and then with objects.
pub fn full(kit: &Kit, lab: &Lab) -> Result<()> {
    let quota = |mib: u64| format!("arguments.etcd.quota-backend-bytes = '{}'", mib << 20);
    with_hosts(Site::planned(kit, lab, &[1, 2, 3], &quota(24))?, false, |site, [_, _, _]| {
        site.tend(&INIT)?;
        fill(site, |_| "one".into())?;
        until_written(site, "after-history")?;
        until_all(site, "every member to shrink", 60, |one| {
            one["usage"]["size"].as_u64().is_some_and(|size| size < 12 << 20)
        })?;

        wait_for("etcd to stay full", 300, || {
            let start = site.kubectl(&words("get configmaps -o name"))?.lines().count();
            fill(site, |round| format!("many-{start}-{round}"))?;
            let has_settled = |one: &Value| one["health"] == "healthy" || is_stuck(one);
            Ok(until_all(site, "etcd to settle", 120, has_settled)?
                .iter()
                .all(|one| one["health"] == "full")
                .then_some(()))
        })?;
        let said = site.tend(&["status"]).unwrap_err().to_string();
        ensure!(said.contains("h3: etcd is full") && said.contains("of 24 MiB"), "{said}");
        site.tend(&words("snapshot full.db"))?;
        site.declare(&[1, 2, 3], &quota(64))?;
        site.tend(&INIT)?;
        until_written(site, "after-objects")?;

        // The snapshot has the alarm in it.
        site.tend(&words("restore full.db --yes --timeout=180"))?;
        assert!(
            site.get("configmap", "after-history")?.is_object() && site.get("configmap", "after-objects")?.is_null()
        );
        until_written(site, "after-restore")?;
        site.tend(&["status"]).map(drop)
    })
}

/// The host that leads `billet serve` is lost, and its clock was an hour ahead. Then the one that leads etcd is.
pub fn failover(kit: &Kit, lab: &Lab) -> Result<()> {
    with_hosts(Site::planned(kit, lab, &[1, 2, 3], "")?, false, |site, hosts: &[ManagerHost; 3]| {
        site.tend(&INIT)?;
        let lose = |index: usize| {
            site.kubectl(&["config", "use-context", &format!("edge-h{}", (index + 1) % 3 + 1)])?;
            hosts[index].is_down.store(true, Ordering::Relaxed);
            anyhow::Ok(Instant::now())
        };
        let holder =
            || site.kubectl(&words("get lease billet-server -n kops-system -o jsonpath={.spec.holderIdentity}"));
        let has_led = |identity: &str, index: usize| {
            fs::read_to_string(lab.path(&format!("h{}-billet.log", index + 1)))
                .is_ok_and(|log| log.contains(&format!("{identity} leads")))
        };
        let (first, index) = wait_for("a leader", 60, || {
            let identity = holder().unwrap_or_default();
            Ok((0..3).find(|index| !identity.is_empty() && has_led(&identity, *index)).map(|index| (identity, index)))
        })?;
        let lost = lose(index)?;
        wait_for("the host to stop", 60, || Ok((members(site)?[index]["health"] == "down").then_some(())))?;
        let ahead = billet_api::text::timestamp(billet_sys::now() + 3600).replace('Z', ".000000Z");
        let patch = json!({ "spec": { "holderIdentity": first, "renewTime": ahead } }).to_string();
        wait_for("the Lease", 60, || {
            Ok(site.kubectl(&["patch", "lease", "billet-server", "-n", "kops-system", "-p", &patch]).ok())
        })?;
        wait_for("another leader", 120, || Ok(holder().ok().filter(|next| !next.is_empty() && *next != first)))?;
        eprintln!("another replica leads after {:.0?}", lost.elapsed());

        hosts[index].is_down.store(false, Ordering::Relaxed);
        let all = until_all(site, "the host to be back", 120, |one| one["health"] == "healthy")?;
        let index = all.iter().position(|one| one["usage"]["isLeader"] == true).context("no member leads")?;
        site.tend(&INIT)?;
        let lost = lose(index)?;
        let is_down = || members(site).is_ok_and(|all| all[index]["usage"].is_null());
        wait_for("the member to stop", 60, || Ok(is_down().then_some(())))?;
        until_written(site, "after-loss")?;
        eprintln!("etcd takes writes after {:.0?}", lost.elapsed());
        ensure!(site.tend(&["status"]).unwrap_err().to_string().contains("its etcd is down"));
        Ok(())
    })
}

/// The first call must be outside a lab.
pub fn rclone() -> Result<Unpacked> {
    Inputs::pinned(&Options::default())?.tools(&["rclone".into()])
}

/// Scheduled snapshots reach a folder and rclone's S3 server, and the cluster comes back from each. The cluster file's
/// `files` reach the API server.
pub fn snapshots(kit: &Kit, lab: &Lab) -> Result<()> {
    let more = "files = ['policy.yaml']\n\
        arguments.kube-apiserver.audit-policy-file = '/etc/kubernetes/control-plane/files/policy.yaml'\n\
        [snapshots]\nevery_minutes = 1\nkeep = 1\n\
        s3 = { endpoint = 'http://192.0.2.1:9000', bucket = 'backups', prefix = 'site 1/' }";
    with_hosts(Site::planned(kit, lab, &[1], more)?, false, |site, [host]| {
        fs::create_dir_all(lab.path("s3/backups"))?;
        let mut server = std::process::Command::new(rclone()?.program("rclone", "rclone")?);
        server
            .args(words("serve s3 --addr 192.0.2.1:9000 --auth-key own,right --config /dev/null"))
            .arg(lab.path("s3"));
        let _server = site.until_it_says("rclone", server, "Starting s3 server")?;
        let log_in = |secret: &str| {
            lab.write(
                "secrets/s3.json",
                json!({ "version": 1, "accessKeyId": "own", "secretAccessKey": secret }).to_string(),
            )
        };
        refused(&mut site.operate(&words("cluster init")), "files[0]: cannot read")?;
        let rules =
            "apiVersion: audit.k8s.io/v1\r\nkind: Policy\r\nrules:\r\n- level: Request\r\n  verbs: [create]\r\n";
        lab.write("policy.yaml", format!("\u{feff}{rules}"))?;
        refused(&mut site.operate(&words("cluster init")), "secrets/s3.json to have")?;
        log_in("wrong")?;
        site.tend(&INIT)?;
        site.kubectl(&words("create configmap before --from-literal=word=open-sesame"))?;
        assert!(fs::read_to_string(host.path("/var/log/audit/audit.log"))?.contains("open-sesame"));

        let first =
            until_all(site, "the store's refusal", 120, |one| one["fault"].to_string().contains("answers 403"))?;
        assert!(
            host.until("doctor's news", |outcome| outcome.upkeep.snapshot_fault.is_some())?
                .upkeep
                .summary
                .contains("MiB")
        );
        log_in("right")?;
        let pods = site.kubectl(&words("get pods -n kube-system -o jsonpath={..annotations}"))?;
        site.tend(&INIT)?;
        assert_eq!(site.kubectl(&words("get pods -n kube-system -o jsonpath={..annotations}"))?, pods);
        let is_next = |one: &Value| one["fault"].is_null() && one["lastSnapshot"] != first[0]["lastSnapshot"];
        let name = until_all(site, "the next snapshot", 120, is_next)?[0]["snapshots"][0].take();
        let name = name.as_str().context("it has no name")?;
        let names = |folder| anyhow::Ok(Vec::from_iter(fs::read_dir(folder)?.flatten().map(|entry| entry.file_name())));
        wait_for("the store to have only the newest", 50, || {
            Ok(names(lab.path("s3/backups/site 1")).ok().filter(|all| *all == [name]))
        })?;
        assert_eq!(names(host.path(&format!("{ETCD_FOLDER}/snapshots")))?, [name]);
        assert_eq!(site.tend(&["snapshots"])?.trim(), name);
        site.tend(&["snapshot", "copy.age", "--saved", name])?;
        let mut stored = fs::read(lab.path(&format!("s3/backups/site 1/{name}")))?;
        assert!(stored == fs::read(lab.path("copy.age"))? && stored.starts_with(b"age-encryption.org/v1"));

        site.kubectl(&words("delete configmap before"))?;
        stored.pop();
        refused(&mut site.operate(&["cluster", "restore", &lab.write("cut.age", stored)?, "--yes"]), "cut.age")?;
        site.tend(&words("restore copy.age --yes --timeout=180"))?;
        assert_eq!(site.get("configmap", "before")?["data"]["word"], "open-sesame");
        Ok(())
    })
}
