//! What a newcomer does with the package: the tutorial, other labs, and `billet init`.

use std::io::Read;
use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
use billet_api::config::Source;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, network, output, wait_for};
use serde_json::{Value, json};

use super::tools::processes_in;
use crate::support::package::{Home, NAME};
use crate::support::{Host, Kit, Plan, Site, refused};

/// Whether a line of the output is this one, but for its spaces and for what each `…` stands for.
fn shows(output: &str, expected: &str) -> bool {
    let fits = |line: &str| {
        let line = line.split_whitespace().collect::<Vec<&str>>().join(" ");
        let mut parts = expected.split('…').map(str::trim);
        let rest = parts.next().and_then(|first| line.strip_prefix(first));
        parts.fold(rest, |rest, part| Some(rest?.split_once(part)?.1)).is_some()
    };
    output.lines().any(fits)
}

/// Runs the commands of the package's own tutorial in one shell, and looks for each line that it says they print.
pub fn tutorial(kit: &Kit, lab: &Lab) -> Result<()> {
    const MARK: &str = "== the next block ==";
    lab.take_turn();
    network::ip("link set lo up")?;
    let home = Home::new(kit)?;
    let page = std::fs::read_to_string(home.path(NAME).join("docs/tutorial.md"))?;
    let mut blocks: Vec<(&str, &str)> = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').context("a block has no kind")? {
            ("sh", commands) => blocks.push((commands, "")),
            (_, expected) => blocks.last_mut().context("output comes before any command")?.1 = expected,
        }
    }
    let script: String = blocks.iter().map(|(commands, _)| format!("{commands}echo '{MARK}'\n")).collect();
    let log = std::fs::File::create(lab.path("tutorial.log"))?;
    let status = home.shell(&script)?.stdout(log.try_clone()?).stderr(log).status()?;
    let said = std::fs::read_to_string(lab.path("tutorial.log"))?;
    ensure!(status.success() && said.matches(MARK).count() == blocks.len() && blocks.len() > 5, "{said}");
    for ((commands, expected), said) in blocks.iter().zip(said.split(MARK)) {
        for line in expected.lines() {
            ensure!(shows(said, line), "{commands}should show {line:?}:\n{said}");
        }
    }
    assert!(processes_in(&home.path(""))? == 0 && !home.path("try-billet/.billet-lab").exists());
    Ok(())
}

/// The user's own config, with a TPM; the buttons; and the way out to a registry.
pub fn own_lab(kit: &Kit, lab: &Lab) -> Result<()> {
    lab.take_turn();
    network::ip("link set lo up")?;
    network::ip("address add 198.51.100.1/32 dev lo")?;
    let (home, outside) = (Home::new(kit)?, TcpListener::bind("198.51.100.1:443")?);
    std::fs::write(
        home.path("site.toml"),
        "version = 1\nkubelet.maxPods = 33\nenrol.servers = ['https://198.51.100.1']",
    )?;
    refused(&mut home.shell("billet lab status")?, "no lab is up in this folder")?;
    let up: Value = serde_json::from_str(&home.run("billet lab up --config site.toml --tpm --json")?)?;
    assert_eq!((&up["hosts"], &up["kubeconfig"]), (&json!(["node-1"]), &json!(home.path(".billet-lab/kubeconfig"))));
    refused(&mut home.shell("billet lab up")?, "a lab is up in this folder already")?;
    let run = |script: &str| home.run(&format!("eval \"$(billet lab env)\"; {script}"));
    assert_eq!(run("kubectl get node node-1 -o jsonpath={.status.capacity.pods}")?, "33");
    assert!(run("billet status node-1")?.contains("the TPM has opened STATE"));
    assert!(run("billet lab exec ip address")?.contains("192.0.2.1/24"));

    run("kubectl run far --image=198.51.100.1/far:1")?;
    outside.set_nonblocking(true)?;
    let (mut pull, _) = wait_for("the host to pull from outside", 120, || Ok(outside.accept().ok()))?;
    let mut start = [0; 2];
    pull.read_exact(&mut start)?;
    assert_eq!(start, [22, 3], "this is no TLS handshake");

    assert_eq!(run("kubectl delete pod far --wait=false > /dev/null; billet lab power node-1 off")?, "node-1 is off\n");
    run("billet lab power node-1 on")?;
    let cause = wait_for("the host to be back", 300, || {
        Ok(run("billet status node-1 --json").ok().filter(|status| status.contains("power button")))
    });
    cause.and_then(|_| run("billet lab power node-1 cut"))?;
    refused(&mut home.shell("billet lab power node-1 reset")?, "node-1 is off")?;
    assert_eq!(run("billet lab down")?, "The lab is down\n");
    assert_eq!(processes_in(&home.path(""))?, 0);
    Ok(())
}

