//! A real registry with a BusyBox image.

use std::process::Command;

use anyhow::{Context, Result};
use billet_image::inputs::Unpacked;
use billet_image::oci::{self, Entry, Image};
use billet_qemu::network::DOMAIN;
use billet_qemu::{Lab, Process, output, wait_for};
use serde_json::json;

const REGISTRY: &str = "http://127.0.0.1:5000/v2";

/// An HTTP client that ignores proxy settings, which mean nothing inside a lab.
pub fn http() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).timeout_global(Some(std::time::Duration::from_secs(30))).build().into()
}

/// BusyBox, with empty `folders` that tell one such image from another.
pub fn busybox(tools: &Unpacked, folders: &[&str]) -> Result<Image> {
    let program = tools.program("busybox", "busybox")?;
    let (busybox, commands) = (std::fs::read(&program)?, output(Command::new(&program).arg("--list"))?);
    let links = Vec::from_iter(commands.lines().filter(|name| *name != "busybox").map(|name| format!("bin/{name}")));
    let mut entries = vec![("bin", Entry::Folder), ("bin/busybox", Entry::Program(&busybox))];
    entries.extend(links.iter().map(|link| (link.as_str(), Entry::Link("busybox"))));
    entries.extend(folders.iter().map(|folder| (*folder, Entry::Folder)));
    Image::new(&entries, &["/bin/sh", "-c"], "0:0")
}

pub fn start(tools: &Unpacked, lab: &Lab) -> Result<Process> {
    let settings = json!({ "version": "0.1", "storage": { "filesystem": { "rootdirectory": "registry" } }, "http": { "addr": ":5000" } });
    let mut command = tools.command("docker-registry", "docker-registry")?;
    command.args(["serve", &lab.write("registry.json", settings.to_string())?]);
    let process = lab.spawn("registry", command)?;
    wait_for("the registry", 60, || process.check().map(|()| http().get(format!("{REGISTRY}/")).call().ok()))?;

    push("busybox", "1", &busybox(tools, &[])?)?;
    Ok(process)
}

pub fn push(name: &str, tag: &str, image: &Image) -> Result<()> {
    for blob in [&image.layer, &image.config] {
        let upload = http().post(format!("{REGISTRY}/{name}/blobs/uploads/")).send_empty()?;
        let location = upload.headers().get("location").context("the registry gave no location")?.to_str()?;
        http().put(format!("{location}&digest={}", oci::digest(blob))).send(&blob[..])?;
    }
    http()
        .put(format!("{REGISTRY}/{name}/manifests/{tag}"))
        .content_type(oci::MANIFEST_TYPE)
        .send(&image.manifest[..])?;
    Ok(())
}

/// The part of a site config that leads hosts to the registry, by a name that they must resolve.
pub fn config() -> String {
    format!("\n[registries.\"{DOMAIN}\"]\nmirrors = [\"http://registry.{DOMAIN}:5000\"]\n")
}
