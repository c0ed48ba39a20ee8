//! A node's own certificate, and its judgement of others'.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerifier};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::SingleCertAndKey;
use tokio_rustls::rustls::{
    self, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
};

use crate::model::{Error, Result};
use crate::wire::tls::{Contents, Dialler, cryptography, fault};

/// The organizational unit in the subject of a node's certificate, and of no other.
pub(crate) const NODE_UNIT: &str = "tenure-node";

/// When this node's certificate expires.
#[derive(Clone, Copy)]
pub(crate) struct CertificateExpiry(pub SystemTime);

/// What a good certificate says.
#[derive(Clone)]
pub(super) struct Subject {
    /// Its common name.
    pub name: String,
    pub is_node: bool,
    pub expires: SystemTime,
}

/// One state of a node's CA, certificate and key.
pub(crate) struct Trust {
    pub(super) acceptor: TlsAcceptor,
    pub(super) dialler: Dialler,
    pub expiry: CertificateExpiry,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl Trust {
    /// Refuses a certificate that peers would, if they dial this node as `host`.
    pub fn new(ca: &Contents, cert: &Contents, key: &Contents, host: Option<&str>) -> Result<Self> {
        let (roots, own) = (Arc::new(ca.roots()?), cert.with_key(key)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), cryptography())
            .build()
            .expect("there is a root");
        let unfit = |fault| Error::invalid(format!("the certificate in {:?} {fault}", cert.path));
        let subject = verify(&*verifier, &own.cert).map_err(unfit)?;
        if !subject.is_node {
            return Err(unfit(format!("is not a node's: its subject lacks OU={NODE_UNIT}")));
        }
        if let Some(host) = host {
            let name = ServerName::try_from(host)
                .map_err(|_| Error::invalid(format!("no certificate can name {host:?}")))?;
            WebPkiServerVerifier::builder_with_provider(roots.clone(), cryptography())
                .build()
                .expect("there is a root")
                .verify_server_cert(&own.cert[0], &own.cert[1..], &name, &[], UnixTime::now())
                .map_err(|error| unfit(fault(&error)))?;
        }

        let mut config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .expect("ring supports the default versions")
            .with_client_cert_verifier(Arc::new(ProofOfKey(verifier.clone())))
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(own.clone())));
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        // Connections are long, so resuming them saves nothing.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self {
            acceptor: Arc::new(config).into(),
            dialler: Dialler::new(roots, Some(own), &["h2"]),
            expiry: CertificateExpiry(subject.expires),
            verifier,
        })
    }

    /// What a caller's `chain` says, or what is wrong with it as of now.
    pub(super) fn verify(&self, chain: &[CertificateDer<'_>]) -> Result<Subject, String> {
        verify(&*self.verifier, chain)
    }
}

fn verify(
    verifier: &dyn ClientCertVerifier,
    chain: &[CertificateDer<'_>],
) -> Result<Subject, String> {
    let (first, rest) = chain.split_first().ok_or("is missing")?;
    verifier.verify_client_cert(first, rest, UnixTime::now()).map_err(|error| fault(&error))?;
    let (_, parsed) = x509_parser::parse_x509_certificate(first).map_err(|_| "is malformed")?;
    let subject = parsed.subject();
    let name = subject.iter_common_name().next().and_then(|name| name.as_str().ok());
    let seconds = parsed.validity().not_after.timestamp().try_into().unwrap_or(0);
    Ok(Subject {
        name: name.ok_or("has no common name")?.into(),
        is_node: subject.iter_organizational_unit().any(|it| it.as_str().ok() == Some(NODE_UNIT)),
        expires: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds),
    })
}

/// Has the handshake prove only that the caller has its certificate's key.
///
/// [`Trust::verify`] judges the certificate afterwards, and nothing else gives a [`Subject`]. A
/// refusal within a TLS 1.3 handshake would reach the caller as a broken connection, with no cause.
#[derive(Debug)]
struct ProofOfKey(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for ProofOfKey {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, cert, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, cert, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
