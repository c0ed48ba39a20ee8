//! Checkpoints: each generation is a fresh sled database that never changes once it is in place.
//!
//! sled does not make its own writes durable, and modifies a database by opening it. So a
//! generation is built in `scratch/`, closed, synced and then renamed into `checkpoints/`, and is
//! read through a copy.

use std::fs::{self, File};
use std::io::{self, BufWriter, Cursor, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;
use xxhash_rust::xxh3::Xxh3;

use super::{Contents, damaged, files};

/// Records are packed into values of this size: a key for each is ten times slower.
const PAGE_BYTES: usize = 4 << 10;
/// Pages go to the device in steps, or one great sync at the end would hold up the log's.
const PAGES_PER_FLUSH: u64 = 512;
const GENERATIONS_KEPT: usize = 2;
const DATABASE: &str = "sled";
const CHECKSUM: &str = "checksum";

/// The checkpoints of one data directory.
pub(super) struct Checkpoints {
    folder: PathBuf,
    scratch: PathBuf,
    scratch_names: AtomicU64,
    /// Keeps a generation from being removed while it is copied or measured.
    in_place: RwLock<()>,
}

impl Checkpoints {
    pub(super) fn new(dir: &Path) -> Self {
        let (folder, scratch) = (dir.join("checkpoints"), dir.join("scratch"));
        Self { folder, scratch, scratch_names: AtomicU64::new(0), in_place: RwLock::new(()) }
    }

    /// Creates the folders, and clears away what a crash left unfinished.
    pub(super) fn prepare(&self) -> io::Result<()> {
        files::remove_folder(&self.scratch)?;
        files::create_folder(&self.folder)?;
        // A killed process may have renamed a generation into place without syncing the name.
        files::sync(&self.folder)
    }

    pub(super) fn generations(&self) -> io::Result<Vec<u64>> {
        let generation = |path: PathBuf| path.file_name()?.to_str()?.parse().ok();
        Ok(files::list(&self.folder)?.into_iter().filter_map(generation).collect())
    }

    /// The space that the newest generation takes.
    pub(super) fn newest_bytes(&self) -> io::Result<u64> {
        let _in_place = self.in_place.read();
        let Some(newest) = self.generations()?.pop() else { return Ok(0) };
        files::walk(&self.path(newest))?.iter().map(|path| Ok(path.metadata()?.len())).sum()
    }

    pub(super) fn save(&self, generation: u64, contents: Contents<'_>) -> io::Result<()> {
        let draft = self.new_scratch()?;
        let database = draft.0.join(DATABASE);
        let pages = PageWriter { db: open(&database)?, pages: 0 };
        let mut out = BufWriter::with_capacity(PAGE_BYTES, pages);
        contents(&mut out)?;
        out.flush()?;
        drop(out);
        // sled's threads may still be writing. The last of them lets go of this lock.
        File::open(database.join("db"))?.lock()?;

        fs::write(draft.0.join(CHECKSUM), checksum(&database)?)?;
        files::walk(&draft.0)?.iter().chain([&draft.0]).try_for_each(|path| files::sync(path))?;

        // Generations leave by a rename too, so that none is ever found half removed.
        let bin = self.new_scratch()?;
        let discard =
            |generation: u64| fs::rename(self.path(generation), bin.0.join(generation.to_string()));
        let in_place = self.in_place.write();
        if self.path(generation).exists() {
            rustix::fs::renameat_with(
                rustix::fs::CWD,
                &draft.0,
                rustix::fs::CWD,
                self.path(generation),
                rustix::fs::RenameFlags::EXCHANGE,
            )?;
        } else {
            fs::rename(&draft.0, self.path(generation))?;
        }
        files::sync(&self.folder)?;
        self.generations()?.into_iter().rev().skip(GENERATIONS_KEPT).try_for_each(discard)?;
        // Or a power cut could bring a generation's name back after the bin had been emptied.
        files::sync(&self.folder)?;
        drop(in_place);
        if let Err(error) = files::wear_down(&bin.0) {
            tracing::debug!(%error, "an old checkpoint will be removed at once");
        }
        Ok(())
    }

    pub(super) fn read(&self, generation: u64) -> io::Result<impl Read + Send + use<>> {
        let copy = self.new_scratch()?;
        let original = self.path(generation);
        {
            let _in_place = self.in_place.read();
            for path in files::walk(&original)? {
                let target = copy.0.join(path.strip_prefix(&original).map_err(io::Error::other)?);
                if path.is_dir() { fs::create_dir(target)? } else { _ = fs::copy(&path, target)? }
            }
        }
        // sled would take a damaged file for a torn write and quietly serve less.
        let database = copy.0.join(DATABASE);
        match (fs::read(copy.0.join(CHECKSUM)), checksum(&database)) {
            (Ok(stored), Ok(found)) if stored == found.as_bytes() => {}
            _ => {
                return Err(damaged(format_args!(
                    "{} does not match its checksum",
                    original.display()
                )));
            }
        }
        Ok(PageReader { db: open(&database)?, pages: 0, page: Cursor::default(), _copy: copy })
    }

    fn path(&self, generation: u64) -> PathBuf {
        self.folder.join(format!("{generation:020}"))
    }

    fn new_scratch(&self) -> io::Result<Scratch> {
        let path =
            self.scratch.join(self.scratch_names.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir_all(&path)?;
        Ok(Scratch(path))
    }
}

fn open(path: &Path) -> io::Result<sled::Db> {
    Ok(sled::Config::new().path(path).cache_capacity(1 << 20).flush_every_ms(None).open()?)
}

/// A hash of the names and contents of everything below `folder`.
fn checksum(folder: &Path) -> io::Result<String> {
    let mut hash = Xxh3::new();
    let mut buffer = vec![0; 256 << 10];
    for path in files::walk(folder)?.into_iter().filter(|path| path.is_file()) {
        hash.update(
            path.strip_prefix(folder).map_err(io::Error::other)?.as_os_str().as_encoded_bytes(),
        );
        let mut file = File::open(path)?;
        while let read @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..read]);
        }
    }
    Ok(format!("{:032x}\n", hash.digest128()))
}

/// A folder that is removed when dropped.
struct Scratch(PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = files::remove_folder(&self.0) {
            tracing::debug!(%error, "left {} for the next start to remove", self.0.display());
        }
    }
}

/// Stores each write as one page, keyed by its number.
struct PageWriter {
    db: sled::Db,
    pages: u64,
}

impl Write for PageWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let page = &bytes[..bytes.len().min(PAGE_BYTES)];
        self.db.insert(self.pages.to_be_bytes(), page)?;
        self.pages += 1;
        if self.pages.is_multiple_of(PAGES_PER_FLUSH) {
            self.flush()?;
        }
        Ok(page.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.db.flush()?;
        Ok(())
    }
}

struct PageReader {
    db: sled::Db,
    pages: u64,
    page: Cursor<sled::IVec>,
    _copy: Scratch,
}

impl Read for PageReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.page.position() == self.page.get_ref().len() as u64 {
            let Some(page) = self.db.get(self.pages.to_be_bytes())? else { return Ok(0) };
            self.page = Cursor::new(page);
            self.pages += 1;
        }
        self.page.read(buffer)
    }
}
