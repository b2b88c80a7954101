//! Versions in SemVer's order, and the rules for moving between them.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::arch::Arch;
use crate::text::{self, serde_as_text};

/// How many minor versions a kubelet may be behind its API server.
const MAX_SKEW: u64 = 3;
const MAX_LENGTH: usize = 128;

/// Build metadata is dropped as it is read, so versions that differ only in that are equal.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(semver::Version);

/// The three versions that an image has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Versions {
    /// The operator's own, which names the image.
    pub release: Version,
    pub billet: Version,
    /// Unknown if kubelet came from `--input`.
    pub kubernetes: Option<Version>,
    /// Whether this is the release's control-plane image.
    #[serde(default, rename = "controlPlane", skip_serializing_if = "std::ops::Not::not")]
    pub control_plane: bool,
    #[serde(default, skip_serializing_if = "Arch::is_default")]
    pub architecture: Arch,
    #[serde(default, rename = "withoutKubernetes", skip_serializing_if = "std::ops::Not::not")]
    pub without_kubernetes: bool,
}

/// Which of a release's images a host runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    pub control_plane: bool,
    pub architecture: Arch,
}

/// A rule that a move would break.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    #[error("{what} {to} is older than {from}, and a downgrade needs --allow-downgrade")]
    Downgrade { what: &'static str, from: Version, to: Version },
    #[error("kubelet {0} has a newer minor version than the API server's {1}; update the control plane first")]
    TooNew(Version, Version),
    #[error("kubelet {0} is more than {MAX_SKEW} minor versions older than the API server's {1}")]
    TooOld(Version, Version),
    #[error("Kubernetes {0} is more than one minor version from the API server's {1}; go by way of each")]
    Leap(Version, Version),
    #[error("release {0} has no kubelet, and giving that up needs --allow-downgrade")]
    NoKubelet(Version),
}

impl Version {
    /// With the major version before it.
    pub fn minor(&self) -> (u64, u64) {
        (self.0.major, self.0.minor)
    }

