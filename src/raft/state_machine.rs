//! openraft's state machine traits, over the service's [`Machine`].

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::audit::Digests;
use super::checkpoint::{Checkpoints, Source};
use super::disk::Disk;
use super::{LeaderId, LogId, Membership, Proposal, Snapshot, SnapshotMeta, Types};
use crate::model::{Batch, Leadership};
use crate::service::Machine;
use crate::state::Frozen;
use crate::storage::damaged;
use crate::wire::decode_batch;

/// A node that is catching up lets its other tasks run after applying this much.
const BYTES_PER_TURN: usize = 256 << 10;

pub(super) struct StateMachine {
    machine: Machine,
    applied: SnapshotMeta,
    pub checkpoints: Arc<Checkpoints>,
    digests: Arc<Digests>,
    /// Cancelled once this can no longer touch the machine.
    pub dropped: CancellationToken,
    _alive: DropGuard,
}

impl StateMachine {
    /// Sets `machine` to the checkpoint from which the log will be replayed.
    pub async fn recover(
        disk: Arc<Disk>,
        machine: Machine,
        digests: Arc<Digests>,
    ) -> io::Result<Self> {
        let (checkpoints, applied, state) = Checkpoints::recover(disk).await?;
        machine.restore(state);
        let dropped = CancellationToken::new();
        let _alive = dropped.clone().drop_guard();
        Ok(Self { machine, applied, checkpoints, digests, dropped, _alive })
    }
}

/// The batch in the entry `id`, and the leadership that wrote it.
pub(super) fn read_batch(id: LogId, bytes: Bytes) -> io::Result<(Leadership, Batch)> {
    let batch = decode_batch(bytes)
        .map_err(|error| damaged(format_args!("entry {}: {error}", id.index)))?;
    Ok((Leadership { term: id.leader_id.term, node: id.leader_id.node_id }, batch))
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Source;
    type SnapshotBuilder = Builder;

    async fn applied_state(
        &mut self,
    ) -> io::Result<(Option<LogId>, StoredMembership<LeaderId, Membership>)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut turn_bytes = 0;
        while let Some((entry, responder)) = entries.try_next().await? {
            let id = entry.log_id;
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(Proposal::Batch(bytes)) => {
                    turn_bytes += bytes.len();
                    self.checkpoints.count(bytes.len());
                    let (leadership, batch) = read_batch(id, bytes)?;
                    self.machine.apply(leadership, batch);
                }
                EntryPayload::Normal(Proposal::Audit) => self.digests.take(id.index, &self.machine),
                EntryPayload::Membership(membership) => {
                    self.applied.last_membership = StoredMembership::new(Some(id), membership);
                }
            }
            self.applied.last_log_id = Some(id);
            if let Some(responder) = responder {
                responder.send(());
            }
            if turn_bytes >= BYTES_PER_TURN {
                turn_bytes = 0;
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        self.checkpoints.begin();
        let (checkpoints, meta) = (self.checkpoints.clone(), self.applied.clone());
        Builder { checkpoints, meta, state: self.machine.freeze() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, source: Source) -> io::Result<()> {
        self.machine.restore(self.checkpoints.install(meta, source).await?);
        self.applied = meta.clone();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.checkpoints.newest())
    }
}

/// A frozen state on its way to the disk.
pub(super) struct Builder {
    checkpoints: Arc<Checkpoints>,
    meta: SnapshotMeta,
    state: Frozen,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Source;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.checkpoints.save(self.meta.clone(), self.state.clone()).await
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;
    use crate::raft::log_store::LogStore;
    use crate::storage::DataDir;

    struct OnRealFiles;

    impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for OnRealFiles {
        async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<Types>> {
            let dir = tempfile::tempdir().unwrap();
            let disk = Disk::open(Arc::new(DataDir::new(dir.path())), 1).await.unwrap();
            let digests = Digests::new(disk.storage.clone());
            let machine = StateMachine::recover(disk.clone(), Machine::default(), digests).await;
            Ok((dir, LogStore(disk), machine.unwrap()))
        }
    }

    #[tokio::test]
    async fn storage_passes_openrafts_suite() {
        Box::pin(Suite::test_all(OnRealFiles)).await.unwrap();
    }
}
