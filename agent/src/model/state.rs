//! The files on STATE. Each is JSON with a version, tolerates fields from later releases, and is replaced whole.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use billet_api::identity::{Fingerprint, HostKey, PublicKey, Seed};
use billet_api::message::Provision;
use billet_api::version::Version;
use data_encoding::BASE64;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::credentials::Enrolment;
use super::update::Ledger;
use super::{state_volume, status};
use crate::files;
use crate::net::Leases;

const VERSION: u32 = 1;
pub const IDENTITY: &str = "identity.json";
const SITE_CONFIG: &str = "billet.toml";
/// The control-plane manager writes this one.
pub const CONTROL_PLANE: &str = "control-plane.json";

#[derive(Clone)]
pub struct State(PathBuf);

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

#[derive(Serialize, Deserialize)]
struct Identity {
    seed: String,
    /// Tells a damaged seed from a good one.
    fingerprint: Fingerprint,
}

impl Identity {
    fn key(&self) -> Option<HostKey> {
        let seed = Seed::try_from(BASE64.decode(self.seed.as_bytes()).ok()?).ok()?;
        let key = HostKey::from_seed(&seed);
        (key.fingerprint() == self.fingerprint).then_some(key)
    }
}

/// The public key in these bytes, if they are a whole `identity.json`.
pub fn key_in(bytes: &[u8]) -> Option<PublicKey> {
    Some(serde_json::from_slice::<Identity>(bytes).ok()?.key()?.signing().public())
}

/// Whether no release can have written these bytes under this name.
pub fn is_damaged(name: &str, bytes: &[u8]) -> bool {
    if !name.ends_with(".json") {
        return false;
    }
    let Ok(json) = serde_json::from_slice::<serde_json::Value>(bytes) else { return true };
    let is_later = json.get("version").and_then(serde_json::Value::as_u64) > Some(VERSION.into());
    name == IDENTITY && !is_later && key_in(bytes).is_none()
}

/// kOps's node config, translated.
#[derive(Default, Serialize, Deserialize)]
pub struct KopsConfig {
    pub provision: Provision,
}

#[derive(Default, Serialize, Deserialize)]
pub struct NodeIps {
    pub ips: Vec<IpAddr>,
}

/// A time that has certainly passed, in Unix seconds.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedTime {
    pub time: u64,
}

/// What is known of DATA, and what the next boot is to erase of it. A missing file orders nothing.
#[derive(Default, Serialize, Deserialize)]
pub struct Data {
    /// False from the making of STATE until DATA has been made for it.
    pub formatted: bool,
    /// Has the next boot delete all but etcd's data.
    #[serde(default)]
    pub to_empty: bool,
    /// Widens `to_empty` to etcd's data. A release that lacks this field still carries out the rest, and drops it.
    #[serde(default)]
    pub with_etcd: bool,
    #[serde(default)]
    pub encrypted: bool,
}

/// Set when a host that runs from memory restarts into its disk, and cleared by the next boot, wherever that is from.
#[derive(Default, Serialize, Deserialize)]
pub struct HandOver {
    pub pending: bool,
}

/// The HostConfigs as they were before the last update, for an older release that cannot read the present ones.
#[derive(Default, Serialize, Deserialize)]
pub struct LastGood {
    pub provision: Provision,
}

/// The last kubelet that was found to suit the API server.
#[derive(Default, Serialize, Deserialize)]
pub struct Joined {
    pub kubelet: Option<Version>,
}

macro_rules! stored {
    ($($type:ty = $file:expr),*) => { $(impl Stored for $type { const FILE: &str = $file; })* };
}
stored!(
    Identity = IDENTITY,
    Enrolment = "enrolment.json",
    NodeIps = "node-ips.json",
    SavedTime = "clock.json",
    Data = "data.json",
    HandOver = "hand-over.json",
    KopsConfig = "kops.json",
    Joined = "joined.json",
    LastGood = "last-good.json",
    Ledger = "update.json",
    Leases = "leases.json",
    Provision = "provision.json"
);

impl State {
    pub fn at(folder: &Path) -> Self {
        Self(folder.into())
    }

