//! What a cluster does when it is offered twice what it can do.

use std::time::Duration;

use anyhow::Result;

use super::FULL_LOAD;
use crate::figure::Bound::{AtLeast, AtMost};
use crate::figure::{Figure, Unit, number};
use crate::hogs::Hogs;
use crate::lab::Lab;
use crate::open_loop::offer;
use crate::systems::tenure::{clients, close};
use crate::systems::{Keys, Load, Recipe, System, in_bulk};

/// A few clients' windows would hold the excess back, and the node would never see it.
const CLIENTS: usize = 16;
/// The nodes share one core with these. Unhindered, they do more than half of what one driver can offer.
const HOGS: usize = 3;
/// Longer than a session's ttl, so that starved renewals would show.
const DURATION: Duration = Duration::from_secs(12);
const MEMORY_SAMPLE_EVERY: Duration = Duration::from_millis(100);

pub async fn run(lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
    let mut rate =
        Figure::new("overload", "Offered twice the peak rate for 12 s", Unit::CyclesPerS);
    let (peak, offered, completed) = ("peak", "offered", "completed");
    let servers = lab.start(System::Tenure);
    let _hogs = Hogs::beside(servers.pids(), HOGS)?;
    let load = Load::new(lab.options.scaled(FULL_LOAD), Keys::Own);
    for _ in 0..lab.options.repeats {
        let turn = lab.turn(&mut rate, peak, &servers, Recipe::Usual, load).await?;
        rate.record(peak, turn.cycles_per_s);
    }
    let per_s = 2.0 * rate.median(peak).expect("there is at least one repeat");

    let clients = clients(&servers.cluster().url(), CLIENTS).await?;
    // A client replaces a lost session unasked, but a lost guard stays lost.
    let hold = async |index: usize| Ok(clients[index].lock(format!("witness-{index}")).await?);
    let witnesses = in_bulk(CLIENTS, CLIENTS, hold).await?;
    let leader = &servers.fleet()[servers.leader()];
    let duration = (DURATION / lab.options.scale).max(lab.options.seconds);
    let (mut most_bytes, mut next_sample) = ([0, 0], Duration::ZERO);
    let goes_on = |elapsed| {
        if elapsed >= next_sample {
            next_sample = elapsed + MEMORY_SAMPLE_EVERY;
            let half = &mut most_bytes[usize::from(elapsed > duration / 2)];
            *half = leader.resident_bytes().max(*half);
        }
        elapsed < duration
    };
    let (lasted, tally) = offer(&clients, per_s, goes_on).await;
    let lost = witnesses.iter().filter(|guard| !guard.is_held()).count();
    close(&clients).await;

    rate.record(offered, tally.offered as f64 / lasted.as_secs_f64());
    rate.record(completed, tally.cycles as f64 / lasted.as_secs_f64());
    // The driver may fail to keep up.
    rate.compare(offered, AtLeast(1.9), &[peak]);
    rate.compare(completed, AtLeast(0.8), &[peak]);
    rate.judge("answers of `overloaded`", Some(tally.overloaded as f64), AtLeast(1.0));
    rate.judge("sessions lost", Some(lost as f64), AtMost(0.0));
    rate.record_errors(offered, tally.errors, tally.first_error);
    let note = format!("{} acquires ran out of their 3 s wait", number(tally.timed_out as f64));
    lab.say(&note);
    rate.notes.push(note);

    let title = "The leader's greatest resident memory meanwhile";
    let mut memory = Figure::new("overload-memory", title, Unit::Mebibytes);
    let halves @ [first, second] = ["first half", "second half"];
    for (half, bytes) in halves.into_iter().zip(most_bytes) {
        memory.record(half, bytes as f64 / f64::from(1 << 20));
    }
    memory.compare(second, AtMost(1.2), &[first]);
    Ok(vec![rate, memory])
}
