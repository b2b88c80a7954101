//! Container images that are built in. They lie behind the root's file system, under the same verity tree.
//!
//! So a change to them compresses nothing again, and a host reads them where they are.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use billet_api::config::Registry;
use billet_api::release::{DEFAULT_REGISTRY, Extent, Preload};
use serde_json::{Value, json};

use crate::oci::{Image, MANIFEST_TYPE, digest};

/// More than a root partition holds.
const MAX_ARCHIVE: u64 = 1 << 30;
/// An index may hold an index, which holds manifests.
const MAX_DEPTH: usize = 3;

/// `[NAME=]FILE`: an archive from `docker save`, `podman save`, `skopeo copy` or `ctr images export`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Archive {
    name: Option<String>,
    path: PathBuf,
}

impl FromStr for Archive {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.split_once('=').filter(|_| !Path::new(text).exists()) {
            Some((name, path)) => Self { name: Some(full_name(name)?), path: path.into() },
            None => Self { name: None, path: text.into() },
        })
    }
}

/// `REGISTRY/REPOSITORY:TAG`, filled in as container runtimes do.
fn full_name(name: &str) -> Result<String, String> {
    let (registry, rest) = match name.split_once('/') {
        Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (first, rest),
        _ => (DEFAULT_REGISTRY.0, name),
    };
    // A pod that names a digest finds the image by it, whatever its tag.
    let rest = rest.split('@').next().unwrap_or_default();
    let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
    let is_plain =
        |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if !repository.split('/').chain([tag]).all(is_plain) || registry == "*" {
        return Err(format!("{name:?} is not the name of an image"));
    }
    let library = if registry == DEFAULT_REGISTRY.0 && !repository.contains('/') { "library/" } else { "" };
    Ok(format!("{}/{library}{repository}:{tag}", registry.parse::<Registry>()?))
}

type Files = BTreeMap<String, Vec<u8>>;

struct Packer<'a> {
    root: &'a mut Vec<u8>,
    list: Preload,
}

/// Appends the images and their list to the root's data, and returns where the list is.
pub fn append(root: &mut Vec<u8>, archives: &[Archive], built: &[(String, Image)]) -> Result<(Extent, Preload)> {
    let mut packer = Packer { root, list: Preload::default() };
    for (name, image) in built {
        packer.add(&image.layout().into_iter().collect(), Some(name))?;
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

    fn add(&mut self, files: &Files, given: Option<&String>) -> Result<()> {
        let parse = |name: &str| {
            files.get(name).map(|json| serde_json::from_slice::<Value>(json).context(name.to_owned())).transpose()
        };
        let mut images: Vec<(Option<String>, String)> = Vec::new();
        match (parse("index.json")?, parse("manifest.json")?) {
            (Some(index), _) => {
                for entry in items(&index["manifests"]) {
                    let annotation = |key: &str| entry["annotations"][key].as_str();
                    // The standard annotation may be a whole name, or only a tag.
                    let standard =
                        annotation("org.opencontainers.image.ref.name").filter(|name| name.contains(['/', ':']));
                    images.push((
                        annotation("io.containerd.image.name").or(standard).map(String::from),
                        self.manifest(files, entry, 1)?,
                    ));
                }
            }
            (None, Some(list)) => {
                for image in items(&list) {
                    let (digest, names) =
                        (self.convert(files, image)?, items(&image["RepoTags"]).filter_map(Value::as_str));
                    let names: Vec<Option<String>> = names.map(|name| Some(name.into())).collect();
                    images.extend(
                        if names.is_empty() { vec![None] } else { names }
                            .into_iter()
                            .map(|name| (name, digest.clone())),
                    );
                }
            }
            (None, None) => bail!("this is no image archive: it has neither index.json nor manifest.json"),
        }
        ensure!(!images.is_empty(), "it holds no image");
        for (name, digest) in images {
            let name = given.cloned().or(name).context("its image has no name; give one with --preload NAME=FILE")?;
            let name = full_name(&name).map_err(anyhow::Error::msg)?;
            let other = self.list.images.insert(name.clone(), digest.clone());
            ensure!(other.is_none_or(|other| other == digest), "two different images are called {name}");
        }
        Ok(())
    }

    fn take<'f>(&mut self, files: &'f Files, descriptor: &Value) -> Result<(&'f [u8], String)> {
        let wanted = descriptor["digest"].as_str().context("a descriptor has no digest")?;
        let bytes =
            files.get(&format!("blobs/{}", wanted.replace(':', "/"))).with_context(|| format!("it lacks {wanted}"))?;
        ensure!(self.blob(bytes) == wanted, "{wanted} is damaged");
        Ok((bytes, wanted.into()))
    }

    /// Adds a manifest and all that it names. Of an index, only the parts for this platform are needed.
    fn manifest(&mut self, files: &Files, descriptor: &Value, depth: usize) -> Result<String> {
        ensure!(depth <= MAX_DEPTH, "its indexes are nested more than {MAX_DEPTH} deep");
        let (bytes, digest) = self.take(files, descriptor)?;
        let media_type = descriptor["mediaType"].as_str().unwrap_or(MANIFEST_TYPE);
        if self.list.media_types.insert(digest.clone(), media_type.into()).is_some() {
            return Ok(digest);
        }
        let manifest: Value = serde_json::from_slice(bytes).with_context(|| digest.clone())?;
        if manifest["manifests"].is_array() {
            let ours: Vec<&Value> =
                items(&manifest["manifests"]).filter(|entry| is_for_us(&entry["platform"])).collect();
            ensure!(!ours.is_empty(), "it has no image for linux/amd64");
            ours.into_iter().try_for_each(|entry| self.manifest(files, entry, depth + 1).map(drop))?;
        } else {
            check_platform(self.take(files, &manifest["config"])?.0)?;
            items(&manifest["layers"]).try_for_each(|layer| self.take(files, layer).map(drop))?;
        }
        Ok(digest)
    }

    /// Makes a manifest for an image in Docker's older format, which has none.
    fn convert(&mut self, files: &Files, image: &Value) -> Result<String> {
        let file =
            |path: &Value| path.as_str().and_then(|path| files.get(path)).with_context(|| format!("it lacks {path}"));
        let mut describe = |media_type: &str, bytes: &[u8]| json!({ "mediaType": media_type, "digest": self.blob(bytes), "size": bytes.len() });
        check_platform(file(&image["Config"])?)?;
        let config = describe("application/vnd.oci.image.config.v1+json", file(&image["Config"])?);
        let mut layers = Vec::new();
        for path in items(&image["Layers"]) {
            let packing = if file(path)?.starts_with(&[0x1f, 0x8b]) { "+gzip" } else { "" };
            layers.push(describe(&format!("application/vnd.oci.image.layer.v1.tar{packing}"), file(path)?));
        }
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": layers });
        let digest = self.blob(manifest.to_string().as_bytes());
        self.list.media_types.insert(digest.clone(), MANIFEST_TYPE.into());
        Ok(digest)
    }
}

