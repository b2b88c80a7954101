//! A machine on the lab's bridge: its hardware, and how QEMU is to emulate that.

mod container;
mod running;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};

pub use self::container::{CONTAINER_STARTS, POWER_BUTTON, RESET_BUTTON, far_end};
pub use self::running::{Line, Vm};
use crate::network::{self, BRIDGE};
use crate::tpm::Chip;
use crate::{Lab, firmware, output, system_command};

const DISK_SIZE: u64 = 8 << 30;
/// Zeros that a machine writes take no room.
const SPARSE: &str = "cache=unsafe,discard=unmap,detect-zeroes=unmap";

static IS_LEAN: AtomicBool = AtomicBool::new(false);
static EMULATES_TWO_CPUS: AtomicBool = AtomicBool::new(false);

/// Has this program's machines give up what costs the most under emulation: vector and AES instructions, fine timers,
/// and the kernel's hardening. Those with Secure Boot or a TPM keep it all.
pub fn prefer_lean_machines() {
    IS_LEAN.store(true, Ordering::Relaxed);
}

/// Whether machines that start from now on keep their second CPU under emulation. By default they have one, because with
/// two QEMU now and then loses a CPU's timer, or runs code that the other has already patched, which ends in `Oops: int3`.
pub fn emulate_two_cpus(is_wanted: bool) {
    EMULATES_TWO_CPUS.store(is_wanted, Ordering::Relaxed);
}

/// KVM only where the processor itself shows virtualisation: `/dev/kvm` can exist without it.
pub fn accelerator() -> &'static str {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let capable = flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
    if capable && File::options().read(true).write(true).open("/dev/kvm").is_ok() { "kvm" } else { "tcg" }
}

/// QEMU's options for a drive that is served by NBD.
fn served(port: u16) -> String {
    format!("cache=writeback,file=nbd://127.0.0.1:{port}")
}

/// What a machine's firmware tries before its disk. All but the last are UEFI.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Netboot {
    Pxe4,
    Pxe6,
    Http4,
    Http6,
    /// SeaBIOS, with iPXE as the NIC's ROM.
    Bios,
}

/// A machine that is switched off.
#[derive(Clone)]
pub struct Machine {
    /// Sets its name, MAC addresses and serial numbers.
    pub number: u8,
    /// Whether it is QEMU's `virt` machine, which is always emulated.
    pub is_arm64: bool,
    pub memory_mib: u32,
    pub disk: PathBuf,
    /// QEMU's names for the devices that hold the disk, the outermost first. With none, it has no disk.
    pub controller: &'static [&'static str],
    /// QEMU's name for the model of each NIC.
    pub nics: Vec<&'static str>,
    pub netboot: Option<Netboot>,
    /// Where the disk is served by NBD, in place of its file.
    pub nbd_port: Option<u16>,
    /// Whether its firmware is capable of that. It starts in setup mode.
    pub secure_boot: bool,
    pub tpm: Option<Chip>,
    /// What is added to the kernel's command line, in the way that the image's stub takes from the firmware.
    pub command_line: String,
    /// Further arguments for QEMU.
    pub extra: Vec<String>,
    /// The program that runs it as a container, in place of QEMU. Of its hardware it then has the disk and the NICs.
    pub launcher: Option<PathBuf>,
}

impl Machine {
    /// A machine with one NIC and an 8 GiB disk, to which `image` has been written as by `dd`.
    pub fn flashed(lab: &Lab, number: u8, image: &Path) -> Result<Self> {
        let machine = Self::blank(lab, number)?;
        output(system_command("cp", "coreutils")?.arg("--sparse=always").args([image, &machine.disk]))?;
        machine.open_disk()?.set_len(DISK_SIZE)?;
        Ok(machine)
    }

    /// The same with nothing on its disk.
    pub fn blank(lab: &Lab, number: u8) -> Result<Self> {
        let disk = lab.path(&format!("vm{number}.img"));
        File::create(&disk)?.set_len(DISK_SIZE)?;
        Ok(Self {
            number,
            is_arm64: false,
            memory_mib: 1024,
            disk,
            controller: &["virtio-blk-pci"],
            nics: vec!["virtio-net-pci"],
            netboot: None,
            nbd_port: None,
            secure_boot: false,
            tpm: None,
            command_line: String::new(),
            extra: Vec::new(),
            launcher: None,
        })
    }

    pub fn mac(&self, nic: usize) -> String {
        format!("52:54:00:00:{nic:02x}:{:02x}", self.number)
    }

