//! When kubelet must be restarted for its serving certificate.
//!
//! Up to Kubernetes 1.34, a client that calls by address is shown the certificate that kubelet started with, and a
//! restart takes pods with a readiness probe out of their Services. So a renewed certificate only waits in its file for
//! the next start, unless the loaded one nears its end.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use billet_sys::paths::KUBELET_SERVING_LOADED;
use billet_sys::{files, now};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::service::{Inputs, Service};

/// Between looks at the clock, which may jump.
const LONGEST_WAIT: u64 = 3600;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Loaded {
    /// Stands for all else on which kubelet is restarted.
    basis: String,
    ips: Vec<IpAddr>,
    valid_from: u64,
    not_after: u64,
    /// When a later certificate should take its place.
    due: u64,
}

/// Between 80 and 90 % of the way from `now` to the certificate's end, so that hosts do not restart together.
fn due(now: u64, not_after: u64, host: &str) -> u64 {
    let turn = Sha256::digest(host).first().copied().unwrap_or(0);
    now + not_after.saturating_sub(now) * (2048 + u64::from(turn)) / 2560
}

/// What kubelet should run with: the certificate that it has `loaded`, or else the `newest`.
fn choose(loaded: Option<Loaded>, newest: Loaded, now: u64) -> Loaded {
    let serves = |old: &Loaded| {
        let has_no_successor = old.not_after == newest.not_after;
        (&old.basis, &old.ips) == (&newest.basis, &newest.ips)
            && (has_no_successor || (old.valid_from..old.due).contains(&now))
    };
    loaded.filter(serves).unwrap_or(newest)
}

/// Has the service restart when that is due, and returns how long until the next look. Zero means that none is needed.
pub fn follow(inputs: &Inputs<'_>, kubelet: &mut Service) -> Result<Duration> {
    let Some(serving) = inputs.enrolment.serving_for(inputs.ips) else {
        forget();
        return Ok(Duration::ZERO);
    };
    let (spec, now) = (kubelet.spec()?, now());
    let newest = Loaded {
        basis: format!("{:?} {}", spec.command, spec.stamp),
        ips: serving.ips.clone(),
        valid_from: serving.issued.not_before,
        not_after: serving.issued.not_after,
        due: due(now, serving.issued.not_after, inputs.enrolment.name.as_str()),
    };
    let loaded = choose(files::read_json(KUBELET_SERVING_LOADED).ok(), newest, now);
    files::write(KUBELET_SERVING_LOADED, serde_json::to_vec(&loaded)?, files::PUBLIC)?;
    kubelet.occasion += &format!(" {:?} {}", loaded.ips, loaded.due);
    Ok(Duration::from_secs(loaded.due.saturating_sub(now).min(LONGEST_WAIT)))
}

/// For when kubelet has been stopped.
pub fn forget() {
    let _ = std::fs::remove_file(KUBELET_SERVING_LOADED);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubelet_keeps_its_certificate_until_that_is_due_or_it_restarts_anyway() {
        let old = Loaded { basis: "a".into(), ips: Vec::new(), not_after: 1000, valid_from: 100, due: 800 };
        let renewed = Loaded { not_after: 1400, valid_from: 500, due: 1300, ..old.clone() };
        for (newest, now, is_kept) in [
            (renewed.clone(), 500, true),
            (renewed.clone(), 799, true),
            (renewed.clone(), 800, false),
            (renewed.clone(), 99, false),
            (Loaded { basis: "b".into(), ..renewed.clone() }, 500, false),
            (Loaded { ips: vec![[192, 0, 2, 1].into()], ..renewed.clone() }, 500, false),
            (Loaded { due: 990, ..old.clone() }, 900, true),
        ] {
            assert_eq!(choose(Some(old.clone()), newest.clone(), now), if is_kept { old.clone() } else { newest });
        }
        assert_eq!(choose(None, renewed.clone(), 500), renewed);
    }

    #[test]
    fn hosts_that_start_together_are_due_on_different_days() {
        let day = |number| due(0, 365 * 86_400, &format!("edge-{number}")) / 86_400;
        let days: std::collections::BTreeSet<u64> = (0..40).map(day).collect();
        assert!(days.len() > 15 && days.iter().all(|day| (292..=328).contains(day)), "{days:?}");
    }
}
