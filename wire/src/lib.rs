//! The links from a host to its enrolment server and to the API server. Simulated hosts use them as the agent does.

mod api_server;
mod client;
mod csr;
mod document;
pub mod tls;

pub use api_server::{ApiServer, Lines};
pub use client::{Client, LinkError};
pub use csr::Request;
pub use document::Document;
