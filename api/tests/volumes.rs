//! Declared volumes: what a config may say, and which disks a host then writes to.

use std::collections::BTreeMap;

use billet_api::config::{Source, Volumes};
use billet_api::disk::volumes::{Known, KnownMember, Machine, Member, Partition};
use billet_api::disk::{Contents, Drive};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const GIB: u64 = 1 << 30;

fn parse(body: &str) -> Result<Volumes, String> {
    let source = Source::parse("site.toml", format!("version = 1\n[volumes]\n{body}").as_bytes());
    source.map(|source| source.config().volumes.clone()).map_err(|error| error.to_string())
}

/// Its path and its serial number end in `letter`.
fn blank(letter: &str) -> Drive {
    Drive { path: format!("/dev/{letter}"), serial: format!("S-{letter}"), size: 10 * GIB, ..Drive::default() }
}

fn holding(letter: &str, contents: Contents) -> Drive {
    Drive { contents, ..blank(letter) }
}

fn used(letter: &str) -> Drive {
    holding(letter, Contents::Foreign("xfs".into()))
}

/// With a partition of 4 GiB for each name. An empty name is somebody else's partition.
fn with(letter: &str, volumes: &[&str]) -> Drive {
    let partition = |name: &&str| Partition {
        volume: Some(name.to_string()).filter(|name| !name.is_empty()),
        id: format!("{name}-on-{letter}"),
        size: 4 * GIB,
        ..Partition::default()
    };
    Drive { partitions: volumes.iter().map(partition).collect(), ..used(letter) }
}

/// The volume `db`, opened before by these selectors on these disks.
fn remembered(members: &[(&str, &str)]) -> BTreeMap<String, Known> {
    let member = |(selector, letter): &(&str, &str)| KnownMember {
        selector: selector.to_string(),
        id: format!("db-on-{letter}"),
        stale: false,
    };
    [("db".into(), Known { members: members.iter().map(member).collect(), ..Known::default() })].into()
}

fn outcome(config: &str, others: &[Drive], known: &BTreeMap<String, Known>) -> String {
    let drives = [&[holding("own", Contents::Installed)], others].concat();
    let describe = |member: &Member<'_>| match member {
        Member::Found(drive, _) => format!("keep {}", drive.path),
        Member::New { drive, size, erases: false } => format!("make {} {}", drive.path, size >> 20),
        Member::New { drive, size, erases: true } => format!("erase {} {}", drive.path, size >> 20),
        Member::Missing(cause) => format!("miss {cause}"),
    };
    let plans = Machine { drives: &drives, system_disk: drives.first(), known }.plan(&parse(config).unwrap());
    let line = |plan: Result<Vec<Member<'_>>, String>| match plan {
        Ok(members) => members.iter().map(describe).collect::<Vec<String>>().join(" + "),
        Err(cause) => format!("refuse {cause}"),
    };
    plans.into_values().map(line).collect::<Vec<String>>().join(" | ")
}

#[test]
fn a_declaration_that_cannot_work_is_refused_with_its_field() {
    for (body, fault) in [
        ("db = {}", "volumes.db: give a disk, or a size"),
        ("DB.size = '1GB'", "volumes.DB: a name has"),
        ("db.size = 20", "volumes.db.size: the least for ext4 is 32 MiB; give a unit"),
        ("db = { size = '100MB', format = 'xfs' }", "the least for xfs"),
        ("db = { size = '1GB', format = 'btrfs' }", "volumes.db.format"),
        ("db = { size = '1GB', wipe = true }", "no disk to wipe"),
        ("db = { size = '1GB', encrypt = false }", "volumes.db.encrypt"),
        ("db = { disk.model = 'X', wipe = true }", "volumes.db.disk: a disk that may be wiped must be named"),
        ("db = { disk.serial = 'S*', wipe_volumes = ['a'] }", "must be named"),
        ("db = { disk.path = '/dev/sdb', wipe = true }", "must be named"),
        ("db = { disk.serial = 'S', wipe_volumes = ['db'] }", "db is still declared"),
        ("db.disk.path = '/dev/sdb1'", "volumes.db.disk.path: this is a partition"),
        ("db = { disk = {}, disks = [{}] }", "either disk or disks"),
        ("db.disks = [{ serial = 'A' }, { serial = 'B' }]", "need a level in raid"),
        ("db = { raid = 1, disks = [{ model = 'A' }, { model = 'A' }] }", "volumes.db.disks[1]: it is the same"),
        ("db = { raid = 5, disks = [{ serial = 'A' }, { serial = 'B' }] }", "RAID 5 takes at least 3"),
        ("db = { raid = 2, disk = {} }", "expected one of 0, 1"),
        ("db = { disk = {}, link = '/data' }", "must lie below"),
        ("db = { disk = {}, link = '/mnt' }", "must lie below"),
        ("db = { disk = {}, link = '/var/lib' }", "the host needs /var/lib/billet"),
        ("db = { disk = {}, link = '/var/lib/kubelet/x' }", "the host needs /var/lib/kubelet"),
        ("db = { disk = {}, link = '/mnt/../etc' }", "not a full path"),
        ("db = { disk = {}, link = '/mnt/a', format = 'raw' }", "only a file system"),
        ("a = { disk = {}, link = '/mnt/a' }\nb = { disk = {}, link = '/mnt/a/b' }", "overlaps the link of a"),
    ] {
        let error = parse(body).unwrap_err();
        assert!(error.starts_with("site.toml") && error.contains(fault), "{body}: {error}");
    }
}

