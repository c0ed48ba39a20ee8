//! What a case is given: clients of one backend, under a key prefix of its own.

use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tenure::provider::{Capabilities, Connection, Incoming, Network, Tcp};
use tenure::{Client, ClientBuilder, ErrorKind, Result};
use test_servers::{PATIENCE, Proxy};
use tokio::task::JoinHandle;

use crate::backends::{Backend, Reach, Running, Source};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
/// A wait or lease that a case means to run out.
pub const BRIEF: Duration = Duration::from_millis(200);

/// What a backend offers a case: its provider's capabilities, and ways to disturb it.
pub struct Offer {
    capabilities: Capabilities,
    /// Another process can be its client.
    pub url: bool,
    /// A client's connections can be cut.
    pub wires: bool,
}

impl Offer {
    pub fn of(backend: &Backend) -> Self {
        let capabilities = Client::builder(backend.url_like).build().unwrap().capabilities();
        Self {
            capabilities,
            url: backend.reach >= Reach::ByUrl,
            wires: backend.reach == Reach::ByProxy,
        }
    }
}

impl Deref for Offer {
    type Target = Capabilities;

    fn deref(&self) -> &Capabilities {
        &self.capabilities
    }
}

pub struct World {
    running: Arc<Running>,
    pub ttl: Duration,
    pub prefix: String,
}

impl World {
    pub fn new(running: Arc<Running>, ttl: Duration, case: &str) -> Self {
        Self { running, ttl, prefix: format!("{case}:") }
    }

    pub fn url(&self) -> &str {
        let Source::Url(url) = &self.running.source else { panic!("this case must ask for `url`") };
        url
    }

    fn builder(&self) -> ClientBuilder {
        match &self.running.source {
            Source::Url(url) => Client::builder(url),
            Source::InProcess(builder) => builder(),
        }
    }

    async fn connect(&self, builder: ClientBuilder) -> Client {
        builder.prefix(&self.prefix).connect_timeout(PATIENCE).connect().await.unwrap()
    }

    /// A client whose session outlasts any stall of a busy machine.
    pub async fn client(&self) -> Client {
        self.connect(self.builder().ttl(30 * SECOND)).await
    }

    /// A client with the short ttl.
    pub async fn short_lived(&self) -> Client {
        self.connect(self.builder().ttl(self.ttl)).await
    }

    /// A client whose every connection goes through the proxies that come with it.
    pub async fn wired(&self, ttl: Duration) -> (Client, Wires) {
        let wires =
            Wires(self.running.addresses.iter().map(|address| Proxy::start(address)).collect());
        let detours: Vec<_> = self
            .running
            .addresses
            .iter()
            .cloned()
            .zip(wires.iter().map(|wire| wire.address.clone()))
            .collect();
        let url = detours
            .iter()
            .fold(self.url().to_owned(), |url, (server, wire)| url.replace(server, wire));
        (
            self.connect(Client::builder(url).ttl(ttl).network(Arc::new(Detours(detours)))).await,
            wires,
        )
    }
}

pub struct Wires(Vec<Proxy>);

impl Wires {
    pub fn all(&self, switch: fn(&Proxy)) {
        self.0.iter().for_each(switch);
    }

    /// A provider may need replies before it writes. It gets those that are held, a few at a time.
    pub async fn pass_held_until(&self, mut has_landed: impl AsyncFnMut() -> bool) {
        let mut since = Instant::now();
        eventually("the write has landed", async || {
            let is_due = since.elapsed() >= BRIEF;
            if has_landed().await {
                return true;
            }
            if is_due {
                self.all(Proxy::pass_held);
                since = Instant::now();
            }
            false
        })
        .await;
    }
}

impl Deref for Wires {
    type Target = [Proxy];

    fn deref(&self) -> &[Proxy] {
        &self.0
    }
}

/// Keeps a client on the proxies when it learns a server's real address.
struct Detours(Vec<(String, String)>);

#[async_trait::async_trait]
impl Network for Detours {
    async fn dial(&self, address: &str) -> io::Result<Connection> {
        Tcp.dial(
            self.0.iter().find(|(server, _)| server == address).map_or(address, |(_, wire)| wire),
        )
        .await
    }

    async fn listen(&self, address: &str) -> io::Result<(SocketAddr, Incoming)> {
        Tcp.listen(address).await
    }
}

pub async fn eventually(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !is_so().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// How many hold `key`, and how many wait for it.
pub async fn counts(client: &Client, key: &str) -> (u64, u64) {
    let kinds = client.show(key).await.unwrap();
    kinds.first().map_or((0, 0), |info| (info.holder_count, info.waiter_count))
}

pub async fn until_counts(client: &Client, key: &str, wanted: (u64, u64)) {
    eventually(&format!("{key} has {wanted:?} holders and waiters"), async || {
        counts(client, key).await == wanted
    })
    .await;
}

/// Starts an acquire that must wait, and returns once it has its place in the queue.
pub async fn queued<T>(claim: tenure::ClaimBuilder<T>) -> JoinHandle<Result<T>>
where
    tenure::ClaimBuilder<T>: IntoFuture<Output = Result<T>, IntoFuture: Send + 'static>,
    T: Send + 'static,
{
    let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
    let waiter =
        tokio::spawn(claim.wait_forever().on_wait(move |_| _ = tell.send(())).into_future());
    told.recv().await.expect("the claim did not have to wait");
    waiter
}

pub async fn granted<T>(waiter: JoinHandle<Result<T>>) -> T {
    waiter.await.unwrap().unwrap()
}

pub async fn is_free(client: &Client, key: &str) -> bool {
    let guard = client.try_lock(key).await.unwrap();
    let Some(guard) = guard else { return false };
    guard.release().await.unwrap();
    true
}

#[track_caller]
pub fn refusal<T>(result: Result<T>) -> ErrorKind {
    result.err().expect("the call should have failed").kind()
}
