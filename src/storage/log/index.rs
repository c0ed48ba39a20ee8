//! The log in memory: its state, where each entry is on disk, and the data of the latest.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use bytes::Bytes;

use super::sectors::Extent;
use crate::storage::{Change, Entry, LogState, Position};

/// How much of what is on disk is also kept here, for followers that are a little behind.
const CACHE_BYTES: usize = 2 << 20;
/// What a cached entry counts as, besides its data.
const ENTRY_BYTES: usize = 256;

/// The write that holds an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub file: u64,
    pub extent: Extent,
}

#[derive(Clone)]
pub(super) enum Found {
    Cached(Entry),
    Stored(Position, Place),
}

/// Three runs of entries, in this order.
#[derive(Default)]
pub(super) struct Index {
    pub state: LogState,
    stored: VecDeque<(Position, Place)>,
    cached: VecDeque<(Entry, Place)>,
    unwritten: VecDeque<Entry>,
    cached_bytes: usize,
    /// How many of the unwritten are in the write that is under way.
    writing: usize,
}

fn weight(data: &Bytes) -> usize {
    data.len() + ENTRY_BYTES
}

impl Index {
    fn len(&self) -> usize {
        self.stored.len() + self.cached.len() + self.unwritten.len()
    }

    pub fn change(&mut self, change: &Change) -> io::Result<()> {
        match *change {
            Change::Vote(vote) => self.state.vote = Some(vote),
            Change::Commit(position) => self.state.committed = Some(position),
            Change::Append(ref entry) => {
                let index = entry.position.index;
                if self.len() > 0 && self.state.last.map(|last| last.index + 1) != Some(index) {
                    return Err(io::Error::other(format!("entry {index} is not the log's next")));
                }
                self.unwritten.push_back(entry.clone());
            }
            Change::Truncate(from) => {
                while self.unwritten.pop_back_if(|entry| entry.position.index >= from).is_some() {}
                while self.cached.pop_back_if(|it| it.0.position.index >= from).is_some() {}
                while self.stored.pop_back_if(|it| it.0.index >= from).is_some() {}
                self.writing = self.writing.min(self.unwritten.len());
                self.reweigh();
            }
            Change::Purge(position) => {
                let upto = position.index;
                while self.stored.pop_front_if(|it| it.0.index <= upto).is_some() {}
                while self.cached.pop_front_if(|it| it.0.position.index <= upto).is_some() {}
                while self.unwritten.pop_front_if(|entry| entry.position.index <= upto).is_some() {
                    self.writing = self.writing.saturating_sub(1);
                }
                self.state.purged = self.state.purged.max(Some(position));
                self.reweigh();
            }
        }
        self.state.last = (self.unwritten.back().or(self.cached.back().map(|it| &it.0)))
            .map(|entry| entry.position)
            .or(self.stored.back().map(|it| it.0))
            .or(self.state.purged);
        Ok(())
    }

    fn reweigh(&mut self) {
        self.cached_bytes = self.cached.iter().map(|(entry, _)| weight(&entry.data)).sum();
    }

    /// Notes that every entry so far is being written.
    pub fn begin_write(&mut self) {
        self.writing = self.unwritten.len();
    }

    /// Notes where they went, but for any that have been removed meanwhile.
    pub fn end_write(&mut self, place: Place) {
        for entry in self.unwritten.drain(..std::mem::take(&mut self.writing)) {
            self.cached_bytes += weight(&entry.data);
            self.cached.push_back((entry, place));
        }
        // The last stays however large it is: it has yet to be applied.
        while self.cached_bytes > CACHE_BYTES
            && self.cached.len() > 1
            && let Some((entry, place)) = self.cached.pop_front()
        {
            self.cached_bytes -= weight(&entry.data);
            self.stored.push_back((entry.position, place));
        }
    }

    /// The first file that holds an entry.
    pub fn oldest_file(&self) -> Option<u64> {
        let stored = self.stored.front().map(|it| it.1);
        Some(stored.or(self.cached.front().map(|it| it.1))?.file)
    }

    /// Those of `indexes` that there are entries for.
    pub fn existing(&self, indexes: Range<u64>) -> Range<u64> {
        let end = self.state.last.map_or(0, |last| last.index + 1);
        indexes.start.max(end - self.len() as u64)..indexes.end.min(end)
    }

    pub fn find(&self, index: u64) -> Option<Found> {
        let at = usize::try_from(index.checked_sub(self.existing(0..0).start)?).ok()?;
        if let Some(&(position, place)) = self.stored.get(at) {
            return Some(Found::Stored(position, place));
        }
        let at = at - self.stored.len();
        let entry = self.cached.get(at).map(|it| &it.0);
        entry.or_else(|| self.unwritten.get(at - self.cached.len())).cloned().map(Found::Cached)
    }
}
