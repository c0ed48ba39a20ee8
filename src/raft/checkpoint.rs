//! Checkpoints of the state: their bytes, which one a node starts from, and when to take the next.
//!
//! The same bytes go to disk and to a lagging peer: a header, the records, and a digest of both.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use openraft::LogIdOptionExt;
use parking_lot::Mutex;
use prost::Message;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::convert::{self, malformed};
use super::disk::Disk;
use super::pace::paced;
use super::{LogId, Raft, Snapshot, SnapshotMeta, metrics};
use crate::state::{Frozen, Record, State};
use crate::storage::{Storage, damaged, offload, synced};
use crate::wire::pb::peer::CheckpointHeader;

/// What an entry costs to keep and to replay, besides its payload.
const ENTRY_OVERHEAD_BYTES: u64 = 256;
const WRITE_BYTES: usize = 64 << 10;
const POLL: Duration = Duration::from_millis(100);

/// Where the bytes of a checkpoint are.
pub(super) enum Source {
    Stored(Arc<dyn Storage>, u64),
    Received(Vec<u8>),
}

impl Source {
    /// Slow.
    pub fn open(self) -> io::Result<Box<dyn Read + Send>> {
        match self {
            Self::Stored(storage, generation) => storage.read_checkpoint(generation),
            Self::Received(bytes) => Ok(Box::new(io::Cursor::new(bytes))),
        }
    }

