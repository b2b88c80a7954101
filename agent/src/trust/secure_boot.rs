//! Whether Secure Boot is on, and giving the operator's keys to firmware in setup mode (UEFI 32.3).

use std::fs;

use anyhow::{Context, Result, ensure};
use billet_api::trust::{AUTHENTICATED, SecureBoot, VARIABLES};

use crate::files::EFI_VARIABLES;
use crate::firmware::{self, GLOBAL};

const SECURITY_DATABASE: &str = "d719b2cb-3d3a-4596-a3bc-dad00e67656f";

pub fn state() -> SecureBoot {
    match ["SecureBoot", "SetupMode"].map(|name| firmware::global(name).is_some_and(|value| value == [1])) {
        [_, true] => SecureBoot::SetupMode,
        [true, false] => SecureBoot::On,
        [false, false] => SecureBoot::Off,
    }
}

/// Whether only what is in the image may say whom to trust.
pub fn is_enforced() -> bool {
    super::signer().is_some() && state() == SecureBoot::On
}

/// Returns whether the firmware has taken the keys. `read` gives the file of a variable.
pub fn enrol(read: impl Fn(&str) -> Option<Vec<u8>>) -> Result<bool> {
    // Without the stub, something unsigned has started the kernel, and would never start again.
    if state() != SecureBoot::SetupMode || super::signer().is_none() || firmware::loader_text("StubInfo").is_none() {
        return Ok(false);
    }
    let values: Option<Vec<Vec<u8>>> = VARIABLES.iter().map(|name| read(&format!("{name}.auth"))).collect();
    let Some(values) = values else { return Ok(false) };
    for (name, value) in VARIABLES.into_iter().zip(values) {
        let path = format!("{EFI_VARIABLES}/{name}-{}", if name == "db" { SECURITY_DATABASE } else { GLOBAL });
        let write = || {
            fs::exists(&path)?.then(|| firmware::make_mutable(&path)).transpose()?;
            Ok(fs::write(&path, [&AUTHENTICATED[..], &value].concat())?)
        };
        firmware::change(write).with_context(|| format!("the firmware refuses {name}"))?;
    }
    ensure!(firmware::global("PK").is_some(), "the firmware has not kept the keys");
    Ok(true)
}
