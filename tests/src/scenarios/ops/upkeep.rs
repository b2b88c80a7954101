//! What a host withstands and mends with nobody watching. The cases share one node, and the harmful ones come last.

use anyhow::{Context, Result};
use billet_qemu::network::IPV4;
use billet_qemu::{Lab, wait_for};
use serde_json::json;

use crate::support::{Host, Kit, Site, is_ready, pods};

type Case = fn(&Site, &Host) -> Result<()>;

pub fn one_node(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let mut machine = site.machine(1, "")?;
    let hardware = ["-global", "ICH9-LPC.noreboot=false", "-device", "VGA,xres=1024,yres=400"];
    machine.extra.extend(hardware.map(String::from));
    let host = Host::join(&site, &machine)?;
    host.vm.expect("resets a hung system after 60 s")?;
    let cases: [(&str, Case); 6] = [
        ("torn state", torn_state),
        // kubelet may then report memory pressure, and for five minutes take no ordinary pod.
        ("memory", memory),
        ("screen", screen),
        ("clock", clock),
        ("hang", hang),
        ("disk error", disk_error),
    ];
    cases.into_iter().try_for_each(|(name, case)| case(&site, &host).context(name))
}

/// Pods with no limit eat all the memory that they can get, again and again.
fn memory(site: &Site, host: &Host) -> Result<()> {
    let before = site.get("node", &host.name)?;
    host.vm.forget();
    for name in ["hog-1", "hog-2", "hog-3"] {
        let mut hog = pods::web(name);
        hog["spec"]["containers"][0]["args"] = json!(["while :; do dd if=/dev/zero of=/dev/null bs=2000M; done"]);
        (hog["spec"]["restartPolicy"], hog["spec"]["tolerations"]) =
            (json!("Never"), json!([{ "operator": "Exists" }]));
        site.apply(&hog)?;
        let ended = wait_for(&format!("{name} to be ended"), 300, || {
            assert!(is_ready(&site.get("node", &host.name)?));
            Ok(Some(site.get("pod", name)?["status"].take()).filter(|status| status["phase"] == "Failed"))
        })?;
        assert!(["OOMKilled", "Evicted"].iter().any(|reason| ended.to_string().contains(reason)), "{ended:#}");
    }
    // The pods met their own limit, and the machine never ran out.
    let kernel = site.billet(&["logs", &host.name, "kernel"])?;
    assert!(kernel.contains("oom_memcg=/kubepods") && !kernel.contains("global_oom"));
    let since = |node: &serde_json::Value| {
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        conditions.find(|condition| condition["type"] == "Ready").map(|ready| ready["lastTransitionTime"].clone())
    };
    assert_eq!(since(&site.get("node", &host.name)?), since(&before));
    site.diagnosed(&host.name, "", "")?;
    assert!(host.vm.find("restarting it").is_none());
    Ok(())
}

/// State of kubelet and CNI is damaged under the running node.
fn torn_state(site: &Site, host: &Host) -> Result<()> {
    site.run(&pods::web("web"))?;
    site.run(&pods::critical_probe())?;
    let kubelet = site.pids("probe", "/usr/bin/kubelet")?[0];
    let tear = "cd /host; echo kept > var/lib/volume; for file in var/lib/kubelet/cpu_manager_state run/cni/results/* \
                etc/cni/net.d/*; do echo '{\"torn' > $file; done; sync";
    site.exec("probe", &format!("{tear}; (sleep 1; kill -KILL {kubelet}) > /dev/null 2>&1 &"))?;
    host.vm.expect("kubelet: a checkpoint is damaged")?;
    host.vm.expect("-eth0 is damaged, and is removed")?;
    site.eventually("probe", "grep -q cniVersion /host/etc/cni/net.d/10-billet.conflist")?;
    site.diagnosed(&host.name, "", "")?;
    site.kubectl(&["delete", "pod", "web", "--timeout=120s"])?;
    site.run(&pods::web("new"))?;
    site.agent_event("StateRepaired", "/run/cni/results/")?;
    assert_eq!(site.restarts("probe")?, 0);
    Ok(())
}

/// The dashboard shows a fault with its fix, though the kernel has written over it in `memory`.
fn screen(site: &Site, host: &Host) -> Result<()> {
    site.block(Some(53))?;
    site.named(host, "dns", "no answer from the resolver 192.0.2.1")?;
    site.eventually("probe", "grep 'Problem *dns: no answer' /host/dev/vcs2 | grep -q 'Fix *mend the resolver'")?;
    host.scan_screen(site.kit, site.lab)?;
    site.block(None)?;
    site.diagnosed(&host.name, "", "").map(drop)
}

/// The server's time puts a wrong clock right, and has the host ask NTP again.
fn clock(site: &Site, host: &Host) -> Result<()> {
    let chrony = site.chrony()?;
    site.host_config("time", json!({}), &format!("time.servers = ['{IPV4}']"))?;
    host.vm.expect(&format!("clock: following {IPV4}"))?;
    drop(chrony);
    site.eventually("probe", "date -s @$(( $(date +%s) + 3 * 3600 + 60 ))")?;
    site.diagnosed(&host.name, "agent", "clock: not synchronised")?;
    let _chrony = site.chrony()?;
    site.diagnosed(&host.name, "", "").map(drop)
}

/// The watchdog resets a kernel that hangs. What `torn_state` has left on DATA and in the log is still there.
fn hang(site: &Site, host: &Host) -> Result<()> {
    let node = site.get("node", &host.name)?;
    host.vm.forget();
    // The kernel then stops for good. Nothing of this is on the console, where it would be taken for a fault.
    let hang = "echo 0 > /proc/sys/kernel/panic; echo 0 > /sys/class/tty/ttyS0/console; sync; sleep 1; echo c > /proc/sysrq-trigger";
    site.eventually("probe", &format!("({hang}) > /dev/null 2>&1 &"))?;
    host.vm.expect("BdsDxe: starting")?;
    host.ready_after(site, &node)?;
    assert!(site.json(&["status", &host.name])?["lastShutdown"].to_string().contains("was not shut down"));
    assert!(site.billet(&["logs", &host.name, "--previous"])?.contains("a checkpoint is damaged"));
    assert_eq!(site.eventually("probe", "cat /host/var/lib/volume")?, "kept");
    Ok(())
}

/// ext4 meets an error on DATA, once the command has returned.
fn disk_error(site: &Site, host: &Host) -> Result<()> {
    let script = "device=$(awk '$2 == \"/host/var\" { print $1 }' /proc/mounts); \
        file=/sys/fs/ext4/$(basename $device)/trigger_fs_error; test -w $file || exit 1; \
        (sleep 5; echo test > $file) >/dev/null 2>&1 &";
    site.eventually("probe", script)?;
    site.named(host, "runtime", "DATA takes no writes")
}
