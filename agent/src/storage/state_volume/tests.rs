//! STATE and its backup on damaged images, with the real mke2fs and e2fsck.

use std::fs;
use std::path::{Path, PathBuf};

use billet_api::trust::{Bytes, Digest, DiskSecret};
use billet_disk::layout::Part;
use billet_disk::luks::Header;
use billet_sys::files;

use super::backup::{self, Backup, SLOTS};
use super::salvage;
use super::snapshot::{self, Listing, Saved, Snapshot};
use crate::identity::load_or_create;
use crate::model::key_file::IDENTITY;
use crate::model::state::State;
use crate::storage::images::{self, Image, Tree, Unreadable, noise};

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(path)
}

/// Of an enrolled host of the first release.
fn files() -> Tree {
    images::tree(&fixture("v1/state"))
}

fn record() -> Vec<u8> {
    fs::read(fixture("v1/host.yaml")).unwrap()
}

fn contents(snapshot: &Snapshot) -> Tree {
    snapshot.files.iter().map(|(name, file)| (name.clone(), file.bytes.0.clone())).collect()
}

fn rescue(image: &Image, backup: Option<&Snapshot>, record: Option<&[u8]>) -> anyhow::Result<Snapshot> {
    Ok(salvage::rescue(image.path(), backup, record, tempfile::tempdir()?.path())?.snapshot)
}

/// A folder as STATE, with its backup in a spare.
fn backed_up(secret: Option<&DiskSecret>) -> (tempfile::TempDir, Image, Backup) {
    let folder = tempfile::tempdir().unwrap();
    images::plant(folder.path(), &files());
    let spare = Image::blank(64);
    let backup = Backup::new(spare.path(), secret);
    backup.update(folder.path(), None).unwrap();
    (folder, spare, backup)
}

#[test]
fn a_released_state_whose_superblock_is_torn_is_made_anew_with_every_file() {
    let image = Image::released(Part::State, 64, &files());
    // A mount changes a count in the first sector and the checksum in the second, and only the first gets there.
    image.write(1024 + 0x34, &[9, 0]);
    assert!(image.errors().is_some() && billet_disk::ext4::has_errors(image.file()));
    let snapshot = rescue(&image, None, None).unwrap();
    let spare = Image::blank(64);
    let backup = Backup::new(spare.path(), None);
    super::restore(image.path(), &backup, &snapshot, tempfile::tempdir().unwrap().path()).unwrap();

    let mounted = image.extract();
    assert!(Listing::of(mounted.path()).unwrap().is_sound(backup.read().as_ref()));
    fs::remove_file(mounted.path().join("backup.json")).unwrap();
    assert_eq!((image.errors(), images::tree(mounted.path())), (None, files()));
}

