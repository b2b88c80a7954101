//! Against a web server with the projects' layout. The scenario `main-upstream` does the same with real programs.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};

use billet_files::Scratch;

use super::*;
use crate::inputs::{Archive, Options};
use crate::sha256;

const NODE_FILE: &str = "release/v1.36.2/kubernetes-node-linux-amd64.tar.gz";
const RUNC: &str = "opencontainers/runc/releases/download/v1.4.3";

struct Site {
    files: Arc<Mutex<BTreeMap<String, String>>>,
    url: String,
    folder: Scratch,
}

impl Site {
    /// Each file holds its own path.
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let site = Self { files: Arc::default(), url, folder: Scratch::new().unwrap() };
        site.put("release/stable-1.36.txt", "v1.36.2\n");
        for path in
            [NODE_FILE, "release/v1.36.2/kubernetes-server-linux-amd64.tar.gz", &NODE_FILE.replace(".2/", ".3/")]
        {
            site.put(path, path);
            site.put(&format!("{path}.sha256"), &sha256(path.as_bytes()));
        }
        for (project, version, file, sums) in [
            ("containerd/containerd", "2.3.9", "containerd-2.3.9-linux-amd64.tar.gz", "*.sha256sum"),
            ("containerd/containerd", "2.4.1", "containerd-2.4.1-linux-amd64.tar.gz", "*.sha256sum"),
            ("opencontainers/runc", "1.4.3", "runc.amd64", "runc.sha256sum"),
            ("containernetworking/plugins", "1.9.1", "cni-plugins-linux-amd64-v1.9.1.tgz", "*.sha256"),
            ("etcd-io/etcd", "3.6.14", "etcd-v3.6.14-linux-amd64.tar.gz", "SHA256SUMS"),
            ("coredns/coredns", "1.14.2", "coredns_1.14.2_linux_amd64.tgz", "*.sha256"),
        ] {
            let place = |name: &str| format!("{project}/releases/download/v{version}/{name}");
            site.put(&place(file), &place(file));
            site.put(&place(&sums.replace('*', file)), &format!("{}  {file}\n", sha256(place(file).as_bytes())));
        }
        let files = site.files.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let body = files.lock().unwrap().get(&head[0].split(' ').nth(1).unwrap()[1..]).cloned();
                let (status, body) = body.map_or((404, String::new()), |body| (200, body));
                let length = body.len();
                write!(stream, "HTTP/1.1 {status} X\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n{body}")
                    .unwrap();
            }
        });
        site
    }

    fn put(&self, path: &str, text: &str) {
        self.files.lock().unwrap().insert(path.into(), text.into());
    }

    fn lock(&self) -> PathBuf {
        self.folder.path().join("billet.lock")
    }

    /// The versions that these words lead to, or the error.
    fn choose(&self, words: &str) -> String {
        let (words, cache) = (Vec::from_iter(words.split(' ')), self.folder.path().join("cache"));
        let has = |word: &str| words.contains(&word);
        let options =
            Options { cache: Some(cache), offline: has("offline"), locked: has("locked"), ..Options::default() };
        let mut inputs = Inputs::pinned(&options).unwrap();
        inputs.mirrors = [Archive::Kubernetes, Archive::Github].map(|archive| (archive, self.url.clone())).into();
        let choice = Choice {
            kubernetes: words[0].parse().ok(),
            with: words.iter().filter_map(|word| word.parse().ok()).collect(),
            is_control_plane: has("control-plane"),
            lock: self.lock(),
            ..Choice::default()
        };
        if let Err(error) = inputs.choose(&choice, "2027-01-01") {
            return format!("{error:#}");
        }
        let official = inputs.lock.inputs.values().filter(|pin| pin.archive.is_official());
        text::list(official.map(|pin| format!("{} {}", pin.package, pin.version)))
    }
}

const WORKER: &str = "cni-plugins 1.9.1, containerd 2.3.9, kubernetes-node 1.36.2";

