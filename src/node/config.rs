//! A node's options, and the checks on them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::config::SecurityFiles;
use crate::model::limits::{self, MEMBERS_MAX, check_duration};
use crate::model::{Error, Result, check_reachable, port_of};
use crate::wire::tls::host_of;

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
    /// The PEM file of the CAs that issue nodes' and clients' certificates. This and the next three
    /// secure the node, and go together. It follows changes to the files.
    pub tls_ca: Option<PathBuf>,
    /// The PEM file of this node's certificate.
    pub tls_cert: Option<PathBuf>,
    /// The PEM file of that certificate's key.
    pub tls_key: Option<PathBuf>,
    /// The TOML or YAML file that says who may call.
    pub identities: Option<PathBuf>,
    /// Lets an unsecured node listen beyond loopback, where anyone who can connect can do anything.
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
            tls_ca: None,
            tls_cert: None,
            tls_key: None,
            identities: None,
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
        let is_loopback = address.ip().to_canonical().is_loopback();
        if self.security_files()?.is_some() || self.insecure || is_loopback {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "anyone who can reach {address} could take or revoke any lock; secure the node with \
             `tenure init`, listen on loopback, or pass --insecure on a network that you trust"
        )))
    }

    /// Where others reach it, if that is stated.
    fn own_address(&self) -> Option<&String> {
        self.advertise.as_ref().or(self.peers.get(&self.id))
    }

    /// None if the node is unsecured.
    pub(super) fn security_files(&self) -> Result<Option<SecurityFiles>> {
        let given = [&self.tls_ca, &self.tls_cert, &self.tls_key, &self.identities];
        match given.map(Clone::clone) {
            [None, None, None, None] => Ok(None),
            [Some(ca), Some(cert), Some(key), Some(identities)] => {
                let host = self.own_address().map(|address| host_of(address).to_owned());
                Ok(Some(SecurityFiles { tls: [ca, cert, key], identities, host }))
            }
            given => {
                let names = ["tls_ca", "tls_cert", "tls_key", "identities"].into_iter().zip(given);
                let missing: Vec<_> = names.filter(|it| it.1.is_none()).map(|it| it.0).collect();
                Err(Error::invalid(format!("a secured node also needs {}", missing.join(", "))))
            }
        }
    }

    /// The names that a browser may know it by, if loopback is all that protects it.
    pub(super) fn names_for_browsers(&self) -> Option<Vec<String>> {
        let addresses = self.own_address().into_iter().chain([&self.listen]);
        (self.identities.is_none() && !self.insecure)
            .then(|| addresses.map(|address| host_of(address).into()).collect())
    }
}
