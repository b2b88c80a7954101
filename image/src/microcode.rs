//! Processors' microcode, as the files that the kernel looks for at the very start of its initramfs.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};

use crate::inputs::Unpacked;
use crate::{firmware, read_file, tree};

pub const INPUTS: [&str; 2] = ["microcode-amd", "microcode-intel"];

/// For these processors, named as in a host's record, or for all.
pub fn files(unpacked: &Unpacked, processors: Option<&BTreeSet<String>>) -> Result<Vec<(String, Vec<u8>)>> {
    let read = |input: &str, folder: &str| -> Result<Vec<Vec<u8>>> {
        let folder = unpacked.path(input).join(firmware::FOLDER).join(folder);
        let is_wanted =
            |file: &&String| processors.is_none_or(|all| all.iter().any(|processor| is_for(file, processor)));
        let names = tree::files_below(&folder)?;
        let is_code = |file: &&String| Path::new(file).extension().is_none_or(|end| end == "bin" || end == "initramfs");
        names.iter().filter(is_code).filter(is_wanted).map(|name| read_file(&folder.join(name))).collect()
    };
    let amd = read(INPUTS[0], "amd-ucode")?.concat();
    let intel = each_once(&read(INPUTS[1], "intel-ucode")?.concat())?;
    let files = [("AuthenticAMD", amd), ("GenuineIntel", intel)].into_iter().filter(|(_, bytes)| !bytes.is_empty());
    Ok(files.map(|(vendor, bytes)| (format!("kernel/x86/microcode/{vendor}.bin"), bytes)).collect())
}

/// Intel has a file for each stepping, and AMD one for each family from 15h on.
fn is_for(file: &str, processor: &str) -> bool {
    match processor.split_once('-') {
        Some(("GenuineIntel", signature)) => file.split('.').next() == Some(signature),
        Some(("AuthenticAMD", signature)) => match signature.split('-').next().unwrap_or_default() {
            family if family >= "15" => file == format!("microcode_amd_fam{family}h.bin"),
            _ => file == "microcode_amd.bin",
        },
        _ => false,
    }
}

/// An update that serves several steppings is in the file of each. Its header gives its size, where 0 means 2048.
fn each_once(mut updates: &[u8]) -> Result<Vec<u8>> {
    let (mut seen, mut kept) = (BTreeSet::new(), Vec::new());
    while !updates.is_empty() {
        let size = updates.get(32..).and_then(|rest| rest.first_chunk()).map_or(0, |bytes| u32::from_le_bytes(*bytes));
        let (update, rest) = updates
            .split_at_checked(if size == 0 { 2048 } else { size as usize })
            .context("an update in Intel's microcode is cut short")?;
        if seen.insert(update) {
            kept.extend_from_slice(update);
        }
        updates = rest;
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processor_gets_its_own_file() {
        for (file, processor, fits) in [
            ("06-55-07", "GenuineIntel-06-55-07", true),
            ("06-4f-01.initramfs", "GenuineIntel-06-4f-01", true),
            ("06-55-04", "GenuineIntel-06-55-07", false),
            ("microcode_amd_fam1ah.bin", "AuthenticAMD-1a-02-01", true),
            ("microcode_amd_fam17h.bin", "AuthenticAMD-19-01-01", false),
            ("microcode_amd.bin", "AuthenticAMD-10-06-03", true),
            ("microcode_amd.bin", "", false),
        ] {
            assert_eq!(is_for(file, processor), fits, "{file} {processor}");
        }
    }

    #[test]
    fn an_update_that_is_in_two_files_is_taken_once() {
        let (old, new) = ([vec![1; 32], vec![0; 2016]].concat(), [&[2; 32][..], &[64, 0, 0, 0], &[2; 28]].concat());
        assert_eq!(each_once(&[&new[..], &old, &new].concat()).unwrap(), [&new[..], &old].concat());
        assert!(each_once(&new[..60]).is_err());
    }
}
