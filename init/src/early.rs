//! From the initramfs to the verified root, with everything mounted that a node needs before its disks.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use billet_api::release::{CONFIG_FILE, Extent, MEDIUM_FILE, RELEASE_FILE, Release};
use billet_disk::verity::Verity;
use billet_sys::boot::{Boot, LIVE_OUTCOME, LIVE_ROOT, Live, Start};
use billet_sys::files::{self, HARDENED, mount};
use billet_sys::modules::{self, Index};
use billet_sys::paths::{self, ETC};
use billet_sys::trust::seal;
use billet_sys::{console, loops, mapper};
use nix::mount::MsFlags;
use nix::sys::reboot::set_cad_enabled;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd;

use crate::boot_disk;

const FOR_ROOT: [&str; 3] = ["dm-verity", "erofs", "overlay"];

pub fn enter_root() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "mode=755")?;
    mount("proc", "/proc", "proc", HARDENED, "")?;
    mount("sysfs", "/sys", "sysfs", HARDENED, "")?;
    mount("tmpfs", "/run", "tmpfs", MsFlags::MS_NOSUID | MsFlags::MS_NODEV, "mode=755,size=25%")?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(null.as_fd()).and(unistd::dup2_stdout(null.as_fd())).and(unistd::dup2_stderr(null.as_fd()))?;

    let release: Release = files::read_json(format!("/{RELEASE_FILE}"))?;
    let name = release.name.as_ref().map(|name| format!(", release {name}")).unwrap_or_default();
    console::line(&format!("version {}, Kubernetes {}{name}", release.version, release.kubernetes));
    let verity = Verity { root_hash: release.root_hash.clone(), data_blocks: release.root_blocks };
    let modules = Index::open()?;
    modules::load_ahead(&FOR_ROOT);
    // A BIOS has no variables.
    if modules.require("efivarfs").is_ok() {
        let _ = mount("efivarfs", files::EFI_VARIABLES, "efivarfs", HARDENED | MsFlags::MS_RDONLY, "");
    }
    // Only the kernel for arm64 VMs has this as a module.
    if cfg!(target_arch = "aarch64") {
        let _ = modules.load("tpm_tis");
    }
    let sealing = seal::begin()?;
    let (start, slot) = if fs::exists(format!("/{MEDIUM_FILE}"))? {
        (Start::Live(fetch()?), loops::attach(&modules, LIVE_ROOT, Extent { offset: 0, size: 0 })?)
    } else {
        boot_disk::find_root(&modules, &verity).map(|(disk, slot)| (Start::Disk(disk), slot))?
    };
    FOR_ROOT.iter().try_for_each(|name| modules.require(name))?;
    let root = mapper::open("billet-root", "verity", verity.data_size(), &verity.target_parameters(&slot))?;
    mount_root(&modules, &root, release.extension).context("the root fails verification or is unreadable")?;

    let boot = Boot { release, start, slot, root, built_in_config: fs::read(format!("/{CONFIG_FILE}")).ok() };
    seal::finish(sealing)?;
    switch_root()?;
    if matches!(boot.start, Start::Disk(_)) {
        modules::load_ahead(&["ext4"]);
    }
    mount_system()?;
    set_cad_enabled(false)?;
    files::write(paths::BOOT, serde_json::to_vec(&boot)?, files::PUBLIC)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, 1 << 20, 1 << 20)?)
}

/// A child fetches the root into memory, so that PID 1 holds no network code and outlives any fault in it.
fn fetch() -> Result<Live> {
    loop {
        let status = Command::new("/init").arg("fetch").status()?;
        if status.success() {
            return files::read_json(LIVE_OUTCOME);
        }
        console::line(&format!("fetching ended with {status}; starting it again"));
        std::thread::sleep(Duration::from_secs(5));
    }
}

