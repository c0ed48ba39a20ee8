//! Comparing digests of the state, so that a replica that has diverged stops.
//!
//! The leader writes an audit entry now and then. Each replica digests its state as of that entry,
//! off the runtime, and asks the voters for theirs.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::pace::paced;
use super::{Proposal, Raft, Replica, metrics};
use crate::service::Machine;
use crate::state::Record;
use crate::storage::{Storage, damaged};

const DIGESTS_KEPT: usize = 4;
const POLL: Duration = Duration::from_millis(250);

/// This replica's latest digests.
pub(super) struct Digests {
    storage: Arc<dyn Storage>,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    by_index: BTreeMap<u64, Bytes>,
    is_busy: bool,
}

impl Digests {
    pub fn new(storage: Arc<dyn Storage>) -> Arc<Self> {
        Arc::new(Self { storage, book: Mutex::default() })
    }

    /// Starts on a digest of the state as it stands, unless the last is still being taken.
    pub fn take(self: &Arc<Self>, index: u64, machine: &Machine) {
        if std::mem::replace(&mut self.book.lock().is_busy, true) {
            return;
        }
        let (digests, state) = (self.clone(), machine.freeze());
        self.storage.spawn(Box::new(move || {
            let digest =
                Bytes::copy_from_slice(&Record::digest(paced(state.records())).to_be_bytes());
            let mut book = digests.book.lock();
            book.is_busy = false;
            book.by_index.insert(index, digest);
            if book.by_index.len() > DIGESTS_KEPT {
                book.by_index.pop_first();
            }
        }));
    }

    pub fn latest(&self) -> BTreeMap<u64, Bytes> {
        self.book.lock().by_index.clone()
    }
}

/// The answer that more than half of `electorate` gave.
pub(super) fn majority<T: Ord>(answers: impl Iterator<Item = T>, electorate: usize) -> Option<T> {
    let mut counts = BTreeMap::new();
    answers.for_each(|answer| *counts.entry(answer).or_insert(0) += 1);
    counts.into_iter().find(|(_, count)| 2 * count > electorate).map(|(answer, _)| answer)
}

/// Why a diverged directory is of no more use.
pub(super) fn diverged() -> io::Error {
    damaged(
        "its state has diverged from the majority's, so keep a copy of its data directory for a bug report",
    )
}

impl Replica {
    /// While this node leads, writes an audit entry whenever there is something new to audit.
    pub(super) async fn call_audits(&self, raft: &Raft) {
        let mut audited = None;
        loop {
            tokio::time::sleep(self.settings.digest_interval).await;
            let now = metrics(raft);
            if now.state.is_leader()
                && now.last_applied != audited
                && now.membership_config.nodes().nth(1).is_some()
                && let Ok(written) = raft.client_write(Proposal::Audit).await
            {
                audited = Some(written.log_id);
            }
        }
    }

    /// Returns if most voters agree on a digest that is not this replica's.
    pub(super) async fn found_diverged(&self, raft: &Raft) -> io::Error {
        let mut confirmed = 0;
        loop {
            tokio::time::sleep(POLL).await;
            let mine = self.digests.latest().split_off(&(confirmed + 1));
            if mine.is_empty() {
                continue;
            }
            let (voters, electorate) = self.ask_voters(raft, &mine).await;
            for (index, digest) in &mine {
                match majority(voters.iter().filter_map(|theirs| theirs.get(index)), electorate) {
                    Some(agreed) if agreed == digest => confirmed = *index,
                    Some(_) => {
                        tracing::error!(index, "this replica's digest differs from the majority's");
                        // A restart must not put the same state back in service.
                        let marked = self.disk.update(|identity| identity.diverged = true).await;
                        if let Err(error) = marked {
                            tracing::error!(%error, "could not mark the directory as diverged");
                        }
                        return diverged();
                    }
                    None => {}
                }
            }
        }
    }

    /// The digests of the voters that answer, and the number of voters.
    async fn ask_voters(
        &self,
        raft: &Raft,
        mine: &BTreeMap<u64, Bytes>,
    ) -> (Vec<BTreeMap<u64, Bytes>>, usize) {
        let now = &metrics(raft);
        let answers = join_all(now.membership_config.voter_ids().map(|voter| async move {
            if voter == now.id {
                return Some(mine.clone());
            }
            let address = self.peers.address(now.membership_config.get_node(&voter)?);
            let there = self.peers.introduce(address).await?;
            (there.directory == voter).then(|| there.digests.into_iter().collect())
        }))
        .await;
        let electorate = answers.len();
        (answers.into_iter().flatten().collect(), electorate)
    }
}
