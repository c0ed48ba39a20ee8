//! Fair locks with fencing tokens, semaphores and stock, on a small Raft cluster.

#![warn(missing_docs)]

#[cfg(not(unix))]
compile_error!("Tenure needs a Unix system; elsewhere, call a cluster over gRPC");
#[cfg(all(unix, feature = "node", not(any(target_os = "linux", target_vendor = "apple"))))]
compile_error!("a node needs Linux or macOS; build the client with `default-features = false`");

// The command line names the library as its users do.
#[cfg(feature = "cli")]
extern crate self as tenure;

pub mod blocking;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
pub mod client;
pub mod clock;
pub mod config;
pub mod guarded;
pub mod model;
#[cfg(feature = "node")]
mod node;
pub mod provider;
#[cfg(feature = "node")]
mod raft;
#[cfg(feature = "node")]
mod server;
mod service;
#[cfg(feature = "sql")]
pub mod sql;
#[doc(hidden)]
pub mod state;
#[cfg(feature = "node")]
pub mod storage;
pub mod testing;
#[doc(hidden)]
pub mod wire;

pub use self::config::Config;
pub use client::{
    ClaimBuilder, Client, ClientBuilder, Detached, Election, Fallback, Guard, Leader, OnLost,
    Owner, Permit, Stock,
};
pub use guarded::{Registry, current};
pub use model::{Error, ErrorKind, Handle, Result, SemaphoreLimits, Token};
#[cfg(feature = "node")]
pub use node::{Node, NodeConfig, Recovered, Recovery};
#[cfg(feature = "opentelemetry")]
pub use opentelemetry;
pub use tenure_macros::{
    cluster_lock, etcd_lock, local_lock, lock, permit, redis_lock, zookeeper_lock,
};
