//! Finds packages in Debian's archives, trusting only indexes that the archive's key has signed.

use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use billet_api::arch::Arch;
use deb822_fast::{Deb822, Paragraph};
use debversion::Version;

use super::download::Downloader;
use super::{Archive, Pin};
use crate::sha256;

const COMPONENTS: [&str; 2] = ["main", "non-free-firmware"];

/// An archive's address: from the environment, or from this machine's apt sources.
pub fn address(archive: Archive) -> Result<String> {
    let (variable, label) = match archive {
        Archive::DebianSecurity => ("BILLET_DEBIAN_SECURITY", "Debian-Security"),
        _ => ("BILLET_DEBIAN", "Debian"),
    };
    let address = env::var(variable).ok().or_else(|| from_apt(archive)).with_context(|| {
        format!(
            "apt's sources name no {label} archive; set {variable} to the URL of a mirror, the folder above `dists`"
        )
    })?;
    Ok(address.trim_end_matches('/').into())
}

fn from_apt(archive: Archive) -> Option<String> {
    // Without release information, this also answers where `apt-get update` has never run.
    let arguments = ["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE)"];
    let output = Command::new("apt-get").args(arguments).output().ok()?;
    pick_source(&String::from_utf8_lossy(&output.stdout), archive)
}

fn pick_source(targets: &str, archive: Archive) -> Option<String> {
    const SUITES: [&str; 8] = ["bullseye", "bookworm", "trixie", "forky", "sid", "oldstable", "stable", "testing"];
    let (folder, suffix) =
        if archive == Archive::DebianSecurity { ("debian-security", "-security") } else { ("debian", "") };
    let sources: Vec<(&str, &str)> = targets.lines().filter_map(|line| line.split_once(' ')).collect();
    let suite_fits = |suite: &str| suite.strip_suffix(suffix).is_some_and(|suite| SUITES.contains(&suite));
    // Vendors publish under Debian's suite names too, but a mirror has the archive's own folder at its top.
    let is_mirror =
        |uri: &str| uri.starts_with("http") && uri.trim_end_matches('/').splitn(4, '/').nth(3) == Some(folder);
    sources.iter().find(|(uri, suite)| suite_fits(suite) && is_mirror(uri)).map(|(uri, _)| (*uri).into())
}

/// A suite and its security updates. Their indexes are fetched when first needed.
pub struct Archives {
    suite: String,
    arch: Arch,
    packages: Vec<(Archive, Paragraph)>,
}

impl Archives {
    pub fn new(suite: &str, arch: Arch) -> Self {
        Self { suite: suite.into(), arch, packages: Vec::new() }
    }

    /// For a kernel, the package that always depends on the newest of its kind.
    fn lasting_name(&self, package: &str) -> Option<String> {
        let kind = if package.contains("-cloud-") { "cloud-" } else { "" };
        package.starts_with("linux-image-").then(|| format!("linux-image-{kind}{}", self.arch))
    }

    /// What has taken the place of a pin. A signed but stale index cannot pass off an older version as that.
    pub fn successor(&mut self, downloader: &Downloader, pin: &Pin) -> Result<Pin> {
        if let Some(suite) = pin.suite.as_ref().filter(|suite| **suite != self.suite) {
            return Self::new(suite, self.arch).successor(downloader, pin);
        }
        let newest = self.newest(downloader, &self.lasting_name(&pin.package).unwrap_or(pin.package.clone()))?;
        let older = newest.version.parse::<Version>().ok() < pin.version.parse().ok();
        ensure!(!older, "the mirror has only the older {}; it may be out of date", newest.version);
        Ok(Pin { suite: pin.suite.clone(), ..newest })
    }

    /// The packages of libraries that a package depends on directly.
    pub fn libraries(&self, package: &str) -> Vec<String> {
        let entries = |name: String| self.packages.iter().filter(move |(_, entry)| entry.get("Package") == Some(&name));
        let lists = entries(package.into()).flat_map(|(_, entry)| [entry.get("Depends"), entry.get("Pre-Depends")]);
        let names =
            lists.flatten().flat_map(|list| list.split(',')).filter_map(|item| item.trim().split([' ', ':']).next());
        let is_library = |name: &String| entries(name.clone()).any(|(_, entry)| entry.get("Section") == Some("libs"));
        names.map(String::from).filter(is_library).collect()
    }

