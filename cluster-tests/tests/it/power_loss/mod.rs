//! Power cuts after every step of a real run, on the real files. See `docs/power-loss.md`.

mod model;
mod storage;
mod trace;

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;
use std::{fs, io};

use anyhow::{Result, ensure};
use fastrand::Rng;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use self::model::{Cut, FileSystem, Image};
use self::trace::{Notes, Step};
use crate::disks::{Known, grant_claims, in_parallel, served};

const CUTS: [Cut; 5] = [Cut::Dropped, Cut::Kept, Cut::Torn, Cut::Zeroed, Cut::Scattered];
/// The data directory, which the workload has to create, on the disk.
const DATA: &str = "data";

/// One image, and the last moment at which a power cut left it, when the most had been promised.
struct Case {
    image: Image,
    cut: Cut,
    step: usize,
    notes: usize,
}

/// Records `workload`, cuts the power after each of its steps, and gives `check` each directory that
/// is left with the notes made by then. Returns the failures, earliest first.
fn cut_power<N: DeserializeOwned + Sync>(
    test: &str,
    workload: impl FnOnce(&Path, Notes),
    check: impl Fn(&Path, &[N]) -> Result<()> + Sync,
) -> Vec<String> {
    let (steps, real) = trace::record(test, |root, notes| workload(&root.join(DATA), notes));
    let seed = std::env::var("POWER_LOSS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut disk, mut rng, step_count) = (FileSystem::new(), Rng::with_seed(seed), steps.len());
    let (mut notes, mut cases) = (Vec::new(), HashMap::new());
    let scratch = Path::new(DATA).join("scratch");
    for (number, step) in steps.into_iter().enumerate() {
        if let Step::Note(bytes) = &step {
            let note = bincode::serde::decode_from_slice(bytes, bincode::config::standard());
            notes.push(note.unwrap().0);
        }
        disk.apply(step);
        for cut in CUTS {
            let image = disk.cut(cut, &mut rng);
            // A start empties that folder unread, so one of its many states will do.
            let mut key = image.clone();
            key.retain(|path, _| !path.starts_with(&scratch));
            let case = Case { image, cut, step: number, notes: notes.len() };
            cases.insert(key, case);
        }
    }
    let modelled = disk.tree(&disk.cut(Cut::Kept, &mut rng));
    assert_eq!(modelled.sizes(), real.sizes(), "the model has missed a call");
    assert!(modelled == real, "the model has misplaced a write");

    let case_count = cases.len();
    let failures = Mutex::new(BTreeMap::new());
    in_parallel(cases.into_values().collect(), |Case { image, cut, step, notes: known }| {
        let tree = disk.tree(&image);
        match check(&tree.write().path().join(DATA), &notes[..known]) {
            Ok(()) => {}
            Err(error) => {
                let failure =
                    format!("{cut:?} after step {step}: {error}; left {:?}", tree.sizes());
                failures.lock().insert((step, cut as u8), failure);
            }
        }
    });
    println!("{test}: {step_count} steps, {case_count} images");
    failures.into_inner().into_values().collect()
}

fn assert_none(failures: &[String]) {
    assert!(failures.is_empty(), "{} images fail. The first: {}", failures.len(), failures[0]);
}

#[test]
fn a_node_keeps_every_acknowledged_grant_and_release() {
    assert_none(&cut_power(
        "power_loss::a_node_keeps_every_acknowledged_grant_and_release",
        |dir, notes| _ = grant_claims(dir, |key, known| notes.add((key, known))),
        |dir, notes: &[(String, Known)]| {
            let holders = served(dir)?;
            for (key, known) in notes.iter().cloned().collect::<BTreeMap<_, _>>() {
                let holder = holders.get(&key).copied();
                let agrees = match known {
                    Known::Held(token) => holder == Some(token),
                    Known::Releasing => true,
                    Known::Released => holder.is_none(),
                };
                ensure!(agrees, "{key} was acknowledged as {known:?}, and is held by {holder:?}");
            }
            Ok(())
        },
    ));
}

#[test]
fn leaving_out_any_one_sync_of_an_atomic_replace_is_caught() {
    const SYNCS: [&str; 4] = ["none", "parent", "file", "folder"];
    let replace = |dir: &Path, left_out: &str| -> io::Result<()> {
        let sync = |which: &str, path: &Path| match which == left_out {
            true => Ok(()),
            false => fs::File::open(path)?.sync_all(),
        };
        fs::create_dir(dir)?;
        sync("parent", dir.parent().unwrap())?;
        fs::File::create(dir.join("draft"))?.write_all(&[7; 2000])?;
        sync("file", &dir.join("draft"))?;
        fs::rename(dir.join("draft"), dir.join("final"))?;
        sync("folder", dir)
    };
    let lost = Mutex::new(std::collections::BTreeSet::new());
    assert_none(&cut_power(
        "power_loss::leaving_out_any_one_sync_of_an_atomic_replace_is_caught",
        |dir, notes| {
            fs::create_dir(dir).unwrap();
            fs::File::open(dir.parent().unwrap()).unwrap().sync_all().unwrap();
            for left_out in SYNCS {
                replace(&dir.join(left_out), left_out).unwrap();
                notes.add(left_out);
            }
        },
        |dir, notes: &[String]| {
            let is_lost =
                |name: &&String| fs::read(dir.join(name).join("final")).ok() != Some(vec![7; 2000]);
            lost.lock().extend(notes.iter().filter(is_lost).cloned());
            Ok(())
        },
    ));
    assert_eq!(Vec::from_iter(lost.into_inner()), ["file", "folder", "parent"]);
}
