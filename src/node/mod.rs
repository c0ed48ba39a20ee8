//! A cluster member, assembled from its storage, Raft, the service and the server.

mod config;
mod recovery;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use futures_util::TryStreamExt;
use futures_util::future::{BoxFuture, join};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

pub use self::config::NodeConfig;
pub use self::recovery::{Recovered, Recovery};
use crate::clock::SystemClock;
use crate::model::{Error, ErrorKind, Result};
use crate::provider::cluster::embedded;
use crate::provider::{Environment, Incoming, Tcp};
use crate::raft::{ELECTION, Replica, Settings};
use crate::server::access::Gate;
use crate::service::{Leader, Machine, Service};
use crate::storage::{DataDir, Storage, offload};
use crate::{Client, ClientBuilder, server};

/// How long a node that shuts down waits for its own clients' last releases.
const FAREWELL: Duration = Duration::from_secs(1);

/// A member of a cluster, running inside this process.
///
/// Dropping it shuts it down in the background; [`shutdown`](Self::shutdown) also waits for that.
///
/// ```
/// # #[tokio::main] async fn main() -> tenure::Result<()> {
/// # let scratch = tempfile::tempdir().unwrap();
/// # let dir = scratch.path().into();
/// use tenure::{Node, NodeConfig};
///
/// let node = Node::start(NodeConfig { dir, listen: "127.0.0.1:0".into(), ..Default::default() }).await?;
/// node.ready().await?;
/// node.client().lock("order:42").await?.release().await?;
/// node.shutdown().await
/// # }
/// ```
pub struct Node {
    address: SocketAddr,
    clients: Clients,
    client: Client,
    leave: CancellationToken,
    outcome: watch::Receiver<Option<Result<()>>>,
    _running: DropGuard,
}

/// Makes clients that reach a node without the network.
#[derive(Clone)]
struct Clients {
    service: Service,
    environment: Environment,
    /// Where their drivers run, if not on the background thread.
    runtime: Option<Handle>,
}

impl Clients {
    fn builder(&self) -> ClientBuilder {
        let builder = ClientBuilder::with_provider(embedded(self.service.link()))
            .clock(self.environment.clock.clone());
        match &self.runtime {
            Some(runtime) => builder.runtime(runtime.clone()),
            None => builder,
        }
    }
}

impl Node {
    /// Starts a node on a thread of its own. It returns once the node listens and has loaded its
    /// data, without waiting for a quorum.
    pub async fn start(config: NodeConfig) -> Result<Self> {
        let doing = format!("cannot start node {}", config.id);
        let (started, node) = oneshot::channel();
        let (report, outcome) = watch::channel(None);
        let run = move || {
            let runtime = match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime,
                Err(error) => {
                    return drop(started.send(Err(Error::unavailable(error.to_string()))));
                }
            };
            let environment = Environment { clock: Arc::new(SystemClock), network: Arc::new(Tcp) };
            let storage = Arc::new(DataDir::new(&config.dir));
            let result =
                match runtime.block_on(assemble(config, environment, storage, None, outcome)) {
                    Ok((node, life)) => {
                        drop(started.send(Ok(node)));
                        // Spawned tasks are cheaper to wake than the one that is blocked on.
                        runtime.block_on(runtime.spawn(life)).unwrap_or_else(|_| Err(vanished()))
                    }
                    Err(error) => return drop(started.send(Err(error))),
                };
            // A name lookup may still be blocking one of its threads.
            runtime.shutdown_background();
            report.send_replace(Some(result));
        };
        let thread = thread::Builder::new().name("tenure-node".into()).spawn(run);
        thread.map_err(|error| Error::unavailable(error.to_string()).context(&doing))?;
        node.await.unwrap_or_else(|_| Err(vanished())).map_err(|error| error.context(doing))
    }

    /// Starts a node, and its clients, on the current runtime, with the given clock, network and
    /// storage in place of the machine's and of `config.dir`. It starts no thread of its own, so a
    /// simulation can run it.
    pub async fn start_with(
        config: NodeConfig,
        environment: Environment,
        storage: Arc<dyn Storage>,
    ) -> Result<Self> {
        let doing = format!("cannot start node {}", config.id);
        let (report, outcome) = watch::channel(None);
        let assembled =
            assemble(config, environment, storage, Some(Handle::current()), outcome).await;
        let (node, life) = assembled.map_err(|error| error.context(doing))?;
        tokio::spawn(async move { report.send_replace(Some(life.await)) });
        Ok(node)
    }

    /// The address that the node listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The node's own client, which reaches it without the network. Shutting down closes it.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Sets up another such client, with a session and options of its own.
    pub fn client_builder(&self) -> ClientBuilder {
        self.clients.builder()
    }

    /// Waits until the node knows a leader, for as long as that takes. Fails if the node stops.
    pub async fn ready(&self) -> Result<()> {
        let mut leaders = self.clients.service.leader();
        if leaders.wait_for(|leader| !matches!(leader, Leader::Unknown)).await.is_ok() {
            return Ok(());
        }
        self.stopped().await.and(Err(Error::unavailable("the node has been shut down")))
    }

    /// Waits until the node has stopped and freed its port and directory. An error says why it
    /// stopped of its own accord: a failed disk, or a state that has diverged.
    pub async fn stopped(&self) -> Result<()> {
        let mut outcome = self.outcome.clone();
        let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        outcome.unwrap_or_else(|| Err(vanished()))
    }

    /// Hands over the leadership, if the node has it, and stops. See [`stopped`](Self::stopped).
    pub async fn shutdown(&self) -> Result<()> {
        self.leave.cancel();
        self.stopped().await
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("address", &self.address).finish_non_exhaustive()
    }
}

