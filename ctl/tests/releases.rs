//! `billet version check` and `billet release`

mod common;

use std::fs;
use std::path::Path;

use billet_api::release::signed::Blob;
use common::billet;
use serde_json::{Value, json};

#[test]
fn a_version_check_names_the_rule_that_is_broken() {
    for (arguments, status, said) in [
        ("--from 1.33.4 --to v1.34.3 --api-server 1.34.0", 0, ""),
        ("--from 1.33.4 --to 1.34.3 --api-server v1.33.9", 1, "newer minor version"),
        ("--from 1.30.0 --to 1.30.1 --api-server 1.34.0", 1, "more than 3 minor versions"),
        ("--from 1.34.0 --to 1.34.0-beta.10", 1, "--allow-downgrade"),
        ("--from 1.34.0 --to 1.34.0-beta.10 --allow-downgrade", 0, ""),
        ("--from 1.34.0 --to 1.30.0 --allow-downgrade --api-server 1.34.0", 1, "more than 3"),
        ("--from 1.34.0-beta.2+v1.34.0-beta.1-12-gabc --to 1.34.0-beta.10", 0, ""),
        ("--from 1.34.0+b --to 1.34.0+a", 0, ""),
        ("--from 1.34.0 --to latest", 2, "not a version"),
    ] {
        let (found, _, errors) =
            billet(&[&["version", "check"], &arguments.split(' ').collect::<Vec<_>>()[..]].concat(), b"");
        assert!(found == status && errors.contains(said), "{arguments}: {errors}");
    }
}

/// Runs `billet release`, with `@` for the folder. Returns its output, or its errors.
fn release(folder: &Path, line: &str) -> Result<String, String> {
    let words: Vec<String> = line.split(' ').map(|word| word.replace('@', &format!("{}/", folder.display()))).collect();
    let (status, output, errors) =
        billet(&["release"].into_iter().chain(words.iter().map(|w| &**w)).collect::<Vec<_>>(), b"");
    if status == 0 { Ok(output) } else { Err(errors) }
}

fn image(folder: &Path, name: &str, root: &str) {
    let files = [("root.erofs", root), ("billet.efi", name)].map(|(file, text)| {
        fs::create_dir_all(folder.join("image"))
            .and_then(|()| fs::write(folder.join("image").join(file), text))
            .unwrap();
        (file.to_owned(), json!(Blob::of(text.as_bytes())))
    });
    let release = json!({ "version": "0.1.0", "name": name, "kubernetes": "1.34.3", "rootHash": "", "rootBlocks": 1, "built": 1 });
    let manifest = json!({ "version": 1, "release": release, "files": Value::Object(files.into_iter().collect()) });
    fs::write(folder.join("image/manifest.json"), manifest.to_string()).unwrap();
}

#[test]
fn a_folder_of_releases_never_contradicts_itself() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| release(folder.path(), &format!("{line} --releases @r"));
    let refuses = |line: &str, cause: &str| assert!(run(line).unwrap_err().contains(cause), "{:?}", run(line));
    let [a, b, _] = ["a", "b", "c"].map(|key| release(folder.path(), &format!("key @{key}")).unwrap());
    assert_eq!(release(folder.path(), "key @a").unwrap(), a);
    for name in ["1.0.0", "1.10.0", "1.2.0", "1.2.0"] {
        image(folder.path(), name, "root");
        run("add @image --key @a").unwrap();
    }
    refuses("add @image --key @b", "this folder is signed by");
    fs::copy(folder.path().join("a"), folder.path().join("r/a")).unwrap();
    refuses("add @image --key @r/a", "a web server would publish it");
    fs::write(folder.path().join("image/root.erofs"), "damaged").unwrap();
    refuses("add @image --key @a", "is not the file that manifest.json lists");
    image(folder.path(), "1.2.0+again", "other");
    refuses("add @image --key @a", "another image is release 1.2.0");

    refuses("channel stable --key @a --recommended 1.2.0 --required 1.10.0", "required: 1.10.0 is newer than");
    refuses("channel stable --key @a --recommended 1.3.0", "recommended: there is no release 1.3.0");
    refuses("channel stable --key @a --recommended 1.2.0 --required 1.1.0", "required: there is no release 1.1.0");
    assert!(!folder.path().join("r/channels").exists());
    run("channel stable --key @a --recommended v1.10.0 --required 1.2.0").unwrap();
    refuses("channel stable --key @a --recommended 1.2.0", "--allow-downgrade");
    refuses("channel stable --key @a --recommended 1.0.0 --allow-downgrade", "required: 1.2.0 is newer");
    refuses("remove 1.2.0", "the channel stable names it");
    run("remove 1.0.0").unwrap();
    assert_eq!(fs::read_dir(folder.path().join("r/blobs")).unwrap().count(), 6);

    run("rotate --key @a --to @b").and(run("rotate --key @a --to @b")).unwrap();
    refuses("rotate --key @a --to @c", "hosts no longer trust");
    refuses("rotate --key @b --to @a", "cannot come back");
    let list: Value = serde_json::from_str(&run("list --json").unwrap()).unwrap();
    assert_eq!((&list["signer"], &list["releases"][1]["versions"]["release"]), (&json!(b.trim()), &json!("1.10.0")));
}

#[test]
fn releases_and_keys_of_version_1_open_whole() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/update");
    let list: Value = serde_json::from_str(&release(&fixtures, "list --json --releases @releases").unwrap()).unwrap();
    assert_eq!(list["signer"], release(&fixtures, "key @release.key").unwrap().trim());
    assert_eq!((&list["channels"][0]["recommended"], &list["channels"][0]["serial"]), (&json!("1.1.0"), &json!(1)));
    assert_eq!(
        list["releases"][1]["versions"],
        json!({ "release": "1.1.0", "billet": "0.1.0", "kubernetes": "1.34.3" })
    );
}

#[test]
fn a_broken_fleet_is_not_taken_for_toml() {
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    for (text, cause) in [
        ("kind: Fleet\nspec:\n\tskip: [", "not valid YAML"),
        ("kind: fleet", "kind: expected one of HostConfig, Fleet"),
    ] {
        fs::write(&file, text).unwrap();
        let (status, _, errors) = billet(&["config", "check", file.path().to_str().unwrap()], b"");
        assert!(status == 1 && errors.contains(cause), "{errors}");
    }
}