fn is_for_us(platform: &Value) -> bool {
    platform.is_null() || (platform["os"] == "linux" && platform["architecture"] == "amd64")
}

fn check_platform(config: &[u8]) -> Result<()> {
    let config: Value = serde_json::from_slice(config).context("the image's config")?;
    ensure!(is_for_us(&config), "its image is for {}/{}, not linux/amd64", config["os"], config["architecture"]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::Entry;

    fn pack(files: &[(String, Vec<u8>)], prefix: &str) -> Result<(Vec<u8>, Preload), String> {
        let mut archive = tar::Builder::new(tempfile::NamedTempFile::new().unwrap());
        for (path, bytes) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, path, &bytes[..]).unwrap();
        }
        let (file, mut root) = (archive.into_inner().unwrap(), vec![7; 5]);
        let archives = [format!("{prefix}{}", file.path().display()).parse()?];
        let (_, list) = append(&mut root, &archives, &[]).map_err(|error| format!("{error:#}"))?;
        Ok((root, list))
    }

    fn image() -> Image {
        Image::new(&[("app", Entry::Program(b"x"))], &["/app"], "0").unwrap()
    }

    #[test]
    fn names_are_completed_as_runtimes_do() {
        let hub = DEFAULT_REGISTRY.0;
        for (name, full) in [
            ("app", format!("{hub}/library/app:latest")),
            ("team/app:1", format!("{hub}/team/app:1")),
            ("Images.test:5000/a/b:1@sha256:00", "images.test:5000/a/b:1".into()),
        ] {
            assert_eq!(full_name(name), Ok(full));
        }
        assert!(["", "a b", "../a", "a.test/", "a:"].iter().all(|name| full_name(name).is_err()));
    }

    #[test]
    fn both_kinds_of_archive_give_the_same_image() {
        let image = image();
        let list = json!([{ "Config": "c.json", "RepoTags": ["a.test/app:1"], "Layers": ["l/layer.tar"] }]).to_string();
        let older = [
            ("manifest.json", list.into_bytes()),
            ("c.json", image.config.clone()),
            ("l/layer.tar", image.layer.clone()),
        ];
        for (root, list) in
            [pack(&image.layout(), "a.test/app:1="), pack(&older.map(|(path, bytes)| (path.into(), bytes)), "")]
                .map(Result::unwrap)
        {
            assert_eq!(list.images["a.test/app:1"], digest(&image.manifest));
            let Extent { offset, size } = list.blobs[&digest(&image.layer)];
            assert_eq!(root[usize::try_from(offset).unwrap()..][..usize::try_from(size).unwrap()], image.layer);
        }
    }

    #[test]
    fn an_archive_that_could_not_run_is_refused() {
        let (whole, mut damaged) = (image().layout(), image().layout());
        damaged[4].1[0] ^= 1;
        let foreign = [("manifest.json", r#"[{"Config": "c"}]"#), ("c", r#"{"os": "linux", "architecture": "arm64"}"#)];
        for (files, prefix, cause) in [
            (&whole[..], "", "has no name"),
            (&whole[..4], "a=", "it lacks sha256:"),
            (&damaged, "a=", "is damaged"),
            (&whole[..1], "a=", "neither index.json nor manifest.json"),
            (&foreign.map(|(path, text)| (path.into(), text.into())), "a=", "not linux/amd64"),
        ] {
            assert!(pack(files, prefix).unwrap_err().contains(cause), "{cause}");
        }
    }
}
