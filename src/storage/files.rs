//! File-system steps that the parts of a data directory share.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

/// Syncs a file, or the names in a folder.
pub(super) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Creates a folder and its missing parents so that they survive a power cut.
pub(super) fn create_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Removes a folder with its contents, if it exists.
pub(super) fn remove_folder(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Shrinks the files below `folder` a step at a time, ahead of its removal. A file system that
/// discards what is freed would hold up every sync while it dealt with a large file at once.
pub(super) fn wear_down(folder: &Path) -> io::Result<()> {
    const STEP_BYTES: u64 = 2 << 20;
    const REST: Duration = Duration::from_millis(5);
    for path in walk(folder)?.into_iter().filter(|path| path.is_file()) {
        let file = File::options().write(true).open(path)?;
        for steps in (1..file.metadata()?.len() / STEP_BYTES).rev() {
            file.set_len(steps * STEP_BYTES)?;
            thread::sleep(REST);
        }
    }
    Ok(())
}

/// What a folder holds, sorted.
pub(super) fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Everything below a folder, sorted, with each folder before its contents.
pub(super) fn walk(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for path in list(folder)? {
        let below = if path.is_dir() { walk(&path)? } else { Vec::new() };
        paths.push(path);
        paths.extend(below);
    }
    Ok(paths)
}

/// Names the path in an error, keeping its kind.
pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
