//! A node's options, and the checks on them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::model::limits::{self, MEMBERS_MAX, check_duration};
use crate::model::{Error, Result, check_reachable, port_of};

/// How to run a [`Node`](super::Node). The default is a cluster of one, on `127.0.0.1:7420`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeConfig {
    /// Which of the `peers` this node is.
    pub id: u64,
    /// The `HOST:PORT` for clients and peers alike. A cluster of one may ask for port 0.
    pub listen: String,
    /// The data directory, created if it is missing.
    pub dir: PathBuf,
    /// Every node's address by its id, this one's included. Empty for a cluster of one.
    pub peers: BTreeMap<u64, String>,
    /// The `HOST:PORT` at which others reach this node, if not its address in `peers`, or else
    /// the one that it listens on.
    pub advertise: Option<String>,
    /// With an empty directory, waits to be taken into a cluster, and never founds one.
    pub join: bool,
    /// Allows listening beyond loopback, where anyone who can connect can do anything.
    pub insecure: bool,
    /// The least log between two checkpoints. It is never less than the last checkpoint's size.
    pub checkpoint_bytes: u64,
    /// How often the replicas compare digests of their state, while it changes.
    #[serde(deserialize_with = "duration")]
    pub digest_interval: Duration,
}

impl Default for NodeConfig {
    fn default() -> Self {
        Self {
            id: 1,
            listen: "127.0.0.1:7420".into(),
            dir: "tenure-data".into(),
            peers: BTreeMap::new(),
            advertise: None,
            join: false,
            insecure: false,
            checkpoint_bytes: 32 << 20,
            digest_interval: Duration::from_secs(60),
        }
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    crate::config::parse_duration(&String::deserialize(deserializer)?)
        .map_err(serde::de::Error::custom)
}

impl NodeConfig {
    pub(super) fn validate(&self) -> Result<()> {
        let Self { id, peers, .. } = self;
        let listens_anywhere = port_of(&self.listen)? == 0;
        if let Ok(address) = self.listen.parse() {
            self.check_exposure(address)?;
        }
        self.advertise.as_deref().map(check_reachable).transpose()?;
        check_duration("digest interval", self.digest_interval, &limits::LEASE)?;
        if self.dir.as_os_str().is_empty() {
            return Err(Error::invalid("the data directory's name is empty; pass --dir"));
        }
        if peers.len() > MEMBERS_MAX {
            return Err(Error::invalid(format!(
                "a cluster has at most {MEMBERS_MAX} nodes, not {}",
                peers.len()
            )));
        }
        if !peers.is_empty() && !peers.contains_key(id) {
            return Err(Error::invalid(format!(
                "--peers has no node {id}; it must list every node, this one too"
            )));
        }
        for (peer, address) in peers {
            if port_of(address)? == 0 || listens_anywhere {
                return Err(Error::invalid("peers cannot find a node on port 0; choose a port"));
            }
            if let Some((other, _)) = peers.range(..peer).find(|(_, other)| *other == address) {
                return Err(Error::invalid(format!(
                    "nodes {other} and {peer} share {address}; give each its own address"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn check_exposure(&self, address: SocketAddr) -> Result<()> {
        if self.insecure || address.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "anyone who can reach {address} could take or revoke any lock; \
             listen on loopback, or pass --insecure on a network that you trust"
        )))
    }
}