#[test]
fn a_new_volume_takes_only_blank_space_or_what_is_named_for_wiping() {
    let stick = Drive { transport: "usb".into(), ..blank("a") };
    let late = Drive { added_later: true, ..blank("a") };
    let (named, wiped) = ("db.disk.serial = 'S-a'", "db = { disk.serial = 'S-a', wipe = true }");
    let part = "db = { disk.serial = 'S-a', size = '5GiB', wipe = true }";
    let two = "a = { disk.serial = 'S-a', size = '4GiB', wipe = true }\nb = { disk.serial = 'S-a', size = '5GiB', wipe = true }";
    let mirror = "db = { raid = 1, disks = [{ serial = 'S-a' }, { serial = 'S-*' }] }";
    for (config, drives, expected) in [
        ("db.disk = {}", vec![blank("a")], "make /dev/a 10238"),
        ("db.disk = {}", vec![blank("a"), used("b")], "refuse disk: several disks fit (/dev/a, /dev/b)"),
        ("db.disk = {}", vec![], "refuse disk: no disk fits"),
        ("db.disk = {}", vec![stick.clone()], "refuse disk: no disk fits"),
        ("db.disk = {}", vec![late.clone()], "refuse disk: /dev/a was added while the host ran"),
        (named, vec![stick], "make /dev/a"),
        (named, vec![late], "make /dev/a"),
        (named, vec![used("a")], "refuse disk: /dev/a holds data (xfs)"),
        ("db.disk.serial = 'S-own'", vec![], "refuse disk: only the system disk fits"),
        (wiped, vec![used("a")], "erase /dev/a 10238"),
        (wiped, vec![with("a", &["db"])], "keep /dev/a"),
        (wiped, vec![with("a", &["old"])], "refuse disk: /dev/a holds other volumes (old)"),
        (wiped, vec![holding("a", Contents::Identity)], "refuse disk: /dev/a holds a Billet host's key"),
        (wiped, vec![Drive { read_only: true, ..used("a") }], "refuse disk: /dev/a cannot be written to"),
        ("db = { disk.serial = 'S-a', wipe_volumes = ['old'] }", vec![with("a", &["old"])], "erase /dev/a 10238"),
        ("db = { disk.serial = 'S-a', wipe_volumes = ['old'] }", vec![with("a", &["old", "x"])], "refuse"),
        ("db = { disk.serial = 'S-a', wipe_volumes = ['old'] }", vec![with("a", &["old", ""])], "refuse"),
        ("db = { disk.serial = 'S-a', wipe_volumes = ['old'] }", vec![used("a")], "refuse"),
        (part, vec![with("a", &["old"])], "make /dev/a 5120"),
        (part, vec![with("a", &["old", "x"])], "refuse /dev/a has 2046 MiB free, and 5120 MiB are needed"),
        (part, vec![with("a", &["old", ""])], "refuse"),
        (two, vec![used("a")], "erase /dev/a 4096 | make /dev/a 5120"),
        (&two.replace("5GiB", "6GiB"), vec![blank("a")], "make /dev/a 4096 | refuse /dev/a has 6142 MiB free"),
        ("a.disk = {}\nb.disk = {}", vec![blank("a")], "refuse /dev/a is also chosen for b"),
        (mirror, vec![blank("a")], "refuse disks[1]: /dev/a is already one of its disks"),
        (&mirror.replace('*', "b"), vec![blank("a"), used("b")], "refuse disks[1]: /dev/b holds data"),
        (&mirror.replace('*', "b"), vec![blank("a"), blank("b")], "make /dev/a 10238 + make /dev/b 10238"),
    ] {
        let found = outcome(config, &drives, &BTreeMap::new());
        assert!(found.starts_with(expected), "{config}: {found}");
    }
}

