//! What all scenarios with power cuts count and check.

use anyhow::{Result, ensure};
use billet_qemu::power_cut::{FragileDisk, Loss};
use billet_qemu::vm::Line;

/// Signs of harm that no cut may do.
const HARM: [&str; 6] = ["cannot boot", "restarting it", "made anew", "Call Trace", "JBD2: Invalid", "had errors"];
/// The ends of the lines that report a repair which has lost nothing. Each takes a torn superblock to excuse it.
const REPAIRS: [&str; 2] = ["STATE was made anew, with the same host key", "had errors, and was repaired"];

#[derive(Default)]
pub struct Tally {
    pub cuts: u32,
    lost_sectors: usize,
    /// The superblocks that were torn since the last boot that was not cut, less the repairs.
    pub repairs_due: usize,
}

impl Tally {
    /// Takes the disks of a VM that is gone, and returns whether its power was cut.
    pub fn count(&mut self, disks: impl IntoIterator<Item = FragileDisk>) -> Result<bool> {
        let lost = disks.into_iter().map(FragileDisk::finish).collect::<Result<Vec<Option<Loss>>>>()?;
        let is_cut = lost.iter().any(Option::is_some);
        for loss in lost.into_iter().flatten() {
            self.lost_sectors += loss.sectors;
            self.repairs_due += loss.torn_superblocks;
        }
        if !is_cut {
            self.repairs_due = 0;
        }
        self.cuts += u32::from(is_cut);
        Ok(is_cut)
    }

    /// The host must be unharmed, and have the `fingerprint` that it has shown before, if it has shown one.
    pub fn judge(&mut self, console: &[Line], fingerprint: &mut Option<String>) -> Result<()> {
        for Line { text, .. } in console {
            if self.repairs_due > 0 && REPAIRS.iter().any(|end| text.ends_with(end)) {
                println!("  after cut {}, with a torn superblock: {text}", self.cuts);
                self.repairs_due -= 1;
                continue;
            }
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
