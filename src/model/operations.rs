//! What operators ask of a cluster: changes to its members, and backups.

use std::fmt;

use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::{Error, ErrorKind, Result};

/// A change to a cluster's members. Repeating one does no harm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemberChange {
    /// Takes in the node that runs at `address`, as a learner. It votes once it has caught up.
    Add {
        /// The id that it was started with.
        id: u64,
        /// The `HOST:PORT` at which its peers reach it.
        address: String,
    },
    /// Removes the member with this id.
    Remove(u64),
    /// Makes the member with this id the leader.
    Lead(u64),
}

impl fmt::Display for MemberChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add { id, address } => write!(f, "add node {id} at {address:?}"),
            Self::Remove(id) => write!(f, "remove node {id}"),
            Self::Lead(id) => write!(f, "make node {id} the leader"),
        }
    }
}

/// A copy of a cluster's state, on its way from the leader. It holds claims' secret handles.
pub struct Backup {
    /// Its length.
    pub bytes: u64,
    /// Its contents, in order. The stream ends with an error rather than stop short.
    pub chunks: BoxStream<'static, Result<Bytes>>,
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backup").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

/// The refusal of a provider that is not a cluster of Tenure's own.
pub(crate) fn no_cluster() -> Error {
    Error::new(ErrorKind::Unsupported, "only a Tenure cluster has members to change and backups")
}

/// Checks that `address` is `HOST:PORT`, and gives the port.
pub(crate) fn port_of(address: &str) -> Result<u16> {
    let is_host = |host: &str| host.len() <= 253 && url::Host::parse(host).is_ok();
    let port = address.rsplit_once(':').filter(|(host, _)| is_host(host));
    port.and_then(|(_, port)| port.parse().ok()).ok_or_else(|| {
        Error::invalid(format!(
            "{address:?} is not an address; write it as HOST:PORT, like 127.0.0.1:7420"
        ))
    })
}

/// Checks an address at which other machines are to reach a node.
#[cfg(feature = "node")]
pub(crate) fn check_reachable(address: &str) -> Result<()> {
    let is_wildcard = |it: std::net::SocketAddr| it.ip().is_unspecified();
    if port_of(address)? == 0 || address.parse().is_ok_and(is_wildcard) {
        return Err(Error::invalid(format!("peers cannot find a node at {address}")));
    }
    Ok(())
}
