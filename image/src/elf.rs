//! What the builder needs to know of programs and kernel modules.

use anyhow::{Context, Result, bail};
use billet_api::arch::Arch;
use object::read::elf::{ElfFile64, SectionHeader};
use object::{Endianness, Object, ObjectSection, ObjectSegment, elf, pod};

fn parse(bytes: &[u8]) -> Result<ElfFile64<'_, Endianness>> {
    ElfFile64::parse(bytes).context("not a 64-bit ELF file")
}

pub fn is_elf(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\x7fELF")
}

/// Refuses a file for another processor.
pub fn check_machine(bytes: &[u8], arch: Arch) -> Result<()> {
    let file = parse(bytes).with_context(|| format!("it is not for {arch}"))?;
    let own = match file.elf_header().e_machine.get(file.endian()) {
        elf::EM_X86_64 => Arch::Amd64,
        elf::EM_AARCH64 => Arch::Arm64,
        _ => bail!("it is for another processor, not {arch}"),
    };
    if own == arch { Ok(()) } else { bail!("it is for {own}, not {arch}") }
}

/// The versions of symbols that a program asks of each library, such as `GLIBC_2.34`.
pub fn versions_needed(bytes: &[u8]) -> Result<Vec<(String, Vec<String>)>> {
    let (file, mut all) = (parse(bytes)?, Vec::new());
    let (sections, endian) = (file.elf_section_table(), file.endian());
    let Some((libraries, link)) = sections.gnu_verneed(endian, bytes)? else { return Ok(all) };
    let strings = sections.strings(endian, bytes, link)?;
    for library in libraries {
        let (library, versions) = library?;
        let names = versions.map(|version| Ok(String::from_utf8_lossy(version?.name(endian, strings)?).into_owned()));
        all.push((String::from_utf8_lossy(library.file(endian, strings)?).into_owned(), names.collect::<Result<_>>()?));
    }
    Ok(all)
}

/// Those that a library has.
pub fn versions_defined(bytes: &[u8]) -> Result<Vec<String>> {
    let (file, mut all) = (parse(bytes)?, Vec::new());
    let (sections, endian) = (file.elf_section_table(), file.endian());
    let Some((versions, link)) = sections.gnu_verdef(endian, bytes)? else { return Ok(all) };
    let strings = sections.strings(endian, bytes, link)?;
    for version in versions {
        for name in version?.1 {
            all.push(String::from_utf8_lossy(name?.name(endian, strings)?).into_owned());
        }
    }
    Ok(all)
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

#[cfg(test)]
mod tests {
    use crate::inputs::{Inputs, Options};

    #[test]
    fn a_program_is_refused_for_another_processor_or_a_later_c_library() {
        let tools = Inputs::pinned(&Options::default()).unwrap().tools(&["libc".into(), "coreutils".into()]).unwrap();
        let program = crate::read_file(&tools.program("coreutils", "env").unwrap()).unwrap();
        let version = program.windows(10).position(|name| name == b"GLIBC_2.34").unwrap();
        let said = |at: usize, bytes: &[u8]| {
            let changed = [&program[..at], bytes, &program[at + bytes.len()..]].concat();
            tools.check(&changed).err().map(|error| format!("{error:#}")).unwrap_or_default()
        };
        assert_eq!(said(0, b""), "");
        assert_eq!(said(18, &[183]), "it is for arm64, not amd64");
        assert_eq!(said(18, &[243]), "it is for another processor, not amd64");
        assert_eq!(said(version, b"GLIBC_2.99"), "it needs GLIBC_2.99 of libc.so.6, and the image's is older");
        assert!(said(0, b"#!/bin/sh").starts_with("it is not for amd64"));
    }
}
