//! The builder's and the lab's own promises.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Barrier;

use anyhow::{Result, bail};
use billet_qemu::{Lab, network, output, system_command, wait_for};

use crate::bench::{AGENT_BUDGET, IMAGE_BUDGET};
use crate::support::Kit;

/// The artefacts are within their budgets, match their checksums, and owe nothing to where they were built.
pub fn image(kit: &Kit, lab: &Lab) -> Result<()> {
    let config = lab.write("site.toml", "version = 1\nnode.name = 'a'\n")?;
    let sums = |folder: &str, arguments: &[&str]| {
        output(kit.build_command(&lab.path(folder)).args(arguments))?;
        anyhow::Ok(std::fs::read_to_string(lab.path(folder).join("SHA256SUMS"))?)
    };
    let (plain, configured) = (sums("a", &[])?, sums("b", &["--config", &config])?);
    assert_eq!(sums("c", &[])?, plain);
    let shared = plain.lines().filter(|line| configured.contains(line)).map(|line| &line[66..]);
    assert_eq!(
        shared.filter(|name| !name.starts_with("netboot/")).collect::<Vec<&str>>(),
        ["boot-loader.efi", "root.erofs", "billet-agent"]
    );
    output(system_command("sha256sum", "coreutils")?.args(["--check", "SHA256SUMS"]).current_dir(lab.path("b")))?;

    let size = |name: &str| anyhow::Ok(lab.path("a").join(name).metadata()?.len());
    assert!(size("billet.efi")? + size("root.erofs")? <= IMAGE_BUDGET, "the image is over its budget");
    assert!(size("billet-agent")? <= AGENT_BUDGET, "the agent is over its budget");
    Ok(())
}

/// How many processes have their working folder below this one.
fn processes_in(folder: &Path) -> Result<usize> {
    let folders = std::fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.path().join("cwd").read_link().ok());
    Ok(folders.filter(|found| found.starts_with(folder)).count())
}

/// Two labs share addresses without meeting, and neither success, failure nor Ctrl-C leaves anything running.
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
