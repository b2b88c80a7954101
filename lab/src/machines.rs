//! The lab's VMs, from their image to their buttons.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use billet_api::text;
use billet_qemu::tpm::Chip;
use billet_qemu::vm::{Machine, Vm};
use billet_qemu::{output, wait_for};
use serde_json::Value;

use crate::control::{MachineState, Power};
use crate::site::Site;
use crate::{MAX_MACHINES, address};

pub const CONFIG: &str = "site.toml";

pub struct Host {
    pub name: String,
    machine: Machine,
    vm: Option<Vm>,
    is_plugged_in: bool,
    pub fingerprint: String,
}

pub struct Rack {
    image: PathBuf,
    pub hosts: Vec<Host>,
}

/// The flags of `billet image` that decide what it needs.
pub fn image_flags(control_planes: u8) -> Vec<&'static str> {
    ["image", "--format=disk"].into_iter().chain((control_planes > 0).then_some("--control-plane")).collect()
}

impl Rack {
    /// Builds the image with the lab's config in it, unless the user has brought one.
    pub fn new(site: &Site<'_>) -> Result<Self> {
        if let Some(image) = &site.settings.image {
            return Ok(Self {
                image: if image.is_dir() { image.join("billet.img") } else { image.clone() },
                hosts: Vec::new(),
            });
        }
        let words = image_flags(site.settings.control_planes);
        let mut build = site.billet(&words);
        build
            .args(["--offline", "--config=-", "--out"])
            .arg(site.lab.path("image"))
            .stdin(File::open(site.lab.path(CONFIG))?);
        // The paths in the user's config are from its own folder.
        if let Some(folder) = site.settings.config.as_deref().and_then(Path::parent) {
            build.current_dir(folder);
        }
        site.run_as(&[&words[..], &["--config", CONFIG]].concat(), &mut build)?;
        if site.settings.has_tpm {
            site.run(&["trust", "keys", "keys", "--offline"])?;
            site.run(&["trust", "sign", "image", "--keys", "keys", "--offline"])?;
        }
        Ok(Self {
            image: site.lab.path(if site.settings.has_tpm { "image/signed/billet.img" } else { "image/billet.img" }),
            hosts: Vec::new(),
        })
    }

    /// Flashes a new machine, and switches it on.
    pub fn add(&mut self, site: &Site<'_>) -> Result<()> {
        let (settings, number) = (site.settings, u8::try_from(self.hosts.len() + 1)?);
        ensure!(number <= MAX_MACHINES, "a lab has at most {MAX_MACHINES} machines");
        let is_control_plane = number <= settings.control_planes;
        let mut machine = Machine::blank(site.lab, number)?;
        machine.memory_mib = settings.memory_mib.unwrap_or(if is_control_plane { 1536 } else { 1024 });
        let mut flash = site.billet(&["flash", "--yes"]);
        output(
            flash
                .arg(&self.image)
                .arg(&machine.disk)
                .args(settings.image.as_ref().map(|_| format!("--config={CONFIG}"))),
        )?;
        if settings.has_tpm {
            (machine.tpm, machine.secure_boot) = (Some(Chip::new(site.lab, &format!("tpm{number}"))?), true);
        }
        if settings.control_planes > 0
            && usize::from(settings.control_planes + settings.workers) > std::thread::available_parallelism()?.get()
        {
            machine = machine.in_slow_motion()?;
        }
        let name = name(number, settings.control_planes);
        self.hosts.push(Host {
            name,
            vm: Some(machine.start(site.lab)?),
            machine,
            is_plugged_in: true,
            fingerprint: String::new(),
        });
        Ok(())
    }

    pub fn find(&mut self, name: &str) -> Result<&mut Host> {
        let names = text::list(self.hosts.iter().map(|host| &host.name));
        self.hosts
            .iter_mut()
            .find(|host| host.name == name)
            .with_context(|| format!("the lab has no machine {name:?}, only: {names}"))
    }
}

fn name(number: u8, control_planes: u8) -> String {
    if number <= control_planes { format!("cp-{number}") } else { format!("node-{}", number - control_planes) }
}

/// For dnsmasq. A machine proposes the name that DHCP gives it.
pub fn reservations(control_planes: u8) -> Vec<String> {
    let reserve = |number| {
        format!("--dhcp-host=52:54:00:00:00:{number:02x},{},{}", address(number), name(number, control_planes))
    };
    (1..=MAX_MACHINES).map(reserve).collect()
}

impl Host {
    fn running(&self) -> Result<&Vm> {
        self.vm.as_ref().filter(|vm| vm.check().is_ok()).with_context(|| format!("{} is off", self.name))
    }

    /// The agent's last lines, for an error.
    pub fn last_words(&self) -> String {
        let lines =
            self.vm.iter().flat_map(Vm::console).filter(|line| line.text.starts_with("billet: ")).map(|line| line.text);
        let lines: Vec<String> = lines.collect();
        format!("the console of {} ends with: {}", self.name, lines[lines.len().saturating_sub(3)..].join(" | "))
    }

    pub fn read_fingerprint(&mut self, site: &Site<'_>) -> Result<()> {
        let line = self.vm.as_ref().context("it is off")?.expect("billet: fingerprint ")?.text;
        self.fingerprint = line.rsplit(' ').next().unwrap_or_default().into();
        (site.tell)(&format!("The console of {} says: {line}", self.name))
    }

    /// Waits until it is listed, and returns the name that it proposes.
    pub fn listed(&self, site: &Site<'_>) -> Result<String> {
        let find = || {
            self.running()?;
            let all: Vec<Value> = serde_json::from_str(&output(&mut site.billet(&["host", "list", "--json"]))?)?;
            Ok(all
                .iter()
                .find(|entry| entry["fingerprint"] == self.fingerprint)
                .and_then(|entry| Some(entry["name"].as_str()?.into())))
        };
        wait_for(&format!("{} to call `billet serve`", self.name), 600, find).with_context(|| self.last_words())
    }

    pub fn approve(&self, site: &Site<'_>) -> Result<()> {
        let proposed = self.listed(site)?;
        let mut words = vec!["host", "approve", &proposed, "--fingerprint", &self.fingerprint];
        words.extend(["--name", &self.name].into_iter().filter(|_| proposed != self.name));
        site.run(&words).map(drop)
    }

    pub fn power(&mut self, site: &Site<'_>, action: Power) -> Result<()> {
        match action {
            Power::On if self.running().is_ok() => bail!("{} is on already", self.name),
            Power::On => {
                // Its TPM is still running.
                self.vm = None;
                self.vm = Some(self.machine.start(site.lab)?);
                self.plug(self.is_plugged_in)
            }
            Power::Off => self.running()?.press_power_button(),
            Power::Reset => self.running()?.reset(),
            Power::Cut => {
                self.vm = None;
                Ok(())
            }
        }
    }

    pub fn plug(&mut self, is_plugged_in: bool) -> Result<()> {
        self.is_plugged_in = is_plugged_in;
        self.running().map_or(Ok(()), |vm| vm.cable(0, is_plugged_in))
    }

    pub fn state(&self, site: &Site<'_>) -> MachineState {
        MachineState {
            name: self.name.clone(),
            on: self.running().is_ok(),
            plugged_in: self.is_plugged_in,
            address: address(self.machine.number),
            console: site.lab.path(&format!("vm{}-console.log", self.machine.number)),
        }
    }
}
