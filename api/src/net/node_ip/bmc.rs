//! Tells the link that leads only to the machine's own BMC. Its addresses look global, but no other machine reaches
//! them.

use std::net::{IpAddr, Ipv4Addr};

/// As vendors' udev rules and systemd name it.
const NAMES: [&str; 3] = ["idrac", "ilo", "bmc"];
/// The virtual NICs of Dell's iDRAC, HPE's iLO, Lenovo's XClarity, and AMI's and Insyde's firmware.
const USB_IDS: [&str; 5] = ["413c:a102", "03f0:2927", "04b3:4010", "046b:ffb0", "0b1f:03ee"];
const IDRAC_PREFIX: [u16; 4] = [0xfde1, 0x53ba, 0xe9a0, 0xde11];
const ILO_HOST: Ipv4Addr = Ipv4Addr::new(16, 1, 15, 2);
/// The host's end of the link at Dell, Supermicro and Lenovo.
const LINK_LOCAL_HOSTS: [Ipv4Addr; 4] = [
    Ipv4Addr::new(169, 254, 0, 2),
    Ipv4Addr::new(169, 254, 1, 2),
    Ipv4Addr::new(169, 254, 3, 1),
    Ipv4Addr::new(169, 254, 95, 120),
];

/// Takes a USB device's `VENDOR:PRODUCT`.
pub fn is_bmc_device(id: &str) -> bool {
    USB_IDS.contains(&id)
}

/// What is known of one link.
#[derive(Debug, Clone, Default)]
pub struct Evidence<'a> {
    pub name: &'a str,
    /// A bond, a bridge, a tunnel or the like, which no device stands behind.
    pub is_virtual: bool,
    pub is_usb: bool,
    /// `VENDOR:PRODUCT`, which only a live host knows.
    pub usb_id: Option<&'a str>,
    /// Link-local ones too.
    pub addresses: Vec<IpAddr>,
    pub has_default_route: bool,
}

impl Evidence<'_> {
    pub fn is_bmc_link(&self) -> bool {
        let is_vendors = |ip: &IpAddr| match ip {
            IpAddr::V4(ip) => *ip == ILO_HOST,
            IpAddr::V6(ip) => ip.segments().starts_with(&IDRAC_PREFIX),
        };
        if self.is_virtual {
            return false;
        }
        if NAMES.contains(&self.name.trim_end_matches(|c: char| c.is_ascii_digit()))
            || self.usb_id.is_some_and(is_bmc_device)
            || self.addresses.iter().any(is_vendors)
        {
            return true;
        }
        // An uplink may have a link-local IPv4 address too, so that counts only on a link that leads nowhere.
        let is_hosts_end = |ip: &IpAddr| match ip {
            IpAddr::V4(ip) => LINK_LOCAL_HOSTS.contains(ip) || (self.is_usb && ip.is_link_local()),
            IpAddr::V6(_) => false,
        };
        let has_other_ipv4 = self.addresses.iter().any(|ip| ip.is_ipv4() && crate::ip::is_routable(*ip));
        self.addresses.iter().any(is_hosts_end) && !has_other_ipv4 && !self.has_default_route
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link<'a>(name: &'a str, addresses: &str) -> Evidence<'a> {
        let addresses = addresses.split(' ').map(|ip| ip.parse().unwrap()).collect();
        Evidence { name, addresses, ..Evidence::default() }
    }

    #[test]
    fn a_bmcs_link_is_known_by_its_name_its_device_or_its_addresses() {
        for (link, expected) in [
            (link("idrac", "fd00:1::2"), true),
            (link("bmc0", "10.0.0.2"), true),
            (Evidence { has_default_route: true, ..link("eth2", "fde1:53ba:e9a0:de11::5") }, true),
            (link("enp1s0f4u4", "16.1.15.2"), true),
            (link("enp0s20f0u1u6", "169.254.95.120 fd00:1::2"), true),
            (Evidence { is_usb: true, ..link("usb0", "169.254.7.7 fd00:1::2") }, true),
            (Evidence { usb_id: Some("046b:ffb0"), ..link("eth2", "10.0.0.2") }, true),
            (Evidence { is_usb: true, usb_id: Some("0bda:8153"), ..link("eth0", "192.0.2.5") }, false),
            (Evidence { has_default_route: true, ..link("eth0", "169.254.1.2 2001:db8::5") }, false),
            (link("eth0", "169.254.1.2 192.0.2.5"), false),
            (link("eth0", "169.254.7.7 2001:db8::5"), false),
            (Evidence { is_virtual: true, ..link("bmc", "192.0.2.5") }, false),
        ] {
            assert_eq!(link.is_bmc_link(), expected, "{link:?}");
        }
    }
}
