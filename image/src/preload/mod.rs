//! Container images that are built in. They lie behind the root's file system, under the same verity tree.
//!
//! So a change to them compresses nothing again, and a host reads them where they are.

mod name;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use billet_api::arch::Arch;
use billet_api::release::{Extent, Preload};
use billet_api::text;
use billet_files::note;
use serde_json::{Value, json};

use self::name::Name;
use crate::oci::{Image, MANIFEST_TYPE, digest};

/// More than a root partition holds.
const MAX_ARCHIVE: u64 = 1 << 30;
/// An index may hold an index, which holds manifests.
const MAX_DEPTH: usize = 3;
const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const CONFIG_TYPES: [&str; 2] =
    ["application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"];
/// The tag that crane writes when it saves an image by its digest, in a format that cannot keep that.
const LOST_DIGEST: &str = ":i-was-a-digest";

/// `[NAME=]FILE`: an archive from `docker save`, `podman save`, `skopeo copy` or `ctr images export`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Archive {
    name: Option<Name>,
    path: PathBuf,
}

impl FromStr for Archive {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.split_once('=').filter(|_| !Path::new(text).exists()) {
            Some((name, path)) => Self { name: Some(name.parse()?), path: path.into() },
            None => Self { name: None, path: text.into() },
        })
    }
}

type Files = BTreeMap<String, Vec<u8>>;

struct Packer<'a> {
    root: &'a mut Vec<u8>,
    arch: Arch,
    list: Preload,
}

/// Appends the images and their list to the root's data, and returns where the list is.
pub fn append(
    root: &mut Vec<u8>,
    arch: Arch,
    archives: &[Archive],
    built: &[(String, Image)],
) -> Result<(Extent, Preload)> {
    let mut packer = Packer { root, arch, list: Preload::default() };
    for (name, image) in built {
        packer.add(&image.layout().into_iter().collect(), Some(&name.parse().map_err(anyhow::Error::msg)?))?;
    }
    for archive in archives {
        read(archive)
            .and_then(|files| packer.add(&files, archive.name.as_ref()))
            .with_context(|| archive.path.display().to_string())?;
    }
    Ok((packer.place(&serde_json::to_vec(&packer.list)?), packer.list))
}