#[test]
fn a_series_keeps_its_meaning_and_needs_no_server_once_it_is_locked() {
    let site = Site::start();
    assert_eq!(site.choose("1.36"), WORKER);
    site.put("release/stable-1.36.txt", "v1.36.3");
    assert_eq!(site.choose("v1.36"), WORKER);
    assert_eq!(site.choose("1.36.3"), WORKER.replace("1.36.2", "1.36.3"));
    site.files.lock().unwrap().clear();
    assert_eq!(site.choose("1.36 offline locked"), WORKER.replace("1.36.2", "1.36.3"));
    assert_eq!(site.choose("1.36.2 offline"), WORKER);
}

#[test]
fn only_what_is_asked_for_is_official_and_the_pins_alone_need_no_lock_file() {
    let site = Site::start();
    assert_eq!((site.choose("1.34").as_str(), site.lock().exists()), ("", false));
    assert_eq!(site.choose("- containerd=2.4.1"), "containerd 2.4.1");
    assert_eq!(site.choose("1.36 containerd=v2.4.1"), WORKER.replace("2.3.9", "2.4.1"));
}

#[test]
fn the_lock_file_is_written_and_read_as_its_first_version() {
    let (site, fixture) =
        (Site::start(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v2/billet.lock"));
    let (all, stored) = (site.choose("1.36 control-plane runc=1.4.3"), fs::read_to_string(fixture).unwrap());
    assert!(all.contains("coredns 1.14.2, etcd 3.6.14, etcdctl 3.6.14") && all.contains("server 1.36.2"), "{all}");
    assert_eq!(fs::read_to_string(site.lock()).unwrap(), stored);
    fs::write(site.lock(), format!("\u{feff}{}", stored.replace('\n', "\r\n"))).unwrap();
    assert_eq!(site.choose("1.36 control-plane runc=1.4.3 offline locked"), all);
}

#[test]
fn a_file_that_is_published_anew_does_not_get_past_the_lock_file() {
    let site = Site::start();
    site.choose("1.36");
    fs::remove_dir_all(site.folder.path().join("cache")).unwrap();
    site.put(NODE_FILE, "other");
    site.put(&format!("{NODE_FILE}.sha256"), &sha256(b"other"));
    let error = site.choose("1.36");
    assert!(
        error.contains("billet.lock: cannot get kubernetes-node 1.36.2") && error.contains("has the hash"),
        "{error}"
    );
}

#[test]
fn a_fault_is_named_and_nothing_is_locked() {
    for (words, changed, cause) in [
        ("1.36.9", "", "there is no Kubernetes 1.36.9 for amd64"),
        ("1.77", "", "there is no Kubernetes 1.77:"),
        ("1.36 runc=1.9.9", "", "there is no runc 1.9.9 for amd64"),
        ("1.36", "release/stable-1.36.txt", "names no version of Kubernetes 1.36"),
        ("1.36 runc=1.4.3", &format!("{RUNC}/runc.sha256sum"), "has no checksum for runc.amd64"),
        ("1.36 runc=1.4.3", &format!("{RUNC}/runc.amd64"), "the input `runc`, with its checksum from runc.sha256sum"),
        ("1.36 locked", "", "billet.lock lacks Kubernetes 1.36, and --locked"),
        ("1.36.2 offline", "", "billet.lock lacks Kubernetes 1.36.2 for amd64: --offline forbids"),
        ("1.36 etcd=3.6.14", "", "--with etcd needs --control-plane"),
        ("1.36 runc=1.4.3 runc=1.4.2", "", "--with names runc twice"),
        ("1.36 etcd=3.5.33 control-plane", "", "cannot run with etcd 3.5.33"),
    ] {
        let site = Site::start();
        site.put(changed, "<html>Sign in</html>");
        let error = site.choose(words);
        assert!(error.contains(cause) && !site.lock().exists(), "{words}: {error}");
    }
}

#[test]
fn a_damaged_lock_file_is_named_and_left_as_it_is() {
    let site = Site::start();
    for (text, cause) in [
        ("version = 1\n<<<<<<< HEAD\n", "billet.lock:2: not valid TOML"),
        ("version = 1\nsha256.runc.'1.4.3'.'runc.amd64' = '../a'", "64 hexadecimal digits"),
        ("version = 2", "version"),
    ] {
        fs::write(site.lock(), text).unwrap();
        let error = site.choose("1.36");
        assert!(error.contains(cause) && fs::read_to_string(site.lock()).unwrap() == text, "{error}");
    }
}
