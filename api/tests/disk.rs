//! The choice of the disk to install to.

use billet_api::config::{Install, Source};
use billet_api::disk::{Contents, Drive, MIN_SIZE, choose, homes, lsblk};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const GB: u64 = 1_000_000_000;

fn install(body: &str) -> Install {
    Source::parse("f", format!("version = 1\n[install]\n{body}").as_bytes()).unwrap().config().install.clone()
}

fn disk(name: &str, more: Value) -> Value {
    let mut disk =
        json!({ "name": name, "type": "disk", "size": 500 * GB, "fstype": null, "serial": format!("S-{name}") });
    disk.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    disk
}

fn parts(all: &[(&str, &str)]) -> Value {
    let part = |(label, kind): &(&str, &str)| json!({ "type": "part", "partlabel": label, "fstype": kind });
    json!({ "children": all.iter().map(part).collect::<Value>() })
}

fn outcome(disks: &[Value], config: &str) -> String {
    let drives = lsblk::drives("f", json!({ "blockdevices": disks }).to_string().as_bytes()).unwrap();
    choose(&install(config), &drives).disk.map_or_else(|cause| cause, |drive| drive.path.clone())
}

#[test]
fn disk_3_the_boot_medium_is_never_chosen_and_several_candidates_are_listed() {
    let live = json!({ "children": [{ "type": "part", "fstype": "vfat", "mountpoints": ["/run/live/medium"] }] });
    let on_lvm = json!({ "children": [{ "type": "part", "children": [{ "type": "lvm", "mountpoint": "/" }] }] });
    for medium in [json!({ "fstype": "iso9660" }), live, on_lvm] {
        let (stick, nvme) = (disk("sda", medium), disk("nvme0n1", json!({})));
        assert_eq!(outcome(&[stick.clone(), nvme], ""), "/dev/nvme0n1");
        assert_eq!(outcome(&[stick], "disk.path = '/dev/sda'\nwipe = true"), "no disk fits");
    }
    let two = [disk("sda", json!({ "fstype": "xfs" })), disk("sdb", json!({}))];
    assert!(outcome(&two, "wipe = true").starts_with("several disks fit (/dev/sda, /dev/sdb)"));
}

#[test]
fn a_selector_matches_as_people_copy_it_from_labels_and_tools() {
    let disks = [
        disk(
            "sda",
            json!({ "model": "Example SSD 870 ", "wwn": "0x5002538e40a1b2c3", "tran": "sata", "size": 250 * GB }),
        ),
        disk("nvme0n1", json!({ "serial": "S4EWNX0R1", "wwn": "eui.0025388", "size": (2000 * GB).to_string() })),
        disk("sdb", json!({ "tran": "usb", "rm": "1" })),
        disk("sdc", json!({ "ro": true })),
        disk("sdd", json!({ "size": MIN_SIZE - 1 })),
        disk("zram0", json!({})),
        disk("mmcblk0boot0", json!({})),
        json!({ "name": "sr0", "type": "rom", "size": 8 * GB, "fstype": null }),
    ];
    for (selector, expected) in [
        ("serial = 's4ew*'", "/dev/nvme0n1"),
        ("serial = 'S4EW'", "no disk fits"),
        ("wwn = 'naa.5002538E40A1B2C3'", "/dev/sda"),
        ("wwn = '0025388'", "/dev/nvme0n1"),
        ("model = 'Example_SSD_870'", "/dev/sda"),
        ("model = '*'", "/dev/sda"),
        ("transport = 'NVMe'", "/dev/nvme0n1"),
        ("transport = 'usb'", "/dev/sdb"),
        ("path = 'sdb'", "/dev/sdb"),
        ("min_size = '300GB'", "/dev/nvme0n1"),
        ("max_size = '250GB'", "/dev/sda"),
        ("transport = 'sata', min_size = '1TB'", "no disk fits"),
        ("serial = 'S-sdc'", "no disk fits"),
        ("serial = 'S-sdd'", "no disk fits"),
        ("serial = 'S-zram0'", "no disk fits"),
        ("", "several disks fit (/dev/sda, /dev/nvme0n1); name one with install.disk, by serial or wwn"),
    ] {
        assert_eq!(outcome(&disks, &format!("disk = {{ {selector} }}")), expected, "{selector}");
    }
}

