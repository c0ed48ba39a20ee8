//! Reads of what is committed, on connections of their own.
//!
//! A caller's transaction would show an old snapshot and its own writes. The caller's pool may be
//! wholly taken by transactions that are waiting for this very read.

use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::Pool;
use tokio::time::{Instant, timeout_at};

use super::database::{Link, Row, Statement};
use super::{Database, Error, Result};
use crate::model::roughly;

const CONNECTIONS_MAX: u32 = 2;

type Reading = BoxFuture<'static, Result<Vec<Row>>>;

pub(super) struct Side(Box<dyn Fn(Statement) -> Reading + Send + Sync>);

impl Side {
    /// No read takes longer than `wait`.
    pub fn beside<DB: Database>(pool: &Pool<DB>, wait: Duration) -> Self {
        let (own, pool) = (twin(pool, CONNECTIONS_MAX, wait), pool.clone());
        Self(Box::new(move |statement| {
            // The application may have rotated its password.
            own.set_connect_options((*pool.connect_options()).clone());
            Box::pin(read(own.clone(), statement, wait))
        }))
    }

    pub async fn read(&self, statement: Statement) -> Result<Vec<Row>> {
        // In a task, since a connection whose query is dropped halfway may be of no more use.
        tokio::spawn(self.0(statement)).await.map_err(|_| sqlx::Error::WorkerCrashed)?
    }
}

/// A pool of `size` that connects as `pool` does, hooks included, and waits at most `wait` for that.
pub(super) fn twin<DB: Database>(pool: &Pool<DB>, size: u32, wait: Duration) -> Pool<DB> {
    let options = pool.options().clone().min_connections(0).max_connections(size);
    options.acquire_timeout(wait).connect_lazy_with((*pool.connect_options()).clone())
}

async fn read<DB: Database>(
    pool: Pool<DB>,
    statement: Statement,
    wait: Duration,
) -> Result<Vec<Row>> {
    let deadline = Instant::now() + wait;
    let mut connection = pool.acquire().await?;
    let outcome = timeout_at(deadline, Link::read(&mut *connection, statement)).await;
    outcome.unwrap_or_else(|_| {
        connection.close_on_drop();
        Err(Error::TimedOut(format!("could not read the table within {}", roughly(wait))))
    })
}
