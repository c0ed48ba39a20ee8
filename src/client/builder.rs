//! A client's options, and its assembly.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::background::Background;
use super::driver::{Driver, Shared};
use super::fallback::{Fallback, OnFallback, Standby};
use super::mailbox::{Inbox, Relay};
use super::metrics::{Metrics, Recorder};
use super::prefix::Prefix;
use super::{Client, Inner};
use crate::clock::{Clock, SystemClock};
use crate::model::limits::{self, check_duration};
use crate::model::{Error, Name, Origin, Result};
use crate::provider::{self, Credentials, Environment, Network, Password, Provider, Secret, Tcp};

const CONNECT_TIMEOUT_DEFAULT: Duration = Duration::from_secs(5);

enum Source {
    Url(String),
    Provider(Arc<dyn Provider>),
    /// Settings that name no provider. Like any bad option, that is reported at the build.
    Missing(Error),
}

/// Sets up a [`Client`]. Start with [`Client::builder`] or [`with_provider`](Self::with_provider).
#[must_use]
pub struct ClientBuilder {
    source: Source,
    credentials: Credentials,
    ttl: Duration,
    prefix: String,
    lazy: bool,
    connect_timeout: Duration,
    fallback: Option<Fallback>,
    on_fallback: Option<OnFallback>,
    environment: Environment,
    has_own_clock: bool,
    runtime: Option<Handle>,
    pub(super) recorder: Option<Recorder>,
}

impl ClientBuilder {
    pub(super) fn with_url(url: &str) -> Self {
        Self::new(Source::Url(url.to_owned()))
    }

    pub(crate) fn refusing(error: Error) -> Self {
        Self::new(Source::Missing(error))
    }

    /// A client of a provider that no URL names.
    pub fn with_provider(provider: Arc<dyn Provider>) -> Self {
        Self::new(Source::Provider(provider))
    }

    fn new(source: Source) -> Self {
        Self {
            source,
            credentials: Credentials::default(),
            ttl: limits::TTL_DEFAULT,
            prefix: String::new(),
            lazy: false,
            connect_timeout: CONNECT_TIMEOUT_DEFAULT,
            fallback: None,
            on_fallback: None,
            environment: Environment { clock: Arc::new(SystemClock), network: Arc::new(Tcp) },
            has_own_clock: false,
            runtime: None,
            recorder: None,
        }
    }

    /// The secret that says who calls a `tenures://` cluster, unless the URL has one.
    pub fn secret(mut self, secret: impl Into<String>) -> Self {
        self.credentials.secret = Some(Secret::Given(Password::new(secret)));
        self
    }

