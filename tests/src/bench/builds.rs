//! Sizes, and the time that builds take beside mmdebstrap's.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, network, output};
use serde_json::Value;

use super::report::Runs;
use super::{Measure, measure, stock, target};
use crate::support::{Host, Kit};

/// In MB.
pub fn image_size(folder: &Path) -> Result<f64> {
    Ok((folder.join("billet.efi").metadata()?.len() + folder.join("root.erofs").metadata()?.len()) as f64 / 1e6)
}

/// Of a default image, and of one for virtual machines.
pub fn sizes(default: &Path, for_vms: &Path) -> Result<Vec<Measure>> {
    let manifest: Value = serde_json::from_slice(&fs::read(default.join("manifest.json"))?)?;
    let executables = manifest["executables"].as_array().context("the manifest lists no executables")?;
    let is_plugin = |path: &&Value| path.as_str().is_some_and(|path| path.starts_with("opt/cni/"));
    // The pause program and the agent count too, though one is in a container image and the other in the UKI.
    let count = executables.iter().filter(|path| !is_plugin(path)).count() + 2;
    Ok(vec![
        measure("image_size", image_size(default)?, "MB", Some(118.0)),
        measure("virtual_image_size", image_size(for_vms)?, "MB", Some(82.0)),
        measure("agent_size", default.join("billet-agent").metadata()?.len() as f64 / 1e6, "MB", Some(7.6)),
        measure("executables", count as f64, "count", Some(18.0)),
    ])
}

/// Of an image for one of the lab's VMs, by the record that it gives.
pub fn tailored(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    network::create_bridge()?;
    let _dnsmasq = network::dnsmasq(lab, &[network::DHCP4])?;
    output(&mut kit.image_command(&lab.path("default")))?;
    let host = Host::boot(lab, &Machine::flashed(lab, 1, &lab.path("default/billet.img"))?)?;
    let record = lab.write("host.yaml", host.record_with_hardware()?.to_yaml())?;
    drop(host);
    let config = lab.write("site.toml", "version = 1\ncluster = { cni = 'none', kube_proxy = false }")?;
    output(kit.image_command(&lab.path("tailored")).args(["--for", &record]))?;
    output(kit.image_command(&lab.path("bare")).args(["--for", &record, "--config", &config]))?;
    Ok(vec![
        measure("tailored_image_size", image_size(&lab.path("tailored"))?, "MB", Some(80.0)),
        measure("tailored_without_proxy", image_size(&lab.path("bare"))?, "MB", Some(68.0)),
    ])
}

/// A new build moves addresses all through a program. This one stands in for that, and is never run.
fn changed_agent(mask: u8) -> Result<Vec<u8>> {
    let mut agent = fs::read(std::env::var("BILLET_AGENT")?)?;
    let body = 4096..agent.len() - 8192;
    agent[body].iter_mut().step_by(1024).for_each(|byte| *byte ^= mask);
    Ok(agent)
}

/// Billet's builds neither download nor compile. mmdebstrap needs the network, so this runs in no lab.
pub fn run(kit: &Kit, scratch: &Path, rounds: u8) -> Result<Vec<Measure>> {
    let [cache, out, for_vms, config, agent, tree] =
        ["cache", "image", "virtual", "site.toml", "agent", "tree"].map(|name| scratch.join(name));
    fs::create_dir(&cache)?;
    for folder in ["downloads", "successors"] {
        std::os::unix::fs::symlink(kit.cache.join(folder), cache.join(folder))?;
    }
    let build = |arguments: &[(&str, &Path)]| -> Result<Duration> {
        let (start, mut billet) = (Instant::now(), kit.build_command(&out));
        for (flag, path) in arguments.iter().chain(&[("--cache", &*cache)]) {
            billet.arg(flag).arg(path);
        }
        output(&mut billet).map(|_| start.elapsed())
    };
    let cold = build(&[])?.as_secs_f64();
    output(kit.image_command(&for_vms).arg("--drivers=virtual"))?;
    let mut measures = sizes(&out, &for_vms)?;
    fs::write(&config, "version = 1\nnode.name = 'changed'\n")?;
    let again = build(&[("--config", &config)])?.as_secs_f64();

    let [mut ours, mut theirs]: [Runs; 2] = Default::default();
    for round in 1..=rounds {
        fs::write(&agent, changed_agent(round)?)?;
        ours.add_time(build(&[("--agent", &agent)])?);
        let start = Instant::now();
        stock::bootstrap(&tree)?;
        theirs.add_time(start.elapsed());
        fs::remove_dir_all(&tree)?;
    }
    measures.extend([
        measure("cold_build", cold, "s", None),
        measure("config_rebuild", again, "s", None),
        measure("config_rebuild_share", again / cold, "ratio", Some(0.1)),
        ours.measure("agent_rebuild", "s", None),
        theirs.measure("stock_build", "s", None),
        target("agent_rebuild_to_stock", ours.median() / theirs.median(), "ratio", 0.5),
    ]);
    Ok(measures)
}
