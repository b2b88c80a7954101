//! What the machine is made of, and which modules drive it.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;

use billet_api::hardware;
use billet_api::identity::statement::{Device, Hardware};

use crate::modules::Index;
use crate::{drivers, files};

/// The module of the driver that has taken a device. A driver that is built into the kernel has none.
fn module_of(index: &Index, device: &Path) -> Option<String> {
    let driver = Some(device.join("driver")).filter(|driver| driver.exists())?;
    let name = match fs::read_link(driver.join("module")) {
        Ok(module) => module.file_name()?.to_string_lossy().into(),
        // Some drivers, such as that of MMC cards, do not say.
        Err(_) => index.modules_for(&drivers::modalias(&device.to_string_lossy())).pop()?,
    };
    Path::new(&format!("/sys/module/{name}/initstate")).exists().then_some(name)
}

/// The PCI devices that a node could use, each with whether it is served. Bridges and the like are left out.
fn pci_devices() -> Vec<(Device, bool)> {
    let device = |address: String| {
        let folder = Path::new("/sys/bus/pci/devices").join(&address);
        let number = |name: &str| files::attribute(folder.join(name)).trim_start_matches("0x").to_owned();
        let class = number("class");
        let kind = hardware::kind_of_class(&class).filter(|_| !folder.join("physfn").exists())?;
        // The firmware's framebuffer serves the screen that the machine boots with.
        let is_served = folder.join("driver").exists() || number("boot_vga") == "1";
        let id = format!("{}:{}", number("vendor"), number("device"));
        Some((Device { address, id, kind: kind.into(), class }, is_served))
    };
    files::names("/sys/bus/pci/devices").into_iter().filter_map(device).collect()
}

pub fn driverless() -> Vec<Device> {
    pci_devices().into_iter().filter(|(_, is_served)| !is_served).map(|(device, _)| device).collect()
}

pub fn describe() -> Hardware {
    let index = Index::open().unwrap_or_default();
    let bound = drivers::devices().into_iter().filter_map(|device| module_of(&index, device.as_ref()));
    // These take no device.
    let of_processor = index.modules_for(&drivers::modalias("/sys/devices/system/cpu/cpu0"));
    let modules: BTreeSet<String> = bound.chain(of_processor).collect();
    let (mut devices, mut seen) =
        (Vec::from_iter(pci_devices().into_iter().map(|(device, _)| device)), BTreeSet::new());
    devices.retain(|device| seen.insert(device.id.clone()));
    Hardware { processor: processor(&cpu_info()), modules: Vec::from_iter(modules).join(" "), devices }
}

/// The first processor's part of `/proc/cpuinfo`. To read on would wake every other.
pub(crate) fn cpu_info() -> Vec<(String, String)> {
    let lines = fs::File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines());
    let field = |line: String| line.split_once(':').map(|(key, value)| (key.trim().into(), value.trim().into()));
    lines.map_while(|line| field(line.ok()?)).collect()
}

fn processor(info: &[(String, String)]) -> String {
    let field = |name: &str| info.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value.as_str());
    // Only an x86 processor has a vendor here, or takes microcode.
    if field("vendor_id").is_empty() || field("flags").split(' ').any(|flag| flag == "hypervisor") {
        return String::new();
    }
    let [family, model, stepping] = ["cpu family", "model", "stepping"].map(|name| field(name).parse().unwrap_or(0_u8));
    format!("{}-{family:02x}-{model:02x}-{stepping:02x}", field("vendor_id"))
}

/// The modules between the processor and a disk or a link, given by its folder in `/sys`. For a bond, a VLAN or a
/// bridge, those of its ports.
pub fn modules_behind(index: &Index, folder: &Path) -> BTreeSet<String> {
    let device = fs::canonicalize(folder.join("device")).unwrap_or_default();
    let lower = files::names(folder).into_iter().filter(|name| name.starts_with("lower_"));
    device
        .ancestors()
        .filter(|above| above.is_absolute())
        .filter_map(|above| module_of(index, above))
        .chain(lower.flat_map(|name| modules_behind(index, &folder.join(name))))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_processor_is_named_as_its_microcode_is_unless_it_is_a_guests() {
        for (flags, expected) in [("fpu vmx", "GenuineIntel-06-55-07"), ("fpu hypervisor", "")] {
            let info = [
                ("vendor_id", "GenuineIntel"),
                ("cpu family", "6"),
                ("model", "85"),
                ("stepping", "7"),
                ("flags", flags),
            ];
            assert_eq!(super::processor(&info.map(|(key, value)| (key.into(), value.into()))), expected);
        }
    }
}
