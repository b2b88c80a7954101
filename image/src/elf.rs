//! What the builder needs to know of programs and kernel modules.

use anyhow::{Context, Result};
use object::read::elf::{ElfFile64, SectionHeader};
use object::{Endianness, Object, ObjectSection, ObjectSegment, elf, pod};

fn parse(bytes: &[u8]) -> Result<ElfFile64<'_, Endianness>> {
    ElfFile64::parse(bytes).context("not a 64-bit ELF file")
}

pub fn is_elf(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\x7fELF")
}

/// The libraries that a program or library names.
pub fn needed(bytes: &[u8]) -> Result<Vec<String>> {
    let file = parse(bytes)?;
    // Section 0 means nothing, and in conda-forge's kube-scheduler it is garbage.
    let sections = file.elf_section_table();
    let mut tables = sections.iter().skip(1).map(|section| section.dynamic_table(file.endian(), bytes, sections));
    let table = tables.find_map(Result::transpose).transpose()?.unwrap_or_default();
    let names = table.iter().filter(|entry| entry.tag == elf::DT_NEEDED);
    names.map(|entry| Ok(String::from_utf8_lossy(table.string(entry)?).into_owned())).collect()
}

pub fn is_static(bytes: &[u8]) -> Result<bool> {
    Ok(needed(bytes)?.is_empty())
}

/// A static program that has debugging data is cut off after the last byte that is loaded. A Go program's stack traces
/// need none of the rest.
pub fn without_debugging(mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    let Ok(file) = parse(&bytes) else { return Ok(bytes) };
    if file.section_by_name(".debug_info").is_some() && is_static(&bytes)? {
        let ends = file.segments().map(|segment| segment.file_range()).map(|(start, size)| start + size);
        let (end, mut header) = (ends.max().context("it has nothing to load")?, *file.elf_header());
        (header.e_shoff, header.e_shnum, header.e_shstrndx) = Default::default();
        bytes[..size_of_val(&header)].copy_from_slice(pod::bytes_of(&header));
        bytes.truncate(end.try_into()?);
    }
    Ok(bytes)
}

/// The `key=value` entries of a kernel module.
pub fn module_info(bytes: &[u8]) -> Result<Vec<(String, String)>> {
    let file = parse(bytes)?;
    let text = String::from_utf8_lossy(file.section_by_name(".modinfo").context("not a kernel module")?.data()?);
    Ok(text.split('\0').filter_map(|entry| entry.split_once('=')).map(|(k, v)| (k.into(), v.into())).collect())
}
