//! Making a data directory a new cluster of one, offline: from a backup, or from its own log.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use openraft::{EntryPayload, LogIdOptionExt, StoredMembership};

use super::checkpoint::Checkpoints;
use super::disk::Disk;
use super::state_machine::read_batch;
use super::{LeaderId, LogId, Member, Membership, Proposal, SnapshotMeta, audit, backup, convert};
use crate::state::{Output, State};
use crate::storage::{self, Change, Storage, synced};

const REPLAY_BYTES: usize = 4 << 20;

/// A state on its way into a directory, which is held for it. All of this is slow.
pub(crate) struct Rebuild {
    disk: Arc<Disk>,
    checkpoints: Arc<Checkpoints>,
    pub state: State,
    /// Where the state is from, for people.
    pub source: String,
}

fn refuse(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, why)
}

/// Why a node does not start on a directory that is half rewritten.
pub(super) fn unfinished() -> io::Error {
    refuse(
        "a restore or a recovery of its data directory was cut short; \
         run recover again, or empty the directory and restore again",
    )
}

impl Rebuild {
    /// The state in `backup`, bound for an empty `storage`.
    pub async fn from_backup(
        storage: Arc<dyn Storage>,
        node: u64,
        backup: impl Read,
    ) -> io::Result<Self> {
        // First, so that a bad backup leaves no directory behind.
        let (state, source) = backup::read(backup)?;
        let disk = Disk::open(storage, node).await?;
        if disk.identity().cluster.is_some() {
            return Err(refuse("the directory holds a node's data; pass an empty --dir"));
        }
        let (checkpoints, ..) = Checkpoints::recover(disk.clone()).await?;
        Ok(Self { disk, checkpoints, state, source })
    }

    /// All that `storage` holds, committed or not: its lost peers may have committed any of it.
    pub async fn from_log(storage: Arc<dyn Storage>, node: u64) -> io::Result<Self> {
        let disk = Disk::open(storage, node).await?;
        if disk.identity().diverged {
            return Err(audit::diverged());
        }
        let (checkpoints, meta, mut state) = Checkpoints::recover(disk.clone()).await?;
        let mut next = meta.last_log_id.next_index();
        loop {
            let entries = disk.storage.read(next..u64::MAX, REPLAY_BYTES)?;
            if entries.is_empty() {
                break;
            }
            for entry in entries {
                let entry = convert::load_entry(entry)?;
                next = entry.log_id.index + 1;
                if let EntryPayload::Normal(Proposal::Batch(bytes)) = entry.payload {
                    let (leadership, batch) = read_batch(entry.log_id, bytes)?;
                    state.apply(leadership, batch, &mut Output::default());
                }
            }
        }
        if next == 0 {
            return Err(refuse("the directory holds no state; recover another node's"));
        }
        let cluster = disk.identity().cluster.unwrap_or_default();
        let source = format!("cluster {cluster:016x} at entry {}", next - 1);
        Ok(Self { disk, checkpoints, state, source })
    }

    /// Makes the state the directory's, and returns the new cluster's id.
    pub async fn finish(self) -> io::Result<u64> {
        let Self { disk, checkpoints, state, .. } = self;
        // With new ids, the old cluster's nodes and this one refuse each other.
        let directory = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let mut identity = disk.identity();
        (identity.directory, identity.cluster) = (directory, Some(directory));
        disk.storage.save_identity(&storage::Identity { unfinished: true, ..identity })?;

        // The checkpoint stands for an entry past all that there are, which are then purged.
        let log = disk.storage.log_state()?;
        let newest = checkpoints.newest().and_then(|it| it.meta.last_log_id);
        let ends = [log.last.map(LogId::from), newest].into_iter().flatten();
        let terms = ends.clone().map(|id| id.leader_id.term).chain(log.vote.map(|it| it.term));
        let leader = LeaderId { term: terms.max().unwrap_or(0) + 1, node_id: directory };
        let last = LogId::new(leader, ends.map(|id| id.index).max().unwrap_or(0) + 1);
        // Its address is recorded when the cluster grows.
        let me =
            BTreeMap::from([(directory, Member { id: identity.node, address: String::new() })]);
        let alone = Membership::new(vec![BTreeSet::from([directory])], me);
        let last_membership = StoredMembership::new(Some(last), alone.map_err(io::Error::other)?);
        let vote = storage::Vote { term: leader.term, leader: directory, committed: false };
        disk.storage.write(Change::Vote(vote))?;
        let meta = SnapshotMeta { last_log_id: Some(last), last_membership };
        checkpoints.save(meta, state.freeze()).await?;
        disk.storage.write(Change::Purge(last.into()))?;
        synced(&*disk.storage).await?;
        disk.storage.save_identity(&storage::Identity { unfinished: false, ..identity })?;
        Ok(directory)
    }
}
