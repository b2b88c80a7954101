//! The kinds of value in a site config. Each is checked as it is read, so an invalid one cannot be built.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use data_encoding::{BASE64, HEXLOWER_PERMISSIVE};
use ipnet::IpNet;
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use serde::de::{self, Deserialize, Deserializer};

use crate::name::DnsName;
use crate::text::serde_as_text;

/// A machine, by address or by name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Ip(IpAddr),
    Name(DnsName),
}

impl FromStr for Peer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(ip) => Ok(Self::Ip(ip)),
            Err(_) if text.is_empty() => Err("the address is empty".into()),
            Err(_) if text.chars().all(|c| c.is_ascii_digit() || c == '.') || text.contains(':') => {
                Err(format!("{text:?} is not an IP address"))
            }
            Err(_) => text.parse().map(Self::Name),
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// Checks a URL and splits out its host and port.
fn parse_url(text: &str, schemes: &[&str]) -> Result<(http::Uri, Peer, Option<u16>), String> {
    if text.is_empty() {
        return Err("the address is empty".into());
    }
    let expected = || format!("{text:?} is not of the form {}://HOST[:PORT]", schemes.join(" or "));
    let uri: http::Uri = text.parse().map_err(|_| expected())?;
    let authority = uri.authority().filter(|_| uri.scheme_str().is_some_and(|scheme| schemes.contains(&scheme)));
    let authority = authority.ok_or_else(expected)?;
    if authority.as_str().contains('@') {
        return Err("an address must not hold a user name or password: a site config is public".into());
    }
    let port = authority.port_u16().filter(|port| *port != 0);
    if port.is_none() && authority.as_str() != authority.host() {
        return Err(format!("the port in {text:?} is not between 1 and 65535"));
    }
    if uri.query().is_some() || text.contains('#') {
        return Err(expected());
    }
    let peer = authority.host().trim_matches(['[', ']']).parse()?;
    Ok((uri, peer, port))
}

/// An HTTPS server: `https://HOST[:PORT]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub peer: Peer,
    pub port: u16,
}

impl Endpoint {
    /// The name or address, without brackets.
    pub fn host(&self) -> String {
        self.peer.to_string()
    }

    pub fn ip(&self) -> Option<IpAddr> {
        match self.peer {
            Peer::Ip(ip) => Some(ip),
            Peer::Name(_) => None,
        }
    }

    /// Whether this means a different machine to everyone who reads it.
    pub fn is_local(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_loopback() || ip.is_unspecified()) || self.host() == "localhost"
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (uri, peer, port) = parse_url(text, &["https"])?;
        if uri.path() != "/" {
            return Err(format!("{text:?} has a path; give only https://HOST[:PORT]"));
        }
        Ok(Self { peer, port: port.unwrap_or(443) })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.peer {
            Peer::Ip(IpAddr::V6(ip)) => write!(f, "https://[{ip}]:{}", self.port),
            peer => write!(f, "https://{peer}:{}", self.port),
        }
    }
}

/// A registry as image names spell it, `HOST[:PORT]`, or `*` for all that have no entry of their own.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Registry(String);

impl FromStr for Registry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse_url(&format!("https://{text}"), &["https"]) {
            _ if text == "*" => Ok(Self(text.into())),
            Ok(_) if !text.contains('/') => Ok(Self(text.to_ascii_lowercase())),
            _ => Err(format!("{text:?} is not a registry: write HOST or HOST:PORT, as in an image name")),
        }
    }
}

impl fmt::Display for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The URL of a registry mirror or of a proxy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mirror(String);

impl Mirror {
    /// What follows the host and port, without slashes at its ends.
    pub fn path(&self) -> &str {
        self.0.splitn(4, '/').nth(3).unwrap_or_default().trim_matches('/')
    }
}

impl FromStr for Mirror {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_url(text, &["https", "http"]).map(|_| Self(text.into()))
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// `HOST:PORT`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostPort(pub Peer, pub u16);

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = format!("https://{}", text.trim()).parse::<Endpoint>().ok();
        let url = url.filter(|url| text.trim().ends_with(&format!(":{}", url.port)));
        let cause =
            || format!("{text:?} is not of the form HOST:PORT, such as a.example.com:6514 or [2001:db8::1]:6514");
        url.map(|url| Self(url.peer, url.port)).ok_or_else(cause)
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Peer::Ip(ip) => std::net::SocketAddr::new(*ip, self.1).fmt(f),
            Peer::Name(name) => write!(f, "{name}:{}", self.1),
        }
    }
}

serde_as_text!(HostPort);

/// What is reached without the proxy: a domain with all below it, an address or a range.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bypass(String);

impl FromStr for Bypass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.contains('/') {
            true => text.parse::<Cidr>().map(|range| Self(range.to_string())),
            false => {
                text.trim_start_matches("*.").trim_start_matches('.').parse::<Peer>().map(|peer| Self(peer.to_string()))
            }
        }
    }
}

