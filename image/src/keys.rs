//! The operator's folder of keys. OpenSSL makes the RSA keys, and sbsign signs programs with one.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::trust::envelope::Recipient;
use billet_api::trust::{AUTHENTICATED, Bytes, Digest, Rotation, SIGNER_FILE, Signer, VARIABLES, own_entry};
use billet_api::{stored, text};
use billet_tpm::measure::{GLOBAL, SECURITY_DATABASE};
use billet_tpm::remote::PolicyKey;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use crate::inputs::{Inputs, Unpacked};
use crate::{read_file, write_file};

pub const RECOVERY_KEY: &str = "recovery.key";
const POLICY_KEY: &str = "policy.key";
const MAX_FURTHER: usize = 15;
/// `EFI_CERT_X509_GUID`, and the GUID that marks an entry as Billet's.
const X509: &[u8; 16] = b"\xa1\x59\xc0\xa5\xe4\x94\xa7\x4a\x87\xb5\xab\x15\x5c\x2b\xf0\x72";
const OWNER: &[u8; 16] = b"\x00\xe7\x11\xb1\x1d\x6c\x0a\x4f\x9d\x52\x7a\x3e\x58\xc4\xd2\xb6";
/// `EFI_CERT_TYPE_PKCS7_GUID`.
const PKCS7: &[u8; 16] = b"\x9d\xd2\xaf\x4a\xdf\x68\xee\x49\x8a\xa9\x34\x7d\x37\x56\x65\xa7";
/// An `EFI_TIME` of 1 January 2026. Firmware takes a change only with a later one.
const TIME: [u8; 16] = [0xea, 0x07, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

#[derive(Serialize, Deserialize)]
struct SeedFile {
    version: u32,
    seed: Digest,
}

pub struct Keys {
    folder: PathBuf,
    pub signer: Signer,
    pub policy: PolicyKey,
    /// Each of [`VARIABLES`], by the name of its file.
    pub variables: Vec<(String, Vec<u8>)>,
}

pub fn tools(inputs: &mut Inputs) -> Result<Unpacked> {
    inputs.own_tools(&["openssl", "sbsigntool"])
}

pub fn read_seed(name: &str, bytes: &[u8]) -> Result<Digest> {
    let cause = "this is not a file that `billet trust keys` wrote, or it is damaged";
    Ok(stored::read_secret::<SeedFile>(name, bytes, cause)?.seed)
}

/// Reads what a tool has written. On a full disk, OpenSSL leaves an empty file and reports success.
fn read_output(path: &str) -> Result<Vec<u8>> {
    let bytes = read_file(Path::new(path))?;
    ensure!(!bytes.is_empty(), "nothing was written to {path}; is the disk full?");
    Ok(bytes)
}

/// An `EFI_SIGNATURE_LIST` of one certificate (UEFI 32.4.1).
fn signature_list(der: &[u8]) -> Result<Vec<u8>> {
    let entry = u32::try_from(der.len() + OWNER.len())?;
    Ok([X509, &(entry + 28).to_le_bytes()[..], &[0; 4], &entry.to_le_bytes(), OWNER, der].concat())
}

/// A variable's value behind its `EFI_VARIABLE_AUTHENTICATION_2` (UEFI 8.2.6). `sign` gives PKCS #7 in DER.
fn authenticated(
    name: &str,
    value: &[u8],
    time: [u8; 16],
    sign: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let wide: Vec<u8> = name.bytes().flat_map(|byte| [byte, 0]).collect();
    let vendor = if name == "db" { SECURITY_DATABASE } else { GLOBAL };
    let signed = sign(&[&wide[..], vendor, &AUTHENTICATED, &time, value].concat())?;
    // Firmware wants the SignedData without the ContentInfo around it.
    let inner =
        signed.get(19..).filter(|inner| inner.starts_with(&[0x30, 0x82])).context("OpenSSL's signature is odd")?;
    let (length, revision_and_type) = (u32::try_from(inner.len() + 24)?, [0, 2, 0xf1, 0x0e]);
    Ok([&time[..], &length.to_le_bytes(), &revision_and_type, PKCS7, inner, value].concat())
}

/// The value behind the head that [`authenticated`] gives it.
fn value_of(update: &[u8]) -> Option<&[u8]> {
    let length = u32::from_le_bytes(*update.get(16..)?.first_chunk()?);
    update.get(16 + usize::try_from(length).ok()?..)
}

/// What sorts as the `EFI_TIME` does that begins these bytes.
fn order(time: &[u8]) -> Vec<u8> {
    [&[time[1], time[0]][..], &time[2..7]].concat()
}

/// The present as an `EFI_TIME`, if that is later than the time of this `update`.
fn time_after(update: &[u8]) -> Result<[u8; 16]> {
    let stamp = text::timestamp(std::time::UNIX_EPOCH.elapsed()?.as_secs());
    let numbers: Vec<u16> = stamp.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect();
    let mut time = [0; 16];
    time[..2].copy_from_slice(&numbers[0].to_le_bytes());
    for (byte, number) in time[2..].iter_mut().zip(&numbers[1..]) {
        *byte = u8::try_from(*number)?;
    }
    ensure!(order(&time) > order(update), "this machine's clock, at {stamp}, is not past the time of the former keys");
    Ok(time)
}

/// A folder of keys in the making. It is there whole or not at all.
struct Draft<'a> {
    tools: &'a Unpacked,
    scratch: billet_files::Scratch,
    target: PathBuf,
}

