//! A container's files: the image's root, what PID 1 mounts on it, and the little that differs from a machine.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use billet_api::config::Source;
use billet_api::enrol::control_plane::MANAGER;
use billet_disk::layout::Part;
use billet_disk::verity::Verity;
use billet_qemu::{output, system_command};
use billet_sys::boot::{Boot, Start};
use billet_sys::files::{self, HARDENED};
use billet_sys::{firmware, paths};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sys::stat::{Mode, SFlag, mknod};

use super::disk::{Disk, Loop};
use super::loader::KernelImage;
use super::{FIRST_ID, Hardware};

/// The name of the disk.
const DISK: &str = "vda";
/// Where the container has its own versions of [`MASKED`].
const MASKS: &str = "/run/container";
/// These would show this machine's hardware and boot, or change its kernel.
const MASKED: [&str; 8] = [
    "/proc/cmdline",
    "/proc/sys/fs/inotify",
    "/proc/sys/kernel/random/boot_id",
    "/sys/block",
    "/sys/bus",
    "/sys/class",
    "/sys/firmware",
    "/sys/fs/cgroup/system",
];
/// What Kubernetes needs in a user namespace whose cgroup has no controllers.
const CONFIG: &str = "version = 1
kubelet.featureGates.KubeletInUserNamespace = true
kubelet.cgroupsPerQOS = false
kubelet.enforceNodeAllocatable = []
kubelet.failSwapOn = false
kube_proxy.conntrack.maxPerCore = 0
";
/// Has the runtime pass over a pod's limits and its OOM score, for the same reasons, and put the pod where kubelet would.
const RUNC: &str = r#"#!/usr/lib/container/busybox sh
for word; do
    if [ "$last" = --bundle ]; then
        pod=$(sed 's/.*"io.kubernetes.cri.sandbox-uid":"\([^"]*\)".*/\1/' "$word/config.json")
        sed -i -e 's/"resources":/"_resources":/; s/"oomScoreAdj":/"_oomScoreAdj":/' \
            -e "s|\"cgroupsPath\":\"/k8s.io/|\"cgroupsPath\":\"/kubepods/pod$pod/|" "$word/config.json"
    fi
    last=$word
done
exec /usr/lib/container/runc "$@"
"#;

/// A folder of mounts, which end when this is dropped.
pub struct Root(PathBuf);

fn mount(source: impl AsRef<Path>, target: &Path, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    files::mount(&source.as_ref().to_string_lossy(), &target.to_string_lossy(), kind, flags, options)
}

pub fn bind(source: &Path, target: &Path) -> Result<()> {
    mount(source, target, "", MsFlags::MS_BIND | MsFlags::MS_REC, "")
}

fn put(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, contents)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o755))?)
}