    pub fn is_pre_release(&self) -> bool {
        !self.0.pre.is_empty()
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let fail = |cause: String| format!("`{}` is not a version such as 1.34.3: {cause}", text::brief(given, 40));
        if given.len() > MAX_LENGTH {
            return Err(fail(format!("the limit is {MAX_LENGTH} characters")));
        }
        let bare = given.trim().strip_prefix(['v', 'V']).unwrap_or(given.trim());
        let is_short = bare.split('.').count() == 2 && bare.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        let version = semver::Version::parse(&format!("{bare}{}", if is_short { ".0" } else { "" }));
        let version = version.map_err(|error| fail(error.to_string()))?;
        Ok(Self(semver::Version { build: semver::BuildMetadata::EMPTY, ..version }))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(Version);

/// Whether a kubelet may work with an API server.
pub fn check_skew(kubelet: &Version, api_server: &Version) -> Result<(), Broken> {
    let (ours, theirs) = (&kubelet.0, &api_server.0);
    match ours.major.cmp(&theirs.major) {
        Ordering::Equal if ours.minor > theirs.minor => Err(Broken::TooNew(kubelet.clone(), api_server.clone())),
        Ordering::Equal if theirs.minor - ours.minor <= MAX_SKEW => Ok(()),
        Ordering::Greater => Err(Broken::TooNew(kubelet.clone(), api_server.clone())),
        _ => Err(Broken::TooOld(kubelet.clone(), api_server.clone())),
    }
}

/// Refuses a downgrade. `what` names the thing that has these versions.
pub fn check_order(what: &'static str, from: &Version, to: &Version) -> Result<(), Broken> {
    if to < from { Err(Broken::Downgrade { what, from: from.clone(), to: to.clone() }) } else { Ok(()) }
}

impl Versions {
    pub fn variant(&self) -> Variant {
        Variant { control_plane: self.control_plane, architecture: self.architecture }
    }

    /// Refuses a move by which any of the three goes down, or is lost.
    pub fn check_order(&self, to: &Self) -> Result<(), Broken> {
        if to.without_kubernetes && !self.without_kubernetes {
            return Err(Broken::NoKubelet(to.release.clone()));
        }
        check_order("release", &self.release, &to.release)?;
        check_order("Billet", &self.billet, &to.billet)?;
        self.kubernetes.iter().zip(&to.kubernetes).try_for_each(|(from, to)| check_order("kubelet", from, to))
    }

    pub fn check_skew(&self, api_servers: &[Version]) -> Result<(), Broken> {
        self.kubernetes.iter().try_for_each(|own| api_servers.iter().try_for_each(|theirs| check_skew(own, theirs)))
    }

    /// The same for a host that may bring an API server of this version itself.
    pub fn check_fit(&self, api_servers: &[Version], brings_own: bool) -> Result<(), Broken> {
        let Some(own) = self.kubernetes.as_ref().filter(|_| brings_own) else { return self.check_skew(api_servers) };
        let is_far = |theirs: &&Version| own.0.major != theirs.0.major || own.0.minor.abs_diff(theirs.0.minor) > 1;
        api_servers.iter().find(is_far).map_or(Ok(()), |theirs| Err(Broken::Leap(own.clone(), theirs.clone())))
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (Billet {}, ", self.release, self.billet)?;
        match &self.kubernetes {
            Some(version) => write!(f, "Kubernetes {version}"),
            None if self.without_kubernetes => write!(f, "no Kubernetes"),
            None => write!(f, "Kubernetes of unknown version"),
        }?;
        self.variant().words().try_for_each(|word| write!(f, ", {word}"))?;
        write!(f, ")")
    }
}

impl Variant {
    /// What sets it apart from a worker's image for amd64.
    pub fn words(self) -> impl Iterator<Item = &'static str> {
        let architecture = (!self.architecture.is_default()).then(|| self.architecture.name());
        architecture.into_iter().chain(self.control_plane.then_some("control plane"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_control_plane_moves_by_one_minor_version_at_most() {
        let version = |text: &str| text.parse::<Version>().unwrap();
        let (release, billet, kubernetes) = (version("1.0"), version("1.0"), Some(version("1.34.3")));
        let target = Versions { release, billet, kubernetes, control_plane: true, ..plain() };
        for (servers, as_worker, as_server) in [
            (&["1.34"][..], true, true),
            (&["1.33", "1.34"], false, true),
            (&["1.32", "1.33"], false, false),
            (&["1.35"], true, true),
            (&["1.36"], true, false),
        ] {
            let servers: Vec<Version> = servers.iter().copied().map(version).collect();
            assert_eq!([false, true].map(|own| target.check_fit(&servers, own).is_ok()), [as_worker, as_server]);
        }
    }

    fn v(text: &str) -> Version {
        text.parse().unwrap()
    }

    fn plain() -> Versions {
        serde_json::from_str(r#"{"release": "1.0", "billet": "1.0"}"#).unwrap()
    }

    #[test]
    fn a_host_may_gain_a_kubelet_but_not_lose_one() {
        let [with, without] = [false, true].map(|without_kubernetes| Versions { without_kubernetes, ..plain() });
        assert_eq!(with.check_order(&without), Err(Broken::NoKubelet(v("1.0"))));
        assert_eq!((without.check_order(&with), without.check_order(&without)), (Ok(()), Ok(())));
    }

    #[test]
    fn the_order_is_semvers() {
        let rising = ["1.9.9", "1.34.0-beta.1", "1.34.0-beta.2+v1.34.0-beta.1-12-gabc", "1.34.0-beta.10", "v1.34.0"];
        assert!(rising.map(v).windows(2).all(|pair| pair[0] < pair[1]));
        for same in ["v1.34.0", "1.34.0+k3s1", " V1.34.0\r\n", "1.34"] {
            assert_eq!(v(same), v("1.34.0"));
        }
        for bad in ["", "1", "1.", "vv1.2.3", "1.02.3", "1.2.3.4", "1.2.3-", "../1.2.3", &"1".repeat(200)] {
            assert!(bad.parse::<Version>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_kubelet_is_never_ahead_and_at_most_three_behind() {
        for (kubelet, api_server, said) in [
            ("1.34.9", "1.34.0", ""),
            ("1.34.0", "1.34.0-beta.1", ""),
            ("1.34.0-alpha.1", "1.33.9", "newer"),
            ("1.31.0", "1.34.3", ""),
            ("1.30.9", "1.34.0", "more than 3"),
            ("2.0.0", "1.34.0", "newer"),
            ("1.40.0", "2.0.0", "more than 3"),
        ] {
            let error = check_skew(&v(kubelet), &v(api_server)).err().map(|e| e.to_string()).unwrap_or_default();
            assert!(error.contains(said) && error.is_empty() == said.is_empty(), "{kubelet} {api_server}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn a_move_is_allowed_exactly_if_no_version_falls(from in [0..12_u8, 0..12, 0..12], to in [0..12_u8, 0..12, 0..12]) {
            let versions = |minors: [u8; 3]| {
                let [release, billet, kubernetes] = minors.map(|minor| v(&format!("v1.{minor}.0+{}", 20 - minor)));
                Versions { release, billet, kubernetes: Some(kubernetes), ..plain() }
            };
            let rises = from.iter().zip(to).all(|(from, to)| *from <= to);
            prop_assert_eq!(versions(from).check_order(&versions(to)).is_ok(), rises);
        }
    }
}
