//! The Raft log: changes gather in memory, and each sync writes all that have gathered.
//!
//! It is our own because the libraries either grow a file with every append, which makes each sync
//! wait for the file system's journal, or take a damaged end for a torn one and drop entries that
//! were acknowledged. [`sectors`] has how this one does neither.

mod index;
mod records;
mod recovery;
mod sectors;
mod tail;

use std::fs::File;
use std::io;
use std::mem::take;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use self::index::{Found, Index, Place};
use self::records::Record;
use self::sectors::SECTOR_BYTES;
use self::tail::Tail;
use super::{Change, Entry, LogState, Synced, damaged};

/// A caller syncs on its own thread only so much, and only while the disk is this quick.
const IN_PLACE_BYTES_MAX: usize = 64 << 10;
const IN_PLACE_TIME_MAX: Duration = Duration::from_millis(2);

/// An open log.
pub(super) struct Log {
    folder: PathBuf,
    shared: Arc<Shared>,
    writer: Option<JoinHandle<()>>,
}

struct Shared {
    memory: Mutex<Memory>,
    /// Held from taking the changes to reporting on them, which keeps the reports in order.
    tail: Mutex<Tail>,
    wanted: Condvar,
}

#[derive(Default)]
struct Memory {
    index: Index,
    /// The records of the changes that no write has taken yet.
    pending: Vec<u8>,
    waiting: Vec<Synced>,
    /// After a failed sync, nobody knows what the disk holds until it has been read again.
    failure: Option<io::Error>,
    last_sync: Duration,
    is_closing: bool,
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}

impl Memory {
    fn health(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(copy(failure)))
    }
}

impl Log {
    /// Whether `folder` holds any of a log. Once opened, even one without entries has a file.
    pub(super) fn exists(folder: &Path) -> bool {
        tail::numbers(folder).is_ok_and(|numbers| !numbers.is_empty())
    }

    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        let (index, tail) = recovery::recover(folder)?;
        let memory = Mutex::new(Memory { index, ..Memory::default() });
        let shared = Arc::new(Shared { memory, tail: Mutex::new(tail), wanted: Condvar::new() });
        let writing = shared.clone();
        let writer =
            thread::Builder::new().name("tenure-log".into()).spawn(move || writing.run())?;
        Ok(Self { folder: folder.into(), shared, writer: Some(writer) })
    }

    pub(super) fn state(&self) -> LogState {
        self.shared.memory.lock().index.state
    }

    pub(super) fn write(&self, change: Change) -> io::Result<()> {
        let mut memory = self.shared.memory.lock();
        memory.health()?;
        memory.index.change(&change)?;
        records::encode(&Record::Change(change), &mut memory.pending);
        Ok(())
    }

    pub(super) fn sync(&self, done: Synced) {
        self.shared.memory.lock().waiting.push(done);
        self.shared.wanted.notify_one();
    }

    /// Syncs before it returns if that is quicker than two hand-offs between threads.
    pub(super) fn sync_in_place(&self, done: Synced) {
        let mut memory = self.shared.memory.lock();
        memory.waiting.push(done);
        let is_quick =
            memory.pending.len() <= IN_PLACE_BYTES_MAX && memory.last_sync <= IN_PLACE_TIME_MAX;
        drop(memory);
        match self.shared.tail.try_lock().filter(|tail| is_quick && !tail.is_full()) {
            Some(mut tail) => _ = self.shared.flush(&mut tail),
            None => _ = self.shared.wanted.notify_one(),
        }
    }

    pub(super) fn read(&self, indexes: Range<u64>, bytes_max: usize) -> io::Result<Vec<Entry>> {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        let mut loaded: Option<(Place, Vec<Record>)> = None;
        // Held throughout, or a purge could remove a file from under this.
        let memory = self.shared.memory.lock();
        for found in memory.index.existing(indexes).map_while(|index| memory.index.find(index)) {
            let entry = match found {
                Found::Cached(entry) => entry,
                Found::Stored(position, place) => {
                    let (_, records) = match &mut loaded {
                        Some(write) if write.0 == place => write,
                        other => other.insert((place, self.load(place)?)),
                    };
                    let entry = records.iter().rev().find_map(|record| match record {
                        Record::Change(Change::Append(it)) if it.position == position => Some(it),
                        _ => None,
                    });
                    entry.ok_or_else(|| unreadable(place))?.clone()
                }
            };
            bytes += entry.data.len();
            entries.push(entry);
            if bytes >= bytes_max {
                break;
            }
        }
        Ok(entries)
    }

    fn load(&self, place @ Place { file, extent }: Place) -> io::Result<Vec<Record>> {
        let mut bytes = vec![0; extent.sectors() * SECTOR_BYTES];
        File::open(tail::path(&self.folder, file))?.read_exact_at(&mut bytes, extent.offset())?;
        let write = sectors::unpack(file, extent.first, bytes.as_chunks().0);
        records::decode(write.ok_or_else(|| unreadable(place))?.1.into())
    }
}

fn unreadable(Place { file, extent }: Place) -> io::Error {
    damaged(format_args!("the log is damaged (file {file}, from sector {})", extent.first))
}

impl Shared {
    fn run(&self) {
        loop {
            let mut memory = self.memory.lock();
            self.wanted.wait_while(&mut memory, |it| it.waiting.is_empty() && !it.is_closing);
            let is_closing = memory.is_closing;
            drop(memory);
            let mut tail = self.tail.lock();
            // Only this thread moves on to a new file, as that takes several syncs.
            if let Some(state) = self.flush(&mut tail).filter(|_| tail.is_full()) {
                self.note(&tail.roll(state));
            }
            if is_closing {
                return;
            }
        }
    }

    /// Writes and syncs all that is pending, and tells those who wait for it. Returns the state
    /// that is then on disk, unless it failed.
    fn flush(&self, tail: &mut Tail) -> Option<LogState> {
        let mut memory = self.memory.lock();
        let (mut pending, waiting) = (take(&mut memory.pending), take(&mut memory.waiting));
        let (mut outcome, state) = (memory.health(), memory.index.state);
        let oldest = memory.index.oldest_file().unwrap_or(tail.number);
        memory.index.begin_write();
        drop(memory);
        if outcome.is_ok() && !pending.is_empty() {
            if oldest > tail.oldest {
                records::encode(&Record::Oldest(oldest), &mut pending);
            }
            let began = Instant::now();
            outcome = tail.write(&pending).map(|place| {
                let mut memory = self.memory.lock();
                memory.index.end_write(place);
                memory.last_sync = began.elapsed();
            });
            outcome = outcome.and_then(|()| tail.remove_before(oldest));
        }
        self.note(&outcome);
        for done in waiting {
            done(outcome.as_ref().map_err(copy).copied());
        }
        outcome.ok().map(|()| state)
    }

    fn note(&self, outcome: &io::Result<()>) {
        if let Err(error) = outcome {
            self.memory.lock().failure.get_or_insert_with(|| copy(error));
        }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.shared.memory.lock().is_closing = true;
        self.shared.wanted.notify_one();
        _ = self.writer.take().map(JoinHandle::join);
    }
}
