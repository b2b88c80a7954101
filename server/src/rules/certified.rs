//! The entries of the register of certified names: `UNTIL`, or `revoked UNTIL`, in Unix seconds.
//!
//! A name stays until its last client certificate has expired, so it outlasts its Host and its Node.

use crate::crds::objects::ByName;

/// For the difference between the server's clock and the signer's.
const MARGIN: u64 = 600;

fn until(entry: &str) -> Option<u64> {
    entry.rsplit(' ').next()?.parse().ok()
}

/// Notes certificates that are about to be issued, and forgets names whose last has expired.
pub fn note(entries: &mut ByName<String>, issued: &ByName<u64>, now: u64) {
    entries.retain(|_, entry| until(entry).is_none_or(|until| until + MARGIN > now));
    for (name, new) in issued {
        let old = entries.get(name).and_then(|entry| until(entry));
        entries.insert(name.clone(), old.unwrap_or(0).max(*new).to_string());
    }
}

/// Returns when the name's last certificate expires, if it ever had one from this server.
pub fn revoke(entries: &mut ByName<String>, name: &str) -> Option<u64> {
    let entry = entries.get_mut(name)?;
    let until = until(entry)?;
    *entry = format!("revoked {until}");
    Some(until)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_version_1_certified_can_be_revoked() {
        let stored = include_str!("../../../tests/fixtures/v1/objects/billet-nodes.json");
        let stored: k8s_openapi::api::core::v1::ConfigMap = serde_json::from_str(stored).unwrap();
        assert_eq!(revoke(&mut stored.data.unwrap(), "billet-41gznbn0"), Some(1_798_973_029));
    }

    #[test]
    fn a_name_is_listed_for_as_long_as_any_of_its_certificates_lasts() {
        let (mut entries, issue) = (ByName::new(), |name: &str, until| ByName::from([(name.to_owned(), until)]));
        note(&mut entries, &issue("a", 9000), 0);
        note(&mut entries, &issue("a", 2000), 1000);
        assert_eq!((revoke(&mut entries, "a"), revoke(&mut entries, "b")), (Some(9000), None));
        note(&mut entries, &issue("b", 20_000), 9000);
        assert_eq!(entries["a"], "revoked 9000");

        let mut approved_again = entries.clone();
        note(&mut approved_again, &issue("a", 9500), 9000);
        assert_eq!(approved_again["a"], "9500");
        note(&mut entries, &ByName::new(), 9000 + MARGIN);
        assert_eq!(entries.keys().collect::<Vec<_>>(), ["b"]);
    }
}
