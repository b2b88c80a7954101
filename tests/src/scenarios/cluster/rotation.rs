//! `billet cluster rotate`.

use std::fs;
use std::process::Command;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use billet_api::enrol::control_plane::{ETCD_FOLDER, PROGRAMS};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use super::manager_host::{ManagerHost, with_hosts};
use super::{back, publish, resolves};
use crate::support::own_cluster::PATIENT;
use crate::support::{Host, Kit, Site, is_ready, pods, refused, shop, words};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// The control plane's hosts have no Nodes here, so their mirror pods would be cleared away.
const KEPT_PODS: &str = "arguments.kube-controller-manager.controllers = '*,-podgc'";

/// Who the API server takes a client for that has this token, and trusts this authority.
fn who_is(site: &Site, token: &str, authority: &str) -> Result<String> {
    let mut kubectl = Command::new(site.kit.control_plane(None)?.kubectl);
    kubectl.env_clear().args(["--server=https://192.0.2.11:6443", "--token", token, "--certificate-authority"]);
    output(kubectl.arg(site.lab.write("authority.crt", authority)?).args(words("auth whoami")))
}

/// Kills the command as soon as it has said this.
fn interrupt(site: &Site, at: &str) -> Result<()> {
    let name = format!("rotate-{}", billet_sys::uptime().as_millis());
    let process = site.lab.spawn(&name, site.operate(&words("cluster rotate --yes --grace=5 --timeout=240")))?;
    wait_for(at, 600, || if process.log().contains(at) { Ok(Some(())) } else { process.check().map(|()| None) })
}

/// Three members at their true pace, a fourth that has left with the old secrets, a worker that runs and one that is
/// off. The command is killed in each stage.
pub fn interrupted(kit: &Kit, lab: &Lab) -> Result<()> {
    with_hosts(Site::planned(kit, lab, &[1, 2, 3, 4], KEPT_PODS)?, true, |site, hosts: &[ManagerHost; 4]| {
        site.tend(&words("init --timeout=240"))?;
        let thief = leave(site, &hosts[3])?;
        let machines = [site.machine(5, "")?, site.machine(6, "")?];
        let (running, sleeper) = (Host::join(site, &machines[0])?, Host::join(site, &machines[1])?);
        let asleep = sleeper.name.clone();
        drop(sleeper);
        let mut pod = pods::web("web");
        pod["spec"]["nodeName"] = json!(running.name);
        site.run(&pod)?;
        let [token, authority] =
            ["token", "ca.crt"].map(|file| site.eventually("web", &format!("cat {ACCOUNT}/{file}")));
        let (token, authority) = (token?, authority?);
        assert_eq!(site.exec("web", "grep Seccomp: /proc/1/status")?, "Seccomp:\t2");
        site.kubectl(&words("create secret generic kept --from-literal=word=hunter2"))?;
        let metadata = json!({ "name": "lasting", "annotations": { "kubernetes.io/service-account.name": "default" } });
        site.apply(&json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "kubernetes.io/service-account-token" }))?;
        site.tend(&words("snapshot before.db"))?;
        output(Command::new("cp").args(words("-a secrets former")).current_dir(lab.path("")))?;
        let server_key = site.billet(&words("key show --json"))?;
        who_is(site, &token, &authority)?;

        refused(&mut site.operate(&words("cluster rotate")), "--yes")?;
        interrupt(site, "has new secrets")?;
        refused(&mut site.operate(&words("cluster config")), "a rotation is under way")?;
        for at in ["h2 has proved", "stage 2 of 4", "h3 has proved", "stage 3 of 4", "h2 has proved", "giving pods"] {
            interrupt(site, at)?;
        }
        // The pod reads its token anew, but its authority only when it starts.
        who_is(site, &site.eventually("web", &format!("cat {ACCOUNT}/token"))?, &authority)?;
        for at in ["stage 4 of 4", "h3 has proved"] {
            interrupt(site, at)?;
        }
        site.tend(&words("rotate --grace=5 --timeout=240"))?;

        assert_eq!(
            (site.restarts("web")?, site.get("secret", "kept")?["data"]["word"].take()),
            (json!(0), json!("aHVudGVyMg=="))
        );
        assert!(is_ready(&site.get("node", &running.name)?) && site.billet(&words("key show --json"))? != server_key);
        who_is(site, &site.eventually("web", &format!("cat {ACCOUNT}/token"))?, &authority)?;
        let lasting =
            site.kubectl(&["get", "secret", "lasting", "-o", "go-template={{.data.token | base64decode}}"])?;
        who_is(site, &lasting, &fs::read_to_string(lab.path("edge-ca.crt"))?)?;
        for host in &hosts[..3] {
            assert!(host.stores("secretbox:v1:key-2")? && !host.stores("secretbox:v1:key-1")?);
        }
        let woken = Host::wake(site, &machines[1], &asleep)?;
        opens_nothing(site, &thief, &token, &running)?;

        // A snapshot from before still opens, and brings no old authority back.
        drop(woken);
        site.tend(&words("restore before.db --yes --timeout=240"))?;
        assert_eq!(site.get("secret", "kept")?["data"]["word"], "aHVudGVyMg==");
        let listed = site
            .kubectl(&words("get configmap extension-apiserver-authentication -n kube-system -o jsonpath={.data}"))?;
        assert!(authority.lines().nth(3).is_some_and(|line| !listed.contains(line)));

        // The host that left still obeys the former key, and can be listed again.
        hosts[3].is_down.store(false, Ordering::Relaxed);
        site.declare(&[1, 2, 3, 4], KEPT_PODS)?;
        site.tend(&words("init --yes --timeout=240"))?;
        site.tend(&["status"]).map(drop)
    })
}