    pub fn kernel_arguments(&mut self, words: &str) {
        self.command_line += &format!(" {words}");
    }

    /// Adds to the command line by way of systemd-boot, which also starts kernels that have no stub. It takes only the
    /// first such addition.
    pub fn loader_arguments(&mut self, words: &str) {
        self.arguments_for("boot", words);
    }

    fn arguments_for(&mut self, reader: &str, words: &str) {
        let string = format!("type=11,value=io.systemd.{reader}.kernel-cmdline-extra={}", words.replace(',', ",,"));
        self.extra.extend(["-smbios".into(), string]);
    }

    /// The model of its CPU, and its further arguments.
    fn cpu_and_extra(&self) -> (&'static str, Vec<String>) {
        // The emulated model is one that needs no Meltdown defences, which emulation makes very slow.
        let mut machine = self.clone();
        let cpu = if self.is_arm64 {
            // A Raspberry Pi 4's. It has no instruction for random numbers, which firmware needs for the network.
            machine.extra.extend(["-device", "virtio-rng-pci"].map(String::from));
            "cortex-a72"
        } else if accelerator() == "kvm" {
            "host"
        } else if IS_LEAN.load(Ordering::Relaxed) && !self.secure_boot && self.tpm.is_none() {
            machine.kernel_arguments("highres=off mitigations=off init_on_alloc=0 norandmaps");
            "qemu64,+rdrand"
        } else {
            // The kernel's AES driver takes the last of these for granted.
            "qemu64,+rdrand,+sha-ni,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+pclmulqdq"
        };
        let command_line = std::mem::take(&mut machine.command_line);
        if !command_line.is_empty() {
            machine.arguments_for("stub", command_line.trim());
        }
        (cpu, machine.extra)
    }

    /// For a lab with more busy machines than there are cores, where Kubernetes would miss its own deadlines and start
    /// over for good. Under emulation its clock runs at a third of the true pace.
    pub fn in_slow_motion(mut self) -> Result<Self> {
        if accelerator() == "tcg" {
            // The guest counts time by this machine's TSC, which makes a tick for every two BogoMIPS.
            let about = fs::read_to_string("/proc/cpuinfo")?;
            let rate = about.lines().find_map(|line| line.strip_prefix("bogomips")?.rsplit(' ').next());
            let khz = rate.context("/proc/cpuinfo has no bogomips")?.parse::<f64>()? * 500.0;
            self.kernel_arguments(&format!("tsc=reliable tsc_early_khz={:.0}", 3.0 * khz));
            self.extra.extend(["-action", "watchdog=none"].map(String::from));
        }
        Ok(self)
    }

    /// Adds a drive. `device` is QEMU's name for it, with any of its options.
    pub fn attach(&mut self, path: &Path, device: &str) {
        let access = if device.contains("-cd") { "readonly=on" } else { SPARSE };
        self.add_drive(&format!("{access},file={}", file(path)), device);
    }

    /// The same for one that is served by NBD.
    pub fn attach_served(&mut self, port: u16, device: &str) {
        self.add_drive(&served(port), device);
    }

    fn add_drive(&mut self, source: &str, device: &str) {
        let id = self.extra.len();
        self.extra.extend(["-drive".into(), format!("if=none,id=more{id},format=raw,{source}")]);
        self.extra.extend(["-device".into(), format!("{device},drive=more{id}")]);
    }

