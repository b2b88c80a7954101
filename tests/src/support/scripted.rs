//! A machine with Billet's firmware, boot loader, kernel and root, and a shell script in place of the agent.

use std::io::Write;

use anyhow::{Context, Result};
use billet_disk::esp::Esp;
use billet_qemu::vm::Machine;
use object::{Object, ObjectSection};

use super::Site;

/// The agent's binary stays only to serve as `modprobe` and `mount`. The script prints the agent's line, for timing.
const FIRST_STAGE: &str = "#!/script/busybox sh
/script/busybox mount -t proc proc /proc; mount -t devtmpfs dev /dev; mount -t sysfs sys /sys
echo 'billet: version (a script)'
/sbin/modprobe virtio_blk crc32c_generic erofs
mount -t erofs -o ro /dev/vda2 /root
mount -o bind /init /root/usr/bin/billet-agent
for folder in run tmp var etc; do mount -t tmpfs tmpfs /root/$folder; done
for folder in dev proc sys; do mount -o bind /$folder /root/$folder; done
cp /script/* /root/etc
export PATH=/usr/bin
exec switch_root /root /etc/busybox sh /etc/second-stage
";

/// The script finds `files` in `/etc`, and must never end.
pub fn machine(site: &Site, number: u8, script: &str, mut files: Vec<(String, Vec<u8>)>) -> Result<Machine> {
    let busybox = std::fs::read(site.kit.tools.program("busybox", "busybox")?)?;
    files.extend(
        [("first-stage", FIRST_STAGE.into()), ("second-stage", script.into()), ("busybox", busybox)]
            .map(|(name, bytes)| (name.into(), bytes)),
    );
    let initramfs = [archive(&files)?, section(site, ".initrd")?].concat();
    booting(site, number, &initramfs, "rdinit=/script/first-stage")
}

/// Of Billet's kernel image.
fn section(site: &Site, name: &str) -> Result<Vec<u8>> {
    let uki = std::fs::read(site.image(None)?.with_file_name("billet.efi"))?;
    let uki = object::read::pe::PeFile64::parse(&uki[..])?;
    Ok(uki.section_by_name(name).with_context(|| format!("no {name} section"))?.data()?.into())
}

/// A machine that boots Billet's kernel with another initramfs, and with further arguments.
pub fn booting(site: &Site, number: u8, initramfs: &[u8], arguments: &str) -> Result<Machine> {
    let machine = Machine::flashed(site.lab, number, &site.image(None)?)?;
    let disk = machine.open_disk()?;
    let esp = Esp::open(&disk)?;
    esp.write("script/linux", &section(site, ".linux")?)?;
    esp.write("script/initrd", initramfs)?;
    let options = String::from_utf8(section(site, ".cmdline")?)?;
    let entry = format!("linux /script/linux\ninitrd /script/initrd\noptions {options} {arguments}\n");
    esp.write("loader/entries/script.conf", entry.as_bytes())?;
    esp.write("loader/loader.conf", b"timeout 0\ndefault script.conf\n")?;
    esp.close()?;
    Ok(machine)
}

fn archive(files: &[(String, Vec<u8>)]) -> Result<Vec<u8>> {
    let folders = ["script", "proc", "sys"].map(|name| (name.to_owned(), 0o040_755, &[][..]));
    let files = files.iter().map(|(name, bytes)| (format!("script/{name}"), 0o100_755, &bytes[..]));
    let mut out = Vec::new();
    for (path, mode, bytes) in folders.into_iter().chain(files) {
        let mut writer = cpio::NewcBuilder::new(&path).mode(mode).write(out, bytes.len().try_into()?);
        writer.write_all(bytes)?;
        out = writer.finish()?;
    }
    Ok(cpio::newc::trailer(out)?)
}
