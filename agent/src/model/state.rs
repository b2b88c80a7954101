//! The files on STATE. Each is JSON with a version, tolerates fields from later releases, and is replaced whole.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, io};

use anyhow::{Context, Result};
use billet_api::config::RemoteConfig;
use billet_api::input::InputError;
use billet_api::stored::{self, VERSION};
use billet_sys::files;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::status;

const SITE_CONFIG: &str = "billet.toml";
/// The control-plane manager writes this one.
pub const CONTROL_PLANE: &str = "control-plane.json";

#[derive(Clone)]
pub struct State {
    folder: PathBuf,
    after_change: fn(),
    /// Why files could not be written, by their names.
    failures: Arc<Mutex<BTreeMap<&'static str, String>>>,
}

/// A kind of file on STATE.
pub trait Stored: Serialize + DeserializeOwned {
    const FILE: &str;
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

/// The HostConfigs as they were before the last update, for an older release that cannot read the present ones.
#[derive(Default, Serialize, Deserialize)]
pub struct LastGood {
    pub provision: RemoteConfig,
}

impl Stored for LastGood {
    const FILE: &str = "last-good.json";
}

impl Stored for RemoteConfig {
    const FILE: &str = "provision.json";
}

impl State {
    pub fn at(folder: &Path) -> Self {
        Self::with_hook(folder, || ())
    }

    /// `after_change` is called whenever a file has been written or deleted.
    pub fn with_hook(folder: &Path, after_change: fn()) -> Self {
        Self { folder: folder.into(), after_change, failures: Arc::default() }
    }

    pub fn has<T: Stored>(&self) -> bool {
        self.folder.join(T::FILE).exists()
    }

    pub fn load<T: Stored>(&self) -> Result<Option<T>> {
        let bytes = match fs::read(self.folder.join(T::FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.with_context(|| format!("cannot read {} on STATE", T::FILE))?,
        };
        let name = format!("{} on STATE", T::FILE);
        let damaged = |error: serde_json::Error| InputError::new(&name, "", format!("it is damaged: {error}"));
        Ok(Some(stored::parse::<Versioned<T>>(&name, &bytes, damaged)?.body))
    }

    /// For what is worth remembering but can be done without.
    pub fn recall<T: Stored + Default>(&self) -> T {
        self.load().inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten().unwrap_or_default()
    }

    pub fn save<T: Stored>(&self, body: &T) -> Result<()> {
        let bytes = serde_json::to_vec_pretty(&Versioned { version: VERSION, body })?;
        if files::update(&self.folder.join(T::FILE), &bytes, files::SECRET)? {
            (self.after_change)();
        }
        Ok(())
    }

    /// Like [`State::save`], for when a full or failing STATE must not stop the caller.
    pub fn remember<T: Stored>(&self, body: &T) {
        let outcome = self.save(body);
        let mut failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        match outcome {
            Ok(()) => failures.remove(T::FILE),
            Err(error) => failures.insert(T::FILE, format!("{error:#}")),
        };
        if failures.is_empty() {
            status::clear("state");
        } else {
            status::problem("state", Vec::from_iter(failures.values().cloned()).join("; "));
        }
    }

    pub fn forget<T: Stored>(&self) -> Result<()> {
        match fs::remove_file(self.folder.join(T::FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            result => result.and_then(|()| fs::File::open(&self.folder)?.sync_all())?,
        }
        (self.after_change)();
        Ok(())
    }

    /// Copies all files but one into an empty folder.
    pub fn copy_to(&self, folder: &str, except: &str) -> Result<()> {
        let _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder)?;
        for name in files::names(&self.folder).iter().filter(|name| *name != except && self.folder.join(name).is_file())
        {
            fs::copy(self.folder.join(name), format!("{folder}/{name}"))
                .with_context(|| format!("cannot copy {name}"))?;
        }
        Ok(())
    }

    /// The last `billet.toml` from the ESP or the boot medium that was valid.
    pub fn site_config(&self) -> Option<Vec<u8>> {
        fs::read(self.folder.join(SITE_CONFIG)).ok()
    }

    pub fn set_site_config(&self, bytes: Option<&[u8]>) -> Result<()> {
        match bytes {
            Some(bytes) => files::write(self.folder.join(SITE_CONFIG), bytes, files::PUBLIC),
            None if self.site_config().is_some() => Ok(fs::remove_file(self.folder.join(SITE_CONFIG))?),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_stays_a_problem_until_that_very_file_is_written() {
        let folder = tempfile::tempdir().unwrap();
        let state = State::at(folder.path());
        let obstacle = folder.path().join(LastGood::FILE);
        let is_shown =
            || status::parts().iter().any(|part| part.name == "state" && part.message.contains(LastGood::FILE));
        fs::create_dir(&obstacle).unwrap();
        state.remember(&LastGood::default());
        state.remember(&RemoteConfig::default());
        assert!(is_shown());
        fs::remove_dir(obstacle).unwrap();
        state.remember(&LastGood::default());
        assert!(!is_shown());
    }
}
