//! The providers that the suite runs on, and how each is started.

use std::any::Any;
use std::time::Duration;

use tenure::ClientBuilder;
use tenure::provider::{self, Environment};
use tenure::{Node, NodeConfig};
use test_servers::{Cluster, Fleet, free_address};
use tokio::runtime::Runtime;

#[derive(Clone, Copy)]
pub struct Backend {
    pub name: &'static str,
    /// A URL of its kind, to read capabilities from. It is never dialled.
    pub url_like: &'static str,
    pub reach: Reach,
    /// A short ttl that its servers grant.
    pub ttl: Duration,
    pub start: fn() -> Running,
}

/// How a client gets to a backend's servers.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Reach {
    /// Only from this process.
    InProcess,
    /// By URL, but not through proxies, as the servers send clients on to each other.
    ByUrl,
    /// By URL, also through proxies.
    ByProxy,
}

pub enum Source {
    Url(String),
    InProcess(Box<dyn Fn() -> ClientBuilder + Send + Sync>),
}

pub struct Running {
    pub source: Source,
    /// The servers' addresses, as the URL has them.
    pub addresses: Vec<String>,
    _servers: Box<dyn Any + Send + Sync>,
}

impl Running {
    pub fn at(url: String, addresses: Vec<String>, servers: impl Any + Send + Sync) -> Self {
        Self { source: Source::Url(url), addresses, _servers: Box::new(servers) }
    }

    fn in_process(
        client: impl Fn() -> ClientBuilder + Send + Sync + 'static,
        keep: impl Any + Send + Sync,
    ) -> Self {
        Self {
            source: Source::InProcess(Box::new(client)),
            addresses: Vec::new(),
            _servers: Box::new(keep),
        }
    }
}

pub fn addresses(fleet: &Fleet) -> Vec<String> {
    fleet.iter().map(|server| server.address.clone()).collect()
}

/// A session outlasts a stall of two thirds of this.
const TTL: Duration = Duration::from_secs(4);

pub fn all() -> Vec<Backend> {
    let mut all = vec![
        Backend {
            name: "local",
            url_like: "local://",
            reach: Reach::InProcess,
            ttl: TTL,
            start: local,
        },
        Backend {
            name: "embedded",
            url_like: "tenure://127.0.0.1",
            reach: Reach::InProcess,
            ttl: TTL,
            start: embedded,
        },
        Backend {
            name: "cluster",
            url_like: "tenure://127.0.0.1",
            reach: Reach::ByProxy,
            ttl: TTL,
            start: cluster,
        },
        Backend {
            name: "etcd",
            url_like: "etcd://127.0.0.1",
            reach: Reach::ByProxy,
            ttl: TTL,
            start: etcd,
        },
        Backend {
            name: "zookeeper",
            url_like: "zookeeper://127.0.0.1",
            reach: Reach::ByProxy,
            ttl: TTL,
            start: zookeeper,
        },
    ];
    all.extend(crate::redis::backends(TTL));
    all
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

fn local() -> Running {
    let runtime = runtime();
    let provider =
        runtime.block_on(async { provider::from_url("local://", &Environment::default()) });
    let provider = provider.unwrap();
    Running::in_process(move || ClientBuilder::with_provider(provider.clone()), runtime)
}

/// Three nodes in this process, used through a follower.
fn embedded() -> Running {
    let dir = tempfile::tempdir().unwrap();
    let peers: std::collections::BTreeMap<_, _> = (1..=3).map(|id| (id, free_address())).collect();
    runtime().block_on(async {
        let mut nodes = Vec::new();
        for (&id, listen) in &peers {
            let (listen, dir, peers) =
                (listen.clone(), dir.path().join(id.to_string()), peers.clone());
            nodes.push(
                Node::start(NodeConfig { id, listen, dir, peers, ..NodeConfig::default() })
                    .await
                    .unwrap(),
            );
        }
        for node in &nodes {
            node.ready().await.unwrap();
        }
        let leader = nodes[0].client().status().await.unwrap().leader;
        let follower = nodes.remove(usize::from(leader == Some(1)));
        Running::in_process(move || follower.client_builder(), (nodes, dir))
    })
}

fn cluster() -> Running {
    let cluster = Cluster::start(env!("CARGO_BIN_EXE_tenure-under-test"), 3);
    Running::at(cluster.url(), addresses(&cluster), cluster)
}

fn etcd() -> Running {
    let fleet = test_servers::etcd::start(3);
    Running::at(fleet.url_with("etcd"), addresses(&fleet), fleet)
}

/// With a short tick, as a session lasts for at least two.
fn zookeeper() -> Running {
    let fleet = test_servers::zookeeper::start_quick(3);
    Running::at(fleet.url_with("zookeeper") + "?tick_time=500ms", addresses(&fleet), fleet)
}
