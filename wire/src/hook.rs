//! The GET of a pod's lifecycle hook. As with kubelet, any certificate will do, and any status.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::header::HOST;
use hyper::{Request, Uri};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};

use crate::link::Failure;
use crate::{LinkError, tls, web};

/// Returns when the whole answer has come. The caller sets the deadline.
pub async fn get(url: &str, headers: &[(&str, &str)]) -> Result<(), LinkError> {
    Ok(call(url, headers).await?)
}

async fn call(url: &str, headers: &[(&str, &str)]) -> Result<(), Failure> {
    let uri: Uri = url.parse()?;
    let place = uri.authority().ok_or("the address has no host")?;
    let mut request = Request::get(uri.path_and_query().map_or("/", |path| path.as_str()));
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    if !headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("host")) {
        request = request.header(HOST, place.as_str());
    }
    let unverified = tls::builder()?.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate));
    let tls = (uri.scheme_str() == Some("https")).then(|| unverified.with_no_client_auth());
    let mut body = web::send(place, tls, request, Vec::new()).await?.into_body();
    while body.frame().await.transpose()?.is_some() {}
    Ok(())
}

#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        tls::provider().signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use rustls::ServerConfig;
    use rustls::pki_types::PrivatePkcs8KeyDer;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;

    use super::*;

    #[tokio::test]
    async fn a_pod_with_a_certificate_of_its_own_gets_the_request_and_its_headers() {
        let own = rcgen::generate_simple_self_signed(["other.test".to_owned()]).unwrap();
        let key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
        let builder = ServerConfig::builder_with_provider(tls::provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = builder.with_single_cert(vec![own.cert.der().clone()], key.into()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/quit", listener.local_addr().unwrap());
        let pod = async {
            let (stream, _) = listener.accept().await.unwrap();
            let mut stream = TlsAcceptor::from(Arc::new(config)).accept(stream).await.unwrap();
            let mut request = [0; 1024];
            let length = stream.read(&mut request).await.unwrap();
            stream.write_all(b"HTTP/1.1 503 Leaving\r\ncontent-length: 0\r\n\r\n").await.unwrap();
            stream.shutdown().await.unwrap();
            String::from_utf8_lossy(&request[..length]).into_owned()
        };
        let (outcome, request) = tokio::join!(get(&url, &[("Host", "a.test")]), pod);
        assert_eq!((outcome, &*request), (Ok(()), "GET /quit HTTP/1.1\r\nhost: a.test\r\n\r\n"));
    }
}
