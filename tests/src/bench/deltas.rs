//! What an update costs on the wire, beside the whole image and `zstd --patch-from`.

use anyhow::{Result, ensure};
use billet_qemu::{Lab, output, system_command};
use serde_json::json;

use super::{MEMORY_MIB, Measure, capacity, measure};
use crate::support::shop::{self, WEB_PORT};
use crate::support::{Host, Kit, Site};

/// The patch release before the pinned one, of those that can be had.
pub const BEFORE: &str = "1.34.0";
const FILES: [&str; 2] = ["root.erofs", "billet.efi"];

pub fn run(kit: &Kit, lab: &Lab) -> Result<Vec<Measure>> {
    let mut site = Site::start(kit, lab)?;
    site.open_shop()?;
    let _web = site.web_server()?;
    site.build("1.0.0", "", &["--kubernetes", BEFORE])?;
    let edited = kit.target.join("edited/billet-agent");
    site.publish("1.0.1", "", &["--kubernetes", BEFORE, "--agent", &edited.to_string_lossy()])?;
    site.publish("1.0.2", "", &[])?;
    let host = Host::join(&site, &site.machine_on(1, "1.0.0", "")?)?;
    site.settled_on(&host.fingerprint, "1.0.0")?;

    let mut measures = Vec::new();
    for (name, release, budget) in [("agent", "1.0.1", 5.0), ("patch", "1.0.2", 30.0)] {
        let [input, out] = [("input", "dport"), ("output", "sport")].map(|(hook, end)| {
            format!("chain {hook} {{ type filter hook {hook} priority 0; tcp {end} {WEB_PORT} counter name wire; }}")
        });
        site.nft(&format!("flush ruleset\ntable inet lab {{\ncounter wire {{}}\n{input}\n{out}\n}}"))?;
        let groups = json!([{ "name": "*", "downloadAhead": true, "check": { "path": "/never" } }]);
        let fleet = json!({ "release": release, "url": shop::url(), "groups": groups });
        output(
            &mut site
                .reconcile(&fleet, &["--yes", "--no-wait", "--releases", &lab.path("releases").to_string_lossy()])?,
        )?;
        host.vm.expect(&format!("{release} is in the idle slot"))?;
        let wire = site.counted("inet lab wire", "bytes")? as f64;
        let (mut full, mut patch) = (0.0, 0.0);
        for file in FILES {
            let (old, new) = (lab.path("1.0.0").join(file), lab.path(release).join(file));
            let mut zstd = system_command("zstd", "zstd")?;
            output(zstd.args(["-19", "-qf", "--patch-from"]).args([&old, &new]).arg("-o").arg(lab.path("patch")))?;
            (full, patch) = (full + new.metadata()?.len() as f64, patch + lab.path("patch").metadata()?.len() as f64);
        }
        measures.extend([
            measure(&format!("update_{name}_full"), full / 1e6, "MB", None),
            measure(&format!("update_{name}_zstd"), patch / 1e6, "MB", None),
            measure(&format!("update_{name}_wire"), wire / 1e6, "MB", (name == "agent").then_some(4.0)),
            measure(&format!("update_{name}_share"), 100.0 * wire / full, "%", Some(budget)),
        ]);
    }
    let (is_done, said) = site.roll_out(site.reconcile(&json!({ "release": "1.0.2", "url": shop::url() }), &[])?)?;
    ensure!(is_done && host.vm.find("Out of memory").is_none(), "{said}");
    measures.push(measure(
        "update_node_memory",
        capacity(&site.get("node", &host.name)?)?,
        "MiB",
        Some(MEMORY_MIB.into()),
    ));
    Ok(measures)
}
