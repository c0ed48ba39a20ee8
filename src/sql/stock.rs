//! The handle on a stock table, and what needs no transaction.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use sqlx::Pool;

use super::batch::{Count, Item, amounts, counted};
use super::builder::check_rate;
use super::connection::Connection;
use super::gate::Gate;
use super::tracked::{Tracked, record_in, reservation_id, unknown, untracked};
use super::{Admission, Database, Result, SqlStockBuilder, Table, Transaction};
use crate::client::{Client, Quantity};
use crate::model::Reservation;

/// A stock table with its gate. Open one for each table, and share its clones, which are cheap.
///
/// Stock changes only in a [`Transaction`]. Keys are given as anything that displays as the table
/// spells them: text, integers, UUIDs.
pub struct SqlStock<DB: Database> {
    pub(super) pool: Pool<DB>,
    pub(super) gate: Arc<Gate>,
    pub(super) tracked: Option<Arc<Tracked>>,
}

impl<DB: Database> SqlStock<DB> {
    /// Checks `table`, and puts a gate on `client`'s provider in front of it.
    pub async fn open(client: &Client, pool: &Pool<DB>, table: Table) -> Result<Self> {
        Self::builder(client, pool, table).open().await
    }

    /// As [`open`](Self::open), with options.
    pub fn builder(client: &Client, pool: &Pool<DB>, table: Table) -> SqlStockBuilder<DB> {
        SqlStockBuilder::new(client.clone(), pool.clone(), table)
    }

    /// Passes the gate without taking a connection, or fails as
    /// [`OutOfStock`](super::Error::OutOfStock). Call it before [`begin`](Self::begin).
    pub fn admit(
        &self,
        items: impl IntoIterator<Item = (impl Display, impl Quantity)>,
    ) -> BoxFuture<'_, Result<Admission>> {
        let (gate, amounts) = (&self.gate, amounts(items));
        Box::pin(async move {
            let batch = gate.rows.batch(amounts?)?;
            let (ticket, turn) = gate.admit(&batch).await?;
            Ok(Admission { gate: gate.clone(), batch, ticket, turn })
        })
    }

    /// Starts a transaction on a connection from the pool.
    pub async fn begin(&self) -> Result<Transaction<DB>> {
        let _place = self.gate.backlog.join();
        Ok(Transaction::new(self, Connection::begin(self.pool.clone()).await?))
    }

    /// Takes over a transaction that the caller has begun, on the same database.
    pub fn adopt(&self, transaction: sqlx::Transaction<'static, DB>) -> Transaction<DB> {
        let mut inner = Connection::new(transaction, self.pool.clone());
        inner.was_lent = true;
        Transaction::new(self, inner)
    }

    /// How many of an item are available, less those that buyers have been admitted to.
    pub fn available(&self, key: impl Display) -> BoxFuture<'_, Result<u64>> {
        first(self.available_all([key]))
    }

    /// As [`available`](Self::available), for several items, in the order asked.
    pub fn available_all(
        &self,
        keys: impl IntoIterator<Item: Display>,
    ) -> BoxFuture<'_, Result<Vec<u64>>> {
        self.read(self.items(keys), Count::Available)
    }

    /// How many of an item are reserved.
    pub fn reserved(&self, key: impl Display) -> BoxFuture<'_, Result<u64>> {
        first(self.reserved_all([key]))
    }

    /// As [`reserved`](Self::reserved), for several items, in the order asked.
    pub fn reserved_all(
        &self,
        keys: impl IntoIterator<Item: Display>,
    ) -> BoxFuture<'_, Result<Vec<u64>>> {
        self.read(self.items(keys), Count::Reserved)
    }

    /// Takes items out of the gate, so that their next use loads them. One with open admissions is
    /// reloaded in place. Call it after changing their rows by other means.
    ///
    /// If this fails, the reload is tried again in the background.
    pub fn evict(&self, keys: impl IntoIterator<Item: Display>) -> BoxFuture<'_, Result<()>> {
        let (gate, items) = (&self.gate, self.items(keys));
        Box::pin(async move { gate.evict(&items?).await })
    }

    /// A tracked reservation, as it is committed.
    pub fn reservation(&self, id: impl AsRef<str>) -> BoxFuture<'_, Result<Reservation>> {
        let (gate, tracked, id) = (&self.gate, self.tracked.as_deref(), reservation_id(id));
        Box::pin(async move {
            let id = id?;
            let rows = gate.side.read(tracked.ok_or_else(untracked)?.by_id(&id)).await?;
            Ok(record_in(&gate.rows, rows)?.ok_or_else(|| unknown(&id))?.into_reservation())
        })
    }

    /// In how many of 10 cases a shortage at the gate is checked against the table.
    pub fn auto_adjust_rate(&self) -> u8 {
        self.gate.rate.load(Relaxed)
    }

    /// Changes that rate, for this handle and its clones. It is 0 to 10.
    pub fn set_auto_adjust_rate(&self, rate: u8) -> Result<()> {
        check_rate(rate)?;
        self.gate.rate.store(rate, Relaxed);
        Ok(())
    }

    /// Whether the provider has stopped answering, so that calls go straight to the table.
    pub fn is_gate_down(&self) -> bool {
        self.gate.is_down()
    }

    fn items(&self, keys: impl IntoIterator<Item: Display>) -> Result<Vec<Item>> {
        counted("items", keys.into_iter().map(|key| self.gate.rows.item(&key.to_string())))
    }

    fn read(&self, items: Result<Vec<Item>>, count: Count) -> BoxFuture<'_, Result<Vec<u64>>> {
        let gate = &self.gate;
        Box::pin(async move {
            gate.rows.require(count)?;
            gate.read(&items?, count).await
        })
    }
}

fn first(counts: BoxFuture<'_, Result<Vec<u64>>>) -> BoxFuture<'_, Result<u64>> {
    Box::pin(async move { Ok(counts.await?[0]) })
}

impl<DB: Database> Clone for SqlStock<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), gate: self.gate.clone(), tracked: self.tracked.clone() }
    }
}

impl<DB: Database> fmt::Debug for SqlStock<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStock").field("gate", &self.gate.name).finish_non_exhaustive()
    }
}
