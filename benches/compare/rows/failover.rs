//! The longest pause in grants when the leader dies or freezes under load.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::{ETCD, SAFE_PEERS, TENURE, ZOOKEEPER};
use crate::figure::Bound::AtMost;
use crate::figure::{Figure, Unit, number};
use crate::lab::{Contender, Lab};
use crate::systems::{Keys, Load};

/// Enough that one of them is always about to retry, and too few to keep the CPUs from the election.
const WORKERS: usize = 16;
const FAULT_AT: Duration = Duration::from_millis(500);
/// Room for two of etcd's election timeouts. A pause that is longer still counts up to the end.
const TURN: Duration = Duration::from_secs(5);

pub async fn kill(lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
    let mut figure = Figure::new("kill", "Longest pause after SIGKILL of the leader", Unit::Millis);
    measure(lab, &mut figure, &[TENURE, ETCD, ZOOKEEPER], Signal::KILL).await?;
    figure.compare(TENURE.name, AtMost(0.1), SAFE_PEERS);
    Ok(vec![figure])
}

pub async fn stop(lab: &mut Lab<'_>) -> Result<Vec<Figure>> {
    let mut figure = Figure::new("stop", "Longest pause after SIGSTOP of the leader", Unit::Millis);
    measure(lab, &mut figure, &[TENURE, ETCD], Signal::STOP).await?;
    figure.compare(TENURE.name, AtMost(0.5), &[ETCD.name]);
    Ok(vec![figure])
}

async fn measure(
    lab: &mut Lab<'_>,
    figure: &mut Figure,
    contenders: &[Contender],
    signal: Signal,
) -> Result<()> {
    let options = lab.options;
    let load = Load { expects_failover: true, ..Load::new(WORKERS, Keys::Own) };
    for _ in 0..options.repeats {
        for Contender { name, system, recipe } in contenders {
            if !options.includes(*system) {
                continue;
            }
            let servers = lab.servers(*system).await?;
            let crew = servers.crew(*recipe, load).await?;
            let retries = crew.retries.clone();
            let leader = servers.leader();
            let pid =
                Pid::from_raw(servers.fleet()[leader].pid() as i32).context("no such process")?;

            // Only the signal is sent here: waiting for the process to go would stall the workers.
            let (mut signalled, mut cycles_at_fault) = (None, 0);
            let inject = |elapsed, cycles| {
                if elapsed >= FAULT_AT && signalled.is_none() {
                    (signalled, cycles_at_fault) = (Some(kill_process(pid, signal)), cycles);
                }
            };
            let measured = crew.drive(TURN, inject).await.with_context(|| name.to_string())?;
            signalled.context("the turn ended before its fault")??;
            ensure!(cycles_at_fault > 0, "{name} completed no cycle before the fault");

            let server = &mut servers.fleet_mut()[leader];
            if signal == Signal::STOP {
                server.resume();
            } else {
                server.kill();
                server.start();
            }
            servers.wait_until_whole();

            let gap_ms = measured.longest_gap_ms;
            lab.say(format_args!(
                "{name}: {} ms, {} retries by the driver",
                number(gap_ms),
                retries.get()
            ));
            // Those that were under way at the fault may still have been completed.
            if measured.cycles <= cycles_at_fault + 2 * WORKERS as u64 {
                figure.errors.push(format!("{name} had not recovered when a turn ended"));
            }
            figure.record(name, gap_ms);
            figure.record_errors(name, measured.errors, measured.first_error);
        }
    }
    Ok(())
}
