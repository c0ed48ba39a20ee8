//! A stock table's options, and its assembly.

use std::sync::Arc;
use std::time::Duration;

use sqlx::Pool;

use super::catalog::check_autocommit;
use super::gate::{Gate, Options, RATE_MAX};
use super::rows::Rows;
use super::side::Side;
use super::tracked::Tracked;
use super::{Database, Error, Result, SqlStock, Table};
use crate::client::Client;
use crate::model::limits::{self, check_duration};
use crate::model::{self, ErrorKind, Name};

/// Sets up a [`SqlStock`]. Start with [`SqlStock::builder`].
#[must_use]
pub struct SqlStockBuilder<DB: Database> {
    client: Client,
    pool: Pool<DB>,
    table: Table,
    options: Options,
}

impl<DB: Database> SqlStockBuilder<DB> {
    pub(super) fn new(client: Client, pool: Pool<DB>, table: Table) -> Self {
        let options = Options {
            name: None,
            auto_adjust_rate: 3,
            recheck_after: Duration::from_secs(30),
            admission_expiry: Duration::from_secs(30),
            gate_timeout: Duration::from_secs(1),
            wait: Duration::from_secs(10),
            direct_max: pool.options().get_max_connections().div_ceil(2),
        };
        Self { client, pool, table, options }
    }

    /// Names the gate, in place of the names of the database, the table and its key and available
    /// columns. Needed if two database servers have those in common and share a provider.
    pub fn gate_name(mut self, name: impl Into<String>) -> Self {
        self.options.name = Some(name.into());
        self
    }

    /// In how many of 10 cases a shortage at the gate is checked against the table: 0 to 10, and 3 by
    /// default. An item is checked at most about once a second, over all processes.
    pub fn auto_adjust_rate(mut self, rate: u8) -> Self {
        self.options.auto_adjust_rate = rate;
        self
    }

    /// How long reads trust an item before one of them has it checked in the background: 30 s by
    /// default. An `auto_adjust_rate` of 0 turns this off too.
    pub fn recheck_after(mut self, time: Duration) -> Self {
        self.options.recheck_after = time;
        self
    }

    /// When the amounts of an admission come back if its process has crashed: 30 s by default. A
    /// transaction that takes longer still commits.
    pub fn admission_expiry(mut self, time: Duration) -> Self {
        self.options.admission_expiry = time;
        self
    }

    /// How long the provider may take to answer before the gate counts as down: 1 s by default.
    pub fn gate_timeout(mut self, time: Duration) -> Self {
        self.options.gate_timeout = time;
        self
    }

    /// How long a call waits for an item to be loaded, or for a turn at the gate or the table: 10 s
    /// by default.
    pub fn wait(mut self, time: Duration) -> Self {
        self.options.wait = time;
        self
    }

    /// How many buyers `admit` lets go to the table at once while the gate cannot judge: half of the
    /// pool's connections by default.
    pub fn direct_max(mut self, buyers: u32) -> Self {
        self.options.direct_max = buyers;
        self
    }

    /// Checks the options and the tables. The provider need not be up.
    pub async fn open(self) -> Result<SqlStock<DB>> {
        self.check()?;
        let Self { client, pool, table, options } = self;
        let mut connection = pool.acquire().await?;
        check_autocommit(&mut *connection, DB::DIALECT).await?;
        let rows = Rows::open(&mut *connection, DB::DIALECT, &table).await?;
        let mut tracked = None;
        if let Some(name) = &table.tracked {
            let opened = Tracked::open(&mut *connection, DB::DIALECT, &table, name).await?;
            tracked = Some(Arc::new(opened));
        }
        let (side, size) =
            (Side::beside(&pool, options.wait), pool.options().get_max_connections());
        Ok(SqlStock { gate: Gate::start(client, rows, side, size, options), pool, tracked })
    }

    fn check(&self) -> Result<()> {
        let (options, can) = (&self.options, self.client.capabilities());
        if !(can.stock && can.shared && can.multi_key && can.minimum_hold) {
            let message = format!("the {} provider does not support stock", can.name);
            return Err(model::Error::new(ErrorKind::Unsupported, message).into());
        }
        options.name.as_ref().map(|name| Name::new("gate's name", name)).transpose()?;
        check_rate(options.auto_adjust_rate)?;
        check_duration("time before a recheck", options.recheck_after, &limits::LEASE)?;
        check_duration("admission's expiry", options.admission_expiry, &limits::LEASE)?;
        check_duration("gate's timeout", options.gate_timeout, &limits::LEASE)?;
        check_duration("wait", options.wait, &limits::LEASE)?;
        if options.direct_max == 0 {
            return Err(Error::Invalid("`direct_max` is 0; it must be at least 1".into()));
        }
        Ok(())
    }
}

pub(super) fn check_rate(rate: u8) -> Result<()> {
    if rate > RATE_MAX {
        let message =
            format!("the auto-adjust rate is {rate}; it must be between 0 and {RATE_MAX}");
        return Err(Error::Invalid(message));
    }
    Ok(())
}
