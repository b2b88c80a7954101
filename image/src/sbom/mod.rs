//! The SPDX 2.3 bill of materials: what an image redistributes, under which licences, and from which sources.

mod licences;
mod notice;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use billet_api::release::Release;
use billet_api::text;
use serde_json::{Value, json};

use self::notice::Notice;
use crate::inputs::{Archive, Inputs, Pin, Project};
use crate::sha256;

pub const FILE: &str = "sbom.spdx.json";
const UNKNOWN: &str = "NOASSERTION";
/// By program, each crate's name and version with its licence. `cargo xtask lock` writes it.
const CRATES: &str = include_str!("../../crates.json");

#[derive(Default)]
struct Document {
    packages: BTreeMap<String, Value>,
    relationships: Vec<Value>,
    licences: Vec<Value>,
}

/// An id may hold only letters, digits, dots and dashes.
fn word(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-")
}

fn package(name: &str, version: Option<&str>, licence: Option<&str>, source: Option<&str>) -> Value {
    let mut package = json!({
        "name": name,
        "versionInfo": version,
        "licenseDeclared": licence.unwrap_or(UNKNOWN),
        "sourceInfo": source,
        // An archive's address belongs to the machine that builds.
        "downloadLocation": UNKNOWN,
        "filesAnalyzed": false,
    });
    package.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    package
}

fn checksums(sha256: &str) -> Value {
    json!([{ "algorithm": "SHA256", "checksumValue": sha256 }])
}

fn purl(kind: &str, name: &str, version: &str, qualifiers: &str) -> Value {
    let locator = format!("pkg:{kind}/{name}@{}{qualifiers}", version.replace('+', "%2B"));
    json!([{ "referenceCategory": "PACKAGE-MANAGER", "referenceType": "purl", "referenceLocator": locator }])
}

impl Document {
    /// Returns its id. Adding one again only adds the relationship.
    fn add(&mut self, (parent, relation): (&str, &str), key: &str, mut package: Value) -> String {
        let id = format!("SPDXRef-{}", word(key));
        package["SPDXID"] = json!(id);
        self.packages.insert(id.clone(), package);
        self.relationships
            .push(json!({ "spdxElementId": parent, "relationshipType": relation, "relatedSpdxElement": id }));
        id
    }

    fn add_input(&mut self, image: &str, name: &str, pin: &Pin, notice: Notice) {
        let own = format!("LicenseRef-{}", word(name));
        let of_debian = notice.copyright.as_ref().map(|copyright| licences::of_debian(copyright, &own));
        let licence = of_debian.or_else(|| licences::expression(notice.licence.as_deref()?));
        let mut package = package(&pin.package, Some(&pin.version), licence.as_deref(), notice.source.as_deref());
        package["checksums"] = checksums(&pin.sha256);
        match notice.copyright {
            Some(text) if licence.is_some_and(|licence| licence.contains(&own)) => {
                let title = format!("The copyright file of {}", pin.package);
                self.licences.push(json!({ "licenseId": own, "name": title, "extractedText": text }));
            }
            Some(text) => package["attributionTexts"] = json!([text]),
            None => {}
        }
        if let Some(homepage) = notice.homepage {
            package["homepage"] = homepage.into();
        }
        let origin = match pin.archive {
            Archive::Debian | Archive::DebianSecurity => Some(("Debian", "deb/debian", "")),
            Archive::CondaForge => Some(("conda-forge", "conda", "?channel=conda-forge")),
            Archive::Kubernetes | Archive::Github | Archive::User => None,
        };
        if let Some(project) = Project::of_input(name).filter(|_| pin.archive.is_official()) {
            package["externalRefs"] = purl("github", project.repository(), &format!("v{}", pin.version), "");
        }
        if let Some((supplier, kind, qualifiers)) = origin {
            package["supplier"] = format!("Organization: {supplier}").into();
            package["packageFileName"] = json!(pin.path);
            package["externalRefs"] = purl(kind, &pin.package, &pin.version, qualifiers);
        }
        self.add((image, "CONTAINS"), &format!("input-{name}"), package);
    }

