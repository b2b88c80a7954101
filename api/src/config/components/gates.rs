//! Feature gates. kubelet and kube-proxy exit on one that they do not know, or that is locked to the other value.

use super::{Minor, nearest};
use crate::version::Version;

const TABLE: &str = include_str!("feature-gates.txt");
/// The minor versions of the table's columns.
const MINORS: [Minor; 3] = [32, 33, 34];

#[derive(Clone, Copy)]
pub(super) struct Gate {
    pub default: bool,
    pub is_locked: bool,
}

/// The gates of one version, or `None` if the table lacks that version.
fn all(minor: Minor) -> Option<impl Iterator<Item = (&'static str, Gate)>> {
    let column = MINORS.iter().position(|known| *known == minor)?;
    let read = move |line: &'static str| {
        let (name, states) = line.split_once(' ')?;
        let state = states.split(' ').nth(column)?;
        (state != "-").then(|| (name, Gate { default: state.starts_with("on"), is_locked: state.ends_with('!') }))
    };
    Some(TABLE.lines().filter(|line| !line.starts_with('#')).filter_map(read))
}

pub(super) fn find(name: &str, minor: Minor) -> Option<Gate> {
    all(minor)?.find(|(known, _)| *known == name).map(|(_, gate)| gate)
}

pub(super) fn check(name: &str, enabled: bool, minor: Minor) -> Result<(), String> {
    let Some(known) = all(minor) else { return Ok(()) };
    if let Some(gate) = find(name, minor) {
        if gate.is_locked && gate.default != enabled {
            return Err(format!("Kubernetes 1.{minor} has locked this feature gate to {}", gate.default));
        }
        return Ok(());
    }
    let hint = match MINORS.iter().rfind(|other| find(name, **other).is_some()) {
        Some(other) => format!("; 1.{other} has it"),
        None => nearest(name, known.map(|(known, _)| known)),
    };
    Err(format!("Kubernetes 1.{minor} has no such feature gate{hint}"))
}

/// Says why kubelet and kube-proxy of this version, by default the pinned one, would exit on a feature gate.
/// A version whose gates are not known gets the benefit of the doubt.
pub fn check_feature_gate(name: &str, enabled: bool, kubernetes: Option<&Version>) -> Result<(), String> {
    check(name, enabled, kubernetes.map_or(super::PINNED, |version| version.minor().1))
}

/// The feature gates of a version, with their defaults.
pub fn feature_gates(kubernetes: &Version) -> Vec<(&'static str, bool)> {
    all(kubernetes.minor().1).into_iter().flatten().map(|(name, gate)| (name, gate.default)).collect()
}
