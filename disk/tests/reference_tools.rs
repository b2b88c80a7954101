//! What this crate writes is checked by the tools that define each format.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::process::Command;

use billet_disk::esp::Esp;
use billet_disk::layout::{IMAGE_SIZE, Part, Table};
use billet_disk::luks::Header;
use billet_disk::verity::Verity;

fn run(package: &str, program: &str, args: &[&str]) -> (bool, String) {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    let output = Command::new(program).env("PATH", path).args(args).output();
    let output = output.unwrap_or_else(|error| panic!("{program}: {error}; install the package {package}"));
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

#[test]
fn veritysetup_accepts_trees_of_one_to_three_levels_and_sees_a_changed_byte() {
    for blocks in [2, 128, 129, 128 * 128 + 1] {
        let mut image = vec![0; blocks * 4096];
        image.chunks_mut(4096).zip(0_u64..).for_each(|(block, n)| block[..8].copy_from_slice(&n.to_le_bytes()));
        let verity = Verity::append(&mut image);
        let file = tempfile::NamedTempFile::new().unwrap();
        let (path, offset) = (file.path().to_str().unwrap(), format!("--hash-offset={}", verity.data_size()));
        let verify = |image: &[u8]| {
            fs::write(path, image).unwrap();
            run("cryptsetup-bin", "veritysetup", &["verify", &offset, path, path, &verity.root_hash])
        };
        assert_eq!(verify(&image), (true, String::new()), "{blocks} blocks");
        assert!(verity.is_on(file.as_file(), 0).unwrap());
        assert!(!Verity { root_hash: "00".repeat(32), ..verity.clone() }.is_on(file.as_file(), 0).unwrap());
        image[5000] ^= 1;
        assert!(!verify(&image).0);
    }
}

#[test]
fn sgdisk_and_fsck_find_no_fault_in_a_disk() {
    let folder = tempfile::tempdir().unwrap();
    let (path, part) = (folder.path().join("disk"), folder.path().join("esp"));
    let disk = File::create_new(&path).unwrap();
    let mut next = 0;
    let mut random = || {
        next += 1;
        [next; 16]
    };
    disk.set_len(IMAGE_SIZE).unwrap();
    Table::for_image(&disk, 512, &mut random).unwrap().write(&disk).unwrap();
    let esp = Esp::format(&disk, 512, 1).unwrap();
    esp.write("EFI/Linux/a-long-name.efi", b"first, and longer").unwrap();
    esp.write("EFI/Linux/a-long-name.efi", b"second").unwrap();
    esp.close().unwrap();
    assert_eq!(Esp::open(&disk).unwrap().read("EFI/Linux/a-long-name.efi").unwrap(), b"second");

    disk.set_len(8 << 30).unwrap();
    let mut table = Table::read(&disk).unwrap();
    table.complete(&mut random).unwrap();
    table.write(&disk).unwrap();
    let (_, report) = run("gdisk", "sgdisk", &["--verify", "--print", path.to_str().unwrap()]);
    assert!(report.contains("No problems found") && report.contains("BILLET-DATA"), "{report}");

    (&disk).seek(SeekFrom::Start(Part::Esp.start())).unwrap();
    let mut copy = File::create_new(&part).unwrap();
    std::io::copy(&mut (&disk).take(8 << 20), &mut copy).unwrap();
    copy.set_len(512 << 20).unwrap();
    for text in ["short".into(), "long".repeat(5000), "shorter".into()] {
        Esp::rewrite(&copy, "host.yaml", &text).unwrap();
    }
    let (clean, report) = run("dosfstools", "fsck.fat", &["-n", part.to_str().unwrap()]);
    assert!(clean, "{report}");
}

#[test]
fn cryptsetup_takes_a_luks_header_by_its_key_and_either_copy_is_enough() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let device = File::options().read(true).write(true).create_new(true).open(path("device")).unwrap();
    device.set_len(8 << 20).unwrap();
    assert!(Header::read(&device).unwrap().is_none());
    let mut header = Header::new("BILLET-STATE", [0x11; 16], |_| [7; 64]);
    header.set_token(serde_json::json!({ "type": "billet-tpm2", "keyslots": [], "mark": 1 }));
    header.write(&device).unwrap();

    let add_key = |byte: u8| {
        fs::write(path("key"), [byte; 64]).unwrap();
        let (key, quick) = (path("key"), ["--pbkdf=pbkdf2", "--pbkdf-force-iterations=1000", "--key-size=512"]);
        let files = ["--volume-key-file", &key, &path("device"), &key];
        run("cryptsetup-bin", "cryptsetup", &[&["luksAddKey", "--disable-locks"], &quick[..], &files].concat())
    };
    assert!(!add_key(8).0);
    assert_eq!(add_key(7), (true, String::new()));
    Header::read(&device).unwrap().unwrap().write(&device).unwrap();
    let (_, dump) = run("cryptsetup-bin", "cryptsetup", &["luksDump", "--disable-locks", &path("device")]);
    for line in ["BILLET-STATE", "aes-xts-plain64", "0: luks2", "0: billet-tpm2", &header.uuid] {
        assert!(dump.contains(line), "{line} is not in:\n{dump}");
    }

    device.write_all_at(b"torn", 5000).unwrap();
    let header = Header::read(&device).unwrap().unwrap();
    assert!(header.is_for(&[7; 64]) && !header.is_for(&[8; 64]) && header.token()["mark"] == 1);
    device.write_all_at(b"torn", 16_384 + 5000).unwrap();
    assert!(Header::read(&device).is_err());
}
