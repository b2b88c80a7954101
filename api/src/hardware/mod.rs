//! PCI devices, and which of the kernel's modules drives each.

pub mod lspci;

use std::collections::BTreeMap;

use crate::identity::statement::Device;

/// The classes of device that a node could use, by their first digits.
const KINDS: [(&str, &str); 8] = [
    ("01", "storage"),
    ("02", "network"),
    ("03", "display"),
    ("0805", "storage"),
    ("0c03", "USB"),
    ("0c04", "Fibre Channel"),
    ("0c06", "InfiniBand"),
    ("12", "accelerator"),
];
/// virtio's types by the numbers from 1000 that its PCI devices had before those from 1040.
const TRANSITIONAL: [u32; 6] = [1, 2, 5, 3, 8, 4];

/// Each module's aliases for PCI and virtio devices.
pub type Aliases = BTreeMap<String, Vec<String>>;

pub fn kind_of_class(class: &str) -> Option<&'static str> {
    KINDS.iter().find(|(start, _)| class.starts_with(start)).map(|(_, kind)| *kind)
}

/// Whether a host may be unable to boot or to join without it.
pub fn is_vital(device: &Device) -> bool {
    ["storage", "network", "Fibre Channel"].contains(&&*device.kind)
}

/// The values that a PCI alias asks for, in its order: the vendor, the device, those of the subsystem, and the class in
/// three parts. A star asks for none.
fn fields(alias: &str) -> Option<[Option<u32>; 7]> {
    let mut rest = alias.strip_prefix("pci:")?;
    let mut values = [None; 7];
    for (value, key) in values.iter_mut().zip(["v", "d", "sv", "sd", "bc", "sc", "i"]) {
        rest = rest.strip_prefix(key)?;
        let (digits, after) = rest.split_at(rest.find(|c: char| c.is_ascii_lowercase()).unwrap_or(rest.len()));
        (*value, rest) = (u32::from_str_radix(digits.trim_end_matches('*'), 16).ok(), after);
    }
    Some(values)
}

/// The modules that would drive a device, the likeliest first. Its subsystem is not known, and its class may lack the
/// last part or all.
pub fn drivers<'a>(aliases: &'a Aliases, device: &Device) -> Vec<&'a str> {
    let hex = |text: Option<&str>| u32::from_str_radix(text?, 16).ok();
    let (vendor, model) = (hex(device.id.get(..4)), hex(device.id.get(5..)));
    let virtio = match (vendor, model) {
        (Some(0x1af4), Some(number @ 0x1040..0x1080)) => Some(number - 0x1040),
        (Some(0x1af4), Some(number @ 0x1000..0x1040)) => TRANSITIONAL.get(number as usize - 0x1000).copied(),
        _ => None,
    };
    let virtio = virtio.map(|kind| format!("virtio:d{kind:08X}v*"));
    let [class, subclass, interface] = [0, 2, 4].map(|at| hex(device.class.get(at..at + 2)));
    let own = [vendor, model, None, None, class, subclass, interface];
    // An alias counts for more the more it names that is known, and for less the more it names that is not.
    let score = |alias: &String| {
        let Some(wanted) = fields(alias) else { return (Some(alias) == virtio.as_ref()).then_some((9, 0)) };
        let (mut known, mut unknown) = (0, 0);
        for ((wanted, own), weight) in wanted.into_iter().zip(own).zip([2, 4, 0, 0, 1, 1, 1]) {
            match (wanted, own) {
                (Some(wanted), Some(own)) if wanted != own => return None,
                (Some(_), Some(_)) => known += weight,
                (Some(_), None) => unknown -= 1,
                (None, _) => {}
            }
        }
        let is_named = wanted[1].is_some() || (wanted[4].is_some() && class.is_some() && wanted[2].is_none());
        is_named.then_some((known, unknown))
    };
    let best =
        |(module, aliases): (&'a String, &Vec<String>)| Some((aliases.iter().filter_map(score).max()?, &**module));
    let mut found: Vec<((i32, i32), &str)> = aliases.iter().filter_map(best).collect();
    found.sort_by_key(|(score, _)| std::cmp::Reverse(*score));
    // A module that names the very device leaves no room for one that takes its whole class.
    let is_by_model = |(known, _): (i32, i32)| known >= 6;
    let first = found.first().map(|(score, _)| is_by_model(*score));
    found.into_iter().filter(|(score, _)| Some(is_by_model(*score)) == first).map(|(_, module)| module).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_goes_to_the_modules_that_name_it_or_else_to_those_of_its_class() {
        let aliases: Aliases = [
            ("8139cp", "pci:v000010ECd00008139sv*sd*bc*sc*i*"),
            ("8139too", "pci:v000010ECd00008139sv*sd*bc*sc*i*"),
            ("aacraid", "pci:v00009005d00000285sv00001028sd00000287bc*sc*i*"),
            ("ahci", "pci:v*d*sv*sd*bc01sc06i01*"),
            ("ehci_pci", "pci:v*d*sv*sd*bc0Csc03i20*"),
            ("hpsa", "pci:v0000103Cd*sv*sd*bc01sc04i*"),
            ("odd", "pci:v*d*sv00001234sd*bc02sc00i*"),
            ("sata_mv", "pci:v000011ABd00007042sv*sd*bc*sc*i*"),
            ("virtio_blk", "virtio:d00000002v*"),
            ("xhci_pci", "pci:v*d*sv*sd*bc0Csc03i30*"),
        ]
        .map(|(module, alias)| (module.into(), vec![alias.into()]))
        .into();
        for (id, class, expected) in [
            ("10ec:8139", "0200", &["8139cp", "8139too"][..]),
            ("9005:0285", "0104", &["aacraid"]),
            ("8086:2922", "0106", &["ahci"]),
            ("11ab:7042", "0106", &["sata_mv"]),
            ("8086:2922", "", &[]),
            ("103c:ffff", "0104", &["hpsa"]),
            ("8086:a36d", "0c0330", &["xhci_pci"]),
            ("1af4:1001", "0100", &["virtio_blk"]),
            ("1af4:1042", "", &["virtio_blk"]),
            ("dead:beef", "0200", &[]),
        ] {
            let device = Device { id: id.into(), class: class.into(), ..Device::default() };
            assert_eq!(drivers(&aliases, &device), expected, "{id}");
        }
    }
}
