//! What storage drivers need of a host.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;

use anyhow::Result;
use billet_image::inputs::{Unpacked, library_folder};
use billet_qemu::network::IPV4;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, Process, output, wait_for};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use serde_json::json;

use crate::support::{Host, Kit, Site, pods};

/// Those of the lab's servers, and of the set for iSCSI.
pub const PACKAGES: [&str; 5] = ["nfs-ganesha", "nfs-ganesha-mem", "tgt", "open-iscsi", "libopeniscsiusr"];
const NONE: Option<&str> = None;
const TARGET: &str = "iqn.2026-01.test.lab:disk";

fn nfs_server(lab: &Lab, tools: &Unpacked) -> Result<Process> {
    let (plugins, folder) =
        (tools.path("site-nfs-ganesha-mem").join(library_folder(tools.arch)).join("ganesha"), lab.path("nfs"));
    let settings = format!(
        "NFS_CORE_PARAM {{ Protocols = 4; Enable_RQUOTA = false; Enable_NLM = false; Plugins_Dir = {plugins:?};\n\
         Allow_Set_Io_Flusher_Fail = true; }}\n\
         NFSV4 {{ Graceless = true; UseGetpwnam = true; Only_Numeric_Owners = true; RecoveryRoot = {folder:?}; }}\n\
         MEM {{ Inode_Size = 65536; }}\n\
         EXPORT {{ Export_Id = 1; Path = /; Pseudo = /share; Access_Type = RW; Squash = none; SecType = sys; FSAL {{ Name = MEM; }} }}"
    );
    std::fs::create_dir(&folder)?;
    let mut command = tools.command("site-nfs-ganesha", "ganesha.nfsd")?;
    command.env("LD_PRELOAD", tools.path("site-nfs-ganesha").join("usr/lib/ganesha/libganesha_nfsd.so"));
    // It would otherwise register with this machine's D-Bus and rpcbind, whose sockets are in /run.
    let hide = || {
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        Ok(mount(NONE, "/run", Some("tmpfs"), MsFlags::empty(), NONE)?)
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(hide) };
    command.args(["-F", "-L", "STDOUT", "-p", "ganesha.pid", "-f", &lab.write("ganesha.conf", settings)?]);
    listening(lab.spawn("ganesha", command)?, 2049)
}

fn iscsi_server(lab: &Lab, tools: &Unpacked) -> Result<Process> {
    let program = |name: &str| {
        let mut command = tools.command("site-tgt", name)?;
        command.env("TGT_IPC_SOCKET", "./tgt").current_dir(lab.path(""));
        anyhow::Ok(command)
    };
    let mut daemon = program("tgtd")?;
    daemon.arg("--foreground");
    let (process, disk) = (listening(lab.spawn("tgtd", daemon)?, 3260)?, lab.write("lun", vec![b'L'; 1 << 20])?);
    for words in [
        &["--mode=target", "--op=new", "--targetname", TARGET][..],
        &["--mode=logicalunit", "--op=new", "--lun=1", "--backing-store", &disk],
        &["--mode=target", "--op=bind", "--initiator-address=ALL"],
    ] {
        output(program("tgtadm")?.args(["--lld=iscsi", "--tid=1"]).args(words))?;
    }
    Ok(process)
}

fn listening(process: Process, port: u16) -> Result<Process> {
    wait_for(&format!("port {port}"), 60, || process.check().map(|()| TcpStream::connect((IPV4, port)).ok()))?;
    Ok(process)
}

/// Hot-plugged disks have their names, an iSCSI disk is reached, and a dead NFS server holds up no reboot (UPD-1).
pub fn sets(kit: &Kit, lab: &Lab) -> Result<()> {
    let (site, tools) = (Site::start(kit, lab)?, kit.packages(&PACKAGES)?);
    let _servers = (nfs_server(lab, &tools)?, iscsi_server(lab, &tools)?);
    let image = site.image(Some(&format!("{}\n[image]\nsets = ['nfs', 'iscsi', 'ceph']", site.config)))?;
    let mut machine = Machine::flashed(lab, 1, &image)?;
    machine.extra.extend(["-device", "virtio-scsi-pci"].map(String::from));
    let host = Host::join(&site, &machine)?;
    let node = host.ready(&site)?;
    site.run(&pods::probe("probe"))?;
    assert_eq!(site.exec("probe", "readlink /host/dev/disk/by-id/virtio-DISK-1-part6")?, "../../vda6");
    let file = json!({ "driver": "file", "filename": lab.write("plugged", vec![b'P'; 1 << 20])? });
    host.vm.qmp("blockdev-add", json!({ "driver": "raw", "node-name": "plugged", "file": file }))?;
    host.vm.qmp(
        "device_add",
        json!({ "driver": "scsi-hd", "id": "late", "drive": "plugged", "wwn": 0x5000_c500_15ea_71ac_u64 }),
    )?;
    assert_eq!(site.eventually("probe", "head -c 3 /host/dev/disk/by-id/wwn-0x5000c50015ea71ac")?, "PPP");
    host.vm.qmp("device_del", json!({ "id": "late" }))?;
    site.eventually("probe", "test ! -L /host/dev/disk/by-id/wwn-0x5000c50015ea71ac")?;

    let on_host = |command: &str| site.exec("probe", &format!("PATH=/usr/bin chroot /host /usr/bin/{command}"));
    on_host(&format!("iscsiadm -m discovery -t sendtargets -p {IPV4} --login"))?;
    let lun = format!("/host/dev/disk/by-path/ip-{IPV4}:3260-iscsi-{TARGET}-lun-1");
    assert_eq!(site.eventually("probe", &format!("head -c 3 {lun}"))?, "LLL");
    ["rbd", "ceph"].iter().try_for_each(|module| on_host(&format!("modprobe {module}")).map(drop))?;
    site.exec("probe", "test -e /sys/bus/rbd && grep -qw ceph /proc/filesystems")?;

    let mut user = pods::web("user");
    user["spec"]["terminationGracePeriodSeconds"] = json!(5);
    user["spec"]["volumes"] = json!([{ "name": "share", "nfs": { "server": "nfs.lab.test", "path": "/share" } }]);
    user["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "share", "mountPath": "/share" }]);
    site.run(&user)?;
    site.exec(
        "user",
        "echo shared > /share/note; (while :; do echo more; sleep 1; done > /share/open &) 2> /dev/null",
    )?;
    host.untroubled()?;

    site.block(Some(2049))?;
    host.vm.forget();
    site.billet(&["reboot", &host.name])?;
    host.vm.expect("gave up waiting for")?;
    host.vm.expect("BdsDxe: starting")?;
    site.block(None)?;
    host.ready_after(&site, &node)?;
    assert_eq!(site.eventually("user", "cat /share/note")?, "shared");
    Ok(())
}
