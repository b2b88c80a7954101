//! The unified kernel image: systemd's stub with the kernel, the initramfs and the command line as PE sections.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::arch::Arch;
use billet_api::release::DEFAULT_CONSOLE;
use object::pe::{self, ImageNtHeaders64, ImageSectionHeader};
use object::read::pe::PeFile64;
use object::{LittleEndian as LE, pod};

const OS_RELEASE: &str = "ID=billet\nPRETTY_NAME=Billet\n";

/// A site that names a console gets no serial one beside it: the kernel would take only the first.
pub fn command_line(arguments: &[String], arch: Arch) -> String {
    let consoles: &[&str] = match arch {
        _ if arguments.iter().any(|word| word.starts_with("console=")) => &["console=tty0"],
        Arch::Amd64 => &["console=tty0", DEFAULT_CONSOLE],
        // The kernel takes the port that a device tree names only if it is given no console at all.
        Arch::Arm64 => &[],
    };
    // `gpt` lets the kernel use the backup partition table when a power cut has torn the primary.
    let own = consoles.iter().copied().chain(["quiet", "panic=10", "gpt"]);
    own.chain(arguments.iter().map(String::as_str)).collect::<Vec<&str>>().join(" ")
}

pub fn build(stub: &[u8], kernel: &[u8], initramfs: &[u8], command_line: &str) -> Result<Vec<u8>> {
    let sections: [(&str, &[u8]); 4] = [
        (".osrel", OS_RELEASE.as_bytes()),
        (".cmdline", command_line.as_bytes()),
        (".initrd", initramfs),
        (".linux", kernel),
    ];
    append_sections(stub, &sections).context("cannot add sections to systemd-boot's stub")
}

/// By name, as they are in memory.
pub fn sections(image: &[u8]) -> Result<BTreeMap<&str, &[u8]>> {
    let table = PeFile64::parse(image)?.section_table();
    table.iter().map(|section| Ok((str::from_utf8(section.raw_name())?, section.pe_data(image)?))).collect()
}

/// Takes away what [`build`] has added.
pub fn stub(image: &[u8]) -> Result<Vec<u8>> {
    let file = PeFile64::parse(image)?;
    let all: Vec<&ImageSectionHeader> = file.section_table().iter().collect();
    let own = all.iter().position(|section| section.raw_name() == b".osrel").context("this is no kernel image")?;
    let (mut headers, headers_at) = (*file.nt_headers(), file.dos_header().nt_headers_offset() as usize);
    let added: u32 = all[own..].iter().map(|section| section.size_of_raw_data.get(LE)).sum();
    let optional = &mut headers.optional_header;
    optional.size_of_image = all[own].virtual_address;
    optional.size_of_initialized_data.set(LE, optional.size_of_initialized_data.get(LE).saturating_sub(added));
    headers.file_header.number_of_sections.set(LE, own.try_into()?);
    let mut stub = image.get(..all[own].pointer_to_raw_data.get(LE) as usize).context("it is cut short")?.to_vec();
    put_headers(&mut stub, headers_at, &headers).map(|()| stub)
}

fn put_headers(image: &mut [u8], at: usize, headers: &ImageNtHeaders64) -> Result<()> {
    let place = image.get_mut(at..at + size_of::<ImageNtHeaders64>());
    place.ok_or_else(|| anyhow!("its headers are cut short"))?.copy_from_slice(pod::bytes_of(headers));
    Ok(())
}

pub fn append_sections(stub: &[u8], sections: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let file = PeFile64::parse(stub)?;
    let headers_at = file.dos_header().nt_headers_offset() as usize;
    let mut headers: ImageNtHeaders64 = *file.nt_headers();
    let (count, optional) = (&mut headers.file_header.number_of_sections, &mut headers.optional_header);
    let (file_unit, memory_unit) = (optional.file_alignment.get(LE) as usize, optional.section_alignment.get(LE));
    let table_at = headers_at + 24 + usize::from(headers.file_header.size_of_optional_header.get(LE));

    let mut image = stub.to_vec();
    for (name, bytes) in sections {
        image.resize(image.len().next_multiple_of(file_unit), 0);
        let address = optional.size_of_image.get(LE).next_multiple_of(memory_unit);
        let (size, padded) = (u32::try_from(bytes.len())?, u32::try_from(bytes.len().next_multiple_of(file_unit))?);
        let mut section = ImageSectionHeader::default();
        section.name[..name.len()].copy_from_slice(name.as_bytes());
        section.virtual_size.set(LE, size);
        section.virtual_address.set(LE, address);
        section.size_of_raw_data.set(LE, padded);
        section.pointer_to_raw_data.set(LE, image.len().try_into()?);
        section.characteristics.set(LE, pe::IMAGE_SCN_CNT_INITIALIZED_DATA | pe::IMAGE_SCN_MEM_READ);

        let entry = pod::bytes_of(&section);
        let entry_at = table_at + usize::from(count.get(LE)) * entry.len();
        ensure!(entry_at + entry.len() <= optional.size_of_headers.get(LE) as usize, "its section table is full");
        image[entry_at..][..entry.len()].copy_from_slice(entry);
        image.extend_from_slice(bytes);
        count.set(LE, count.get(LE) + 1);
        optional.size_of_image.set(LE, (address + size).next_multiple_of(memory_unit));
        optional.size_of_initialized_data.set(LE, optional.size_of_initialized_data.get(LE) + padded);
    }
    image.resize(image.len().next_multiple_of(file_unit), 0);
    optional.check_sum.set(LE, 0);
    put_headers(&mut image, headers_at, &headers).map(|()| image)
}
