//! The main job, shown step by step in what `billet lab up` makes.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use billet_lab::Settings;
use billet_lab::control::Status;
use billet_qemu::output;

use crate::support::{Kit, pods};

pub fn run(exit: bool) -> Result<()> {
    let (labs, billet) = (Kit::labs()?, std::env::current_exe()?.with_file_name("billet"));
    std::fs::create_dir_all(&labs)?;
    let folder: PathBuf = labs.join(format!("demo-{}", std::process::id()));
    let settings = Settings {
        billet,
        releases: folder.join("releases"),
        folder,
        config: None,
        image: None,
        workers: 1,
        control_planes: 0,
        has_tpm: false,
        memory_mib: None,
        is_offline: false,
    };
    billet_lab::fetch(&settings)?;
    billet_lab::folder::claim(&settings.folder)?;
    let tell = |line: &str| {
        println!("{line}");
        Ok(())
    };
    billet_lab::keep(&settings, &tell, |status| {
        show_a_pod(&settings, status)?;
        if !exit {
            println!("The lab stays up until Ctrl-C. In another terminal:");
            println!("export KUBECONFIG={}", status.kubeconfig.display());
            println!("{} get pods", status.kubectl.display());
            println!("{} doctor {}", settings.billet.display(), status.hosts.first().context("there is no host")?);
        }
        Ok(!exit)
    })
}

fn show_a_pod(settings: &Settings, status: &Status) -> Result<()> {
    let kubectl = |words: &[&str]| {
        let mut kubectl = Command::new(&status.kubectl);
        kubectl.env("KUBECONFIG", &status.inner_kubeconfig).env("KUBECACHEDIR", settings.folder.join("kubectl-cache"));
        output(kubectl.env("NO_PROXY", "*").args(words))
    };
    println!("Running a pod");
    let file = settings.folder.join("web.json");
    std::fs::write(&file, pods::web("web").to_string())?;
    kubectl(&["create", "--validate=false", "-f", &file.to_string_lossy()])?;
    kubectl(&["wait", "--for=condition=Ready", "--timeout=300s", "pod/web"])?;
    let node = "NAME:.metadata.name,READY:.status.conditions[?(@.type==\"Ready\")].status,\
                VERSION:.status.nodeInfo.kubeletVersion,INTERNAL-IPS:.status.addresses[?(@.type==\"InternalIP\")].address";
    let pod = "NAME:.metadata.name,STATUS:.status.phase,NODE:.spec.nodeName,IPS:.status.podIPs[*].ip";
    for (kind, columns) in [("nodes", node), ("pods", pod)] {
        print!("{}", kubectl(&["get", kind, "-o", &format!("custom-columns={columns}")])?);
    }
    Ok(())
}
