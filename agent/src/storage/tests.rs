//! DATA's repair on damaged images, with the real e2fsck, and what may erase DATA.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use billet_disk::ext4::{self, Volume};
use billet_disk::layout::Part;
use billet_sys::{files, logs};

use super::data::{self, Action, Erase};
use super::images::{self, Image, Tree, Unreadable, noise};
use super::index::{self, Index};
use super::note::Data;
use super::repair::{self, Orphans};
use crate::model::state::State;

const WAL: &str = "lib/etcd/current/data/member/wal";

fn contents() -> Tree {
    let paths = [
        "lib/etcd/current/seat.json",
        "lib/etcd/current/data/member/wal/0.wal",
        "lib/containerd/layers/a",
        "volumes/db/one",
        "volumes/db/two",
        "volumes/three",
    ];
    paths.map(|path| (path.to_owned(), path.as_bytes().to_vec())).into()
}

/// It has two block groups, and so one backup of the superblock.
fn released() -> Image {
    Image::released(Part::Data, 136, &contents())
}

fn index_of(image: &Image) -> Index {
    let survey = index::survey(&Volume::open(image.file()).unwrap(), &Index::default(), index::MAX_NAMES);
    assert!(survey.damaged_folders.is_empty() && survey.damaged_files.is_empty());
    survey.index
}

/// The files that a boot would find, and those that it reports as lost.
fn repaired(image: &Image, index: &Index) -> anyhow::Result<(Tree, Vec<String>)> {
    let lost = repair::repair(image.path(), index)?;
    image.errors().map_or(Ok(()), |report| Err(anyhow::Error::msg(report)))?;
    anyhow::ensure!(!ext4::has_errors(image.file()) && !data::shows_damage(image.file()), "it still shows damage");
    let root = image.extract();
    Orphans::find(&Volume::open(image.file())?, index)?.put_back(root.path(), index)?;
    Ok((images::tree(root.path()), lost))
}

