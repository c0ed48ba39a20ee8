//! Writing new folders and files that only their owner can read, over nothing.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tenure::Error;

use crate::cli::failure::{Failure, Outcome};

/// What one command has created. Unless it is [kept](Self::keep), dropping this removes it.
#[derive(Default)]
pub struct Created(Vec<PathBuf>);

impl Created {
    /// Makes a folder, and any above it. One that exists will do if it is empty.
    pub fn folder(&mut self, path: &Path) -> Outcome<()> {
        let cannot = || Failure::cannot(format!("create {path:?}"));
        match fs::read_dir(path).map(|mut entries| entries.next()) {
            Ok(None) => Ok(()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(cannot())?;
                self.0.push(path.into());
                Ok(())
            }
            Err(error) if error.kind() != io::ErrorKind::NotADirectory => Err(cannot()(error)),
            _ => Err(exists(path)),
        }
    }

    /// Writes a new file. Only a certificate is no secret.
    pub fn file(&mut self, path: PathBuf, text: &str) -> Outcome<()> {
        let mode = if text.starts_with("-----BEGIN CERTIFICATE") { 0o644 } else { 0o600 };
        let cannot = || Failure::cannot(format!("write {path:?}"));
        let file = match File::options().write(true).create_new(true).mode(mode).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                return Err(exists(&path));
            }
            opened => opened.map_err(cannot())?,
        };
        self.0.push(path.clone());
        write(file, text).map_err(cannot())
    }

    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        for path in self.0.iter().rev() {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}

/// Adds `text` to the end of a file.
pub fn append(path: &Path, text: &str) -> Outcome<()> {
    let appended = File::options().append(true).open(path).and_then(|file| write(file, text));
    appended.map_err(Failure::cannot(format_args!("add to {path:?}")))
}

fn write(mut file: File, text: &str) -> io::Result<()> {
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

fn exists(path: &Path) -> Failure {
    let message = format!("{path:?} exists, and is never overwritten; pass another --out");
    Error::invalid(message).into()
}