/// Takes h4 out while it does not answer, and returns the folder of the certificates that it has kept.
fn leave(site: &mut Site, host: &ManagerHost) -> Result<String> {
    host.is_down.store(true, Ordering::Relaxed);
    billet_qemu::network::ip("link set near14 down")?;
    site.declare(&[1, 2, 3], KEPT_PODS)?;
    let said = site.tend(&words("init --yes --timeout=240"))?;
    ensure!(said.contains("still holds the cluster's secrets") && host.path(ETCD_FOLDER).exists(), "{said}");
    billet_qemu::network::ip("link set near14 up")?;
    let (from, thief) = (host.path("/etc/kubernetes/control-plane"), site.lab.path("thief"));
    output(Command::new("cp").arg("-a").args([&from, &thief]))?;
    fs::copy(host.path(&format!("{PROGRAMS}/etcdctl")), thief.join("etcdctl"))?;
    let thief = thief.display().to_string();
    ensure!(ask_etcd(&thief).is_ok() && ask_as_thief(site, &thief, "192.0.2.11:6443", "/api").is_ok());
    Ok(thief)
}

fn ask_etcd(thief: &str) -> Result<String> {
    let line = "--endpoints=https://192.0.2.11:2379 --insecure-skip-tls-verify --cert=apiserver-etcd-client.crt \
                --key=apiserver-etcd-client.key member list";
    output(Command::new(format!("{thief}/etcdctl")).env_clear().current_dir(thief).args(words(line)))
}

/// With the certificate by which the API server is let in to every kubelet.
fn ask_as_thief(site: &Site, thief: &str, server: &str, path: &str) -> Result<String> {
    let line = format!(
        "--server=https://{server} --insecure-skip-tls-verify --client-certificate=apiserver-kubelet-client.crt \
         --client-key=apiserver-kubelet-client.key get --raw={path}"
    );
    output(Command::new(site.kit.control_plane(None)?.kubectl).env_clear().current_dir(thief).args(words(&line)))
}

fn opens_nothing(site: &Site, thief: &str, token: &str, worker: &Host) -> Result<()> {
    let is_refused = |answer: Result<String>| answer.is_err_and(|error| format!("{error:#}").contains("logged in"));
    assert!(ask_etcd(thief).is_err() && is_refused(ask_as_thief(site, thief, "192.0.2.11:6443", "/api")));
    assert!(is_refused(who_is(site, token, &fs::read_to_string(site.lab.path("edge-ca.crt"))?)));
    let kubelet = format!("{}:10250", Host::ips(&worker.ready(site)?)[0]);
    wait_for("kubelet to refuse", 90, || Ok(is_refused(ask_as_thief(site, thief, &kubelet, "/pods")).then_some(())))?;
    let file = fs::read_to_string(site.lab.path("cluster.toml"))?;
    site.lab.write("former.toml", format!("secrets = 'former'\n{file}"))?;
    refused(&mut site.operate(&words("cluster init --cluster former.toml")), "from before a rotation")
}