impl Root {
    pub fn assemble(hardware: &Hardware, image: KernelImage, disk: &Disk) -> Result<Self> {
        nix::sys::stat::umask(Mode::S_IWGRP | Mode::S_IWOTH);
        let root = Self(std::path::absolute(format!("vm{}-mounts", hardware.number))?);
        mount("tmpfs", &root.0, "tmpfs", MsFlags::empty(), "")?;
        let verity = Verity { root_hash: image.release.root_hash.clone(), data_blocks: image.release.root_blocks };
        let slot = disk.slot_with(&verity)?;
        root.mount_layers(&image, disk.device(slot)?)?;
        root.mount_volatile()?;
        root.make_devices(disk)?;
        root.describe_hardware(hardware, &image)?;

        let slot = format!("/dev/{DISK}{}", slot.number());
        let config = Some(add_settings(image.built_in_config)?.into_bytes());
        let start = Start::Disk(DISK.into());
        let boot = Boot { release: image.release, start, root: slot.clone(), slot, built_in_config: config };
        put(&root.at(paths::BOOT), serde_json::to_vec(&boot)?)?;
        put(&root.at(paths::SYSTEM_DISK), DISK)?;
        let mut chown = system_command("chown", "coreutils")?;
        chown.args(["-hR", &format!("{FIRST_ID}:{FIRST_ID}")]);
        output(chown.args(["/dev", "/etc", "/run", "/tmp"].map(|folder| root.at(folder))))?;

        // These stay this machine's, so they come after the change of owner.
        for name in ["full", "null", "random", "tty", "urandom", "zero"].map(|name| format!("/dev/{name}")) {
            put(&root.at(&name), "")?;
            bind(name.as_ref(), &root.at(&name))?;
        }
        for (part, folder) in [(Part::State, files::STATE), (Part::Data, files::DATA)] {
            mount(disk.device(part)?, &root.at(folder), "ext4", MsFlags::empty(), "nobarrier,noinit_itable")?;
        }
        // A host sets this to overwrite all of STATE's free space. The file goes when STATE is unmounted.
        let state = disk.device(Part::State)?.strip_prefix("/dev")?;
        let reserve = Path::new("/sys/fs/ext4").join(state).join("reserved_clusters");
        std::os::unix::fs::chown(reserve, Some(FIRST_ID), Some(FIRST_ID))?;
        Ok(root)
    }

    pub fn path(&self) -> PathBuf {
        self.0.join("root")
    }

    fn at(&self, path: &str) -> PathBuf {
        self.path().join(path.trim_start_matches('/'))
    }

    fn mount_layers(&self, image: &KernelImage, slot: &Path) -> Result<()> {
        let [own, site, base] = ["own", "site", "base"].map(|name| self.0.join(name));
        mount(slot, &base, "erofs", MsFlags::MS_RDONLY, "")?;
        fs::create_dir(&site)?;
        if let Some(extent) = image.release.extension {
            let device = Loop::attach(slot, extent.offset..extent.offset + extent.size)?;
            mount(&device.path, &site, "erofs", MsFlags::MS_RDONLY, "")?;
        }

        put(&own.join(&files::AGENT[1..]), &image.agent)?;
        put(&own.join("usr/bin/runc"), RUNC)?;
        put(&own.join("usr/lib/container/runc"), fs::read(base.join("usr/bin/runc"))?)?;
        put(&own.join("usr/lib/container/busybox"), fs::read("busybox").context("the lab has no busybox")?)?;
        // This machine's kernel loads its own modules.
        let modules = own.join("usr/lib/modules").join(files::attribute("/proc/sys/kernel/osrelease"));
        put(&modules.join("modules.builtin"), "br_netfilter.ko\nnf_conntrack.ko\n")?;
        for index in ["modules.alias", "modules.dep", "modules.softdep"] {
            put(&modules.join(index), "")?;
        }
        let layers = format!("lowerdir={}:{}:{}", own.display(), site.display(), base.display());
        // With no upper layer it is read-only all the same. The flag would be locked in the container, and runc clears
        // it for a pod that mounts the root.
        mount("overlay", &self.path(), "overlay", MsFlags::empty(), &layers)
    }

    fn mount_volatile(&self) -> Result<()> {
        for folder in ["/dev", "/run", "/tmp"] {
            mount("tmpfs", &self.at(folder), "tmpfs", MsFlags::empty(), "mode=755")?;
        }
        output(system_command("cp", "coreutils")?.arg("-a").args([&self.at("/etc"), &self.0]))?;
        bind(&self.0.join("etc"), &self.at("/etc"))
    }

    fn make_devices(&self, disk: &Disk) -> Result<()> {
        for part in [Part::Esp, Part::RootA, Part::RootB, Part::State] {
            let device = disk.device(part)?;
            // STATE is found by its mount, and so under the kernel's own name.
            let path = match part {
                Part::State => device.display().to_string(),
                _ => format!("/dev/{DISK}{}", part.number()),
            };
            mknod(&self.at(&path), SFlag::S_IFBLK, Mode::S_IRUSR | Mode::S_IWUSR, device.metadata()?.rdev())?;
        }
        // The port's link is relative, so that it also leads to the host's PID 1 from a pod that mounts the root.
        let links = [("/dev/fd", "/proc/self/fd"), ("/dev/ptmx", "pts/ptmx"), ("/dev/ttyS0", "../proc/1/fd/1")];
        for (link, target) in links {
            symlink(target, self.at(link))?;
        }
        Ok(())
    }

