//! The end of the log on disk: writing to the newest file, starting the next, removing the oldest.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::index::Place;
use super::records::{self, Record};
use super::sectors::{self, Extent, SECTOR_BYTES};
use crate::storage::{Change, LogState, files};

/// Space is freed a whole file at a time.
const FILE_BYTES: u64 = 4 << 20;
/// A file is filled with zeros this far ahead. A write over them changes nothing but data, so its
/// sync spares the file system's journal.
const ZEROS_BYTES: u64 = 256 << 10;
const DRAFT: &str = "next";

pub(super) fn path(folder: &Path, file: u64) -> PathBuf {
    folder.join(format!("{file:020}.wal"))
}

/// The numbers of the log's files, lowest first.
pub(super) fn numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let number = |path: PathBuf| path.file_name()?.to_str()?.strip_suffix(".wal")?.parse().ok();
    Ok(files::list(folder)?.into_iter().filter_map(number).collect())
}

/// Makes a file's `last` whole write durable, and blanks what a torn one left behind it.
///
/// It may have been read from the page cache, and from now on Raft counts on it. It is written
/// again, because after a failed sync Linux takes pages for clean that never reached the disk.
pub(super) fn settle(folder: &Path, last: Place) -> io::Result<File> {
    let file = OpenOptions::new().read(true).write(true).open(path(folder, last.file))?;
    let offset = last.extent.offset();
    let mut bytes = vec![0; (file.metadata()?.len() - offset) as usize];
    file.read_exact_at(&mut bytes[..last.extent.sectors() * SECTOR_BYTES], offset)?;
    file.write_all_at(&bytes, offset)?;
    file.sync_data()?;
    Ok(file)
}

pub(super) struct Tail {
    folder: PathBuf,
    file: File,
    pub number: u64,
    /// The first sector that has not been written.
    next: u32,
    /// The file's durable length. It always reaches past `next`, so a file that was cut shows it.
    length: u64,
    /// The first file that has not been removed.
    pub oldest: u64,
    packed: Vec<u8>,
}

impl Tail {
    /// Goes on after `last`, the last whole write of the newest file.
    pub fn resume(folder: &Path, oldest: u64, last: Place) -> io::Result<Self> {
        let file = settle(folder, last)?;
        files::sync(folder)?;
        let (number, next, length) = (last.file, last.extent.end(), file.metadata()?.len());
        Ok(Self { folder: folder.into(), file, number, next, length, oldest, packed: Vec::new() })
    }

    /// Starts a file with all of `state` that must outlast the earlier ones.
    pub fn create(folder: &Path, oldest: u64, number: u64, state: LogState) -> io::Result<Self> {
        let LogState { vote, purged, committed, .. } = state;
        let changes =
            [vote.map(Change::Vote), purged.map(Change::Purge), committed.map(Change::Commit)];
        let mut head = Vec::new();
        for record in
            changes.into_iter().flatten().map(Record::Change).chain([Record::Oldest(oldest)])
        {
            records::encode(&record, &mut head);
        }
        let (draft, folder) = (folder.join(DRAFT), folder.to_owned());
        let file = File::create(&draft)?;
        let mut tail =
            Self { folder, file, number, next: 0, length: 0, oldest, packed: Vec::new() };
        tail.write(&head)?;
        fs::rename(draft, path(&tail.folder, number))?;
        files::sync(&tail.folder)?;
        Ok(tail)
    }

    /// Makes `bytes` durable.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<Place> {
        let length = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let extent = Extent { first: self.next, bytes: length };
        sectors::pack(self.number, extent, bytes, &mut self.packed);
        let end = extent.offset() + self.packed.len() as u64;
        if end + SECTOR_BYTES as u64 > self.length {
            self.extend(end + ZEROS_BYTES)?;
            self.file.sync_data()?;
        } else if end + ZEROS_BYTES / 2 > self.length && self.length < FILE_BYTES + ZEROS_BYTES {
            self.extend(self.length + ZEROS_BYTES)?;
        }
        self.file.write_all_at(&self.packed, extent.offset())?;
        self.file.sync_data()?;
        self.next = extent.end();
        self.packed.clear();
        self.packed.shrink_to(ZEROS_BYTES as usize);
        Ok(Place { file: self.number, extent })
    }

    fn extend(&mut self, length: u64) -> io::Result<()> {
        self.file.write_all_at(&vec![0; (length - self.length) as usize], self.length)?;
        self.length = length;
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        u64::from(self.next) * SECTOR_BYTES as u64 >= FILE_BYTES
    }

    /// Moves on to a new file. `state` is that of all that has been written.
    pub fn roll(&mut self, state: LogState) -> io::Result<()> {
        let next = Self::create(&self.folder, self.oldest, self.number + 1, state)?;
        let mut last = Vec::new();
        records::encode(&Record::Continued, &mut last);
        self.write(&last)?;
        *self = next;
        Ok(())
    }

    /// Removes the files before `oldest`. Any that a power cut brings back, the next start removes.
    pub fn remove_before(&mut self, oldest: u64) -> io::Result<()> {
        while self.oldest < oldest {
            fs::remove_file(path(&self.folder, self.oldest))?;
            self.oldest += 1;
        }
        Ok(())
    }
}
