//! What a host of a pool does about the claim whose pods and volumes are on its DATA.

use billet_api::enrol::message::{Standing, Welcome, awaited_release};

#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    /// The claim has ended, so DATA is erased.
    Released,
    /// The cluster does not know of the claim. DATA stays and pods run on. The text says what the host waits for.
    Missing(String),
    /// The cluster gives the host to another claim. DATA stays, and no pod may run on it.
    Reassigned(String),
}

/// `None` if the host holds no claim, or the server's answer leaves it as it is.
pub fn change(held: Option<&str>, welcome: &Welcome) -> Option<Change> {
    let held = held?;
    let (name, assigned) = match &welcome.standing {
        Standing::Approved { name, claim, .. } => (name, claim.as_deref()),
        Standing::Free { name } => (name, None),
        _ => return None,
    };
    if welcome.released.as_deref() == Some(held) {
        return Some(Change::Released);
    }
    match assigned {
        Some(same) if same == held => None,
        Some(_) => Some(Change::Reassigned(awaited_release(name, held, assigned))),
        None => Some(Change::Missing(awaited_release(name, held, None))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_release_that_names_the_claim_erases_data() {
        let free = json!({ "state": "free", "name": "a" });
        let approved = |claim: Option<&str>| json!({ "state": "approved", "name": "a", "cluster": {}, "claim": claim });
        for (held, standing, released, expected) in [
            (Some("x"), approved(Some("x")), None, "None"),
            (Some("x"), free.clone(), None, "Missing"),
            (Some("x"), approved(None), None, "Missing"),
            (Some("x"), approved(Some("y")), None, "Reassigned"),
            (Some("x"), free.clone(), Some("w"), "`released: x`"),
            (Some("x"), json!({ "state": "pending" }), None, "None"),
            (Some("x"), free.clone(), Some("x"), "Released"),
            (Some("x"), approved(Some("y")), Some("x"), "Released"),
            (None, free, Some("x"), "None"),
            (None, approved(Some("y")), None, "None"),
        ] {
            let welcome = json!({ "time": 0, "standing": standing, "released": released });
            let change = format!("{:?}", change(held, &serde_json::from_value(welcome.clone()).unwrap()));
            assert!(change.contains(expected), "{welcome}: {change}");
        }
    }
}
