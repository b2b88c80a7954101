//! Clusters that others have made.

use anyhow::{Context, Result};
use billet_api::config::{Cni, Source};
use billet_image::container;
use billet_qemu::control_plane::{ADDRESS, Flavour};
use billet_qemu::{Lab, output, wait_for};
use billet_wire::Request;
use serde_json::{Value, json};

use crate::support::{Host, Kit, Plan, Simulated, Site, pods, refused, registry, words};

/// Puts kube-proxy, with the iptables that it runs by default, where kubeadm's DaemonSet looks for it.
fn push_kube_proxy(site: &Site) -> Result<()> {
    let tools = &site.kit.tools;
    let mut files = vec![
        ("usr/local/bin/kube-proxy".into(), tools.program("kubernetes-node", "kube-proxy")?),
        ("bin/xtables-nft-multi".into(), tools.program("iptables", "xtables-nft-multi")?),
    ];
    let extensions = "usr/lib/x86_64-linux-gnu/xtables";
    for entry in std::fs::read_dir(tools.path("iptables").join(extensions))?.flatten() {
        // Those with libraries of their own are not kube-proxy's.
        if tools.libraries_of(&entry.path()).is_ok() {
            files.push((format!("{extensions}/{}", entry.file_name().display()), entry.path()));
        }
    }
    let names = ["iptables", "ip6tables"].map(|name| ["", "-save", "-restore"].map(|end| format!("bin/{name}{end}")));
    let links: Vec<(&str, &str)> = names.iter().flatten().map(|name| (&**name, "xtables-nft-multi")).collect();
    let image = site.kubectl(&words("get daemonset -n kube-system kube-proxy -o jsonpath={..image}"))?;
    let tag = image.rsplit(':').next().unwrap_or_default();
    registry::push("kube-proxy", tag, &container::bundle(tools, &files, &links, &[], "0:0")?)
}

/// Files a request for a node's own next certificate, as its kubelet could.
fn ask_for_renewal(site: &Site, name: &str, kubeconfig: &str) -> Result<String> {
    let csr = Request::client(&name.parse().map_err(anyhow::Error::msg)?)?.message.csr;
    let spec = json!({
        "request": data_encoding::BASE64.encode(csr.as_bytes()),
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["digital signature", "client auth"],
    });
    let metadata = json!({ "generateName": "own-" });
    let object = json!({ "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": metadata, "spec": spec });
    create_as(site, kubeconfig, &object)
}

fn create_as(site: &Site, kubeconfig: &str, object: &Value) -> Result<String> {
    let file = site.lab.write("own.json", object.to_string())?;
    site.kubectl(&["--kubeconfig", kubeconfig, "create", "--validate=false", "-o", "name", "-f", &file])
}

/// A host joins what kubeadm made, and runs its kube-proxy. There a node may renew by itself, but not a Billet one,
/// so revocation holds.
pub fn kubeadm(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::with(kit, lab, &Plan { flavour: Flavour::Kubeadm, ..Plan::IPV4 })?;
    let cluster = Source::parse("derived", site.config.as_bytes())?.config().cluster.clone();
    assert_eq!(
        (cluster.kube_proxy, cluster.cni, cluster.pod_cidrs[0].to_string()),
        (Some(false), Cni::Builtin, Plan::IPV4.pods.into())
    );
    push_kube_proxy(&site)?;
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.run(&pods::probe("probe"))?;
    site.serves("probe", "web", 80)?;
    assert_eq!(
        (site.pids("probe", "/usr/bin/kube-proxy")?.len(), site.pids("probe", "/usr/local/bin/kube-proxy")?.len()),
        (0, 1)
    );
    host.untroubled()?;

    // kubeadm's own node has its request signed.
    let request =
        ask_for_renewal(&site, "control", &lab.path("kubeadm/etc/kubernetes/kubelet.conf").display().to_string())?;
    wait_for("the cluster's own approver", 60, || {
        Ok(site.kubectl(&["get", request.trim(), "-o", "jsonpath={.status.certificate}"])?.chars().next())
    })?;
    let pem = site.exec("probe", "cat /host/run/billet/pki/client.pem")?;
    let stolen = site.cluster.kubeconfig_with("stolen", &pem, ADDRESS)?;
    let denial = |outcome: Result<String>| outcome.err().map(|error| error.to_string()).unwrap_or_default();
    assert!(
        denial(ask_for_renewal(&site, &host.name, &stolen)).contains("gets certificates only through billet serve")
    );

    host.vm.forget();
    assert_eq!(site.billet(&["host", "revoke", &host.name])?, format!("{} revoked, and its Node deleted\n", host.name));
    host.vm.expect("an operator revoked this host; restarting")?;
    host.vm.expect("billet: phase identity")?;
    host.vm.forget();
    assert!(denial(ask_for_renewal(&site, &host.name, &stolen)).contains("only through billet serve"));
    let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": host.name } });
    assert!(denial(create_as(&site, &stolen, &node)).contains("is revoked"));
    host.vm.expect("billet: node-ip: ")?;
    assert_eq!((&site.hosts()?[0]["state"], site.get("node", &host.name)?), (&json!("rejected"), Value::Null));
    assert!(host.vm.find("billet: phase kubelet").is_none());

    // Nothing was wiped, so a second approval brings it back.
    site.billet(&["host", "approve", &host.name, "--fingerprint", &host.fingerprint])?;
    host.ready(&site).map(drop)
}

/// One authority vouches for servers and another for clients, as in k3s.
pub fn split(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::with(kit, lab, &Plan { flavour: Flavour::SplitAuthorities, ..Plan::IPV4 })?;
    let cluster = Source::parse("derived", site.config.as_bytes())?.config().cluster.clone();
    assert!(cluster.ca.context("there is no CA")? != cluster.client_ca.context("there is no client CA")?);
    site.name_only_the_server();
    let host = Host::join(&site, &site.machine(1, "")?)?;
    site.run(&pods::probe("probe"))?;
    site.serves("probe", "web", 80)?;
    host.untroubled()?;

    // Here the controller manager allocates, and is not seen to. What a Host says in vain is reported.
    let other = Simulated::new(&site, "other")?;
    output(&mut other.approval(&site, "--pod-cidr 10.244.200.0/24")?)?;
    site.apply(&other.node())?;
    // The allocator may skip a range, when it has tried to give the first Node two.
    let node = site.node_when("other", "to get a range", |node| node["spec"]["podCIDR"].is_string())?;
    let range = node["spec"]["podCIDR"].as_str().unwrap_or_default();
    site.warning("other", &format!("the pod ranges of the Node other are set to {range}, and cannot change"))?;
    let mut manager = pods::web("manager");
    manager["metadata"] =
        json!({ "name": "manager", "namespace": "kube-system", "labels": { "component": "kube-controller-manager" } });
    manager["spec"]["containers"][0]["args"] = json!(["--allocate-node-cidrs=true"]);
    site.apply(&manager)?;
    refused(
        &mut Simulated::new(&site, "third")?.approval(&site, "--pod-cidr 10.244.201.0/24")?,
        "--allocate-node-cidrs=false",
    )
}
