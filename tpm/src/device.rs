//! Commands to a TPM. Each method is for a connection of its own to the kernel's resource manager, which flushes
//! whatever a failure leaves loaded.

use std::fmt;
use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use billet_api::trust::{Approval, Bytes, Challenge, Digest, Evidence, Measurements};

use crate::codec::{ECDSA, EMPTY, NULL, Reader, SHA256, selection, sized};
use crate::{measure, objects};

const OWNER: u32 = 0x4000_0001;
const NO_HANDLE: u32 = 0x4000_0007;
const PASSWORD: u32 = 0x4000_0009;
const ENDORSEMENT: u32 = 0x4000_000b;
/// Where makers and other systems keep the endorsement key and its certificate.
const KEPT_KEY: u32 = 0x8101_0001;
const CERTIFICATE: u32 = 0x01c0_0002;
const MAX_CERTIFICATE: u16 = 4096;
/// YIELDED, TESTING and RETRY.
const BUSY: [u32; 3] = [0x908, 0x90a, 0x922];
const PCR_CHANGED: u32 = 0x128;
/// For a secret. Only a new measurement spoils one, and an initramfs has far fewer modules than this.
const MAX_ATTEMPTS: u32 = 1000;

/// A measurement into any PCR voids every session that has checked one. Under Secure Boot the kernel makes one for each
/// module that it loads.
#[derive(Debug)]
struct PcrChanged;

impl fmt::Display for PcrChanged {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a PCR has changed meanwhile")
    }
}

#[derive(Debug, Clone, Copy)]
enum Command {
    EvictControl = 0x120,
    CreatePrimary = 0x131,
    PcrEvent = 0x13c,
    ActivateCredential = 0x147,
    NvRead = 0x14e,
    PolicySecret = 0x151,
    Hmac = 0x155,
    Quote = 0x158,
    FlushContext = 0x165,
    LoadExternal = 0x167,
    NvReadPublic = 0x169,
    PolicyAuthorize = 0x16a,
    PolicyOr = 0x171,
    ReadPublic = 0x173,
    StartAuthSession = 0x176,
    VerifySignature = 0x177,
    PcrRead = 0x17e,
    PolicyPcr = 0x17f,
    PolicyRestart = 0x180,
    PolicyGetDigest = 0x189,
}

pub struct Tpm<T>(pub T);

impl<T: Read + Write> Tpm<T> {
    /// Returns the handle, for a command that gives one, and the parameters. Every password is the empty one.
    fn call(&mut self, command: Command, handles: &[u32], sessions: &[u32], parts: &[&[u8]]) -> Result<(u32, Vec<u8>)> {
        let mut body: Vec<u8> = handles.iter().flat_map(|handle| handle.to_be_bytes()).collect();
        if !sessions.is_empty() {
            body.extend(u32::try_from(9 * sessions.len())?.to_be_bytes());
            body.extend(
                sessions.iter().flat_map(|session| [&session.to_be_bytes()[..], &EMPTY, &[1], &EMPTY].concat()),
            );
        }
        body.extend(parts.concat());
        let (tag, size) = ([0x80, if sessions.is_empty() { 1 } else { 2 }], u32::try_from(body.len() + 10)?);
        let request = [&tag[..], &size.to_be_bytes(), &(command as u32).to_be_bytes(), &body].concat();
        let mut buffer = [0; 4096];
        for _ in 0..100 {
            let length = self.0.write_all(&request).and_then(|()| self.0.read(&mut buffer));
            let mut answer = Reader(&buffer[..length.context("the TPM does not answer")?]);
            let code = u32::from_be_bytes(answer.take(6).and_then(|_| answer.array())?);
            if BUSY.contains(&code) {
                std::thread::sleep(Duration::from_millis(50));
                continue;
            }
            ensure!(code != PCR_CHANGED, PcrChanged);
            // BAD_AUTH, for whichever session.
            let hint =
                if code & 0xff == 0xa2 { "; it has a password, so clear it in the firmware's setup" } else { "" };
            ensure!(code == 0, "the TPM refuses {command:?} with {code:#x}{hint}");
            let has_handle =
                matches!(command, Command::CreatePrimary | Command::LoadExternal | Command::StartAuthSession);
            let handle = if has_handle { u32::from_be_bytes(answer.array()?) } else { 0 };
            answer.take(if sessions.is_empty() { 0 } else { 4 })?;
            return Ok((handle, answer.0.into()));
        }
        bail!("the TPM stays busy")
    }

    fn flush(&mut self, handles: &[u32]) -> Result<()> {
        handles.iter().try_for_each(|one| self.call(Command::FlushContext, &[], &[], &[&one.to_be_bytes()]).map(drop))
    }

    /// Returns its handle and its public area.
    fn primary(&mut self, hierarchy: u32, template: &[u8]) -> Result<(u32, Vec<u8>)> {
        let parts: [&[u8]; 4] = [&sized(&[0; 4]), &sized(template), &EMPTY, &[0; 4]];
        let (handle, answer) = self.call(Command::CreatePrimary, &[hierarchy], &[PASSWORD], &parts)?;
        Ok((handle, Reader(&answer).sized()?.into()))
    }