#[test]
fn data_that_is_not_billets_needs_an_explicit_wipe() {
    let beside_ours = parts(&[("BILLET-ESP", "vfat"), ("BILLET-STATE", "ext4"), ("photos", "ext4")]);
    for contents in [json!({ "fstype": "LVM2_member" }), parts(&[("", "")]), beside_ours, json!({ "mountpoint": "/a" })]
    {
        let disks = [disk("sda", contents)];
        assert!(outcome(&disks, "disk.serial = 'S-sda'").starts_with("/dev/sda holds data that is not Billet's"));
        assert_eq!(outcome(&disks, "wipe = true"), "/dev/sda");
    }
    let flat = [
        disk("sda", json!({})),
        json!({ "name": "sda1", "pkname": "sda", "type": "part", "size": 1, "fstype": "xfs" }),
    ];
    assert!(outcome(&flat, "").contains("(1 partition, xfs)"));
}

#[test]
fn pxe_2_an_install_stays_in_use_unless_a_serial_number_names_another_disk() {
    let installed = parts(&[("BILLET-ESP", "vfat"), ("BILLET-STATE", "ext4")]);
    let disks = [disk("sda", json!({ "fstype": "xfs" })), disk("sdb", installed.clone())];
    for (config, expected) in [
        ("", "/dev/sdb"),
        // The kernel's names have swapped since the install.
        ("disk.path = '/dev/sda'\nwipe = true", "/dev/sdb"),
        ("disk.serial = 'gone'", "/dev/sdb"),
        ("disk.serial = 'S-sda'\nwipe = true", "/dev/sda"),
    ] {
        assert_eq!(outcome(&disks, config), expected, "{config}");
    }
    // DISK-2
    let both = [disk("sda", installed.clone()), disk("sdb", installed)];
    assert!(outcome(&both, "").starts_with("several disks fit"));
    assert_eq!(outcome(&both, "disk.serial = 'S-sdb'"), "/dev/sdb");
}

#[test]
fn output_that_could_hide_data_is_refused() {
    for (text, error) in [
        ("NAME SIZE", "f:1: not valid JSON"),
        ("[]", "f: blockdevices: missing"),
        (r#"{"blockdevices": [{"name": "sda", "type": "disk", "size": 1}]}"#, "f: blockdevices[0].fstype: missing"),
        (
            r#"{"blockdevices": [{"name": "sda", "type": "disk", "size": "8G", "fstype": null}]}"#,
            "f: blockdevices[0].size",
        ),
        (&r#"{"children": ["#.repeat(10_000), "f:1: not valid JSON"),
    ] {
        let found = lsblk::drives("f", text.as_bytes()).unwrap_err().to_string();
        assert!(found.starts_with(error), "{found}");
    }
}

fn drives() -> impl Strategy<Value = Vec<Drive>> {
    let all =
        [Contents::Blank, Contents::Image, Contents::Identity, Contents::Installed, Contents::Foreign("x".into())];
    let one = (prop::sample::select(all.to_vec()), 0..16_u8, prop::sample::select(vec![GB, 100 * GB, 900 * GB]));
    prop::collection::vec(one, 0..5).prop_map(|all| {
        let drive = |(index, (contents, kind, size))| Drive {
            path: format!("/dev/d{index}"),
            serial: format!("s{index}"),
            boot_medium: kind == 0,
            read_only: kind == 1,
            removable: kind == 2,
            size,
            contents,
            ..Drive::default()
        };
        all.into_iter().enumerate().map(drive).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, ..ProptestConfig::default() })]

    #[test]
    fn a_choice_is_safe_ignores_order_and_holds_at_the_next_boot(
        mut drives in drives(),
        selector in prop::sample::select(vec!["", "serial = 's1'", "serial = 's*'", "path = 'd0'", "min_size = '500GB'"]),
        wipe: bool,
    ) {
        let install = install(&format!("wipe = {wipe}\ndisk = {{ {selector} }}"));
        let chosen = choose(&install, &drives).disk.ok().cloned();
        drives.reverse();
        prop_assert_eq!(choose(&install, &drives).disk.ok(), chosen.as_ref());
        if let Some(chosen) = chosen {
            prop_assert!(!chosen.boot_medium && !chosen.read_only && chosen.size >= MIN_SIZE);
            prop_assert!(wipe || !matches!(chosen.contents, Contents::Foreign(_)));
            let place = drives.iter().position(|drive| *drive == chosen).unwrap();
            drives[place].contents = Contents::Installed;
            prop_assert_eq!(choose(&install, &drives).disk, Ok(&drives[place]));
            prop_assert_eq!(homes(&install, &drives), [&drives[place]]);
        }
    }
}
