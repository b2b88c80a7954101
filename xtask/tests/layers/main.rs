//! Who may use whom. `docs/architecture.md` gives the reasons.

#![cfg(test)]

mod imports;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use self::imports::Crate;

/// Each crate's folder, and those of ours that it may use.
const CRATES: [(&str, &str); 17] = [
    ("api", ""),
    ("disk", ""),
    ("files", ""),
    ("fuzz", ""),
    ("qemu", ""),
    ("tpm", "api"),
    ("wire", "api"),
    ("sys", "api disk tpm"),
    ("init", "api disk sys tpm"),
    ("agent", "api disk init sys tpm wire"),
    ("image", "api disk files tpm"),
    ("server", "api tpm wire"),
    ("cluster", "api files server wire"),
    ("lab", "api image qemu"),
    ("ctl", "api cluster disk files image lab server wire"),
    ("tests", "api disk image init lab qemu sys tpm wire"),
    ("xtask", "files"),
];

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(name)
}

fn manifest(path: &Path) -> toml::Table {
    std::fs::read_to_string(path).unwrap().parse().unwrap()
}

fn dependencies(name: &str) -> Vec<String> {
    manifest(&folder(name).join("Cargo.toml"))["dependencies"].as_table().unwrap().keys().cloned().collect()
}

fn edges(name: &str) -> BTreeSet<(String, String)> {
    Crate::read(&folder(name).join("src")).edges()
}

/// The uses among a crate's top modules that `may_use` does not list.
fn forbidden(name: &str, may_use: fn(&str) -> &'static str) -> Vec<(String, String)> {
    let top: Vec<_> = edges(name).into_iter().filter(|(user, _)| !user.contains("::")).collect();
    assert!(!top.is_empty());
    let is_allowed = |user: &str, used: &str| may_use(user).split(' ').any(|one| one == used || one == "*");
    top.into_iter().filter(|(user, used)| !is_allowed(user, used)).collect()
}

/// The edges that lie on a cycle, or between two.
fn cycles(mut edges: BTreeSet<(String, String)>) -> BTreeSet<(String, String)> {
    loop {
        let before = edges.clone();
        edges.retain(|(user, used)| before.iter().any(|e| e.0 == *used) && before.iter().any(|e| e.1 == *user));
        if edges == before {
            return edges;
        }
    }
}

#[test]
fn a_crate_uses_only_those_below_it() {
    assert_eq!(manifest(&folder("Cargo.toml"))["workspace"]["members"].as_array().unwrap().len(), CRATES.len());
    for (name, allowed) in CRATES {
        for used in dependencies(name).iter().filter_map(|used| used.strip_prefix("billet-")) {
            assert!(allowed.split(' ').any(|one| one == used), "{name} uses {used}");
        }
    }
}

#[test]
fn pid_1_has_no_async_runtime() {
    for name in ["api", "disk", "init", "sys", "tpm"] {
        assert!(!dependencies(name).contains(&"tokio".into()), "{name} uses tokio");
    }
}

#[test]
fn the_agents_components_do_not_use_each_other() {
    let may_use = |user: &str| match user {
        "wiring" | "ops" => "*",
        "fetch" => "config model net",
        "model" => "",
        _ => "model probe",
    };
    assert_eq!(forbidden("agent", may_use), []);
}

#[test]
fn the_servers_parts_use_only_the_layers_below_them() {
    let may_use = |user: &str| match user {
        "crds" => "",
        "rules" => "crds",
        "client" => "crds rules",
        _ => "client crds rules",
    };
    assert_eq!(forbidden("server", may_use), []);
}

#[test]
fn no_crate_has_a_cycle_among_its_modules() {
    for (name, _) in CRATES {
        assert_eq!(cycles(edges(name)), BTreeSet::new(), "in {name}");
    }
}

#[test]
fn a_cycle_is_found_through_a_re_export_and_inside_a_macro() {
    let source = tempfile::tempdir().unwrap();
    std::fs::create_dir(source.path().join("b")).unwrap();
    for (file, text) in [
        ("lib.rs", "mod a; mod b; mod c; pub use a::Thing;"),
        ("a.rs", "pub struct Thing; fn f() { println!(\"{}\", crate::b::inner::N); }"),
        ("b/mod.rs", "pub mod inner; #[cfg(test)] mod tests { use crate::c; }"),
        ("b/inner.rs", "use crate::Thing; pub const N: u8 = 0;"),
        ("c.rs", "use crate::{a, b};"),
    ] {
        std::fs::write(source.path().join(file), text).unwrap();
    }
    let expected = [("a".into(), "b".into()), ("b".into(), "a".into())];
    assert_eq!(cycles(Crate::read(source.path()).edges()), expected.into());
}
