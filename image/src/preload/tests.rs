use super::*;
use crate::oci::Entry;

fn pack(files: &[(String, Vec<u8>)], prefix: &str) -> Result<(Vec<u8>, Preload), String> {
    let mut archive = tar::Builder::new(tempfile::NamedTempFile::new().unwrap());
    for (path, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, path, &bytes[..]).unwrap();
    }
    let (file, mut root) = (archive.into_inner().unwrap(), vec![7; 5]);
    let archives = [format!("{prefix}{}", file.path().display()).parse()?];
    let (_, list) = append(&mut root, Arch::Amd64, &archives, &[]).map_err(|error| format!("{error:#}"))?;
    Ok((root, list))
}

fn image() -> Image {
    Image::new(&[("app", Entry::Program(b"x"))], &["/app"], "0").unwrap()
}

#[test]
fn both_kinds_of_archive_give_the_same_image() {
    let image = image();
    let list = json!([{ "Config": "c.json", "RepoTags": ["a.test/app:1"], "Layers": ["l/layer.tar"] }]).to_string();
    let older =
        [("manifest.json", list.into_bytes()), ("c.json", image.config.clone()), ("l/layer.tar", image.layer.clone())];
    for (root, list) in
        [pack(&image.layout(), "a.test/app:1="), pack(&older.map(|(path, bytes)| (path.into(), bytes)), "")]
            .map(Result::unwrap)
    {
        assert_eq!(list.images["a.test/app:1"], digest(&image.manifest));
        let Extent { offset, size } = list.blobs[&digest(&image.layer)];
        assert_eq!(root[usize::try_from(offset).unwrap()..][..usize::try_from(size).unwrap()], image.layer);
    }
}