    pub fn load<T: Stored>(&self) -> Result<Option<T>> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }

        let bytes = match fs::read(self.0.join(T::FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.with_context(|| format!("cannot read {} on STATE", T::FILE))?,
        };
        let damaged = || format!("{} on STATE is damaged", T::FILE);
        let Head { version } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(version == VERSION, "{} on STATE has version {version}, which needs a later release", T::FILE);
        Ok(Some(serde_json::from_slice::<Versioned<T>>(&bytes).with_context(damaged)?.body))
    }

    /// For what is worth remembering but can be done without.
    pub fn recall<T: Stored + Default>(&self) -> T {
        self.load().inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten().unwrap_or_default()
    }

    pub fn save<T: Stored>(&self, body: &T) -> Result<()> {
        files::write(
            self.0.join(T::FILE),
            serde_json::to_vec_pretty(&Versioned { version: VERSION, body })?,
            files::SECRET,
        )?;
        self.back_up();
        Ok(())
    }

    fn back_up(&self) {
        if self.0 == Path::new(files::STATE) {
            state_volume::refresh_backup();
        }
    }

    /// Like [`State::save`], for when a full or failing STATE must not stop the caller.
    pub fn remember<T: Stored>(&self, body: &T) {
        match self.save(body) {
            Ok(()) => status::clear("state"),
            Err(error) => status::problem("state", format!("{error:#}")),
        }
    }

    pub fn forget<T: Stored>(&self) -> Result<()> {
        match fs::remove_file(self.0.join(T::FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            result => result.and_then(|()| fs::File::open(&self.0)?.sync_all())?,
        }
        self.back_up();
        Ok(())
    }

    /// Makes the key on the first boot, and returns only once it is on the disk. A damaged key is never replaced.
    /// A new one is random, unless the TPM has `given` a seed.
    pub fn host_key(&self, given: Option<Seed>) -> Result<HostKey> {
        const REMEDY: &str = "the host key is lost; flash the disk again, and approve the new key with --replace";
        let Some(identity) = self.load::<Identity>().context(REMEDY)? else {
            ensure!(!self.0.join(Enrolment::FILE).exists(), "{REMEDY}: {IDENTITY} on STATE is missing");
            let seed: Seed = given.map_or_else(files::random, Ok)?;
            let key = HostKey::from_seed(&seed);
            self.save(&Identity { seed: BASE64.encode(&seed), fingerprint: key.fingerprint() })?;
            return Ok(key);
        };
        let key = identity.key();
        key.with_context(|| format!("{REMEDY}: the seed in {IDENTITY} on STATE does not give its fingerprint"))
    }

    /// Credentials that cannot be read count as none: the host key gets new ones.
    pub fn enrolment(&self) -> Option<Enrolment> {
        self.load().inspect_err(|error| status::problem("state", format!("{error:#}; enrolling again"))).ok()?
    }

    /// Copies what should follow the host to another disk into an empty folder.
    pub fn copy_to(&self, folder: &str) -> Result<()> {
        let _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder)?;
        for name in files::names(&self.0).iter().filter(|name| *name != Data::FILE && self.0.join(name).is_file()) {
            fs::copy(self.0.join(name), format!("{folder}/{name}")).with_context(|| format!("cannot copy {name}"))?;
        }
        Ok(())
    }

    /// The last `billet.toml` from the ESP or the boot medium that was valid.
    pub fn site_config(&self) -> Option<Vec<u8>> {
        fs::read(self.0.join(SITE_CONFIG)).ok()
    }

    pub fn set_site_config(&self, bytes: Option<&[u8]>) -> Result<()> {
        match bytes {
            Some(bytes) => files::write(self.0.join(SITE_CONFIG), bytes, files::PUBLIC),
            None if self.site_config().is_some() => Ok(fs::remove_file(self.0.join(SITE_CONFIG))?),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_is_made_once_and_never_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (state, path) = (State::at(folder.path()), folder.path().join(IDENTITY));
        let fingerprint = state.host_key(None).unwrap().fingerprint();
        let good = fs::read_to_string(&path).unwrap();
        fs::write(&path, good.replace('{', "{\"sealed\": false,")).unwrap();
        assert_eq!(state.host_key(None).unwrap().fingerprint(), fingerprint);

        let seed = serde_json::from_str::<Identity>(&good).unwrap().seed;
        for (damaged, cause) in [
            (String::new(), "is damaged"),
            (good[..good.len() / 2].into(), "is damaged"),
            (good.replace(&seed, &BASE64.encode(&[7; 32])), "does not give its fingerprint"),
            (good.replace("\"version\": 1", "\"version\": 2"), "needs a later release"),
        ] {
            fs::write(&path, &damaged).unwrap();
            let error = format!("{:#}", state.host_key(None).err().unwrap());
            assert!(error.contains(cause), "{error}");
            assert_eq!(fs::read_to_string(&path).unwrap(), damaged);
        }

        fs::rename(&path, folder.path().join(Enrolment::FILE)).unwrap();
        assert!(state.host_key(None).err().unwrap().to_string().contains("is missing"));
    }

    #[test]
    fn dhcpv6_leases_and_host_configs_of_version_1_open_whole() {
        let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/closed-ipv6"));
        let leases = state.load::<Leases>().unwrap().unwrap().leases6;
        assert_eq!(leases["52:54:00:00:00:01"].lease.addresses[0].ip.to_string(), "2001:db8:0:1:f14c::1");
        let provision = state.load::<Provision>().unwrap().unwrap();
        assert!(provision.layers[0].parse_remote().unwrap().config().proxy.url.is_some());
        assert_eq!(provision.registry_logins["mirror.closed.test:5443"].username, "puller");
        assert_eq!((provision.layers.len(), &*provision.proxy_login.unwrap().password), (2, "wave"));
    }

    #[test]
    fn what_kops_gave_in_version_1_opens_whole() {
        let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/kops"));
        let enrolment = state.load::<Enrolment>().unwrap().unwrap();
        assert!(enrolment.serving_for(&["192.0.2.9".parse().unwrap()]).is_some() && enrolment.more.proxy.is_some());
        assert!(enrolment.client.issued.renew_at.is_some() && enrolment.server_keys.is_empty());
        let source = state.load::<KopsConfig>().unwrap().unwrap().provision.layers[0].parse_remote().unwrap();
        assert_eq!((source.config().kubelet["maxPods"].as_u64(), source.config().node.taints.len()), (Some(42), 1));
    }

    #[test]
    fn what_an_update_left_in_version_1_opens_whole() {
        let state = State::at(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1/update/state"));
        let ledger = state.load::<Ledger>().unwrap().unwrap();
        let releases = billet_api::text::list(ledger.sides.values().map(|side| &side.release));
        assert_eq!((ledger.keys.len(), &*releases), (1, "1.0.0, 1.1.0"));
        assert_eq!(state.load::<Joined>().unwrap().unwrap().kubelet, "1.34.3".parse().ok());
        assert!(state.load::<LastGood>().unwrap().unwrap().provision == Provision::default());
    }

    #[test]
    fn state_of_version_1_opens_whole() {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/v1");
        let state = State::at(&fixtures.join("state"));
        let record =
            billet_api::record::Record::parse("host.yaml", &fs::read(fixtures.join("host.yaml")).unwrap()).unwrap();
        assert!(state.load::<Identity>().unwrap().is_some());
        assert_eq!(state.host_key(None).unwrap().fingerprint(), record.fingerprint());

        let site =
            billet_api::config::Source::parse(SITE_CONFIG, &fs::read(fixtures.join(SITE_CONFIG)).unwrap()).unwrap();
        let enrolment = state.load::<Enrolment>().unwrap().unwrap();
        let ips = state.load::<NodeIps>().unwrap().unwrap().ips;
        assert_eq!((enrolment.name, &enrolment.server_keys), (record.name, &site.config().enrol.server_keys));
        assert_eq!(enrolment.cluster.service_cidrs, site.config().cluster.service_cidrs);
        assert!(enrolment.client.issued.token.is_some() && enrolment.client.key.contains("PRIVATE KEY"));
        assert_eq!((ips.len(), &enrolment.serving.unwrap().ips), (2, &ips));

        let leases = state.load::<Leases>().unwrap().unwrap().leases;
        assert_eq!(leases.values().map(|saved| IpAddr::from(saved.lease.address.addr())).collect::<Vec<_>>(), ips[..1]);
        assert!(state.load::<SavedTime>().unwrap().unwrap().time > 1_790_000_000);
        assert!(state.load::<Data>().unwrap().unwrap().formatted);
    }
}
