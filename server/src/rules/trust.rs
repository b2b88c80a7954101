//! What the TrustPolicies make of a machine.

use billet_api::identity::statement::Statement;
use billet_api::trust::policy::{Machine, Mode, Policy};
use billet_api::trust::{Attestation, Digest, Measurements, Tpm};
use billet_tpm::measure::{self, INHERITED, LEAVE_INITRD};

use crate::crds::objects::ByName;

pub type Policies = ByName<Result<Policy, String>>;

/// What a TPM has vouched for.
#[derive(Clone)]
pub struct Proof {
    pub endorsement_key: Digest,
    pub boot: Measurements,
}

/// A policy that cannot be read may have been the strict one.
pub fn mode(policies: &Policies) -> Mode {
    let modes =
        policies.values().filter_map(|policy| policy.as_ref().map_or(Some(Mode::Require), |one| one.attestation));
    modes.max().unwrap_or(Mode::Off)
}

fn listed(policies: &Policies, key: Digest) -> impl Iterator<Item = &Machine> {
    policies.values().flatten().flat_map(|policy| &policy.machines).filter(move |one| one.endorsement_key == key)
}

/// Whether anything could depend on this host's attestation.
pub fn is_wanted(policies: &Policies, statement: &Statement) -> bool {
    let is_listed = |tpm: &Tpm| listed(policies, tpm.hash()).next().is_some();
    mode(policies) != Mode::Off || statement.facts.is_locked() || statement.facts.tpm().is_some_and(is_listed)
}

/// `reviewed` is the statement in the machine's Host, or with no Host its own.
pub fn judge(policies: &Policies, proof: Result<&Proof, &str>, reviewed: &Statement) -> Attestation {
    let Proof { endorsement_key, boot } = match proof {
        Ok(proof) => proof,
        Err(fault) => return Attestation::failed(fault),
    };
    let mut faults: Vec<String> = Vec::new();
    match reviewed.facts.tpm().map(Tpm::hash) {
        Some(known) if known == *endorsement_key => {}
        Some(known) => faults.push(format!("its TPM is {endorsement_key}, but {known} was approved")),
        None => faults.push("its Host names no TPM; approve it again with --replace".into()),
    }
    let releases = policies.values().flatten().flat_map(|policy| &policy.releases);
    let mut known = releases.flat_map(|release| release.pcr11.iter().map(move |start| (release, *start)));
    let found = known.find_map(|(release, start)| {
        let clean = measure::after(start, LEAVE_INITRD);
        [clean, measure::after(clean, INHERITED)].contains(&boot.pcr11).then_some((release, boot.pcr11 != clean))
    });
    if found.is_none() {
        faults.push(format!(
            "no TrustPolicy lists its release: PCR 11 is {}; apply the release's trust.yaml",
            boot.pcr11
        ));
        faults.extend(policies.values().filter_map(|policy| policy.clone().err()));
    }
    match measure::authorities(boot) {
        Err(fault) => faults.push(fault.to_string()),
        Ok(used) => {
            let stranger = found.and_then(|(release, _)| used.iter().find(|one| !release.authorities.contains(one)));
            faults.extend(stranger.map(|one| format!("its firmware ran a program by another key than yours: {one}")));
        }
    }
    if boot.pcr12 != Digest::default() {
        faults.push("PCR 12 shows that arguments or files were added to its kernel image".into());
    }
    Attestation {
        faults,
        endorsement_key: Some(*endorsement_key),
        release: found.map(|(release, _)| release.name.clone()),
        inherited: found.is_some_and(|(_, inherited)| inherited),
        pcr7: Some(boot.pcr7),
    }
}

/// The entry by which a machine needs no review. Nobody has compared its fingerprint, so its key must be one that only
/// an attested release has ever held.
pub fn admission<'a>(policies: &'a Policies, verdict: &Attestation, statement: &Statement) -> Option<&'a Machine> {
    let is_clean = verdict.faults.is_empty() && !verdict.inherited && !statement.facts.is_locked();
    let mut entries = listed(policies, verdict.endorsement_key.filter(|_| is_clean)?);
    entries.next().filter(|first| entries.all(|other| other == *first))
}

#[cfg(test)]
mod tests {
    use billet_api::identity::HostKey;
    use billet_api::identity::statement::Facts;
    use billet_api::trust::policy::Reference;
    use billet_api::trust::{self, Encryption};

