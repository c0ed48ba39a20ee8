//! Self-correction: when an item is checked against the table, and the task that follows up doubts
//! and notices the provider's return.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::load::Purpose;
use super::{Gate, NOTES_MAX, Put, RATE_MAX, is_silence};
use crate::client::Owner;
use crate::sql::batch::Item;

/// The least time between two checks of an item, over all processes.
const CHECK_GAP: Duration = Duration::from_secs(1);
const REPAIR_TICK: Duration = Duration::from_millis(250);
const CHECKS_AT_ONCE: usize = 16;

/// Ends with the gate.
pub(super) async fn run(gate: Weak<Gate>) {
    loop {
        sleep(REPAIR_TICK).await;
        let Some(gate) = gate.upgrade() else { return };
        if gate.is_down() && !gate.comes_back().await {
            continue;
        }
        let doubts: Vec<_> = gate.doubts.lock().keys().cloned().collect();
        for items in doubts.chunks(CHECKS_AT_ONCE) {
            join_all(items.iter().map(|item| gate.check(item))).await;
        }
    }
}

impl Gate {
    /// Has `item` checked until it is seen to agree with the table.
    pub(super) fn doubt(&self, item: &Item) {
        let mut doubts = self.doubts.lock();
        // One that finds no room is still corrected when it is short, refused or read.
        if doubts.len() < NOTES_MAX || doubts.contains_key(item) {
            doubts.insert(item.clone(), Instant::now());
        }
    }

    /// Ends a doubt that arose before `checked_at`.
    pub(super) fn trust(&self, item: &Item, checked_at: Instant) {
        let mut doubts = self.doubts.lock();
        if doubts.get(item).is_some_and(|since| *since <= checked_at) {
            doubts.remove(item);
        }
    }

    /// Whether this shortage is one of those that lead to a check.
    pub(super) fn is_drawn(&self) -> bool {
        fastrand::u8(0..RATE_MAX) < self.rate.load(Relaxed)
    }

    /// A page that shows "sold out" sends no buyers, so reads have to notice a restock too.
    pub(super) fn was_read(&self, item: &Item, is_sold_out: bool) {
        let is_old = |since: Instant| since.elapsed() >= self.options.recheck_after;
        let is_due = self.trusted.put_if(item, Instant::now(), is_old) == Put::Replaced;
        if (is_due && self.rate.load(Relaxed) > 0) || (is_sold_out && self.is_drawn()) {
            self.doubt(item);
        }
    }

    /// Reloads `item`, unless some process has just done so. True if the gate was corrected.
    pub(super) async fn check(self: &Arc<Self>, item: &Item) -> bool {
        let now = Instant::now();
        if self.checks.put_if(item, now, |last| now >= last + CHECK_GAP) == Put::Kept {
            return false;
        }
        let turn = self.client.try_lock(self.key("check", item)).owner(&Owner::new());
        let Ok(Some(_turn)) = self.call(turn.hold_at_least(CHECK_GAP)).await else { return false };
        let outcome = self.refresh(item, Purpose::Reload, now).await;
        outcome.unwrap_or_else(|error| {
            tracing::debug!(gate = self.name, item = %item.key, %error, "could not check an item");
            false
        })
    }

    async fn comes_back(&self) -> bool {
        // A write that changes nothing: unlike a read, it needs the client's session to be back too.
        let answer = timeout(self.options.gate_timeout, self.stock.cancel("sql/probe")).await;
        let is_up = answer.is_ok_and(|answer| !answer.is_err_and(|error| is_silence(&error)));
        if is_up {
            self.is_down.store(false, Relaxed);
            tracing::info!(gate = self.name, "the gate is back");
        }
        is_up
    }
}