    /// As [`secret`](Self::secret), from a file. The client follows changes to it.
    pub fn secret_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.secret = Some(Secret::InFile(path.into()));
        self
    }

    /// The PEM file of the CAs to trust for a `tenures://` cluster, in place of the system's.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.tls.ca = Some(path.into());
        self
    }

    /// The PEM files of the certificate that says who calls a `tenures://` cluster, and of its key.
    /// Each new connection uses them as they then are.
    pub fn tls_certificate(mut self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.credentials.tls.cert = Some(cert.into());
        self.credentials.tls.key = Some(key.into());
        self
    }

    /// How long the client's claims outlast its last renewal: 500 ms to 5 min, 10 s by default.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = ttl;
        self
    }

    /// Goes in front of every key, reservation id and request id, and is taken off in results.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Whether [`connect`](Self::connect) returns at once, and leaves connecting to the first call.
    pub fn lazy(mut self, lazy: bool) -> Self {
        self.lazy = lazy;
        self
    }

    /// How long `connect`, and any later call but an acquire, waits for the provider to answer:
    /// 5 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// What semaphores do while the provider is unavailable. With one, `connect` succeeds then too.
    pub fn fallback(mut self, fallback: Fallback) -> Self {
        self.fallback = Some(fallback);
        self
    }

    /// Calls `report` with the cause when a permit falls back, at most once in 10 s.
    pub fn on_fallback(mut self, report: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.on_fallback = Some(Box::new(report));
        self
    }

    /// Reads the time from `clock`, for a test or a simulation.
    pub fn clock(mut self, clock: Arc<dyn Clock>) -> Self {
        self.environment.clock = clock;
        self.has_own_clock = true;
        self
    }

    /// Dials servers through `network`, for a test or a simulation.
    pub fn network(mut self, network: Arc<dyn Network>) -> Self {
        self.environment.network = network;
        self
    }

    /// Runs the driver on `runtime`, which needs its timers enabled, and not on the background thread.
    ///
    /// Blocking that runtime then stops renewal, and dropping the last handle does not wait for
    /// pending releases: call [`Client::close`].
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Builds the client and, unless it is lazy, opens its session.
    ///
    /// It waits out an election, but fails at once if no server answers at all.
    pub async fn connect(self) -> Result<Client> {
        let lazy = self.lazy;
        let client = self.build()?;
        if !lazy {
            client.open().await?;
        }
        Ok(client)
    }

    /// Builds a lazy client. It needs no runtime around it, and fails only on a bad URL or option.
    pub fn build(self) -> Result<Client> {
        static CLIENTS: AtomicU64 = AtomicU64::new(0);
        check_duration("ttl", self.ttl, &limits::TTL)?;
        check_duration("connect timeout", self.connect_timeout, &limits::LEASE)?;
        let prefix = Prefix::new(&self.prefix)?;
        let standby = self.fallback.map(|fallback| {
            let mut local = Self::with_url("local://").clock(self.environment.clock.clone());
            local.runtime = self.runtime.clone();
            // A client with a clock or runtime of its own lives in a test's or a simulation's world.
            let is_of_this_process = !self.has_own_clock && self.runtime.is_none();
            let namespace = match &self.source {
                Source::Url(url) if is_of_this_process => Some((url.clone(), self.prefix.clone())),
                _ => None,
            };
            Standby::new(fallback, local.prefix(self.prefix), namespace, self.on_fallback)
        });
        let standby = standby.transpose()?;
        let (runtime, background) = match self.runtime {
            Some(runtime) => (runtime, None),
            None => Background::share().map(|shared| (shared.runtime.clone(), Some(shared)))?,
        };
        let provider = match self.source {
            Source::Provider(provider) => provider,
            Source::Missing(error) => return Err(error),
            Source::Url(url) => {
                let _inside = runtime.enter();
                provider::from_url_with(&url, &self.environment, &self.credentials)?
            }
        };
        let capabilities = provider.capabilities();
        let shared = Arc::new(Shared {
            provider,
            clock: self.environment.clock,
            origin: Arc::new(this_process()),
            prefix,
            ttl: self.ttl,
            call_limit: self.connect_timeout,
            metrics: self
                .recorder
                .map(|recorder| Metrics { provider: capabilities.name, recorder }),
            inbox: Inbox::new(),
            relay: Relay::default(),
            is_down: AtomicBool::new(false),
            closing: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        let number = CLIENTS.fetch_add(1, Ordering::Relaxed);
        let (running, ended) = mpsc::channel::<()>();
        let driver = Driver::new(shared.clone());
        let keeps_thread = background.clone();
        let task = async move {
            driver.run().await;
            drop((running, keeps_thread));
        };
        let span =
            tracing::debug_span!(parent: None, "client", number, provider = capabilities.name);
        runtime.spawn(task.instrument(span));
        let ended = Mutex::new(ended);
        Ok(Client(Arc::new(Inner {
            shared,
            number,
            capabilities,
            standby,
            runtime,
            background,
            ended,
        })))
    }
}

fn this_process() -> Origin {
    let system = rustix::system::uname();
    let host = Name::new("host", system.nodename().to_string_lossy())
        .or_else(|_| Name::new("host", "unknown"))
        .expect("\"unknown\" is a valid name");
    Origin { host, pid: std::process::id() }
}
