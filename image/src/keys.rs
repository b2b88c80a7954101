//! The operator's folder of keys. OpenSSL makes the RSA keys, and sbsign signs programs with one.

use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use billet_api::stored;
use billet_api::trust::envelope::Recipient;
use billet_api::trust::{AUTHENTICATED, Digest, SIGNER_FILE, Signer, VARIABLES};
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
    inputs.tools(&[inputs.named("lib"), vec!["openssl".into(), "sbsigntool".into()]].concat())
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
fn authenticated(name: &str, value: &[u8], sign: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let wide: Vec<u8> = name.bytes().flat_map(|byte| [byte, 0]).collect();
    let vendor = if name == "db" { SECURITY_DATABASE } else { GLOBAL };
    let signed = sign(&[&wide[..], vendor, &AUTHENTICATED, &TIME, value].concat())?;
    // Firmware wants the SignedData without the ContentInfo around it.
    let inner =
        signed.get(19..).filter(|inner| inner.starts_with(&[0x30, 0x82])).context("OpenSSL's signature is odd")?;
    let (length, revision_and_type) = (u32::try_from(inner.len() + 24)?, [0, 2, 0xf1, 0x0e]);
    Ok([&TIME[..], &length.to_le_bytes(), &revision_and_type, PKCS7, inner, value].concat())
}

impl Keys {
    /// Makes the folder whole or not at all. The firmware is to trust the `further` certificates too.
    pub fn create(tools: &Unpacked, folder: &Path, further: &[PathBuf]) -> Result<()> {
        let is_free = fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
        ensure!(is_free, "{} is there already; keys are never overwritten", folder.display());
        ensure!(further.len() <= MAX_FURTHER, "the limit is {MAX_FURTHER} further certificates");
        let above = std::path::absolute(folder)?.parent().context("it needs a name")?.to_owned();
        let scratch = crate::scratch_in(&above)?;
        let draft = scratch.path().join("keys");
        fs::DirBuilder::new().mode(0o700).create(&draft)?;
        let (work, path) = (
            |name: &str| scratch.path().join(name).display().to_string(),
            |name: String| draft.join(name).display().to_string(),
        );
        let der = |certificate: &str| {
            let arguments = ["x509", "-in", certificate, "-outform", "DER", "-out", &work("der")];
            let converted = tools.run("openssl", "openssl", &arguments);
            converted.map_err(|_| anyhow!("{certificate}: not a certificate, in PEM or DER"))?;
            read_output(&work("der"))
        };
        let further = further.iter().map(|file| read_file(file).and_then(|_| der(&file.to_string_lossy())));
        let (further, mut authorities) = (further.collect::<Result<Vec<Vec<u8>>>>()?, Vec::new());
        for (name, by) in [("PK", "PK"), ("KEK", "PK"), ("db", "KEK")] {
            let [key, certificate, auth] = ["key", "crt", "auth"].map(|end| path(format!("{name}.{end}")));
            let subject = format!("/CN=Billet {name}");
            // Firmware takes only RSA-2048 for certain, and has no clock that it trusts.
            let kind = ["req", "-config", "/dev/null", "-x509", "-newkey", "rsa:2048", "-noenc", "-days", "36500"];
            tools.run(
                "openssl",
                "openssl",
                &[&kind[..], &["-subj", &subject, "-keyout", &key, "-out", &certificate]].concat(),
            )?;
            read_output(&key)?;
            read_output(&certificate)?;
            let mut all = vec![der(&certificate)?];
            if name == "db" {
                all.extend(further.iter().cloned());
                authorities = all.iter().map(|der| Digest::of(&[der])).collect();
            }
            let list = all.iter().map(|der| signature_list(der)).collect::<Result<Vec<_>>>()?.concat();
            let [key, certificate] = ["key", "crt"].map(|end| path(format!("{by}.{end}")));
            let sign = |content: &[u8]| {
                fs::write(work("content"), content)?;
                let kind = ["smime", "-sign", "-binary", "-noattr", "-md", "sha256", "-outform", "DER"];
                let files = ["-signer", &certificate, "-inkey", &key, "-in", &work("content"), "-out", &work("signed")];
                tools.run("openssl", "openssl", &[kind, files].concat())?;
                read_output(&work("signed"))
            };
            fs::write(auth, authenticated(name, &list, sign)?)?;
        }
        let seed = |name: &str| {
            let mut seed = Digest::default();
            getrandom::fill(&mut seed.0)?;
            write_file(&draft.join(name), &serde_json::to_vec(&SeedFile { version: 1, seed })?, 0o600).map(|()| seed)
        };
        let (policy_key, recovery_key) =
            (PolicyKey::from_seed(&seed(POLICY_KEY)?)?.point(), Recipient::of(&seed(RECOVERY_KEY)?));
        let signer = Signer { version: 1, authorities, policy_key, recovery_key };
        write_file(&draft.join(SIGNER_FILE), &serde_json::to_vec_pretty(&signer)?, 0o644)?;
        fs::read_dir(&draft)?.try_for_each(|entry| File::open(entry?.path())?.sync_all())?;
        File::open(&draft)?.sync_all()?;
        fs::rename(draft, folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(File::open(above)?.sync_all()?)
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
