//! A client's options. They are plain data, from which a forked child makes its own client.

use std::path::PathBuf;

use pyo3::prelude::*;
use tenure::{ClientBuilder, Error, Fallback, Result};

use crate::argument::{Count, Seconds, given};
use crate::call::notify;

#[pyclass(frozen, module = "tenure._native")]
pub struct Options {
    url: String,
    ttl: Option<Seconds>,
    prefix: Option<String>,
    connect_timeout: Option<Seconds>,
    fallback: Option<String>,
    replicas: Option<Count<u32>>,
    secret: Option<String>,
    secret_file: Option<PathBuf>,
    tls_ca: Option<PathBuf>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
}

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (
        url, *, ttl = None, prefix = None, connect_timeout = None, fallback = None, replicas = None,
        secret = None, secret_file = None, tls_ca = None, tls_cert = None, tls_key = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "Python names them")]
    fn new(
        url: String,
        ttl: Option<Seconds>,
        prefix: Option<String>,
        connect_timeout: Option<Seconds>,
        fallback: Option<String>,
        replicas: Option<Count<u32>>,
        secret: Option<String>,
        secret_file: Option<PathBuf>,
        tls_ca: Option<PathBuf>,
        tls_cert: Option<PathBuf>,
        tls_key: Option<PathBuf>,
    ) -> Self {
        Self {
            url,
            ttl,
            prefix,
            connect_timeout,
            fallback,
            replicas,
            secret,
            secret_file,
            tls_ca,
            tls_cert,
            tls_key,
        }
    }
}

impl Options {
    pub fn builder(&self) -> Result<ClientBuilder> {
        let fallback = match (self.fallback.as_deref(), &self.replicas) {
            (None, None) => None,
            (Some("closed"), None) => Some(Fallback::Closed),
            (Some("open"), None) => Some(Fallback::Open),
            (Some("local"), Some(replicas)) => Some(Fallback::Local { replicas: replicas.0 }),
            _ => {
                return Err(Error::invalid(
                    r#"the fallback is "closed", "open", or "local" together with replicas"#,
                ));
            }
        };
        if self.tls_cert.is_some() != self.tls_key.is_some() {
            return Err(Error::invalid("tls_cert and tls_key go together"));
        }
        if self.secret.is_some() && self.secret_file.is_some() {
            return Err(Error::invalid("give secret or secret_file, and not both"));
        }
        let it = tenure::Client::builder(&self.url).on_fallback(|cause| notify(cause.clone()));
        let it = given(it, fallback, ClientBuilder::fallback);
        let it = given(it, self.ttl.as_ref(), |it, ttl| it.ttl(ttl.0));
        let it = given(it, self.prefix.as_ref(), ClientBuilder::prefix);
        let it = given(it, self.connect_timeout.as_ref(), |it, limit| it.connect_timeout(limit.0));
        let it = given(it, self.secret.as_ref(), ClientBuilder::secret);
        let it = given(it, self.secret_file.as_ref(), ClientBuilder::secret_file);
        let it = given(it, self.tls_ca.as_ref(), ClientBuilder::tls_ca);
        let certificate = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        Ok(given(it, certificate, |it, (cert, key)| it.tls_certificate(cert, key)))
    }
}
