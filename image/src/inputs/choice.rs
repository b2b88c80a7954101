//! Puts the versions that an operator asks for in the place of the pinned ones.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use billet_api::arch::Arch;
use billet_api::text;
use billet_api::trust::Digest;
use billet_api::version::Version;

use super::download::Gone;
use super::lock::Lock;
use super::pairing::{Table, Versions, series_of};
use super::project::{Asset, Project};
use super::site_lock::SiteLock;
use super::{Inputs, Pin, Replacement};

const NODE: &str = "kubernetes-node";

/// A version of Kubernetes, or a series such as 1.36.
#[derive(Debug, Clone)]
pub struct Wanted {
    version: Version,
    is_series: bool,
}

impl FromStr for Wanted {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { version: text.parse()?, is_series: text.split('.').count() == 2 })
    }
}

/// `NAME=VERSION`: a project's own release.
#[derive(Debug, Clone)]
pub struct With(Project, Version);

impl FromStr for With {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let others = || Project::ALL.into_iter().filter(|project| *project != Project::Kubernetes);
        let (name, version) = text.split_once('=').unwrap_or((text, ""));
        let project = others().find(|project| project.name().eq_ignore_ascii_case(name.trim()));
        let project = project.ok_or_else(|| format!("expected NAME=VERSION, with one of {}", text::list(others())))?;
        match version.parse()? {
            Wanted { is_series: true, .. } => Err("give all three numbers of the version".into()),
            Wanted { version, .. } => Ok(Self(project, version)),
        }
    }
}

#[derive(Default)]
pub struct Choice {
    pub kubernetes: Option<Wanted>,
    /// Whether to take official releases even of a Kubernetes that conda-forge has.
    pub upstream: bool,
    pub with: Vec<With>,
    pub replacements: Vec<Replacement>,
    pub is_control_plane: bool,
    pub without_kubernetes: bool,
    /// Whether the image is for virtual machines only.
    pub is_virtual: bool,
    /// The site's lock file.
    pub lock: PathBuf,
}

impl Choice {
    /// Those of a project that the image needs, and that `--input` does not give.
    fn inputs(&self, project: Project) -> Vec<&'static str> {
        let is_given = |input: &str| self.replacements.iter().any(|replacement| replacement.name == input);
        let is_left_out = self.without_kubernetes && project == Project::Kubernetes;
        project.inputs(self.is_control_plane).iter().copied().filter(|input| !is_given(input) && !is_left_out).collect()
    }
}

impl Inputs {
    /// Returns warnings. `today` begins with the date.
    pub fn choose(&mut self, choice: &Choice, today: &str) -> Result<Vec<String>> {
        let (table, mut official) = (Table::builtin()?, Versions::new());
        let pinned = Lock::builtin(Arch::Amd64)?.inputs.get(NODE).and_then(Pin::upstream_version);
        let is_unpinned = !self.has(NODE) && !choice.inputs(Project::Kubernetes).is_empty();
        let is_newer = choice.kubernetes.as_ref().is_some_and(|wanted| Some(&wanted.version) > pinned.as_ref());
        if choice.upstream || is_newer || is_unpinned {
            let of_pin = pinned.map(|version| Wanted { version, is_series: false });
            let wanted = choice.kubernetes.clone().or(of_pin).context("name a version with --kubernetes")?;
            official = table.paired(&wanted.version)?.clone();
            if !choice.inputs(Project::Kubernetes).is_empty() {
                official.insert(Project::Kubernetes, self.resolve(wanted, choice)?);
            }
        } else if let Some(Wanted { version, is_series }) = &choice.kubernetes {
            let version = if *is_series { series_of(version) } else { version.to_string() };
            for input in choice.inputs(Project::Kubernetes) {
                self.follow(input, &version).context("without --upstream, this version comes from conda-forge")?;
            }
        }
        for (index, With(project, version)) in choice.with.iter().enumerate() {
            ensure!(choice.with[..index].iter().all(|with| with.0 != *project), "--with names {project} twice");
            ensure!(!project.inputs(choice.is_control_plane).is_empty(), "--with {project} needs --control-plane");
            ensure!(!choice.inputs(*project).is_empty(), "both --with and --input name {project}");
            official.insert(*project, version.clone());
        }
        official.retain(|project, _| !choice.inputs(*project).is_empty());
        if let Some(kernel) = self.lock.inputs.remove("linux-cloud").filter(|_| choice.is_virtual) {
            self.lock.inputs.insert("linux".into(), kernel);
        }
        choice.replacements.iter().try_for_each(|replacement| self.replace(replacement))?;
        if choice.without_kubernetes {
            ensure!(!self.replaced.contains_key(NODE), "both --without-kubernetes and --input name {NODE}");
            self.lock.inputs.remove(NODE);
        }

        let of_pin = |project: Project| self.pin(choice.inputs(project).first()?).ok()?.upstream_version();
        let version = |project: Project| Some((project, official.get(&project).cloned().or_else(|| of_pin(project))?));
        let warnings = table.judge(&Project::ALL.into_iter().filter_map(version).collect(), today)?;
        if !official.is_empty() {
            self.take_official(&official, choice)?;
        }
        Ok(warnings)
    }

