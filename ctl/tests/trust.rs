//! `billet trust`, as far as it needs no image.

mod common;

use std::fs;
use std::path::Path;

use billet_api::trust::envelope::Recipient;
use billet_image::keys::{Keys, RECOVERY_KEY, read_seed};
use common::billet;

const KEYS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/v1/trust/keys");

#[test]
fn keys_of_version_1_open_whole() {
    let seed = read_seed(RECOVERY_KEY, &fs::read(Path::new(KEYS).join(RECOVERY_KEY)).unwrap()).unwrap();
    let keys = Keys::open(Path::new(KEYS)).unwrap();
    assert_eq!((keys.signer.recovery_key, keys.variables.len()), (Recipient::of(&seed), 3));
}

#[test]
fn a_key_that_is_missing_or_another_is_named_and_one_that_windows_saved_is_not() {
    let as_on_windows = |text: String| Some(format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n")));
    let read = |name: &str| fs::read_to_string(Path::new(KEYS).join(name)).unwrap();
    for (name, text, said) in [
        ("signer.json", None, "no folder that `billet trust keys` has made"),
        ("signer.json", Some(read("signer.json").replace("\"version\": 1", "\"version\": 2")), "needs a later release"),
        ("policy.key", Some(read(RECOVERY_KEY)), "policy.key: seed: this is not the key"),
        ("db.crt", Some(String::from("text")), "db.crt: this is not the certificate"),
        ("PK.auth", None, "PK.auth"),
        ("db.crt", as_on_windows(read("db.crt")), "manifest.json"),
        ("policy.key", as_on_windows(read("policy.key")), "manifest.json"),
        ("signer.json", as_on_windows(read("signer.json")), "manifest.json"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for entry in fs::read_dir(KEYS).unwrap().flatten().filter(|entry| entry.file_name() != name) {
            fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        text.into_iter().for_each(|text| fs::write(folder.path().join(name), text).unwrap());
        let path = folder.path().to_str().unwrap();
        let (status, output, errors) =
            billet(&["trust", "sign", path, "--keys", path, "--cache", path, "--offline"], b"");
        assert!(status == 1 && output.is_empty() && errors.contains(said), "{name}: {errors}");
    }
}
