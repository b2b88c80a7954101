//! One-layer container images in the OCI format.

use anyhow::Result;
use billet_api::arch::Arch;
use serde_json::{Value, json};

use crate::sha256;

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

pub enum Entry<'a> {
    Folder,
    Program(&'a [u8]),
    Link(&'a str),
}

pub struct Image {
    pub manifest: Vec<u8>,
    pub config: Vec<u8>,
    /// An uncompressed tar archive.
    pub layer: Vec<u8>,
}

/// The name by which manifests and registries know a blob.
pub fn digest(blob: &[u8]) -> String {
    format!("sha256:{}", sha256(blob))
}

fn descriptor(media_type: &str, blob: &[u8]) -> Value {
    json!({ "mediaType": media_type, "digest": digest(blob), "size": blob.len() })
}

impl Image {
    /// For this machine.
    pub fn new(entries: &[(&str, Entry)], entrypoint: &[&str], user: &str) -> Result<Self> {
        Self::for_arch(Arch::OWN, entries, entrypoint, user)
    }

    pub fn for_arch(arch: Arch, entries: &[(&str, Entry)], entrypoint: &[&str], user: &str) -> Result<Self> {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, entry) in entries {
            let mut header = tar::Header::new_gnu();
            let (kind, bytes) = match entry {
                Entry::Folder => (tar::EntryType::Directory, &[][..]),
                Entry::Program(bytes) => (tar::EntryType::Regular, *bytes),
                Entry::Link(target) => {
                    header.set_link_name(target)?;
                    (tar::EntryType::Symlink, &[][..])
                }
            };
            header.set_entry_type(kind);
            header.set_mode(0o755);
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, path, bytes)?;
        }
        let layer = archive.into_inner()?;
        let config = serde_json::to_vec(&json!({
            "architecture": arch,
            "os": "linux",
            "config": { "Entrypoint": entrypoint, "User": user, "Env": ["PATH=/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [digest(&layer)] },
        }))?;
        let manifest = serde_json::to_vec(&json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": [descriptor("application/vnd.oci.image.layer.v1.tar", &layer)],
        }))?;
        Ok(Self { manifest, config, layer })
    }

    /// The files of an OCI image layout.
    pub fn layout(&self) -> Vec<(String, Vec<u8>)> {
        let index = json!({ "schemaVersion": 2, "manifests": [descriptor(MANIFEST_TYPE, &self.manifest)] });
        let mut files = vec![
            ("oci-layout".into(), json!({ "imageLayoutVersion": "1.0.0" }).to_string().into_bytes()),
            ("index.json".into(), index.to_string().into_bytes()),
        ];
        let blobs = [&self.manifest, &self.config, &self.layer];
        files.extend(blobs.map(|blob| (format!("blobs/sha256/{}", sha256(blob)), blob.clone())));
        files
    }
}
