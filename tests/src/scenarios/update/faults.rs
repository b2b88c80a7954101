//! Bad releases, which a host must leave unaided, and outages, which must not pass for them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use billet_api::release::signed::Blob;
use billet_qemu::{Lab, output, wait_for};
use serde_json::{Value, json};

use super::{in_order, one_host};
use crate::support::shop::{self, marked};
use crate::support::{Host, Kit, Site, pods, refused};

/// The setting for a trial that is as short as a host's boot allows.
fn short_trial(kit: &Kit) -> String {
    format!("update.trial_seconds = {}", if kit.has_containers { 60 } else { 120 })
}

fn fleet(release: &str) -> Value {
    json!({ "release": release, "url": shop::url() })
}

/// Rolls a release out, which must end with the host back on 1.0.0 after so many boots, and the rollout stopped.
fn fails(site: &Site, host: &Host, release: &str, cause: &str, starts: usize) -> Result<()> {
    host.vm.forget();
    let (is_done, said) = site.roll_out(site.reconcile(&fleet(release), &[])?)?;
    ensure!(!is_done, "{said}");
    in_order(&said, &["the rollout has stopped", &format!("has gone back from {release}"), cause])?;
    assert_eq!((Host::read_fingerprint(&host.vm)?, host.vm.boots()), (host.fingerprint.clone(), starts));
    assert_eq!(site.settled_on(&host.fingerprint, "1.0.0")?["failed"][0]["release"], release);
    host.ready(site)?;
    refused(&mut site.reconcile(&fleet(release), &["--yes"])?, "--retry tries it again")
}

/// A release that panics and one with a damaged root are left for the older one, and are not tried again (UPD-3).
pub fn bad_releases(kit: &Kit, lab: &Lab) -> Result<()> {
    let (site, host) = one_host(kit, lab, "")?;
    let _web = site.web_server()?;
    site.publish("2.0.0", "image.kernel_arguments = ['initcall_blacklist=populate_rootfs', 'panic=1']", &[])?;
    fails(&site, &host, "2.0.0", "it was started 2 times", 3)?;
    host.vm.expect("Kernel panic")?;
    lab.forgive_panics();

    // It is damaged before it is signed, in a file that no boot reads. Noise is stored as it is, and so can be found.
    let mut noise = vec![0; 1 << 18];
    fastrand::Rng::with_seed(3).fill(&mut noise);
    lab.write("noise", &noise)?;
    let folder = site.build("3.0.0", "image.files = [{ path = '/etc/unread', source = 'noise' }]", &[])?;
    let (mut root, list) =
        (std::fs::read(folder.join("root.erofs"))?, std::fs::read_to_string(folder.join("manifest.json"))?);
    let middle = memchr::memmem::find(&root, &noise[noise.len() / 2..][..64]).context("the root lacks the noise")?;
    let sound = Blob::of(&root).sha256;
    root[middle] ^= 1;
    std::fs::write(folder.join("manifest.json"), list.replace(&sound, &Blob::of(&root).sha256))?;
    std::fs::write(folder.join("root.erofs"), root)?;
    output(&mut site.release(&["add", "3.0.0"]))?;
    fails(&site, &host, "3.0.0", "its root fails verification", 2)
}

/// The same for releases that boot, but have no network, fail the site's check, or stop kube-proxy (UPD-5).
pub fn unfit_releases(kit: &Kit, lab: &Lab) -> Result<()> {
    let (site, host) = one_host(kit, lab, "")?;
    let (_web, trial) = (site.web_server()?, short_trial(kit));
    let no_addresses = "network.links.uplink = { match.name = 'eth0', dhcp4 = false, slaac = false }";
    site.publish("4.0.0", &format!("{trial}\n{no_addresses}"), &[])?;
    fails(&site, &host, "4.0.0", "has not answered", 2)?;

    site.publish("5.0.0", &format!("{trial}\nupdate.check_pods = ['kube-system/app=storage']"), &[])?;
    fails(&site, &host, "5.0.0", "the check kube-system/app=storage fails", 2)?;
    site.agent_event("RolledBack", "5.0.0 has failed")?;

    // The host has no such address.
    let unbound = "kube_proxy = { metricsBindAddress = '192.0.2.250:10249', bindAddressHardFail = true }";
    site.publish("6.0.0", &format!("{trial}\n{unbound}"), &[])?;
    fails(&site, &host, "6.0.0", "kube-proxy", 2)
}

