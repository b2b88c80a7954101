//! The files of a build: a disk image, an ISO and a netboot folder, all from the same parts, and their checksums.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use billet_api::arch::Arch;
use billet_api::net::netboot::{Files, URL_ARGUMENT};
use billet_api::release::{Blob, Medium};
use billet_api::trust::{KEYS_ON_ESP, LOADER_FILE};
use billet_disk::esp::Esp;
use billet_disk::layout::{IMAGE_SIZE, Part, SLOT_SIZE, Table};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::base::Base;
use crate::inputs::Inputs;
use crate::signer::Signing;
use crate::{initramfs, iso, replace, sha256, sha256_file, uki, write_file};

const SUMS: &str = "SHA256SUMS";
/// A host chooses among its disks, so it must have seen them all.
const LIVE_ARGUMENTS: &str = "scsi_mod.scan=sync";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Disk,
    Iso,
    Netboot,
}

impl Format {
    /// Of its file or folder.
    pub fn name(self) -> &'static str {
        match self {
            Self::Disk => "billet.img",
            Self::Iso => "billet.iso",
            Self::Netboot => "netboot",
        }
    }
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "disk" => Ok(Self::Disk),
            "iso" => Ok(Self::Iso),
            "netboot" => Ok(Self::Netboot),
            _ => Err("expected disk, iso or netboot"),
        }
    }
}

pub struct Parts<'a> {
    pub root: &'a [u8],
    pub kernel: &'a [u8],
    pub stub: &'a [u8],
    pub boot_loader: &'a [u8],
    pub arch: Arch,
    /// In the order of [`Files::ipxe`].
    pub ipxe: &'a [Vec<u8>],
    pub disk_initramfs: Vec<u8>,
    pub network_initramfs: Vec<u8>,
    pub command_line: String,
    pub signing: Option<&'a Signing>,
}

impl<'a> Parts<'a> {
    /// `early` and `common` are the parts of the initramfs that every format has, before and after its drivers.
    pub fn new(base: &'a Base, arch: Arch, early: &[u8], common: &[u8], arguments: &[String]) -> Result<Self> {
        ensure!(base.root.len() as u64 <= SLOT_SIZE, "the root is larger than its partition of {SLOT_SIZE} bytes");
        Ok(Self {
            root: &base.root,
            kernel: &base.kernel,
            stub: &base.stub,
            boot_loader: &base.boot_loader,
            arch,
            ipxe: &base.ipxe,
            disk_initramfs: [early, &base.drivers.disk, common].concat(),
            network_initramfs: [early, &base.drivers.network, common].concat(),
            command_line: uki::command_line(arguments, arch),
            signing: None,
        })
    }

    fn uki(&self, initramfs: &[u8], command_line: &str) -> Result<Vec<u8>> {
        let unsigned = uki::build(self.stub, self.kernel, initramfs, command_line)?;
        match self.signing {
            Some(signing) => signing.kernel_image(&unsigned),
            None => Ok(unsigned),
        }
    }

    pub fn write(&self, formats: &[Format], inputs: &mut Inputs, out: &mut Out) -> Result<()> {
        let Self { root, kernel, ipxe, .. } = *self;
        let disk_uki = self.uki(&self.disk_initramfs, &self.command_line)?;
        if formats.contains(&Format::Disk) {
            out.fill(Format::Disk.name(), |disk| self.write_disk(disk, &disk_uki))?;
        }
        out.file(LOADER_FILE, self.boot_loader, 0o644)?;
        let mut blob = |name: &str, bytes: &[u8], kind: [&str; 2]| {
            out.file(name, bytes, 0o644).map(|sha256| Blob::new(kind, sha256, bytes.len() as u64))
        };
        let medium = Medium {
            is_iso: false,
            disk_uki: blob("billet.efi", &disk_uki, Blob::DISK_UKI)?,
            root: blob("root.erofs", root, Blob::ROOT)?,
        };
        let blobs: [(&str, &[u8]); 2] = [(&medium.root.name, root), (&medium.disk_uki.name, &disk_uki)];
        let command_line = format!("{} {LIVE_ARGUMENTS}", self.command_line);
        let for_install = self.signing.map_or(&[][..], |signing| &signing.for_install);
        let live = |start: &[u8], is_iso: bool| -> Result<(Vec<u8>, Vec<u8>)> {
            let initramfs = [start, for_install, &initramfs::medium(&Medium { is_iso, ..medium.clone() })?].concat();
            Ok((self.uki(&initramfs, &command_line)?, initramfs))
        };
        if formats.contains(&Format::Iso) {
            let (uki, draft) = (live(&self.disk_initramfs, true)?.0, crate::scratch_in(inputs.cache())?);
            iso::write(inputs, &uki, &blobs, &draft.path().join("iso"))?;
            out.file(Format::Iso.name(), &crate::read_file(&draft.path().join("iso"))?, 0o644)?;
        }
        if formats.contains(&Format::Netboot) {
            let names = Files::of(self.arch);
            let ((uki, initramfs), script) = (live(&self.network_initramfs, false)?, script(&names, &command_line));
            let own: [(&str, &[u8]); 4] = [
                (names.kernel, kernel),
                (names.initramfs, &initramfs),
                (names.uki, &uki),
                (names.script, script.as_bytes()),
            ];
            let rest = own.into_iter().chain(names.ipxe.iter().copied().zip(ipxe.iter().map(Vec::as_slice)));
            // The folder may be served meanwhile, so what is asked for by hash comes before what asks for it.
            for (name, bytes) in blobs.into_iter().chain(rest) {
                out.file(&format!("{}/{name}", Format::Netboot.name()), bytes, 0o644)?;
            }
            out.prune();
        }
        Ok(())
    }

