//! What a node keeps on disk: its identity, the Raft log and checkpoints of the state.
//!
//! [`Storage`] is everything a node asks of a disk, and [`DataDir`] is the real one. The contents
//! of entries and checkpoints are opaque here.

mod checkpoints;
mod data_dir;
mod files;
mod identity;
mod log;
#[cfg(test)]
mod tests;

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub use data_dir::DataDir;
pub use identity::Identity;

/// Names one log entry. Positions order by leadership first, as Raft compares logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// The term in which the entry was written.
    pub term: u64,
    /// The directory id of the leader that wrote it.
    pub leader: u64,
    /// Its place in the log, from zero.
    pub index: u64,
}

/// The candidate that a node supports. Votes only ever rise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Vote {
    /// The term of the election.
    pub term: u64,
    /// The candidate's directory id.
    pub leader: u64,
    /// Whether the candidate is known to have won.
    pub committed: bool,
}

/// One entry of the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Where it stands.
    pub position: Position,
    /// Tells the reader how to decode `data`.
    pub kind: u8,
    /// The payload.
    pub data: Bytes,
}

/// One write to the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Replaces the vote.
    Vote(Vote),
    /// Adds the next entry.
    Append(Entry),
    /// Notes that the log is committed up to here, so that a restart can replay it at once.
    Commit(Position),
    /// Removes the entry with this index and all later ones.
    Truncate(u64),
    /// Removes this entry and all earlier ones. It may lie past the end of the log.
    Purge(Position),
}

/// The sum of all changes to a log, its entries aside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogState {
    /// The latest vote.
    pub vote: Option<Vote>,
    /// The last entry removed from the front.
    pub purged: Option<Position>,
    /// The last entry noted as committed.
    pub committed: Option<Position>,
    /// The last entry, or `purged` if none is left.
    pub last: Option<Position>,
}

/// Hears the outcome of [`Storage::sync`], on any thread.
pub type Synced = Box<dyn FnOnce(io::Result<()>) + Send>;

/// Writes the contents of a checkpoint.
pub type Contents<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

/// A node's disk, and the threads that wait for it.
///
/// The log methods return quickly and are called on the node's runtime. Those marked *slow* are
/// only called from a job given to [`spawn`](Self::spawn). Damage is reported as
/// [`io::ErrorKind::InvalidData`], and lack of space as [`io::ErrorKind::StorageFull`].
pub trait Storage: Send + Sync + 'static {
    /// Runs a job that may block or compute for long. No job waits for another, so a simulation
    /// may run it on the spot.
    fn spawn(&self, job: Box<dyn FnOnce() + Send>);

    /// Takes the disk for the node with this id, and gives an empty one a new identity. Calling it
    /// again starts over from what reached the disk, as a restart would. *Slow.*
    fn open(&self, node: u64) -> io::Result<Identity>;

    /// Waits for writes under way, then lets go of the disk. *Slow.*
    fn close(&self);

    /// Whether there is space to go on writing the log and checkpoints. *Slow.*
    fn has_room(&self) -> bool;

    /// Replaces the identity, atomically and durably. *Slow.*
    fn save_identity(&self, identity: &Identity) -> io::Result<()>;

    /// The state of the log, unsynced changes included.
    fn log_state(&self) -> io::Result<LogState>;

    /// Changes the log. Readers see it at once; it is durable after the next sync.
    fn write(&self, change: Change) -> io::Result<()>;

    /// Makes every earlier change durable, then calls `done`. Calls complete in order.
    fn sync(&self, done: Synced);

    /// As [`sync`](Self::sync), for a caller that has nothing else to do meanwhile. While the disk
    /// is quick, it may block.
    fn sync_in_place(&self, done: Synced) {
        self.sync(done);
    }

    /// The entries that exist in `indexes`, ending early with the one that reaches `bytes_max`.
    fn read(&self, indexes: Range<u64>, bytes_max: usize) -> io::Result<Vec<Entry>>;

    /// The generations of the checkpoints on disk, lowest first. *Slow.*
    fn checkpoints(&self) -> io::Result<Vec<u64>>;

    /// Stores a checkpoint, atomically and durably, in place of any of the same generation. Then
    /// removes all but the two highest generations. *Slow.*
    fn save_checkpoint(&self, generation: u64, contents: Contents<'_>) -> io::Result<()>;

    /// Reads a checkpoint back. The reader outlives the checkpoint's removal. *Slow*, as is the
    /// reader.
    fn read_checkpoint(&self, generation: u64) -> io::Result<Box<dyn Read + Send>>;
}

/// Runs a slow job through [`Storage::spawn`] and waits for its result.
pub(crate) async fn offload<T: Send + 'static>(
    storage: &Arc<dyn Storage>,
    job: impl FnOnce(&dyn Storage) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (done, result) = oneshot::channel();
    let disk = storage.clone();
    storage.spawn(Box::new(move || drop(done.send(job(&*disk)))));
    result
        .await
        .map_err(|_| io::Error::other("a storage thread panicked or could not be started"))?
}

/// Waits until every change written so far is durable.
pub(crate) async fn synced(storage: &dyn Storage) -> io::Result<()> {
    let (done, result) = oneshot::channel();
    storage.sync(Box::new(move |outcome| drop(done.send(outcome))));
    result.await.map_err(|_| io::Error::other("the log was closed before it was synced"))?
}

/// The error for data that is not what was written, with the one remedy there is.
pub(crate) fn damaged(what: impl std::fmt::Display) -> io::Error {
    let remedy = "if the other nodes are healthy, empty the data directory and the node will rejoin by itself";
    io::Error::new(io::ErrorKind::InvalidData, format!("{what}; {remedy}"))
}
