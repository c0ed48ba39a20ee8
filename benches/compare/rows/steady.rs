//! Whether timers short enough for a quick failover cause elections on a starved machine.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::FULL_LOAD;
use crate::figure::Bound::AtMost;
use crate::figure::{Figure, Unit, number};
use crate::hogs::Hogs;
use crate::lab::Lab;
use crate::systems::{Keys, Load, Recipe, System};

const DURATION: Duration = Duration::from_secs(600);
const HOGS_PER_CORE: usize = 2;

pub async fn run(lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
    let servers = lab.start(System::Tenure);
    let term = || servers.cluster().status().and_then(|status| status["term"].as_u64());
    let crew =
        servers.crew(Recipe::Usual, Load::new(lab.options.scaled(FULL_LOAD), Keys::Own)).await?;
    let before = term().context("there was no quorum at the start")?;

    let hogs = HOGS_PER_CORE * thread::available_parallelism()?.get();
    let hogging = Hogs::anywhere(hogs)?;
    let (duration, mut minutes) = (DURATION / lab.options.scale, 0);
    let progress = |elapsed: Duration, cycles| {
        if elapsed.as_secs() / 60 > minutes {
            minutes += 1;
            lab.say(format_args!("{} cycles in {minutes} min", number(cycles as f64)));
        }
    };
    let measured = crew.drive(duration, progress).await?;
    drop(hogging);
    ensure!(measured.cycles > 0, "no cycle was completed");

    let title = "Elections in ten minutes of full load beside CPU hogs";
    let mut figure = Figure::new("steady", title, Unit::Count);
    let elections = (term().context("there was no quorum at the end")? - before) as f64;
    figure.record("Tenure", elections);
    figure.judge("elections", Some(elections), AtMost(0.0));
    figure.notes.push(format!(
        "{} cycles/s beside {hogs} spinning threads; the longest pause was {} ms",
        number(measured.cycles_per_s),
        number(measured.longest_gap_ms),
    ));
    figure.record_errors("Tenure", measured.errors, measured.first_error);
    Ok(vec![figure])
}
