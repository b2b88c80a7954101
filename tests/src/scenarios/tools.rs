//! The builder's and the lab's own promises.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Barrier;

use anyhow::{Result, bail};
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, network, output, system_command, wait_for};
use serde_json::Value;

use crate::bench::{self, builds};
use crate::support::Kit;

/// The artefacts are within their budgets, match their checksums, and have a valid bill of materials.
pub fn image(kit: &Kit, lab: &Lab) -> Result<()> {
    let config = lab.write("site.toml", "version = 1\nnode.name = 'a'\n")?;
    let sums = |folder: &str, arguments: &[&str]| {
        output(kit.build_command(&lab.path(folder)).args(arguments))?;
        anyhow::Ok(std::fs::read_to_string(lab.path(folder).join("SHA256SUMS"))?)
    };
    let (plain, configured) = (sums("a", &[])?, sums("b", &["--config", &config])?);
    let shared = plain.lines().filter(|line| configured.contains(line)).map(|line| &line[66..]);
    assert_eq!(
        shared.filter(|name| !name.starts_with("netboot/")).collect::<Vec<&str>>(),
        ["boot-loader.efi", "root.erofs", "billet-agent", "sbom.spdx.json"]
    );
    output(system_command("sha256sum", "coreutils")?.args(["--check", "SHA256SUMS"]).current_dir(lab.path("b")))?;

    sums("virtual", &["--drivers=virtual", "--format=disk"])?;
    bench::within_budgets(&builds::sizes(&lab.path("a"), &lab.path("virtual"))?)?;

    let licences = |folder: &str| -> Result<BTreeMap<String, String>> {
        let path = lab.path(folder).join("sbom.spdx.json");
        output(Command::new(kit.target.join("spdx-tools/bin/pyspdxtools")).arg("--infile").arg(&path))?;
        let sbom: Value = serde_json::from_slice(&std::fs::read(path)?)?;
        let all = sbom["packages"].as_array().into_iter().flatten().filter(|one| one["name"] != "billet-image");
        let entry = |one: &Value| {
            assert!(one["sourceInfo"].is_string() && one["licenseDeclared"] != "NOASSERTION", "{}", one["name"]);
            (one["name"].as_str().unwrap_or_default().into(), one["licenseDeclared"].to_string())
        };
        Ok(all.map(entry).collect())
    };
    let (all, for_vms) = (licences("a")?, licences("virtual")?);
    assert!(all["kubernetes-node"].contains("Apache-2.0") && all["iptables"].contains("GPL-2.0-only"));
    let listed = ["libc6", "ring", "firmware-bnx2", "erofs-utils"];
    assert_eq!(listed.map(|name| all.contains_key(name)), [true, true, true, false]);
    assert_eq!(listed.map(|name| for_vms.contains_key(name)), [true, true, false, false]);
    Ok(())
}

/// How many processes have their working folder below this one.
pub fn processes_in(folder: &Path) -> Result<usize> {
    let folders = std::fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.path().join("cwd").read_link().ok());
    Ok(folders.filter(|found| found.starts_with(folder)).count())
}

/// Two labs share addresses without meeting, and neither success, failure nor Ctrl-C leaves anything running. A kernel
/// panic fails a story that has passed.
pub fn labs(kit: &Kit, lab: &Lab) -> Result<()> {
    let (parent, both_up) = (lab.path("labs"), Barrier::new(2));
    let story = |name: &str| {
        Lab::run(&parent, name, |lab| {
            let up = network::create_bridge()
                .and_then(|()| Ok((network::dnsmasq(lab, &[])?, TcpListener::bind((network::IPV4, 80))?)));
            both_up.wait();
            let _running = up?;
            lab.write("disk.img", "")?;
            if name == "bad" { bail!("as planned") } else { Ok(()) }
        })
    };
    let (good, bad) = std::thread::scope(|scope| {
        let (good, bad) = (scope.spawn(|| story("good")), story("bad"));
        (good.join().expect("a lab catches its own panics"), bad)
    });
    good?;
    assert!(bad.is_err_and(|error| error.to_string().starts_with("as planned")));
    let kept: Vec<_> =
        std::fs::read_dir(&parent)?.flatten().flat_map(|lab| lab.path().read_dir()).flatten().flatten().collect();
    assert_eq!(kept.iter().map(|file| file.file_name()).collect::<Vec<_>>(), ["dnsmasq.log"]);
    assert_eq!(processes_in(&parent)?, 0);

    let panicked = Lab::run(&parent, "panic", |lab| {
        network::create_bridge()?;
        output(&mut kit.image_command(&lab.path("image")))?;
        let mut machine = Machine::flashed(lab, 1, &lab.path("image/billet.img"))?;
        machine.kernel_arguments("rdinit=/nothing");
        machine.start(lab)?.expect("Kernel panic").map(drop)
    });
    assert!(panicked.is_err_and(|error| error.to_string().starts_with("the console of vm1 says")));

    let parent = lab.path("interrupted");
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["demo", "--exit"]).env("BILLET_LABS", &parent).env("BILLET_CACHE", &kit.cache);
    let mut demo = command.stdout(Stdio::null()).process_group(0).spawn()?;
    let started = wait_for("the demo's control plane", 120, || Ok((processes_in(&parent)? >= 4).then_some(())));
    // Ctrl-C goes to the whole foreground group.
    nix::sys::signal::killpg(nix::unistd::Pid::from_raw(demo.id().try_into()?), nix::sys::signal::Signal::SIGINT)?;
    assert_eq!((demo.wait()?.code(), started?), (Some(130), ()));
    assert_eq!((processes_in(&parent)?, std::fs::read_dir(&parent)?.count()), (0, 0));
    Ok(())
}
