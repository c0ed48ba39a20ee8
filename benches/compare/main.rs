//! Tenure beside etcd, ZooKeeper and Redis: real servers on loopback, under one driver.
//!
//! `scripts/bench --help` lists the rows and options.

mod chart;
mod check;
mod figure;
mod hogs;
mod lab;
#[path = "../../src/cli/bench/load.rs"]
mod load;
mod machine;
mod open_loop;
mod options;
mod report;
mod rows;
mod slow_link;
mod systems;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Parser;
use futures_util::FutureExt;

use self::lab::Lab;
use self::options::Options;
use self::report::{Outcome, Results};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    check::prove_it_can_fail().await?;
    // `cargo test --all-targets` runs this too, with no arguments.
    if std::env::args_os().len() == 1 {
        return Ok(ExitCode::SUCCESS);
    }

    let mut saved = Results::load()?;
    let results = if options.saved { saved } else { measure(&options, &mut saved).await? };
    println!("{results}");
    if options.publish {
        results.figures().try_for_each(|(figure, method)| chart::publish(figure, method))?;
    }
    Ok(if results.has_failure() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Runs the chosen rows, and saves each as it ends. One that fails does not stop the others.
async fn measure(options: &Options, saved: &mut Results) -> Result<Results> {
    let machine = machine::describe()?;
    let sync_us = machine::sync_time()?.as_micros() as u64;
    let mut lab = Lab::new(options);
    let mut results = Results::default();
    for row in options.chosen_rows() {
        lab.begin(row).await;
        let measured = AssertUnwindSafe(row.run(&mut lab)).catch_unwind().await;
        let measured = measured.unwrap_or_else(|_| Err(anyhow!("it panicked; see above")));
        let mut outcome = Outcome {
            method: options.method(),
            machine: machine.clone(),
            sync_us,
            versions: lab.versions(),
            ..Outcome::default()
        };
        match measured {
            Ok(figures) if figures.iter().all(|figure| figure.series.is_empty()) => continue,
            Ok(figures) => outcome.figures = figures,
            Err(error) => {
                lab.say(format_args!("failed: {error:#}"));
                outcome.failure = Some(format!("{error:#}"));
                lab.stop_servers().await;
            }
        }
        results.insert(row, outcome.clone());
        saved.insert(row, outcome);
        saved.save()?;
    }
    lab.stop_servers().await;
    eprintln!("The results are in {}", report::path().display());
    Ok(results)
}
