//! Signs kernel images, and predicts what a TPM will measure of them.

use std::cell::RefCell;

use anyhow::Result;
use billet_api::trust::Digest;
use billet_tpm::measure;

use crate::inputs::Unpacked;
use crate::keys::Keys;
use crate::uki;

pub(crate) struct Signing {
    pub keys: Keys,
    pub tools: Unpacked,
    /// For the firmware, unless it is not to enrol them.
    pub variables: Vec<(String, Vec<u8>)>,
    /// What a host that runs from memory needs beside the usual.
    pub for_install: Vec<u8>,
    pub predicted: RefCell<Vec<Digest>>,
}

impl Signing {
    pub fn kernel_image(&self, unsigned: &[u8]) -> Result<Vec<u8>> {
        let sections = uki::sections(unsigned)?;
        let pcr11 = measure::kernel_image(|name| sections.get(name).copied());
        self.predicted.borrow_mut().push(pcr11);
        let approval = serde_json::to_vec(&self.keys.policy.approve(pcr11))?;
        self.keys.sign(&self.tools, &uki::append_sections(unsigned, &[(".pcrsig", &approval)])?)
    }
}
