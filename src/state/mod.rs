//! The rules: a pure, deterministic state machine. Batches of commands go in; events come out.
//!
//! Nothing here reads a clock or does I/O. Replicas that apply the same batches hold the same
//! records and yield the same events in the same order. Records live in copy-on-write slabs, which
//! is all that a checkpoint reads; every index is derived from them, and rebuilt on load.
//!
//! Each rule has a transcript in `scripts/`.

mod acquire;
mod claim;
mod deadlock;
mod hand_over;
mod inspect;
mod lifecycle;
mod locks;
mod meter;
mod rebirth;
mod records;
mod request_ids;
mod semaphores;
mod sessions;
mod slab;
mod stock;
mod tally;
#[cfg(test)]
mod tests;
mod time;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

pub use hand_over::HandOver;
pub use meter::Meter;
pub(crate) use meter::Survey;
pub use records::{Frozen, Record};
pub use semaphores::{admitted, check_fit};
pub use tally::Tally;

use self::claim::Claim;
use self::locks::Queues;
use self::request_ids::RequestIds;
use self::semaphores::Semaphores;
use self::sessions::Sessions;
use self::slab::{SharedSlab, Slot};
use self::stock::Stock;
use self::time::{Clock, Due, Timers};
use crate::model::{
    Action, Batch, Change, Error, ErrorKind, Event, Handle, Leadership, SessionId, Token,
};

/// How many things one entry may expire, besides one for each request that it carries. The backlog
/// thus cannot grow under load, and a mass expiry cannot hold up live clients.
const EXPIRIES_PER_ENTRY: usize = 1024;

/// What applying a batch yields. A part that is `None` has no listener, and is not built.
#[derive(Debug, Default)]
pub struct Output {
    /// Messages to sessions, in order.
    pub events: Option<Vec<(SessionId, Event)>>,
    /// What happened to keys, in order.
    pub changes: Option<Vec<Change>>,
    /// Figures for operators, which are added to.
    pub meter: Option<Box<Meter>>,
}

impl Output {
    fn tell(&mut self, session: SessionId, event: impl FnOnce() -> Event) {
        if let Some(events) = &mut self.events {
            events.push((session, event()));
        }
    }

    fn report(&mut self, change: impl FnOnce() -> Change) {
        if let Some(changes) = &mut self.changes {
            changes.push(change());
        }
    }

    fn count(&mut self, count: impl FnOnce(&mut Meter)) {
        if let Some(meter) = &mut self.meter {
            count(meter);
        }
    }
}

/// Everything that the cluster agrees on.
#[derive(Clone, Default)]
pub struct State {
    clock: Clock,
    sessions: Sessions,
    claims: SharedSlab<Claim>,
    queues: Queues,
    semaphores: Semaphores,
    stock: Stock,
    request_ids: RequestIds,
    timers: Timers,
    /// Lock claims that joined behind another. Any other is found at the head of its queues.
    followers: HashMap<Token, Slot>,
    by_handle: BTreeMap<Handle, Slot>,
    /// Waiting claims, by the token of a claim that they are made under and then by their own.
    nested: BTreeMap<(Token, Token), Slot>,
    /// How many batches this copy has applied, by which a [`HandOver`] sees that it has moved on.
    applied: u64,
}

impl State {
    /// Applies one log entry, which `leadership` wrote. Its requests must have been validated.
    pub fn apply(&mut self, leadership: Leadership, batch: Batch, out: &mut Output) {
        self.applied += 1;
        self.clock.advance(leadership, batch.reading);
        let mut budget = EXPIRIES_PER_ENTRY;
        for command in batch.commands {
            if let Action::Requests { requests, .. } = &command.action {
                budget += requests.len();
            }
            self.command(command, &mut budget, out);
        }
        // Expiry comes last, so that renewals which waited out a leader's stall still count.
        self.expire(budget, out);
    }

    /// The log time left until the earliest deadline: zero while expiries are overdue.
    pub fn next_deadline(&self) -> Option<Duration> {
        let timer = self.timers.first_key_value().map(|(timer, _)| timer.at_us);
        let opening = Some(self.clock.closed_until_us).filter(|at_us| *at_us > self.clock.now_us);
        let earliest =
            [timer, opening, self.stock.next_forgetting_us()].into_iter().flatten().min()?;
        Some(self.clock.until(earliest))
    }

    /// How many sessions are open.
    pub fn session_count(&self) -> u64 {
        self.sessions.open_count() as u64
    }

    /// How many claims hold or wait.
    pub fn claim_count(&self) -> u64 {
        self.claims.len() as u64
    }

    fn expire(&mut self, mut budget: usize, out: &mut Output) {
        self.stock.forget(self.clock.now_us, budget);
        while budget > 0
            && let Some((&timer, &slot)) = self.timers.first_key_value()
            && timer.at_us <= self.clock.now_us
        {
            budget -= 1;
            match timer.due {
                Due::Session => self.expire_session(slot, &mut budget, out),
                Due::Claim => self.expire_claim(slot, &mut budget, out),
                Due::Reservation => {
                    out.count(|meter| meter.reservation_expiries += 1);
                    self.expire_reservation(slot, &mut budget, out);
                }
                Due::RequestId => self.request_ids.forget(slot, &mut self.timers),
            }
        }
    }
}

/// The refusal of a request that would make more than `most` of `what`.
fn overloaded(most: usize, what: impl std::fmt::Display) -> Error {
    let message = format!("the limit of {most} {what} has been reached; try again later");
    Error::new(ErrorKind::Overloaded, message)
}

/// Whether a table should give memory back. The slack keeps a steady load from resizing it.
fn is_sparse(len: usize, capacity: usize) -> bool {
    capacity > 4096 && len < capacity / 8
}
