//! The task that follows the leadership and, on the leader, turns the queue into log entries.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Fuse, FusedFuture, FutureExt, TryFutureExt};
use futures_util::stream::{FuturesOrdered, StreamExt};
use tokio::sync::watch;

use super::machine::{Machine, Office};
use super::queue::Queue;
use super::{Leader, Log};
use crate::clock::{Clock, Moment};
use crate::model::{Batch, Command, Error, Leadership, Reading, random_bytes};

/// One entry replicates while the next is formed. More would only make batches smaller.
const ENTRIES_IN_FLIGHT_MAX: usize = 2;
/// How long requests wait for company when their lock passes on without them: releases that have been handed
/// over, and acquires behind a crowd. An entry for each would take the CPU from the hand-overs.
const LINGER: Duration = Duration::from_millis(1);
/// The time since the last entry is lost to log time at an election. So while a deadline is near,
/// an idle leader writes often.
const NEAR: Duration = Duration::from_secs(60);
const TICK_NEAR: Duration = Duration::from_millis(200);
/// Queries give ages and time left as of the last entry, so this is how stale those can be.
const TICK_FAR: Duration = Duration::from_secs(1);
/// The pause after a failed write, so that a log that refuses at once is not spun on.
const RETRY: Duration = Duration::from_millis(10);
/// A node without a leader for this long may be cut off, and sends its watchers elsewhere.
const WATCH_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Proposer {
    machine: Machine,
    log: Arc<dyn Log>,
    clock: Arc<dyn Clock>,
    publish: watch::Sender<Leader>,
    run: u64,
}

impl Proposer {
    pub fn new(
        machine: Machine,
        log: Arc<dyn Log>,
        clock: Arc<dyn Clock>,
        publish: watch::Sender<Leader>,
    ) -> Self {
        let run = u128::from_le_bytes(random_bytes()) as u64;
        machine.lock().record.run = run;
        Self { machine, log, clock, publish, run }
    }

    pub async fn run(self) {
        let mut leaders = self.log.leader();
        let mut last_known = None;
        loop {
            let leader = leaders.borrow_and_update().clone();
            if let Some(known) = leader.leadership()
                && last_known.replace(known).is_some_and(|last| last != known)
            {
                self.machine.lock().record.leader_changes += 1;
            }
            self.machine.reset_office(matches!(leader, Leader::Me(_)));
            self.publish.send_replace(leader.clone());
            tokio::select! {
                biased;
                changed = leaders.changed() => if changed.is_err() { return },
                () = self.serve(leader) => {}
            }
        }
    }

    async fn serve(&self, leader: Leader) {
        match leader {
            Leader::Me(leadership) => loop {
                let error = self.lead(leadership).await;
                tracing::debug!(%error, "a write failed; clients will resend");
                self.machine.reset_office(true);
                tokio::time::sleep(RETRY).await;
            },
            Leader::Other { .. } => {}
            Leader::Unknown => {
                tokio::time::sleep(WATCH_PATIENCE).await;
                self.machine.lock().watchers.end_all();
            }
        }
        std::future::pending().await
    }

    /// Writes entries until one fails.
    async fn lead(&self, leadership: Leadership) -> Error {
        let mut in_flight = FuturesOrdered::new();
        // The first entry goes at once: log time stands still until this leadership has a reading.
        let mut commands = self.take_commands();
        loop {
            // Read the clock after closing the batch. A reading from before a renewal was sent would
            // start its countdown earlier than the client does.
            let closed_at = self.clock.now();
            let reading = Reading {
                run: self.run,
                monotonic_us: closed_at.as_micros(),
                wall_us: self.clock.wall_us(),
            };
            let applied = self.log.propose(leadership, Batch { reading, commands }).await;
            in_flight.push_back(applied.map_ok(move |()| closed_at));

            let mut lingered = pin!(Fuse::terminated());
            commands = loop {
                let has_room = in_flight.len() < ENTRIES_IN_FLIGHT_MAX;
                match self.with_queue(|queue| (queue.is_urgent(), queue.is_empty())) {
                    Some((true, _)) if has_room => break self.take_commands(),
                    Some((_, false)) if lingered.is_terminated() && has_room => {
                        lingered.set(tokio::time::sleep(LINGER).fuse());
                    }
                    _ => {}
                }
                let is_idle = in_flight.is_empty();
                tokio::select! {
                    biased;
                    Some(applied) = in_flight.next() => match applied {
                        Ok(closed_at) => self.count_commit(closed_at),
                        Err(error) => return error,
                    },
                    () = &mut lingered => break self.take_commands(),
                    () = self.machine.queued().notified(), if has_room => {}
                    () = self.tick_due(closed_at), if is_idle => break self.take_commands(),
                }
            };
        }
    }

    fn with_queue<T>(&self, look: impl FnOnce(&Queue) -> T) -> Option<T> {
        self.machine.lock().office.as_ref().map(|office| look(&office.queue))
    }

    fn count_commit(&self, closed_at: Moment) {
        let span_us = self.clock.now().as_micros().saturating_sub(closed_at.as_micros());
        self.machine.lock().record.commit.record(span_us);
    }

    fn take_commands(&self) -> Vec<Command> {
        let Some(Office { queue, routes, .. }) = &mut self.machine.lock().office else {
            return Vec::new();
        };
        queue
            .take()
            .inspect(|queued| routes.refund(queued.command.session, queued.bytes))
            .map(|queued| queued.command)
            .collect()
    }

    /// Resolves when time must move on from the last entry, which was closed at `last`.
    async fn tick_due(&self, last: Moment) {
        let next_deadline = self.machine.lock().state.next_deadline();
        let pause = match next_deadline {
            None => return std::future::pending().await,
            // A memory log never makes this task wait, and a mass expiry must not starve clients.
            Some(Duration::ZERO) => return tokio::task::yield_now().await,
            Some(left) if left <= NEAR + TICK_NEAR => left.min(TICK_NEAR),
            Some(left) => (left - NEAR).min(TICK_FAR),
        };
        self.clock.sleep_until(last + pause).await;
    }
}

impl Drop for Proposer {
    fn drop(&mut self) {
        self.publish.send_replace(Leader::Unknown);
        self.machine.reset_office(false);
        self.machine.lock().watchers.end_all();
    }
}
