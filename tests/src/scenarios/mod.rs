//! The scenarios, a file per theme. Each has a lab of its own, and boots the image as it is shipped.

mod enrol;
mod main_job;
mod net;
mod ops;
mod tools;

use anyhow::Result;
use billet_qemu::Lab;

use crate::support::Kit;

pub struct Scenario {
    pub name: &'static str,
    pub story: fn(&Kit, &Lab) -> Result<()>,
    /// Left out unless it is named or `--all` is given.
    pub long: bool,
}

const fn default(name: &'static str, story: fn(&Kit, &Lab) -> Result<()>) -> Scenario {
    Scenario { name, story, long: false }
}

const fn long(name: &'static str, story: fn(&Kit, &Lab) -> Result<()>) -> Scenario {
    Scenario { name, story, long: true }
}

pub const SCENARIOS: &[Scenario] = &[
    default("main-join", main_job::join),
    default("main-out-of-band", main_job::out_of_band),
    default("main-reboot", main_job::reboot),
    default("main-refuse", main_job::refuse),
    default("main-crash", main_job::crash),
    default("main-image", tools::image),
    default("main-labs", tools::labs),
    default("enrol-config", enrol::config),
    default("enrol-review", enrol::review),
    default("enrol-flood", enrol::flood),
    long("enrol-renew", enrol::renew),
    default("net-static", net::fixed),
    long("net-own-plugin", net::own_plugin),
    default("ops-hardware", ops::hardware),
    default("ops-power", ops::power),
];
