//! openraft's log traits, over the [`Disk`].

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::time::Instant;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};

use super::disk::Disk;
use super::{Entry, LogId, Types, Vote, convert};
use crate::storage::{Change, synced};

/// A message to a follower ends with the entry that brings it to this size.
const APPEND_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct LogStore(pub Arc<Disk>);

impl LogStore {
    fn write(&self, change: Change) -> io::Result<()> {
        self.0.noted(self.0.storage.write(change))
    }

    async fn write_durably(&self, change: Change) -> io::Result<()> {
        self.write(change)?;
        self.0.noted(synced(&*self.0.storage).await)
    }

    fn read(&self, indexes: Range<u64>, bytes_max: usize) -> io::Result<Vec<Entry>> {
        self.0.storage.read(indexes, bytes_max)?.into_iter().map(convert::load_entry).collect()
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, APPEND_BYTES)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.storage.log_state()?.vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.0.storage.log_state()?;
        Ok(LogState {
            last_purged_log_id: state.purged.map(Into::into),
            last_log_id: state.last.map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.write_durably(Change::Vote((*vote).into())).await
    }

    /// Only a hint for the next start, so it rides along with the next sync.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        let state = self.0.storage.log_state()?;
        let committed = committed.map(Into::into);
        match committed.filter(|_| state.committed < committed && committed <= state.last) {
            Some(position) => self.write(Change::Commit(position)),
            None => Ok(()),
        }
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.0.storage.log_state()?.committed.map(Into::into))
    }

    /// A leader returns before the sync, to replicate meanwhile. A follower has only that to do.
    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        let (me, mut is_mine) = (self.0.identity().directory, false);
        for entry in entries {
            is_mine = entry.log_id.leader_id.node_id == me;
            self.write(Change::Append(convert::store_entry(entry)))?;
        }
        let (disk, began) = (self.0.clone(), Instant::now());
        let done = Box::new(move |outcome| {
            disk.sync_times.lock().record(began.elapsed().as_micros() as u64);
            flushed.io_completed(disk.noted(outcome));
        });
        if is_mine {
            self.0.storage.sync(done)
        } else {
            self.0.storage.sync_in_place(done)
        }
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let state = self.0.storage.log_state()?;
        let from = last.next_index().max(state.purged.map(LogId::from).next_index());
        if from < state.last.map(LogId::from).next_index() {
            self.write(Change::Truncate(from))?;
        }
        Ok(())
    }

    async fn purge(&mut self, upto: LogId) -> io::Result<()> {
        self.write(Change::Purge(upto.into()))?;
        // The sync frees the files. Nothing depends on it, and a failure recurs at the next append.
        let disk = self.0.clone();
        self.0.storage.sync(Box::new(move |outcome| _ = disk.noted(outcome)));
        Ok(())
    }
}