fn vanished() -> Error {
    Error::unavailable("the node panicked, or its runtime was shut down")
}

fn storage_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Storage, error.to_string())
}

async fn listen(config: &NodeConfig, environment: &Environment) -> Result<(SocketAddr, Incoming)> {
    let (address, incoming) =
        environment.network.listen(&config.listen).await.map_err(|error| {
            let listen = &config.listen;
            match error.kind() {
                io::ErrorKind::AddrInUse => Error::unavailable(format!(
                    "{listen} is already in use; stop what listens there, or pass another --listen"
                )),
                _ => Error::invalid(format!("cannot listen on {listen}: {error}; check --listen")),
            }
        })?;
    // Only now is it known what a name stands for.
    config.check_exposure(address)?;
    Ok((address, incoming))
}

/// The node's handle, and the future that is its life.
async fn assemble(
    config: NodeConfig,
    environment: Environment,
    storage: Arc<dyn Storage>,
    runtime: Option<Handle>,
    outcome: watch::Receiver<Option<Result<()>>>,
) -> Result<(Node, BoxFuture<'static, Result<()>>)> {
    config.validate()?;
    let (security, reload) = config.security_files()?.map(|it| it.load()).transpose()?.unzip();
    let network = environment.network.clone();
    let network = security.iter().fold(network, |network, security| security.secure(network));
    let gate = Gate::new(security, config.names_for_browsers());
    // The port comes first, so that a node that cannot have it leaves no directory behind.
    let (address, incoming) = listen(&config, &environment).await?;
    let NodeConfig {
        id, mut peers, advertise, join: joins, checkpoint_bytes, digest_interval, ..
    } = config;
    match advertise {
        Some(advertised) => _ = peers.insert(id, advertised),
        None => _ = peers.entry(id).or_insert_with(|| address.to_string()),
    }
    let settings =
        Settings { id, peers, joins, checkpoint_bytes, digest_interval, election: ELECTION };
    let machine = Machine::default();
    let close = {
        let storage = storage.clone();
        let close = |disk: &dyn Storage| {
            disk.close();
            Ok(())
        };
        async move { _ = offload(&storage, close).await }
    };
    let (replica, instance) = match Replica::open(settings, storage, network, machine.clone()).await
    {
        Ok(opened) => opened,
        Err(error) => {
            close.await;
            return Err(storage_error(error));
        }
    };

    let (service, propose) = Service::new(machine, replica.clone(), environment.clock.clone());
    let clients = Clients { service: service.clone(), environment, runtime };
    let client = clients.builder().build()?;
    let unary_client = clients.builder().runtime(Handle::current()).build()?;
    let routes = server::routes(&service, unary_client.clone()).add_service(replica.peer_service());
    tracing::info!("node {id} listens on {address}");

    let leave = CancellationToken::new();
    let _running = leave.clone().drop_guard();
    let node =
        Node { address, clients, client: client.clone(), leave: leave.clone(), outcome, _running };
    let life = async move {
        let severed = CancellationToken::new();
        // Connections end with their node, even on a runtime that lives on.
        let end = severed.clone();
        let incoming = incoming.map_ok(move |it| it.until(end.clone().cancelled_owned()));
        let (routes, incoming) = gate.guard(routes, Box::pin(incoming));
        let serve = server::serve(routes, incoming);
        let _reloading = reload.map(|reload| AbortOnDropHandle::new(tokio::spawn(reload.run())));
        let proposer = AbortOnDropHandle::new(tokio::spawn(propose));
        let farewell = async {
            leave.cancelled().await;
            _ = tokio::time::timeout(FAREWELL, join(client.close(), unary_client.close())).await;
        };
        let result = tokio::select! {
            biased;
            result = replica.run(instance, farewell) => result.map_err(storage_error),
            result = serve => result,
        };
        // The listener has gone, so peers that lose their connections now are refused at once.
        severed.cancel();
        proposer.abort();
        _ = proposer.await;
        close.await;
        result.map_err(|error| error.context(format_args!("node {id} has stopped")))
    };
    Ok((node, Box::pin(life)))
}