    /// QEMU's flags for the firmware and the disk, with their values.
    fn boot_flags(&self, vars: &Path) -> Result<Vec<(&'static str, String)>> {
        let find = if self.is_arm64 { firmware::find_for_arm64 } else { firmware::find };
        let ((code, template), mut flags) = (find(self.secure_boot)?, Vec::new());
        if !vars.exists() {
            fs::write(vars, fs::read(template)?)?;
        }
        if self.netboot != Some(Netboot::Bios) {
            flags.push(("-drive", format!("if=pflash,format=raw,readonly=on,file={}", file(&code))));
            flags.push(("-drive", format!("if=pflash,format=raw,cache=unsafe,file={}", file(vars))));
        }
        if self.secure_boot && !self.is_arm64 {
            flags.extend([
                ("-machine", "smm=on".into()),
                ("-global", "driver=cfi.pflash01,property=secure,value=on".into()),
            ]);
        }
        if let Some(chip) = &self.tpm {
            flags.push(("-chardev", format!("socket,id=chip,path={}", chip.control())));
            let device = format!("{},tpmdev=tpm", if self.is_arm64 { "tpm-tis-device" } else { "tpm-crb" });
            flags.extend([("-tpmdev", "emulator,id=tpm,chardev=chip".into()), ("-device", device)]);
        }
        // OVMF tries PXE before HTTP and IPv4 before IPv6, each for a minute or more.
        let off: &[&str] = match self.netboot {
            Some(Netboot::Pxe6) => &["IPv4PXESupport"],
            Some(Netboot::Http4) => &["IPv4PXESupport", "IPv6PXESupport"],
            Some(Netboot::Http6) => &["IPv4PXESupport", "IPv6PXESupport", "IPv4Support"],
            _ => &[],
        };
        flags.extend(off.iter().map(|name| ("-fw_cfg", format!("name=opt/org.tianocore/{name},string=n"))));
        if self.netboot == Some(Netboot::Http6) {
            // With nothing to try before it, some releases ask before they have a link-local address, and give up.
            flags.push(("-boot", "menu=on,splash-time=4000".into()));
        }
        if let Some((drive, adapters)) = self.controller.split_last() {
            let source = match self.nbd_port {
                Some(port) => served(port),
                None => format!("cache=unsafe,file={}", file(&self.disk)),
            };
            flags.extend(adapters.iter().map(|adapter| ("-device", (*adapter).to_owned())));
            flags.push(("-drive", format!("if=none,id=disk,format=raw,{source}")));
            flags.push(("-device", format!("{drive},drive=disk,bootindex=2,serial=DISK-{}", self.number)));
        }
        Ok(flags)
    }

    pub fn open_disk(&self) -> Result<File> {
        Ok(File::options().read(true).write(true).open(&self.disk)?)
    }

    /// A VM waits first for any other lab that has started one to end.
    pub fn start(&self, lab: &Lab) -> Result<Vm> {
        let name = format!("vm{}", self.number);
        if let Some(launcher) = &self.launcher {
            return Vm::spawn(lab, name.clone(), container::command(self, &name, launcher)?, None, true);
        }
        lab.take_turn();
        let (cpu, extra) = self.cpu_and_extra();
        let (mut qemu, board, accelerator) = match self.is_arm64 {
            true => (system_command("qemu-system-aarch64", "qemu-system-arm")?, "virt", "tcg"),
            false => (system_command("qemu-system-x86_64", "qemu-system-x86")?, "q35", accelerator()),
        };
        qemu.args(["-nodefaults", "-display", "none", "-serial", "stdio", "-machine", board]);
        let has_two_cpus = accelerator == "kvm" || EMULATES_TWO_CPUS.load(Ordering::Relaxed);
        qemu.args(["-smp", if has_two_cpus { "2" } else { "1" }]);
        qemu.args(["-accel", accelerator, "-cpu", cpu, "-m", &self.memory_mib.to_string()]);
        let fixed = [
            ("-smbios", format!("type=1,serial=LAB-{}", self.number)),
            // An abstract socket belongs to the lab's namespace, and has no path that could be too long.
            ("-chardev", format!("socket,id=qmp,path={name},abstract=on,server=on,wait=off")),
            ("-mon", "chardev=qmp,mode=control".into()),
        ];
        for (flag, value) in fixed.into_iter().chain(self.boot_flags(&lab.path(&format!("{name}.vars")))?) {
            qemu.args([flag, &value]);
        }
        for (nic, model) in self.nics.iter().enumerate() {
            let tap = format!("{name}n{nic}");
            if network::ip(&format!("link show {tap}")).is_err() {
                network::ip(&format!("tuntap add {tap} mode tap"))?;
            }
            network::ip(&format!("link set {tap} master {BRIDGE} up"))?;
            qemu.args(["-netdev", &format!("tap,id=net{nic},ifname={tap},script=no,downscript=no")]);
            let boot = match self.netboot.filter(|_| nic == 0) {
                Some(Netboot::Bios) => "bootindex=1",
                Some(_) => "bootindex=1,romfile=",
                None if model.starts_with("usb") => "",
                None => "romfile=",
            };
            let device = format!("{model},id=nic{nic},netdev=net{nic},mac={},{boot}", self.mac(nic));
            qemu.args(["-device", device.trim_end_matches(',')]);
        }
        qemu.args(extra);
        let tpm = self.tpm.as_ref().map(|chip| chip.start(lab, None)).transpose()?;
        Vm::spawn(lab, name, qemu, tpm, false)
    }
}

/// A path as a value among QEMU's options.
fn file(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
}
