//! Types and decisions that hosts, the server and the tools share. Nothing here does I/O.

pub mod config;
pub mod control_plane;
pub mod dhcp;
pub mod disk;
pub mod identity;
pub mod input;
pub mod logins;
pub mod marks;
pub mod message;
pub mod name;
pub mod netboot;
pub mod node_ip;
pub mod nodeup;
pub mod ops;
pub mod pod_ranges;
pub mod record;
pub mod release;
pub mod signed;
pub mod statement;
pub mod succession;
pub mod text;
pub mod trust;
pub mod update;
pub mod version;
