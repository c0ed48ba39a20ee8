//! What rows share: the options, the running servers, and the way one turn is measured.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::figure::{Figure, Unit, number};
use crate::load::Measured;
use crate::machine::cpu_time;
use crate::options::Options;
use crate::rows::{Ballast, Row, Stage};
use crate::systems::{Deployment, Keys, Load, Recipe, System};

/// Load on a new ZooKeeper, for the JVM's compilers to finish.
const JVM_WARM_UP: Duration = Duration::from_secs(20);
/// The longest that a turn waits for the servers to finish with the one before.
const SETTLE_MAX: Duration = Duration::from_secs(2);

/// One series of a race.
#[derive(Clone, Copy)]
pub struct Contender {
    pub name: &'static str,
    pub system: System,
    pub recipe: Recipe,
}

/// What a race takes from each turn.
#[derive(Clone, Copy)]
pub enum Metric {
    Rate,
    AcquireP50,
    AcquireP99,
}

pub struct Lab<'a> {
    pub options: &'a Options,
    /// Kept from row to row, as warming a JVM takes longer than most rows.
    servers: BTreeMap<System, Deployment>,
    pub ballast: Option<Ballast>,
    row: Option<Row>,
    used: BTreeSet<System>,
    began: Instant,
}

impl<'a> Lab<'a> {
    pub fn new(options: &'a Options) -> Self {
        let (servers, used) = Default::default();
        Self { options, servers, ballast: None, row: None, used, began: Instant::now() }
    }

    /// Stops the servers that `row` cannot use.
    pub async fn begin(&mut self, row: Row) {
        let before = self.row.replace(row).map(Row::stage);
        if row.stage() == Stage::Alone || before != Some(row.stage()) {
            self.stop_servers().await;
        }
        self.used.clear();
    }

    pub async fn stop_servers(&mut self) {
        if let Some(ballast) = self.ballast.take() {
            ballast.close().await;
        }
        self.servers.clear();
    }

    /// Prints a line of progress.
    pub fn say(&self, news: impl fmt::Display) {
        let (seconds, row) = (self.began.elapsed().as_secs(), self.row.expect("a row has begun"));
        eprintln!("[{:2}:{:02}] {row}: {news}", seconds / 60, seconds % 60);
    }

    /// The versions of Tenure and of the servers that this row has used.
    pub fn versions(&self) -> BTreeSet<String> {
        self.used.iter().chain([&System::Tenure]).map(|system| system.version()).collect()
    }

    /// New servers, which are the caller's alone.
    pub fn start(&mut self, system: System) -> Deployment {
        self.used.insert(system);
        Deployment::start(system)
    }

    /// The shared servers of `system`, started and warmed if they were not running.
    pub async fn servers(&mut self, system: System) -> Result<&mut Deployment> {
        self.used.insert(system);
        if !self.servers.contains_key(&system) {
            let servers = self.start(system);
            if system == System::Zookeeper {
                self.say("warming ZooKeeper's JVMs");
                let time = JVM_WARM_UP / self.options.scale;
                // Few requests at a time take other paths than many do, and a queue takes watches.
                for (workers, keys, share) in
                    [(256, Keys::Own, 2), (16, Keys::One, 4), (1, Keys::Own, 4)]
                {
                    let load = Load::new(self.options.scaled(workers), keys);
                    servers.crew(Recipe::Usual, load).await?.drive(time / share, |_, _| {}).await?;
                }
            }
            self.servers.insert(system, servers);
        }
        Ok(self.servers.get_mut(&system).expect("they were just started"))
    }

    /// Waits for the shared servers to go quiet, so that no turn pays for another's clean-up.
    async fn settle(&self) {
        let used = || cpu_time(self.servers.values().flat_map(Deployment::pids));
        let began = Instant::now();
        while began.elapsed() < SETTLE_MAX {
            let before = used();
            tokio::time::sleep(Duration::from_millis(100)).await;
            if used().saturating_sub(before) <= Duration::from_millis(10) {
                return;
            }
        }
    }

    /// One measured turn of `load` on `servers`. It adds any errors to `figure`.
    pub async fn turn(
        &self,
        figure: &mut Figure,
        name: &str,
        servers: &Deployment,
        recipe: Recipe,
        load: Load,
    ) -> Result<Measured<anyhow::Error>> {
        let crew =
            servers.crew(recipe, load).await.with_context(|| format!("{name} cannot connect"))?;
        self.settle().await;
        let cpu = || [cpu_time(servers.pids()), cpu_time([std::process::id()])];
        let before = cpu();
        let duration = self.options.seconds * load.stretch;
        let driven = crew.drive(duration, |_, _| {}).await;
        let (mut measured, after) = (driven.with_context(|| name.to_owned())?, cpu());
        if measured.cycles == 0 {
            match measured.first_error {
                Some(error) => bail!("{name} completed no cycle: {error:#}"),
                None => bail!("{name} completed no cycle"),
            }
        }
        let [in_servers, in_driver] = [0, 1].map(|side| {
            number(
                after[side].saturating_sub(before[side]).as_micros() as f64
                    / measured.cycles as f64,
            )
        });
        self.say(format_args!(
            "{name}: {} cycles/s, acquire p50 {} µs, p99 {} µs, {} errors; \
             CPU per cycle {in_servers} µs in servers, {in_driver} µs here",
            number(measured.cycles_per_s),
            measured.acquire_p50_us,
            measured.acquire_p99_us,
            measured.errors,
        ));
        if measured.longest_gap_ms > duration.as_secs_f64() * 1000.0 / 4.0 {
            let pause = number(measured.longest_gap_ms);
            figure.notes.push(format!("{name} granted nothing for {pause} ms of one turn"));
        }
        figure.record_errors(name, measured.errors, measured.first_error.take());
        Ok(measured)
    }

    /// Gives the contenders turns in rotation, so that drift falls on all alike.
    pub async fn race(
        &mut self,
        (name, title): (&str, &str),
        contenders: &[Contender],
        load: Load,
        metric: Metric,
    ) -> Result<Figure> {
        let unit = if matches!(metric, Metric::Rate) { Unit::CyclesPerS } else { Unit::Micros };
        let mut figure = Figure::new(name, title, unit);
        let options = self.options;
        let load = Load { workers: options.scaled(load.workers), ..load };
        let contenders =
            || contenders.iter().filter(|contender| options.includes(contender.system));
        for contender in contenders() {
            self.servers(contender.system).await?;
        }
        for _ in 0..options.repeats {
            for Contender { name, system, recipe } in contenders() {
                let turn =
                    self.turn(&mut figure, name, &self.servers[system], *recipe, load).await?;
                let sample = match metric {
                    Metric::Rate => turn.cycles_per_s,
                    Metric::AcquireP50 => turn.acquire_p50_us as f64,
                    Metric::AcquireP99 => turn.acquire_p99_us as f64,
                };
                ensure!(sample > 0.0, "{name} granted nothing within a turn; raise --seconds");
                figure.record(name, sample);
            }
        }
        Ok(figure)
    }
}