fn read(archive: &Archive) -> Result<Files> {
    let mut file = BufReader::new(File::open(&archive.path)?);
    let plain: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(file)),
        [0x28, 0xb5, ..] => Box::new(zstd::Decoder::new(file)?),
        _ => Box::new(file),
    };
    let (mut files, mut links, mut total) = (Files::new(), Vec::new(), 0_u64);
    for entry in tar::Archive::new(plain).entries()? {
        let mut entry = entry.ok().context("this is not a tar archive, or it is cut short")?;
        let path = entry.path()?.to_string_lossy().trim_start_matches("./").to_owned();
        total = total.saturating_add(entry.size().max(512));
        ensure!(total <= MAX_ARCHIVE, "it holds more than the limit of {} MiB", MAX_ARCHIVE >> 20);
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == entry.size(), "it is cut short in {path}");
        // Older archives link a layer that they have twice.
        links.extend(entry.link_name()?.map(|target| (path.clone(), target.to_string_lossy().replace("../", ""))));
        files.insert(path, bytes);
    }
    for (path, target) in links {
        let bytes = files.get(&target).cloned().unwrap_or_default();
        total += bytes.len() as u64;
        ensure!(total <= MAX_ARCHIVE, "it holds more than the limit of {} MiB", MAX_ARCHIVE >> 20);
        files.insert(path, bytes);
    }
    Ok(files)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Packer<'_> {
    fn place(&mut self, bytes: &[u8]) -> Extent {
        let extent = Extent { offset: self.root.len() as u64, size: bytes.len() as u64 };
        self.root.extend_from_slice(bytes);
        extent
    }

    fn blob(&mut self, bytes: &[u8]) -> String {
        let digest = digest(bytes);
        if !self.list.blobs.contains_key(&digest) {
            let extent = self.place(bytes);
            self.list.blobs.insert(digest.clone(), extent);
        }
        digest
    }

    fn add(&mut self, files: &Files, given: Option<&Name>) -> Result<()> {
        // A digest picks one manifest, whether or not the archive's index lists it.
        if let Some(name) = given
            && let Some(digest) = &name.digest
            && files.contains_key(&blob_path(digest))
        {
            return self.name(files, name, digest);
        }
        let images = self.images(files)?;
        for (own, digest) in &images {
            match (given, own) {
                (Some(name), _) => self.name(files, name, digest)?,
                (None, Some(own)) if own.ends_with(LOST_DIGEST) => {
                    bail!(
                        "its format has lost the image's digest; save it in the OCI layout, or use --preload NAME:TAG=FILE"
                    )
                }
                (None, Some(own)) => self.name(files, &own.parse().map_err(anyhow::Error::msg)?, digest)?,
                (None, None) => ensure!(
                    images.iter().any(|(name, other)| name.is_some() && other == digest),
                    "its image has no name; give one with --preload NAME=FILE"
                ),
            }
        }
        Ok(())
    }

    /// Lists the image with the manifest `found` under a name. A digest in the name must be one that a host can serve.
    fn name(&mut self, files: &Files, name: &Name, found: &str) -> Result<()> {
        let digest = match &name.digest {
            Some(wanted) if files.contains_key(&blob_path(wanted)) => {
                self.manifest(files, &json!({ "digest": wanted }), 1)?
            }
            Some(wanted) if wanted != found => bail!(
                "it lacks the manifest {wanted}, and its image is {found}; save the image so that it keeps its digest, \
                 as `skopeo copy --all --preserve-digests` does with `oci-archive:`"
            ),
            _ => found.into(),
        };
        let other = self.list.images.insert(name.to_string(), digest.clone());
        ensure!(other.is_none_or(|other| other == digest), "two different images are called {name}");
        Ok(())
    }

    /// Adds an archive's images, and returns their names and digests.
    fn images(&mut self, files: &Files) -> Result<Vec<(Option<String>, String)>> {
        let parse = |name: &str| match files.get(name) {
            Some(json) => serde_json::from_slice::<Value>(json).context(name.to_owned()),
            None => Ok(Value::Null),
        };
        let is_archive = files.contains_key("index.json") || files.contains_key("manifest.json");
        ensure!(is_archive, "this is no image archive: it has neither index.json nor manifest.json");
        let index = parse("index.json")?;
        let mut images = Vec::new();
        for entry in items(&index["manifests"]) {
            let digest = text::brief(entry["digest"].as_str().unwrap_or_default(), 80);
            if is_artifact(files, entry, 1) {
                note!("Passing over {digest}, which is a signature or the like, and no image");
            } else if !is_for(self.arch, &entry["platform"]) {
                note!("Passing over {digest}, which is not for linux/{}", self.arch);
            } else {
                images.push((name_in(entry), self.manifest(files, entry, 1)?));
            }
        }
        // Docker leaves the index empty when it saves an image that has no tag.
        if images.is_empty() {
            for image in items(&parse("manifest.json")?) {
                let digest = self.convert(files, image)?;
                let names: Vec<&str> = items(&image["RepoTags"]).filter_map(Value::as_str).collect();
                if names.is_empty() {
                    images.push((None, digest.clone()));
                }
                images.extend(names.into_iter().map(|name| (Some(name.into()), digest.clone())));
            }
        }
        ensure!(!images.is_empty(), "it holds no image for linux/{}", self.arch);
        Ok(images)
    }

    fn take<'f>(&mut self, files: &'f Files, descriptor: &Value) -> Result<(&'f [u8], String)> {
        let wanted = descriptor["digest"].as_str().context("a descriptor has no digest")?;
        let bytes = files.get(&blob_path(wanted)).with_context(|| format!("it lacks {wanted}"))?;
        ensure!(self.blob(bytes) == wanted, "{wanted} is damaged");
        Ok((bytes, wanted.into()))
    }

    /// Adds a manifest and all that it names. Of an index, only the parts for this platform are needed.
    fn manifest(&mut self, files: &Files, descriptor: &Value, depth: usize) -> Result<String> {
        ensure!(depth <= MAX_DEPTH, "its indexes are nested more than {MAX_DEPTH} deep");
        let (bytes, digest) = self.take(files, descriptor)?;
        let manifest: Value = serde_json::from_slice(bytes).with_context(|| format!("{digest} is no manifest"))?;
        let is_index = manifest["manifests"].is_array();
        ensure!(is_index || manifest["layers"].is_array(), "{digest} is no manifest; an image's id is not its digest");
        let stated = descriptor["mediaType"].as_str().or(manifest["mediaType"].as_str());
        let media_type = stated.unwrap_or(if is_index { INDEX_TYPE } else { MANIFEST_TYPE });
        if self.list.media_types.contains_key(&digest) {
            return Ok(digest);
        }
        self.list.media_types.insert(digest.clone(), media_type.into());
        if is_index {
            let lowest = if self.arch == Arch::Arm64 { "v8" } else { "v1" };
            let is_needed = |entry: &&Value| {
                // Docker saves only the level of the architecture that it pulled, and a host asks for the lowest.
                let is_higher = entry["platform"]["variant"].as_str().is_some_and(|level| level != lowest);
                let is_left_out = is_higher && blob(files, entry).is_none();
                is_for(self.arch, &entry["platform"]) && !is_left_out && !is_artifact(files, entry, depth + 1)
            };
            let ours: Vec<&Value> = items(&manifest["manifests"]).filter(is_needed).collect();
            ensure!(!ours.is_empty(), "it has no image for linux/{}", self.arch);
            ours.into_iter().try_for_each(|entry| self.manifest(files, entry, depth + 1).map(drop))?;
        } else {
            check_platform(self.arch, self.take(files, &manifest["config"])?.0)?;
            items(&manifest["layers"]).try_for_each(|layer| self.take(files, layer).map(drop))?;
        }
        Ok(digest)
    }

    /// Makes a manifest for an image in Docker's older format, which has none.
    fn convert(&mut self, files: &Files, image: &Value) -> Result<String> {
        let file =
            |path: &Value| path.as_str().and_then(|path| files.get(path)).with_context(|| format!("it lacks {path}"));
        check_platform(self.arch, file(&image["Config"])?)?;
        let mut describe = |media_type: &str, bytes: &[u8]| json!({ "mediaType": media_type, "digest": self.blob(bytes), "size": bytes.len() });
        let config = describe(CONFIG_TYPES[0], file(&image["Config"])?);
        let mut layers = Vec::new();
        for path in items(&image["Layers"]) {
            let packing = match file(path)?[..] {
                [0x1f, 0x8b, ..] => "+gzip",
                [0x28, 0xb5, 0x2f, 0xfd, ..] => "+zstd",
                _ => "",
            };
            layers.push(describe(&format!("application/vnd.oci.image.layer.v1.tar{packing}"), file(path)?));
        }
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": layers });
        let digest = self.blob(manifest.to_string().as_bytes());
        self.list.media_types.insert(digest.clone(), MANIFEST_TYPE.into());
        Ok(digest)
    }
}

