//! A Billet host in a VM, as an operator sees it: through its console, `billet` and kubectl.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use billet_api::identity::record::Record;
use billet_qemu::vm::{Line, Machine, Vm};
use billet_qemu::{Lab, wait_for};
use serde_json::{Value, json};

use super::{Kit, Site, get};

/// The one taint that scenarios give on purpose.
const OWN_TAINT: &str = "lab.test/own";

pub struct Host {
    pub vm: Vm,
    /// As the console shows it.
    pub fingerprint: String,
    /// Empty until the host is approved.
    pub name: String,
}

impl Host {
    /// Switches a machine on, and reads its fingerprint.
    pub fn boot(lab: &Lab, machine: &Machine) -> Result<Self> {
        Self::on(machine.start(lab)?)
    }

    /// The same for a machine that is already on.
    pub fn on(vm: Vm) -> Result<Self> {
        Ok(Self { fingerprint: Self::read_fingerprint(&vm)?, name: String::new(), vm })
    }

    pub fn read_fingerprint(vm: &Vm) -> Result<String> {
        let line = vm.expect("billet: fingerprint ")?.text;
        Ok(line.strip_prefix("billet: fingerprint ").context("the fingerprint is not on a line of its own")?.into())
    }

    /// The record, from where the console says that it is.
    pub fn record(&self) -> Result<Record> {
        let line = self.vm.expect("the record is at http")?.text;
        Ok(Record::parse("host.yaml", get(line.rsplit(' ').next().unwrap_or_default())?.as_bytes())?)
    }

    /// The same, once it lists the host's drivers.
    pub fn record_with_hardware(&self) -> Result<Record> {
        wait_for("the record's drivers", 60, || {
            Ok(Some(self.record()?).filter(|r| r.statement.facts.hardware.is_some()))
        })
    }

    /// What a camera would read from the QR code on the console, where a character is two squares high.
    pub fn scan_qr_code(&self) -> Result<String> {
        let is_drawn = |line: &Line| line.text.starts_with(['█', '▀']);
        let rows: Vec<Vec<char>> =
            self.vm.console().into_iter().filter(is_drawn).map(|line| line.text.chars().collect()).collect();
        let width = rows.first().context("the console shows no QR code")?.len();
        let is_light = |x: usize, y: usize| ['█', ['▀', '▄'][y % 2]].contains(&rows[y / 2][x]);
        let mut picture =
            rqrr::PreparedImage::prepare_from_bitmap(4 * width, 8 * rows.len(), |x, y| !is_light(x / 4, y / 4));
        Ok(picture.detect_grids().first().context("the QR code cannot be made out")?.decode()?.1)
    }

    /// The same from a picture of its screen, which is kept as `dashboard.png`.
    pub fn scan_screen(&self, kit: &Kit, lab: &Lab) -> Result<String> {
        self.vm.qmp("screendump", json!({ "filename": kit.picture("dashboard.png")?, "format": "png" }))?;
        self.vm.qmp("screendump", json!({ "filename": lab.path("screen.ppm") }))?;
        let file = std::fs::read(lab.path("screen.ppm"))?;
        let [_, size, _, pixels] = file.splitn(4, |byte| *byte == b'\n').collect::<Vec<&[u8]>>()[..] else {
            anyhow::bail!("the picture is cut short");
        };
        let (width, height) = str::from_utf8(size)?.split_once(' ').context("the picture has no size")?;
        let (width, height): (usize, usize) = (width.parse()?, height.parse()?);
        let mut picture =
            rqrr::PreparedImage::prepare_from_bitmap(width, height, |x, y| pixels[3 * (y * width + x)] < 80);
        Ok(picture.detect_grids().first().context("the screen shows no QR code")?.decode()?.1)
    }

    /// Boots a new machine, approves it and waits until it is Ready.
    pub fn join(site: &Site, machine: &Machine) -> Result<Self> {
        let mut host = Self::boot(site.lab, machine)?;
        host.approve(site)?;
        host.ready(site)?;
        Ok(host)
    }

    /// The host's entry in `billet host list`, once it has one.
    pub fn listed(&self, site: &Site) -> Result<Value> {
        self.vm.expect("billet: phase awaiting-approval")?;
        let find = || Ok(site.hosts()?.into_iter().find(|entry| entry["fingerprint"] == self.fingerprint));
        wait_for("the host to be listed", 120, find)
    }

    pub fn approve(&mut self, site: &Site) -> Result<()> {
        self.name = self.listed(site)?["name"].as_str().context("the entry has no name")?.into();
        site.billet(&["host", "approve", &self.name, "--fingerprint", &self.fingerprint]).map(drop)
    }

    /// Boots the machine of a host that is approved, and waits until it is Ready.
    pub fn wake(site: &Site, machine: &Machine, name: &str) -> Result<Self> {
        let earlier = site.get("node", name)?;
        let host = Self { name: name.into(), ..Self::boot(site.lab, machine)? };
        host.ready_after(site, &earlier)?;
        Ok(host)
    }

    /// The Node, once it is Ready and has no taint but the lab's own.
    pub fn ready(&self, site: &Site) -> Result<Value> {
        self.ready_after(site, &Value::Null)
    }

    /// The same, but not from the boot in which the Node was `earlier`.
    pub fn ready_after(&self, site: &Site, earlier: &Value) -> Result<Value> {
        self.vm.expect("billet: phase kubelet")?;
        let boot = |node: &Value| node["status"]["nodeInfo"]["bootID"].clone();
        wait_for(&format!("the Node {} to be Ready and untainted", self.name), 300, || {
            let node = site.get("node", &self.name)?;
            let is_open = items(&node["spec"]["taints"]).all(|taint| taint["key"] == OWN_TAINT);
            Ok((is_ready(&node) && is_open && boot(&node) != boot(earlier)).then_some(node))
        })
    }

    /// The Node's InternalIPs, in order.
    pub fn ips(node: &Value) -> Vec<IpAddr> {
        let internal = items(&node["status"]["addresses"]).filter(|address| address["type"] == "InternalIP");
        internal.filter_map(|address| address["address"].as_str()?.parse().ok()).collect()
    }

    /// The same, as one text.
    pub fn listed_ips(node: &Value) -> String {
        billet_api::text::list(Self::ips(node))
    }

    /// The same, once the Node is Ready.
    pub fn node_ips(&self, site: &Site) -> Result<String> {
        Ok(Self::listed_ips(&self.ready(site)?))
    }

    /// Fails if the console has shown a problem, a restart or a kernel fault since the agent first spoke.
    pub fn untroubled(&self) -> Result<()> {
        let signs = ["PROBLEM", "restarting it", "internal error", "drivers:", "Call Trace"];
        for Line { text, .. } in self.vm.console().iter().skip_while(|line| !line.text.starts_with("billet: ")) {
            // The agent repeats open problems each minute, and so may repeat one that was expected.
            let is_old = text.rsplit_once(" (for ").is_some_and(|(problem, _)| self.vm.has_forgotten(problem));
            ensure!(is_old || !signs.iter().any(|sign| text.contains(sign)), "the console says: {text}");
        }
        Ok(())
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Whether a Node or a pod is Ready.
pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"])
        .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
