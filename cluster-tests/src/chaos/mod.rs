//! Faults on real processes, under workloads whose history is checked.
//!
//! One program plays three parts. It starts itself in a sandbox of namespaces, where it conducts
//! the run, and from there starts itself once more for each client.

mod client;
mod conductor;
mod faults;
mod network;
mod operator;
mod sandbox;
mod stage;
mod timeline;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;
use tenure::clock::{Clock, SystemClock};
use tenure::model::limits;

use self::faults::Fault;
use crate::history::Micros;

/// Breaks a real cluster while clients use it, and checks all that they saw.
///
/// Exits with 0 if every promise was kept, 1 if not, and 2 if the run could not be made.
#[derive(Debug, clap::Parser)]
#[command(name = "scripts/chaos")]
pub struct Options {
    /// How long to go on starting faults
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Decides the faults and the work [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// Which faults to use [default: all]
    #[arg(long, value_delimiter = ',', value_name = "FAULT,…")]
    faults: Vec<Fault>,
    /// How many nodes
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(3..=9))]
    nodes: u16,
    /// How many client processes
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(2..=6))]
    clients: u16,
    /// How many quick workers each client has
    #[arg(long, default_value_t = 96, value_parser = value_parser!(u16).range(1..=4096))]
    workers: u16,
    /// How often each worker begins an operation
    #[arg(long, default_value = "50ms", value_parser = humantime::parse_duration)]
    pace: Duration,
    /// The clients' ttl. A fault lasts up to twice as long
    #[arg(long, default_value = "2s", value_parser = parse_ttl)]
    ttl: Duration,
    /// Where the timeline and the logs go
    #[arg(long, env = "CHAOS_OUT", default_value = "target/chaos", value_name = "DIR")]
    out: PathBuf,
    /// The `tenure` program to test
    #[arg(long, env = "CHAOS_TENURE", value_name = "FILE")]
    tenure: PathBuf,
    #[arg(long, hide = true)]
    in_sandbox: bool,
    #[arg(long, hide = true)]
    as_client: Option<u16>,
}

fn parse_ttl(text: &str) -> Result<Duration> {
    let ttl = humantime::parse_duration(text)?;
    limits::check_duration("ttl", ttl, &limits::TTL)?;
    Ok(ttl)
}

/// Makes the run, and says whether it passed.
pub fn run(options: &Options) -> Result<bool> {
    match (options.seed, options.as_client) {
        (Some(seed), Some(id)) => client::run(options, seed, id),
        (Some(seed), None) if options.in_sandbox => conductor::run(options, seed),
        _ => sandbox::run_self_inside(options),
    }
}

/// The one true clock. Every process of the machine reads the same.
fn now() -> Micros {
    SystemClock.now().as_micros()
}