    /// A series means its newest version in the lock file, and only without one the newest that is published.
    fn resolve(&self, Wanted { version, is_series }: Wanted, choice: &Choice) -> Result<Version> {
        if !is_series {
            return Ok(version);
        } else if let Some(locked) = SiteLock::read(&choice.lock)?.newest(&version) {
            return Ok(locked.clone());
        }
        let what = format!("Kubernetes {}", series_of(&version));
        let path = format!("release/stable-{}.txt", series_of(&version));
        let newest = self.published(Project::Kubernetes, &path, &what, choice)?.parse().ok();
        let newest = newest.filter(|newest: &Version| newest.minor() == version.minor());
        newest.with_context(|| format!("{path} names no version of {what}"))
    }

    /// A small file from a project's archive, for `what` the lock file lacks.
    fn published(&self, project: Project, path: &str, what: &str, choice: &Choice) -> Result<String> {
        let lacking = format!("{} lacks {what}", choice.lock.display());
        ensure!(!self.locked, "{lacking}, and --locked allows nothing else");
        match self.downloader.index(&format!("{}/{path}", self.address(project.archive())?)) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            Err(error) if error.is::<Gone>() => bail!("there is no {what}: {error}"),
            Err(error) => Err(error.context(lacking)),
        }
    }

    /// The lock file gets only the checksums that a file has been seen to have.
    fn take_official(&mut self, official: &Versions, choice: &Choice) -> Result<()> {
        let (lock, mut new, mut taken) = (SiteLock::read(&choice.lock)?, Vec::new(), Vec::new());
        for (&project, version) in official {
            for input in choice.inputs(project) {
                let asset = project.asset(input, version, self.arch);
                let locked = lock.sum(project, version, &asset.file);
                let sum = locked.map_or_else(|| self.published_sum(project, version, &asset, choice), Ok)?;
                let pin = Pin {
                    archive: project.archive(),
                    suite: None,
                    package: input.into(),
                    version: version.to_string(),
                    path: format!("{}/{}", asset.folder, asset.file),
                    sha256: sum.to_string(),
                };
                self.lock.inputs.insert(input.into(), pin);
                taken.push((input, if locked.is_some() { choice.lock.display().to_string() } else { asset.sums }));
                new.extend(locked.is_none().then(|| (project, version.clone(), asset.file, sum)));
            }
        }
        for (input, source) in taken {
            self.fetch(input).with_context(|| format!("the input `{input}`, with its checksum from {source}"))?;
        }
        if new.is_empty() {
            return Ok(());
        }
        SiteLock::add(&choice.lock, new)?;
        billet_files::note!("Added checksums to {}; keep it with the site's config", choice.lock.display());
        Ok(())
    }

    fn published_sum(&self, project: Project, version: &Version, asset: &Asset, choice: &Choice) -> Result<Digest> {
        let (path, what) =
            (format!("{}/{}", asset.folder, asset.sums), format!("{project} {version} for {}", self.arch));
        let sums = self.published(project, &path, &what, choice)?;
        asset.sum_in(&sums).with_context(|| format!("{path} has no checksum for {}", asset.file))
    }
}

#[cfg(test)]
mod tests;