    pub fn newest(&mut self, downloader: &Downloader, package: &str) -> Result<Pin> {
        if self.packages.is_empty() {
            let security = format!("{}-security", self.suite);
            // The main archive comes last and so wins a tie: its files stay longer.
            for (archive, suite) in [(Archive::DebianSecurity, &security), (Archive::Debian, &self.suite)] {
                self.packages
                    .extend(index(downloader, archive, suite, self.arch)?.into_iter().map(|entry| (archive, entry)));
            }
        }
        let versions = self.packages.iter().filter(|(_, entry)| entry.get("Package") == Some(package));
        let newest = versions.max_by_key(|(_, entry)| entry.get("Version").and_then(|v| v.parse::<Version>().ok()));
        let (archive, entry) = newest.with_context(|| format!("Debian {} has no package {package}", self.suite))?;
        let field = |name: &str| entry.get(name).map(String::from).with_context(|| format!("{package} has no {name}"));
        if self.lasting_name(package).is_some_and(|name| name == package) {
            let depends = field("Depends")?;
            return self.newest(downloader, depends.split(' ').next().unwrap_or_default());
        }
        Ok(Pin {
            archive: *archive,
            suite: None,
            package: package.into(),
            version: field("Version")?,
            path: field("Filename")?,
            sha256: field("SHA256")?,
        })
    }
}

fn index(downloader: &Downloader, archive: Archive, suite: &str, arch: Arch) -> Result<Vec<Paragraph>> {
    let top = format!("{}/dists/{suite}", address(archive)?);
    let release =
        verify(&downloader.index(&format!("{top}/InRelease"))?).with_context(|| format!("{top}/InRelease"))?;
    let release: Paragraph = release.parse()?;
    ensure!(release.get("Codename") == Some(suite), "{top}/InRelease is signed for another suite");
    let mut packages = Vec::new();
    for path in COMPONENTS.map(|component| format!("{component}/binary-{arch}/Packages.xz")) {
        let line = release.get("SHA256").unwrap_or_default().lines().find(|line| line.ends_with(&format!(" {path}")));
        let sum = line.and_then(|line| line.split_whitespace().next());
        let sum = sum.with_context(|| format!("{top}/InRelease does not list {path}"))?;
        let packed = downloader.index(&format!("{top}/{path}"))?;
        ensure!(sha256(&packed) == sum, "{top}/{path} is not the signed one; the mirror may be in mid-update");
        packages.extend(String::from_utf8(liblzma::decode_all(&packed[..])?)?.parse::<Deb822>()?);
    }
    Ok(packages)
}

/// The signed text of an `InRelease` file.
fn verify(signed: &[u8]) -> Result<String> {
    let keyring = env::var("BILLET_DEBIAN_KEYRING");
    let keyring = keyring.unwrap_or_else(|_| "/usr/share/keyrings/debian-archive-keyring.gpg".into());
    let scratch = crate::scratch_in(&env::temp_dir())?;
    let (input, text) = (scratch.path().join("InRelease"), scratch.path().join("Release"));
    fs::write(&input, signed)?;
    let mut gpgv = Command::new("gpgv");
    gpgv.args(["--status-fd", "1", "--keyring", &keyring, "--output"]).arg(&text).arg(&input);
    let output = gpgv.output().context("cannot run gpgv; install the packages gpgv and debian-archive-keyring")?;
    // A release has several signatures, and gpgv fails if it lacks the key to any. One good one is enough.
    let status = String::from_utf8_lossy(&output.stdout);
    let count = |word: &str| status.lines().filter(|line| line.starts_with(&format!("[GNUPG:] {word} "))).count();
    if count("GOODSIG") == 0 || count("BADSIG") > 0 || count("PLAINTEXT") != 1 {
        bail!("no key in {keyring} signed it; install or update the package debian-archive-keyring");
    }
    Ok(fs::read_to_string(text)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vendors_source_is_not_taken_for_a_mirror() {
        let targets = "https://vendor.test/linux/debian/ bookworm\nhttp://m.test/debian/ bookworm-updates\n\
                       http://s.test/debian-security/ bookworm-security\nhttp://m.test/debian/ bookworm\n";
        assert_eq!(pick_source(targets, Archive::Debian).unwrap(), "http://m.test/debian/");
        assert_eq!(pick_source(targets, Archive::DebianSecurity).unwrap(), "http://s.test/debian-security/");
        assert_eq!(pick_source("http://m.test/ubuntu/ noble\n", Archive::Debian), None);
    }

    #[test]
    fn an_unsigned_release_is_refused() {
        let error = verify(b"Codename: trixie\n").unwrap_err().to_string();
        assert!(error.starts_with("no key in"), "{error}");
    }
}
