//! `billet flash`, onto files. The scenario `install-flash` covers devices.

mod common;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use billet_disk::contents::{self, Found};
use billet_disk::esp::{CONFIG, Esp};
use billet_disk::layout::{IMAGE_SIZE, Part, Table};
use common::billet;
use tempfile::TempDir;

/// With more zeros in its middle than the writer skips at once.
fn root() -> Vec<u8> {
    [vec![1; 5000], vec![0; 3 << 20], vec![2; 5000]].concat()
}

struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        let image = bench.file("image", IMAGE_SIZE);
        Table::for_image(&image, 512, guids()).unwrap().write(&image).unwrap();
        let esp = Esp::format(&image, 512, 1).unwrap();
        esp.make_bootable(b"loader", b"kernel").and_then(|()| esp.close()).unwrap();
        image.write_all_at(&root(), Part::RootA.start()).unwrap();
        bench
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn file(&self, name: &str, size: u64) -> File {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(self.path(name)).unwrap();
        file.set_len(size).map(|()| file).unwrap()
    }
}

fn guids() -> impl FnMut() -> [u8; 16] {
    let mut numbers = 1..;
    move || [numbers.next().unwrap(); 16]
}

#[test]
fn a_new_file_is_a_sparse_copy_however_the_image_is_packed() {
    let bench = Bench::new();
    // Packing the whole image would take long. Each format lets packed pieces follow each other.
    type Pack = fn(&[u8]) -> Vec<u8>;
    let gzip: Pack = |bytes| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
    };
    let packers: [Pack; 3] =
        [gzip, |bytes| liblzma::encode_all(bytes, 0).unwrap(), |bytes| zstd::encode_all(bytes, 1).unwrap()];
    let (image, zeros) = (File::open(bench.path("image")).unwrap(), vec![0; 1 << 20]);
    for (index, pack) in packers.into_iter().enumerate() {
        let (mut packed, mut chunk, empty) = (Vec::new(), zeros.clone(), pack(&zeros));
        for offset in (0..IMAGE_SIZE).step_by(zeros.len()) {
            image.read_exact_at(&mut chunk, offset).unwrap();
            packed.extend(if chunk == zeros { empty.clone() } else { pack(&chunk) });
        }
        let target = bench.path(&format!("target{index}"));
        let (status, _, errors) = billet(&["flash", "-", &target], &packed[..packed.len() / 100]);
        assert!(status == 1 && errors.contains("cut short") && !fs::exists(&target).unwrap(), "{errors}");
        assert_eq!(billet(&["flash", "-", &target], &packed).0, 0);
        assert!(Command::new("cmp").args([&bench.path("image"), &target]).status().expect("cmp is missing").success());
        assert!(fs::metadata(&target).unwrap().blocks() * 512 < 16 << 20);
    }
}

#[test]
fn disk_4_large_sectors_get_their_own_layout_with_the_config() {
    let (bench, config) = (Bench::new(), "\u{feff}version = 1\r\nnode.name = 'a'\r\n");
    let target = bench.file("target", 8 << 30);
    let arguments = ["flash", &bench.path("image"), &bench.path("target"), "--yes", "--sector-size=4096", "--config=-"];
    assert_eq!(billet(&arguments, config.as_bytes()).0, 0);
    let (esp, mut found) = (Esp::open(&target).unwrap(), vec![9; root().len()]);
    target.read_exact_at(&mut found, Part::RootA.start()).unwrap();
    assert_eq!((Table::read(&target).unwrap().sector_size(), target.metadata().unwrap().len()), (4096, 8 << 30));
    assert_eq!([CONFIG, "EFI/billet/a.efi"].map(|path| esp.read(path).unwrap()), [config.as_bytes(), b"kernel"]);
    assert!(found == root());
}

#[test]
fn a_refusal_leaves_the_target_as_it_was() {
    let bench = Bench::new();
    let [image, target, small, text, short] =
        ["image", "target", "small", "text", "short"].map(|name| bench.path(name));
    let (held, _) = (bench.file("target", 8 << 30), bench.file("small", 1 << 20));
    held.write_all_at(b"XFSB", 0).unwrap();
    fs::write(&text, "version = 1\nnode.nmae = 'a'").unwrap();
    let mut head = vec![0; 4 << 20];
    File::open(&image).unwrap().read_exact_at(&mut head, 0).and_then(|()| fs::write(&short, head)).unwrap();
    let refuse = |arguments: &[&str], answer: &str, cause: &str| {
        let (status, output, errors) = billet(&[&["flash"], arguments].concat(), answer.as_bytes());
        assert!((status, &*output) == (1, "") && errors.contains(cause), "{errors}");
        assert_eq!(contents::examine(&held).unwrap(), Found::Foreign("an XFS file system".into()));
    };
    refuse(&[&image, &target], "", "a file, 8.6 GB, which holds an XFS file system");
    refuse(&[&image, &target], "no\n", "is left as it was");
    refuse(&[&image, &small, "--yes"], "", "it is too small");
    refuse(&[&image, &image, "--yes"], "", "this is the image itself");
    refuse(&[&image, &bench.path(""), "--yes"], "", "neither a disk nor a file");
    refuse(&[&text, &target, "--yes"], "", "neither billet.img nor billet.iso");
    refuse(&[&short, &target, "--yes"], "", "it is cut short");
    refuse(&[&image, &target, "--yes", "--config", &text], "", "text:2: node.nmae: unknown key");
    held.lock().unwrap();
    refuse(&[&image, &target, "--yes"], "", "it is in use");
    held.unlock().unwrap();

    assert_eq!(billet(&["flash", &image, &target], b"Yes\n").0, 0);
    assert_eq!(contents::examine(&held).unwrap(), Found::Image);
}

#[test]
fn all_that_a_host_would_lose_is_named_before_the_question() {
    let bench = Bench::new();
    let host = bench.file("host", 8 << 30);
    let mut table = Table::for_image(&host, 512, guids()).unwrap();
    table.complete(guids()).unwrap();
    table.write(&host).unwrap();
    let (status, _, errors) = billet(&["flash", &bench.path("image"), &bench.path("host")], b"\n");
    let (warning, _) = errors.split_once("Erase it?").unwrap();
    assert!(status == 1 && ["key", "DATA will be lost", "etcd"].iter().all(|loss| warning.contains(loss)), "{errors}");
    assert_eq!(contents::examine(&host).unwrap(), Found::Host { bootable: false });
}
