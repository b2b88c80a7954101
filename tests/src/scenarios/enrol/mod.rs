//! The server and the operator's commands, against a real API server.

pub mod approvals;
pub mod clusters;
pub mod forms;
pub mod kops;
pub mod lifetime;
pub mod ranges;
pub mod replicas;
pub mod schemas;

use std::net::TcpStream;

use anyhow::Result;
use billet_api::config::{Cni, Source};
use billet_api::enrol::message::Standing;
use billet_api::identity::SecretKey;
use billet_api::text;
use billet_qemu::control_plane::{ADDRESS, POD_RANGES, SERVICE_RANGES};
use billet_qemu::network::{IPV4, IPV6};
use billet_qemu::{Lab, output, wait_for};
use billet_wire::{LinkError, Request};
use serde_json::{Value, json};

use crate::support::{Kit, Simulated, Site, pods, refused};

/// `config init` reads what a cluster has, and `billet` finds that cluster as kubectl does.
pub fn config(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let derive =
        || anyhow::Ok(Source::parse("derived", site.billet(&["config", "init"])?.as_bytes())?.config().clone());
    let (bare, ca) = (derive()?, std::fs::read_to_string(lab.path("ca.crt"))?.parse().ok());
    assert_eq!(text::list(&bare.cluster.api_server), format!("https://{ADDRESS}"));
    assert_eq!(text::list(&bare.enrol.servers), format!("https://{IPV4}:7443"));
    assert_eq!(text::list(&bare.cluster.service_cidrs).replace(' ', ""), SERVICE_RANGES);
    assert!(ca.is_some() && bare.cluster.ca == ca && bare.cluster.client_ca == ca);
    assert!(bare.cluster.kubernetes_version.is_some_and(|version| version.starts_with("1.34.")));
    assert_eq!((bare.cluster.kube_proxy, bare.cluster.cni), (Some(true), Cni::Builtin));

    // What kubeadm and a network plugin would have added.
    let object = |api: &str, kind: &str, name: &str, key: &str, body: Value| {
        site.apply(&json!({ "apiVersion": api, "kind": kind, "metadata": { "name": name, "namespace": "kube-system" }, key: body }))
    };
    let kubeadm = format!("networking:\n  dnsDomain: edge.test\n  podSubnet: {POD_RANGES}\n");
    object("v1", "ConfigMap", "kubeadm-config", "data", json!({ "ClusterConfiguration": kubeadm }))?;
    object("v1", "Service", "kube-dns", "spec", json!({ "clusterIP": "10.96.0.10", "ports": [{ "port": 53 }] }))?;
    for (name, path) in [("kube-proxy", "/lib/modules"), ("net", "/etc/cni/net.d")] {
        let mut pod = pods::web(name);
        pod["spec"]["volumes"] = json!([{ "name": "v", "hostPath": { "path": path } }]);
        let template = json!({ "metadata": pod["metadata"], "spec": pod["spec"] });
        object(
            "apps/v1",
            "DaemonSet",
            name,
            "spec",
            json!({ "selector": { "matchLabels": { "app": name } }, "template": template }),
        )?;
    }
    let cluster = derive()?.cluster;
    assert_eq!((cluster.kube_proxy, cluster.cni, cluster.domain()), (Some(false), Cni::None, "edge.test".into()));
    assert_eq!(
        (text::list(&cluster.dns), text::list(&cluster.pod_cidrs).replace(' ', "")),
        ("10.96.0.10".into(), POD_RANGES.into())
    );

    // The printed manifests are the installed ones, and installing again keeps the key.
    site.kubectl(&[
        "apply",
        "--server-side",
        "-f",
        &lab.write("install.yaml", site.billet(&["install", "--print"])?)?,
    ])?;
    assert!(site.billet(&["install"])?.contains(&bare.enrol.server_keys[0].to_string()));

    let admin = &site.cluster.kubeconfig;
    std::fs::create_dir(lab.path(".kube"))?;
    std::fs::copy(admin, lab.path(".kube/config"))?;
    let list = || site.command(&["host", "list"]);
    output(list().env_remove("KUBECONFIG").env("HOME", lab.path("")))?;
    output(list().env("KUBECONFIG", format!("/dev/null/absent:{admin}")).args(["--context", "lab"]))?;
    refused(list().args(["--context", "elsewhere"]), "elsewhere")?;
    refused(list().args(["--kubeconfig", &site.cluster.kubeconfig_for("nobody", "none", ADDRESS)?]), "forbidden")
}

