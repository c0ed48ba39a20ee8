//! A batch inside a transaction: through the gate, then onto the table, all or nothing.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::OwnedSemaphorePermit;

use super::admission::Order;
use super::batch::{Batch, Move};
use super::database::Link;
use super::gate::{Gate, Tally, Ticket};
use super::{Admission, Error, Result};

const SAVEPOINT: &str = "SAVEPOINT tenure_batch";
const KEEP: &str = "RELEASE SAVEPOINT tenure_batch";
const UNDO: &str = "ROLLBACK TO SAVEPOINT tenure_batch; RELEASE SAVEPOINT tenure_batch";

/// A transaction's parts, for the length of one call.
pub(super) struct Work<'a> {
    pub link: &'a mut dyn Link,
    pub gate: &'a Arc<Gate>,
    pub tally: &'a mut Tally,
    pub turns: &'a mut Vec<OwnedSemaphorePermit>,
}

impl Work<'_> {
    /// Takes from what is available, if the gate allows it.
    pub async fn take(&mut self, order: Order, how: Move) -> Result<()> {
        self.check(how)?;
        let (batch, passage) = self.unpack(order)?;
        let ticket = self.pass(&batch, passage).await?;
        let outcome = self.shift_all(&batch, how).await;
        self.conclude(outcome, batch, how, ticket).await
    }

    /// Makes a move that the gate has no say in.
    pub async fn apply(&mut self, batch: Batch, how: Move) -> Result<()> {
        self.check(how)?;
        let outcome = self.shift_all(&batch, how).await;
        self.conclude(outcome, batch, how, None).await
    }

    fn check(&self, how: Move) -> Result<()> {
        how.changes().try_for_each(|(count, _)| self.gate.rows.require(count))
    }

    pub fn unpack(&mut self, order: Order) -> Result<(Batch, Passage)> {
        match order {
            Order::Amounts(amounts) => Ok((self.gate.rows.batch(amounts)?, Passage::Ahead)),
            Order::Admitted(Admission { gate, batch, ticket, turn }) => {
                if !Arc::ptr_eq(&gate, self.gate) {
                    let message =
                        "the admission and the transaction are from different `SqlStock`s";
                    return Err(Error::Invalid(message.into()));
                }
                self.turns.extend(turn);
                Ok((batch, Passage::Behind(ticket)))
            }
        }
    }

    /// The batch's ticket. Without one, the table alone judges.
    ///
    /// This never waits for a turn at the table: those who have one may be waiting for this
    /// transaction's connection or its rows.
    pub async fn pass(&mut self, batch: &Batch, passage: Passage) -> Result<Option<Ticket>> {
        // The gate cannot know of stock, or of a row, that this transaction has put in.
        match passage {
            Passage::Behind(ticket) => Ok(ticket),
            Passage::Ahead if batch.keys().any(|item| self.tally.has_raised(item)) => Ok(None),
            Passage::Ahead => match self.gate.pass(batch, Instant::now()).await {
                Err(Error::UnknownItem { .. }) => Ok(None),
                outcome => outcome,
            },
        }
    }

    async fn shift_all(&mut self, batch: &Batch, how: Move) -> Result<()> {
        // One statement is all or nothing by itself.
        if batch.len() == 1 {
            return self.shift_each(batch, how).await;
        }
        self.open_savepoint().await?;
        let outcome = self.shift_each(batch, how).await;
        self.close_savepoint(outcome).await
    }

    pub async fn shift_each(&mut self, batch: &Batch, how: Move) -> Result<()> {
        for (item, quantity) in batch {
            self.gate.rows.shift(self.link, item, *quantity, how).await?;
        }
        Ok(())
    }

    pub async fn open_savepoint(&mut self) -> Result<()> {
        self.link.script(SAVEPOINT).await
    }

    /// Keeps what was done since the savepoint, or undoes it if `outcome` is an error.
    pub async fn close_savepoint(&mut self, outcome: Result<()>) -> Result<()> {
        match &outcome {
            Ok(()) => self.link.script(KEEP).await?,
            // The whole transaction is lost, and the savepoint may have gone with it.
            Err(error) if error.ends_transaction() => {}
            Err(_) => self.link.script(UNDO).await?,
        }
        outcome
    }

    /// Notes a batch for the commit, or gives its ticket back and corrects the gate.
    pub async fn conclude(
        &mut self,
        outcome: Result<()>,
        batch: Batch,
        how: Move,
        ticket: Option<Ticket>,
    ) -> Result<()> {
        let Err(error) = outcome else {
            self.tally.record(batch, how, ticket);
            return Ok(());
        };
        let Some(ticket) = ticket else { return Err(error) };
        let (key, left) = match &error {
            Error::OutOfStock { key, available, .. } => (key, *available),
            Error::UnknownItem { key, .. } => (key, 0),
            _ => {
                ticket.cancel().await;
                return Err(error);
            }
        };
        let item = self.gate.rows.item(key)?;
        ticket.cancel_less(&item, batch[&item] - left).await;
        self.gate.reload(&item).await;
        Err(match error {
            Error::OutOfStock { key, wanted, available, .. } => {
                Error::GateDisagreed { key, wanted, available }
            }
            error => error,
        })
    }
}

/// Where the gate is, for a batch.
pub(super) enum Passage {
    Ahead,
    Behind(Option<Ticket>),
}
