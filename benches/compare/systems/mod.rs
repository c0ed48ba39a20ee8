//! The systems under test: starting their servers, and connecting workers to them.
//!
//! Workers talk to the leader, which is every system's shortest path.

mod etcd;
mod redis;
pub mod tenure;
mod zookeeper;

use std::cell::Cell;
use std::process::Command;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use test_servers::{Cluster, Fleet, wait_for};
use tonic::transport::{Channel, Endpoint};

use crate::check;
use crate::load::Measured;

pub const TENURE_BINARY: &str = env!("CARGO_BIN_EXE_tenure");
/// How many connections the workers share, unless a row says otherwise.
const CONNECTIONS: usize = 4;
/// How many connections are opened at once. More would overflow ZooKeeper's listen queue.
const DIALS_AT_ONCE: usize = 32;

/// A set of servers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum System {
    /// Three nodes
    Tenure,
    /// Three nodes
    Etcd,
    /// Three nodes
    Zookeeper,
    /// Three Redis servers that sync every write
    Redlock,
    /// One Redis server without persistence
    Redis,
}

impl System {
    pub fn version(self) -> String {
        let command = |program: &str| {
            let mut command = Command::new(program);
            command.arg("--version");
            command
        };
        let (name, mut command) = match self {
            Self::Tenure => return format!("Tenure {}", env!("CARGO_PKG_VERSION")),
            Self::Etcd => ("etcd", command("etcd")),
            Self::Redlock | Self::Redis => ("Redis", command("redis-server")),
            Self::Zookeeper => {
                let mut java = test_servers::zookeeper::java(&["zookeeper"]);
                java.arg("org.apache.zookeeper.version.VersionInfoMain");
                ("ZooKeeper", java)
            }
        };
        let said = command.output().map(|output| output.stdout).unwrap_or_default();
        let said = String::from_utf8_lossy(&said);
        let version = said.split([' ', '=', '\n']).find(|word| word.starts_with(char::is_numeric));
        format!("{name} {}", version.unwrap_or("of an unknown version"))
    }
}

/// How a worker locks.
#[derive(Clone, Copy, PartialEq)]
pub enum Recipe {
    /// The way that the system's own documentation recommends.
    Usual,
    /// etcd's or ZooKeeper's cheapest try-lock: one write, and no queue.
    Try,
    /// Tenure's client, with this system as its provider.
    Adapter,
    /// Tenure's unary gRPC calls.
    Unary,
    /// A permit of one Tenure semaphore that has room for all.
    Permit,
    /// Reserving and confirming one of a Tenure stock item that has enough for all.
    Stock,
}

/// Which keys the workers lock.
#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    /// Each has its own.
    Own,
    /// All contend for one.
    One,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub workers: usize,
    pub keys: Keys,
    pub connections: usize,
    /// The leader will fail, so workers whose client does not see to that must retry at once.
    pub expects_failover: bool,
    /// How many times longer than usual its turns are.
    pub stretch: u32,
}

impl Load {
    pub fn new(workers: usize, keys: Keys) -> Self {
        Self { workers, keys, connections: CONNECTIONS, expects_failover: false, stretch: 1 }
    }
}

/// One worker's lock. Boxing costs every system the same two allocations in a cycle.
#[async_trait(?Send)]
pub trait Lock {
    /// Resolves once it is held, to its fencing token if the recipe has one.
    async fn acquire(&mut self) -> Result<Option<u64>>;

    /// Resolves once the release is confirmed.
    async fn release(&mut self) -> Result<()>;
}

/// What a system needs in order to connect a crew.
struct Plan {
    load: Load,
    /// The leader's comes first.
    addresses: Vec<String>,
    /// A prefix for keys that no earlier crew has used.
    space: String,
    retries: Rc<Cell<u64>>,
}

impl Plan {
    fn key(&self, worker: usize) -> String {
        format!("{}-{:06}", self.space, if self.load.keys == Keys::One { 0 } else { worker })
    }

    /// The crew's connections, each opened by `dial`.
    async fn connect<C>(&self, dial: impl AsyncFn() -> Result<C>) -> Result<Vec<C>> {
        in_bulk(self.load.connections.min(self.load.workers), DIALS_AT_ONCE, async |_| dial().await)
            .await
    }

    /// A lock for each worker, given its number and its share of `connections`.
    fn locks<C: Clone, L: Lock + 'static>(
        &self,
        connections: &[C],
        lock: impl Fn(usize, C) -> L,
    ) -> Vec<Box<dyn Lock>> {
        let workers = (0..self.load.workers).zip(connections.iter().cycle());
        workers.map(|(worker, shared)| Box::new(lock(worker, shared.clone())) as _).collect()
    }
}

/// Runs `job` for each number below `count`, `at_once` at a time.
pub async fn in_bulk<T>(
    count: usize,
    at_once: usize,
    job: impl AsyncFn(usize) -> Result<T>,
) -> Result<Vec<T>> {
    stream::iter(0..count).map(|number| job(number)).buffered(at_once).try_collect().await
}

/// A plain gRPC connection, the same for etcd and for Tenure's unary calls.
pub async fn channel(address: &str) -> Result<Channel> {
    Ok(Endpoint::from_shared(format!("http://{address}"))?.connect().await?)
}

