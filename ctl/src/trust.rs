//! `billet trust`

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use billet_api::identity::Fingerprint;
use billet_api::ops::HostCommand;
use billet_api::text;
use billet_api::trust::envelope::Recipient;
use billet_image::inputs::{Inputs, Options};
use billet_image::keys::{self, Keys, RECOVERY_KEY};
use billet_image::signing::{self, POLICY_FILE};
use billet_server::client::review::{Entry, Review};

use crate::ops::{self, Target};
use crate::show::{row, table};
use crate::{ClusterArgs, io};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make the keys for Secure Boot, for unsealing and for recovery
    Keys {
        /// A new folder for them
        folder: PathBuf,
        /// Have firmware trust this certificate too, such as the one that signs a card's option ROM
        #[arg(long, value_name = "FILE")]
        also: Vec<PathBuf>,
        #[command(flatten)]
        cache: Cache,
    },
    /// Make the keys that succeed those of a folder. Hosts that take them boot and unseal no earlier release
    Rotate {
        /// The folder of the present keys, with KEK.key
        #[arg(long, value_name = "DIR", env = "BILLET_TRUST_KEYS")]
        keys: PathBuf,
        /// A new folder for the next
        folder: PathBuf,
        /// Leave the firmware's keys alone. Earlier releases then still boot, but do not unseal
        #[arg(long)]
        keep_firmware: bool,
        #[command(flatten)]
        cache: Cache,
    },
    /// Sign what `billet image` has built, and predict what its hosts will attest
    Sign {
        /// The folder that the image was built into
        image: PathBuf,
        /// The folder that `billet trust keys` has made
        #[arg(long, value_name = "DIR", env = "BILLET_TRUST_KEYS")]
        keys: PathBuf,
        /// Make the release that takes hosts from the keys in this folder to those of --keys
        #[arg(long, value_name = "DIR")]
        former: Option<PathBuf>,
        /// Where to put the signed artefacts [default: IMAGE/signed]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        /// Leave firmware in setup mode as it is
        #[arg(long)]
        no_enrol: bool,
        #[command(flatten)]
        cache: Cache,
    },
    /// Review a host whose TPM no longer opens its disk; with --yes, have it sealed to its firmware as that is now
    Unlock {
        /// recovery.key, or the folder that has it
        #[arg(long, value_name = "PATH", env = "BILLET_TRUST_KEYS")]
        keys: PathBuf,
        /// Go on although it has not passed attestation. Whoever has the machine may then be able to read its disk
        #[arg(long)]
        despite_faults: bool,
        /// Carry it out
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(clap::Args)]
pub struct Cache {
    /// Where downloads are kept [default: $BILLET_CACHE, or ~/.cache/billet]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Use only what the cache holds
    #[arg(long)]
    offline: bool,
}

impl Cache {
    fn inputs(self) -> Result<Inputs> {
        Inputs::pinned(&Options { cache: self.cache, offline: self.offline, ..Options::default() })
    }
}

