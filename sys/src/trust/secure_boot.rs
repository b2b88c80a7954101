//! Whether Secure Boot is on, and giving the operator's keys to firmware in setup mode (UEFI 32.3).

use anyhow::{Context, Result, ensure};
use billet_api::trust::{AUTHENTICATED, KeyEnrolment, SecureBoot, VARIABLES};

use crate::firmware::{self, GLOBAL};

pub(super) const SECURITY_DATABASE: &str = "d719b2cb-3d3a-4596-a3bc-dad00e67656f";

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

/// The values of the [`VARIABLES`], if the firmware would take them and this image has them. `read` gives a file.
pub fn keys_to_enrol(read: impl Fn(&str) -> Option<Vec<u8>>) -> Option<Vec<Vec<u8>>> {
    // Without the stub, something unsigned has started the kernel, and would never start again.
    if state() != SecureBoot::SetupMode || super::signer().is_none() || firmware::loader_text("StubInfo").is_none() {
        return None;
    }
    VARIABLES.iter().map(|name| read(&format!("{name}.auth"))).collect()
}

pub fn enrol(values: &[Vec<u8>]) -> Result<()> {
    for (name, value) in VARIABLES.into_iter().zip(values) {
        let variable = format!("{name}-{}", if name == "db" { SECURITY_DATABASE } else { GLOBAL });
        firmware::change(|| firmware::write(&variable, AUTHENTICATED, value))
            .with_context(|| format!("the firmware refuses {name}"))?;
    }
    ensure!(firmware::global("PK").is_some(), "the firmware has not kept the keys");
    Ok(())
}

/// What bears on whether a machine still works under the operator's keys alone.
pub struct Machine {
    pub is_virtual: bool,
    /// How many option ROMs and drivers the TPM's log shows, or why it cannot tell.
    pub external_drivers: Result<usize, String>,
    /// Whether a disk is sealed to the firmware's present keys.
    pub is_sealed: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Enrol,
    Off,
    /// With the cause and the remedy.
    Unsafe(String),
}

pub fn judge(setting: KeyEnrolment, machine: &Machine) -> Verdict {
    const RISK: &str = "which can leave the machine with no screen, network or disk";
    let cause = match (setting, &machine.external_drivers) {
        (KeyEnrolment::Off, _) => return Verdict::Off,
        (KeyEnrolment::Force, _) => return Verdict::Enrol,
        _ if machine.is_sealed => "the disk is sealed without them, and would need `billet trust unlock`".into(),
        _ if machine.is_virtual => return Verdict::Enrol,
        (_, Ok(0)) => return Verdict::Enrol,
        (_, Ok(count)) => format!("they may stop option ROMs (the TPM's log shows {count}), {RISK}"),
        (_, Err(cause)) => format!("nothing shows that they would stop no option ROM ({cause}), {RISK}"),
    };
    Verdict::Unsafe(format!(
        "this image's keys are not enrolled: {cause}; set install.secure_boot = \"force\" to enrol them, or \"off\""
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_enrolled_unasked_only_on_proof_that_the_machine_goes_on_working() {
        let no_log = || Err("there is no TPM 2.0".to_owned());
        for (is_virtual, external_drivers, is_sealed, cause) in [
            (false, Ok(0), false, None),
            (true, Ok(2), false, None),
            (true, no_log(), false, None),
            (false, Ok(2), false, Some("the TPM's log shows 2")),
            (false, no_log(), false, Some("there is no TPM 2.0")),
            (false, Ok(0), true, Some("billet trust unlock")),
            (true, Ok(0), true, Some("billet trust unlock")),
        ] {
            let machine = Machine { is_virtual, external_drivers, is_sealed };
            match (judge(KeyEnrolment::default(), &machine), cause) {
                (Verdict::Enrol, None) => {}
                (Verdict::Unsafe(message), Some(cause)) => {
                    assert!(
                        message.contains(cause) && message.contains("install.secure_boot = \"force\""),
                        "{message}"
                    );
                }
                wrong => panic!("{wrong:?}"),
            }
            assert_eq!(judge(KeyEnrolment::Force, &machine), Verdict::Enrol);
            assert_eq!(judge(KeyEnrolment::Off, &machine), Verdict::Off);
        }
    }
}
