//! The commands against swtpm, and their results against tpm2-tools.

use std::fs;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use billet_api::trust::{Bytes, Challenge, Digest};
use billet_tpm::remote::{self, PolicyKey};
use billet_tpm::{Tpm, measure};
use tempfile::TempDir;

/// A TPM with no resource manager, which takes one client at a time.
struct Emulator {
    folder: TempDir,
    process: Option<Child>,
}

impl Emulator {
    fn new() -> Self {
        let mut emulator = Self { folder: tempfile::tempdir().unwrap(), process: None };
        emulator.reboot();
        emulator
    }

    fn stop(&mut self) {
        self.process.take().map(|mut process| process.kill().and_then(|()| process.wait()));
    }

    fn reboot(&mut self) {
        self.stop();
        let line = "socket --tpm2 --tpmstate dir=. --server type=unixio,path=tpm --ctrl type=unixio,path=tpm.ctrl \
                    --flags not-need-init,startup-clear";
        let process =
            Command::new("swtpm").args(line.split(' ')).current_dir(&self.folder).stderr(Stdio::null()).spawn();
        self.process = Some(process.expect("install the package swtpm"));
        self.tpm();
    }

    fn tpm(&self) -> Tpm<UnixStream> {
        let connect = |_| {
            std::thread::sleep(Duration::from_millis(10));
            UnixStream::connect(self.folder.path().join("tpm")).ok()
        };
        let stream = (0..3000).find_map(connect).expect("swtpm does not listen");
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Tpm(stream)
    }

    fn tool(&self, line: &str) -> Result<String, String> {
        let mut command = Command::new(format!("tpm2_{}", line.split(' ').next().unwrap()));
        command.args(line.split(' ').skip(1)).env("TPM2TOOLS_TCTI", "swtpm:path=tpm").current_dir(&self.folder);
        let output = command.output().expect("install the package tpm2-tools");
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).to_lowercase();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    fn write(&self, name: &str, parts: &[&[u8]]) {
        fs::write(self.folder.path().join(name), parts.concat()).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.path().join(name)).unwrap()
    }

    /// As after firmware with these `settings`, and a kernel image that is this one section.
    fn boot(&mut self, settings: &str, kernel: &str) -> Digest {
        self.reboot();
        [(7, settings), (11, ".linux\0"), (11, kernel)]
            .iter()
            .for_each(|(pcr, event)| self.tpm().extend(*pcr, event).unwrap());
        measure::kernel_image(|name| (name == ".linux").then_some(kernel.as_bytes()))
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.stop();
    }
}

#[test]
fn a_secret_outlasts_signed_updates_and_nothing_else() {
    let [own, other] = [1, 2].map(|n| PolicyKey::from_seed(&Digest([n; 32])).unwrap());
    let ask = |machine: &Emulator, key: &PolicyKey, pcr11| {
        machine.tpm().secret(Some((&key.point(), &key.approve(pcr11)))).ok()
    };
    let mut machine = Emulator::new();
    let first = machine.boot("settings", "1.0.0");
    let secret = ask(&machine, &own, first).unwrap();
    assert!(machine.tool("pcrread sha256:11").unwrap().contains(&first.to_string()));
    machine.tool("createpolicy --policy-pcr -l sha256:11,12 -L policy").unwrap();
    assert_eq!(machine.read("policy"), own.approve(first).policy.0);

    let next = machine.boot("settings", "1.1.0");
    assert_eq!(ask(&machine, &own, next), Some(secret));
    assert_ne!(ask(&machine, &other, next).unwrap(), secret);
    assert_ne!(machine.tpm().secret(None).unwrap(), secret);
    assert!(machine.tpm().secret(Some((&own.point(), &other.approve(next)))).is_err());
    for (pcr, event) in [(11, measure::LEAVE_INITRD), (12, "rdinit=/bin/sh")] {
        machine.boot("settings", "1.1.0");
        machine.tpm().extend(pcr, event).unwrap();
        assert_eq!(ask(&machine, &own, next), None);
    }
    machine.boot("settings", "altered");
    assert_eq!(ask(&machine, &own, next), None);
    machine.boot("other settings", "1.1.0");
    assert_ne!(ask(&machine, &own, next).unwrap(), secret);
    let mut stranger = Emulator::new();
    stranger.boot("settings", "1.1.0");
    assert_ne!(ask(&stranger, &own, next).unwrap(), secret);
}

#[test]
fn a_bridge_has_one_secret_under_its_two_settings_and_under_no_third() {
    let (key, mut machine) = (PolicyKey::from_seed(&Digest([1; 32])).unwrap(), Emulator::new());
    let mut ask = |settings: &str, other: &str| {
        let approval = key.approve(machine.boot(settings, "1.0.0"));
        machine.tpm().bridge((&key.point(), &approval), measure::after(Digest::default(), other)).unwrap()
    };
    let secret = ask("old", "new");
    assert_eq!(ask("new", "old"), secret);
    assert!(ask("off", "old") != secret && ask("off", "new") != secret);
}

/// A connection on which the kernel measures a module before each command whose number is `during`.
struct Shared {
    tpm: Tpm<UnixStream>,
    sent: u32,
    during: Range<u32>,
}

impl Read for Shared {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.tpm.0.read(buffer)
    }
}

