//! The gate: each item's counts, copied into the provider's stock.
//!
//! An item has a counter for each of its counts. An admission is a reservation on the counter of
//! what is available, which a commit confirms. Nothing here can cause overselling, so whatever goes
//! wrong ends the same way: the table answers, and the item is reloaded.

mod backlog;
mod correction;
mod load;
mod pass;
mod repair;
mod settle;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use self::backlog::Backlog;
use self::load::Flight;
pub(super) use self::pass::Ticket;
use self::pass::{CALLS_MAX, Seen};
pub(super) use self::settle::Tally;
use super::batch::{Count, Counts, Item};
use super::rows::Rows;
use super::side::Side;
use super::{Error, Result};
use crate::client::{Client, Stock};
use crate::model::{self, ErrorKind, StockLevel, roughly};

/// The most items of which a process keeps each kind of note.
const NOTES_MAX: usize = 100_000;

pub(super) const RATE_MAX: u8 = 10;

/// The builder's settings, which it documents.
#[derive(Clone, Debug)]
pub(super) struct Options {
    pub name: Option<String>,
    pub auto_adjust_rate: u8,
    pub recheck_after: Duration,
    pub admission_expiry: Duration,
    pub gate_timeout: Duration,
    pub wait: Duration,
    pub direct_max: u32,
}

pub(super) struct Gate {
    pub rows: Rows,
    pub side: Side,
    pub name: String,
    pub rate: AtomicU8,
    pub backlog: Backlog,
    options: Options,
    client: Client,
    stock: Stock,
    runtime: Handle,
    /// While it is set, calls fail at once, and only the repair task tries the provider.
    is_down: AtomicBool,
    calls: Semaphore,
    /// Turns at the table for buyers whom the gate could not judge.
    direct: Arc<Semaphore>,
    flights: Mutex<HashMap<Item, Flight>>,
    /// Items that may be wrong, and since when.
    doubts: Mutex<HashMap<Item, Instant>>,
    shortages: Notes<Seen>,
    /// When this process last tried for the turn to check an item.
    checks: Notes<Instant>,
    /// Since when reads have trusted an item.
    trusted: Notes<Instant>,
}

impl Gate {
    /// `connections` is the size of the caller's pool.
    pub fn start(
        client: Client,
        rows: Rows,
        side: Side,
        connections: u32,
        options: Options,
    ) -> Arc<Self> {
        let gate = Arc::new(Self {
            name: options.name.clone().unwrap_or_else(|| rows.full_name.clone()),
            rows,
            side,
            rate: options.auto_adjust_rate.into(),
            backlog: Backlog::new(connections),
            stock: client.stock(),
            client,
            runtime: Handle::current(),
            is_down: false.into(),
            calls: Semaphore::new(CALLS_MAX),
            direct: Arc::new(Semaphore::new(options.direct_max as usize)),
            options,
            flights: Mutex::default(),
            doubts: Mutex::default(),
            shortages: Notes::default(),
            checks: Notes::default(),
            trusted: Notes::default(),
        });
        gate.runtime.spawn(repair::run(Arc::downgrade(&gate)));
        gate
    }

    /// One count of each item, in the order asked.
    pub async fn read(self: &Arc<Self>, items: &[Item], count: Count) -> Result<Vec<u64>> {
        let keys: Vec<_> = items.iter().map(|item| self.counter(item, count)).collect();
        match self.loaded(items, || self.call(self.stock.get_all(&keys))).await {
            Ok(levels) => {
                for (item, level) in items.iter().zip(&levels) {
                    self.was_read(item, count == Count::Available && level.available == 0);
                }
                Ok(levels.iter().map(|level| level.available).collect())
            }
            Err(error) if error.is_outage() => {
                let counts = try_join_all(items.iter().map(|item| self.read_table(item))).await?;
                Ok(counts.into_iter().map(|counts| counts.of(count)).collect())
            }
            Err(error) => Err(error),
        }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    fn check_up(&self) -> Result<()> {
        if self.is_down() {
            return Err(model::Error::unavailable("the provider has stopped answering").into());
        }
        Ok(())
    }

    fn key(&self, role: &str, item: &Item) -> String {
        format!("sql/{}/{role}/{}", self.name, item.key)
    }

    fn counter(&self, item: &Item, count: Count) -> String {
        self.key(if count == Count::Available { "available" } else { "reserved" }, item)
    }

    /// Held exclusively to load an item, and shared by a commit that changes it with no admission.
    fn lock(&self, item: &Item) -> String {
        self.key("load", item)
    }

    /// A counter, if it has been loaded.
    async fn level(&self, item: &Item, count: Count) -> Result<Option<StockLevel>> {
        match self.call(self.stock.get(self.counter(item, count))).await {
            Err(error) if error.gate_kind() == Some(ErrorKind::NotFound) => Ok(None),
            level => level.map(Some),
        }
    }

    async fn read_table(&self, item: &Item) -> Result<Counts> {
        self.rows.found(item, &self.side.read(self.rows.select(item)).await?)
    }

    async fn call<T>(&self, call: impl IntoFuture<Output = model::Result<T>>) -> Result<T> {
        self.call_waiting(Duration::ZERO, call).await
    }

    /// Makes a call that may itself wait for `wait`, and notes a provider that does not answer.
    async fn call_waiting<T>(
        &self,
        wait: Duration,
        call: impl IntoFuture<Output = model::Result<T>>,
    ) -> Result<T> {
        self.check_up()?;
        let limit = wait + self.options.gate_timeout;
        let outcome = timeout(limit, call).await.unwrap_or_else(|_| {
            Err(model::Error::unavailable(format!("no answer within {}", roughly(limit))))
        });
        if let Err(error) = &outcome
            && is_silence(error)
            && !self.is_down.swap(true, Relaxed)
        {
            tracing::warn!(gate = self.name, %error, "the gate is down; buyers go to the table");
        }
        Ok(outcome?)
    }

    /// Gives `work` as long as a caller may be kept waiting for `what`.
    async fn waiting<T>(&self, what: &str, work: impl Future<Output = T>) -> Result<T> {
        timeout(self.options.wait, work).await.map_err(|_| {
            let (wait, name) = (roughly(self.options.wait), &self.name);
            Error::TimedOut(format!("waited {wait} in vain for {what} of {name:?}"))
        })
    }
}

/// Whether the provider did not answer, as opposed to refusing.
fn is_silence(error: &model::Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutcomeUnknown)
}

/// Notes on items that only save work, so that all of them can be dropped to make room.
struct Notes<T>(Mutex<HashMap<Item, T>>);

impl<T> Default for Notes<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Copy> Notes<T> {
    fn get(&self, item: &Item) -> Option<T> {
        self.0.lock().get(item).copied()
    }

    /// Stores `note` if there is none, or if `replaces` says so of the old one.
    fn put_if(&self, item: &Item, note: T, replaces: impl FnOnce(T) -> bool) -> Put {
        let mut notes = self.0.lock();
        match notes.get_mut(item) {
            Some(old) if !replaces(*old) => Put::Kept,
            Some(old) => {
                *old = note;
                Put::Replaced
            }
            None => {
                if notes.len() >= NOTES_MAX {
                    notes.clear();
                }
                notes.insert(item.clone(), note);
                Put::First
            }
        }
    }
}

#[derive(PartialEq, Eq)]
enum Put {
    First,
    Replaced,
    Kept,
}
