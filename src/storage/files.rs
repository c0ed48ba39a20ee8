//! File-system steps that the parts of a data directory share.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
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
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // An operator's copy may share a file with it, by either kind of link. This follows none.
        let (path, found) = (entry.path(), entry.metadata()?);
        if found.is_dir() {
            wear_down(&path)?;
        } else if found.is_file() && found.nlink() == 1 {
            for steps in (1..found.len() / STEP_BYTES).rev() {
                File::options().write(true).open(&path)?.set_len(steps * STEP_BYTES)?;
                thread::sleep(REST);
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wearing_down_spares_what_is_also_reached_from_outside() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        let names = ["bin/old/own", "bin/old/copied", "outside/linked"];
        for name in names {
            fs::create_dir_all(at(name).parent().unwrap()).unwrap();
            File::create(at(name)).unwrap().set_len(8 << 20).unwrap();
        }
        fs::hard_link(at("bin/old/copied"), at("copy")).unwrap();
        std::os::unix::fs::symlink(at("outside"), at("bin/link")).unwrap();
        wear_down(&at("bin")).unwrap();
        assert_eq!(names.map(|name| at(name).metadata().unwrap().len() >> 20), [2, 8, 8]);
    }
}