#[test]
fn no_single_sector_of_data_costs_more_than_the_files_in_it() {
    let whole = released();
    let index = index_of(&whole);
    let places: Vec<_> =
        contents().into_keys().map(|path| (whole.block_of(&path), whole.inode_of(&path), path)).collect();
    let log = [whole.block_of(WAL), whole.inode_of(WAL)];
    let mut failures = Vec::new();
    for (offset, bytes) in whole.faults() {
        let is_hit = |place: &u64| (offset..offset + bytes.len() as u64).contains(place);
        let image = whole.copy();
        image.write(offset, &bytes);
        match repaired(&image, &index) {
            Ok((found, lost)) => {
                for (block, inode, path) in places.iter().filter(|(.., path)| !path.contains("containerd")) {
                    let is_told = is_hit(inode) && lost.contains(&format!("/var/{path}"));
                    if found.get(path) != contents().get(path) && !is_hit(block) && !is_told {
                        failures.push(format!("{} bytes at {offset} cost {path}", bytes.len()));
                    }
                }
            }
            Err(error) => {
                let hits_etcd = log.iter().any(is_hit)
                    || places.iter().any(|(_, inode, path)| path.contains("etcd") && is_hit(inode));
                if !hits_etcd || !error.to_string().contains("would cost etcd") {
                    failures.push(format!("{} bytes at {offset}: {error:#}", bytes.len()));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn with_no_index_the_file_systems_own_structures_are_rebuilt() {
    let whole = released();
    let [root, journal, log] = [whole.inode_of("<2>"), whole.inode_of("<8>"), whole.block_of("<8>")];
    for offset in [1024, 1536, 4096, root / 512 * 512, journal / 512 * 512, log, log + 512, whole.block_of("/") + 3584]
    {
        let image = whole.copy();
        image.write(offset, &noise(offset, 512));
        assert_eq!(repaired(&image, &Index::default()).unwrap(), (contents(), vec![]), "{offset}");
        assert!(image.debugfs("features").contains("has_journal"), "{offset}");
    }
    for offset in [0, 4096, log] {
        let image = whole.copy();
        let device = Unreadable(image.file(), Some(offset).into());
        ext4::rebuild(&device, &ext4::Backup::within(&device).unwrap(), 1).unwrap();
        assert_eq!(device.1.get(), None, "{offset} is still unreadable");
        assert_eq!(repaired(&image, &Index::default()).unwrap().0, contents(), "{offset}");
    }
}

#[test]
fn a_repair_that_would_empty_a_folder_is_not_begun() {
    let whole = released();
    let of_another = index_of(&released());
    for (folder, offset) in
        [("", whole.block_of("/")), ("/lib", whole.inode_of("lib")), ("/volumes", whole.block_of("volumes"))]
    {
        let image = whole.copy();
        image.write(offset, &[0; 256]);
        assert!(data::shows_damage(image.file()));
        let mut before = image.blocks();
        let error = repair::repair(image.path(), &of_another).unwrap_err();
        assert_eq!(error.to_string(), format!("a repair would empty the folder /var{folder}"));
        // The superblock notes the errors.
        let mut after = image.blocks();
        assert!(before.remove(&0) != after.remove(&0) && before == after && ext4::has_errors(image.file()));
    }
}

#[test]
fn a_volume_under_noise_is_not_touched_and_is_not_blank() {
    for bytes in [noise(1, 20 << 20), vec![0; 20 << 20]] {
        let image = released();
        image.write(0, &bytes);
        let before = image.blocks();
        assert!(repair::repair(image.path(), &Index::default()).is_err());
        assert!(image.blocks() == before && !data::is_blank(image.file()));
    }
    assert!(data::is_blank(Image::blank(136).file()));
}

#[test]
fn a_folder_that_is_made_anew_has_its_mode_and_a_reused_inode_gets_no_old_name() {
    let image = released();
    image.debugfs("sif volumes/db mode 040710");
    let index = index_of(&image);
    image.debugfs("sif volumes/db/two generation 7\nclri volumes/db");
    repair::repair(image.path(), &index).unwrap();
    let root = image.extract();
    let mut orphans = Orphans::find(&Volume::open(image.file()).unwrap(), &index).unwrap();
    orphans.put_back(root.path(), &index).unwrap();
    let folder = root.path().join("volumes/db");
    assert_eq!((orphans.unknown, files::names(&folder)), (1, vec!["one".to_owned()]));
    assert_eq!(fs::metadata(folder).unwrap().permissions().mode() & 0o777, 0o710);
}

#[test]
fn only_an_order_erases_data_and_a_plain_one_never_etcds() {
    let folder = tempfile::tempdir().unwrap();
    let state = State::at(folder.path());
    let actions = || {
        let order = Erase::ordered_by(state.load::<Data>().ok().flatten().as_ref());
        [false, true].map(|holds_etcd| data::decide(order, holds_etcd))
    };
    assert_eq!(actions(), [Action::Keep; 2]);
    for (text, expected) in [
        ("", [Action::Keep; 2]),
        (r#"{"version": 1, "formatted": false}"#, [Action::Keep; 2]),
        (r#"{"version": 1, "formatted": true, "with_etcd": true}"#, [Action::Keep; 2]),
        (r#"{"version": 1, "formatted": true, "to_empty": true}"#, [Action::Format, Action::Empty]),
    ] {
        fs::write(folder.path().join("data.json"), text).unwrap();
        assert_eq!(actions(), expected, "{text}");
    }
    state.forget::<Data>().unwrap();
    data::order_data_reset(&state).unwrap();
    assert_eq!(actions(), [Action::Format, Action::Empty]);
    data::order_data_erasure(&state).unwrap();
    assert_eq!(actions(), [Action::Format; 2]);
}

#[test]
fn a_reset_that_the_first_release_took_is_known_by_its_cause() {
    let root = tempfile::tempdir().unwrap();
    assert_eq!(Erase::ordered_by_first_release(&logs::cause_on(root.path())), Erase::Nothing);
    for (cause, order) in [
        ("ann ordered a reset of DATA", Erase::AllButEtcd),
        ("ann ordered a reset of DATA and etcd", Erase::All),
        ("its claim ended", Erase::All),
        ("x ordered a reset of DATA ordered a reboot", Erase::Nothing),
        ("the power button was pressed", Erase::Nothing),
    ] {
        images::plant(root.path(), &[("lib/billet/logs/current/shutdown".into(), cause.into())].into());
        assert_eq!(Erase::ordered_by_first_release(&logs::cause_on(root.path())), order, "{cause}");
    }
}

#[test]
fn etcd_is_known_by_its_files_and_outlasts_the_emptying() {
    let root = tempfile::tempdir().unwrap();
    assert!(!data::holds_etcd(root.path()));
    fs::create_dir_all(root.path().join("lib/etcd")).unwrap();
    assert!(!data::holds_etcd(root.path()));
    images::plant(root.path(), &contents());
    assert!(data::holds_etcd(root.path()));
    data::empty_but_for_etcd(root.path()).unwrap();
    assert_eq!(images::tree(root.path()), contents().into_iter().filter(|(path, _)| path.contains("etcd")).collect());
}

#[test]
fn an_order_and_an_index_of_version_1_open_whole() {
    let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v2/volumes"));
    assert_eq!(Erase::ordered_by(state.load::<Data>().unwrap().as_ref()), Erase::All);
    let index = state.load::<Index>().unwrap().unwrap();
    let [top, lib] = ["", "lib"].map(|path| &index.folders[path]);
    assert_eq!((index.uuid.0.len(), top.mode, lib.entries[0].generation), (16, 0o755, 2_718_281_828));
    assert!(top.entries[0].is_folder && top.entries[0].name == "lib" && top.entries[0].inode == 8193);
}