    /// One of Billet's own.
    fn add_program(&mut self, image: &str, name: &str, bytes: &[u8]) -> Result<()> {
        let (version, licence) = (env!("CARGO_PKG_VERSION"), env!("CARGO_PKG_LICENSE"));
        let mut program = package(name, Some(version), Some(licence), Some(&format!("Billet {version}")));
        program["checksums"] = checksums(&sha256(bytes));
        let program = self.add((image, "CONTAINS"), name, program);
        let all: BTreeMap<&str, BTreeMap<&str, &str>> = serde_json::from_str(CRATES).context("crates.json")?;
        for (key, licence) in all.get(name).with_context(|| format!("crates.json lacks {name}"))? {
            let (name, version) = key.split_once(' ').context("crates.json lacks a version")?;
            let (licence, source) = (licences::expression(licence), format!("The crate {name} {version}"));
            let mut package = package(name, Some(version), licence.as_deref(), Some(&source));
            package["externalRefs"] = purl("cargo", name, version, "");
            self.add((&program, "STATIC_LINK"), &format!("crate-{key}"), package);
        }
        for (name, licence) in [("rust-std", "MIT OR Apache-2.0"), ("musl", "MIT")] {
            let source = "As in the toolchain that compiled the program";
            self.add((&program, "STATIC_LINK"), name, package(name, None, Some(licence), Some(source)));
        }
        Ok(())
    }
}

/// What an image is made of.
pub struct Contents<'a> {
    pub release: &'a Release,
    /// The inputs of which it has a file.
    pub inputs: &'a BTreeSet<String>,
    /// Billet's own, by the names of their Cargo packages.
    pub programs: &'a [(&'a str, &'a [u8])],
    /// The preloaded container images, each with its digest.
    pub images: &'a BTreeMap<String, String>,
}

/// Reads the notices into the cache.
pub fn prepare(inputs: &mut Inputs, names: &BTreeSet<String>) -> Result<()> {
    names.iter().try_for_each(|name| Notice::of(inputs, name).map(drop))
}

pub fn write(inputs: &mut Inputs, contents: &Contents<'_>) -> Result<String> {
    let (mut document, release) = (Document::default(), contents.release);
    let version = release.name.as_ref().map_or(release.version.clone(), ToString::to_string);
    let mut image = package("billet-image", Some(&version), None, None);
    image["primaryPackagePurpose"] = json!("OPERATING_SYSTEM");
    image["comment"] = format!("Its dm-verity root hash is {}.", release.root_hash).into();
    let image = document.add(("SPDXRef-DOCUMENT", "DESCRIBES"), "image", image);
    for name in contents.inputs {
        let notice = Notice::of(inputs, name)?;
        document.add_input(&image, name, inputs.pin(name)?, notice);
    }
    contents.programs.iter().try_for_each(|(name, bytes)| document.add_program(&image, name, bytes))?;
    for (number, (name, digest)) in contents.images.iter().enumerate() {
        document.add((&image, "CONTAINS"), &format!("container-{number}"), package(name, Some(digest), None, None));
    }
    let mut sbom = json!({
        "spdxVersion": "SPDX-2.3",
        "dataLicense": "CC0-1.0",
        "SPDXID": "SPDXRef-DOCUMENT",
        "name": format!("billet-image-{version}"),
        "creationInfo": {
            "created": text::timestamp(release.built),
            "creators": [format!("Tool: billet-{}", release.version)],
        },
        "packages": document.packages.into_values().collect::<Value>(),
        "relationships": document.relationships,
        "hasExtractedLicensingInfos": document.licences,
    });
    // The specification keeps this prefix for makers who have no address of their own.
    let hash = sha256(sbom.to_string().as_bytes());
    sbom["documentNamespace"] = format!("https://spdx.org/spdxdocs/billet-image-{hash}").into();
    Ok(format!("{sbom:#}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_crate_has_a_licence_that_spdx_knows() {
        let mut document = Document::default();
        for program in ["billet", "billet-agent"] {
            document.add_program("SPDXRef-image", program, b"").unwrap();
        }
        assert!(document.packages.keys().any(|id| id.starts_with("SPDXRef-crate-ring-")));
        for package in document.packages.values() {
            assert_ne!(package["licenseDeclared"], UNKNOWN, "{}", package["name"]);
        }
    }
}