pub fn run(cluster: &ClusterArgs, command: Command) -> Result<()> {
    if !matches!(command, Command::Unlock { .. }) {
        crate::needs_linux()?;
    }
    match command {
        Command::Keys { folder, also, cache } => {
            Keys::create(&keys::tools(&mut cache.inputs()?)?, &folder, &also)?;
            say!("The keys are in {}. Keep a copy: nothing can make them again.", folder.display());
            say!("Signing needs neither PK.key, KEK.key nor {RECOVERY_KEY}, so those can be kept apart.");
        }
        Command::Rotate { keys, folder, keep_firmware, cache } => {
            Keys::open(&keys)?.rotate(&keys::tools(&mut cache.inputs()?)?, &folder, keep_firmware)?;
            let (new, former) = (folder.display(), keys.display());
            say!("The next keys are in {new}. Keep a copy: nothing can make them again.");
            say!("Hosts take them with a release from `billet trust sign IMAGE --keys {new} --former {former}`.");
        }
        Command::Sign { image, keys, former, out, no_enrol, cache } => {
            let former = former.as_deref().map(Keys::open).transpose()?;
            let (out, keys) = (out.unwrap_or_else(|| image.join("signed")), Keys::open(&keys)?);
            let formats = signing::sign(&mut cache.inputs()?, &image, keys, former, !no_enrol, &out)?;
            for name in formats.iter().map(|format| format.name()).chain(["billet.efi", POLICY_FILE]) {
                say!("{}", out.join(name).display());
            }
        }
        Command::Unlock { keys, despite_faults, yes, target } => {
            let (name, bytes) = io::read(&if keys.is_dir() { keys.join(RECOVERY_KEY) } else { keys })?;
            let seed = keys::read_seed(&name, &bytes)?;
            let (own, reviewed, all) = cluster.with(async |cluster| {
                let review = Review::read(cluster).await?;
                let own = review.addressee(&target.host)?;
                Ok((own.clone(), review.host(&own.name).cloned(), review.entries()))
            })?;
            let newest =
                own.record.as_ref().filter(|_| own.has_host).context("it is not approved; give its Host's name")?;
            // Both are signed by the approved key. The Host may be older than the seal.
            let sealed = [Some(newest), reviewed.as_ref()].into_iter().flatten().find_map(|record| {
                let trust = record.statement.facts.trust.as_ref()?;
                Some((trust.escrow.as_ref()?, trust.tpm.as_ref()?.hash()))
            });
            let (escrow, tpm) = sealed.with_context(|| format!("{} has not told of an encrypted disk", own.name))?;
            let disk = escrow.open(&seed).with_context(|| format!("{name} is not the recovery key of {}", own.name))?;
            let (locked, fingerprint, recipient) = stand_in(&all, tpm).with_context(|| {
                format!("no locked machine has proved the TPM of {}; see `billet host list`", own.name)
            })?;
            let faults = review(&own, locked);
            if !faults.is_empty() && !despite_faults {
                bail!(
                    "it has not passed attestation; mend that, or if you know who has the machine give --despite-faults"
                );
            } else if !yes {
                say!("If you know why its firmware has changed, unlock it with --yes.");
                return Ok(());
            }
            let secret = recipient.seal(&disk).context("the machine has given no usable key")?;
            let host = fingerprint.to_string();
            ops::power::unlock(cluster, Target { host, ..target }, &HostCommand::Unlock { secret })?;
            say!("{} has sealed its disk anew, and will reboot", own.name);
        }
    }
    Ok(())
}

/// The latest of the records that this TPM's machine has announced while it was locked.
fn stand_in(all: &[Entry], tpm: billet_api::trust::Digest) -> Option<(&Entry, Fingerprint, &Recipient)> {
    let proved =
        all.iter().filter(|entry| entry.attestation.as_ref().is_some_and(|one| one.endorsement_key == Some(tpm)));
    let locked = proved.filter_map(|entry| {
        let statement = &entry.record.as_ref()?.statement;
        Some((entry, statement.fingerprint, statement.facts.trust.as_ref()?.unlock_key.as_ref()?))
    });
    locked.max_by_key(|(entry, ..)| entry.last_seen)
}

/// Shows what has changed, and returns the faults.
fn review(own: &Entry, locked: &Entry) -> Vec<String> {
    let (then, now) = (own.attestation.clone().unwrap_or_default(), locked.attestation.clone().unwrap_or_default());
    let mut rows = vec![row("Host", &own.name), row("TPM", format!("{}, as before", text::list(now.endorsement_key)))];
    for (title, entry) in [("Last seen open", own), ("Seen locked", locked)] {
        rows.push(row(title, format!("{}, from {}", crate::show::seen(entry), text::list(entry.source))));
    }
    rows.extend([row("PCR 7 then", text::list(then.pcr7)), row("PCR 7 now", text::list(now.pcr7))]);
    rows.extend(crate::show::attestation_rows(locked));
    rows.retain(|row| !row[1].is_empty());
    table(&rows);
    now.faults
}
