//! Looking at the network from a host: probes, and captured packets.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::trust::Bytes;

/// The most bytes of a packet that are captured.
pub const MAX_SNAP: u32 = 65_535;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    Ping,
    Dns,
    Tcp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Probe {
    pub method: Method,
    /// A name or an address.
    #[cfg_attr(feature = "schema", schemars(length(max = 253)))]
    pub target: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
}

/// How one try went.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub target: String,
    pub ok: bool,
    pub milliseconds: f64,
    pub detail: String,
}

/// A packet must fit all that is given.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct Capture {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(length(max = 15)))]
    pub link: Option<String>,
    /// Its source or its destination.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// How many bytes of each to keep.
    pub snap: u32,
}

/// A line of the answer to a [`Capture`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Captured {
    Packet {
        /// Since the epoch.
        microseconds: u64,
        /// What `bytes` would have had, had it not been cut.
        length: u32,
        /// With a header of libpcap's LINKTYPE_LINUX_SLL2.
        bytes: Bytes,
    },
    /// How many came too fast, since the last such line. It is also sent when there is nothing else to say.
    Dropped(u32),
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = crate::text::brief(&self.target, 253);
        match self.method {
            Method::Ping => write!(f, "a ping of {target}"),
            Method::Dns => write!(f, "a look-up of {target}"),
            Method::Tcp => write!(f, "a connection to port {} of {target}", self.port.unwrap_or(0)),
        }
    }
}

impl fmt::Display for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "a capture on {}",
            self.link.as_deref().map_or("all links".into(), |link| crate::text::brief(link, 15))
        )?;
        self.address.iter().try_for_each(|address| write!(f, ", of {address}"))?;
        self.port.iter().try_for_each(|port| write!(f, ", of port {port}"))
    }
}
