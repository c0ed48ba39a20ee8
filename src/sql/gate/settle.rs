//! What a transaction has done to the table, and telling the gate when it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::{Gate, Ticket};
use crate::client::{Guard, Owner};
use crate::model::ErrorKind;
use crate::model::limits::BATCH_KEYS_MAX;
use crate::sql::Result;
use crate::sql::batch::{Batch, Count, Item, Move};

/// How long a commit, whose rows are locked, waits for a reload. Then it goes ahead, in doubt.
const COMMIT_WAIT: Duration = Duration::from_millis(100);

/// A transaction's changes. Dropping it gives its admissions back.
pub(in crate::sql) struct Tally {
    gate: Arc<Gate>,
    admitted: Vec<(Ticket, Batch, Move)>,
    /// The net changes that no admission stands for.
    unannounced: BTreeMap<(Item, Count), i128>,
    /// Whether the table may have changed without the gate having been told.
    is_in_doubt: bool,
}

impl Tally {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self { gate, admitted: Vec::new(), unannounced: BTreeMap::new(), is_in_doubt: false }
    }

    pub fn record(&mut self, batch: Batch, how: Move, ticket: Option<Ticket>) {
        if let Some(ticket) = ticket {
            return self.admitted.push((ticket, batch, how));
        }
        for (item, quantity) in batch {
            for (count, sign) in how.changes() {
                let change = i128::from(sign) * i128::from(quantity);
                *self.unannounced.entry((item.clone(), count)).or_default() += change;
            }
        }
    }

    /// Whether the transaction has made more of `item` available than the gate knows of.
    pub fn has_raised(&self, item: &Item) -> bool {
        self.unannounced.get(&(item.clone(), Count::Available)).is_some_and(|net| *net > 0)
    }

    /// Runs `commit`, and tells the gate. Nothing that happens to the gate can fail it.
    pub async fn commit(mut self, commit: impl Future<Output = Result<()>>) -> Result<()> {
        self.unannounced.retain(|_, net| *net != 0);
        // A reload between the commit and the gate's hearing of it would count the change twice.
        let guards = self.keep_reloads_out().await;
        self.is_in_doubt = true;
        commit.await?;

        let gate = &self.gate;
        let mut changes = Vec::new();
        for ((item, count), net) in &self.unannounced {
            changes.push(gate.change(item, *count, *net));
        }
        let mut raises = Vec::new();
        for (_, batch, _) in self.admitted.iter().filter(|(.., how)| how.to.is_some()) {
            // The open admission keeps the item in the gate, and tells a reload that this may come.
            let counter =
                |(item, quantity): (_, &u64)| (gate.counter(item, Count::Reserved), *quantity);
            raises.push(gate.call(gate.stock.add(batch.iter().map(counter).collect::<Vec<_>>())));
        }
        let (changed, raised) = tokio::join!(join_all(changes), join_all(raises));
        let is_told = changed.iter().all(Result::is_ok) && raised.iter().all(Result::is_ok);
        if !is_told || !guards.is_some_and(|guards| guards.iter().all(Guard::is_held)) {
            self.doubt_all();
        }
        self.is_in_doubt = false;
        for (ticket, batch, _) in mem::take(&mut self.admitted) {
            ticket.confirm(batch.into_keys().collect());
        }
        Ok(())
    }

    /// Gives the admissions back, and waits for that.
    pub async fn cancel(mut self) {
        let mut cancels = Vec::new();
        for (ticket, ..) in mem::take(&mut self.admitted) {
            cancels.push(ticket.cancel());
        }
        join_all(cancels).await;
    }

    async fn keep_reloads_out(&self) -> Option<Vec<Guard>> {
        let gate = &self.gate;
        let keys: BTreeSet<_> = self.unannounced.keys().map(|(item, _)| gate.lock(item)).collect();
        let mut guards = Vec::new();
        for keys in Vec::from_iter(keys).chunks(BATCH_KEYS_MAX) {
            let claim = gate.client.lock_all(keys).shared().owner(&Owner::new()).wait(COMMIT_WAIT);
            guards.push(gate.call_waiting(COMMIT_WAIT, claim).await.ok()?);
        }
        Some(guards)
    }

    fn doubt_all(&self) {
        let admitted = self.admitted.iter().flat_map(|(_, batch, _)| batch.keys());
        let unannounced = self.unannounced.keys().map(|(item, _)| item);
        admitted.chain(unannounced).for_each(|item| self.gate.doubt(item));
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        if self.is_in_doubt {
            self.doubt_all();
        }
    }
}

impl Gate {
    /// Changes a counter by `net`, if it is loaded.
    async fn change(&self, item: &Item, count: Count, net: i128) -> Result<()> {
        let amount = [(self.counter(item, count), net.abs())];
        // Adding would create the counter, with this change for its whole count.
        if net > 0 && self.level(item, count).await?.is_none() {
            return Ok(());
        }
        let write = if net > 0 { self.stock.add(amount) } else { self.stock.subtract(amount) };
        match self.call(write).await {
            Err(error) if error.gate_kind() == Some(ErrorKind::NotFound) => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
