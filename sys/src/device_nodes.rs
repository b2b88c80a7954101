//! The nodes in `/dev` that load their modules when they are opened, and the modes that udev would give.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::{files, modules};

/// Anyone may open these, and render nodes too. A pod still gets only the devices that it is given.
const OPEN_TO_ALL: [&str; 6] = ["fuse", "kvm", "net/tun", "vfio/vfio", "vhost-net", "vhost-vsock"];

pub fn converge() {
    for (name, major, minor) in static_nodes(&files::attribute(format!("{}/modules.devname", modules::folder()))) {
        let path = Path::new("/dev").join(name);
        let _ = fs::create_dir_all(path.with_file_name(""));
        let _ = mknod(&path, SFlag::S_IFCHR, Mode::S_IRUSR | Mode::S_IWUSR, makedev(major, minor));
    }
    let render_nodes = files::names("/dev/dri").into_iter().filter(|name| name.starts_with("renderD"));
    for name in OPEN_TO_ALL.map(String::from).into_iter().chain(render_nodes.map(|name| format!("dri/{name}"))) {
        let _ = fs::set_permissions(format!("/dev/{name}"), Permissions::from_mode(0o666));
    }
}

/// The character devices in depmod's list, with their numbers.
fn static_nodes(list: &str) -> impl Iterator<Item = (&str, u64, u64)> {
    list.lines().filter_map(|line| {
        let [_, name, number] = line.split(' ').collect::<Vec<&str>>()[..] else { return None };
        let (major, minor) = number.strip_prefix('c')?.split_once(':')?;
        Some((name, major.parse().ok()?, minor.parse().ok()?))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn depmods_list_is_read() {
        let list = "# Device nodes to trigger on-demand module loading.\nfuse fuse c10:229\ntun net/tun c10:200\n";
        assert_eq!(super::static_nodes(list).collect::<Vec<_>>(), [("fuse", 10, 229), ("net/tun", 10, 200)]);
    }
}