    fn describe_hardware(&self, hardware: &Hardware, image: &KernelImage) -> Result<()> {
        let mask = |path: &str| self.at(&format!("{MASKS}{path}"));
        put(&mask("/proc/cmdline"), format!("{}{}", image.command_line, hardware.command_line))?;
        put(&mask("/proc/sys/kernel/random/boot_id"), fs::read("/proc/sys/kernel/random/uuid")?)?;
        put(&mask("/sys/class/dmi/id/product_serial"), format!("LAB-{}", hardware.number))?;
        for folder in ["/proc/sys/fs/inotify", "/sys/block", "/sys/bus"] {
            fs::create_dir_all(mask(folder))?;
        }
        for nic in 0..hardware.nics {
            let device = mask(&format!("/sys/class/net/eth{nic}/device"));
            fs::create_dir_all(&device)?;
            symlink("veth", device.join("driver"))?;
        }
        for service in ["agent", "containerd", "kube-proxy", "kubelet", MANAGER] {
            put(&mask(&format!("/sys/fs/cgroup/system/{service}/cgroup.procs")), "")?;
        }
        // Four bytes of attributes, then UTF-16.
        let text = [0, 0].into_iter().chain(image.entry.name.encode_utf16());
        let entry: Vec<u8> = text.flat_map(u16::to_le_bytes).collect();
        put(&mask(&firmware::loader_path("LoaderEntrySelected")), &entry)?;
        if !image.entry.is_good() {
            put(&mask(&firmware::loader_path("LoaderBootCountPath")), &entry)?;
        }
        Ok(())
    }

    /// Adds the services' logs to those of the lab, which a failure keeps.
    pub fn save_logs(&self, hardware: &Hardware) -> Result<()> {
        for name in files::names(self.at(paths::LOGS)).iter().filter(|name| name.ends_with(".log")) {
            let mut kept =
                fs::File::options().create(true).append(true).open(format!("vm{}-{name}", hardware.number))?;
            std::io::copy(&mut fs::File::open(self.at(paths::LOGS).join(name))?, &mut kept)?;
        }
        Ok(())
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

/// The image's built-in config, over [`CONFIG`].
fn add_settings(built_in: Option<Vec<u8>>) -> Result<String> {
    let own = Source::parse("the container's config", CONFIG.as_bytes())?;
    let Some(bytes) = built_in else { return Ok(own.to_text()) };
    Ok(Source::stack_parts(&[("container", &own), ("image", &Source::parse("image", &bytes)?)])?.to_text())
}

/// Inside the container: mounts what belongs to its namespaces, and makes the current folder its root.
pub fn pivot() -> Result<()> {
    files::mount("proc", "proc", "proc", HARDENED, "")?;
    files::mount("sysfs", "sys", "sysfs", HARDENED, "")?;
    nix::unistd::pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    std::env::set_current_dir("/")?;
    files::mount("cgroup2", "/sys/fs/cgroup", "cgroup2", HARDENED, "")?;
    files::mount("tmpfs", "/dev/shm", "tmpfs", MsFlags::empty(), "")?;
    files::mount("devpts", "/dev/pts", "devpts", MsFlags::empty(), "gid=5,mode=620,ptmxmode=666")?;
    for path in MASKED {
        bind(format!("{MASKS}{path}").as_ref(), path.as_ref())?;
    }
    files::mount("", "/", "", MsFlags::MS_SHARED | MsFlags::MS_REC, "")
}