/// Rejecting, replacing and revoking.
pub fn review(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let (old, new) = (Simulated::new(&site, "a")?, Simulated::new(&site, "a")?);
    let approve = |host: &Simulated| site.command(&["host", "approve", "a", "--fingerprint", &host.fingerprint()]);
    let is_approved = |standing: &Standing| matches!(standing, Standing::Approved { .. });
    assert_eq!((old.announce()?, new.announce()?), (Standing::Pending, Standing::Pending));
    refused(&mut site.command(&["host", "reject", "a"]), "2 machines claim the name a")?;
    site.billet(&["host", "reject", "a", "--fingerprint", &new.fingerprint()])?;
    new.until(|standing| *standing == Standing::Rejected)?;

    // A Node that Billet did not register holds the name too, even against a Host that kubectl made.
    site.apply(&json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "a" } }))?;
    refused(&mut approve(&old), "the Node a belongs to another machine")?;
    site.kubectl(&["apply", "-f", &lab.write("a.yaml", output(approve(&old).args(["-o", "yaml"]))?)?])?;
    old.until(|standing| matches!(standing, Standing::Conflict { .. }))?;
    assert!(old.ask(&Request::client(&old.statement.name)?).is_err());
    output(approve(&old).arg("--replace"))?;
    assert_eq!(site.get("node", "a")?, Value::Null);
    old.until(is_approved)?;
    assert_eq!(output(&mut approve(&old))?, "a was already approved (no serial, no group, no pod range)\n");

    // The credentials are one node's and kube-proxy's, and no more.
    let request = Request::client(&old.statement.name)?;
    let issued = old.ask(&request)?;
    assert!((3 * 86_400..3 * 86_400 + 600).contains(&(issued.not_after - issued.not_before)));
    // Renewal is due after 12 hours, or up to a fifth sooner.
    assert!((59 * 3600..63 * 3600).contains(&(issued.not_after - issued.renew_at.unwrap_or_default())));
    let pem = lab.write("a.pem", issued.certificate + &request.key)?;
    let user = site.kubectl(&[
        "auth",
        "whoami",
        "--client-certificate",
        &pem,
        "--client-key",
        &pem,
        "-o",
        "jsonpath={.status.userInfo.username}",
    ])?;
    assert_eq!(user, "system:node:a");
    let may = |account: &str, question: &str| {
        let user = format!("--as=system:serviceaccount:kops-system:{account}");
        site.kubectl(
            &[&["auth", "can-i", "-n", "kops-system", &user][..], &question.split(' ').collect::<Vec<&str>>()].concat(),
        )
        .is_ok()
    };
    assert_eq!([may("billet-node", "list services"), may("billet-node", "list secrets")], [true, false]);
    assert_eq!([may("billet-server", "list hosts"), may("billet-server", "create hosts")], [true, false]);

    // Replacing a key, or deleting its Host, ends its renewals at once.
    refused(&mut approve(&new), "already approved for another key")?;
    output(approve(&new).arg("--replace"))?;
    old.refused(&request, "no Host approves this key");
    new.until(is_approved)?;
    assert!(site.billet(&["host", "show", "a"])?.contains(&new.fingerprint()));
    site.kubectl(&["delete", "host", "-n", "kops-system", "a"])?;
    new.refused(&request, "no Host approves this key");

    // A host says nothing to a server with another key, and nobody can announce another's record.
    let (mut wary, mut thief) = (Simulated::new(&site, "b")?, Simulated::new(&site, "c")?);
    wary.enrol.server_keys = vec![SecretKey::for_server(&[1; 32]).public()];
    assert!(wary.announce().is_err_and(|error| error.to_string().contains("not one that this host trusts")));
    thief.statement = wary.statement;
    assert!(thief.announce().is_err_and(|error| error.to_string().contains("signed by another key")));
    assert!(site.hosts()?.iter().all(|entry| entry["name"] == "a"));
    Ok(())
}

/// Strangers fill every place that they can, and an approved host is served all the same.
pub fn flood(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let member = Simulated::new(&site, "member")?;
    member.approve(&site)?;
    let mut patient = Simulated::new(&site, "patient")?;
    patient.enrol.servers = vec![format!("https://[{IPV6}]:7443").parse().map_err(anyhow::Error::msg)?];

    wait_for("the flood to reach its bound", 180, || match Simulated::new(&site, "flood")?.announce() {
        Err(LinkError::Refused { status: 429, cause }) => Ok(cause.contains("already await review").then_some(())),
        other => Ok(other.map(|_| None)?),
    })?;
    for _ in 0..50 {
        assert!(Simulated::new(&site, "flood")?.announce().is_err());
    }
    assert_eq!(site.hosts()?.iter().filter(|entry| entry["name"] == "flood").count(), 64);

    let mut oversized = Simulated::new(&site, "large")?;
    oversized.statement.signed.statement = " ".repeat(20_000);
    assert!(oversized.announce().is_err_and(|error| error.to_string().contains("larger than the limit of 16 KiB")));
    let mut huge = Request::client(&member.statement.name)?;
    huge.message.csr = " ".repeat(50_000);
    member.refused(&huge, "at most 48 KiB");

    let idle = (0..1500).map(|_| TcpStream::connect((IPV4, 7443))).collect::<Result<Vec<TcpStream>, _>>()?;
    member.ask(&Request::client(&member.statement.name)?)?;
    // A newcomer from another address still finds room, and one from the flood's is approved from its file.
    assert_eq!(patient.until(|_| true)?, Standing::Pending);
    Simulated::new(&site, "late")?.approve(&site)?;
    drop(idle);
    Ok(())
}