/// The image is smaller than a real STATE, which is as much one block group, so that each case is quick.
#[test]
fn no_single_sector_costs_a_file_with_a_backup_nor_the_key_without_one_but_for_its_own() {
    let whole = Image::released(Part::State, 8, &files());
    let saved = rescue(&whole, None, None).unwrap();
    assert_eq!(contents(&saved), files());
    let places: Vec<_> = files()
        .into_iter()
        .map(|(name, bytes)| {
            let start = whole.block_of(&name);
            (start..start + bytes.len() as u64, whole.inode_of(&name), name)
        })
        .collect();
    let mut failures = Vec::new();
    for (offset, bytes) in whole.faults() {
        let end = offset + bytes.len() as u64;
        let image = whole.copy();
        image.write(offset, &bytes);
        if rescue(&image, Some(&saved), None).ok().as_ref().map(contents) != Some(files()) {
            failures.push(format!("{offset}..{end}: the backup has not made up for it"));
        }
        let found = rescue(&image, None, Some(&record())).map(|snapshot| contents(&snapshot));
        for (blocks, inode, name) in &places {
            let is_hit =
                (blocks.start < end && offset < blocks.end) || (name != IDENTITY && (offset..end).contains(inode));
            let is_kept = found.as_ref().is_ok_and(|found| found.get(name) == files().get(name));
            if name == IDENTITY && is_hit && found.is_ok() {
                failures.push(format!("{offset}..{end}: a host that has lost its key would get another"));
            } else if !is_hit && !is_kept && (found.is_ok() || name == IDENTITY) {
                failures.push(format!("{offset}..{end} costs {name}"));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn no_unreadable_block_costs_a_file() {
    let image = Image::released(Part::State, 8, &files());
    let saved = rescue(&image, None, None).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    for offset in image.blocks().into_keys() {
        let device = Unreadable(image.file(), Some(offset).into());
        let rescue = salvage::rescue_from(&device, 2048, Some(&saved), None, scratch.path()).unwrap();
        assert_eq!((contents(&rescue.snapshot), rescue.lost), (files(), vec![]), "{offset}");
    }
}

#[test]
fn what_is_only_in_the_journal_is_rescued_from_behind_a_lost_superblock() {
    let image = Image::released(Part::State, 8, &files());
    let block = image.block_of(IDENTITY);
    let logged = Image::blank(1);
    logged.write(0, &files()[IDENTITY]);
    image.debugfs(&format!("journal_open -c\njournal_write -b {} {}\njournal_close", block / 4096, logged.path()));
    image.write(block, &[0; 4096]);
    image.write(1024, &noise(1, 512));
    let other_record = b"the search for a key must not help";
    assert_eq!(contents(&rescue(&image, None, Some(other_record)).unwrap()), files());
}

#[test]
fn a_state_that_yields_no_key_is_left_and_gets_no_key_of_an_earlier_host() {
    let earlier = tempfile::tempdir().unwrap();
    load_or_create(&State::at(earlier.path()), None).unwrap();
    let whole = Image::released(Part::State, 8, &files());
    whole.write(7 << 20, &fs::read(earlier.path().join(IDENTITY)).unwrap());
    whole.debugfs("rm identity.json");
    assert_eq!(contents(&rescue(&whole, None, Some(&record())).unwrap()), files());
    assert!(rescue(&whole, None, None).is_err());

    for length in [4 << 20, 8 << 20] {
        let image = whole.copy();
        image.write(0, &noise(1, length));
        let before = image.blocks();
        assert!(rescue(&image, None, Some(b"the record of a host whose key is gone")).is_err());
        assert!(rescue(&image, None, None).is_err() && image.blocks() == before);
    }
}

#[test]
fn a_first_boot_that_tears_state_before_there_is_a_key_keeps_the_order_for_data() {
    let seed = tempfile::tempdir().unwrap();
    super::add_first_files(seed.path(), false).unwrap();
    assert!(Listing::of(seed.path()).unwrap().is_sound(None));
    let image = Image::released(Part::State, 8, &images::tree(seed.path()));
    image.write(2044, b"torn");
    let rescued = contents(&rescue(&image, None, None).unwrap());
    assert_eq!(rescued, [("data.json".into(), fs::read(seed.path().join("data.json")).unwrap())].into());
}

#[test]
fn no_single_sector_of_the_spare_outlasts_the_next_boot() {
    let (folder, whole, _) = backed_up(None);
    for (offset, bytes) in whole.faults() {
        let spare = whole.copy();
        spare.write(offset, &bytes);
        let backup = Backup::new(spare.path(), None);
        assert_eq!(backup.read().as_ref().map(contents), (offset >= SLOTS[0]).then(files), "{offset}");
        assert!(!backup::has_reset_mark(spare.path()));
        backup.update(folder.path(), None).unwrap();
        for slot in SLOTS {
            let again = spare.copy();
            again.write(slot, &[0; 512]);
            assert_eq!(Backup::new(again.path(), None).read().as_ref().map(contents), Some(files()), "{offset}");
        }
    }
}

#[test]
fn whatever_resets_retires_or_encrypts_a_host_in_the_first_release_destroys_the_backup() {
    let steps: [fn(&Image); 3] = [
        |spare| spare.write(0, b"billet: reset STATE, v1\n"),
        |spare| Header::erase(spare.file()).unwrap(),
        |spare| Header::new("BILLET-STATE", [1; 16], |_| [7; 64]).write(spare.file()).unwrap(),
    ];
    for step in steps {
        let (_folder, spare, backup) = backed_up(None);
        // That release must find neither a LUKS header nor its mark in a spare that is in use.
        assert!(Header::read(spare.file()).unwrap().is_none() && !backup::has_reset_mark(spare.path()));
        let salt = spare.blocks()[&0][..24].to_vec();
        step(&spare);
        assert!(backup.read().is_none());
        assert!(!spare.blocks().values().any(|block| block.windows(24).any(|bytes| bytes == salt)));
    }
}

#[test]
fn no_backup_is_written_over_the_mark_of_a_reset() {
    let (folder, spare, backup) = backed_up(None);
    backup::mark_reset(spare.path()).unwrap();
    backup.update(folder.path(), None).unwrap();
    assert!(spare.blocks()[&0].starts_with(b"billet: reset STATE, v1\n") && backup.read().is_none());
}

#[test]
fn the_backup_of_an_encrypted_host_opens_only_with_its_secret() {
    let secret = |byte| DiskSecret { secret: Digest([byte; 32]), inherited: false };
    let (_folder, spare, backup) = backed_up(Some(&secret(1)));
    assert_eq!(backup.read().as_ref().map(contents), Some(files()));
    assert!([None, Some(secret(2))].iter().all(|other| Backup::new(spare.path(), other.as_ref()).read().is_none()));
    assert!(!spare.blocks().values().any(|block| block.windows(8).any(|bytes| bytes == b"identity")));
}

#[test]
fn the_backup_follows_state_but_takes_no_damage_from_it() {
    let (folder, spare, backup) = backed_up(None);
    let before = spare.blocks();
    let written = backup.update(folder.path(), None).unwrap();
    assert!(spare.blocks() == before);

    fs::remove_file(folder.path().join("leases.json")).unwrap();
    let changes =
        [("clock.json", "{}"), (IDENTITY, "{}"), ("enrolment.json", "\0"), (".zeros", ""), ("a.json.new", "")];
    images::plant(folder.path(), &changes.map(|(name, text)| (name.into(), text.into())).into());
    fs::File::open(folder.path().join("clock.json")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    backup.update(folder.path(), Some(written)).unwrap();
    let mut expected = files();
    expected.remove("leases.json");
    expected.insert("clock.json".into(), "{}".into());
    for slot in SLOTS {
        let torn = spare.copy();
        torn.write(slot, &[0; 512]);
        assert_eq!(Backup::new(torn.path(), None).read().as_ref().map(contents).as_ref(), Some(&expected));
    }
    assert!(!Listing::of(folder.path()).unwrap().is_sound(backup.read().as_ref()));
}

#[test]
fn state_decides_unless_it_is_damaged_or_has_lost_writes() {
    let file = |text: &[u8], time| Saved { mode: 0o600, modified: (time, 0), bytes: Bytes(text.into()) };
    let order = br#"{"version": 1, "formatted": true, "to_empty": true, "with_etcd": true}"#;
    let mut old = files();
    old.extend([("billet.toml".into(), "old".into()), ("data.json".into(), order.into())]);
    let backup =
        Snapshot { generation: 5, files: old.iter().map(|(name, text)| (name.clone(), file(text, 1))).collect() };
    let other = tempfile::tempdir().unwrap();
    load_or_create(&State::at(other.path()), None).unwrap();
    let other = fs::read(other.path().join(IDENTITY)).unwrap();

    // A file, what STATE has for it, STATE's generation, what is kept, and whether STATE can be used as it is.
    let key = &old[IDENTITY][..];
    for (name, found, generation, kept, is_sound) in [
        ("billet.toml", Some(file(b"new", 2)), 5, Some(&b"new"[..]), true),
        ("billet.toml", Some(file(b"new", 2)), 6, Some(b"new"), true),
        ("billet.toml", Some(file(b"older", 0)), 4, Some(b"old"), false),
        ("billet.toml", Some(file(b"0ld", 1)), 5, Some(b"old"), false),
        ("billet.toml", None, 5, None, true),
        ("data.json", None, 5, None, true),
        ("data.json", Some(file(b"\0", 2)), 5, None, false),
        (IDENTITY, None, 5, Some(key), false),
        (IDENTITY, Some(file(b"{\"version\": 1}", 2)), 5, Some(key), false),
        (IDENTITY, Some(file(b"{\"version\": 2}", 2)), 5, Some(b"{\"version\": 2}"), true),
        (IDENTITY, Some(file(&other, 2)), 0, Some(&other), true),
    ] {
        let mut files = backup.files.clone();
        files.insert(
            "backup.json".into(),
            file(format!(r#"{{"version": 1, "generation": {generation}}}"#).as_bytes(), 2),
        );
        files.remove(name);
        files.extend(found.clone().map(|found| (name.to_owned(), found)));
        let listing =
            Listing { files: files.into_iter().map(|(name, file)| (name, Some(file))).collect(), is_complete: true };
        let merged = listing.merge(Some(&backup));
        assert_eq!(contents(&merged).get(name).map(Vec::as_slice), kept, "{name} {found:?} {generation}");
        assert_eq!(listing.is_sound(Some(&backup)), is_sound, "{name} {found:?} {generation}");
    }
}

#[test]
fn a_backup_of_version_1_opens_whole() {
    // The fixture is the spare's first 24 bytes, and then a slot.
    let stored = fs::read(fixture("v2/volumes/state-backup")).unwrap();
    let spare = Image::blank(64);
    spare.write(0, &stored[..24]);
    spare.write(32 << 20, &stored[24..]);
    let secret = DiskSecret { secret: Digest([1; 32]), inherited: false };
    let snapshot = Backup::new(spare.path(), Some(&secret)).read().unwrap();
    assert_eq!((snapshot.generation, contents(&snapshot)), (1, files()));
}

#[test]
fn fuzz_backup_slot() {
    let (_folder, spare, backup) = backed_up(None);
    let saved = backup.read().unwrap();
    let slot: Vec<u8> = spare.blocks().range(SLOTS[0]..SLOTS[1]).flat_map(|(_, block)| block.clone()).collect();
    let blank = vec![0; slot.len()];
    spare.write(SLOTS[1], &[0; 512]);
    billet_fuzz::run(&[slot], |bytes| {
        spare.write(SLOTS[0], &blank);
        spare.write(SLOTS[0], bytes);
        backup.read().inspect(|read| assert!(*read == saved)).is_some()
    });
}

#[test]
fn stamps_change_with_every_write_but_a_leases_and_with_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (path, stamps) = (folder.path().join("a.json"), || snapshot::stamps(folder.path()).unwrap());
    let mut seen = vec![stamps()];
    for text in ["1", "2"] {
        files::write(&path, text, files::SECRET).unwrap();
        assert!(!seen.contains(&stamps()), "{text}");
        seen.push(stamps());
        Listing::of(folder.path()).unwrap();
        files::write(&path, text, files::SECRET).unwrap();
        fs::write(folder.path().join("leases.json"), text).unwrap();
        assert_eq!(seen.last(), Some(&stamps()));
    }
    fs::remove_file(path).unwrap();
    assert_ne!(seen.last(), Some(&stamps()));
}
