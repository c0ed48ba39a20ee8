//! The replicated [`Log`], on openraft.
//!
//! A [`Replica`] outlives any one Raft instance: when the disk fills, it stops the instance and
//! later starts another ([`lifecycle`]). Beside each instance run its duties: [`forming`],
//! [`rejoin`], [`failover`], [`audit`], [`checkpoint`] and telling the service who leads
//! ([`leader`]).

mod audit;
mod backup;
mod checkpoint;
mod convert;
mod disk;
mod failover;
mod forming;
mod inbound;
mod leader;
mod lifecycle;
mod log_store;
mod members;
mod outbound;
mod pace;
mod peers;
mod rebuild;
mod rejoin;
mod state_machine;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use openraft::async_runtime::WatchReceiver;
use openraft::impls::ProgressResponder;
use openraft::{LogIdOptionExt, ReadPolicy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, Semaphore, watch};

use self::audit::Digests;
use self::disk::Disk;
use self::peers::Peers;
pub(crate) use self::rebuild::Rebuild;
use self::state_machine::StateMachine;
use crate::model::{
    Backup, Batch, Error, ErrorKind, Histogram, Leadership, MemberChange, Result, Status,
};
use crate::service::{Leader, Log, Machine, Standing};
use crate::wire::encode_batch;

const HEARTBEAT: Duration = Duration::from_millis(50);
pub(crate) const ELECTION: Range<Duration> = Duration::from_millis(150)..Duration::from_millis(200);
/// By then an election is under way: openraft lets the leader's lease of `ELECTION.end` run out
/// before it starts the election timer.
const SILENCE: Duration = ELECTION.end.saturating_mul(3);

openraft::declare_raft_types!(
    /// The node id is the directory id.
    Types: D = Proposal, R = (), Node = Member
);

type Raft = openraft::Raft<Types, StateMachine>;
type Metrics = openraft::RaftMetrics<Types>;
type LeaderId = openraft::impls::leader_id_adv::LeaderId<u64, u64>;
type LogId = openraft::LogId<LeaderId>;
type Vote = openraft::Vote<LeaderId>;
type Membership = openraft::Membership<u64, Member>;
type Entry = openraft::Entry<LeaderId, openraft::EntryPayload<Proposal, Membership>>;
type SnapshotMeta = openraft::SnapshotMeta<LeaderId, Membership>;
type Snapshot = openraft::Snapshot<LeaderId, Membership, checkpoint::Source>;

/// What an entry asks of the state machine. openraft demands serde, but never uses it.
#[derive(Clone, Serialize, Deserialize)]
enum Proposal {
    /// An encoded [`Batch`].
    Batch(#[serde(skip)] Bytes),
    /// Take a digest of the state.
    Audit,
}

// openraft logs entries, and a batch holds secrets.
impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batch(bytes) => write!(f, "a batch of {} bytes", bytes.len()),
            Self::Audit => f.write_str("an audit"),
        }
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// What the membership records of a directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Member {
    /// The id that the operator gave it.
    id: u64,
    address: String,
}

/// A replica's options.
pub(crate) struct Settings {
    pub id: u64,
    /// Every node's address by its id, this one's included.
    pub peers: BTreeMap<u64, String>,
    /// Whether an empty directory waits to be taken in, and never founds a cluster.
    pub joins: bool,
    pub checkpoint_bytes: u64,
    pub digest_interval: Duration,
    /// The bounds of the election timer: [`ELECTION`], but for a test that rules the timer out.
    pub election: Range<Duration>,
}

impl Settings {
    fn address(&self) -> &str {
        &self.peers[&self.id]
    }

    /// Whether an empty directory would become a cluster without asking anyone.
    fn founds_alone(&self) -> bool {
        self.peers.len() == 1 && !self.joins
    }
}

/// This node's part in the cluster.
pub(crate) struct Replica {
    settings: Settings,
    disk: Arc<Disk>,
    peers: Arc<Peers>,
    machine: Machine,
    /// None while the node has stepped aside or stopped.
    raft: Mutex<Option<Raft>>,
    leader: watch::Sender<Leader>,
    digests: Arc<Digests>,
    /// Signalled when a stream from a leader breaks off.
    cut_off: Arc<Notify>,
    backups: Arc<Semaphore>,
    fate: OnceLock<forming::Fate>,
}

impl Replica {
    fn raft(&self) -> Result<Raft> {
        let out = || Error::unavailable(format!("node {} is out of service", self.settings.id));
        self.raft.lock().clone().ok_or_else(out)
    }
}

fn metrics(raft: &Raft) -> Metrics {
    raft.metrics().borrow_watched().clone()
}

#[async_trait]
impl Log for Replica {
    fn leader(&self) -> watch::Receiver<Leader> {
        self.leader.subscribe()
    }

    async fn propose(
        &self,
        leadership: Leadership,
        batch: Batch,
    ) -> BoxFuture<'static, Result<()>> {
        // If the write cannot be submitted, the responder is dropped, which reports it.
        let (responder, applied) = ProgressResponder::complete_only();
        if let Ok(raft) = self.raft() {
            let leader = LeaderId { term: leadership.term, node_id: leadership.node };
            let write = raft.write(Proposal::Batch(encode_batch(batch)));
            _ = write.with_leader(leader).responder(responder).await;
        }
        Box::pin(async move {
            match applied.await {
                Ok(Ok(_)) => Ok(()),
                // An entry that was discarded here may yet be committed by the next leader.
                _ => {
                    Err(Error::new(ErrorKind::OutcomeUnknown, "the leader changed during a write"))
                }
            }
        })
    }

    async fn catch_up(&self) -> Result<()> {
        // Never `LeaseRead`: `failover` ends a leader's lease without its consent.
        match self.raft()?.ensure_linearizable(ReadPolicy::ReadIndex).await {
            // If the node has given up on its leadership meanwhile, its status would contradict this.
            Ok(_) if matches!(*self.leader.borrow(), Leader::Me(_)) => Ok(()),
            _ => Err(Error::unavailable("no majority has confirmed that this node leads")),
        }
    }

    fn status(&self) -> Status {
        self.describe()
    }

    fn standing(&self) -> Option<Standing> {
        let now = metrics(&self.raft().ok()?);
        let configs = now.committed_membership_config.membership().get_joint_config();
        Some(Standing {
            votes: !configs.is_empty() && configs.iter().all(|voters| voters.contains(&now.id)),
            applied: now.last_applied.next_index(),
            committed: now.cluster_committed.next_index(),
        })
    }

    fn sync_times(&self) -> Histogram {
        self.disk.sync_times.lock().clone()
    }

    async fn change_members(&self, change: MemberChange) -> Result<()> {
        self.change(change).await
    }

    async fn backup(&self) -> Result<Backup> {
        self.take_backup().await
    }
}