impl<'a> Draft<'a> {
    fn begin(tools: &'a Unpacked, folder: &Path) -> Result<Self> {
        let is_free = fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
        ensure!(is_free, "{} is there already; keys are never overwritten", folder.display());
        let target = std::path::absolute(folder)?;
        let scratch = crate::scratch_in(target.parent().context("it needs a name")?)?;
        fs::DirBuilder::new().mode(0o700).create(scratch.path().join("keys"))?;
        Ok(Self { tools, scratch, target })
    }

    /// A file that does not stay.
    fn work(&self, name: &str) -> String {
        self.scratch.path().join(name).display().to_string()
    }

    fn path(&self, name: &str) -> String {
        self.work(&format!("keys/{name}"))
    }

    fn der(&self, certificate: &str) -> Result<Vec<u8>> {
        let arguments = ["x509", "-in", certificate, "-outform", "DER", "-out", &self.work("der")];
        let converted = self.tools.run("openssl", "openssl", &arguments);
        converted.map_err(|_| anyhow!("{certificate}: not a certificate, in PEM or DER"))?;
        read_output(&self.work("der"))
    }

    /// Returns the certificate in DER.
    fn rsa_key(&self, name: &str, subject: &str) -> Result<Vec<u8>> {
        let [key, certificate] = ["key", "crt"].map(|end| self.path(&format!("{name}.{end}")));
        // Firmware takes only RSA-2048 for certain, and has no clock that it trusts.
        let kind = ["req", "-config", "/dev/null", "-x509", "-newkey", "rsa:2048", "-noenc", "-days", "36500"];
        let own = ["-subj", &format!("/CN=Billet {subject}"), "-keyout", &key, "-out", &certificate];
        self.tools.run("openssl", "openssl", &[&kind[..], &own].concat())?;
        read_output(&key).and(read_output(&certificate))?;
        self.der(&certificate)
    }

    /// Writes `NAME.auth`, signed `by` that key.
    fn authorise(&self, name: &str, value: &[u8], by: &str, time: [u8; 16]) -> Result<()> {
        let [key, certificate] = ["key", "crt"].map(|end| self.path(&format!("{by}.{end}")));
        let (content, signed) = (self.work("content"), self.work("signed"));
        let sign = |bytes: &[u8]| {
            fs::write(&content, bytes)?;
            let kind = ["smime", "-sign", "-binary", "-noattr", "-md", "sha256", "-outform", "DER"];
            let files = ["-signer", &certificate, "-inkey", &key, "-in", &content, "-out", &signed];
            self.tools.run("openssl", "openssl", &[kind, files].concat())?;
            read_output(&signed)
        };
        Ok(fs::write(self.path(&format!("{name}.auth")), authenticated(name, value, time, sign)?)?)
    }

    fn seed(&self, name: &str) -> Result<Digest> {
        let mut seed = Digest::default();
        getrandom::fill(&mut seed.0)?;
        write_file(self.path(name).as_ref(), &serde_json::to_vec(&SeedFile { version: 1, seed })?, 0o600)?;
        Ok(seed)
    }

    fn finish(self, authorities: Vec<Digest>, recovery_key: Recipient) -> Result<()> {
        let policy_key = PolicyKey::from_seed(&self.seed(POLICY_KEY)?)?.point();
        let (signer, draft) = (Signer { version: 1, authorities, policy_key, recovery_key }, self.work("keys"));
        write_file(self.path(SIGNER_FILE).as_ref(), &serde_json::to_vec_pretty(&signer)?, 0o644)?;
        fs::read_dir(&draft)?.try_for_each(|entry| File::open(entry?.path())?.sync_all())?;
        File::open(&draft)?.sync_all()?;
        fs::rename(draft, &self.target).with_context(|| format!("cannot create {}", self.target.display()))?;
        Ok(File::open(self.target.with_file_name(""))?.sync_all()?)
    }
}

impl Keys {
    /// The firmware is to trust the `further` certificates too.
    pub fn create(tools: &Unpacked, folder: &Path, further: &[PathBuf]) -> Result<()> {
        ensure!(further.len() <= MAX_FURTHER, "the limit is {MAX_FURTHER} further certificates");
        let draft = Draft::begin(tools, folder)?;
        let further = further.iter().map(|file| read_file(file).and_then(|_| draft.der(&file.to_string_lossy())));
        let further = further.collect::<Result<Vec<Vec<u8>>>>()?;
        for name in ["PK", "KEK"] {
            draft.authorise(name, &signature_list(&draft.rsa_key(name, name)?)?, "PK", TIME)?;
        }
        let all = [vec![draft.rsa_key("db", "db")?], further].concat();
        let lists = all.iter().map(|der| signature_list(der)).collect::<Result<Vec<_>>>()?;
        draft.authorise("db", &lists.concat(), "KEK", TIME)?;
        let recovery_key = Recipient::of(&draft.seed(RECOVERY_KEY)?);
        draft.finish(all.iter().map(|der| Digest::of(&[der])).collect(), recovery_key)
    }

