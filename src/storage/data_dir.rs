//! The data directory: who may open it, and how its parts make up a [`Storage`].

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::path::PathBuf;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock, RwLockReadGuard};

use super::checkpoints::Checkpoints;
use super::log::Log;
use super::{
    Change, Contents, Entry, Identity, LogState, Storage, Synced, damaged, files, identity,
};

/// Free space wanted beyond two checkpoints' worth, so that a node does not come back only to fill
/// the disk with its next few entries.
const HEADROOM_BYTES: u64 = 16 << 20;

/// A node's [`Storage`] in a directory of the local file system.
pub struct DataDir {
    path: PathBuf,
    /// Held for reading by slow work, so that opening and closing wait for it.
    lock: RwLock<Option<DirLock>>,
    log: Mutex<Option<Log>>,
    checkpoints: Checkpoints,
}

impl DataDir {
    /// Names the directory. Nothing is touched before [`Storage::open`], which creates it.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self {
            checkpoints: Checkpoints::new(&path),
            path,
            lock: RwLock::new(None),
            log: Mutex::new(None),
        }
    }

    /// The id of the node whose directory this is, if it is one.
    pub fn owner(&self) -> io::Result<Option<u64>> {
        Ok(Identity::load(&self.path)?.map(|identity| identity.node))
    }

    fn take_lock(&self) -> io::Result<DirLock> {
        let unusable = |error: io::Error| {
            let message =
                format!("cannot use {} as a data directory: {error}", self.path.display());
            io::Error::new(error.kind(), message)
        };
        files::create_folder(&self.path).map_err(unusable)?;
        let folder = File::open(&self.path).map_err(unusable)?;
        match folder.try_lock() {
            Ok(()) => Ok(DirLock(folder)),
            Err(TryLockError::Error(error)) => Err(unusable(error)),
            Err(TryLockError::WouldBlock) => {
                let dir = self.path.display();
                let message = format!(
                    "{dir} is in use by another node; stop that one, or pass another --dir"
                );
                Err(io::Error::new(ErrorKind::ResourceBusy, message))
            }
        }
    }

    fn load_identity(&self, node: u64) -> io::Result<Identity> {
        let Some(identity) = Identity::load(&self.path)? else { return self.create_identity(node) };
        if identity.node != node {
            let (dir, owner) = (self.path.display(), identity.node);
            let message = format!(
                "{dir} belongs to node {owner}; pass --id {owner}, or node {node}'s own --dir"
            );
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(identity)
    }

    fn create_identity(&self, node: u64) -> io::Result<Identity> {
        // A fresh volume may come with `lost+found` and hidden files.
        let harmless =
            |name: &str| name.starts_with('.') || name == "lost+found" || name == identity::DRAFT;
        let paths = files::list(&self.path).map_err(files::at(&self.path))?;
        let mut names =
            paths.iter().filter_map(|path| path.file_name()).map(|name| name.to_string_lossy());
        if let Some(name) = names.find(|name| !harmless(name)) {
            let message = format!(
                "{} holds {name:?} but no {:?} file, so it is damaged or not a data directory; pass an empty --dir",
                self.path.display(),
                identity::FILE,
            );
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        let identity = Identity::new(
            node,
            getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?,
        );
        identity.save(&self.path).map_err(files::at(&self.path))?;
        Ok(identity)
    }

    fn locked(&self) -> io::Result<RwLockReadGuard<'_, Option<DirLock>>> {
        Some(self.lock.read()).filter(|lock| lock.is_some()).ok_or_else(closed)
    }

    fn log(&self) -> io::Result<MappedMutexGuard<'_, Log>> {
        MutexGuard::try_map(self.log.lock(), Option::as_mut).map_err(|_| closed())
    }

    fn close_log(&self) {
        // Dropping it waits for the disk, so do that outside the mutex.
        let log = self.log.lock().take();
        drop(log);
    }
}

fn closed() -> io::Error {
    io::Error::other("the data directory is closed")
}

impl Storage for DataDir {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        if let Err(error) = std::thread::Builder::new().name("tenure-storage".into()).spawn(job) {
            tracing::error!(%error, "cannot start a storage thread");
        }
    }

    fn open(&self, node: u64) -> io::Result<Identity> {
        let mut lock = self.lock.write();
        if lock.is_none() {
            *lock = Some(self.take_lock()?);
        }
        self.close_log();
        let identity = self.load_identity(node)?;
        let folder = self.path.join("log");
        // A member that carried on with an empty log would have forgotten its votes.
        if identity.cluster.is_some() && !Log::exists(&folder) {
            return Err(damaged(format_args!(
                "the log in {} is missing or empty",
                folder.display()
            )));
        }
        self.checkpoints.prepare().map_err(files::at(&self.path))?;
        let log = Log::open(&folder).map_err(files::at(&folder))?;
        *self.log.lock() = Some(log);
        Ok(identity)
    }

    fn close(&self) {
        let mut lock = self.lock.write();
        self.close_log();
        *lock = None;
    }

    fn has_room(&self) -> bool {
        let wanted = HEADROOM_BYTES + 2 * self.checkpoints.newest_bytes().unwrap_or(0);
        // If the file system will not say, let the next write find out.
        rustix::fs::statvfs(&self.path)
            .map_or(true, |space| space.f_bavail.saturating_mul(space.f_frsize) >= wanted)
    }

    fn save_identity(&self, identity: &Identity) -> io::Result<()> {
        let _locked = self.locked()?;
        identity.save(&self.path).map_err(files::at(&self.path))
    }

    fn log_state(&self) -> io::Result<LogState> {
        Ok(self.log()?.state())
    }

    fn write(&self, change: Change) -> io::Result<()> {
        self.log()?.write(change)
    }

    fn sync(&self, done: Synced) {
        match self.log() {
            Ok(log) => log.sync(done),
            Err(error) => done(Err(error)),
        }
    }

    fn sync_in_place(&self, done: Synced) {
        match self.log() {
            Ok(log) => log.sync_in_place(done),
            Err(error) => done(Err(error)),
        }
    }

    fn read(&self, indexes: Range<u64>, bytes_max: usize) -> io::Result<Vec<Entry>> {
        self.log()?.read(indexes, bytes_max)
    }

    fn checkpoints(&self) -> io::Result<Vec<u64>> {
        self.checkpoints.generations()
    }

    fn save_checkpoint(&self, generation: u64, contents: Contents<'_>) -> io::Result<()> {
        let _locked = self.locked()?;
        if !self.has_room() {
            let message = format!("{} has no room for a checkpoint", self.path.display());
            return Err(io::Error::new(ErrorKind::StorageFull, message));
        }
        self.checkpoints.save(generation, contents).map_err(files::at(&self.path))
    }

    fn read_checkpoint(&self, generation: u64) -> io::Result<Box<dyn Read + Send>> {
        let _locked = self.locked()?;
        Ok(Box::new(self.checkpoints.read(generation)?))
    }
}

/// An advisory lock on the directory itself.
struct DirLock(File);

impl Drop for DirLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that was just forked shares the descriptor.
        let _ = self.0.unlock();
    }
}
