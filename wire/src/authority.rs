//! TLS with the cluster's own servers, which have ordinary certificates from its authority.

use std::sync::Arc;
use std::time::Duration;

use billet_api::config::Certificates;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use crate::link::Failure;
use crate::tls;

/// `own` is a client certificate and its key, in PEM.
pub fn client(authorities: &Certificates, own: Option<&str>) -> Result<ClientConfig, Failure> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities.der().iter().cloned());
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), tls::provider().into()).build()?;
    let builder = tls::builder()?.dangerous().with_custom_certificate_verifier(Arc::new(SlowClock(verifier)));
    let Some(pem) = own.map(str::as_bytes) else { return Ok(builder.with_no_client_auth()) };
    Ok(builder
        .with_client_auth_cert(vec![CertificateDer::from_pem_slice(pem)?], PrivateKeyDer::from_pem_slice(pem)?)?)
}

/// From when and until when a certificate is valid, in Unix seconds.
///
/// The verifier names both when it is asked about the beginning and the end of time, which saves a second X.509 parser.
pub fn validity(pem: &str) -> Option<(u64, u64)> {
    let der = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
    let (parsed, algorithms) =
        (ParsedCertificate::try_from(&der).ok()?, tls::provider().signature_verification_algorithms);
    let bound = |seconds: u64| {
        let time = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
        match verify_server_cert_signed_by_trust_anchor(&parsed, &RootCertStore::empty(), &[], time, algorithms.all) {
            Err(Error::InvalidCertificate(
                CertificateError::NotValidYetContext { not_before: bound, .. }
                | CertificateError::ExpiredContext { not_after: bound, .. },
            )) => Some(bound.as_secs()),
            _ => None,
        }
    };
    bound(0).zip(bound(u64::MAX))
}

/// A board with no battery wakes before the server's certificate was made. If the authority has signed that
/// certificate, its start has passed. An expired one is refused as ever.
#[derive(Debug)]
struct SlowClock(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for SlowClock {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.0.verify_server_cert(leaf, others, name, ocsp, now) {
            Err(Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. })) => {
                self.0.verify_server_cert(leaf, others, name, ocsp, not_before)
            }
            Err(Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
                let days = now.as_secs().saturating_sub(not_after.as_secs()) / 86_400;
                let remedy = "if the clock is ahead, set time.servers";
                Err(Error::General(format!("by this host's clock, its certificate expired {days} days ago; {remedy}")))
            }
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature)) => {
                Err(Error::General("its certificate is not from an authority in cluster.ca".into()))
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd};

    use super::*;

    const FROM: u64 = 1_893_456_000;
    const UNTIL: u64 = FROM + 86_400;

    fn authority() -> CertifiedIssuer<'static, KeyPair> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    }

    fn leaf(authority: &CertifiedIssuer<'static, KeyPair>) -> rcgen::Certificate {
        let mut params = CertificateParams::new(["a.test".into()]).unwrap();
        (params.not_before, params.not_after) = (date_time_ymd(2030, 1, 1), date_time_ymd(2030, 1, 2));
        params.signed_by(&KeyPair::generate().unwrap(), authority).unwrap()
    }

    #[test]
    fn a_certificates_dates_are_read() {
        assert_eq!((validity(&leaf(&authority()).pem()), validity("nothing")), (Some((FROM, UNTIL)), None));
    }

    #[test]
    fn a_slow_clock_is_allowed_for_and_nothing_else_is() {
        let (ours, mut roots) = (authority(), RootCertStore::empty());
        roots.add(ours.der().clone()).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), tls::provider().into());
        let verifier = SlowClock(verifier.build().unwrap());
        for (signer, name, now, fault) in [
            (&ours, "a.test", 0, None),
            (&ours, "a.test", FROM + 1, None),
            (&ours, "a.test", UNTIL + 3 * 86_400, Some("expired 3 days ago")),
            (&ours, "b.test", 0, Some("not valid for name")),
            (&authority(), "a.test", 0, Some("")),
            (&authority(), "a.test", FROM, Some("not from an authority in cluster.ca")),
        ] {
            let now = UnixTime::since_unix_epoch(Duration::from_secs(now));
            match (verifier.verify_server_cert(leaf(signer).der(), &[], &name.try_into().unwrap(), &[], now), fault) {
                (Ok(_), None) => {}
                (Err(error), Some(fault)) => assert!(error.to_string().contains(fault), "{error}"),
                other => panic!("{other:?}"),
            }
        }
    }
}