    /// Its nonce guards nothing, because no password is proved in it.
    fn policy_session(&mut self) -> Result<u32> {
        let parts: [&[u8]; 5] = [&sized(&[0; 16]), &EMPTY, &[1], &NULL, &SHA256];
        Ok(self.call(Command::StartAuthSession, &[NO_HANDLE; 2], &[], &parts)?.0)
    }

    /// In every bank.
    pub fn extend(&mut self, pcr: u8, event: impl AsRef<[u8]>) -> Result<()> {
        self.call(Command::PcrEvent, &[pcr.into()], &[PASSWORD], &[&sized(event.as_ref())]).map(drop)
    }

    pub fn read(&mut self, pcr: u8) -> Result<Digest> {
        let (_, answer) = self.call(Command::PcrRead, &[], &[], &[&selection(&[pcr])])?;
        // After a counter, the selection, a count and a size.
        let value = answer.get(20..).and_then(|value| value.try_into().ok());
        value.map(Digest).context("the TPM has no SHA-256 bank; switch it on in the firmware's setup")
    }

    /// A secret that this TPM gives only while PCR 7 is as it is now. With a `signer`, that key must also have approved
    /// what is in PCR 11 and 12, and the secret is the same under each of its approvals.
    pub fn secret(&mut self, signer: Option<(&Bytes, &Approval)>) -> Result<Digest> {
        self.secret_under(signer, None)
    }

    /// Another secret, which is the same whether PCR 7 is as it is now or has the `other` value.
    pub fn bridge(&mut self, signer: (&Bytes, &Approval), other: Digest) -> Result<Digest> {
        self.secret_under(Some(signer), Some(other))
    }

    fn secret_under(&mut self, signer: Option<(&Bytes, &Approval)>, other: Option<Digest>) -> Result<Digest> {
        let own = self.read(7)?;
        let either = other.map(|other| if own.0 < other.0 { [own, other] } else { [other, own] });
        let approved = signer.map(|(key, approval)| self.verify(key, approval)).transpose()?;
        // The key is slow to make, so it is kept from one attempt to the next.
        let (session, mut key) = (self.policy_session()?, None);
        for _ in 0..MAX_ATTEMPTS {
            match self.satisfy(session, approved.as_deref(), either).and_then(|()| self.hmac(session, &mut key)) {
                Err(error) if error.is::<PcrChanged>() => self.call(Command::PolicyRestart, &[session], &[], &[])?,
                Err(error) => return Err(error),
                Ok(secret) => return self.flush(&[key.as_slice(), &[session]].concat()).map(|()| secret),
            };
        }
        bail!("the TPM's PCRs keep changing")
    }

    /// Returns the parameters of PolicyAuthorize.
    fn verify(&mut self, key: &Bytes, Approval { policy, signature, .. }: &Approval) -> Result<Vec<u8>> {
        let public = objects::with_point(&objects::policy_key(), &key.0)?;
        let (key, _) = self.call(Command::LoadExternal, &[], &[], &[&EMPTY, &sized(&public), &OWNER.to_be_bytes()])?;
        let (r, s) = signature.0.split_at(signature.0.len() / 2);
        let parts: [&[u8]; 5] = [&sized(&Digest::of(&[&policy.0]).0), &ECDSA, &SHA256, &sized(r), &sized(s)];
        let ticket = self.call(Command::VerifySignature, &[key], &[], &parts);
        let (_, ticket) = self.flush(&[key]).and(ticket)?;
        Ok([&sized(&policy.0)[..], &EMPTY, &sized(&objects::name(&public)), &ticket].concat())
    }

    fn satisfy(&mut self, session: u32, approved: Option<&[u8]>, either: Option<[Digest; 2]>) -> Result<()> {
        let bind =
            |tpm: &mut Self, pcrs: &[u8]| tpm.call(Command::PolicyPcr, &[session], &[], &[&EMPTY, &selection(pcrs)]);
        if let Some(approved) = approved {
            bind(self, &measure::SIGNED)?;
            let authorised = self.call(Command::PolicyAuthorize, &[session], &[], &[approved]);
            authorised.context("this boot is not the one that was signed; has anything added kernel arguments?")?;
        }
        let Some(values) = either else { return bind(self, &[7]).map(drop) };
        let (_, so_far) = self.call(Command::PolicyGetDigest, &[session], &[], &[])?;
        let (so_far, code) = (Reader(&so_far).sized()?, (Command::PolicyPcr as u32).to_be_bytes());
        let branch = |pcr7: Digest| sized(&Digest::of(&[so_far, &code, &selection(&[7]), &Digest::of(&[&pcr7.0]).0]).0);
        bind(self, &[7])?;
        self.call(Command::PolicyOr, &[session], &[], &[&2_u32.to_be_bytes(), &values.map(branch).concat()]).map(drop)
    }

