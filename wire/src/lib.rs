//! The links from a host to its enrolment server, to kops-controller, to the API server and to web servers.
//!
//! Simulated hosts use them as the agent does, and an operator calls on the server as a host does.

mod api_server;
mod authority;
mod client;
mod csr;
mod document;
pub mod hook;
pub mod kops;
mod link;
mod listen;
mod serve;
mod stream;
#[cfg(target_os = "linux")]
pub mod syslog;
pub mod tls;
pub mod web;

pub use api_server::{ApiServer, Lines, Proof};
pub use client::{Client, ConnectError};
pub use csr::Request;
pub use document::Document;
pub use link::LinkError;
pub use listen::{accept, listen};
pub use serve::serve;
pub use stream::Stream;