    /// Slow.
    fn into_bytes(self) -> io::Result<Vec<u8>> {
        if let Self::Received(bytes) = self {
            return Ok(bytes);
        }
        let mut bytes = Vec::new();
        self.open()?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// Writes `preamble`, the records and a digest of both, and returns their length.
pub(super) fn seal(
    preamble: Vec<u8>,
    records: impl Iterator<Item = Record>,
    out: &mut dyn Write,
) -> io::Result<u64> {
    let (mut digest, mut length, mut buffer) = (Xxh3::new(), 0, preamble);
    let mut records = records.peekable();
    while !buffer.is_empty() || records.peek().is_some() {
        while let Some(record) = records.next_if(|_| buffer.len() < WRITE_BYTES) {
            bincode::serde::encode_into_std_write(record, &mut buffer, bincode::config::standard())
                .map_err(io::Error::other)?;
        }
        digest.update(&buffer);
        out.write_all(&buffer)?;
        length += buffer.len() as u64;
        buffer.clear();
    }
    out.write_all(&digest.digest128().to_be_bytes())?;
    Ok(length)
}

/// What was sealed, if the digest is right.
pub(super) fn unseal(bytes: &[u8]) -> Option<&[u8]> {
    let (body, digest) = bytes.split_last_chunk()?;
    (xxh3_128(body).to_be_bytes() == *digest).then_some(body)
}

/// Checks the digest, and splits the header from the records.
pub(super) fn verify(bytes: &[u8]) -> io::Result<(SnapshotMeta, &[u8])> {
    let mut body = unseal(bytes).ok_or_else(|| malformed("checkpoint: its digest is wrong"))?;
    let header = CheckpointHeader::decode_length_delimited(&mut body)?;
    Ok((convert::decode_header(header)?, body))
}

fn decode(bytes: &[u8]) -> io::Result<(SnapshotMeta, State)> {
    let (meta, records) = verify(bytes)?;
    Ok((meta, decode_records(records)?))
}

pub(super) fn decode_records(mut rest: &[u8]) -> io::Result<State> {
    let config = bincode::config::standard().with_limit::<{ 64 << 20 }>();
    let records = std::iter::from_fn(|| {
        let (record, length) = bincode::serde::decode_from_slice::<Record, _>(rest, config).ok()?;
        rest = &rest[length..];
        Some(record)
    });
    let state = State::from_records(records);
    if !rest.is_empty() {
        return Err(malformed("checkpoint record"));
    }
    state.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// A generation is named for the number of entries that it covers.
fn generation(meta: &SnapshotMeta) -> u64 {
    meta.last_log_id.next_index()
}

/// The checkpoints of one Raft instance.
pub(super) struct Checkpoints {
    disk: Arc<Disk>,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    newest: Option<SnapshotMeta>,
    newest_bytes: u64,
    /// The last entry of the checkpoint before the newest. The log after it is kept.
    previous: Option<LogId>,
    /// Applied since the newest was begun.
    log_bytes: u64,
}

impl Checkpoints {
    /// Loads the newest sound checkpoint that the log continues from.
    pub async fn recover(disk: Arc<Disk>) -> io::Result<(Arc<Self>, SnapshotMeta, State)> {
        let storage = disk.storage.clone();
        let (book, state) = offload(&disk.storage, move |_| Self::load(storage)).await?;
        let meta = book.newest.clone().unwrap_or_default();
        Ok((Arc::new(Self { disk, book: Mutex::new(book) }), meta, state))
    }

    fn load(storage: Arc<dyn Storage>) -> io::Result<(Book, State)> {
        let purged = storage.log_state()?.purged.map(LogId::from).next_index();
        for generation in storage.checkpoints()?.into_iter().rev().filter(|n| *n >= purged) {
            let bytes = Source::Stored(storage.clone(), generation).into_bytes();
            match bytes.and_then(|bytes| Ok((decode(&bytes)?, bytes.len() as u64))) {
                Ok(((meta, state), newest_bytes)) => {
                    return Ok((
                        Book { newest: Some(meta), newest_bytes, ..Book::default() },
                        state,
                    ));
                }
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    tracing::warn!(generation, "passing over a damaged checkpoint");
                }
                Err(error) => return Err(error),
            }
        }
        if purged > 0 {
            return Err(damaged(
                "every checkpoint that the log continues from is damaged or missing",
            ));
        }
        Ok(Default::default())
    }

    pub fn newest(&self) -> Option<Snapshot> {
        self.book.lock().newest.clone().map(|meta| self.stored(meta))
    }

    fn stored(&self, meta: SnapshotMeta) -> Snapshot {
        Snapshot { snapshot: Source::Stored(self.disk.storage.clone(), generation(&meta)), meta }
    }

    /// Counts an applied entry towards the next checkpoint.
    pub fn count(&self, payload_bytes: usize) {
        let log_bytes = &mut self.book.lock().log_bytes;
        *log_bytes = log_bytes.saturating_add(payload_bytes as u64 + ENTRY_OVERHEAD_BYTES);
    }

    /// Makes the next checkpoint due now, as the newest was found damaged.
    pub fn hasten(&self) {
        self.book.lock().log_bytes = u64::MAX;
    }

    /// Notes that the state has just been frozen for a checkpoint.
    pub fn begin(&self) {
        self.book.lock().log_bytes = 0;
    }

    pub async fn save(&self, meta: SnapshotMeta, state: Frozen) -> io::Result<Snapshot> {
        let header = meta.clone();
        self.store(&meta, move |storage| {
            let mut length = 0;
            storage.save_checkpoint(generation(&header), &mut |out| {
                let preamble = convert::encode_header(&header).encode_length_delimited_to_vec();
                seal(preamble, paced(state.records()), out).map(|written| length = written)
            })?;
            Ok((length, ()))
        })
        .await?;
        Ok(self.stored(meta))
    }

    /// Stores another node's checkpoint, and returns the state in it.
    pub async fn install(&self, meta: &SnapshotMeta, source: Source) -> io::Result<State> {
        self.begin();
        self.store(meta, move |storage| {
            let bytes = source.into_bytes()?;
            let (meta, state) = decode(&bytes)?;
            storage.save_checkpoint(generation(&meta), &mut |out| out.write_all(&bytes))?;
            Ok((bytes.len() as u64, state))
        })
        .await
    }

    async fn store<T: Send + 'static>(
        &self,
        meta: &SnapshotMeta,
        save: impl FnOnce(&dyn Storage) -> io::Result<(u64, T)> + Send + 'static,
    ) -> io::Result<T> {
        // A truncation that a crash undid would leave entries that contradict the checkpoint.
        self.disk.noted(synced(&*self.disk.storage).await)?;
        let (bytes, value) = self.disk.noted(offload(&self.disk.storage, save).await)?;
        tracing::debug!(generation = generation(meta), bytes, "saved a checkpoint");
        let mut book = self.book.lock();
        let newest = book.newest.as_ref().and_then(|newest| newest.last_log_id);
        // One that was being written while a later one was installed changes nothing.
        if book.newest.is_none() || newest < meta.last_log_id {
            (book.previous, book.newest, book.newest_bytes) = (newest, Some(meta.clone()), bytes);
        }
        Ok(value)
    }

    /// Takes checkpoints and purges the log, for ever.
    ///
    /// One is due after as much log as the last one weighed, so their cost for each request, and
    /// the replay at a restart, stay in proportion whatever the size of the state.
    pub async fn tend(&self, raft: &Raft, log_bytes_min: u64) {
        loop {
            tokio::time::sleep(POLL).await;
            let (is_due, previous) = {
                let book = self.book.lock();
                (book.log_bytes >= log_bytes_min.max(book.newest_bytes), book.previous)
            };
            if is_due {
                _ = raft.trigger().snapshot().await;
            }
            if let Some(upto) = previous.filter(|_| metrics(raft).purged < previous) {
                _ = raft.trigger().purge_log(upto.index).await;
            }
        }
    }
}