#[test]
fn an_archive_that_could_not_run_is_refused() {
    let (whole, mut damaged) = (image().layout(), image().layout());
    damaged[4].1[0] ^= 1;
    let foreign = [("manifest.json", r#"[{"Config": "c"}]"#), ("c", r#"{"os": "linux", "architecture": "arm64"}"#)];
    for (files, prefix, cause) in [
        (&whole[..], "", "has no name"),
        (&whole[..4], "a=", "it lacks sha256:"),
        (&damaged, "a=", "is damaged"),
        (&whole[..1], "a=", "neither index.json nor manifest.json"),
        (&foreign.map(|(path, text)| (path.into(), text.into())), "a=", "not linux/amd64"),
    ] {
        assert!(pack(files, prefix).unwrap_err().contains(cause), "{cause}");
    }
}

/// An archive in the making, with the blobs of [`image`].
struct Layout(Vec<(String, Vec<u8>)>);

impl Layout {
    fn new() -> Self {
        Self(image().layout().into_iter().filter(|(path, _)| path.starts_with("blobs/")).collect())
    }

    /// Returns its descriptor.
    fn blob(&mut self, document: &Value) -> Value {
        let bytes = document.to_string().into_bytes();
        let descriptor = json!({ "digest": digest(&bytes), "size": bytes.len() });
        self.0.push((blob_path(&digest(&bytes)), bytes));
        descriptor
    }

    fn pack(&self, entries: Value, prefix: &str) -> Result<Preload, String> {
        let path = |bytes: &[u8]| blob_path(&digest(bytes));
        let list = json!([{ "Config": path(&image().config), "RepoTags": null, "Layers": [path(&image().layer)] }]);
        let tops = [("index.json", json!({ "manifests": entries })), ("manifest.json", list)];
        let tops = tops.map(|(name, document)| (name.to_owned(), document.to_string().into_bytes()));
        pack(&[&self.0[..], &tops].concat(), prefix).map(|(_, list)| list)
    }
}

fn entry(digest: &str, name: &str) -> Value {
    json!({ "digest": digest, "annotations": { "io.containerd.image.name": name } })
}

fn names(list: &Preload) -> Vec<&str> {
    list.images.keys().map(String::as_str).collect()
}

#[test]
fn img_1_an_empty_index_gives_way_to_dockers_own_list() {
    for entries in [Value::Null, json!([])] {
        let list = Layout::new().pack(entries, "a.test/app:1=").unwrap();
        assert_eq!(list.images["a.test/app:1"], digest(&image().manifest));
    }
}

#[test]
fn img_1b_signatures_and_other_platforms_are_passed_over() {
    let mut layout = Layout::new();
    let empty = layout.blob(&json!({}));
    let part = |kind: &str| json!({ "mediaType": kind, "digest": empty["digest"] });
    let bundle = layout.blob(&json!({ "config": part("application/vnd.oci.empty.v1+json"), "layers": [] }));
    let signed = part("application/vnd.dev.cosign.simplesigning.v1+json");
    let cosign = layout.blob(&json!({ "config": part(CONFIG_TYPES[0]), "layers": [signed] }));
    let referrers = layout.blob(&json!({ "manifests": [bundle] }));
    let absent = digest(b"absent");
    let ours = json!({ "digest": digest(&image().manifest), "platform": { "os": "linux", "architecture": "amd64" } });
    let higher = json!({ "digest": absent, "platform": { "os": "linux", "architecture": "amd64", "variant": "v3" } });
    let index = layout.blob(&json!({ "manifests": [ours, higher, bundle] }));
    let index = index["digest"].as_str().unwrap();
    for other in [
        bundle,
        cosign,
        referrers,
        json!({ "digest": absent, "artifactType": "application/spdx+json" }),
        json!({ "digest": absent, "annotations": { "io.containerd.manifest.subject": index } }),
        json!({ "digest": absent, "platform": { "os": "linux", "architecture": "arm64" } }),
        entry(index, &digest(&image().config)),
    ] {
        for prefix in ["", "a.test/app:1="] {
            let list = layout.pack(json!([other, entry(index, "a.test/app:1")]), prefix).unwrap();
            assert_eq!(names(&list), ["a.test/app:1"], "{other}");
            assert_eq!((&*list.images["a.test/app:1"], &*list.media_types[index]), (index, INDEX_TYPE));
        }
    }
}

#[test]
fn img_2_a_digest_is_kept_or_refused() {
    let mut layout = Layout::new();
    let manifest = digest(&image().manifest);
    let index = layout.blob(&json!({ "manifests": [{ "digest": manifest }] }));
    for wanted in [&manifest, index["digest"].as_str().unwrap()] {
        let name = format!("a.test/app@{wanted}");
        for (entries, prefix, listed) in [
            (json!([entry(wanted, &name)]), String::new(), &*name),
            (json!([index]), format!("{name}="), &name),
            (Value::Null, format!("{name}="), &name),
            (json!([index]), format!("a.test/app:1@{wanted}="), "a.test/app:1"),
        ] {
            let list = layout.pack(entries, &prefix).unwrap();
            assert_eq!((names(&list), &*list.images[listed]), (vec![listed], wanted));
            assert!(list.media_types.contains_key(wanted) && list.blobs.contains_key(&digest(&image().layer)));
        }
    }
    for wrong in [digest(b"absent"), digest(&image().config), digest(&image().layer)] {
        let name = format!("a.test/app:1@{wrong}");
        for (entries, prefix) in [
            (json!([index]), format!("{name}=")),
            (Value::Null, format!("{name}=")),
            (json!([entry(&manifest, &name)]), String::new()),
        ] {
            assert!(layout.pack(entries, &prefix).unwrap_err().contains(&wrong));
        }
    }
}

#[test]
fn the_tag_that_stands_for_a_lost_digest_is_not_taken_for_one() {
    let list = json!([{ "Config": "c", "RepoTags": ["a.test/app:i-was-a-digest"], "Layers": [] }]).to_string();
    let files = [("manifest.json".into(), list.into_bytes()), ("c".into(), image().config)];
    assert!(pack(&files, "").unwrap_err().contains("has lost the image's digest"));
    assert_eq!(names(&pack(&files, "a.test/app:1=").unwrap().1), ["a.test/app:1"]);
}