fn blob_path(digest: &str) -> String {
    format!("blobs/{}", digest.replace(':', "/"))
}

fn blob<'f>(files: &'f Files, descriptor: &Value) -> Option<&'f Vec<u8>> {
    files.get(&blob_path(descriptor["digest"].as_str()?))
}

/// The name that an entry of an index gives its image.
fn name_in(entry: &Value) -> Option<String> {
    let annotation = |key: &str| entry["annotations"][key].as_str();
    // The standard annotation may be a whole name, or only a tag.
    let standard = annotation("org.opencontainers.image.ref.name").filter(|name| name.contains(['/', ':']));
    // containerd also lists an image under its id.
    annotation("io.containerd.image.name").or(standard).filter(|name| !name.starts_with("sha256:")).map(String::from)
}

/// Whether an entry of an index is a signature, an attestation or another thing that cannot be run.
fn is_artifact(files: &Files, entry: &Value, depth: usize) -> bool {
    let is_foreign = |kind: &Value| kind.as_str().is_some_and(|kind| !CONFIG_TYPES.contains(&kind));
    let refers = ["io.containerd.manifest.subject", "vnd.docker.reference.digest"];
    if is_foreign(&entry["artifactType"]) || refers.iter().any(|key| entry["annotations"][key].is_string()) {
        return true;
    }
    let manifest: Value = blob(files, entry).and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default();
    if let Some(entries) = manifest["manifests"].as_array() {
        return depth == 1 && entries.iter().all(|entry| is_artifact(files, entry, depth + 1));
    }
    // cosign's signatures have an image's config, but JSON for layers.
    let is_json = |layer: &Value| layer["mediaType"].as_str().is_some_and(|kind| kind.ends_with("json"));
    is_foreign(&manifest["artifactType"])
        || is_foreign(&manifest["config"]["mediaType"])
        || items(&manifest["layers"]).any(is_json)
}

fn is_for(arch: Arch, platform: &Value) -> bool {
    platform.is_null() || (platform["os"] == "linux" && platform["architecture"] == arch.name())
}

fn check_platform(arch: Arch, config: &[u8]) -> Result<()> {
    let config: Value = serde_json::from_slice(config).context("the image's config")?;
    ensure!(is_for(arch, &config), "its image is for {}/{}, not linux/{arch}", config["os"], config["architecture"]);
    Ok(())
}
