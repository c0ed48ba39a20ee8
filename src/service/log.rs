//! The replicated log, as the service sees it. Raft implements it, and so does memory.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use crate::model::{
    Backup, Batch, Histogram, Leadership, MemberChange, Result, Status, no_cluster,
};
use crate::wire::Link;

/// Who leads, as far as this node knows.
#[derive(Clone, Default)]
pub(crate) enum Leader {
    /// Nobody is known to. That includes a leader that has not heard from a majority for an
    /// election timeout, and a node that is shutting down.
    #[default]
    Unknown,
    /// This node.
    Me(Leadership),
    /// Another node.
    #[cfg_attr(not(feature = "node"), expect(dead_code, reason = "only Raft has other nodes"))]
    Other {
        leadership: Leadership,
        /// Where its peers reach it.
        address: String,
        /// A forwarding link to it: see `GrpcLink::forwarding`.
        link: Arc<dyn Link>,
    },
}

impl Leader {
    pub(super) fn leadership(&self) -> Option<Leadership> {
        match self {
            Self::Unknown => None,
            Self::Me(leadership) | Self::Other { leadership, .. } => Some(*leadership),
        }
    }
}

/// How far one replica has come.
#[cfg(feature = "node")]
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    /// Whether the committed membership counts this directory's vote, on both sides of a change.
    pub votes: bool,
    /// How many entries it has applied.
    pub applied: u64,
    /// How many it knows the cluster to have committed.
    pub committed: u64,
}

/// An ordered, durable log that hands each committed batch to the [`Machine`](super::Machine).
#[async_trait]
pub(crate) trait Log: Send + Sync + 'static {
    /// Changes only when the leader does: every change makes clients reconnect.
    fn leader(&self) -> watch::Receiver<Leader>;

    /// Appends `batch` if `leadership` still stands. This resolves once the batch has its place
    /// behind those proposed before it, and the future that it yields once the batch was applied
    /// here. An error from that means that the outcome is unknown.
    async fn propose(&self, leadership: Leadership, batch: Batch)
    -> BoxFuture<'static, Result<()>>;

    /// Has a majority confirm that this node leads, then waits until it has applied all that was
    /// committed before the call.
    async fn catch_up(&self) -> Result<()>;

    /// This node's view, at once. The service fills in `quorum`, `sessions` and `claims`.
    fn status(&self) -> Status;

    /// None while this node has stepped aside or stopped.
    #[cfg(feature = "node")]
    fn standing(&self) -> Option<Standing> {
        None
    }

    /// How long its appends have taken to become durable.
    fn sync_times(&self) -> Histogram {
        Histogram::default()
    }

    /// Changes the members. Only the leader can.
    async fn change_members(&self, _: MemberChange) -> Result<()> {
        Err(no_cluster())
    }

    /// Copies what has been applied here.
    async fn backup(&self) -> Result<Backup> {
        Err(no_cluster())
    }
}
