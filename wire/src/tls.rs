//! TLS 1.3 in which both ends show a bare Ed25519 key (RFC 7250). With no certificates, no clock is needed.

use std::sync::Arc;

use billet_api::identity::{PublicKey, SecretKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, CommonState, ConfigBuilder, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, ServerConfig, SignatureScheme, WantsVerifier,
};

/// The label under which both ends export a value that names their connection (RFC 9266).
pub const BINDING: &[u8] = b"EXPORTER-Channel-Binding";

/// Stands for one connection of one host, in a quote.
pub fn connection(exported: [u8; 32], host: PublicKey) -> billet_api::trust::Digest {
    billet_api::trust::Digest::of(&[&exported, &host.to_spki()])
}

/// The cryptography behind every TLS connection that Billet makes.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange; the alternative would double the agent's size")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// For a host. The server proves a key, and [`crate::Client::connect`] decides whether that is one to trust.
pub(crate) fn client(key: &SecretKey) -> Result<ClientConfig, Error> {
    let mut config = builder()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyKey))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(certified(key)?)));
    config.resumption = Resumption::disabled();
    Ok(config)
}

pub(crate) fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, Error> {
    ClientConfig::builder_with_provider(provider().into()).with_protocol_versions(&[&rustls::version::TLS13])
}

/// For the server, which talks to anyone who proves a key. What that key may do is decided later.
pub fn server(key: &SecretKey) -> Result<ServerConfig, Error> {
    let mut config = ServerConfig::builder_with_provider(provider().into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(AnyKey))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified(key)?)));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

/// The key that the other end of a finished handshake has proved.
pub fn peer_key(connection: &CommonState) -> Option<PublicKey> {
    PublicKey::from_spki(connection.peer_certificates()?.first()?)
}

fn certified(key: &SecretKey) -> Result<Arc<CertifiedKey>, Error> {
    let signer = provider().key_provider.load_private_key(PrivatePkcs8KeyDer::from(key.to_pkcs8()).into())?;
    Ok(Arc::new(CertifiedKey::new(vec![key.public().to_spki().into()], signer)))
}

fn presented(spki: &CertificateDer<'_>) -> Result<PublicKey, Error> {
    PublicKey::from_spki(spki).ok_or(CertificateError::BadEncoding.into())
}

/// The methods that both verifiers have in common.
macro_rules! raw_ed25519_only {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            spki: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            rustls::crypto::verify_tls13_signature_with_raw_key(message, &spki.as_ref().into(), signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

#[derive(Debug)]
struct AnyKey;

impl ServerCertVerifier for AnyKey {
    raw_ed25519_only!();

    fn verify_server_cert(
        &self,
        spki: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        presented(spki).map(|_| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for AnyKey {
    raw_ed25519_only!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        spki: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        presented(spki).map(|_| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, ServerConnection};

    use super::*;

    /// Runs a handshake in memory and returns the key that the server saw.
    fn handshake(host: ClientConfig, service: ServerConfig) -> Result<Option<PublicKey>, Error> {
        let host = ClientConnection::new(host.into(), "any".try_into().unwrap())?;
        let mut ends: [Connection; 2] = [host.into(), ServerConnection::new(service.into())?.into()];
        for turn in 0..4 {
            let mut bytes = Vec::new();
            ends[turn % 2].write_tls(&mut bytes).unwrap();
            if !bytes.is_empty() {
                ends[1 - turn % 2].read_tls(&mut &bytes[..]).unwrap();
                ends[1 - turn % 2].process_new_packets()?;
            }
        }
        assert!(!ends[1].is_handshaking());
        Ok(peer_key(&ends[1]))
    }

    fn keys() -> [SecretKey; 3] {
        [1, 2, 3].map(|n| SecretKey::for_server(&[n; 32]))
    }

    /// Shows the public key of `victim` but signs with `own`.
    fn borrowed(victim: &SecretKey, own: &SecretKey) -> Arc<CertifiedKey> {
        Arc::new(CertifiedKey::new(certified(victim).unwrap().cert.clone(), certified(own).unwrap().key.clone()))
    }

    #[test]
    fn neither_end_can_show_a_key_that_it_does_not_hold() {
        let [host, ours, thief] = keys();
        let (mut host_end, mut server_end) = (client(&host).unwrap(), server(&ours).unwrap());
        assert_eq!(handshake(host_end.clone(), server_end.clone()), Ok(Some(host.public())));
        let forged = Err(CertificateError::BadSignature.into());
        server_end.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(borrowed(&ours, &thief)));
        assert_eq!(handshake(host_end.clone(), server_end), forged);
        host_end.client_auth_cert_resolver = Arc::new(AlwaysResolvesClientRawPublicKeys::new(borrowed(&host, &thief)));
        assert_eq!(handshake(host_end, server(&ours).unwrap()), forged);
    }
}
