//! From the initramfs to the verified root, with everything mounted that a node needs before its disks.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use billet_api::release::{CONFIG_FILE, RELEASE_FILE, Release};
use billet_disk::layout::{self, Guid, Part, Table};
use billet_disk::verity::Verity;
use nix::mount::MsFlags;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd;
use serde::{Deserialize, Serialize};

use super::mapper;
use crate::console;
use crate::drivers::Drivers;
use crate::files::{self, mount};
use crate::modules::Index;

const DISK_DEADLINE: Duration = Duration::from_secs(180);
/// Where systemd-boot notes the partition that it was started from.
const LOADER_PARTITION: &str = "/sys/firmware/efi/efivars/LoaderDevicePartUUID-4a67b082-0a4c-41cf-b6c7-440b29bb8c4f";
const HARDENED: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV).union(MsFlags::MS_NOEXEC);

#[derive(Serialize, Deserialize)]
pub struct Boot {
    pub release: Release,
    /// The kernel's name for the disk that was booted. Every partition is taken from it.
    pub disk: String,
    /// The verified device that the root is mounted from.
    pub root: String,
    pub built_in_config: Option<Vec<u8>>,
}

pub fn enter_root() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "mode=755")?;
    mount("proc", "/proc", "proc", HARDENED, "")?;
    mount("sysfs", "/sys", "sysfs", HARDENED, "")?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(null.as_fd()).and(unistd::dup2_stdout(null.as_fd())).and(unistd::dup2_stderr(null.as_fd()))?;

    let release: Release = files::read_json(format!("/{RELEASE_FILE}"))?;
    console::line(&format!("version {}, Kubernetes {}", release.version, release.kubernetes));
    let verity = Verity { root_hash: release.root_hash.clone(), data_blocks: release.root_blocks };
    let modules = Index::open()?;
    ["dm-verity", "erofs"].iter().try_for_each(|name| modules.require(name))?;
    let (disk, partition) = find_root(&modules, &verity)?;
    let root = mapper::open_verity(&verity, &partition)?;
    mount(&root, "/root", "erofs", MsFlags::MS_RDONLY, "").context("the root fails verification or is unreadable")?;

    let boot = Boot { release, disk, root, built_in_config: fs::read(format!("/{CONFIG_FILE}")).ok() };
    switch_root()?;
    mount_system()?;
    raise_loopback().context("cannot bring up the loopback link")?;
    files::write(files::BOOT, serde_json::to_vec(&boot)?, files::PUBLIC)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, 1 << 20, 1 << 20)?)
}

/// The disk that was booted, and the device of its slot that holds this release's root.
fn find_root(modules: &Index, verity: &Verity) -> Result<(String, String)> {
    let booted = loader_partition(modules);
    let (start, mut drivers, mut told) = (Instant::now(), Drivers::default(), false);
    loop {
        drivers.scan(modules);
        let found: Vec<_> =
            files::names("/sys/block").into_iter().filter_map(|disk| examine(disk, booted, verity)).collect();
        match &found[..] {
            [(disk, Some(slot))] => {
                // The kernel announces a disk a moment before its partitions.
                if let Some(device) = partition_device(disk, *slot) {
                    return Ok((disk.clone(), device));
                }
            }
            [(disk, None)] => bail!("no slot on {disk} holds the root {}; flash the disk again", verity.root_hash),
            [] => {}
            several => {
                let disks = billet_api::text::list(several.iter().map(|(disk, _)| disk));
                bail!(
                    "cannot tell which was booted of the disks {disks}, which hold the same image; remove all but one"
                );
            }
        }
        if start.elapsed() > DISK_DEADLINE {
            let seen = billet_api::text::list(files::names("/sys/block"));
            bail!("the boot disk did not appear (seen: {seen}); this image may lack its controller's driver");
        } else if start.elapsed() > Duration::from_secs(10) && !std::mem::replace(&mut told, true) {
            console::line(&format!("waiting up to {} s for the boot disk", DISK_DEADLINE.as_secs()));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn loader_partition(modules: &Index) -> Option<Guid> {
    modules.require("efivarfs").ok()?;
    mount("efivarfs", "/sys/firmware/efi/efivars", "efivarfs", HARDENED | MsFlags::MS_RDONLY, "").ok()?;
    // Four bytes of attributes, then UTF-16.
    let text: String = fs::read(LOADER_PARTITION)
        .ok()?
        .iter()
        .skip(4)
        .filter(|byte| **byte != 0)
        .map(|byte| char::from(*byte))
        .collect();
    layout::parse_guid(&text)
}

/// The disk and its slot with our root, if it is the booted one. Where no boot loader says, any with our root is.
fn examine(disk: String, booted: Option<Guid>, verity: &Verity) -> Option<(String, Option<Part>)> {
    let file = File::open(format!("/dev/{disk}")).ok()?;
    let table = Table::read(&file).ok().filter(|table| booted.is_none() || table.guid(Part::Esp) == booted)?;
    let holds_root = |slot: &Part| table.extent(*slot).is_some_and(|at| verity.is_on(&file, at.start).unwrap_or(false));
    let slot = [Part::RootA, Part::RootB].into_iter().find(holds_root);
    (booted.is_some() || slot.is_some()).then_some((disk, slot))
}

/// Such as `/dev/nvme0n1p4`, if the kernel knows the partition.
pub fn partition_device(disk: &str, part: Part) -> Option<String> {
    let device =
        format!("/dev/{disk}{}{}", if disk.ends_with(|c: char| c.is_ascii_digit()) { "p" } else { "" }, part.number());
    fs::exists(&device).ok()?.then_some(device)
}

fn switch_root() -> Result<()> {
    let agent = format!("/root{}", files::AGENT);
    mount("/init", &agent, "", MsFlags::MS_BIND, "")?;
    mount("", &agent, "", MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, "")?;
    for path in ["/dev", "/proc", "/sys"] {
        mount(path, &format!("/root{path}"), "", MsFlags::MS_MOVE, "")?;
    }
    // The boot modules would otherwise hold memory for good.
    fs::remove_dir_all("/usr")?;
    unistd::chdir("/root")?;
    mount(".", "/", "", MsFlags::MS_MOVE, "")?;
    unistd::chroot(".")?;
    Ok(unistd::chdir("/")?)
}

/// containerd listens on it, and starts before the rest of the network.
fn raise_loopback() -> Result<()> {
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
    mount("tmpfs", "/run", "tmpfs", plain, "mode=755,size=25%")?;
    mount("tmpfs", "/tmp", "tmpfs", plain, "size=10%")?;
    mount("tmpfs", "/dev/shm", "tmpfs", plain, "")?;
    mount("devpts", "/dev/pts", "devpts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, "gid=5,mode=620,ptmxmode=666")?;
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", HARDENED, "nsdelegate")?;
    mount("bpf", "/sys/fs/bpf", "bpf", HARDENED, "mode=700")?;
    std::os::unix::fs::symlink("/proc/self/fd", "/dev/fd")?;

    // /etc is writable, and starts afresh at each boot.
    Index::open()?.require("overlay")?;
    ["/run/billet/etc/upper", "/run/billet/etc/work"].iter().try_for_each(fs::create_dir_all)?;
    mount(
        "overlay",
        "/etc",
        "overlay",
        plain,
        "lowerdir=/etc,upperdir=/run/billet/etc/upper,workdir=/run/billet/etc/work",
    )?;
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