    /// With the key for the session's policy, which is made unless `kept` has it.
    fn hmac(&mut self, session: u32, kept: &mut Option<u32>) -> Result<Digest> {
        let key = match *kept {
            Some(key) => key,
            None => {
                let (_, policy) = self.call(Command::PolicyGetDigest, &[session], &[], &[])?;
                *kept.insert(self.primary(OWNER, &objects::sealed_key(Reader(&policy).sized()?))?.0)
            }
        };
        let (_, answer) = self.call(Command::Hmac, &[key], &[session], &[&sized(b"billet v1"), &SHA256])?;
        Ok(Digest(Reader(&answer).sized()?.try_into()?))
    }

    /// Works with the endorsement key's handle and modulus. Making it can take a minute, so it is kept if there is
    /// room.
    fn with_endorsement_key<R>(&mut self, work: impl FnOnce(&mut Self, u32, &[u8]) -> Result<R>) -> Result<R> {
        let head = objects::endorsement_key();
        let modulus = |public: &[u8]| Some(Reader(public.strip_prefix(&head[..])?).sized().ok()?.to_vec());
        let kept = self.call(Command::ReadPublic, &[KEPT_KEY], &[], &[]).ok();
        if let Some(modulus) = kept.and_then(|(_, answer)| modulus(Reader(&answer).sized().ok()?)) {
            return work(self, KEPT_KEY, &modulus);
        }
        let (key, public) = self.primary(ENDORSEMENT, &[&head[..], &sized(&[0; 256])].concat())?;
        let _ = self.call(Command::EvictControl, &[OWNER, key], &[PASSWORD], &[&KEPT_KEY.to_be_bytes()]);
        let outcome = work(self, key, &modulus(&public).context("the TPM has made another kind of key")?)?;
        self.flush(&[key]).map(|()| outcome)
    }

    /// What goes into the record.
    pub fn identify(&mut self) -> Result<billet_api::trust::Tpm> {
        let modulus = self.with_endorsement_key(|_, _, modulus| Ok(modulus.to_vec()))?;
        let Ok((_, about)) = self.call(Command::NvReadPublic, &[CERTIFICATE], &[], &[]) else {
            return Ok(billet_api::trust::Tpm::new(&modulus, None));
        };
        let size =
            Reader(&about).sized()?.last_chunk().map_or(0, |size| u16::from_be_bytes(*size)).min(MAX_CERTIFICATE);
        let mut der = Vec::new();
        for offset in (0..size).step_by(512) {
            let parts: [&[u8]; 2] = [&(size - offset).min(512).to_be_bytes(), &offset.to_be_bytes()];
            let Ok((_, piece)) = self.call(Command::NvRead, &[CERTIFICATE; 2], &[PASSWORD], &parts) else { break };
            der.extend(Reader(&piece).sized()?);
        }
        // Makers pad it.
        let length = der.strip_prefix(&[0x30, 0x82]).and_then(|rest| Reader(rest).sized().ok()).map(<[u8]>::len);
        Ok(billet_api::trust::Tpm::new(&modulus, length.map(|length| der[..length + 4].into())))
    }

    fn load_attestation_key(&mut self) -> Result<(u32, Bytes)> {
        let head = objects::attestation_key();
        let (key, public) = self.primary(ENDORSEMENT, &[&head[..], &EMPTY, &EMPTY].concat())?;
        let mut point = Reader(public.get(head.len()..).unwrap_or_default());
        Ok((key, Bytes([vec![4], point.scalar()?, point.scalar()?].concat())))
    }

    /// It is the same each time.
    pub fn attestation_key(&mut self) -> Result<Bytes> {
        let (key, point) = self.load_attestation_key()?;
        self.flush(&[key]).map(|()| point)
    }

    /// Answers a challenge with a quote for one `connection`. `log` is the firmware's.
    pub fn attest(&mut self, challenge: &Challenge, connection: &Digest, log: &[u8]) -> Result<Evidence> {
        let ((key, _), session) = (self.load_attestation_key()?, self.policy_session()?);
        self.call(Command::PolicySecret, &[ENDORSEMENT, session], &[PASSWORD], &[&EMPTY, &EMPTY, &EMPTY, &[0; 4]])?;
        let parts: [&[u8]; 2] = [&sized(&challenge.credential.0), &sized(&challenge.seed.0)];
        let (_, secret) = self.with_endorsement_key(|tpm, endorsement, _| {
            tpm.call(Command::ActivateCredential, &[key, endorsement], &[PASSWORD, session], &parts)
        })?;
        let nonce = measure::nonce(Reader(&secret).sized()?, connection);
        let parts: [&[u8]; 3] = [&sized(&nonce.0), &NULL, &selection(&measure::QUOTED)];
        let (_, answer) = self.call(Command::Quote, &[key], &[PASSWORD], &parts)?;
        self.flush(&[key, session])?;
        let mut answer = Reader(&answer);
        let (quote, _scheme) = (Bytes(answer.sized()?.into()), answer.take(4)?);
        let signature = Bytes([answer.scalar()?, answer.scalar()?].concat());
        // The server says what a missing log means.
        let (settings, verifications) = measure::read_log(log).unwrap_or_default();
        let (pcr7, pcr11, pcr12) = (self.read(7)?, self.read(11)?, self.read(12)?);
        Ok(Evidence { quote, signature, boot: Measurements { settings, verifications, pcr7, pcr11, pcr12 } })
    }
}
