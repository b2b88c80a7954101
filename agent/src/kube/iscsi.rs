//! Runs iscsid, where the image has it. Storage drivers reach it through the host's iscsiadm.

use std::fs;

use anyhow::Result;
use billet_api::identity::Fingerprint;
use billet_sys::modules::Index;

use super::service::Service;

const PROGRAM: &str = "/usr/bin/iscsid";
const NAME_FILE: &str = "/etc/iscsi/initiatorname.iscsi";

pub fn declare(fingerprint: Fingerprint) -> Result<()> {
    if !fs::exists(PROGRAM)? {
        return Ok(());
    }
    Index::open()?.require("iscsi_tcp")?;
    ["/run/lock/iscsi", "/var/lib/iscsi"].iter().try_for_each(fs::create_dir_all)?;
    let name = format!("InitiatorName=iqn.2026-01.dev.billet:{}\n", fingerprint.label());
    let command = [PROGRAM, "--foreground"].map(String::from).into();
    Service { command, settings: vec![(NAME_FILE.into(), name)], ..Service::default() }.declare("iscsid")
}
