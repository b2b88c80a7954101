//! The TPM's big-endian numbers and sized buffers, and the little-endian numbers of the firmware's log.

use anyhow::{Context, Result};

pub const SHA256: [u8; 2] = [0, 0x0b];
pub const NULL: [u8; 2] = [0, 0x10];
pub const ECDSA: [u8; 2] = [0, 0x18];
/// An empty buffer.
pub const EMPTY: [u8; 2] = [0, 0];

/// A `TPM2B`. What is too long for one gets a size that no TPM accepts.
pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [&u16::try_from(bytes.len()).unwrap_or(u16::MAX).to_be_bytes(), bytes].concat()
}

/// A `TPML_PCR_SELECTION`.
pub fn selection(pcrs: &[u8]) -> Vec<u8> {
    let [low, middle, high, _] = pcrs.iter().fold(0_u32, |mask, pcr| mask | 1 << pcr).to_le_bytes();
    [&[0, 0, 0, 1][..], &SHA256, &[3, low, middle, high]].concat()
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).context("it is cut short")
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    pub fn sized(&mut self) -> Result<&'a [u8]> {
        let length = u16::from_be_bytes(self.array()?);
        self.take(length.into())
    }

    /// A P-256 number. A TPM may leave out its leading zeros.
    pub fn scalar(&mut self) -> Result<Vec<u8>> {
        let bytes = self.sized()?;
        Ok([&vec![0; 32_usize.saturating_sub(bytes.len())], bytes].concat())
    }

    pub fn little(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.array()?).try_into()?)
    }
}