/// A cluster with the first release's secrets has none of the safe defaults, until it takes the changelog's steps.
pub fn first_secrets(kit: &Kit, lab: &Lab) -> Result<()> {
    fs::create_dir(lab.path("secrets"))?;
    lab.write("secrets/cluster.json", include_str!("../../../fixtures/v1/cluster/secrets/cluster.json"))?;
    with_hosts(Site::planned(kit, lab, &[1], KEPT_PODS)?, true, |site, [host]| {
        site.tend(&words("init --new --timeout=240"))?;
        site.kubectl(&words("create secret generic kept --from-literal=word=hunter2"))?;
        wait_for("the Secret in clear", 30, || Ok(host.stores("hunter2")?.then_some(())))?;
        wait_for("a privileged pod", 120, || Ok(site.apply(&pods::probe("probe")).ok()))?;
        let warned = "label --dry-run=server --overwrite namespace --all pod-security.kubernetes.io/enforce=baseline";
        assert!(String::from_utf8(site.cluster.kubectl().args(words(warned)).output()?.stderr)?.contains("probe"));
        assert!(!site.config.contains("seccompDefault") && !host.path("/var/log/audit/audit.log").exists());
        site.tend(&words("snapshot clear.db"))?;

        site.declare(&[1], &format!("pod_security = 'baseline'\nseccomp_default = true\naudit = true\n{KEPT_PODS}"))?;
        site.tend(&words("init --timeout=240"))?;
        assert!(site.apply(&pods::probe("another")).is_err() && host.path("/var/log/audit/audit.log").exists());
        assert!(site.kubectl(&words("get hostconfig 0-cluster -n kops-system -o yaml"))?.contains("seccompDefault"));
        let before = objects(site)?;
        site.tend(&words("rotate --yes --grace=0 --timeout=240"))?;
        assert_eq!((objects(site)?, host.stores("hunter2")?), (before, false));
        site.tend(&words("restore clear.db --yes --timeout=240"))?;
        assert_eq!(site.get("secret", "kept")?["data"]["word"], "aHVudGVyMg==");
        Ok(())
    })
}

/// Every object of the kinds that people make, by its identity.
fn objects(site: &Site) -> Result<String> {
    let kinds = "namespaces,serviceaccounts,secrets,services,hosts,hostconfigs,nodes";
    site.kubectl(&["get", kinds, "-A", "-o", "jsonpath={range .items[*]}{.metadata.uid} {.metadata.name}{'\\n'}{end}"])
}

/// A cluster that the last release has made is updated, takes the steps of the changelog, and is rotated.
pub fn from_release(kit: &Kit, lab: &Lab) -> Result<()> {
    let released = kit.released();
    let mut site = Site::planned(&released, lab, &[1], PATIENT)?;
    let key = output(&mut site.release(&["key", "secrets/release.key"]))?;
    site.config += &format!("\n[update]\nkeys = ['{}']\ntrial_seconds = 900\n", key.trim());
    site.open_shop()?;
    let _web = site.web_server()?;
    site.build("1.0.0", "", &["--control-plane"])?;
    let mut machine = Machine { memory_mib: 1536, ..site.machine_on(1, "1.0.0", "")? };
    // One emulated CPU cannot keep up with a control plane.
    machine.extra.extend(["-smp", "2"].map(String::from));
    let host = site.found(&machine)?;
    publish(&site, "web")?;
    site.kubectl(&words("create secret generic kept --from-literal=word=hunter2"))?;
    site.settled_on(&host.fingerprint, "1.0.0")?;
    let (earlier, before) = (host.ready(&site)?, objects(&site)?);

    site.kit = kit;
    refused(&mut site.operate(&words("cluster rotate --yes")), "h1 needs a later release")?;
    site.tend(&["init"])?;
    site.build("1.1.0", "", &["--control-plane"])?;
    output(&mut site.release(&["add", "1.1.0"]))?;
    let fleet = json!({ "release": "1.1.0", "url": shop::url(), "groups": [{ "name": "*", "drain": false }] });
    let (is_done, said) = site.to_its_end("reconcile", &mut site.reconcile(&fleet, &["--yes"])?, 2400)?;
    ensure!(is_done, "{said}");
    back(&site, &host, &earlier)?;
    site.run(&pods::probe("probe"))?;
    let in_clear = "grep -c hunter2 /host/var/lib/etcd/current/data/member/snap/db || true";
    assert_ne!(site.eventually("probe", in_clear)?, "0");

    site.declare(&[1], &format!("pod_security = 'baseline'\nseccomp_default = true\naudit = true\n{PATIENT}"))?;
    site.tend(&words("init --timeout=1500"))?;
    site.tend(&words("rotate --yes --grace=5 --timeout=1500"))?;
    let after = objects(&site)?;
    assert_eq!(before.lines().find(|line| !after.contains(line)), None);
    assert_eq!(site.get("secret", "kept")?["data"]["word"], "aHVudGVyMg==");
    assert_eq!(site.eventually("probe", in_clear)?, "0");
    assert!(site.apply(&pods::probe("another")).is_err());
    publish(&site, "later")?;
    resolves(&site, "later", "web")?;
    assert_eq!(site.exec("later", "grep Seccomp: /proc/1/status")?, "Seccomp:\t2");
    assert!(
        site.billet(&words("logs h1 audit"))?
            .lines()
            .any(|line| serde_json::from_str::<Value>(line).is_ok_and(|event| event["objectRef"]["name"] == "later"))
    );
    Ok(())
}