impl fmt::Display for Bypass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One or more certificates in PEM. Nothing else is let through, least of all a private key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Certificates(Vec<CertificateDer<'static>>);

impl Certificates {
    pub fn der(&self) -> &[CertificateDer<'static>] {
        &self.0
    }

    /// Each certificate of these bundles once, but for those in `except`.
    pub fn join(bundles: &[Option<&Self>], except: &[Option<&Self>]) -> Option<Self> {
        let mut all = Vec::new();
        for der in bundles.iter().flatten().flat_map(|bundle| &bundle.0) {
            if !all.contains(der) && !except.iter().flatten().any(|bundle| bundle.0.contains(der)) {
                all.push(der.clone());
            }
        }
        (!all.is_empty()).then_some(Self(all))
    }

    pub fn from_der(all: Vec<Vec<u8>>) -> Option<Self> {
        (!all.is_empty() && all.iter().all(|der| is_whole(der)))
            .then(|| Self(all.into_iter().map(Into::into).collect()))
    }
}

impl FromStr for Certificates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("PRIVATE KEY") {
            return Err("this holds a private key; give only certificates, because a site config is public".into());
        }
        let lines: Vec<&str> = text.lines().map(str::trim).collect();
        match CertificateDer::pem_slice_iter(lines.join("\n").as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(all) if !all.is_empty() && all.iter().all(|der| is_whole(der)) => Ok(Self(all)),
            Ok(all) if all.is_empty() => Err("expected PEM text that starts with -----BEGIN CERTIFICATE-----".into()),
            _ => Err("a certificate is cut short or damaged".into()),
        }
    }
}

/// Whether a certificate is as long as its outer SEQUENCE says, which a lost line of PEM would break.
fn is_whole(der: &[u8]) -> bool {
    match der {
        [0x30, 0x81, length, body @ ..] => usize::from(*length) == body.len(),
        [0x30, 0x82, high, low, body @ ..] => usize::from(u16::from_be_bytes([*high, *low])) == body.len(),
        _ => false,
    }
}

impl fmt::Display for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for der in &self.0 {
            f.write_str("-----BEGIN CERTIFICATE-----\n")?;
            der.chunks(48).try_for_each(|line| writeln!(f, "{}", BASE64.encode(line)))?;
            f.write_str("-----END CERTIFICATE-----\n")?;
        }
        Ok(())
    }
}

/// An Ethernet address, in either case, with colons, dashes, dots or nothing between its parts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mac(pub [u8; 6]);

impl FromStr for Mac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = HEXLOWER_PERMISSIVE.decode(text.replace([':', '-', '.'], "").as_bytes()).ok();
        let bytes = bytes.and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or_else(|| format!("{text:?} is not a MAC address such as 00:00:5e:00:53:01"))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// An entry of `node.ip_subnets`: a range to choose from or, after `!`, one to avoid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Subnet {
    pub net: IpNet,
    pub excluded: bool,
}

impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rest = text.strip_prefix('!');
        Ok(Self { net: rest.unwrap_or(text).trim().parse::<Cidr>()?.0.trunc(), excluded: rest.is_some() })
    }
}

impl fmt::Display for Subnet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.excluded { "!" } else { "" }, self.net)
    }
}

/// Reads an [`IpNet`] with an error that shows the expected form.
struct Cidr(IpNet);

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The standard library refuses leading zeros, which some tools read as octal; ipnet does not.
        let strict = text.split_once('/').is_some_and(|(address, _)| address.parse::<IpAddr>().is_ok());
        text.parse().ok().filter(|_| strict).map(Self).ok_or_else(|| {
            format!("{text:?} is not an address with a prefix length, such as 192.0.2.0/24 or 2001:db8::/64")
        })
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

pub(super) fn cidr<'de, D: Deserializer<'de>>(deserializer: D) -> Result<IpNet, D::Error> {
    Cidr::deserialize(deserializer).map(|cidr| cidr.0)
}

pub(super) fn cidrs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    Vec::<Cidr>::deserialize(deserializer).map(|all| all.into_iter().map(|cidr| cidr.0).collect())
}

/// A size in bytes: a number, or text such as `"500GB"` or `"1.5 TiB"`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "expected a number of bytes, or a size such as \"500GB\" or \"64GiB\"";
        let bytes = match toml::Value::deserialize(deserializer)? {
            toml::Value::Integer(bytes) => u64::try_from(bytes).ok(),
            toml::Value::String(text) => text.parse().ok().map(|size: bytesize::ByteSize| size.as_u64()),
            _ => None,
        };
        bytes.map(Self).ok_or_else(|| de::Error::custom(EXPECTED))
    }
}

serde_as_text!(Bypass);
serde_as_text!(Certificates);
serde_as_text!(Cidr);
serde_as_text!(Endpoint);
serde_as_text!(Mac);
serde_as_text!(Mirror);
serde_as_text!(Peer);
serde_as_text!(Registry);
serde_as_text!(Subnet);
