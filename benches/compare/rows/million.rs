//! A cluster in which 10,000 sessions hold a million locks: its speed, checkpoints and restarts.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hdrhistogram::Histogram;
use tenure::wire::pb::ShowRequest;
use tenure::wire::pb::tenure_client::TenureClient;
use tenure::{Client, Guard};
use test_servers::{Cluster, PATIENCE};

use super::FULL_LOAD;
use crate::figure::Bound::{AtLeast, AtMost};
use crate::figure::{Figure, Unit, number};
use crate::lab::Lab;
use crate::open_loop::offer;
use crate::systems::tenure::{clients, close};
use crate::systems::{Deployment, Keys, Load, Recipe, System, channel, in_bulk};

const SESSIONS: usize = 10_000;
const LOCKS: usize = 1_000_000;
/// A usual turn would fall wholly inside a checkpoint, or miss them all.
const STRETCH: u32 = 6;
/// Half load goes on until there has been a checkpoint for each repeat, allowing this long for each.
const CHECKPOINT_WAIT: Duration = Duration::from_secs(15);
/// A checkpoint begins a little before its files show, and delays acquires that were due just before.
const CHECKPOINT_MARGIN: Duration = Duration::from_millis(50);

/// The cluster, and the clients that weigh it down.
pub struct Ballast {
    sessions: Vec<Client>,
    guards: Vec<Guard>,
    servers: Deployment,
}

impl Ballast {
    /// The lab's, or a new one. Hand it back when done.
    async fn take(lab: &mut Lab<'_>) -> Result<Self> {
        if let Some(ballast) = lab.ballast.take() {
            return Ok(ballast);
        }
        let (servers, began) = (lab.start(System::Tenure), Instant::now());
        // Knowing one node, each session takes one descriptor here.
        let url = format!("tenure://{}", servers.fleet()[servers.leader()].address);
        let sessions = clients(&url, lab.options.scaled(SESSIONS)).await;
        let sessions = sessions
            .context("cannot open the sessions; scripts/bench raises the limit on open files")?;
        let locks = lab.options.scaled(LOCKS);
        let hold = async |lock: usize| {
            let session = &sessions[lock * sessions.len() / locks];
            Ok(session.lock(format!("held-{lock:07}")).wait(PATIENCE).await?)
        };
        let guards = in_bulk(locks, 4096, hold).await?;
        lab.say(format_args!(
            "{} sessions took {locks} locks in {:.1?}",
            sessions.len(),
            began.elapsed()
        ));
        Ok(Self { sessions, guards, servers })
    }

    /// Fails if the figures were taken with less state than they claim.
    fn hand_back(self, lab: &mut Lab<'_>) -> Result<()> {
        let lost = self.guards.iter().filter(|guard| !guard.is_held()).count();
        lab.ballast = Some(self);
        ensure!(lost == 0, "{lost} of the held locks were lost");
        Ok(())
    }

    pub async fn close(self) {
        close(&self.sessions).await;
    }
}

fn full_load(lab: &Lab<'_>) -> Load {
    Load::new(lab.options.scaled(FULL_LOAD), Keys::Own)
}

pub async fn throughput(lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
    let title = "1,024 workers beside 1,000,000 locks and 10,000 sessions";
    let mut figure = Figure::new("million", title, Unit::CyclesPerS);
    let (empty, full, load) = ("empty", "with a million held", full_load(lab));
    let note = "the turns are not interleaved, as the sessions would slow the empty cluster too";
    figure.notes.push(note.into());
    let servers = lab.start(System::Tenure);
    turns(lab, &mut figure, empty, &servers, load).await?;
    drop(servers);
    let ballast = Ballast::take(lab).await?;
    turns(lab, &mut figure, full, &ballast.servers, Load { stretch: STRETCH, ..load }).await?;
    ballast.hand_back(lab)?;
    figure.compare(full, AtLeast(0.8), &[empty]);
    Ok(vec![figure])
}

async fn turns(
    lab: &Lab<'_>,
    figure: &mut Figure,
    name: &str,
    servers: &Deployment,
    load: Load,
) -> Result<()> {
    for _ in 0..lab.options.repeats {
        let turn = lab.turn(figure, name, servers, Recipe::Usual, load).await?;
        figure.record(name, turn.cycles_per_s);
    }
    Ok(())
}

