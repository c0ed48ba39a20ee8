//! Letting a buyer through, or turning it away.

use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::OwnedSemaphorePermit;

use super::{Gate, is_silence};
use crate::model::{self, ErrorKind, StockLevel, random_bytes};
use crate::sql::batch::{Batch, Count, Item};
use crate::sql::{Error, Result};

/// The most buyers of one process that ask the provider at once. The rest wait here, where one answer
/// can turn many away, and cannot fill the leader's queue.
pub(super) const CALLS_MAX: usize = 256;

/// A counter that was too low for somebody.
#[derive(Clone, Copy)]
pub(super) struct Seen {
    asked_at: Instant,
    available: u64,
    pending: u64,
}

impl Seen {
    fn refusal(self, item: &Item, wanted: u64) -> Error {
        let Self { available, pending, .. } = self;
        Error::OutOfStock { key: item.key.to_string(), wanted, available, pending }
    }
}

/// A reservation at the gate. Dropping it gives the amounts back, unless they were sold.
pub(in crate::sql) struct Ticket {
    gate: Arc<Gate>,
    /// None once it is settled.
    id: Option<String>,
    /// Its items, once its transaction has committed.
    sold: Option<Vec<Item>>,
}

impl Ticket {
    /// Gives the amounts back. If that fails, they come back by expiry.
    pub async fn cancel(mut self) {
        if let Some(id) = &self.id
            && self.gate.call(self.gate.stock.cancel(id)).await.is_ok()
        {
            self.id = None;
        }
    }

    /// Gives the amounts back, but for `phantom` of `item`, which the table does not have.
    pub async fn cancel_less(mut self, item: &Item, phantom: u64) {
        let (gate, Some(id)) = (&self.gate, self.id.take()) else { return };
        // Sent together, or the next in the crowd would be admitted to it before any reload.
        gate.send(gate.stock.cancel(id).into_future(), Vec::new());
        _ = gate.call(gate.stock.subtract([(gate.counter(item, Count::Available), phantom)])).await;
    }

    /// Makes it a sale of `items`. Nobody waits for that: what is available is already right.
    pub fn confirm(mut self, items: Vec<Item>) {
        self.sold = Some(items);
        if let Some(gathering) = self.gate.backlog.gathering() {
            // The drop confirms it, so a runtime that shuts down meanwhile does too.
            self.gate.runtime.clone().spawn(gathering.map(move |()| drop(self)));
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (gate, Some(id)) = (&self.gate, self.id.take()) else { return };
        match self.sold.take() {
            Some(items) => gate.send(gate.stock.confirm(id).into_future(), items),
            None => gate.send(gate.stock.cancel(id).into_future(), Vec::new()),
        }
    }
}

impl Gate {
    /// Passes a buyer that has no connection yet. If the gate cannot judge, it gets a turn at the
    /// table in place of a ticket.
    pub async fn admit(
        self: &Arc<Self>,
        batch: &Batch,
    ) -> Result<(Option<Ticket>, Option<OwnedSemaphorePermit>)> {
        let arrived = Instant::now();
        if let Some(gathering) = self.backlog.gathering() {
            gathering.await;
        }
        if let Some(ticket) = self.pass(batch, arrived).await? {
            return Ok((Some(ticket), None));
        }
        if let Ok(turn) = self.direct.clone().try_acquire_owned() {
            return Ok((None, Some(turn)));
        }
        let turn = self.waiting("a turn at the table", self.direct.clone().acquire_owned()).await?;
        // Meanwhile the gate may have come back, or those ahead may have bought everything.
        Ok(match self.pass(batch, arrived).await? {
            Some(ticket) => (Some(ticket), None),
            None => (None, turn.ok()),
        })
    }