/// Connected workers.
pub struct Crew {
    pub locks: Vec<Box<dyn Lock>>,
    keys: Keys,
    clients: Vec<::tenure::Client>,
    /// The calls that were made again because the load expects a failover.
    pub retries: Rc<Cell<u64>>,
}

impl Crew {
    /// Cycles the workers under the exclusion check, and disconnects them.
    pub async fn drive(
        mut self,
        duration: Duration,
        progress: impl FnMut(Duration, u64),
    ) -> Result<Measured<anyhow::Error>> {
        let locks = std::mem::take(&mut self.locks);
        let measured = check::drive(locks, self.keys, duration, progress).await;
        self.close().await;
        measured
    }

    pub async fn close(self) {
        tenure::close(&self.clients).await;
    }
}

/// Running servers.
pub enum Deployment {
    Tenure(Cluster),
    Etcd(Fleet),
    Zookeeper(Fleet),
    Redis(Fleet),
}

impl Deployment {
    pub fn start(system: System) -> Self {
        let started = match system {
            System::Tenure => Self::Tenure(Cluster::start(TENURE_BINARY, 3)),
            System::Etcd => Self::Etcd(test_servers::etcd::start(3)),
            System::Zookeeper => Self::Zookeeper(test_servers::zookeeper::start(3)),
            System::Redlock => {
                Self::Redis(redis::start(3, &["--appendonly", "yes", "--appendfsync", "always"]))
            }
            System::Redis => Self::Redis(redis::start(1, &["--appendonly", "no"])),
        };
        started.wait_until_whole();
        started
    }

    pub fn fleet(&self) -> &Fleet {
        match self {
            Self::Tenure(cluster) => cluster,
            Self::Etcd(fleet) | Self::Zookeeper(fleet) | Self::Redis(fleet) => fleet,
        }
    }

    pub fn fleet_mut(&mut self) -> &mut Fleet {
        match self {
            Self::Tenure(cluster) => cluster,
            Self::Etcd(fleet) | Self::Zookeeper(fleet) | Self::Redis(fleet) => fleet,
        }
    }

    /// For rows that measure Tenure alone.
    pub fn cluster(&self) -> &Cluster {
        let Self::Tenure(cluster) = self else { panic!("these servers are not Tenure's") };
        cluster
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.fleet().iter().map(|server| server.pid())
    }

    /// The leader's index. Redis has none, and any will do.
    pub fn leader(&self) -> usize {
        match self {
            Self::Tenure(cluster) => cluster.leader(),
            Self::Etcd(fleet) => test_servers::etcd::leader(fleet),
            Self::Zookeeper(fleet) => test_servers::zookeeper::leader(fleet),
            Self::Redis(_) => 0,
        }
    }

    /// Waits until every server takes part.
    pub fn wait_until_whole(&self) {
        let serves = match self {
            Self::Tenure(cluster) => return cluster.wait_until_whole(),
            Self::Etcd(_) => etcd::serves,
            Self::Zookeeper(_) => zookeeper::serves,
            Self::Redis(_) => redis::serves,
        };
        for server in self.fleet().iter() {
            wait_for("a server to serve", || serves(&server.address).then_some(()));
        }
    }

    /// Connects workers. Whatever a recipe can set up ahead is set up here, outside the timing.
    pub async fn crew(&self, recipe: Recipe, load: Load) -> Result<Crew> {
        let mut addresses: Vec<_> = self.fleet().iter().map(|node| node.address.clone()).collect();
        addresses.rotate_left(self.leader());
        self.crew_at(addresses, recipe, load).await
    }

    /// The same, for workers that know only `addresses`.
    pub async fn crew_at(
        &self,
        addresses: Vec<String>,
        recipe: Recipe,
        load: Load,
    ) -> Result<Crew> {
        static CREWS: AtomicU32 = AtomicU32::new(0);
        let space = format!("bench-{:03}", CREWS.fetch_add(1, Ordering::Relaxed));
        let plan = Plan { load, addresses, space, retries: Rc::default() };
        let url = |scheme| move |known: &[String]| format!("{scheme}://{}", known.join(","));
        let (locks, clients) = match (self, recipe) {
            (Self::Tenure(_), Recipe::Unary) => (tenure::unary(&plan).await?, vec![]),
            (Self::Tenure(cluster), _) => {
                tenure::crew(&plan, |known| cluster.url_of(known, "client"), recipe).await?
            }
            (Self::Etcd(_), Recipe::Adapter) => tenure::crew(&plan, url("etcd"), recipe).await?,
            (Self::Zookeeper(_), Recipe::Adapter) => {
                tenure::crew(&plan, url("zookeeper"), recipe).await?
            }
            (Self::Redis(_), Recipe::Adapter) => tenure::crew(&plan, url("redis"), recipe).await?,
            (Self::Etcd(_), _) => (etcd::locks(&plan, recipe).await?, vec![]),
            (Self::Zookeeper(_), _) => (zookeeper::locks(&plan, recipe).await?, vec![]),
            (Self::Redis(_), _) => (redis::locks(&plan).await?, vec![]),
        };
        Ok(Crew { locks, keys: load.keys, clients, retries: plan.retries })
    }
}
