//! Booting from the network: the files of the `netboot` folder, who asks for them, and what each is offered.

pub mod v4;
pub mod v6;

use std::net::{IpAddr, SocketAddr};

use crate::config::Mac;

/// The kernel, its initramfs and its command line in one file, for UEFI.
pub const UKI: &str = "billet.efi";
/// The same three for iPXE.
pub const KERNEL: &str = "vmlinuz";
pub const INITRAMFS: &str = "initrd.img";
pub const SCRIPT: &str = "boot.ipxe";
/// iPXE itself.
pub const IPXE_BIOS: &str = "undionly.kpxe";
pub const IPXE_UEFI: &str = "snponly.efi";
pub const SITE_CONFIG: &str = "billet.toml";
/// The folder of the configs that are for one machine.
pub const HOSTS: &str = "hosts";
/// The kernel argument by which the script tells where it came from.
pub const URL_ARGUMENT: &str = "BOOTURL=";

/// The port on which firmware asks a boot server, once it has an address.
pub const BOOT_SERVER_PORT: u16 = 4011;
/// What the agent calls itself when it asks where the folder is. Otherwise it asks as UEFI's HTTP boot does.
const AGENT_CLASS: &[u8] = b"billet";
const HTTP_CLASS: &[u8] = b"HTTPClient:Arch:00016:UNDI:003001";

/// A MAC address as file names have it.
pub fn dashed(mac: Mac) -> String {
    mac.to_string().replace(':', "-")
}

/// The folder of an `http://` URL that names either a folder or one of the files to boot. It ends in a slash.
pub fn folder_of(url: &str) -> Option<String> {
    let url = url.trim_end_matches('\0').trim();
    let uri: http::Uri = url.parse().ok().filter(|_| url.starts_with("http://") && !url.contains('@'))?;
    let (above, last) = uri.path().rsplit_once('/')?;
    let is_file = last.is_empty() || last.ends_with(".efi") || last.ends_with(".ipxe");
    Some(format!("http://{}{}/", uri.authority()?, if is_file { above } else { uri.path() }))
}

/// What asks for something to boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Client {
    /// The PXE ROM of a BIOS, or an iPXE in it that lacks what the script needs.
    Bios,
    UefiPxe,
    UefiHttp,
    Ipxe,
    /// Billet's own initramfs.
    Agent,
    /// Firmware for a processor that the image does not run on, by its number in RFC 4578's registry.
    Other(u16),
}

/// Where a client is sent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Offer {
    /// A path on the same server.
    Tftp(String),
    Http(String),
}

impl Client {
    /// Nothing for what is no boot client.
    fn classify(vendor: &[u8], architecture: &[u8], user: &[u8], is_able_ipxe: bool) -> Option<Self> {
        let is_http = vendor.starts_with(b"HTTPClient");
        let rest = vendor.strip_prefix(if is_http { &b"HTTPClient"[..] } else { b"PXEClient" })?;
        let from_class = || str::from_utf8(rest.strip_prefix(b":Arch:")?.get(..5)?).ok()?.parse().ok();
        let architecture = architecture.first_chunk().copied().map(u16::from_be_bytes).or_else(from_class);
        Some(match architecture.unwrap_or(0) {
            16 if user.ends_with(AGENT_CLASS) => Self::Agent,
            16 => Self::UefiHttp,
            0 if is_able_ipxe && user.ends_with(b"iPXE") => Self::Ipxe,
            0 => Self::Bios,
            // iPXE would start the UKI with a command line of its own, in place of the one inside.
            7 | 9 if user.ends_with(b"iPXE") => Self::Ipxe,
            7 | 9 => Self::UefiPxe,
            other => Self::Other(other),
        })
    }

    /// The path starts with the machine's address, so that the server knows who fetches what.
    pub fn offer(self, mac: Mac, server: IpAddr, http_port: u16) -> Option<Offer> {
        let path = |file: &str| format!("{}/{file}", dashed(mac));
        let url = |file: &str| Offer::Http(format!("http://{}/{}", SocketAddr::new(server, http_port), path(file)));
        match self {
            Self::Bios => Some(Offer::Tftp(path(IPXE_BIOS))),
            Self::UefiPxe => Some(Offer::Tftp(path(UKI))),
            Self::UefiHttp | Self::Agent => Some(url(UKI)),
            Self::Ipxe => Some(url(SCRIPT)),
            Self::Other(_) => None,
        }
    }

    /// Firmware takes an answer only if it has the class that was asked in.
    fn class(self) -> &'static [u8] {
        if matches!(self, Self::UefiHttp | Self::Agent) { b"HTTPClient" } else { b"PXEClient" }
    }
}
