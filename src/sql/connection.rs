//! A transaction's connection: a commit that means it, and a drop that leaves the pool in order.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use sqlx::{Connection as _, Pool};
use tokio::runtime::Handle;

use super::database::{Dialect, Link};
use super::side::twin;
use super::{Database, Error, Result};

// Either database answers COMMIT with "done" when an error that the caller ignored has already undone
// the transaction, and the shop would ship what it never subtracted. So statements that fail in that
// case go first, in the same round trip. Outside a transaction, MySQL forgets a savepoint at once.
//
// sqlx is not told, and rolls back nothing on the drop. PostgreSQL would log a warning of that, but for
// the closing BEGIN.
const MYSQL_COMMIT: &str = "SAVEPOINT tenure_open; RELEASE SAVEPOINT tenure_open; COMMIT";
const MYSQL_IS_OPEN: &str = "SAVEPOINT tenure_open; RELEASE SAVEPOINT tenure_open";
const POSTGRES_COMMIT: &str = "SELECT 1; COMMIT; BEGIN";
const MYSQL_NO_SAVEPOINT: u16 = 1305;
const POSTGRES_IN_FAILED_TRANSACTION: &str = "25P02";

/// The transaction keeps its locks for this long at most, while a replacement connects.
const REPLACING_MAX: Duration = Duration::from_secs(5);

/// Dropping it rolls back.
pub(super) struct Connection<DB: Database> {
    /// None only while it is being ended.
    transaction: Option<sqlx::Transaction<'static, DB>>,
    pool: Pool<DB>,
    /// Whether a call is under way, or was dropped halfway.
    pub is_busy: bool,
    /// Whether the caller may have run statements of its own, since it was last known to be open.
    pub was_lent: bool,
}

impl<DB: Database> Connection<DB> {
    pub fn new(transaction: sqlx::Transaction<'static, DB>, pool: Pool<DB>) -> Self {
        Self { transaction: Some(transaction), pool, is_busy: false, was_lent: false }
    }

    pub async fn begin(pool: Pool<DB>) -> Result<Self> {
        let beginning = async move { Ok(Self::new(pool.begin().await?, pool)) };
        if DB::DIALECT == Dialect::Postgres {
            return beginning.await;
        }
        // Dropped between BEGIN and its answer, sqlx's MySQL driver would put the connection back with
        // the transaction open, and its next user's writes would never commit.
        tokio::spawn(beginning).await.map_err(|_| sqlx::Error::WorkerCrashed)?
    }

    /// Fails if a statement of the caller's has ended the transaction, as a deadlock does on MySQL.
    /// Each of ours would then commit by itself. PostgreSQL refuses them.
    pub async fn check_open(&mut self) -> Result<()> {
        if self.was_lent && DB::DIALECT == Dialect::MySql {
            self.script_if_open(MYSQL_IS_OPEN).await?;
            self.was_lent = false;
        }
        Ok(())
    }

    pub async fn commit(mut self) -> Result<()> {
        if !self.was_lent
            && let Some(transaction) = self.transaction.take()
        {
            return Ok(transaction.commit().await?);
        }
        self.script_if_open(DB::DIALECT.pick(MYSQL_COMMIT, POSTGRES_COMMIT)).await
    }

    async fn script_if_open(&mut self, sql: &'static str) -> Result<()> {
        let undone = || Error::Aborted("an earlier statement failed or ended it".into());
        if !self.is_in_transaction() {
            return Err(undone());
        }
        self.script(sql).await.map_err(|error| {
            let was_over =
                error.is_one_of(&[POSTGRES_IN_FAILED_TRANSACTION], &[MYSQL_NO_SAVEPOINT]);
            if was_over { undone() } else { error }
        })
    }

    pub async fn rollback(mut self) -> sqlx::Result<()> {
        // A statement that was left halfway may be waiting for a lock, and a rollback behind it.
        match self.transaction.take_if(|_| !self.is_busy) {
            Some(transaction) => transaction.rollback().await,
            None => Ok(()),
        }
    }
}

impl<DB: Database> Drop for Connection<DB> {
    fn drop(&mut self) {
        // sqlx's MySQL driver loses its place if a query is dropped while it is being prepared. The
        // pool would wait for ever for that connection's answer, and be one short from then on. A
        // transaction cannot tell the pool to close its connection, but it can be given another.
        if self.is_busy
            && DB::DIALECT == Dialect::MySql
            && let (Some(mut transaction), Ok(runtime)) =
                (self.transaction.take(), Handle::try_current())
        {
            let source = twin(&self.pool, 1, REPLACING_MAX);
            runtime.spawn(async move {
                match source.acquire().await {
                    Ok(fresh) => *transaction = fresh.detach(),
                    Err(error) => tracing::warn!(%error, "cannot replace a connection; the pool may be one short"),
                }
            });
        }
    }
}

impl<DB: Database> Deref for Connection<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        self.transaction.as_ref().expect("it has not been ended")
    }
}

impl<DB: Database> DerefMut for Connection<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        self.transaction.as_mut().expect("it has not been ended")
    }
}
