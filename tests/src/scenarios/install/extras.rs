//! What a site adds to its image.

use anyhow::Result;
use billet_qemu::vm::Machine;
use billet_qemu::{Lab, output};

use crate::support::{Host, Kit, Site, pods, refused};

/// It needs two libraries that the root lacks.
pub const PACKAGE: &str = "jq";

/// Modules, firmware, files, sysctls, kernel arguments and a package; and hardware that lacks firmware or a driver
/// (PXE-4). The default image has both for each of QEMU's NICs, so this starts from the drivers for virtual machines.
pub fn site(kit: &Kit, lab: &Lab) -> Result<()> {
    let site = Site::start(kit, lab)?;
    let build = |config: &str| {
        let mut command = kit.image_command(&lab.path("image"));
        command.args(["--drivers=virtual", "--config", &lab.write("built-in.toml", config)?]);
        anyhow::Ok(command)
    };
    let lacking = "version = 1\nimage.modules = ['myri10ge']";
    refused(&mut build(lacking)?, "the module myri10ge needs the firmware myri10ge_")?;

    lab.write("own.fw", "own firmware")?;
    let additions = format!(
        "[image]\nmodules = ['e100', 'nbd']\nwithout_firmware = ['e100']\npackages = ['{PACKAGE}']\n\
         kernel_arguments = ['nbd.nbds_max=3']\nfiles = [{{ path = '/lib/firmware/own.fw', source = 'own.fw' }}, \
         {{ path = '/etc/motd', text = 'hello' }}]\n[sysctls]\nvm.max_map_count = 262145\n\
         'fs.inotify.max_user_instances' = 999\nnet.netfilter.nf_conntrack_acct = true"
    );
    output(&mut build(&format!("{}\n{additions}", site.config))?)?;
    let image = lab.path("image/billet.img");
    let mut machine = Machine { nics: vec!["rtl8139", "igb", "i82551"], ..Machine::flashed(lab, 1, &image)? };
    machine.extra = ["-device", "VGA", "-device", "qemu-xhci", "-device", "usb-kbd"].map(String::from).into();
    let host = Host::join(&site, &machine)?;
    let facts = &host.listed(&site)?["facts"];
    assert!(facts["nics"].to_string().contains("\"e100\""), "{facts}");
    assert_eq!(facts["devicesWithoutDriver"].as_array().map(Vec::len), Some(1), "{facts}");
    assert!(site.billet(&["host", "show", &host.name])?.contains("8086:10c9  network"));

    site.run(&pods::probe("probe"))?;
    for (script, expected) in [
        ("cat /host/etc/motd /host/lib/firmware/own.fw", "helloown firmware"),
        ("chroot /host /usr/bin/jq -n '\"abc\" | test(\"b+\")'", "true"),
        (
            "cd /proc/sys; cat vm/max_map_count fs/inotify/max_user_instances net/netfilter/nf_conntrack_acct",
            "262145\n999\n1",
        ),
        ("chroot /host /usr/bin/modprobe nbd; ls -d /sys/block/nbd* | wc -l", "3"),
        ("grep -c 'QEMU USB Keyboard' /proc/bus/input/devices; cat /proc/fb", "1\n0 EFI VGA"),
        ("tr -s ' ' < /host/dev/vcs1 | grep -o 'billet: phase kubelet'", "billet: phase kubelet"),
        ("touch /host/usr/x 2>/dev/null || echo read-only", "read-only"),
    ] {
        assert_eq!(site.exec("probe", script)?, expected, "{script}");
    }
    host.vm.expect("PROBLEM: the firmware e100/d102e_ucode.bin is missing").map(drop)
}