pub async fn checkpoint(lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
    let title = "Acquire p99 at half load, with a million held";
    let mut figure = Figure::new("checkpoint", title, Unit::Micros);
    let ballast = Ballast::take(lab).await?;
    let peak =
        lab.turn(&mut figure, "peak", &ballast.servers, Recipe::Usual, full_load(lab)).await?;
    let (per_s, cluster) = (peak.cycles_per_s / 2.0, ballast.servers.cluster());
    let workers = clients(&cluster.url(), 4).await?;

    let (wanted, least) = (lab.options.repeats, lab.options.seconds);
    let watch = CheckpointWatch::start(cluster, wanted as usize);
    let goes_on = |elapsed| {
        elapsed < least || (!watch.has_enough() && elapsed < CHECKPOINT_WAIT * (wanted + 1))
    };
    let (lasted, tally) = offer(&workers, per_s, goes_on).await;
    let checkpoints = watch.finish();
    close(&workers).await;

    let (inside, outside) = ("in a checkpoint", "outside one");
    // One for each checkpoint, and the last for the time outside them.
    let mut waits_us = vec![Histogram::<u64>::new(3)?; checkpoints.len() + 1];
    for (due, wait) in &tally.grants {
        let during = checkpoints.iter().position(|checkpoint| checkpoint.contains(due));
        waits_us[during.unwrap_or(checkpoints.len())].record(wait.as_micros() as u64)?;
    }
    for (index, waits) in waits_us.iter().enumerate().filter(|(_, waits)| !waits.is_empty()) {
        let name = if index < checkpoints.len() { inside } else { outside };
        figure.record(name, waits.value_at_quantile(0.99) as f64);
    }
    figure.compare(inside, AtMost(2.0), &[outside]);
    figure.record_errors("half load", tally.errors, tally.first_error);
    if let refused @ 1.. = tally.overloaded + tally.timed_out {
        figure.errors.push(format!("{refused} acquires were refused or timed out"));
    }
    let spent: Duration =
        checkpoints.iter().map(|checkpoint| checkpoint.end - checkpoint.start).sum();
    let note = format!(
        "{} cycles/s for {lasted:.1?}, of which {spent:.1?} in {} spells with a checkpoint on some node",
        number(per_s),
        checkpoints.len()
    );
    lab.say(&note);
    figure.notes.push(note);
    ballast.hand_back(lab)?;
    Ok(vec![figure])
}

/// Notes when any node is writing a checkpoint, which it builds in its `scratch` folder.
struct CheckpointWatch {
    has_enough: Arc<AtomicBool>,
    running: mpsc::Sender<()>,
    thread: thread::JoinHandle<Vec<Range<Instant>>>,
}

impl CheckpointWatch {
    fn start(cluster: &Cluster, wanted: usize) -> Self {
        let folders: Vec<_> =
            (0..cluster.len()).map(|node| cluster.data_dir(node).join("scratch")).collect();
        let is_in_use =
            |folder: &PathBuf| fs::read_dir(folder).is_ok_and(|mut drafts| drafts.next().is_some());
        let has_enough = Arc::new(AtomicBool::new(false));
        let (running, stopped) = mpsc::channel();
        let enough = has_enough.clone();
        let thread = thread::spawn(move || {
            let mut spells = Vec::<Range<Instant>>::new();
            while stopped.recv_timeout(Duration::from_millis(5))
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                let now = Instant::now();
                let count = spells.len();
                match spells.last_mut().filter(|spell| now - CHECKPOINT_MARGIN <= spell.end) {
                    Some(spell) if folders.iter().any(is_in_use) => spell.end = now,
                    Some(_) => {}
                    None if folders.iter().any(is_in_use) => {
                        spells.push(now - CHECKPOINT_MARGIN..now)
                    }
                    None => enough.store(count >= wanted, Ordering::Relaxed),
                }
            }
            spells
        });
        Self { has_enough, running, thread }
    }

    fn has_enough(&self) -> bool {
        self.has_enough.load(Ordering::Relaxed)
    }

    fn finish(self) -> Vec<Range<Instant>> {
        drop(self.running);
        self.thread.join().expect("the watch does not panic")
    }
}

pub async fn restart(lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
    let title = "From a follower's start until it has caught up, with a million held";
    let mut figure = Figure::new("restart", title, Unit::Millis);
    let cases = [("after SIGKILL", false), ("from an empty directory", true)];
    let mut ballast = Ballast::take(lab).await?;
    // A leader that still has all its log would send that, and not a checkpoint.
    let has_all_its_log = |servers: &Deployment| {
        servers.cluster().data_dir(servers.leader()).join(format!("log/{:020}.wal", 0)).exists()
    };
    while has_all_its_log(&ballast.servers) {
        lab.turn(&mut figure, "filling the log", &ballast.servers, Recipe::Usual, full_load(lab))
            .await?;
    }
    for repeat in 0..lab.options.repeats {
        for (name, wipe) in cases {
            let follower = (ballast.servers.leader() + 1) % 3;
            ballast.servers.fleet_mut()[follower].kill();
            if wipe {
                fs::remove_dir_all(ballast.servers.cluster().data_dir(follower))?;
            }
            // A node that shows a lock taken while it was down has applied everything before that.
            let marker = format!("marker-{repeat}-{wipe}");
            let guard = ballast.sessions[0].lock(&marker).wait(PATIENCE).await?;
            let (node, began) = (&mut ballast.servers.fleet_mut()[follower], Instant::now());
            node.start();
            while !shows(&node.address, &marker).await.unwrap_or(false) {
                if began.elapsed() > PATIENCE {
                    bail!("a node did not catch up {name}; its log:\n{}", node.log());
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            let took = began.elapsed();
            lab.say(format_args!("{name}: {took:.2?}"));
            figure.record(name, took.as_secs_f64() * 1000.0);
            guard.release().await?;
            ballast.servers.wait_until_whole();
        }
    }
    for (name, _) in cases {
        figure.judge(name, figure.median(name), AtMost(5000.0));
    }
    ballast.hand_back(lab)?;
    Ok(vec![figure])
}

/// Whether the node at `address` has `key` in its own state.
async fn shows(address: &str, key: &str) -> Result<bool> {
    let request = ShowRequest { key: key.into(), stale: true };
    let mut node = TenureClient::new(channel(address).await?);
    Ok(!tokio::time::timeout(PATIENCE, node.show(request)).await??.get_ref().keys.is_empty())
}
