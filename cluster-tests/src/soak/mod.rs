//! Ever-new keys on a real cluster, whose memory and disk must level off and then return.

mod gauge;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::value_parser;
use futures_util::future::try_join_all;
use indicatif::{HumanBytes, HumanCount};
use tenure::Client;
use test_servers::{Cluster, PATIENCE};
use tokio::time::{Instant, interval, sleep_until};

use self::gauge::Gauge;

const NODES: usize = 3;
/// Enough calls in flight for full batches.
const WORKERS: usize = 2048;
/// Keys fall due in bursts this far apart.
const BURST: Duration = Duration::from_millis(50);
const SAMPLE_EVERY: Duration = Duration::from_millis(250);
const REPORT_EVERY: Duration = Duration::from_secs(10);
/// How long the idle cluster is given to hand memory and disk back.
const SETTLING_MAX: Duration = Duration::from_secs(120);

/// Locks ever-new keys on three real nodes, and fails unless memory and disk level off and return.
///
/// Exits with 0 if they do, 1 if not, and 2 if the run could not be made.
#[derive(Debug, clap::Parser)]
#[command(name = "scripts/soak")]
pub struct Options {
    /// The time to spread the keys over. A machine that cannot keep up takes longer
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// How many distinct keys to take, each once
    #[arg(long, default_value_t = 10_000_000, value_parser = value_parser!(u64).range(1..))]
    keys: u64,
    /// The `tenure` program to test
    #[arg(long, env = "SOAK_TENURE", value_name = "FILE")]
    tenure: PathBuf,
}

/// Makes the run, and says whether it passed.
#[tokio::main(flavor = "current_thread")]
pub async fn run(options: &Options) -> Result<bool> {
    let tenure = options.tenure.display();
    ensure!(options.tenure.is_file(), "there is no program at {tenure}; scripts/soak builds one");
    tokio::select! {
        // Returning drops the cluster, which removes its directory.
        biased;
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        passed = soak(options) => passed,
    }
}

async fn soak(options: &Options) -> Result<bool> {
    let mut cluster = Cluster::start(&options.tenure, NODES);
    let client = Client::builder(cluster.url()).connect_timeout(PATIENCE).connect().await?;
    let mut gauges = Gauges::new(&cluster);
    let (began, taken) = (Instant::now(), Arc::new(AtomicU64::new(0)));
    let (keys, duration) = (options.keys, options.duration);
    let worker = |_| tokio::spawn(work(client.clone(), taken.clone(), keys, began, duration));
    let mut load = try_join_all((0..WORKERS).map(worker));

    let (mut samples, mut reports) = (interval(SAMPLE_EVERY), interval(REPORT_EVERY));
    let done = || taken.load(Relaxed).min(keys);
    loop {
        tokio::select! {
            ended = &mut load => break ended?.into_iter().collect::<tenure::Result<()>>()?,
            _ = samples.tick() => gauges.sample(&mut cluster, done() as f64 / keys as f64)?,
            _ = reports.tick() => gauges.print(began, done()),
        }
    }
    println!(
        "{} keys in {:.0?}; waiting for the cluster to settle",
        HumanCount(keys),
        began.elapsed()
    );
    let limit = Instant::now() + SETTLING_MAX;
    loop {
        samples.tick().await;
        gauges.sample(&mut cluster, f64::INFINITY)?;
        if gauges.all().all(Gauge::has_returned) || Instant::now() > limit {
            break;
        }
    }

    println!("{}", Gauge::HEADING);
    gauges.all().for_each(|gauge| println!("{gauge}"));
    let claims = client.status().await?.claims;
    let passed = claims == 0 && gauges.all().all(|it| it.has_levelled_off() && it.has_returned());
    println!("{claims} claims are left\n{}", if passed { "PASSED" } else { "FAILED" });
    Ok(passed)
}

/// Takes the next key when it falls due, and gives it up, until there is none left.
async fn work(
    client: Client,
    taken: Arc<AtomicU64>,
    keys: u64,
    began: Instant,
    duration: Duration,
) -> tenure::Result<()> {
    loop {
        let number = taken.fetch_add(1, Relaxed);
        if number >= keys {
            return Ok(());
        }
        let bursts = duration.div_duration_f64(BURST) * number as f64 / keys as f64;
        let due = began + BURST.mul_f64(bursts.floor());
        if due > Instant::now() {
            sleep_until(due).await;
        }
        let key = format!("soak:{number}");
        // Each kind of claim has tables of its own to leak from.
        match number % 10 {
            0 => client.semaphore(&key, 2).tenant(&key, 1).wait_forever().await?.release().await?,
            1 => client.lock(key).shared().label("soak").wait_forever().await?.release().await?,
            2 => client.lock(key).lease(SETTLING_MAX * 10).wait_forever().await?.release().await?,
            _ => client.lock(key).wait_forever().await?.release().await?,
        }
    }
}

struct Gauges {
    memory: Vec<Gauge>,
    disk: Vec<Gauge>,
}

impl Gauges {
    fn new(cluster: &Cluster) -> Self {
        let name = |index: usize, what| format!("node {} {what}", index + 1);
        let memory = |index| Gauge::new(name(index, "memory"), cluster[index].resident_bytes());
        let disk = |index| Gauge::new(name(index, "disk"), bytes_in(&cluster.data_dir(index)));
        Self { memory: (0..NODES).map(memory).collect(), disk: (0..NODES).map(disk).collect() }
    }

    fn all(&self) -> impl Iterator<Item = &Gauge> {
        self.memory.iter().chain(&self.disk)
    }

    fn sample(&mut self, cluster: &mut Cluster, share_done: f64) -> Result<()> {
        for index in 0..NODES {
            if let Some(status) = cluster[index].try_exited() {
                bail!("node {} ended with {status}:\n{}", index + 1, cluster[index].log());
            }
            self.memory[index].read(share_done, cluster[index].resident_bytes());
            self.disk[index].read(share_done, bytes_in(&cluster.data_dir(index)));
        }
        Ok(())
    }

    fn print(&self, began: Instant, keys: u64) {
        let [memory, disk] = [&self.memory, &self.disk]
            .map(|gauges| HumanBytes(gauges.iter().map(Gauge::latest).max().unwrap_or_default()));
        let (seconds, keys) = (began.elapsed().as_secs(), HumanCount(keys).to_string());
        println!(
            "{seconds:>5} s {keys:>12} keys  largest node: {memory} of memory, {disk} of disk"
        );
    }
}

/// The size of the files under `path`. One that its node deletes meanwhile counts as nothing.
fn bytes_in(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| bytes_in(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}
