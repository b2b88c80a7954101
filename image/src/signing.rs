//! Makes signed artefacts of built ones. It needs only their folder and the keys, so it can run where the keys are.

use std::cell::RefCell;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::identity::record::NAMESPACE;
use billet_api::net::netboot::Files;
use billet_api::release::Release;
use billet_api::stored;
use billet_api::trust::policy::{self, Policy, Reference};
use billet_api::trust::{LOADER_FILE, ROTATION_FILE, SIGNER_FILE, SIGNING_FOLDER};
use serde_json::{Value, json};

use crate::artefacts::{Format, Out, Parts};
use crate::inputs::Inputs;
use crate::keys::Keys;
use crate::signer::Signing;
use crate::{initramfs, read_file, sbom, sha256, uki};

/// The TrustPolicy that lists the release.
pub const POLICY_FILE: &str = "trust.yaml";
/// Root may then neither change the kernel nor read its memory directly. Tracing goes on working.
const LOCKDOWN: &str = "lockdown=integrity";

fn notes(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<Vec<u8>> {
    initramfs::notes(files.into_iter().map(|(name, bytes)| (format!("{SIGNING_FOLDER}/{name}"), bytes)).collect())
}

/// Returns the formats that there are. With `enrols`, the images give their keys to firmware in setup mode. With
/// `former` keys, the release takes hosts from those to `keys`.
pub fn sign(
    inputs: &mut Inputs,
    image: &Path,
    keys: Keys,
    former: Option<Keys>,
    enrols: bool,
    out: &Path,
) -> Result<Vec<Format>> {
    let name = image.join("manifest.json").display().to_string();
    let mut manifest: Value = stored::read(&name, &read_file(Path::new(&name))?)?;
    ensure!(manifest["signer"].is_null(), "{} is signed already; sign what `billet image` built", image.display());
    ensure!(out.canonicalize().ok() != image.canonicalize().ok(), "--out must be another folder than the image's");
    let release: Release =
        serde_json::from_value(manifest["release"].clone()).with_context(|| format!("{name}: release"))?;
    let versions = release.versions().map_err(|cause| anyhow!("{name}: release.version: {cause}"))?;
    if manifest["configSha256"].is_null() {
        billet_files::note!("warning: this image has no built-in config, so under Secure Boot it will trust no server");
    }
    let has = |file: &str| !manifest["files"][file].is_null();
    let read = |file: &str| {
        let bytes = read_file(&image.join(file))?;
        let is_as_built = manifest["files"][file]["sha256"] == sha256(&bytes);
        ensure!(is_as_built, "{} is not the file that manifest.json lists", image.join(file).display());
        Ok(bytes)
    };
    let (arch, in_netboot) = (release.architecture, |file: &str| format!("{}/{file}", Format::Netboot.name()));
    let names = Files::of(arch);
    let mut formats = Vec::from_iter([Format::Disk, Format::Iso].into_iter().filter(|format| has(format.name())));
    formats.extend(has(&in_netboot(names.initramfs)).then_some(Format::Netboot));
    let of_netboot = |file: &str| if has(&in_netboot(file)) { read(&in_netboot(file)) } else { Ok(Vec::new()) };
    let ipxe = names.ipxe.iter().map(|file| of_netboot(file)).collect::<Result<Vec<Vec<u8>>>>()?;
    let (network, root, built) = (of_netboot(names.initramfs)?, read("root.erofs")?, read("billet.efi")?);
    let (stub, sections, agent) = (uki::stub(&built)?, uki::sections(&built)?, read("billet-agent")?);
    let section = |name: &str| sections.get(name).copied().with_context(|| format!("billet.efi has no {name}"));

    let tools = crate::keys::tools(inputs)?;
    let variables = if enrols { keys.variables.clone() } else { Vec::new() };
    let (signer, for_install) = (keys.signer.clone(), notes(variables.clone())?);
    let rotation = former.as_ref().map(|former| keys.rotation_from(former)).transpose()?;
    let signing = Signing { keys, former, tools, variables, for_install, predicted: RefCell::default() };
    let loader = signing.program(&read(LOADER_FILE)?)?;
    let mut common = vec![(SIGNER_FILE.into(), serde_json::to_vec(&signer)?), (LOADER_FILE.into(), loader.clone())];
    if let Some(rotation) = &rotation {
        common.push((ROTATION_FILE.into(), serde_json::to_vec(rotation)?));
    }
    let common = notes(common)?;
    let parts = Parts {
        root: &root,
        kernel: section(".linux")?,
        stub: &stub,
        boot_loader: &loader,
        arch,
        ipxe: &ipxe,
        disk_initramfs: [section(".initrd")?, &common].concat(),
        network_initramfs: [network, common].concat(),
        command_line: format!("{} {LOCKDOWN}", str::from_utf8(section(".cmdline")?)?),
        signing: Some(&signing),
    };
    let mut out = Out::open(out, arch)?;
    parts.write(&formats, inputs, &mut out)?;
    out.file("billet-agent", &agent, 0o755)?;
    if has(sbom::FILE) {
        out.file(sbom::FILE, &read(sbom::FILE)?, 0o644)?;
    }

    let (pcr11, release) = (signing.predicted.take(), versions.release.to_string());
    let word: String =
        release.to_lowercase().chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    // Another build of the same release must not take this one off the list.
    let metadata = json!({ "name": format!("release-{word}-{:.8}", pcr11[0].to_string()), "namespace": NAMESPACE });
    // Hosts go by the keys that they have when they fetch it.
    let taken_by = rotation.map_or(signer.clone(), |rotation| rotation.former);
    let mut authorities = signer.authorities;
    authorities.extend(taken_by.authorities.first().filter(|own| !authorities.contains(own)));
    let releases = vec![Reference { name: release, pcr11, authorities }];
    let spec = Policy { releases, ..Policy::default() };
    let object = json!({ "apiVersion": "billet.dev/v1", "kind": policy::KIND, "metadata": metadata, "spec": spec });
    out.file(POLICY_FILE, format!("{object:#}\n").as_bytes(), 0o644)?;
    manifest["signer"] = json!(taken_by.id());
    out.close(manifest).map(|()| formats)
}
