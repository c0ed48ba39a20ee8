//! TLS as the side that dials sees it, and the PEM files that both sides read.

use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::BufReader;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{self, CertificateError, ClientConfig, RootCertStore};

use super::net::{Connection, Incoming, Io, Network};
use crate::model::limits::CONFIG_BYTES_MAX;
use crate::model::{Error, ErrorKind, Result};

/// One full record. By itself, rustls would read that in four system calls.
const READ_BUFFER_BYTES: usize = 17 << 10;

/// A small file's bytes, less any byte order mark.
pub(crate) fn read_small(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(CONFIG_BYTES_MAX as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > CONFIG_BYTES_MAX {
        let cause = format!("it is larger than the limit of {CONFIG_BYTES_MAX} bytes");
        return Err(io::Error::other(cause));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).map(<[u8]>::to_vec).unwrap_or(bytes))
}

/// A file as it was read.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Contents {
    pub path: Arc<Path>,
    pub bytes: Vec<u8>,
}

impl Contents {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = read_small(path)
            .map_err(|cause| Error::invalid(format!("cannot read {path:?}: {cause}")))?;
        Ok(Self { path: path.into(), bytes })
    }

    /// At least one.
    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let path = &self.path;
        match CertificateDer::pem_slice_iter(&self.bytes).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if !certificates.is_empty() => Ok(certificates),
            Ok(_) => Err(Error::invalid(format!("{path:?} has no PEM certificate"))),
            // The cause may quote a line, and the file may be a key.
            Err(_) => Err(Error::invalid(format!("{path:?} is damaged or cut short"))),
        }
    }

    pub fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        match roots.add_parsable_certificates(self.certificates()?) {
            (0, _) => Err(Error::invalid(format!("{:?} has no usable certificate", self.path))),
            _ => Ok(roots),
        }
    }

    /// The certificates in this file, with the private `key` of the first.
    pub fn with_key(&self, key: &Self) -> Result<Arc<CertifiedKey>> {
        let (path, key_path) = (&self.path, &key.path);
        let chain = self.certificates()?;
        let key = PrivateKeyDer::from_pem_slice(&key.bytes).map_err(|_| {
            Error::invalid(format!(
                "cannot read a private key from {key_path:?}: it must be PEM, and not encrypted"
            ))
        })?;
        CertifiedKey::from_der(chain, key, &cryptography()).map(Arc::new).map_err(|cause| {
            Error::invalid(match cause {
                rustls::Error::InconsistentKeys(_) => {
                    format!("{key_path:?} is not the key of {path:?}")
                }
                _ => format!("cannot use {path:?} with {key_path:?}: {cause}"),
            })
        })
    }
}

pub(crate) fn cryptography() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    crypto::ring::default_provider().into()
}

/// What is wrong with a certificate, worded to follow "its certificate".
pub(crate) fn fault(error: &rustls::Error) -> String {
    use CertificateError::*;
    match error {
        rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "was not issued by a trusted CA".into()
        }
        rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. }) => "has expired".into(),
        rustls::Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. }) => {
            "is not valid yet; check the clocks".into()
        }
        rustls::Error::InvalidCertificate(cause) => format!("is not acceptable: {cause}"),
        _ => format!("is not acceptable: {error}"),
    }
}

/// The host of `HOST:PORT`, without an IPv6 address's brackets.
pub(crate) fn host_of(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

/// `io`, read a record at a time.
pub(crate) fn buffered(io: Box<dyn Io>) -> BufReader<Box<dyn Io>> {
    BufReader::with_capacity(READ_BUFFER_BYTES, io)
}

/// Whom to trust, and the certificate to show.
#[derive(Clone)]
pub(crate) struct Dialler(TlsConnector);

impl Dialler {
    /// It offers `protocols`.
    pub fn new(
        roots: Arc<RootCertStore>,
        own: Option<Arc<CertifiedKey>>,
        protocols: &[&str],
    ) -> Self {
        let builder = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .expect("ring supports the default versions")
            .with_root_certificates(roots);
        let mut config = match own {
            Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Self(Arc::new(config).into())
    }

    /// Shakes hands, and checks the certificate against the host in `address`.
    pub async fn wrap(&self, address: &str, io: Box<dyn Io>) -> io::Result<Box<dyn Io>> {
        let name = ServerName::try_from(host_of(address).to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(self.0.connect(name, buffered(io)).await?))
    }
}

/// A network that dials Tenure nodes over TLS. A failed handshake holds a `Denied` [`Error`].
pub(crate) struct Secured<F> {
    pub network: Arc<dyn Network>,
    /// Asked at each dial, as certificates change.
    pub dialler: F,
}

#[async_trait]
impl<F: Fn() -> Dialler + Send + Sync + 'static> Network for Secured<F> {
    async fn dial(&self, address: &str) -> io::Result<Connection> {
        let Connection { io, peer } = self.network.dial(address).await?;
        let io = (self.dialler)().wrap(address, io).await.map_err(|error| {
            let message = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                None => return error,
                Some(cause @ rustls::Error::InvalidCertificate(_)) => {
                    format!("its certificate {}", fault(cause))
                }
                Some(rustls::Error::InvalidMessage(_)) => {
                    "it does not speak TLS; an unsecured node takes tenure://".into()
                }
                Some(cause) => format!("TLS failed: {cause}"),
            };
            io::Error::other(Error::new(ErrorKind::Denied, message))
        })?;
        Ok(Connection { io, peer })
    }

    async fn listen(&self, address: &str) -> io::Result<(SocketAddr, Incoming)> {
        self.network.listen(address).await
    }
}
