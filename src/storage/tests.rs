//! Crashes, damage and misuse, on real files.

use std::fs;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use tempfile::{TempDir, tempdir};

use super::*;

const VOTE: Vote = Vote { term: 3, leader: 7, committed: true };

fn entry(index: u64, bytes: usize) -> Entry {
    Entry {
        position: Position { term: 1, leader: 7, index },
        kind: 1,
        data: vec![index as u8 + 1; bytes].into(),
    }
}

fn open(dir: &Path) -> io::Result<DataDir> {
    let disk = DataDir::new(dir);
    disk.open(1).map(|_| disk)
}

fn refusal(dir: &Path) -> String {
    open(dir).err().expect("the directory should be refused").to_string()
}

fn write(disk: &DataDir, changes: impl IntoIterator<Item = Change>) {
    changes.into_iter().for_each(|change| disk.write(change).unwrap());
    let (done, result) = mpsc::channel();
    disk.sync(Box::new(move |outcome| done.send(outcome).unwrap()));
    result.recv().unwrap().unwrap();
}

/// A closed directory that has joined a cluster and synced these changes.
fn member(changes: impl IntoIterator<Item = Change>) -> TempDir {
    let dir = tempdir().unwrap();
    let disk = DataDir::new(dir.path());
    let identity = disk.open(1).unwrap();
    disk.save_identity(&Identity { cluster: Some(9), ..identity }).unwrap();
    write(&disk, changes);
    dir
}

fn log_files(dir: &Path) -> Vec<PathBuf> {
    files::list(&dir.join("log"))
        .unwrap()
        .into_iter()
        .filter(|path| path.extension().is_some())
        .collect()
}

fn entries(disk: &DataDir) -> Vec<Entry> {
    disk.read(0..u64::MAX, usize::MAX).unwrap()
}

/// Puts `bytes` in place of the directory's whole log.
fn replace_log(dir: &Path, file: &Path, bytes: &[u8]) {
    log_files(dir).into_iter().for_each(|path| fs::remove_file(path).unwrap());
    fs::write(file, bytes).unwrap();
}