fn mount_root(modules: &Index, device: &str, extension: Option<Extent>) -> Result<()> {
    let Some(extent) = extension else { return mount(device, "/root", "erofs", MsFlags::MS_RDONLY, "") };
    mount(device, "/base", "erofs", MsFlags::MS_RDONLY, "")?;
    mount(&loops::attach(modules, device, extent)?, "/site", "erofs", MsFlags::MS_RDONLY, "")?;
    mount("overlay", "/root", "overlay", MsFlags::MS_RDONLY, "lowerdir=/site:/base")
}

fn switch_root() -> Result<()> {
    let agent = format!("/root{}", files::AGENT);
    mount("/init", &agent, "", MsFlags::MS_BIND, "")?;
    mount("", &agent, "", MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, "")?;
    for path in ["/dev", "/proc", "/run", "/sys"] {
        mount(path, &format!("/root{path}"), "", MsFlags::MS_MOVE, "")?;
    }
    // The microcode and the boot modules would otherwise hold memory for good.
    let _ = fs::remove_dir_all("/kernel");
    fs::remove_dir_all("/usr")?;
    unistd::chdir("/root")?;
    mount(".", "/", "", MsFlags::MS_MOVE, "")?;
    unistd::chroot(".")?;
    Ok(unistd::chdir("/")?)
}

/// containerd listens on it, and starts before the rest of the network.
pub fn raise_loopback() -> Result<()> {
    /// `struct ifreq`, with the flags in its union.
    #[repr(C)]
    struct Flags([u8; 16], i16, [u8; 22]);
    nix::ioctl_write_ptr_bad!(set_flags, nix::libc::SIOCSIFFLAGS, Flags);
    const UP: i16 = 1;

    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None)?;
    // SAFETY: the structure has the size and layout that the kernel reads.
    unsafe { set_flags(socket.as_raw_fd(), &Flags(*b"lo\0\0\0\0\0\0\0\0\0\0\0\0\0\0", UP, [0; 22])) }?;
    Ok(())
}

fn mount_system() -> Result<()> {
    let plain = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount("tmpfs", "/tmp", "tmpfs", plain, "size=10%")?;
    mount("tmpfs", "/dev/shm", "tmpfs", plain, "")?;
    mount("devpts", "/dev/pts", "devpts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "gid=5,mode=620,ptmxmode=666")?;
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", HARDENED, "nsdelegate,memory_recursiveprot")?;
    mount("bpf", "/sys/fs/bpf", "bpf", HARDENED, "mode=700")?;
    for (kind, folder) in [("securityfs", "/sys/kernel/security"), ("tracefs", "/sys/kernel/tracing")] {
        // Only add-ons need them, and a kernel argument can turn either off.
        if !files::is_mount_point(folder) {
            let _ = mount(kind, folder, kind, HARDENED, "");
        }
    }
    // As systemd sets it. The kernel's 32768 is less than a full node has threads.
    files::sysctl("kernel/pid_max", "4194304")?;
    std::os::unix::fs::symlink("/proc/self/fd", "/dev/fd")?;

    // /etc is writable, and starts afresh at each boot.
    let (upper, work) = (format!("{ETC}/upper"), format!("{ETC}/work"));
    [&upper, &work].into_iter().try_for_each(fs::create_dir_all)?;
    mount("overlay", "/etc", "overlay", plain, &format!("lowerdir=/etc,upperdir={upper},workdir={work}"))?;
    // Pods that propagate mounts need their host paths to be shared.
    mount("", "/", "", MsFlags::MS_SHARED | MsFlags::MS_REC, "")?;

    let controllers = files::attribute("/sys/fs/cgroup/cgroup.controllers");
    let enable: String = controllers.split(' ').map(|name| format!("+{name} ")).collect();
    fs::create_dir("/sys/fs/cgroup/system")?;
    for group in ["/sys/fs/cgroup", "/sys/fs/cgroup/system"] {
        fs::write(format!("{group}/cgroup.subtree_control"), &enable).context("cannot enable cgroup controllers")?;
    }
    Ok(())
}
