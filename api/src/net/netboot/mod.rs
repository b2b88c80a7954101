//! Booting from the network: the files of the `netboot` folder, who asks for them, and what each is offered.

pub mod v4;
pub mod v6;

use std::net::{IpAddr, SocketAddr};

use crate::arch::Arch;
use crate::config::Mac;

/// The files that a machine boots. Their names differ by architecture, so one folder can hold both sets.
pub struct Files {
    /// The kernel, its initramfs and its command line in one file, for UEFI.
    pub uki: &'static str,
    /// The same three for iPXE.
    pub kernel: &'static str,
    pub initramfs: &'static str,
    pub script: &'static str,
    /// iPXE itself: for UEFI, and then for any BIOS.
    pub ipxe: &'static [&'static str],
}

pub const IPXE_BIOS: &str = "undionly.kpxe";
pub const SITE_CONFIG: &str = "billet.toml";
/// The folder of the configs that are for one machine.
pub const HOSTS: &str = "hosts";
/// The kernel argument by which the script tells where it came from.
pub const URL_ARGUMENT: &str = "BOOTURL=";

/// The port on which firmware asks a boot server, once it has an address.
pub const BOOT_SERVER_PORT: u16 = 4011;
/// What the agent calls itself when it asks where the folder is. Otherwise it asks as UEFI's HTTP boot does.
const AGENT_CLASS: &[u8] = b"billet";

impl Files {
    pub const fn of(arch: Arch) -> Self {
        match arch {
            Arch::Amd64 => Self {
                uki: "billet.efi",
                kernel: "vmlinuz",
                initramfs: "initrd.img",
                script: "boot.ipxe",
                ipxe: &["snponly.efi", IPXE_BIOS],
            },
            Arch::Arm64 => Self {
                uki: "billet-arm64.efi",
                kernel: "vmlinuz-arm64",
                initramfs: "initrd-arm64.img",
                script: "boot-arm64.ipxe",
                ipxe: &["ipxe-arm64.efi"],
            },
        }
    }

    pub fn all(&self) -> Vec<&'static str> {
        [&[self.uki, self.kernel, self.initramfs, self.script], self.ipxe].concat()
    }
}

/// The number in RFC 4578's registry by which this machine's firmware asks for HTTP boot.
const OWN_HTTP_TYPE: u16 = if matches!(Arch::OWN, Arch::Arm64) { 19 } else { 16 };

fn http_class() -> Vec<u8> {
    format!("HTTPClient:Arch:{OWN_HTTP_TYPE:05}:UNDI:003001").into()
}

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
    /// Firmware for a processor that Billet does not run on, by its number in RFC 4578's registry.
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
    fn classify(vendor: &[u8], architecture: &[u8], user: &[u8], is_able_ipxe: bool) -> Option<(Self, Arch)> {
        let is_http = vendor.starts_with(b"HTTPClient");
        let rest = vendor.strip_prefix(if is_http { &b"HTTPClient"[..] } else { b"PXEClient" })?;
        let from_class = || str::from_utf8(rest.strip_prefix(b":Arch:")?.get(..5)?).ok()?.parse().ok();
        let architecture = architecture.first_chunk().copied().map(u16::from_be_bytes).or_else(from_class);
        let number = architecture.unwrap_or(0);
        let client = match number {
            16 | 19 if user.ends_with(AGENT_CLASS) => Self::Agent,
            16 | 19 => Self::UefiHttp,
            0 if is_able_ipxe && user.ends_with(b"iPXE") => Self::Ipxe,
            0 => Self::Bios,
            // iPXE would start the UKI with a command line of its own, in place of the one inside.
            7 | 9 | 11 if user.ends_with(b"iPXE") => Self::Ipxe,
            7 | 9 | 11 => Self::UefiPxe,
            other => Self::Other(other),
        };
        Some((client, if matches!(number, 11 | 19) { Arch::Arm64 } else { Arch::Amd64 }))
    }

    /// The path starts with the machine's address, so that the server knows who fetches what.
    pub fn offer(self, arch: Arch, mac: Mac, server: IpAddr, http_port: u16) -> Option<Offer> {
        let path = |file: &str| format!("{}/{file}", dashed(mac));
        let url = |file: &str| Offer::Http(format!("http://{}/{}", SocketAddr::new(server, http_port), path(file)));
        let Files { uki, script, .. } = Files::of(arch);
        match self {
            Self::Bios => Some(Offer::Tftp(path(IPXE_BIOS))),
            Self::UefiPxe => Some(Offer::Tftp(path(uki))),
            Self::UefiHttp | Self::Agent => Some(url(uki)),
            Self::Ipxe => Some(url(script)),
            Self::Other(_) => None,
        }
    }

    /// Firmware takes an answer only if it has the class that was asked in.
    fn class(self) -> &'static [u8] {
        if matches!(self, Self::UefiHttp | Self::Agent) { b"HTTPClient" } else { b"PXEClient" }
    }
}
