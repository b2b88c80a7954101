//! What a control-plane image has beyond a worker's: five container images, that of `billet`, and four programs.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use billet_api::enrol::control_plane::{PROGRAMS, REGISTRY};
use serde_json::{Value, json};

use crate::container;
use crate::inputs::{Inputs, Unpacked};
use crate::oci::{Image, digest};

const INPUTS: [&str; 7] = ["coredns", "etcd", "etcdctl", "gcc-runtime", "kubernetes-node", "kubernetes-server", "libc"];
/// Each with its input.
const CONTAINED: [(&str, &str); 5] = [
    ("coredns", "coredns"),
    ("etcd", "etcd"),
    ("kube-apiserver", "kubernetes-server"),
    ("kube-controller-manager", "kubernetes-server"),
    ("kube-scheduler", "kubernetes-server"),
];

pub struct Additions {
    /// Paths in the root, with their sources.
    pub programs: Vec<(String, PathBuf)>,
    pub images: Vec<(String, Image)>,
}

pub fn tools(inputs: &mut Inputs) -> Result<Unpacked> {
    let (node, server) = (&inputs.pin("kubernetes-node")?.version, &inputs.pin("kubernetes-server")?.version);
    ensure!(node == server, "a control plane needs one Kubernetes, but kubeadm is {node} and the servers {server}");
    inputs.tools(&INPUTS.map(String::from))
}

pub fn gather(inputs: &mut Inputs, billet: &Path) -> Result<Additions> {
    let tools = tools(inputs)?;
    container::check_billet(&tools, billet)?;
    let mut contained = vec![("billet", billet.to_owned())];
    for (name, input) in CONTAINED {
        contained.push((name, tools.checked_program(input, name)?));
    }
    let mut images = Vec::new();
    for (name, program) in contained {
        let image = container::bundle(&tools, &[(format!("bin/{name}"), program)], &[], &[name], "0:0")?;
        images.push((format!("{REGISTRY}/{name}:built-in"), compress(image)?));
    }
    let programs = [
        ("billet", billet.to_owned()),
        ("etcdctl", tools.checked_program("etcdctl", "etcdctl")?),
        ("etcdutl", tools.checked_program("etcd", "etcdutl")?),
        ("kubeadm", tools.checked_program("kubernetes-node", "kubeadm")?),
    ];
    Ok(Additions { programs: programs.map(|(name, from)| (format!("{PROGRAMS}/{name}"), from)).into(), images })
}

/// The names of the inputs, for the manifest.
pub fn inputs() -> impl Iterator<Item = &'static str> {
    INPUTS.into_iter()
}

fn compress(image: Image) -> Result<Image> {
    let (layer, mut manifest) =
        (zstd::encode_all(&image.layer[..], 6)?, serde_json::from_slice::<Value>(&image.manifest)?);
    let media_type = "application/vnd.oci.image.layer.v1.tar+zstd";
    manifest["layers"] = json!([{ "mediaType": media_type, "digest": digest(&layer), "size": layer.len() }]);
    Ok(Image { manifest: serde_json::to_vec(&manifest)?, layer, ..image })
}
