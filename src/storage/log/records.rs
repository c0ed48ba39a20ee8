//! What the writes to a log file say.

use std::io;

use bytes::{Buf, Bytes};
use serde::{Deserialize, Serialize};

use crate::storage::{Change, Entry, Position, Vote, damaged};

pub(super) enum Record {
    Change(Change),
    /// The files before this one are no longer needed. This one and all later ones are.
    Oldest(u64),
    /// Ends a file, once the next is durable. So the newest file cannot go missing unnoticed.
    Continued,
}

// Stored by position: add new ones at the end.
#[derive(Serialize, Deserialize)]
enum Stored {
    Vote(Vote),
    /// The entry's kind and length. Its data follows.
    Append(Position, u8, usize),
    Commit(Position),
    Truncate(u64),
    Purge(Position),
    Oldest(u64),
    Continued,
}

pub(super) fn encode(record: &Record, out: &mut Vec<u8>) {
    let stored = match *record {
        Record::Change(Change::Vote(vote)) => Stored::Vote(vote),
        Record::Change(Change::Append(Entry { position, kind, ref data })) => {
            Stored::Append(position, kind, data.len())
        }
        Record::Change(Change::Commit(position)) => Stored::Commit(position),
        Record::Change(Change::Truncate(index)) => Stored::Truncate(index),
        Record::Change(Change::Purge(position)) => Stored::Purge(position),
        Record::Oldest(file) => Stored::Oldest(file),
        Record::Continued => Stored::Continued,
    };
    bincode::serde::encode_into_std_write(stored, out, bincode::config::standard())
        .expect("plain data encodes into memory");
    if let Record::Change(Change::Append(entry)) = record {
        out.extend_from_slice(&entry.data);
    }
}

pub(super) fn decode(mut rest: Bytes) -> io::Result<Vec<Record>> {
    let malformed = || damaged("the log is damaged (a record is malformed)");
    let mut records = Vec::new();
    while !rest.is_empty() {
        let (stored, length) =
            bincode::serde::decode_from_slice(&rest, bincode::config::standard())
                .map_err(|_| malformed())?;
        rest.advance(length);
        records.push(match stored {
            Stored::Vote(vote) => Record::Change(Change::Vote(vote)),
            Stored::Append(_, _, length) if length > rest.len() => return Err(malformed()),
            Stored::Append(position, kind, length) => Record::Change(Change::Append(Entry {
                position,
                kind,
                data: rest.split_to(length),
            })),
            Stored::Commit(position) => Record::Change(Change::Commit(position)),
            Stored::Truncate(index) => Record::Change(Change::Truncate(index)),
            Stored::Purge(position) => Record::Change(Change::Purge(position)),
            Stored::Oldest(file) => Record::Oldest(file),
            Stored::Continued => Record::Continued,
        });
    }
    Ok(records)
}