    fn write_disk(&self, disk: &File, uki: &[u8]) -> Result<()> {
        let mut seed = Sha256::digest(uki);
        let mut derive = || {
            seed = Sha256::digest(seed);
            std::array::from_fn(|index| seed[index])
        };
        disk.set_len(IMAGE_SIZE)?;
        Table::for_image(disk, 512, &mut derive)?.write(disk)?;
        let [a, b, c, d, ..]: [u8; 16] = derive();
        let esp = Esp::format(disk, 512, u32::from_le_bytes([a, b, c, d]))?;
        esp.make_bootable(self.boot_loader, uki)?;
        for (name, bytes) in self.signing.iter().flat_map(|signing| &signing.variables) {
            esp.write(&format!("{KEYS_ON_ESP}/{name}"), bytes)?;
        }
        esp.close()?;
        Ok(disk.write_all_at(self.root, Part::RootA.start())?)
    }
}

/// Its files are named relative to it, so that the folder works wherever it is served. Under UEFI, some releases of
/// iPXE hand over the initramfs only if `initrd=` names it.
fn script(Files { kernel, initramfs, .. }: &Files, command_line: &str) -> String {
    format!(
        "#!ipxe\n\
         :again\n\
         imgfree\n\
         kernel {kernel} initrd={initramfs} {command_line} {URL_ARGUMENT}${{cwduri}} && initrd {initramfs} && boot ||\n\
         echo Billet did not load; trying again in 5 s\n\
         sleep 5\n\
         goto again\n"
    )
}

/// The folder that is built into.
pub struct Out {
    folder: PathBuf,
    /// The checksums of the build before.
    earlier: String,
    /// Hashes and sizes, in the order of writing.
    files: Vec<(String, String, u64)>,
}

impl Out {
    pub fn open(folder: &Path, arch: Arch) -> Result<Self> {
        // Its boot files would stay, and lose the root that they name.
        let is_there = |other: &Arch| folder.join(Format::Netboot.name()).join(Files::of(*other).uki).exists();
        if let Some(other) = Arch::ALL.into_iter().find(|other| *other != arch && is_there(other)) {
            bail!("{} holds an image for {other}; give another folder with --out", folder.display());
        }
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let earlier = fs::read_to_string(folder.join(SUMS)).unwrap_or_default();
        // A stale list must not vouch for a half-written set of files.
        let _ = fs::remove_file(folder.join(SUMS));
        Ok(Self { folder: folder.into(), earlier, files: Vec::new() })
    }

    /// Returns its hash.
    pub fn file(&mut self, name: &str, bytes: &[u8], mode: u32) -> Result<String> {
        let (path, sum) = (self.folder.join(name), sha256(bytes));
        path.parent().map(fs::create_dir_all).transpose()?;
        write_file(&path, bytes, mode)?;
        self.files.push((name.into(), sum.clone(), bytes.len() as u64));
        Ok(sum)
    }

    fn fill(&mut self, name: &str, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        replace(&self.folder.join(name), 0o644, |file| {
            fill(file)?;
            self.files.push((name.into(), sha256_file(file)?, file.metadata()?.len()));
            Ok(())
        })
    }

    /// Removes what older builds named by hash. The last one's files stay, for machines that are in mid-boot.
    fn prune(&self) {
        for entry in fs::read_dir(self.folder.join(Format::Netboot.name())).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_used = |hash: &str| self.earlier.contains(hash) || self.files.iter().any(|(_, sum, _)| sum == hash);
            if Blob::hash_in(&name).is_some_and(|hash| !is_used(hash)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Adds the files to the manifest, and writes it and the checksums.
    pub fn close(mut self, mut manifest: Value) -> Result<()> {
        let files = self.files.iter().map(|(name, sum, size)| (name, json!({ "sha256": sum, "size": size })));
        manifest["files"] = json!(files.collect::<BTreeMap<&String, Value>>());
        self.file("manifest.json", format!("{manifest:#}\n").as_bytes(), 0o644)?;
        let list: String = self.files.iter().map(|(name, sum, _)| format!("{sum}  {name}\n")).collect();
        write_file(&self.folder.join(SUMS), list.as_bytes(), 0o644)
    }
}
