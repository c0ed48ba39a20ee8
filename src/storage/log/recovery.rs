//! Reading the log's files at a start, and telling a torn write from damage.

use std::fs;
use std::io;
use std::path::Path;

use super::index::{Index, Place};
use super::records::{self, Record};
use super::sectors::{self, Sector};
use super::tail::{self, Tail};
use crate::storage::{LogState, damaged, files};

/// What one file holds.
struct Scanned {
    writes: Vec<(Place, Vec<Record>)>,
    /// The last of them.
    last: Place,
}

impl Scanned {
    fn records(&self) -> impl DoubleEndedIterator<Item = &Record> {
        self.writes.iter().flat_map(|(_, records)| records)
    }

    fn is_continued(&self) -> bool {
        matches!(self.records().next_back(), Some(Record::Continued))
    }
}

fn broken(what: impl std::fmt::Display) -> io::Error {
    damaged(format_args!("the log is damaged ({what})"))
}

fn scan(folder: &Path, file: u64) -> io::Result<Scanned> {
    let bytes = match fs::read(tail::path(folder, file)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(broken(format_args!("file {file} is missing")));
        }
        read => read?,
    };
    let (all, _) = bytes.as_chunks();
    let (mut writes, mut next) = (Vec::new(), 0);
    while let Some((extent, bytes)) = sectors::unpack(file, next, &all[next as usize..]) {
        writes.push((Place { file, extent }, records::decode(bytes.into())?));
        next = extent.end();
    }
    // A write begins only when the one before is durable. So only the last can have holes.
    let mut reach = next;
    for (number, sector) in (next..).zip(&all[next as usize..]) {
        match sectors::inspect(file, number, sector) {
            Sector::Blank => {}
            Sector::Sound(extent, _) if extent.first == next => reach = extent.end(),
            _ => return Err(broken(format_args!("file {file}, at or before sector {number}"))),
        }
    }
    match writes.last() {
        Some(&(last, _)) if (reach as usize) < all.len() => Ok(Scanned { writes, last }),
        _ => Err(broken(format_args!("file {file} has been cut short"))),
    }
}

/// Opens or creates the log, dropping a write that a crash cut short.
pub(super) fn recover(folder: &Path) -> io::Result<(Index, Tail)> {
    files::create_folder(folder)?;
    let numbers = tail::numbers(folder)?;
    let Some(&newest) = numbers.last() else {
        return Ok((Index::default(), Tail::create(folder, 0, 0, LogState::default())?));
    };
    let (mut newest, mut last) = (newest, scan(folder, newest)?);
    if last.is_continued() {
        return Err(broken(format_args!("file {} is missing", newest + 1)));
    }
    // A crash may have come between making this file and turning to it.
    if let (1, &[.., before, _]) = (last.writes.len(), &numbers[..])
        && before + 1 == newest
    {
        let previous = scan(folder, before)?;
        if previous.is_continued() {
            tail::settle(folder, previous.last)?;
        } else {
            fs::remove_file(tail::path(folder, newest))?;
            (newest, last) = (before, previous);
        }
    }
    let oldest = last.records().rev().find_map(|record| match record {
        Record::Oldest(file) => Some(*file),
        _ => None,
    });
    let oldest = oldest.ok_or_else(|| broken(format_args!("file {newest} has no head")))?;

    let mut index = Index::default();
    for file in oldest..newest {
        let scanned = scan(folder, file)?;
        if !scanned.is_continued() {
            return Err(broken(format_args!("file {file} has lost its end")));
        }
        replay(&scanned, &mut index)?;
    }
    replay(&last, &mut index)?;
    let tail = Tail::resume(folder, oldest, last.last)?;
    for file in numbers.into_iter().filter(|file| *file < oldest) {
        fs::remove_file(tail::path(folder, file))?;
    }
    Ok((index, tail))
}

fn replay(file: &Scanned, index: &mut Index) -> io::Result<()> {
    for (place, records) in &file.writes {
        for record in records {
            if let Record::Change(change) = record {
                index.change(change).map_err(broken)?;
            }
        }
        index.begin_write();
        index.end_write(*place);
    }
    Ok(())
}
