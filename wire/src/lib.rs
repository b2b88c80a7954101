//! The link from a host to its enrolment server. Simulated hosts use it just as the agent does.

mod client;
mod csr;
pub mod tls;

pub use client::{Client, LinkError};
pub use csr::Request;