/// Billet's own control plane, reviewed by `cluster init --fingerprint`.
pub fn whole_cluster(kit: &Kit, lab: &Lab) -> Result<()> {
    lab.take_turn();
    network::ip("link set lo up")?;
    let home = Home::new(kit)?;
    home.run("billet lab up --offline --control-plane 1")?;
    let run = |script: &str| home.run(&format!("eval \"$(billet lab env)\"; {script}"));
    assert!(shows(&run("kubectl get nodes")?, "cp-1 Ready"));
    assert!(run("billet lab exec billet cluster status")?.contains("cp-1"));
    wait_for("the host to be well", 300, || Ok(run("billet doctor cp-1").ok())).map(drop)
}

/// Both kinds of site. A host of the folder's image joins, and a second run loses no edit.
pub fn init(kit: &Kit, lab: &Lab) -> Result<()> {
    let mut site = Site::bare(kit, lab, &Plan::DUAL)?;
    let init = |site: &Site, words: &[&str]| {
        let mut command = site.command(&["init"]);
        command.args(words).current_dir(lab.path("")).env("BILLET_AGENT", &kit.agent);
        command
    };
    refused(&mut init(&site, &[]), "give --join")?;
    assert!(!lab.path("site").exists());
    let said = output(&mut init(&site, &["--join", "--", "--offline", "--format=disk"]))?;
    assert!(said.contains("sudo billet netboot site/image") && said.contains("billet serve"), "{said}");
    let config = std::fs::read_to_string(lab.path("site/site.toml"))?;
    let parsed = Source::parse("site.toml", config.as_bytes())?.config().clone();
    assert_eq!(
        site.billet(&["release", "key", &lab.path("site/release.key").to_string_lossy()])?.trim(),
        parsed.update.keys[0].to_string()
    );
    assert!(lab.path("site/spare.key").exists() && parsed.enrol.server_keys.len() == 2);
    lab.write("site/site.toml", format!("# mine\n{config}"))?;
    output(&mut init(&site, &["--join", "--no-image"]))?;
    assert!(std::fs::read_to_string(lab.path("site/site.toml"))?.starts_with("# mine"));
    refused(&mut init(&site, &["--control-plane=192.0.2.11"]), "is of another cluster")?;

    let said = output(&mut init(&site, &["rack", "--control-plane=192.0.2.11", "--no-image"]))?;
    assert!(
        said.contains("--out rack/image --control-plane")
            && said.contains("billet cluster init --cluster rack/cluster.toml"),
        "{said}"
    );
    assert_eq!(
        output(&mut site.operate(&["cluster", "config", "--cluster=rack/cluster.toml"]))?,
        std::fs::read_to_string(lab.path("rack/site.toml"))?
    );
    refused(&mut init(&site, &["rack", "--control-plane=192.0.2.12"]), "lists other addresses")?;

    site.serve(&[])?;
    let mut machine = Machine::flashed(lab, 1, &lab.path("site/image/billet.img"))?;
    site.contain(&mut machine)?;
    Host::join(&site, &machine).map(drop)
}