fn checkpoint(disk: &DataDir, generation: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    disk.read_checkpoint(generation)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[test]
fn a_reopened_log_has_every_synced_change() {
    let appends = (0..5).map(|index| Change::Append(entry(index, 10)));
    let (first, second) = (entry(0, 0).position, entry(1, 0).position);
    let dir = member(appends.chain([
        Change::Vote(VOTE),
        Change::Commit(second),
        Change::Truncate(3),
        Change::Purge(first),
    ]));

    let disk = open(dir.path()).unwrap();
    assert_eq!(entries(&disk), [entry(1, 10), entry(2, 10)]);
    let last = Some(entry(2, 0).position);
    assert_eq!(
        disk.log_state().unwrap(),
        LogState { vote: Some(VOTE), purged: Some(first), committed: Some(second), last }
    );
    assert_eq!(disk.read(0..9, 10).unwrap(), [entry(1, 10)]);
}

const SECTOR: usize = 512;

#[test]
fn a_torn_write_costs_only_itself_whichever_sectors_it_lacks() {
    let dir = member([Change::Append(entry(0, 20))]);
    let file = log_files(dir.path()).remove(0);
    write(&open(dir.path()).unwrap(), [Change::Append(entry(1, 1200))]);
    let whole = fs::read(&file).unwrap();

    // The head and the first write have a sector each, and this one the next three.
    for lost in 1..8 {
        let mut torn = whole.clone();
        for sector in (0..3).filter(|sector| lost >> sector & 1 == 1) {
            torn[(2 + sector) * SECTOR..][..SECTOR].fill(0);
        }
        replace_log(dir.path(), &file, &torn);
        let disk = open(dir.path()).unwrap();
        assert_eq!(entries(&disk), [entry(0, 20)]);
        write(&disk, [Change::Append(entry(1, 5))]);
        drop(disk);
        assert_eq!(entries(&open(dir.path()).unwrap()), [entry(0, 20), entry(1, 5)]);
    }
}

#[test]
fn damage_to_the_log_is_never_taken_for_a_torn_write() {
    let dir = member([Change::Append(entry(0, 600))]);
    write(&open(dir.path()).unwrap(), [Change::Vote(VOTE)]);
    let file = log_files(dir.path()).remove(0);
    let whole = fs::read(&file).unwrap();
    let edited = |edit: &dyn Fn(&mut Vec<u8>)| {
        let mut bytes = whole.clone();
        edit(&mut bytes);
        bytes
    };
    let flipped = (0..5 * SECTOR).map(|at| edited(&|bytes| bytes[at] ^= 1 << (at % 8)));
    let blanked = (0..3).map(|sector| edited(&|bytes| bytes[sector * SECTOR..][..SECTOR].fill(0)));
    let cut = (0..=8).map(|halves| edited(&|bytes| bytes.truncate(halves * SECTOR / 2)));
    let moved = edited(&|bytes| bytes.copy_within(SECTOR..2 * SECTOR, 2 * SECTOR));
    for (case, bytes) in flipped.chain(blanked).chain(cut).chain([moved]).enumerate() {
        replace_log(dir.path(), &file, &bytes);
        let error = open(dir.path()).err().unwrap_or_else(|| panic!("case {case} went unnoticed"));
        assert_eq!(error.kind(), ErrorKind::InvalidData, "case {case}: {error}");
    }
}

#[test]
fn purging_frees_files_and_a_missing_file_is_refused() {
    let dir = member([Change::Vote(VOTE)]);
    let disk = open(dir.path()).unwrap();
    (0..14).for_each(|index| write(&disk, [Change::Append(entry(index, 1 << 20))]));
    assert_eq!(disk.read(0..1, 0).unwrap(), [entry(0, 1 << 20)], "an entry that left the cache");
    assert_eq!(log_files(dir.path()).len(), 4);
    write(&disk, [Change::Purge(entry(4, 0).position)]);
    drop(disk);
    assert_eq!(log_files(dir.path()).len(), 3);
    let disk = open(dir.path()).unwrap();
    assert_eq!(disk.log_state().unwrap().vote, Some(VOTE), "it was in the file that has gone");
    assert_eq!(entries(&disk), Vec::from_iter((5..14).map(|index| entry(index, 1 << 20))));
    drop(disk);

    for (file, number) in log_files(dir.path()).iter().zip(1..) {
        let aside = dir.path().join("aside");
        fs::rename(file, &aside).unwrap();
        assert!(refusal(dir.path()).contains(&format!("file {number} is missing")));
        fs::rename(aside, file).unwrap();
    }
    fs::remove_dir_all(dir.path().join("log")).unwrap();
    assert!(refusal(dir.path()).contains("is missing or empty; if the other nodes are healthy"));
}

#[test]
fn the_log_agrees_with_a_plain_list_through_any_changes_and_restarts() {
    use proptest::prelude::*;
    let config = ProptestConfig {
        cases: 12,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    };
    proptest!(config, |(steps in prop::collection::vec((0..12_u8, any::<u16>()), 60))| {
        let dir = member([]);
        let (disk, mut list, mut next) = (open(dir.path()).unwrap(), Vec::<Entry>::new(), 0);
        for (term, (step, number)) in (1..).zip(steps) {
            let some = list.get(usize::from(number) % list.len().max(1)).map(|it| it.position);
            match (step, some) {
                (0, Some(from)) => {
                    disk.write(Change::Truncate(from.index)).unwrap();
                    list.retain(|entry| entry.position < from);
                    next = from.index;
                }
                (1, Some(upto)) => {
                    disk.write(Change::Purge(upto)).unwrap();
                    list.retain(|entry| entry.position > upto);
                }
                (2, _) => _ = disk.open(1).unwrap(),
                (3 | 4, _) => disk.sync(Box::new(|outcome| outcome.unwrap())),
                (5, _) => disk.sync_in_place(Box::new(|outcome| outcome.unwrap())),
                _ => {
                    let bytes = usize::from(number) << (number % 2 * 4);
                    let position = Position { term, leader: 7, index: next };
                    list.push(Entry { position, ..entry(term, bytes) });
                    disk.write(Change::Append(list[list.len() - 1].clone())).unwrap();
                    next += 1;
                }
            }
            prop_assert!(entries(&disk) == list);
        }
    });
}

#[test]
fn a_directory_that_is_locked_foreign_newer_or_damaged_is_refused() {
    let dir = member([]);
    let holder = open(dir.path()).unwrap();
    assert!(refusal(dir.path()).contains("in use by another node"));
    holder.close();

    let error = DataDir::new(dir.path()).open(2).unwrap_err().to_string();
    assert!(error.contains("belongs to node 1; pass --id 1"), "{error}");

    let path = dir.path().join("identity");
    let text = fs::read_to_string(&path).unwrap();
    fs::write(&path, text.replace("format 1", "format 2")).unwrap();
    assert!(refusal(dir.path()).contains("has format 2"));
    fs::write(&path, text.replace("cluster 0", "cluster 1")).unwrap();
    assert!(refusal(dir.path()).contains("identity is damaged"));
    fs::remove_file(&path).unwrap();
    assert!(refusal(dir.path()).contains("not a data directory"));
    assert!(!path.exists());
}

#[test]
fn two_generations_are_kept_and_a_failed_one_leaves_no_trace() {
    let dir = member([]);
    let disk = open(dir.path()).unwrap();
    let contents = |seed: u64| (0..20_000).map(|n: u64| (n * seed % 251) as u8).collect::<Vec<_>>();
    for (generation, seed) in [(5, 1), (100, 2), (20, 3), (100, 4)] {
        disk.save_checkpoint(generation, &mut |out| out.write_all(&contents(seed))).unwrap();
    }
    disk.save_checkpoint(200, &mut |out| {
        out.write_all(&contents(5)).and(Err(ErrorKind::StorageFull.into()))
    })
    .unwrap_err();

    assert_eq!(disk.checkpoints().unwrap(), [20, 100]);
    assert_eq!(checkpoint(&disk, 20).unwrap(), contents(3));
    assert_eq!(checkpoint(&disk, 100).unwrap(), contents(4));
}

#[test]
fn damage_to_any_file_of_a_checkpoint_is_noticed_and_reading_causes_none() {
    let dir = member([]);
    let disk = open(dir.path()).unwrap();
    disk.save_checkpoint(1, &mut |out| out.write_all(&[7; 10_000])).unwrap();
    let paths = files::walk(&dir.path().join("checkpoints")).unwrap();
    let paths: Vec<_> = paths.into_iter().filter(|path| path.is_file()).collect();
    assert!(paths.len() >= 3, "{paths:?}");
    for path in paths {
        let whole = fs::read(&path).unwrap();
        let mut bytes = whole.clone();
        bytes[whole.len() / 2] ^= 1;
        fs::write(&path, bytes).unwrap();
        assert_eq!(checkpoint(&disk, 1).unwrap_err().kind(), ErrorKind::InvalidData, "{path:?}");
        fs::write(&path, whole).unwrap();
        assert_eq!(checkpoint(&disk, 1).unwrap(), [7; 10_000]);
    }
}
