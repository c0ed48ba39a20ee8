//! The caller's transaction, with the calls that change stock.

use std::fmt::{self, Display};
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::OwnedSemaphorePermit;

use super::batch::{Amounts, Move, amounts, counted};
use super::connection::Connection;
use super::database::{Dialect, Link};
use super::gate::Tally;
use super::tracked::{Tracked, reservation_id, untracked};
use super::work::Work;
use super::{Database, Error, Result, SqlStock, Wanted};
use crate::client::Quantity;
use crate::model::{Name, Reservation, ReservationState, Settled};

/// A database transaction that can change stock. Run your own statements on `&mut *tx`.
///
/// Each call takes a batch of up to 1,000 items and applies to all of it or to none. Keys are given
/// as anything that displays as the table spells them: text, integers, UUIDs. Dropping the
/// transaction rolls it back.
///
/// If a call fails as [`Error::Database`], or its future is dropped before it ends, the transaction
/// can only roll back.
#[must_use = "dropping a transaction rolls it back"]
pub struct Transaction<DB: Database> {
    // First, so that a drop starts the rollback before it lets other buyers in.
    inner: Connection<DB>,
    tally: Tally,
    turns: Vec<OwnedSemaphorePermit>,
    stock: SqlStock<DB>,
    /// Why it cannot commit.
    doom: Option<Error>,
}

impl<DB: Database> Transaction<DB> {
    pub(super) fn new(stock: &SqlStock<DB>, inner: Connection<DB>) -> Self {
        let tally = Tally::new(stock.gate.clone());
        Self { inner, tally, turns: Vec::new(), stock: stock.clone(), doom: None }
    }

