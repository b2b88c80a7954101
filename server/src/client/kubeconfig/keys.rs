//! Lets a kubeconfig have an X.509 v1 client certificate, as `openssl x509 -req` makes them.
//!
//! rustls parses a client's own certificate only to compare it with the key, and refuses version 1. It skips that for
//! a key that does not tell its public half. The API server still checks both.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, KeyProvider};
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::sign::{Signer, SigningKey};
use tokio_rustls::rustls::{Error, SignatureAlgorithm, SignatureScheme};

/// The client library takes the process's default provider.
pub fn install_provider() {
    // This fails only if a provider is installed already.
    let _ = CryptoProvider { key_provider: &OpaqueKeys, ..billet_wire::tls::provider() }.install_default();
}

#[derive(Debug)]
struct OpaqueKeys;

impl KeyProvider for OpaqueKeys {
    fn load_private_key(&self, der: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        Ok(Arc::new(Opaque(billet_wire::tls::provider().key_provider.load_private_key(der)?)))
    }
}

#[derive(Debug)]
struct Opaque(Arc<dyn SigningKey>);

impl SigningKey for Opaque {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
