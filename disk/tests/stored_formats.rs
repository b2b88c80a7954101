//! What the first release wrote to a disk and to a folder of releases opens whole.

#![cfg(test)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use billet_disk::entries::{self, Side};
use billet_disk::esp::{self, Esp};
use billet_disk::layout::{Part, Table};
use billet_disk::{chunks, luks};
use sha2::{Digest, Sha256};

const FIXTURES: &str = "../tests/fixtures/v1/disk";

fn disk() -> File {
    let folder = tempfile::tempdir().unwrap();
    let mut tar = Command::new("tar");
    assert!(
        tar.args(["-xzf", &format!("{FIXTURES}/disk.tar.gz"), "-C"]).arg(folder.path()).status().unwrap().success()
    );
    File::options().read(true).write(true).open(folder.path().join("disk.img")).unwrap()
}

#[test]
fn the_partitions_are_where_this_release_looks_for_them() {
    let disk = disk();
    let mut table = Table::read(&disk).unwrap();
    for part in Part::ALL {
        assert_eq!(table.extent(part), Some(part.extent(disk.metadata().unwrap().len())), "{}", part.label());
    }
    assert_eq!(table.stranger(), None);
    assert_eq!(table.complete(|| [0; 16]).unwrap(), []);
}

#[test]
fn a_trial_that_the_release_began_can_be_kept() {
    let disk = disk();
    let esp = Esp::open(&disk).unwrap();
    let next = || entries::next(&esp.entries().unwrap()).map(|entry| (entry.side, entry.is_good()));
    assert_eq!(esp.read(esp::CONFIG).unwrap(), b"version = 1\n");
    assert_eq!([Side::A, Side::B].map(|side| esp.read(&side.image()).unwrap()), [b"first", b"later"]);
    assert_eq!(next(), Some((Side::B, false)));
    esp.keep_side(Side::B).unwrap();
    assert_eq!(next(), Some((Side::B, true)));
}

#[test]
fn the_header_of_an_encrypted_data_knows_its_key() {
    let mut start = vec![0; luks::OFFSET.try_into().unwrap()];
    disk().read_exact_at(&mut start, Part::Data.start()).unwrap();
    let data = tempfile::tempfile().unwrap();
    data.write_all_at(&start, 0).unwrap();
    let header = luks::Header::read(&data).unwrap().unwrap();
    assert!(header.is_for(&[7; 64]) && !header.is_for(&[8; 64]));
    let released = std::fs::read_to_string(format!("{FIXTURES}/crypt-target.txt")).unwrap();
    assert_eq!(luks::target_parameters(&[7; 64], "/dev/vda6").replace("2 allow_discards", "1"), released);
}

/// Other boundaries would still give right files, but a host would find nothing to reuse.
#[test]
fn a_file_is_cut_into_the_chunks_of_the_released_index() {
    let file: Vec<u8> = (0..32_768_u32).flat_map(|count| Sha256::digest(count.to_le_bytes())).collect();
    let released = std::fs::read(format!("{FIXTURES}/chunks.index")).unwrap();
    let parsed = chunks::parse(&released, file.len() as u64).unwrap();
    assert!(parsed.iter().all(|chunk| chunk.is(&file[chunk.offset.try_into().unwrap()..][..chunk.length])));
    assert_eq!(chunks::index(&file[..]).unwrap(), released);
}

#[test]
fn the_first_table_of_volumes_names_them_and_is_the_one_that_is_written() {
    let stored = std::fs::read("../tests/fixtures/v2/declared/table").unwrap();
    let [old, new] = [(); 2].map(|()| tempfile::tempfile().unwrap());
    [&old, &new].iter().for_each(|disk| disk.set_len(102 << 20).unwrap());
    old.write_all_at(&stored, 0).unwrap();
    let mut table = Table::empty(&new, 512, [1; 16]).unwrap();
    table.add_volume("db", 40 << 20, [2; 16]).unwrap();
    table.add_volume("logs", 60 << 20, [3; 16]).unwrap();
    table.finish_volume(1);
    assert_eq!(Table::read(&old).unwrap().entries(), table.entries());
}
