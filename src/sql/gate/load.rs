//! Loading an item from the table: once per process by sharing the work, and once among processes
//! under the item's lock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, try_join_all};

use super::Gate;
use super::correction::{Correction, Reading, correction};
use crate::model::{self, ErrorKind};
use crate::sql::batch::{Count, Counts, Item};
use crate::sql::{Error, Result};

/// How long a reload queues for the lock. Commits queue behind it, with their rows locked, so it
/// does not wait out a holder that has crashed. It is simply tried again.
const RELOAD_WAIT: Duration = Duration::from_millis(250);

/// In rising order: each does what a caller of the one before it needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    /// Put the item in the gate, unless it is there.
    Load,
    /// Correct it, if it is there.
    Reload,
    /// Take it out, or correct it if open admissions keep it there.
    Evict,
}

/// A load that is under way. It gives whether the gate had to be corrected.
#[derive(Clone)]
pub(super) struct Flight {
    purpose: Purpose,
    began: Instant,
    outcome: Shared<BoxFuture<'static, Result<bool>>>,
}

impl Gate {
    /// Makes `call`, and again after loading `items` if the gate lacks one.
    pub(super) async fn loaded<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        items: &[Item],
        call: impl Fn() -> F,
    ) -> Result<T> {
        let arrived = Instant::now();
        loop {
            match call().await {
                Err(error) if error.gate_kind() == Some(ErrorKind::NotFound) => {}
                outcome => return outcome,
            }
            if arrived.elapsed() > self.options.wait {
                let message =
                    format!("an item of {:?} left the gate each time it was loaded", self.name);
                return Err(Error::TimedOut(message));
            }
            self.refresh_all(items, Purpose::Load, arrived).await?;
        }
    }

    pub async fn evict(self: &Arc<Self>, items: &[Item]) -> Result<()> {
        // So that a failure here only puts the reload off.
        items.iter().for_each(|item| self.doubt(item));
        self.refresh_all(items, Purpose::Evict, Instant::now()).await
    }

    /// Reloads an item that the table has just shown to be wrong.
    pub async fn reload(self: &Arc<Self>, item: &Item) {
        // If this fails, the doubt stays, and the repair task takes over.
        self.doubt(item);
        _ = self.refresh(item, Purpose::Reload, Instant::now()).await;
    }

    pub(super) fn is_loading(&self, item: &Item) -> bool {
        self.flights.lock().get(item).is_some_and(|flight| flight.purpose == Purpose::Load)
    }

    async fn refresh_all(
        self: &Arc<Self>,
        items: &[Item],
        purpose: Purpose,
        since: Instant,
    ) -> Result<()> {
        try_join_all(items.iter().map(|item| self.refresh(item, purpose, since))).await.map(drop)
    }

    /// Has `purpose` served for a caller that came at `since`. True if the gate was corrected.
    pub(super) async fn refresh(
        self: &Arc<Self>,
        item: &Item,
        purpose: Purpose,
        since: Instant,
    ) -> Result<bool> {
        let joining = async {
            loop {
                let flight = self.flight(item, purpose);
                let outcome = flight.outcome.await;
                // An older flight may have read the table before the caller changed it.
                let is_fresh = flight.began >= since && flight.purpose >= purpose;
                if is_fresh || (purpose == Purpose::Load && outcome.is_ok()) {
                    return outcome;
                }
            }
        };
        self.waiting(&format!("the loading of item {:?}", item.key), joining).await?
    }

    /// The item's flight, started for `purpose` if there is none.
    fn flight(self: &Arc<Self>, item: &Item, purpose: Purpose) -> Flight {
        let mut flights = self.flights.lock();
        let flight = flights.entry(item.clone()).or_insert_with(|| {
            let (gate, item, began) = (self.clone(), item.clone(), Instant::now());
            // A task, so that it goes on when the caller that started it leaves.
            let task = self.runtime.spawn(async move {
                let outcome = gate.fly(&item, purpose, began).await;
                gate.flights.lock().remove(&item);
                outcome
            });
            let stopped = |_| Err(Error::from(sqlx::Error::WorkerCrashed));
            let outcome = task.map(move |ended| ended.unwrap_or_else(stopped)).boxed().shared();
            Flight { purpose, began, outcome }
        });
        flight.clone()
    }

    async fn fly(&self, item: &Item, purpose: Purpose, began: Instant) -> Result<bool> {
        let counts = self.rows.counts();
        let is_whole = |reading: Reading| counts.iter().all(|count| reading.has(*count));
        if purpose == Purpose::Load && is_whole(self.reading(item).await?) {
            return Ok(false);
        }
        let wait = if purpose == Purpose::Reload { RELOAD_WAIT } else { self.options.wait };
        let guard = self.call_waiting(wait, self.client.lock(self.lock(item)).wait(wait)).await?;
        let before = self.reading(item).await?;
        if purpose == Purpose::Load && is_whole(before) {
            return Ok(false);
        }
        let is_absent = !counts.iter().any(|count| before.has(*count));
        if (purpose != Purpose::Load && is_absent)
            || (purpose == Purpose::Evict && self.remove(item, before).await?)
        {
            self.trust(item, began);
            return Ok(false);
        }

        let table = match self.read_table(item).await {
            Err(unknown @ Error::UnknownItem { .. }) => {
                if is_absent || self.remove(item, before).await? {
                    self.trust(item, began);
                    return Err(unknown);
                }
                // The row is gone, but open admissions keep its counters for now.
                Counts::default()
            }
            table => table?,
        };
        let after = if is_absent { before } else { self.reading(item).await? };
        if !guard.is_held() {
            let message = format!("lost the lock on {:?} while loading it", item.key);
            return Err(model::Error::new(ErrorKind::Lost, message).into());
        }
        let mut was_wrong = false;
        // What is available comes last, as it lets buyers in who then count on the other.
        for &count in counts.iter().rev() {
            let key = self.counter(item, count);
            let write = match correction(count, before, table, after) {
                Some(Correction::Set(quantity)) => self.stock.set([(key, quantity)]),
                Some(Correction::Add(quantity)) => self.stock.add([(key, quantity)]),
                None => continue,
            };
            was_wrong |= before.has(count);
            self.call(write).await?;
        }
        if was_wrong {
            tracing::debug!(gate = self.name, item = %item.key, ?after, ?table, "corrected the gate");
            // Buyers may have raced with the correction.
            self.doubt(item);
        } else if before == after && after.admitted == 0 {
            self.trust(item, began);
        }
        Ok(was_wrong)
    }

    async fn reading(&self, item: &Item) -> Result<Reading> {
        let available = self.level(item, Count::Available).await?;
        let mut reserved = None;
        if self.rows.has_reserved() {
            reserved = self.level(item, Count::Reserved).await?;
        }
        Ok(Reading {
            available: available.as_ref().map(|level| level.available),
            admitted: available.map_or(0, |level| level.reserved),
            reserved: reserved.map(|level| level.available),
        })
    }

    /// Takes an item out of the gate. False if open admissions keep it there.
    async fn remove(&self, item: &Item, reading: Reading) -> Result<bool> {
        let loaded = self.rows.counts().iter().filter(|count| reading.has(**count));
        let keys: Vec<_> = loaded.map(|count| self.counter(item, *count)).collect();
        match self.call(self.stock.remove(keys)).await {
            Err(Error::Invalid(_)) => Ok(false),
            removed => removed.map(|()| true),
        }
    }
}
