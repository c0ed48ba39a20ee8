//! The rows of the benchmark, each with its targets.

mod adapters;
mod distance;
mod failover;
mod memory;
mod million;
mod overload;
mod races;
mod secure;
mod steady;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use self::million::Ballast;
use crate::figure::Figure;
use crate::lab::{Contender, Lab};
use crate::systems::{Recipe, System};

const TENURE: Contender =
    Contender { name: "Tenure", system: System::Tenure, recipe: Recipe::Usual };
const ETCD: Contender = Contender { name: "etcd", system: System::Etcd, recipe: Recipe::Usual };
const ZOOKEEPER: Contender =
    Contender { name: "ZooKeeper", system: System::Zookeeper, recipe: Recipe::Usual };
const REDIS: Contender =
    Contender { name: "one unsynced Redis", system: System::Redis, recipe: Recipe::Usual };
/// The peers that make the same promises as Tenure.
const SAFE_PEERS: &[&str] = &[ETCD.name, ZOOKEEPER.name];

/// The number of workers that stands for full load.
const FULL_LOAD: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Row {
    /// 1,024 workers on distinct keys
    ManyKeys,
    /// 64 workers on one key
    OneKey,
    /// One worker's time to acquire
    OneClient,
    /// 1,000 clients with one worker each
    ManyClients,
    /// 256 workers on the unary gRPC calls
    Unary,
    /// The etcd:// provider against etcd's Lock API
    EtcdAdapter,
    /// The zookeeper:// provider against the usual recipe
    ZookeeperAdapter,
    /// The redis:// provider against SET NX PX
    RedisAdapter,
    /// The pause after SIGKILL of the leader
    Kill,
    /// The pause after SIGSTOP of the leader
    Stop,
    /// Permits, and reserve-and-confirm, on one hot key
    PermitsAndStock,
    /// Memory per held lock
    Memory,
    /// Throughput with a million locks held by 10,000 sessions
    Million,
    /// With that state, latency in and outside a checkpoint
    Checkpoint,
    /// With that state, a node's restart and its catching up from nothing
    Restart,
    /// Twice the peak rate, offered open-loop
    Overload,
    /// 1 ms and 10 ms between the nodes
    Distance,
    /// TLS and authentication against plain
    Secure,
    /// Elections in ten minutes of full load beside CPU hogs; runs only when named
    Steady,
}

/// Which servers a row runs on. Neighbours on the same stage share them.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    SideBySide,
    Ballasted,
    Alone,
}

impl Row {
    pub fn stage(self) -> Stage {
        match self {
            Self::Million | Self::Checkpoint | Self::Restart => Stage::Ballasted,
            Self::Memory | Self::Overload | Self::Distance | Self::Secure | Self::Steady => {
                Stage::Alone
            }
            _ => Stage::SideBySide,
        }
    }

    pub async fn run(self, lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
        match self {
            Self::ManyKeys => races::many_keys(lab).await,
            Self::OneKey => races::one_key(lab).await,
            Self::OneClient => races::one_client(lab).await,
            Self::ManyClients => races::many_clients(lab).await,
            Self::Unary => races::unary(lab).await,
            Self::PermitsAndStock => races::permits_and_stock(lab).await,
            Self::EtcdAdapter => adapters::on_a_queue(lab, self, ETCD).await,
            Self::ZookeeperAdapter => adapters::on_a_queue(lab, self, ZOOKEEPER).await,
            Self::RedisAdapter => adapters::on_redis(lab).await,
            Self::Kill => failover::kill(lab).await,
            Self::Stop => failover::stop(lab).await,
            Self::Memory => memory::run(lab).await,
            // The rest measure Tenure alone.
            _ if !lab.options.includes(System::Tenure) => Ok(vec![]),
            Self::Million => million::throughput(lab).await,
            Self::Checkpoint => million::checkpoint(lab).await,
            Self::Restart => million::restart(lab).await,
            Self::Overload => overload::run(lab).await,
            Self::Distance => distance::run(lab).await,
            Self::Secure => secure::run(lab).await,
            Self::Steady => steady::run(lab).await,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no row is hidden").get_name())
    }
}
