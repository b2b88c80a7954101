//! Which versions go together, by the table in `kubernetes.toml`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use billet_api::version::Version;
use serde::Deserialize;

use super::project::Project;

pub type Versions = BTreeMap<Project, Version>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    oldest: Versions,
    containerd_support: BTreeMap<Version, String>,
    series: BTreeMap<Version, Series>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Series {
    supported_until: String,
    paired: Versions,
    etcd: [Version; 2],
}

pub fn series_of(version: &Version) -> String {
    format!("{}.{}", version.minor().0, version.minor().1)
}

impl Table {
    pub fn builtin() -> Result<Self> {
        toml::from_str(include_str!("../../kubernetes.toml")).context("kubernetes.toml")
    }

    /// Its own row, or the last for a later version.
    fn row(&self, kubernetes: &Version) -> Option<(&Version, &Series)> {
        self.series.iter().rfind(|(series, _)| series.minor() <= kubernetes.minor())
    }

    pub fn paired(&self, kubernetes: &Version) -> Result<&Versions> {
        let first = || self.series.keys().next().map(series_of).unwrap_or_default();
        let (_, row) = self.row(kubernetes).with_context(|| {
            format!("Kubernetes {} is too old; Billet takes {} and later", series_of(kubernetes), first())
        })?;
        Ok(&row.paired)
    }

    /// Refuses what cannot work, and returns warnings. `today` begins with the date, as in `2027-01-31`.
    pub fn judge(&self, versions: &Versions, today: &str) -> Result<Vec<String>> {
        for (project, version) in versions {
            if let Some(oldest) = self.oldest.get(project) {
                ensure!(version >= oldest, "{project} {version} is too old; Billet needs {oldest} or later");
            }
        }
        let (mut warnings, mut ends) = (Vec::new(), Vec::new());
        if let Some(kubernetes) = versions.get(&Project::Kubernetes)
            && let Some((known, Series { supported_until, etcd: [oldest, newest], .. })) = self.row(kubernetes)
        {
            let (name, is_known) = (series_of(kubernetes), known.minor() == kubernetes.minor());
            if let Some(etcd) = versions.get(&Project::Etcd) {
                let is_too_new = is_known && etcd.minor() > newest.minor();
                ensure!(
                    etcd >= oldest && !is_too_new,
                    "Kubernetes {name} cannot run with etcd {etcd}; it takes {oldest} to {}.x",
                    series_of(newest)
                );
            }
            if is_known {
                ends.push((format!("Kubernetes {name}"), supported_until));
            } else {
                warnings.push(format!(
                    "this release of Billet knows Kubernetes up to {}, and treats {name} as that",
                    series_of(known)
                ));
            }
        }
        if let Some(containerd) = versions.get(&Project::Containerd) {
            let end = self.containerd_support.iter().find(|(series, _)| series.minor() == containerd.minor());
            ends.extend(end.map(|(_, day)| (format!("containerd {}", series_of(containerd)), day)));
        }
        let ended = ends.into_iter().filter(|(_, day)| today.get(..day.len()) > Some(day));
        warnings.extend(ended.map(|(what, day)| format!("{what} has had no fixes since {day}; see docs/versions.md")));
        Ok(warnings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(kubernetes: &str, changed: &[(Project, &str)], today: &str) -> String {
        let (table, kubernetes) = (Table::builtin().unwrap(), kubernetes.parse().unwrap());
        let judged = table.paired(&kubernetes).and_then(|paired| {
            let mut versions = paired.clone();
            versions.insert(Project::Kubernetes, kubernetes);
            versions.extend(changed.iter().map(|(project, version)| (*project, version.parse().unwrap())));
            table.judge(&versions, today)
        });
        judged.map_or_else(|error| format!("error: {error}"), |warnings| warnings.join("\n"))
    }

    #[test]
    fn every_default_pairing_is_whole_and_can_work() {
        for (kubernetes, row) in Table::builtin().unwrap().series {
            let unpaired = Project::ALL.into_iter().filter(|project| !row.paired.contains_key(project));
            assert_eq!(Vec::from_iter(unpaired), [Project::Kubernetes, Project::Runc], "{kubernetes}");
            assert_eq!(judge(&kubernetes.to_string(), &[], "2020-01-01"), "");
        }
    }

    #[test]
    fn what_cannot_work_is_refused_and_what_has_ended_is_warned_of() {
        use Project::{Containerd, Etcd, Runc};
        for (kubernetes, changed, today, said) in [
            ("1.36.2", &[][..], "2027-06-28T23:00:00Z", ""),
            ("1.36.2", &[], "2027-06-29T00:00:00Z", "Kubernetes 1.36 has had no fixes since 2027-06-28"),
            ("1.36.0-rc.1", &[(Containerd, "2.2.1")], "2027-01-01", "containerd 2.2 has had no fixes"),
            ("1.36.2", &[(Containerd, "2.9.0")], "2027-01-01", ""),
            ("1.36.2", &[(Containerd, "1.7.30")], "2027-01-01", "error: containerd 1.7.30 is too old"),
            ("1.36.2", &[(Runc, "1.1.15")], "2027-01-01", "error: runc 1.1.15 is too old"),
            ("1.36.2", &[(Etcd, "3.5.33")], "2027-01-01", "error: Kubernetes 1.36 cannot run with etcd 3.5.33"),
            ("1.33.4", &[(Etcd, "3.7.0")], "2020-01-01", "error: Kubernetes 1.33 cannot run with etcd 3.7.0"),
            ("1.33.4", &[(Etcd, "3.6.14")], "2020-01-01", ""),
            ("1.31.9", &[], "2020-01-01", "error: Kubernetes 1.31 is too old; Billet takes 1.32 and later"),
            ("1.99.0", &[(Etcd, "3.9.0")], "2027-01-01", "this release of Billet knows Kubernetes up to"),
        ] {
            let judged = judge(kubernetes, changed, today);
            assert!(
                judged.starts_with(said) && judged.is_empty() == said.is_empty(),
                "{kubernetes} {changed:?}: {judged}"
            );
        }
    }
}
