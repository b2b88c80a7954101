//! The hybrid ISO. One FAT image with the UKI is both a CD's El Torito boot image and a disk's ESP.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Result, ensure};
use billet_disk::contents::ISO_LABEL;
use billet_disk::esp::{self, Esp};

use crate::inputs::{Inputs, Unpacked};

pub fn tools(inputs: &mut Inputs) -> Result<Unpacked> {
    inputs.own_tools(&["xorriso"])
}

/// Writes an ISO that boots `uki` and holds `files`.
pub fn write(inputs: &mut Inputs, uki: &[u8], files: &[(&str, &[u8])], target: &Path) -> Result<()> {
    let scratch = crate::scratch_in(inputs.cache())?;
    let (boot, folder) = (scratch.path().join("esp.img"), scratch.path().join("files"));
    let image = File::options().read(true).write(true).create_new(true).open(&boot)?;
    // With room for the tables, and for a site config.
    image.set_len((uki.len() as u64 + (1 << 20)).next_multiple_of(1 << 20))?;
    let esp = Esp::format_whole(&image, 1)?;
    esp.write(esp::loader_path(uki), uki)?;
    esp.close()?;
    fs::create_dir(&folder)?;
    files.iter().try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes))?;

    let mut xorriso = tools(inputs)?.command("xorriso", "xorriso")?;
    // xorriso takes every date and GUID from this.
    xorriso.env("SOURCE_DATE_EPOCH", inputs.epoch().to_string());
    xorriso.args([
        "-no_rc",
        "-as",
        "mkisofs",
        "-quiet",
        "-r",
        "-V",
        ISO_LABEL,
        "-dir-mode",
        "0555",
        "-file-mode",
        "0444",
    ]);
    xorriso.args(["--set_all_file_dates", &format!("={}", inputs.epoch())]);
    xorriso.args(["-partition_offset", "16", "-appended_part_as_gpt", "-append_partition", "2", "0xef"]).arg(&boot);
    xorriso.args(["-e", "--interval:appended_partition_2:all::", "-no-emul-boot", "-o"]).args([target, &folder]);
    let output = xorriso.output()?;
    ensure!(output.status.success(), "xorriso failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
