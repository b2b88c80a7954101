//! The host key.

use anyhow::{Context, Result, ensure};
use billet_api::identity::{HostKey, Seed};
use billet_sys::files;

use crate::model::credentials::Enrolment;
use crate::model::key_file::{IDENTITY, KeyFile};
use crate::model::state::State;

/// Makes the key on the first boot, and returns only once it is on the disk. A damaged key is never replaced.
/// A new one is random, unless the TPM has `given` a seed.
pub fn load_or_create(state: &State, given: Option<Seed>) -> Result<HostKey> {
    const REMEDY: &str = "the host key is lost; flash the disk again, and approve the new key with --replace";
    let Some(file) = state.load::<KeyFile>().context(REMEDY)? else {
        ensure!(!state.has::<Enrolment>(), "{REMEDY}: {IDENTITY} on STATE is missing");
        let seed: Seed = given.map_or_else(files::random, Ok)?;
        state.save(&KeyFile::new(&seed))?;
        return Ok(HostKey::from_seed(&seed));
    };
    file.key().with_context(|| format!("{REMEDY}: the seed in {IDENTITY} on STATE does not give its fingerprint"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::model::state::Stored;

    #[test]
    fn the_key_is_made_once_and_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (state, path) = (State::at(folder.path()), folder.path().join(IDENTITY));
        let fingerprint = load_or_create(&state, None).unwrap().fingerprint();
        let good = fs::read_to_string(&path).unwrap();
        fs::write(&path, good.replace('{', "{\"sealed\": false,")).unwrap();
        assert_eq!(load_or_create(&state, None).unwrap().fingerprint(), fingerprint);

        let seed = serde_json::from_str::<serde_json::Value>(&good).unwrap()["seed"].as_str().unwrap().to_owned();
        for (damaged, cause) in [
            (String::new(), "is damaged"),
            (good[..good.len() / 2].into(), "is damaged"),
            (good.replace(&seed, &data_encoding::BASE64.encode(&[7; 32])), "does not give its fingerprint"),
            (good.replace("\"version\": 1", "\"version\": 2"), "needs a later release"),
        ] {
            fs::write(&path, &damaged).unwrap();
            let error = format!("{:#}", load_or_create(&state, None).err().unwrap());
            assert!(error.contains(cause), "{error}");
            assert_eq!(fs::read_to_string(&path).unwrap(), damaged);
        }

        fs::rename(&path, folder.path().join(Enrolment::FILE)).unwrap();
        assert!(load_or_create(&state, None).err().unwrap().to_string().contains("is missing"));
    }
}
