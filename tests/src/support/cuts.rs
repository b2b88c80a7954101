//! What all scenarios with power cuts count and check.

use anyhow::{Result, ensure};
use billet_qemu::power_cut::FragileDisk;
use billet_qemu::vm::Line;

/// Signs of harm that no cut may do.
const HARM: [&str; 6] = ["cannot boot", "restarting it", "made anew", "Call Trace", "JBD2: Invalid", "had errors"];

#[derive(Default)]
pub struct Tally {
    pub cuts: u32,
    lost_sectors: usize,
}

impl Tally {
    /// Takes the disks of a VM that is gone, and returns whether its power was cut.
    pub fn count(&mut self, disks: impl IntoIterator<Item = FragileDisk>) -> Result<bool> {
        let lost = disks.into_iter().map(FragileDisk::finish).collect::<Result<Vec<Option<usize>>>>()?;
        let is_cut = lost.iter().any(Option::is_some);
        self.lost_sectors += lost.into_iter().flatten().sum::<usize>();
        self.cuts += u32::from(is_cut);
        Ok(is_cut)
    }

    /// The host must be unharmed, and have the `fingerprint` that it has shown before, if it has shown one.
    pub fn judge(&self, console: &[Line], fingerprint: &mut Option<String>) -> Result<()> {
        for Line { text, .. } in console {
            ensure!(!HARM.iter().any(|sign| text.contains(sign)), "after cut {}: {text}", self.cuts);
            if let Some(now) = text.strip_prefix("billet: fingerprint ") {
                ensure!(fingerprint.get_or_insert(now.into()) == now, "cut {} changed the fingerprint", self.cuts);
            }
        }
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        println!("  {} cuts lost {} sectors that were not flushed", self.cuts, self.lost_sectors);
        ensure!(self.lost_sectors > 0, "the cuts lost nothing");
        Ok(())
    }
}
