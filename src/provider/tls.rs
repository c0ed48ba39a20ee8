//! Whom a client trusts, and how it proves who it is. The files are read again as they change.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_rustls::rustls::RootCertStore;
use tonic::metadata::AsciiMetadataValue;

use crate::model::{Error, Result};
use crate::provider::{Io, Network, Password, ServerUrl};
use crate::wire::Authorization;
use crate::wire::tls::{Contents, Dialler, Secured};

const SECRET_BYTES_MAX: usize = 1024;
/// Files are read again when they are needed, but no more often than this.
const REREAD_AFTER: Duration = Duration::from_secs(1);

/// What `load` makes of some files. If they turn bad, the last good value stands.
struct Reread<T> {
    load: Box<dyn Fn() -> Result<T> + Send + Sync>,
    last: Mutex<(Instant, T)>,
}

impl<T: Clone> Reread<T> {
    pub fn new(load: impl Fn() -> Result<T> + Send + Sync + 'static) -> Result<Self> {
        Ok(Self { last: Mutex::new((Instant::now(), load()?)), load: Box::new(load) })
    }

    pub fn get(&self) -> T {
        let (read_at, value) = &mut *self.last.lock();
        if read_at.elapsed() > REREAD_AFTER {
            *read_at = Instant::now();
            match (self.load)() {
                Ok(new) => *value = new,
                Err(error) => tracing::warn!(%error, "keeping the earlier credentials"),
            }
        }
        value.clone()
    }
}

/// PEM files.
#[derive(Clone, Default)]
pub(crate) struct TlsFiles {
    /// Without it, the system's roots are trusted.
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl TlsFiles {
    /// Takes the options `ca`, `cert` and `key`.
    pub fn from_url(url: &mut ServerUrl) -> Result<Self> {
        Ok(Self { ca: url.option("ca")?, cert: url.option("cert")?, key: url.option("key")? })
    }

    fn load(&self, protocols: &[&str]) -> Result<Dialler> {
        static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            roots.into()
        });
        let roots = match &self.ca {
            Some(path) => Contents::read(path)?.roots()?.into(),
            None => SYSTEM_ROOTS.clone(),
        };
        let own = match (&self.cert, &self.key) {
            (None, None) => None,
            (Some(cert), Some(key)) => Some(Contents::read(cert)?.with_key(&Contents::read(key)?)?),
            _ => return Err(Error::invalid("the options cert and key go together; give both")),
        };
        Ok(Dialler::new(roots, own, protocols))
    }
}

pub(super) struct Tls(Reread<Dialler>);

impl Tls {
    /// Reads `files`. It offers `protocols`.
    pub fn new(files: TlsFiles, protocols: &'static [&str]) -> Result<Self> {
        Reread::new(move || files.load(protocols)).map(Self)
    }

    /// The same, with the files that the URL's options name.
    #[cfg_attr(not(any(feature = "etcd", feature = "redis")), expect(dead_code))]
    pub fn from_url(url: &mut ServerUrl, protocols: &'static [&str]) -> Result<Self> {
        Self::new(TlsFiles::from_url(url)?, protocols)
    }

    pub fn dialler(&self) -> Dialler {
        self.0.get()
    }

    /// Shakes hands, and checks the certificate against the host in `address`.
    #[cfg_attr(not(any(feature = "etcd", feature = "redis")), expect(dead_code))]
    pub async fn wrap(&self, address: &str, io: Box<dyn Io>) -> io::Result<Box<dyn Io>> {
        self.dialler().wrap(address, io).await
    }
}

#[derive(Clone)]
pub(crate) enum Secret {
    Given(Password),
    InFile(PathBuf),
}

/// What was given beside the URL.
#[derive(Clone, Default)]
pub(crate) struct Credentials {
    pub secret: Option<Secret>,
    pub tls: TlsFiles,
}

impl Credentials {
    /// The network to dial on, and what to send with each call. What `url` gives comes first.
    pub(super) fn apply(
        &self,
        url: &mut ServerUrl,
        network: Arc<dyn Network>,
    ) -> Result<(Arc<dyn Network>, Option<Authorization>)> {
        let given = TlsFiles::from_url(url)?;
        let secret = match (url.password.take(), url.option("secret_file")?) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid("the URL gives both a secret and a secret_file"));
            }
            (given, file) => given.map(Secret::Given).or(file.map(Secret::InFile)),
        };
        url.finish()?;
        if url.user.is_some() {
            return Err(Error::invalid("the URL takes no user; write tenures://:SECRET@HOST"));
        }
        // A certificate in the URL says who calls, and a secret from elsewhere would outrank it.
        let has_certificate = given.cert.is_some() || given.key.is_some();
        let secret = secret.or(self.secret.clone().filter(|_| !has_certificate));
        let TlsFiles { cert, key, .. } = if has_certificate { &given } else { &self.tls }.clone();
        let files = TlsFiles { ca: given.ca.or(self.tls.ca.clone()), cert, key };

        if url.scheme == "tenure" {
            if secret.is_some() || files.ca.or(files.cert).or(files.key).is_some() {
                return Err(Error::invalid(
                    "tenure:// is not encrypted, so it takes no secret, CA or certificate; \
                     write tenures://",
                ));
            }
            return Ok((network, None));
        }
        let tls = Tls::new(files, &["h2"])?;
        let network = Arc::new(Secured { network, dialler: move || tls.dialler() });
        Ok((network, secret.map(Secret::authorization).transpose()?))
    }
}

impl Secret {
    fn authorization(self) -> Result<Authorization> {
        Ok(match self {
            Self::Given(secret) => {
                let header = bearer(secret.expose().as_bytes())?;
                Arc::new(move || header.clone())
            }
            Self::InFile(path) => {
                let header = Reread::new(move || bearer_in(&path))?;
                Arc::new(move || header.get())
            }
        })
    }
}

fn bearer_in(path: &Path) -> Result<AsciiMetadataValue> {
    bearer(&Contents::read(path)?.bytes).map_err(|error| error.context(format_args!("{path:?}")))
}

fn bearer(secret: &[u8]) -> Result<AsciiMetadataValue> {
    let secret = secret.trim_ascii();
    if !(1..=SECRET_BYTES_MAX).contains(&secret.len()) || !secret.iter().all(u8::is_ascii_graphic) {
        return Err(Error::invalid(format!(
            "a secret is one word of 1 to {SECRET_BYTES_MAX} ASCII characters"
        )));
    }
    let mut header = AsciiMetadataValue::try_from([b"Bearer ", secret].concat())
        .expect("visible ASCII makes a valid header");
    header.set_sensitive(true);
    Ok(header)
}