impl Write for Shared {
    fn write(&mut self, command: &[u8]) -> io::Result<usize> {
        if self.during.contains(&self.sent) {
            self.tpm.extend(10, "a module").unwrap();
        }
        self.sent += 1;
        self.tpm.0.write_all(command).map(|()| command.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_secret_is_the_same_while_the_kernel_measures_modules() {
    let (mut machine, key) = (Emulator::new(), PolicyKey::from_seed(&Digest([1; 32])).unwrap());
    let (point, approval) = (key.point(), key.approve(machine.boot("settings", "1.0.0")));
    let ask = |signer, during| Tpm(Shared { tpm: machine.tpm(), sent: 0, during }).secret(signer);
    for signer in [Some((&point, &approval)), None] {
        let secret = ask(signer, 0..0).unwrap();
        for during in (0..14).flat_map(|first| [first..first + 1, first..first + 30]) {
            assert_eq!(ask(signer, during.clone()).unwrap(), secret, "{during:?}");
        }
    }
    assert_eq!(ask(None, 0..u32::MAX).unwrap_err().to_string(), "the TPM's PCRs keep changing");
}

#[test]
fn a_quote_holds_for_one_tpm_one_challenge_and_one_connection() {
    let (mut machine, connection) = (Emulator::new(), Digest([5; 32]));
    machine.boot("settings", "1.0.0");
    machine.tool("createek -c ek.ctx -G rsa -u ek.der -f der").and_then(|_| machine.tool("flushcontext -t")).unwrap();
    let tpm = machine.tpm().identify().unwrap();
    let key = machine.tpm().attestation_key().unwrap();
    assert_eq!((&tpm.endorsement_key.0, &tpm.certificate), (&machine.read("ek.der"), &None));

    let (challenge, expectation) = remote::challenge(&tpm, &key).unwrap();
    let evidence = machine.tpm().attest(&challenge, &connection, &[]).unwrap();
    let spki = data_encoding::HEXLOWER.decode(b"3059301306072a8648ce3d020106082a8648ce3d030107034200").unwrap();
    let base64 = Bytes([spki, key.0.clone()].concat()).to_string();
    machine.write("ak.pem", &[b"-----BEGIN PUBLIC KEY-----\n", base64.as_bytes(), b"\n-----END PUBLIC KEY-----\n"]);
    let (r, s) = evidence.signature.0.split_at(32);
    machine.write("signature", &[&[0, 0x18, 0, 0x0b, 0, 32], r, &[0, 32], s]);
    machine.write("quote", &[&evidence.quote.0]);
    machine.write("pcrs", &[&evidence.boot.pcr7.0, &evidence.boot.pcr11.0, &evidence.boot.pcr12.0]);
    let check = |nonce: Digest| {
        machine
            .tool(&format!("checkquote -u ak.pem -m quote -s signature -f pcrs -l sha256:7,11,12 -g sha256 -q {nonce}"))
    };
    check(measure::nonce(&expectation.secret, &connection)).unwrap();
    check(connection).unwrap_err();
    expectation.check(&evidence, &connection).unwrap();

    let refusal = |expectation: remote::Expectation, evidence, connection| {
        expectation.check(evidence, connection).unwrap_err().to_string()
    };
    let answer = || {
        let (challenge, expectation) = remote::challenge(&tpm, &key).unwrap();
        (expectation, machine.tpm().attest(&challenge, &connection, &[]).unwrap())
    };
    assert!(refusal(answer().0, &evidence, &connection).contains("another challenge"));
    let (expectation, relayed) = answer();
    assert!(refusal(expectation, &relayed, &Digest([6; 32])).contains("another connection"));
    let (expectation, mut flattered) = answer();
    flattered.boot.pcr11.0[0] ^= 1;
    assert!(refusal(expectation, &flattered, &connection).contains("other PCR values"));
    let (expectation, mut forged) = answer();
    *forged.quote.0.last_mut().unwrap() ^= 1;
    assert!(refusal(expectation, &forged, &connection).contains("not signed"));

    // Neither another TPM, nor this one for a key that is not in it, reads the challenge.
    let outside = PolicyKey::from_seed(&connection).unwrap().point();
    let stranger = Emulator::new();
    let theirs = stranger.tpm().attestation_key().unwrap();
    for (asked, key) in [(&stranger, &theirs), (&machine, &outside)] {
        let challenge: Challenge = remote::challenge(&tpm, key).unwrap().0;
        assert!(
            asked.tpm().attest(&challenge, &connection, &[]).unwrap_err().to_string().contains("ActivateCredential")
        );
    }
}

/// Another template or policy would lock every host out of its disk.
#[test]
fn a_tpm_of_version_1_gives_the_same_secrets() {
    let (mut machine, key) = (Emulator::new(), PolicyKey::from_seed(&Digest([1; 32])).unwrap());
    machine.stop();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/v1/trust/swtpm-state");
    machine.write("tpm2-00.permall", &[&fs::read(fixture).unwrap()]);
    let pcr11 = machine.boot("settings", "1.0.0");
    let (point, approval) = (key.point(), key.approve(pcr11));
    let secrets = [Some((&point, &approval)), None].map(|signer| machine.tpm().secret(signer).unwrap().to_string());
    assert_eq!(
        secrets,
        [
            "17afbe2608042088bea18d63087d395fe6e342db3d681c359f8d9f6168b27450",
            "8a5a57ec7c3ce9778302cf3bccce5b58b7e5bcf9f5f6c54003ff632da3c6b420"
        ]
    );
}