    /// Makes a folder like this one with a new policy key, and unless the firmware's are `kept`, a new key in `db`.
    pub fn rotate(&self, tools: &Unpacked, folder: &Path, kept: bool) -> Result<()> {
        let (draft, mut authorities) = (Draft::begin(tools, folder)?, self.signer.authorities.clone());
        let files = VARIABLES.into_iter().flat_map(|name| ["key", "crt", "auth"].map(|end| format!("{name}.{end}")));
        for name in files.chain([RECOVERY_KEY.into()]).filter(|name| kept || !name.starts_with("db.")) {
            let from = self.folder.join(&name);
            if from.exists() {
                fs::copy(&from, draft.path(&name)).with_context(|| format!("cannot copy {}", from.display()))?;
            } else {
                ensure!(kept || !name.starts_with("KEK."), "{} is missing; it signs the new db", from.display());
            }
        }
        if !kept {
            let (update, former) = self.db()?;
            let time = time_after(update)?;
            // OpenSSL and firmware look a signer up by its name, so the two must differ.
            let own = draft.rsa_key("db", &format!("db {:.8}", Digest::of(&[update]).to_string()))?;
            let further = &former[28 + own_entry(former).context("db.auth is damaged")?.len()..];
            draft.authorise("db", &[&signature_list(&own)?, further].concat(), "KEK", time)?;
            authorities[0] = Digest::of(&[&own]);
        }
        draft.finish(authorities, self.signer.recovery_key.clone())
    }

    /// `db.auth`, and the value in it.
    fn db(&self) -> Result<(&[u8], &[u8])> {
        let update = &self.variables[0].1;
        Ok((update, value_of(update).with_context(|| format!("{}/db.auth is damaged", self.folder.display()))?))
    }

    pub(crate) fn rotation_from(&self, former: &Self) -> Result<Rotation> {
        let (own, other) = (self.folder.display(), former.folder.display());
        ensure!(self.signer != former.signer, "{own} and {other} have the same keys");
        let is_kin = self.variables[1..] == former.variables[1..];
        ensure!(is_kin, "{own} was not made from {other} by `billet trust rotate`");
        let ((update, db), (earlier, former_db)) = (self.db()?, former.db()?);
        ensure!(order(update) >= order(earlier), "the keys in {other} are newer than those in {own}");
        Ok(Rotation {
            version: stored::VERSION,
            former: former.signer.clone(),
            former_db: Bytes(former_db.into()),
            db: Bytes(db.into()),
            update: Bytes(update.into()),
        })
    }

    /// It needs neither the recovery key nor those of PK and KEK.
    pub fn open(folder: &Path) -> Result<Self> {
        let read =
            |name: &str| read_file(&folder.join(name)).map(|bytes| (folder.join(name).display().to_string(), bytes));
        let (name, bytes) = read(SIGNER_FILE).context("this is no folder that `billet trust keys` has made")?;
        let signer: Signer = stored::read(&name, &bytes)?;
        let (name, bytes) = read(POLICY_KEY)?;
        let policy = PolicyKey::from_seed(&read_seed(&name, &bytes)?)?;
        ensure!(policy.point() == signer.policy_key, "{name}: seed: this is not the key that {SIGNER_FILE} names");
        let variables =
            VARIABLES.map(|name| format!("{name}.auth")).map(|name| read(&name).map(|(_, bytes)| (name, bytes)));
        let variables: Vec<(String, Vec<u8>)> = variables.into_iter().collect::<Result<_>>()?;
        let (name, bytes) = read("db.crt")?;
        let certificate = CertificateDer::from_pem_slice(billet_api::input::decode(&name, &bytes)?.as_bytes()).ok();
        let is_own = certificate.is_some_and(|der| signer.authorities.first() == Some(&Digest::of(&[&der])));
        ensure!(is_own, "{name}: this is not the certificate that {SIGNER_FILE} names");
        Ok(Self { folder: folder.into(), signer, policy, variables })
    }

    /// Gives a UEFI program its Authenticode signature.
    pub fn sign(&self, tools: &Unpacked, program: &[u8]) -> Result<Vec<u8>> {
        let scratch = crate::scratch_in(&std::env::temp_dir())?;
        let paths = [
            self.folder.join("db.key"),
            self.folder.join("db.crt"),
            scratch.path().join("out"),
            scratch.path().join("in"),
        ];
        let [key, certificate, signed, plain] = paths.map(|path| path.display().to_string());
        fs::write(&plain, program)?;
        let arguments = ["--key", &key, "--cert", &certificate, "--output", &signed, &plain];
        tools.run("sbsigntool", "sbsign", &arguments).with_context(|| format!("cannot sign with {key}"))?;
        read_output(&signed)
    }
}