    use super::*;

    const START: Digest = Digest([1; 32]);

    fn tpm(n: u8) -> Tpm {
        Tpm::new(&[n; 256], None)
    }

    fn statement(tpm: Option<Tpm>, encryption: Encryption) -> Statement {
        let facts =
            Facts { trust: Some(trust::Facts { tpm, encryption, ..Default::default() }.into()), ..Facts::default() };
        Statement::sign(&HostKey::from_seed(&[1; 32]), &"a".parse().unwrap(), &facts).unwrap()
    }

    fn policies(names: &[&str]) -> Policies {
        let release = Reference { name: "1.0.0".into(), pcr11: vec![START], authorities: vec![Digest::of(&[b"own"])] };
        let machine =
            |name: &&str| Machine { endorsement_key: tpm(1).hash(), name: name.parse().unwrap(), instance_group: None };
        let policy =
            Policy { attestation: None, releases: vec![release], machines: names.iter().map(machine).collect() };
        [("a".into(), Ok(policy))].into()
    }

    fn proof(change: fn(&mut Measurements)) -> Proof {
        let mut boot = Measurements {
            settings: vec![Digest::of(&[&measure::secure_boot(true)])],
            verifications: vec![measure::verification(b"own")],
            pcr11: measure::after(START, LEAVE_INITRD),
            ..Measurements::default()
        };
        change(&mut boot);
        Proof { endorsement_key: tpm(1).hash(), boot: Measurements { pcr7: measure::replay(&boot), ..boot } }
    }

    #[test]
    fn each_departure_from_the_reviewed_machine_and_a_listed_release_is_named() {
        let (own, good) = (Some(tpm(1)), proof(|_| ()));
        for (proof, reviewed, fault) in [
            (good.clone(), own.clone(), ""),
            (proof(|boot| boot.pcr11 = measure::after(boot.pcr11, INHERITED)), own.clone(), ""),
            (good.clone(), Some(tpm(2)), "was approved"),
            (good, None, "names no TPM"),
            (proof(|boot| boot.pcr11 = START), own.clone(), "lists its release"),
            (
                proof(|boot| boot.settings = vec![Digest::of(&[&measure::secure_boot(false)])]),
                own.clone(),
                "Secure Boot is off",
            ),
            (proof(|boot| boot.verifications.push(measure::verification(b"other"))), own.clone(), "another key"),
            (proof(|boot| boot.pcr12 = START), own, "were added"),
        ] {
            let faults = judge(&policies(&[]), Ok(&proof), &statement(reviewed, Encryption::All)).faults;
            assert!(faults.concat().contains(fault) && faults.len() == usize::from(!fault.is_empty()), "{faults:?}");
        }
    }

    #[test]
    fn only_a_listed_machine_with_no_fault_and_no_past_is_admitted() {
        let good = proof(|_| ());
        for (names, proof, encryption, is_admitted) in [
            (&["a"][..], good.clone(), Encryption::All, true),
            (&["a", "a"], good.clone(), Encryption::NoDisk, true),
            (&["a", "b"], good.clone(), Encryption::All, false),
            (&[], good.clone(), Encryption::All, false),
            (&["a"], good.clone(), Encryption::Locked, false),
            (&["a"], Proof { endorsement_key: tpm(2).hash(), ..good }, Encryption::All, false),
            (&["a"], proof(|boot| boot.pcr11 = measure::after(boot.pcr11, INHERITED)), Encryption::All, false),
            (&["a"], proof(|boot| boot.pcr12 = START), Encryption::All, false),
        ] {
            let (policies, statement) = (policies(names), statement(Some(tpm(1)), encryption));
            let verdict = judge(&policies, Ok(&proof), &statement);
            assert_eq!(admission(&policies, &verdict, &statement).is_some(), is_admitted, "{names:?} {verdict:?}");
        }
    }

    #[test]
    fn the_strictest_mode_counts_and_a_broken_policy_is_strict() {
        let with = |mode| Ok(Policy { attestation: Some(mode), ..Policy::default() });
        let mut all = policies(&[]);
        for (name, policy, expected) in [
            ("b", with(Mode::Off), Mode::Off),
            ("c", with(Mode::Report), Mode::Report),
            ("d", Err(String::new()), Mode::Require),
        ] {
            all.insert(name.into(), policy);
            assert_eq!(mode(&all), expected);
        }
    }
}
