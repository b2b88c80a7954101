//! The choice of the disk to install to.

use billet_api::config::{Install, Source};
use billet_api::disk::{Contents, Drive, MIN_SIZE, choose, homes, lsblk, preview};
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

fn read(disks: &[Value]) -> Vec<Drive> {
    lsblk::drives("f", json!({ "blockdevices": disks }).to_string().as_bytes()).unwrap()
}

fn outcome(disks: &[Value], config: &str) -> String {
    choose(&install(config), &read(disks)).disk.map_or_else(|cause| cause, |drive| drive.path.clone())
}

#[test]
fn disk_3_the_boot_medium_is_never_chosen_and_several_candidates_are_listed() {
    let stick = disk("sda", json!({ "fstype": "iso9660", "children": [{ "type": "part", "fstype": "iso9660" }] }));
    assert_eq!(outcome(&[stick.clone(), disk("nvme0n1", json!({}))], ""), "/dev/nvme0n1");
    assert_eq!(outcome(&[stick], "disk.path = '/dev/sda'\nwipe = true"), "no disk fits");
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
fn wipe_reaches_a_disk_that_was_added_later_only_by_its_whole_name() {
    let used = json!({ "fstype": "ceph_bluestore", "tran": "sata", "model": "SSD", "wwn": "0x5002538e00000001" });
    let own = disk("sdb", parts(&[("BILLET-ESP", "vfat"), ("BILLET-STATE", "ext4")]));
    let mut drives = read(&[disk("sda", used), own]);
    for (selector, is_named) in [
        ("", false),
        ("serial = 'S-sda*'", false),
        ("model = 'SSD'", false),
        ("path = '/dev/sda'", false),
        ("path = '/dev/disk/by-id/ata-*'", false),
        ("serial = 'S-sda'", true),
        ("wwn = '0x5002538e00000001'", true),
        ("path = '/dev/disk/by-id/ata-SSD_S-sda'", true),
    ] {
        let install = install(&format!("wipe = true\ndisk = {{ {selector} }}"));
        // Beside the host's own disk, and after that has died.
        drives[0].added_later = false;
        assert_eq!(choose(&install, &drives).disk, Ok(&drives[usize::from(!is_named)]), "{selector}");
        drives[0].added_later = true;
        match choose(&install, &drives[..1]).disk {
            Ok(_) => assert!(is_named, "{selector}"),
            Err(cause) => assert!(!is_named && cause.contains("give its whole serial or wwn"), "{selector}: {cause}"),
        }
    }
}

#[test]
fn disk_8_two_paths_are_one_disk_only_if_all_that_identifies_it_agrees() {
    let pair = |both: Value, second: Value| {
        let mut facts = json!({ "serial": "SAS1", "wwn": "0x5000c500aa000001", "tran": "sas" });
        facts.as_object_mut().unwrap().extend(both.as_object().unwrap().clone());
        let first = disk("sdz", facts.clone());
        facts.as_object_mut().unwrap().extend(second.as_object().unwrap().clone());
        [disk("sdaa", facts), first]
    };
    let mapped = json!({ "fstype": "mpath_member", "children": [{ "type": "mpath", "fstype": null }] });
    let installed = parts(&[("BILLET-ESP", "vfat"), ("BILLET-STATE", "ext4")]);
    for both in [json!({}), json!({ "tran": "fc" }), json!({ "tran": null }), mapped, installed] {
        for config in ["", "disk.wwn = '0x5000c500aa000001'", "disk.serial = 'SAS1'"] {
            let drives = read(&pair(both.clone(), json!({})));
            let choice = choose(&install(config), &drives);
            assert_eq!((choice.disk, &*choice.verdicts[0].1), (Ok(&drives[1]), "it is another path to /dev/sdz"));
            assert!(homes(&install(config), &drives).len() < 2);
        }
    }
    assert_eq!(outcome(&pair(json!({}), json!({})), "disk.path = '/dev/sdaa'"), "/dev/sdaa");
    for (both, second) in [
        (json!({ "wwn": "0x0000000000000000" }), json!({})),
        (json!({ "wwn": "0x5000000000000000" }), json!({})),
        (json!({ "wwn": null }), json!({})),
        (json!({ "serial": null }), json!({})),
        (json!({ "tran": "usb" }), json!({})),
        (json!({}), json!({ "wwn": "0x5000c500aa000002" })),
        (json!({}), json!({ "serial": "SAS2" })),
        (json!({}), json!({ "size": 900 * GB })),
        (json!({}), json!({ "fstype": "xfs" })),
    ] {
        let found = outcome(&pair(both.clone(), second.clone()), "disk.path = 'sd*'");
        assert!(found.starts_with("several disks fit"), "{both} {second}: {found}");
    }
}

#[test]
fn disk_9_a_path_may_be_a_name_in_by_id_and_one_that_cannot_match_is_refused() {
    let disks = [
        disk("sda", json!({ "tran": "sata", "model": "EXAMPLE SSD", "wwn": "0x5002538e00000001" })),
        disk("nvme0n1", json!({ "model": "EXAMPLE NVME", "wwn": "eui.0025380000000001" })),
        disk("vda", json!({})),
    ];
    for (name, expected) in [
        ("wwn-0x5002538e00000001", "/dev/sda"),
        ("scsi-35002538e00000001", "/dev/sda"),
        ("ata-EXAMPLE_SSD_S-sda", "/dev/sda"),
        ("nvme-eui.0025380000000001", "/dev/nvme0n1"),
        ("nvme-EXAMPLE_NVME_S-nvme0n1_1", "/dev/nvme0n1"),
        ("virtio-*", "/dev/vda"),
        ("wwn-0x5002538e00000002", "no disk fits"),
    ] {
        let config = format!("disk.path = '/dev/disk/by-id/{name}'");
        assert_eq!((&*outcome(&disks, &config), install(&config).check_selector()), (expected, Ok(())));
    }
    for (selector, cause) in [
        ("path = '/dev/disk/by-path/pci-0000:00:17.0-ata-1'", "expected /dev/NAME or /dev/disk/by-id/NAME"),
        ("path = '/dev/mapper/mpatha'", "expected /dev/NAME"),
        ("path = '/dev/disk/by-id/wwn-0x5002538e00000001-part1'", "this is a partition"),
        ("path = '/dev/sda1'", "this is a partition"),
        ("path = 'nvme0n1p2'", "this is a partition"),
        ("transport = 'ssd'", "expected one of nvme, sata"),
    ] {
        assert!(install(&format!("disk.{selector}")).check_selector().unwrap_err().1.contains(cause), "{selector}");
    }
    for selector in ["path = '/dev/nvme0n1'", "path = 'mmcblk0'", "path = '/dev/sd?'", "transport = 'S*'"] {
        assert_eq!(install(&format!("disk.{selector}")).check_selector(), Ok(()), "{selector}");
    }
}

#[test]
fn disk_10_what_the_host_would_erase_is_shown_as_erased() {
    let part = |facts: Value| json!({ "children": [{ "type": "part", "fstype": "vfat" }, facts] });
    let host = |start: u64| {
        let esp = json!({ "type": "part", "partlabel": "BILLET-ESP", "fstype": "vfat", "start": 2048 });
        json!({ "children": [esp, { "type": "part", "partlabel": "BILLET-STATE", "start": start }] })
    };
    let mut overwritten = host(2561 * 2048);
    assert_eq!(read(&[disk("sda", overwritten.clone())])[0].contents, Contents::Installed);
    overwritten["fstype"] = "LVM2_member".into();
    for contents in [
        part(json!({ "type": "part", "fstype": "iso9660", "label": "config-2" })),
        part(json!({ "type": "part", "fstype": "vfat", "mountpoints": ["/run/live/medium"] })),
        part(json!({ "type": "part", "children": [{ "type": "lvm", "mountpoint": "/" }] })),
        host(4096),
        overwritten,
        json!({}),
    ] {
        let drives = read(&[disk("sda", contents)]);
        let choice = preview(&install("disk.serial = 'S-sda'\nwipe = true"), &drives).choice;
        assert!(choice.disk == Ok(&drives[0]) && choice.verdicts[0].1.ends_with("will be erased"), "{choice:?}");
    }
}

#[test]
fn a_disk_is_not_called_safe_for_a_fact_that_lsblk_lacks() {
    let known = json!({ "tran": "nvme", "model": "OTHER", "wwn": "eui.0025380000000001" });
    let whole = json!({ "tran": "sata", "model": "SSD", "wwn": "0x5002538e00000001" });
    for (mut facts, selector, cause) in [
        (json!({ "serial": null }), "serial = 'OLD1'", "does not show its serial"),
        (json!({}), "wwn = '0x5002538e00000001'", "does not show its wwn"),
        (json!({ "wwn": "0x600508b1001c4d41" }), "wwn = '0x600508b1001c4d41aa00000000000001'", "its wwn"),
        (json!({ "model": "Example SSD 870 " }), "model = 'Example SSD 870 EVO*'", "its model"),
        (json!({}), "transport = 'sas'", "its transport"),
        (json!({}), "path = '/dev/disk/by-id/wwn-0x5002538e00000001'", "its names in /dev/disk/by-id"),
        (whole.clone(), "path = '/dev/sdb'", "names for disks can change"),
        (whole.clone(), "serial = 'OLD1'", ""),
        (whole, "path = '/dev/vda'", ""),
        (json!({ "serial": null }), "serial = 'OLD1', min_size = '1TB'", ""),
    ] {
        facts["fstype"] = "xfs".into();
        let drives = read(&[disk("sda", facts), disk("nvme0n1", known.clone())]);
        let preview = preview(&install(&format!("wipe = true\ndisk = {{ {selector} }}")), &drives);
        let verdict = &preview.choice.verdicts[0].1;
        assert_eq!(preview.uncertain, Vec::from_iter((!cause.is_empty()).then_some(&drives[0])), "{selector}");
        assert!(
            verdict.contains(cause) && verdict.ends_with("may choose and erase it") != cause.is_empty(),
            "{verdict}"
        );
    }
    let paths = read(&["sda", "sdb"].map(|name| disk(name, json!({ "serial": null, "tran": "fc", "fstype": "xfs" }))));
    assert_eq!(preview(&install("wipe = true"), &paths).uncertain.len(), 2);
}

#[test]
fn disk_11_a_disk_in_a_hot_swap_bay_is_internal() {
    for (transport, expected) in
        [("sata", "/dev/sda"), ("sas", "/dev/sda"), ("usb", "no disk fits"), ("", "no disk fits")]
    {
        assert_eq!(outcome(&[disk("sda", json!({ "rm": true, "hotplug": true, "tran": transport }))], ""), expected);
    }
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
            added_later: kind >= 12,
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
            prop_assert!(wipe || !chosen.is_foreign());
            if chosen.is_foreign() && selector != "serial = 's1'" {
                prop_assert!(!chosen.added_later && homes(&install, &drives).is_empty());
            }
            let place = drives.iter().position(|drive| *drive == chosen).unwrap();
            drives[place].contents = Contents::Installed;
            prop_assert_eq!(choose(&install, &drives).disk, Ok(&drives[place]));
            prop_assert_eq!(homes(&install, &drives), [&drives[place]]);
        }
    }

    #[test]
    fn a_disk_that_the_host_erases_is_named_by_a_preview_that_lacks_serial_numbers(
        drives in drives(),
        selector in prop::sample::select(vec!["", "serial = 's1'", "serial = 's*'", "serial = 's1', min_size = '500GB'"]),
    ) {
        let install = install(&format!("wipe = true\ndisk = {{ {selector} }}"));
        if let Ok(erased) = choose(&install, &drives).disk && erased.is_foreign() {
            let seen = |drive: &Drive| Drive { serial: String::new(), added_later: false, ..drive.clone() };
            let seen: Vec<Drive> = drives.iter().map(seen).collect();
            let preview = preview(&install, &seen);
            prop_assert!(preview.choice.disk.iter().chain(&preview.uncertain).any(|drive| drive.path == erased.path));
        }
    }
}
