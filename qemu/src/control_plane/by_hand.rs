//! The certificates and arguments of a control plane that the lab sets up itself.

use std::sync::Arc;

use anyhow::Result;

use super::{BALANCER, Flavour, KOPS_CLUSTER, Layout};
use crate::Lab;
use crate::network::{IPV4, IPV6};
use crate::pki::Authority;

/// Changes take effect at the next start of the control plane.
pub struct Authorities {
    /// All that are trusted, the one that signs first.
    pub trusted: Vec<Arc<Authority>>,
    /// Signs client certificates in their place, if there is one.
    clients: Option<Arc<Authority>>,
}

impl Authorities {
    pub(super) fn new(lab: &Lab, flavour: Flavour) -> Result<Self> {
        let accounts = rcgen::KeyPair::generate()?;
        lab.write("accounts.key", accounts.serialize_pem())?;
        lab.write("accounts.pub", accounts.public_key_pem())?;
        let first = if flavour == Flavour::Kops { Authority::rsa()? } else { Authority::new()? };
        let clients = (flavour == Flavour::SplitAuthorities).then(Authority::new).transpose()?;
        Ok(Self { trusted: vec![first.into()], clients: clients.map(Arc::new) })
    }

    pub(super) fn for_clients(&self) -> &Authority {
        self.clients.as_ref().unwrap_or(&self.trusted[0])
    }

    pub(super) fn write(&self, lab: &Lab, flavour: Flavour) -> Result<()> {
        let bundle: String = self.trusted.iter().map(|authority| authority.certificate()).collect();
        lab.write("clients.crt", self.clients.as_ref().map_or(bundle.clone(), |own| own.certificate()))?;
        lab.write("ca.crt", bundle)?;
        for (name, signer) in [("server", &*self.trusted[0]), ("client", self.for_clients())] {
            lab.write(&format!("{name}-signer.crt"), signer.certificate())?;
            lab.write(&format!("{name}-signer.key"), signer.key())?;
        }
        let (ipv4, ipv6, internal) = (IPV4.to_string(), IPV6.to_string(), format!("api.internal.{KOPS_CLUSTER}"));
        let mut names =
            vec![&ipv4, &ipv6, BALANCER, "127.0.0.1", "10.96.0.1", "fd00:10:96::1", "kubernetes.default.svc"];
        names.extend((flavour == Flavour::Kops).then_some(&*internal));
        lab.write("api.pem", self.trusted[0].issue("kube-apiserver", "none", &names)?)?;
        lab.write("api-client.pem", self.for_clients().issue("kube-apiserver", "system:masters", &[])?).map(drop)
    }
}

/// For the API server, the controller manager and the scheduler: Node and RBAC authorisation, and NodeRestriction.
pub(super) fn arguments(layout: &Layout, kubeconfig: &str) -> [Vec<String>; 3] {
    let Layout { pods, services, flavour } = *layout;
    // The API server's own address must be of the primary service family.
    let is_ipv6 = services.split(',').next().is_some_and(|range| range.contains(':'));
    let mut api_server = format!(
        "--etcd-servers=http://127.0.0.1:2379 --advertise-address={} --secure-port={} \
         --service-cluster-ip-range={services} --authorization-mode=Node,RBAC \
         --enable-admission-plugins=NodeRestriction --allow-privileged --client-ca-file=clients.crt \
         --tls-cert-file=api.pem --tls-private-key-file=api.pem --kubelet-client-certificate=api-client.pem \
         --kubelet-client-key=api-client.pem --kubelet-preferred-address-types=InternalIP \
         --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=accounts.pub \
         --service-account-signing-key-file=accounts.key",
        if is_ipv6 { IPV6.to_string() } else { IPV4.to_string() },
        layout.address().port(),
    );
    if flavour != Flavour::Kops {
        api_server += " --kubelet-certificate-authority=ca.crt";
    }
    let mut manager = format!(
        "--service-cluster-ip-range={services} --root-ca-file=ca.crt --service-account-private-key-file=accounts.key \
         --flex-volume-plugin-dir=flex"
    );
    for (signer, files) in [("kubelet-serving", "server"), ("kubelet-client", "client")] {
        manager += &format!(" --cluster-signing-{signer}-cert-file={files}-signer.crt");
        manager += &format!(" --cluster-signing-{signer}-key-file={files}-signer.key");
    }
    if !pods.is_empty() {
        manager += &format!(" --allocate-node-cidrs --cluster-cidr={pods}");
    }
    let words = |text: &str| text.split(' ').map(String::from).collect::<Vec<String>>();
    let common = [vec![format!("--kubeconfig={kubeconfig}")], words("--leader-elect=false --secure-port=0")].concat();
    [words(&api_server), [common.clone(), words(&manager)].concat(), common]
}
