//! `tenure backup`: saves a running cluster's state to a file, whole or not at all.

use std::fs::File;
use std::io::Write;
use std::path::{self, PathBuf};

use futures_util::TryStreamExt;
use indicatif::HumanBytes;
use serde_json::json;
use tempfile::NamedTempFile;
use tenure::Error;

use super::context::Context;
use super::failure::{Failure, Outcome};
use super::output::progress;

#[derive(clap::Args)]
pub struct Args {
    /// Where to save it. Only you can read it, as it holds claims' handles
    file: PathBuf,
    /// Replace the file if it exists, once the new backup is complete
    #[arg(long)]
    force: bool,
}

pub async fn run(Args { file, force }: Args, context: &Context) -> Outcome {
    let cannot = || Failure::cannot(format!("write {file:?}"));
    if file.is_dir() {
        return Err(Error::invalid(format!("{file:?} is a folder; name a file in it")).into());
    }
    if file.exists() && !force {
        let message = format!("{file:?} exists; name another file, or pass --force to replace it");
        return Err(Error::invalid(message).into());
    }
    let mut folder = path::absolute(&file).map_err(cannot())?;
    folder.pop();
    let mut draft = NamedTempFile::new_in(&folder).map_err(cannot())?;

    let mut backup = context.reader().await?.backup().await?;
    let bar = progress("saving", Some(backup.bytes));
    while let Some(chunk) = backup.chunks.try_next().await? {
        draft.write_all(&chunk).map_err(cannot())?;
        bar.inc(chunk.len() as u64);
    }
    draft.as_file().sync_all().map_err(cannot())?;
    let placed = if force { draft.persist(&file) } else { draft.persist_noclobber(&file) };
    placed.map_err(|failure| cannot()(failure.error))?;
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(cannot())?;
    drop(bar);

    let json = json!({ "file": file.to_string_lossy(), "bytes": backup.bytes });
    context.output.result(json, format!("Saved {} to {file:?}.", HumanBytes(backup.bytes)))?;
    Ok(0)
}
