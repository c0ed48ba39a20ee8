//! Backups: a line that names the format, one for the source, the records, and a digest of all.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};

use super::{Replica, checkpoint};
use crate::model::limits::CHECKPOINT_BYTES_MAX;
use crate::model::{self, Backup, Error, Result};
use crate::state::State;
use crate::storage::offload;

const MAGIC: &str = "tenure-backup ";
const FORMAT: u32 = 1;
const CHUNK_BYTES: usize = 256 << 10;

impl Replica {
    pub(super) async fn take_backup(&self) -> Result<Backup> {
        let turn = self.backups.clone().try_acquire_owned().map_err(|_| {
            let message = "the leader is sending as many backups as it may; try again later";
            Error::new(model::ErrorKind::Overloaded, message)
        })?;
        let state = self.machine.freeze();
        let cluster = self.disk.identity().cluster.unwrap_or_default();
        let now = humantime::format_rfc3339_seconds(SystemTime::now().max(UNIX_EPOCH));
        let preamble = format!("{MAGIC}{FORMAT}\ncluster {cluster:016x} at {now}\n");
        // The turn goes with the job, which runs on even if the caller gives up.
        let packed = offload(&self.disk.storage, move |_| {
            let mut bytes = Vec::new();
            checkpoint::seal(preamble.into_bytes(), state.records(), &mut bytes)?;
            Ok((Bytes::from(bytes), turn))
        });
        let (rest, turn) = packed.await.map_err(|error| Error::unavailable(error.to_string()))?;
        let bytes = rest.len() as u64;
        let chunks = stream::unfold((rest, turn), async |(mut rest, turn)| {
            let chunk = rest.split_to(rest.len().min(CHUNK_BYTES));
            (!chunk.is_empty()).then_some((Ok(chunk), (rest, turn)))
        });
        Ok(Backup { bytes, chunks: chunks.boxed() })
    }
}

/// The state in a backup, and which cluster it is from and when. Slow.
pub(super) fn read(backup: impl Read) -> io::Result<(State, String)> {
    let refuse = |why: &str| io::Error::new(ErrorKind::InvalidData, why);
    let (mut backup, mut bytes) = (BufReader::new(backup.take(CHECKPOINT_BYTES_MAX)), Vec::new());
    let preamble = backup.by_ref().take(32).read_until(b'\n', &mut bytes)?;
    let line = String::from_utf8_lossy(&bytes);
    match line.strip_prefix(MAGIC).and_then(|format| format.trim_end().parse().ok()) {
        Some(FORMAT) => {}
        Some(format) if format > FORMAT => {
            return Err(refuse(&format!(
                "the backup has format {format}, and this release reads format {FORMAT}; use the newer release that wrote it"
            )));
        }
        _ => return Err(refuse("it is not a backup that `tenure backup` wrote")),
    }
    let records = preamble + backup.by_ref().take(128).read_until(b'\n', &mut bytes)?;
    let source = bytes[preamble..].trim_ascii().escape_ascii().to_string();
    backup.read_to_end(&mut bytes)?;
    let records =
        checkpoint::unseal(&bytes).and_then(|body| body.get(records..)).ok_or_else(|| {
            refuse("the backup does not match its checksum, so it is truncated or damaged")
        })?;
    Ok((checkpoint::decode_records(records)?, source))
}
