//! `billet release`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use billet_api::identity::{PublicKey, SecretKey, Seed};
use billet_api::name::HostName;
use billet_api::release::signed::{Channel, Manifest};
use billet_api::stored;
use billet_api::version::Version;
use billet_image::publish::Folder;
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{io, show};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a release key unless the file exists, and print its public half for update.keys
    Key {
        /// Where the secret half is kept
        file: PathBuf,
    },
    /// Sign what `billet image --release VERSION` has built, and add it to the folder
    Add {
        /// The folder that the image was built into
        image: PathBuf,
        #[command(flatten)]
        signing: Signing,
    },
    /// Make or change a channel
    Channel {
        /// Such as `stable`
        name: HostName,
        /// The release that fleets on this channel are taken to
        #[arg(long, value_name = "VERSION")]
        recommended: Version,
        /// The oldest that they may be taken to [default: as before]
        #[arg(long, value_name = "VERSION")]
        required: Option<Version>,
        /// Let it recommend an older release than before
        #[arg(long)]
        allow_downgrade: bool,
        #[command(flatten)]
        signing: Signing,
    },
    /// Verify and list the releases and channels
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        place: Place,
    },
    /// Remove a release that no channel names
    Remove {
        /// Its version
        release: Version,
        #[command(flatten)]
        place: Place,
    },
    /// Retire a key that hosts trust, and sign everything with a new one
    Rotate {
        /// The file of the new key
        #[arg(long, value_name = "FILE")]
        to: PathBuf,
        /// A further public key that hosts shall trust; all that are not named here are dropped
        #[arg(long, value_name = "KEY")]
        spare: Vec<PublicKey>,
        #[command(flatten)]
        signing: Signing,
    },
}

#[derive(clap::Args)]
pub struct Place {
    /// The folder of releases
    #[arg(long, value_name = "DIR", env = "BILLET_RELEASES", default_value = "releases")]
    releases: PathBuf,
}

#[derive(clap::Args)]
pub struct Signing {
    /// The file of the release key (`-` reads standard input)
    #[arg(long, value_name = "FILE", env = "BILLET_RELEASE_KEY")]
    key: PathBuf,
    #[command(flatten)]
    place: Place,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct KeyFile {
    version: u32,
    release_seed: String,
    /// Tells a damaged seed from a good one.
    key: PublicKey,
}

fn read_key(path: &Path) -> Result<SecretKey> {
    let (name, bytes) = io::read(path)?;
    let cause = "this is not a file that `billet release key` wrote, or it is damaged";
    let file: KeyFile = stored::read_secret(&name, &bytes, cause)?;
    let seed = BASE64.decode(file.release_seed.as_bytes()).ok().and_then(|seed| Seed::try_from(seed).ok());
    let key = seed.map(|seed| SecretKey::for_release(&seed)).filter(|key| key.public() == file.key);
    key.with_context(|| format!("{name}: releaseSeed: it does not give the file's key, so the file is damaged"))
}

fn make_key(path: &Path, seed: Seed) -> Result<()> {
    let key = SecretKey::for_release(&seed).public();
    let text =
        serde_json::to_string_pretty(&KeyFile { version: stored::VERSION, release_seed: BASE64.encode(&seed), key })?;
    Ok(billet_files::create(path, format!("{text}\n").as_bytes(), 0o600)?)
}

/// The public half of the release key in a file, which is made if it is not there.
pub fn ensure_key(path: &Path) -> Result<PublicKey> {
    let mut seed = Seed::default();
    getrandom::fill(&mut seed)?;
    ensure_key_from(path, seed)
}

/// [`ensure_key`], where a new key is that of this seed.
pub fn ensure_key_from(path: &Path, seed: Seed) -> Result<PublicKey> {
    if !path.exists() && path != Path::new("-") {
        make_key(path, seed).with_context(|| format!("cannot create {}", path.display()))?;
        io::remark(
            "note",
            &format!("{} is a new release key. Keep a copy: hosts take only updates that it signs", path.display()),
        );
    }
    Ok(read_key(path)?.public())
}

impl Signing {
    fn key(&self, path: &Path) -> Result<SecretKey> {
        let places = path.canonicalize().ok().zip(self.place.releases.canonicalize().ok());
        let is_inside = places.is_some_and(|(key, folder)| key.starts_with(folder));
        ensure!(!is_inside, "{} is in the folder of releases, where a web server would publish it", path.display());
        read_key(path)
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Key { file } => say!("{}", ensure_key(&file)?),
        Command::Add { image, signing } => {
            let key = signing.key(&signing.key)?;
            let manifest = Folder::open_or_create(&signing.place.releases, key.public())?.add(&image, &key)?;
            say!("release {} is in {}", manifest.versions, signing.place.releases.display());
        }
        Command::Channel { name, recommended, required, allow_downgrade, signing } => {
            let (folder, key) = (Folder::open(&signing.place.releases)?, signing.key(&signing.key)?);
            let channel = folder.set_channel(name, (recommended, required), allow_downgrade, &key)?;
            say!("channel {} recommends {}", channel.name, channel.recommended);
        }
        Command::List { json, place } => list(&Folder::open(&place.releases)?, json)?,
        Command::Remove { release, place } => {
            Folder::open(&place.releases)?.remove(&release).with_context(|| format!("cannot remove {release}"))?;
            say!("release {release} is removed");
        }
        Command::Rotate { to, spare, signing } => {
            let (old, new) = (signing.key(&signing.key)?, signing.key(&to)?);
            Folder::open(&signing.place.releases)?.rotate(&old, &new, &spare)?;
            say!("releases are now signed by {}", new.public());
        }
    }
    Ok(())
}

fn list(folder: &Folder, json: bool) -> Result<()> {
    let (releases, channels) = (folder.releases()?, folder.channels()?);
    if json {
        io::json(&json!({ "signer": folder.signer(), "releases": releases, "channels": channels }));
        return Ok(());
    }
    let row = |Manifest { versions, root, uki, .. }: &Manifest| {
        let roles = channels.iter().flat_map(|Channel { name, recommended, required, .. }| {
            let required = (required.as_ref() == Some(&versions.release)).then(|| format!("required by {name}"));
            (*recommended == versions.release).then(|| format!("recommended by {name}")).into_iter().chain(required)
        });
        let kubernetes = versions.kubernetes.as_ref().map_or("-".into(), Version::to_string);
        let size = format!("{:.1} MB", (root.whole.size + uki.whole.size) as f64 / 1e6);
        let name = match billet_api::text::list(versions.variant().words()) {
            words if words.is_empty() => versions.release.to_string(),
            words => format!("{} ({words})", versions.release),
        };
        vec![name, versions.billet.to_string(), kubernetes, size, billet_api::text::list(roles)]
    };
    let head = ["RELEASE", "BILLET", "KUBERNETES", "SIZE", "CHANNELS"].map(String::from).to_vec();
    show::table(&[head].into_iter().chain(releases.iter().map(row)).collect::<Vec<_>>());
    Ok(())
}
