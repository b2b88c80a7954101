//! The one secret that the TPM gives in each boot, and the keys that derive from it.
//!
//! A short-lived child of PID 1 asks for it in the initramfs, and extends PCR 11, so that nothing can ask again. Anyone
//! with the disk can write an unencrypted STATE, and so become root. Before such a STATE is read, the keys that guard
//! any other are therefore deleted, and PCR 11 is marked.

use std::fs;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use billet_api::trust::{Approval, Digest, Signer};
use billet_tpm::measure::{INHERITED, LEAVE_INITRD};

use super::rotation;
use crate::paths::SEAL;
use crate::{console, files, firmware};

/// Where the stub puts the `.pcrsig` section.
const APPROVAL: &str = "/.extra/tpm2-pcr-signature.json";
/// Beside the keys: why there are none, and that PCR 11 has been marked.
const FAULT: &str = "fault";
const MARKED: &str = "marked";

fn beside_keys(name: &str) -> String {
    format!("{SEAL}/{name}")
}

#[derive(Clone, Copy)]
pub enum Purpose {
    /// The seed of a host with no disk.
    Identity,
    /// For a STATE that has always been encrypted, and for one that has not.
    Clean,
    Inherited,
}

/// Which of the TPM's secrets a key is from. The other two exist only in a release that rotates the operator's keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Generation {
    Current,
    /// Under the former policy key.
    Former,
    /// The same with the firmware's former keys and with its new ones.
    Bridge,
}

impl Generation {
    pub const ALL: [Self; 3] = [Self::Current, Self::Former, Self::Bridge];
}

impl Purpose {
    const ALL: [Self; 3] = [Self::Identity, Self::Clean, Self::Inherited];

    pub fn of_state(inherited: bool) -> Self {
        if inherited { Self::Inherited } else { Self::Clean }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Identity => "identity",
            Self::Clean => "clean",
            Self::Inherited => "inherited",
        }
    }

    pub fn derive(self, secret: &Digest) -> Digest {
        secret.derive(self.name())
    }

    fn path(self, generation: Generation) -> String {
        let ending = match generation {
            Generation::Current => "",
            Generation::Former => "-former",
            Generation::Bridge => "-bridge",
        };
        beside_keys(self.name()) + ending
    }

    pub fn key_of(self, generation: Generation) -> Option<Digest> {
        fs::read(self.path(generation)).ok().and_then(|key| key.try_into().ok()).map(Digest)
    }

    /// An error says why this boot has none.
    pub fn key(self) -> Result<Digest> {
        self.key_of(Generation::Current).with_context(|| match fs::read_to_string(beside_keys(FAULT)) {
            Ok(fault) => fault,
            Err(_) if !super::has_tpm() => "there is no TPM 2.0".into(),
            Err(_) if super::signer().is_none() => "this image is not signed".into(),
            Err(_) => "this boot has given up the TPM's key; reboot".into(),
        })
    }

    pub fn forget(self) -> Result<()> {
        for path in Generation::ALL.map(|generation| self.path(generation)) {
            if fs::exists(&path)? {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

pub fn forget_all() -> Result<()> {
    Purpose::ALL.into_iter().try_for_each(Purpose::forget)
}

/// For PID 1, which finds the root meanwhile.
pub fn begin() -> Result<Option<Child>> {
    super::keep_signing()?;
    // The seal would stay open, for whoever brought the TPM back later.
    let is_hidden = !super::has_tpm() && firmware::loader_text("StubPcrKernelImage").is_some();
    ensure!(
        !(is_hidden && super::signer().is_some()),
        "the firmware has used a TPM that the kernel cannot reach; switch it off in the firmware's setup"
    );
    Ok(super::has_tpm().then(|| Command::new("/init").arg("seal").spawn()).transpose()?)
}

pub fn finish(child: Option<Child>) -> Result<()> {
    let is_closed = child.map_or(Ok(true), |mut child| child.wait().map(|status| status.success()))?;
    // An unsigned image can unseal no disk, so a failing TPM need not stop it.
    ensure!(is_closed || super::signer().is_none(), "the TPM has not taken the measurement that closes its seal");
    Ok(())
}

/// What can be had of a rotation's secrets. Without one, the host stays with the keys that it has.
fn of_rotation(signer: &Signer) -> Vec<(Generation, Digest)> {
    let (Some(rotation), Ok(approval)) = (rotation::of_release(), files::read_json::<Approval>(APPROVAL)) else {
        return Vec::new();
    };
    let by_former = Approval { signature: approval.former_signature.clone().unwrap_or_default(), ..approval.clone() };
    let former = super::tpm().and_then(|mut tpm| tpm.secret(Some((&rotation.former.policy_key, &by_former))));
    let bridge = || {
        let other = rotation::other_pcr7(&rotation)?;
        super::tpm()?.bridge((&signer.policy_key, &approval), other)
    };
    let bridge = (rotation.db != rotation.former_db).then(bridge);
    let all = [(Generation::Former, former)].into_iter().chain(bridge.map(|secret| (Generation::Bridge, secret)));
    let tell = |error: &anyhow::Error| console::line(&format!("tpm: for the rotation of keys: {error:#}"));
    all.filter_map(|(generation, secret)| Some((generation, secret.inspect_err(tell).ok()?))).collect()
}

/// `billet-agent seal`
pub fn run() -> Result<()> {
    let signer = super::signer();
    let ask = || match &signer {
        None => super::tpm()?.secret(None),
        Some(signer) => {
            let approval = files::read_json::<Approval>(APPROVAL).context("it was not started as one kernel image")?;
            super::tpm()?.secret(Some((&signer.policy_key, &approval)))
        }
    };
    let secret = ask();
    let others = signer.as_ref().map(of_rotation).unwrap_or_default();
    let closed = super::tpm().and_then(|mut tpm| tpm.extend(11, LEAVE_INITRD));
    closed.inspect_err(|error| console::line(&format!("tpm: {error:#}")))?;
    let purposes = if signer.is_some() { &Purpose::ALL[..] } else { &[Purpose::Identity] };
    let keep = |generation: Generation, secret: &Digest| {
        purposes.iter().try_for_each(|one| files::write(one.path(generation), one.derive(secret).0, files::SECRET))
    };
    others.iter().try_for_each(|(generation, secret)| keep(*generation, secret))?;
    match secret {
        Ok(secret) => keep(Generation::Current, &secret),
        Err(error) => files::write(beside_keys(FAULT), format!("{error:#}"), files::PUBLIC),
    }
}

/// Must succeed before anything is read from a STATE that has ever been unencrypted.
pub fn inherit() -> Result<()> {
    Purpose::Identity.forget().and(Purpose::Clean.forget())?;
    if super::has_tpm() && super::signer().is_some() && !fs::exists(beside_keys(MARKED))? {
        super::tpm()?.extend(11, INHERITED)?;
        files::write(beside_keys(MARKED), "", files::PUBLIC)?;
    }
    Ok(())
}
