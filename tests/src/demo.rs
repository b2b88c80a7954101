//! The main job, shown step by step.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::Result;
use billet_qemu::control_plane::ADDRESS;
use billet_qemu::vm::{self, Machine};
use billet_qemu::{Lab, network};

use crate::support::{Host, Kit, Site, pods};

pub fn run(kit: &Kit, exit: bool) -> Result<()> {
    // Opened out here, so that the user's own kubectl can reach into the lab.
    let door = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    Lab::run(&kit.labs, "demo", |lab| {
        println!("== Starting a network, a Kubernetes control plane and `billet serve`");
        let site = Site::start(kit, lab)?;
        println!("== Building the image, with the config from `billet config init`");
        let machine = Machine::flashed(lab, 1, &site.image(Some(&site.config))?)?;
        println!("== Booting it under {}; its console says:", vm::accelerator());
        let mut host = Host::boot(lab, &machine)?;
        host.name = host.listed(&site)?["name"].as_str().unwrap_or_default().into();
        console(&host);

        billet(&site, &["host", "show", &host.name])?;
        billet(&site, &["host", "approve", &host.name, "--fingerprint", &host.fingerprint])?;
        host.ready(&site)?;
        console(&host);
        println!("== Running a pod");
        site.run(&pods::web("web"))?;
        let node = "NAME:.metadata.name,READY:.status.conditions[?(@.type==\"Ready\")].status,\
                    VERSION:.status.nodeInfo.kubeletVersion,INTERNAL-IPS:.status.addresses[?(@.type==\"InternalIP\")].address";
        let pod = "NAME:.metadata.name,STATUS:.status.phase,NODE:.spec.nodeName,IPS:.status.podIPs[*].ip";
        print!("$ kubectl get nodes\n{}", site.kubectl(&["get", "nodes"])?);
        for (kind, columns) in [("nodes", node), ("pods", pod)] {
            print!(
                "$ kubectl get {kind} -o custom-columns=...\n{}",
                site.kubectl(&["get", kind, "-o", &format!("custom-columns={columns}")])?
            );
        }
        if exit {
            return Ok(());
        }

        let kubeconfig = site.cluster.kubeconfig_for("demo", "system:masters", door.local_addr()?)?;
        network::forward(door.try_clone()?, ADDRESS);
        println!("== The lab stays up until Ctrl-C. In another terminal:");
        println!("export KUBECONFIG={kubeconfig}");
        println!("{} get pods", kit.control_plane(None)?.kubectl.display());
        println!("{} host list", kit.billet.display());
        loop {
            std::thread::park();
        }
    })
}

fn console(host: &Host) {
    host.vm
        .console()
        .iter()
        .filter(|line| line.text.starts_with("billet: "))
        .for_each(|line| println!("   {}", line.text));
    host.vm.forget();
}

fn billet(site: &Site, arguments: &[&str]) -> Result<()> {
    print!("$ billet {}\n{}", arguments.join(" "), site.billet(arguments)?);
    Ok(())
}