    /// Sets `batch` aside at the gate. None if the gate cannot judge.
    pub async fn pass(
        self: &Arc<Self>,
        batch: &Batch,
        mut arrived: Instant,
    ) -> Result<Option<Ticket>> {
        let items: Vec<_> = batch.keys().cloned().collect();
        loop {
            let error = match self.loaded(&items, || self.reserve(batch, arrived)).await {
                Ok(ticket) => return Ok(Some(ticket)),
                Err(error) if error.is_outage() => return Ok(None),
                Err(error) => error,
            };
            let Error::OutOfStock { key, .. } = &error else { return Err(error) };
            let short = items.iter().find(|item| *item.key == **key);
            match short {
                Some(item) if self.is_drawn() && self.check(item).await => arrived = Instant::now(),
                _ => return Err(error),
            }
        }
    }

    async fn reserve(self: &Arc<Self>, batch: &Batch, arrived: Instant) -> Result<Ticket> {
        let _call = self.waiting("a turn at the gate", self.calls.acquire()).await?;
        self.check_up()?;
        for (item, wanted) in batch {
            // Only an answer to a question put after this buyer came. So none is out of date.
            let seen = self.shortages.get(item).filter(|seen| seen.asked_at > arrived);
            if let Some(seen) = seen.filter(|seen| seen.available < *wanted) {
                return Err(seen.refusal(item, *wanted));
            }
            if self.is_loading(item) {
                return Err(model::Error::new(ErrorKind::NotFound, "it is being loaded").into());
            }
        }

        let keys: Vec<_> = batch.keys().map(|item| self.counter(item, Count::Available)).collect();
        let id = format!("sql/{:032x}", u128::from_be_bytes(random_bytes()));
        let reserve = self.stock.reserve(keys.iter().zip(batch.values().copied())).id(&id);
        // It exists before the call, so that a buyer who leaves halfway gives the amounts back.
        let mut ticket = Ticket { gate: self.clone(), id: Some(id), sold: None };
        let asked_at = Instant::now();
        let error = match self.call(reserve.expires_in(self.options.admission_expiry)).await {
            Ok(_) => return Ok(ticket),
            Err(Error::Gate(error)) => error,
            Err(error) => return Err(error),
        };
        if !is_silence(&error) {
            ticket.id = None;
        }
        let levels = match error.shortage() {
            Some(shortage) => vec![shortage.level.clone()],
            // A provider with no room for reservations still answers reads, and losers need no more.
            None if error.kind() == ErrorKind::Overloaded => {
                self.call(self.stock.get_all(&keys)).await?
            }
            None => Vec::new(),
        };
        Err(self.shortage(batch, &keys, &levels, asked_at).unwrap_or(Error::Gate(error)))
    }

    /// The refusal for the first item of `batch` that `levels` show too little of. They are in order.
    fn shortage(
        &self,
        batch: &Batch,
        keys: &[String],
        levels: &[StockLevel],
        asked_at: Instant,
    ) -> Option<Error> {
        let mut levels = levels.iter().peekable();
        batch.iter().zip(keys).find_map(|((item, wanted), key)| {
            let level = levels.next_if(|level| *level.key == **key)?;
            let seen = Seen { asked_at, available: level.available, pending: level.reserved };
            (seen.available < *wanted).then(|| {
                self.shortages.put_if(item, seen, |old| old.asked_at < asked_at);
                seen.refusal(item, *wanted)
            })
        })
    }

    /// Makes a call that nobody waits for. If it fails, `items` are in doubt.
    fn send<T: Send + 'static>(
        self: &Arc<Self>,
        mut call: BoxFuture<'static, model::Result<T>>,
        items: Vec<Item>,
    ) {
        // Its first poll hands it to the client, which sends it ahead of whatever the caller does
        // next, and even if the process exits now.
        let early = (&mut call).now_or_never();
        let gate = self.clone();
        self.runtime.spawn(async move {
            let outcome = match early {
                Some(outcome) => outcome,
                None => call.await,
            };
            if outcome.is_err() {
                items.iter().for_each(|item| gate.doubt(item));
            }
        });
    }
}
