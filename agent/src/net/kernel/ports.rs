//! What sysfs knows of a port. Nothing renames ports here, but a config may use the names that udev would give them.

use std::path::Path;

use billet_api::config::{Hardware, Mac, PciPath};
use billet_sys::files;

/// `None` for a link that no device stands behind.
pub fn describe(name: &str, mac: Mac) -> Option<Hardware> {
    let last = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let device = std::fs::canonicalize(format!("/sys/class/net/{name}/device")).ok()?;
    let driver = last(&std::fs::read_link(device.join("driver")).ok()?);
    let on_bus = if last(&device).starts_with("virtio") { device.parent()? } else { &device };
    let pci: Option<PciPath> = last(on_bus).parse().ok();
    let holds_it = |slot: &String| {
        let address = files::attribute(format!("/sys/bus/pci/slots/{slot}/address"));
        !address.is_empty() && last(on_bus).starts_with(&address)
    };
    let place = Place {
        onboard: ["acpi_index", "index"]
            .iter()
            .map(|file| files::attribute(on_bus.join(file)))
            .find(|text| !text.is_empty()),
        slot: files::names("/sys/bus/pci/slots").into_iter().find(holds_it),
        port_name: files::attribute(format!("/sys/class/net/{name}/phys_port_name")),
    };
    Some(Hardware { mac, pci, names: names(name, mac, pci, &place), driver })
}

/// `VENDOR:PRODUCT`, if the link's device is an interface of a USB device.
pub fn usb_id(name: &str) -> Option<String> {
    let [vendor, product] =
        ["idVendor", "idProduct"].map(|file| files::attribute(format!("/sys/class/net/{name}/device/../{file}")));
    (!vendor.is_empty()).then(|| format!("{vendor}:{product}"))
}

/// Whether it is an SR-IOV function of one of this machine's own ports, and so meant for a pod or a guest.
pub fn is_virtual_function(name: &str) -> bool {
    Path::new(&format!("/sys/class/net/{name}/device/physfn")).exists()
}

#[derive(Default)]
struct Place {
    /// The firmware's number for a built-in port.
    onboard: Option<String>,
    slot: Option<String>,
    /// Such as `p0`. Whether a driver gives one changes between releases, so names count with and without it.
    port_name: String,
}

fn names(name: &str, mac: Mac, pci: Option<PciPath>, place: &Place) -> Vec<String> {
    let mut stems = Vec::new();
    if let Some(PciPath { domain, bus, slot, function }) = pci {
        let domain = if domain == 0 { String::new() } else { format!("P{domain}") };
        let devices =
            [Some(format!("en{domain}p{bus}s{slot}")), place.slot.as_ref().map(|slot| format!("en{domain}s{slot}"))];
        for device in devices.into_iter().flatten() {
            stems.push(format!("{device}f{function}"));
            stems.extend((function == 0).then_some(device));
        }
        stems.extend(place.onboard.as_ref().map(|index| format!("eno{index}")));
    }
    let suffixed =
        stems.iter().filter(|_| !place.port_name.is_empty()).map(|stem| format!("{stem}n{}", place.port_name));
    let by_mac = format!("enx{}", mac.to_string().replace(':', ""));
    [name.to_owned(), by_mac].into_iter().chain(stems.iter().cloned()).chain(suffixed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_keeps_its_name_when_a_new_driver_adds_a_suffix() {
        let names =
            |pci: &str, place: Place| names("eth3", Mac([0, 0, 0x5e, 0, 0x53, 1]), pci.parse().ok(), &place).join(" ");
        assert_eq!(
            names("06:00.0", Place { port_name: "p0".into(), ..Place::default() }),
            "eth3 enx00005e005301 enp6s0f0 enp6s0 enp6s0f0np0 enp6s0np0"
        );
        assert_eq!(
            names("0001:3b:00.1", Place { slot: Some("6".into()), onboard: Some("2".into()), ..Place::default() }),
            "eth3 enx00005e005301 enP1p59s0f1 enP1s6f1 eno2"
        );
        assert_eq!(names("usb", Place::default()), "eth3 enx00005e005301");
    }
}