    /// Lowers what is available: a sale.
    pub fn subtract(&mut self, items: impl Wanted) -> BoxFuture<'_, Result<()>> {
        self.take(items, Move::SUBTRACT)
    }

    /// Moves stock from available to reserved.
    pub fn reserve(&mut self, items: impl Wanted) -> BoxFuture<'_, Result<()>> {
        self.take(items, Move::RESERVE)
    }

    /// Raises what is available. The rows must exist.
    pub fn add(
        &mut self,
        items: impl IntoIterator<Item = (impl Display, impl Quantity)>,
    ) -> BoxFuture<'_, Result<()>> {
        self.apply(amounts(items), Move::ADD)
    }

    /// Lowers what is reserved: a sale of what was set aside.
    pub fn confirm(
        &mut self,
        items: impl IntoIterator<Item = (impl Display, impl Quantity)>,
    ) -> BoxFuture<'_, Result<()>> {
        self.apply(amounts(items), Move::CONFIRM)
    }

    /// Moves stock from reserved back to available.
    pub fn cancel(
        &mut self,
        items: impl IntoIterator<Item = (impl Display, impl Quantity)>,
    ) -> BoxFuture<'_, Result<()>> {
        self.apply(amounts(items), Move::CANCEL)
    }

    /// Raises what is reserved, and leaves what is available: it undoes a `confirm`.
    pub fn add_reserved(
        &mut self,
        items: impl IntoIterator<Item = (impl Display, impl Quantity)>,
    ) -> BoxFuture<'_, Result<()>> {
        self.apply(amounts(items), Move::ADD_RESERVED)
    }

    /// Reserves under `id`, until `expires_in` from now by the database's clock.
    ///
    /// A repeat with the same items changes nothing. It gives the first reservation if that is open
    /// or confirmed, and otherwise fails as [`Error::TooLate`].
    pub fn reserve_tracked(
        &mut self,
        id: impl AsRef<str>,
        items: impl Wanted,
        expires_in: Duration,
    ) -> BoxFuture<'_, Result<Reservation>> {
        let (id, order) = (reservation_id(id), items.into_order());
        self.run(move |mut work, tracked| {
            Box::pin(async move { work.reserve_tracked(tracked?, id?, order?, expires_in).await })
        })
    }

    /// Makes a tracked reservation a sale, once. Past its deadline, or after a cancel, this fails as
    /// [`Error::TooLate`].
    pub fn confirm_tracked(&mut self, id: impl AsRef<str>) -> BoxFuture<'_, Result<Settled>> {
        let all = self.confirm_all_tracked([id]);
        Box::pin(async move { Ok(all.await?[0]) })
    }

    /// Confirms all of `ids`, or none.
    pub fn confirm_all_tracked(
        &mut self,
        ids: impl IntoIterator<Item: AsRef<str>>,
    ) -> BoxFuture<'_, Result<Vec<Settled>>> {
        let ids = counted("reservations", ids.into_iter().map(reservation_id));
        self.settle(ids, ReservationState::Confirmed)
    }

    /// Gives a tracked reservation's stock back, once. After a confirm, this fails as
    /// [`Error::TooLate`].
    pub fn cancel_tracked(&mut self, id: impl AsRef<str>) -> BoxFuture<'_, Result<Settled>> {
        let all = self.cancel_all_tracked([id]);
        Box::pin(async move { Ok(all.await?[0]) })
    }

    /// Cancels all of `ids`, or none.
    pub fn cancel_all_tracked(
        &mut self,
        ids: impl IntoIterator<Item: AsRef<str>>,
    ) -> BoxFuture<'_, Result<Vec<Settled>>> {
        let ids = counted("reservations", ids.into_iter().map(reservation_id));
        self.settle(ids, ReservationState::Cancelled)
    }

    /// Makes an open tracked reservation expire no sooner than `expires_in` from now.
    pub fn extend_tracked(
        &mut self,
        id: impl AsRef<str>,
        expires_in: Duration,
    ) -> BoxFuture<'_, Result<()>> {
        let id = reservation_id(id);
        self.run(move |mut work, tracked| {
            Box::pin(async move { work.extend(tracked?, &id?, expires_in).await })
        })
    }

    /// Gives back the stock of up to `most` tracked reservations that are past their deadlines, and
    /// returns their ids, so that this transaction can cancel those orders.
    ///
    /// Any number of processes may call it. Each id is returned to one transaction that commits.
    pub fn expire_due(&mut self, most: usize) -> BoxFuture<'_, Result<Vec<String>>> {
        self.run(move |mut work, tracked| {
            Box::pin(async move { work.expire_due(tracked?, most).await })
        })
    }

    /// Commits, and settles the gate. A gate that is down does not fail it.
    ///
    /// As with any commit, one whose connection breaks may have taken effect.
    pub async fn commit(self) -> Result<()> {
        let Self { inner, tally, turns: _turns, doom, .. } = self;
        if let Some(doom) = doom {
            drop(inner);
            tally.cancel().await;
            return Err(doom);
        }
        tally.commit(inner.commit()).await
    }

    /// Rolls back, and waits until the gate has the amounts back.
    pub async fn rollback(self) -> Result<()> {
        let Self { inner, tally, turns: _turns, .. } = self;
        let outcome = inner.rollback().await;
        tally.cancel().await;
        Ok(outcome?)
    }

    fn take(&mut self, items: impl Wanted, how: Move) -> BoxFuture<'_, Result<()>> {
        let order = items.into_order();
        self.run(move |mut work, _| Box::pin(async move { work.take(order?, how).await }))
    }

    fn apply(&mut self, amounts: Result<Amounts>, how: Move) -> BoxFuture<'_, Result<()>> {
        let batch = amounts.and_then(|amounts| self.stock.gate.rows.batch(amounts));
        self.run(move |mut work, _| Box::pin(async move { work.apply(batch?, how).await }))
    }

    fn settle(
        &mut self,
        ids: Result<Vec<Name>>,
        to: ReservationState,
    ) -> BoxFuture<'_, Result<Vec<Settled>>> {
        self.run(move |mut work, tracked| {
            Box::pin(async move { work.settle(tracked?, &ids?, to).await })
        })
    }

    /// Makes a call, such that the transaction cannot commit with half of it done.
    fn run<T: Send + 'static>(
        &mut self,
        call: impl for<'a> FnOnce(Work<'a>, Result<&'a Tracked>) -> BoxFuture<'a, Result<T>>
        + Send
        + 'static,
    ) -> BoxFuture<'_, Result<T>> {
        let Self { inner, tally, turns, stock, doom } = self;
        let (gate, tracked) = (&stock.gate, stock.tracked.as_deref());
        Box::pin(async move {
            if let Some(doom) = doom {
                return Err(doom.clone());
            }
            // These stay if this future is dropped.
            inner.is_busy = true;
            *doom = Some(Error::Aborted("a call on its stock was dropped halfway".into()));
            let outcome = async {
                inner.check_open().await?;
                let work = Work { link: &mut **inner, gate, tally, turns };
                call(work, tracked.ok_or_else(untracked)).await
            }
            .await;
            if DB::DIALECT == Dialect::MySql && outcome.as_ref().is_err_and(Error::ends_transaction)
            {
                // After a deadlock, each of the caller's further statements would commit by itself.
                _ = inner.script("ROLLBACK; BEGIN").await;
            }
            *doom = match &outcome {
                Err(aborted @ Error::Aborted(_)) => Some(aborted.clone()),
                Err(error @ Error::Database(_)) => {
                    Some(Error::Aborted(format!("a call on its stock failed: {error}")))
                }
                _ => None,
            };
            inner.is_busy = false;
            outcome
        })
    }
}

impl<DB: Database> Deref for Transaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.inner
    }
}

impl<DB: Database> DerefMut for Transaction<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        self.inner.was_lent = true;
        &mut self.inner
    }
}

impl<DB: Database> fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("stock", &self.stock).finish_non_exhaustive()
    }
}
