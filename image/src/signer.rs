//! Signs kernel images, and predicts what a TPM will measure of them.

use std::cell::RefCell;

use anyhow::Result;
use billet_api::trust::{Approval, Digest};
use billet_tpm::measure;

use crate::inputs::Unpacked;
use crate::keys::Keys;
use crate::uki;

pub(crate) struct Signing {
    pub keys: Keys,
    /// Those that the release takes hosts from.
    pub former: Option<Keys>,
    pub tools: Unpacked,
    /// For the firmware, unless it is not to enrol them.
    pub variables: Vec<(String, Vec<u8>)>,
    /// What a host that runs from memory needs beside the usual.
    pub for_install: Vec<u8>,
    pub predicted: RefCell<Vec<Digest>>,
}

impl Signing {
    /// The former key signs second. So a host that starts the program under it has shown that its firmware takes
    /// several signatures, and any firmware takes the first.
    pub fn program(&self, unsigned: &[u8]) -> Result<Vec<u8>> {
        let signed = self.keys.sign(&self.tools, unsigned)?;
        match self.former.as_ref().filter(|former| former.signer.authorities != self.keys.signer.authorities) {
            Some(former) => former.sign(&self.tools, &signed),
            None => Ok(signed),
        }
    }

    pub fn kernel_image(&self, unsigned: &[u8]) -> Result<Vec<u8>> {
        let sections = uki::sections(unsigned)?;
        let pcr11 = measure::kernel_image(|name| sections.get(name).copied());
        self.predicted.borrow_mut().push(pcr11);
        let former_signature = self.former.as_ref().map(|former| former.policy.approve(pcr11).signature);
        let approval = serde_json::to_vec(&Approval { former_signature, ..self.keys.policy.approve(pcr11) })?;
        self.program(&uki::append_sections(unsigned, &[(".pcrsig", &approval)])?)
    }
}