/// A release on which a DaemonSet's pod does not get Ready again is left, and one on which it does is kept.
pub fn daemon_set(kit: &Kit, lab: &Lab) -> Result<()> {
    let (site, host) = one_host(kit, lab, "")?;
    let _web = site.web_server()?;
    let mut template = pods::probe("storage");
    template["spec"]["containers"][0]["readinessProbe"] =
        json!({ "exec": { "command": ["sh", "-c", "! grep -q 2.0.0 /host/etc/mark"] }, "timeoutSeconds": 10 });
    site.apply(&json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": { "name": "storage" },
        "spec": {
            "selector": { "matchLabels": { "app": "storage" } },
            "template": { "metadata": { "labels": { "app": "storage" } }, "spec": template["spec"] },
        },
    }))?;
    site.publish("2.0.0", &format!("{}\n{}", short_trial(kit), marked("2.0.0")), &[])?;
    site.publish("3.0.0", &marked("3.0.0"), &[])?;
    let is_ready = || Ok((site.get("daemonset", "storage")?["status"]["numberReady"] == 1).then_some(()));
    wait_for("the DaemonSet's pod", 300, is_ready)?;
    fails(&site, &host, "2.0.0", "the DaemonSet default/storage was Ready before", 2)?;

    wait_for("the DaemonSet's pod again", 300, is_ready)?;
    let (is_done, said) = site.roll_out(site.reconcile(&fleet("3.0.0"), &[])?)?;
    ensure!(is_done, "{said}");
    site.settled_on(&host.fingerprint, "3.0.0").map(drop)
}

/// No trial starts in an outage, and none that an outage meets counts against its release.
pub fn outage(kit: &Kit, lab: &Lab) -> Result<()> {
    let (mut site, host) = one_host(kit, lab, "")?;
    let _web = site.web_server()?;
    site.publish("2.0.0", "update.trial_seconds = 90", &[])?;
    output(&mut site.reconcile(&fleet("2.0.0"), &["--yes", "--no-wait"])?)?;
    host.vm.expect("billet: rebooting")?;
    site.nft("table inet lab {\nchain input { type filter hook input priority 0; iifname lab0 tcp dport { 6443, 7443 } drop; }\n}")?;
    host.vm.expect("going back")?;
    host.vm.forget();
    host.vm.expect("release 1.0.0")?;
    host.vm.expect("2.0.0 is not held to blame")?;
    site.block(Some(6443))?;
    host.vm.expect("2.0.0 is not tried while")?;
    assert_eq!(host.vm.boots(), 1);

    host.vm.forget();
    site.block(None)?;
    host.vm.expect("billet: rebooting")?;
    site.cluster.stop();
    host.vm.expect("the trial waits for that to end")?;
    std::thread::sleep(Duration::from_secs(100));
    site.cluster.restart(lab, &[])?;
    let (is_done, said) = site.roll_out(site.reconcile(&fleet("2.0.0"), &[])?)?;
    ensure!(is_done, "{said}");
    assert_eq!((&site.settled_on(&host.fingerprint, "2.0.0")?["failed"], host.vm.boots()), (&json!([]), 1));

    // Once it is kept, it needs nobody.
    site.server = None;
    site.cluster.stop();
    host.vm.reset()?;
    host.vm.expect("release 2.0.0")?;
    host.vm.expect("billet: phase kubelet")?;
    assert!(host.vm.find("on trial").is_none());
    Ok(())
}