#[test]
fn a_volume_that_was_opened_is_found_again_or_missed_and_never_made_anew() {
    let by_path = remembered(&[("path=/dev/a", "a")]);
    let moved = Drive { path: "/dev/b".into(), ..with("a", &["db"]) };
    let copy = Drive { path: "/dev/c".into(), serial: "S-c".into(), ..with("a", &["db"]) };
    let pair = remembered(&[("serial=S-a", "a"), ("serial=S-b", "b")]);
    let mirror = "db = { raid = 1, disks = [{ serial = 'S-a' }, { serial = 'S-b' }] }";
    for (config, drives, known, expected) in [
        ("db.disk.path = '/dev/a'", vec![blank("a"), moved.clone()], &by_path, "keep /dev/b"),
        ("db.disk.path = '/dev/a'", vec![blank("a")], &by_path, "refuse disk: its disk is missing"),
        ("db.disk.path = '/dev/a'", vec![moved.clone(), copy], &by_path, "refuse disk: /dev/b, /dev/c are copies"),
        ("db.disk.serial = 'S-c'", vec![blank("c"), moved], &by_path, "refuse it is on /dev/b, which no longer fits"),
        ("db.disk.serial = 'S-c'", vec![blank("c")], &by_path, "make /dev/c"),
        (mirror, vec![with("a", &["db"]), blank("b")], &pair, "keep /dev/a + miss disks[1]: its disk is missing"),
        (&mirror.replace("S-b", "S-c"), vec![with("a", &["db"]), blank("c")], &pair, "keep /dev/a + make /dev/c"),
        (&mirror.replace("S-b", "S-c"), vec![blank("c")], &pair, "refuse disks[0]: its disk is missing"),
    ] {
        let found = outcome(config, &drives, known);
        assert!(found.starts_with(expected), "{config}: {found}");
    }
}

fn any_drive(letter: &'static str) -> impl Strategy<Value = Drive> {
    prop::sample::select(vec![
        blank(letter),
        used(letter),
        holding(letter, Contents::Installed),
        with(letter, &["p"]),
        with(letter, &["q", "old"]),
        with(letter, &["old"]),
        with(letter, &["p", ""]),
    ])
}

fn any_volume(name: &'static str) -> impl Strategy<Value = String> {
    let disks = ["disk = {}", "disk.serial = 'S-a'", "disk.serial = 'S-b'", "disk.serial = 'S-own'"];
    let disks = [&disks[..], &["raid = 1, disks = [{ serial = 'S-a' }, { serial = 'S-b' }]"]].concat();
    let sizes = vec!["", ", size = '1GiB'", ", size = '6GiB'"];
    let wipes = vec!["", ", wipe = true", ", wipe_volumes = ['old']"];
    (prop::sample::select(disks), prop::sample::select(sizes), prop::sample::select(wipes)).prop_map(
        move |(disk, size, wipe)| {
            format!("{name} = {{ {disk}{size}{} }}\n", if disk.ends_with('}') { "" } else { wipe })
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(20), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_plan_erases_what_was_not_named_or_gives_out_more_than_a_disk_has(
        a in any_drive("a"), b in any_drive("b"), p in any_volume("p"), q in any_volume("q"),
    ) {
        let (volumes, drives) = (parse(&(p + &q)).unwrap(), [blank("own"), a, b]);
        let known = BTreeMap::new();
        let plans = Machine { drives: &drives, system_disk: drives.first(), known: &known }.plan(&volumes);
        for drive in &drives {
            let (mut total, mut is_written) = (drive.partitions.iter().map(|one| one.size).sum::<u64>(), false);
            for (name, member) in plans.iter().flat_map(|(name, plan)| plan.iter().flatten().map(move |m| (name, m))) {
                let Member::New { drive: taken, size, erases } = *member else { continue };
                if taken != drive {
                    continue;
                }
                let volume = &volumes[name];
                prop_assert!(drive.path != "/dev/own" && !drive.has_state());
                if erases {
                    let is_named = |one: &Partition| one.volume.as_ref().map_or(volume.wipe, |old| volume.wipe_volumes.contains(old));
                    prop_assert!(!is_written && drive.partitions.iter().all(is_named));
                    prop_assert!(volume.wipe || !drive.partitions.is_empty());
                    total = 0;
                } else {
                    let has_only_volumes = !drive.partitions.is_empty() && drive.partitions.iter().all(|one| one.volume.is_some());
                    prop_assert!(is_written || has_only_volumes || drive.contents == Contents::Blank);
                }
                (total, is_written) = (total + size, true);
            }
            prop_assert!(total <= drive.size - (2 << 20));
        }
    }
}
