//! The table of tracked reservations: one row for each, and the statements on it.

use std::time::Duration;

use crate::model::{Amount, Name, Reservation, ReservationState};
use crate::sql::batch::Batch;
use crate::sql::catalog::Catalog;
use crate::sql::database::{Dialect, Link, Row, Statement};
use crate::sql::rows::Rows;
use crate::sql::{Database, Error, Result, Table};

impl Table {
    /// The statements that create the [`tracked`](Self::tracked) table, for a migration or for
    /// `sqlx::raw_sql`.
    pub fn tracked_ddl<DB: Database>(&self) -> Result<String> {
        let path = self.path(DB::DIALECT, self.tracked.as_ref().ok_or_else(untracked)?)?;
        Ok(match DB::DIALECT {
            Dialect::MySql => format!(
                "CREATE TABLE {path} (
  id VARBINARY(256) PRIMARY KEY,
  items MEDIUMTEXT NOT NULL,
  state VARCHAR(9) NOT NULL,
  expires_at_ms BIGINT NOT NULL,
  INDEX (state, expires_at_ms)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4;
"
            ),
            Dialect::Postgres => format!(
                "CREATE TABLE {path} (
  id text PRIMARY KEY,
  items text NOT NULL,
  state text NOT NULL,
  expires_at_ms bigint NOT NULL
);
CREATE INDEX ON {path} (state, expires_at_ms);
"
            ),
        })
    }
}

pub(in crate::sql) fn untracked() -> Error {
    Error::Invalid("this needs a table of reservations; name one with `Table::tracked`".into())
}

/// A reservation as it is stored.
pub(in crate::sql) struct Record {
    pub id: Name,
    pub batch: Batch,
    pub state: ReservationState,
    /// None once its deadline has passed.
    pub time_left: Option<Duration>,
}

impl Record {
    /// Whether its stock is still set aside, even if its deadline has passed.
    pub fn holds_stock(&self) -> bool {
        self.state == ReservationState::Reserved
    }

    /// Its state for callers, which does not depend on how soon `expire_due` runs.
    pub fn standing(&self) -> ReservationState {
        let is_due = self.holds_stock() && self.time_left.is_none();
        if is_due { ReservationState::Expired } else { self.state }
    }

    pub fn too_late(&self) -> Error {
        Error::TooLate { id: self.id.to_string(), state: self.standing() }
    }

    pub fn into_reservation(self) -> Reservation {
        let (state, expires_in) = (self.standing(), self.time_left.filter(|_| self.holds_stock()));
        let items =
            self.batch.into_iter().map(|(item, quantity)| Amount { key: item.key, quantity });
        Reservation { id: self.id, items: items.collect(), state, expires_in }
    }
}

/// A table of reservations that has been checked.
pub(in crate::sql) struct Tracked {
    dialect: Dialect,
    path: String,
}

impl Tracked {
    pub async fn open(
        link: &mut dyn Link,
        dialect: Dialect,
        table: &Table,
        name: &str,
    ) -> Result<Self> {
        let check = |catalog: Catalog| {
            // With another type, two ids that differ in case or in their tails could be one row.
            let (id, exact) = (catalog.unique_column("id")?, dialect.pick("varbinary", "text"));
            if id.type_name != exact {
                return Err(catalog.misfit(id, exact));
            }
            for column in ["items", "state", "expires_at_ms"] {
                catalog.column(column)?;
            }
            Ok(Self { dialect, path: catalog.path })
        };
        Catalog::read(link, dialect, table, name).await.and_then(check).map_err(|error| match error
        {
            Error::Invalid(why) => {
                Error::Invalid(format!("{why}; `Table::tracked_ddl` gives this table's definition"))
            }
            error => error,
        })
    }

    /// Asks for what [`record`] reads.
    fn select(&self) -> Statement {
        let (id, path) = (self.dialect.text("id"), &self.path);
        let left = self.dialect.text(&format!("expires_at_ms - {}", self.dialect.now_ms()));
        self.dialect.statement(format!("SELECT {id}, items, state, {left} FROM {path}"))
    }

    pub fn by_id(&self, id: &Name) -> Statement {
        self.select().push(" WHERE id = ").bind(id.as_str())
    }

    /// The open reservations that are longest past their deadlines.
    pub fn due(&self, most: usize) -> Statement {
        let now = self.dialect.now_ms();
        let due = format!(" WHERE state = 'reserved' AND expires_at_ms <= {now}");
        self.select().push(due).push(" ORDER BY expires_at_ms LIMIT ").bind(most as i64)
    }

    /// Stores a reservation, and says whether its id was free.
    pub async fn insert(
        &self,
        link: &mut dyn Link,
        id: &Name,
        batch: &Batch,
        expires_in: Duration,
    ) -> Result<bool> {
        // It leaves the transaction open. `INSERT IGNORE` would also cut off what a column cannot hold.
        const MYSQL_DUPLICATE: u16 = 1062;
        let lines: Vec<_> =
            batch.iter().map(|(item, quantity)| format!("{quantity} {}", item.key)).collect();
        let sql = format!("INSERT INTO {} (id, items, state, expires_at_ms) VALUES (", self.path);
        let values =
            self.dialect.statement(sql).bind(id.as_str()).push(", ").bind(&*lines.join("\n"));
        let insert = self
            .deadline(values.push(", 'reserved', "), expires_in)
            .push(self.dialect.pick(")", ") ON CONFLICT (id) DO NOTHING"));
        match link.write(insert).await {
            Err(error) if error.is_one_of(&[], &[MYSQL_DUPLICATE]) => Ok(false),
            written => Ok(written? > 0),
        }
    }

    pub fn settle(&self, id: &Name, state: ReservationState) -> Statement {
        self.set_state(id.as_str(), &state.to_string())
    }

    /// Takes an unreadable row from the answers of [`due`](Self::due).
    pub fn set_aside(&self, row: &Row) -> Statement {
        self.set_state(row.text(0), "damaged")
    }

    fn set_state(&self, id: &str, state: &str) -> Statement {
        let sql = format!("UPDATE {} SET state = '{state}' WHERE id = ", self.path);
        self.dialect.statement(sql).bind(id)
    }

    pub fn extend(&self, id: &Name, expires_in: Duration) -> Statement {
        let sql = format!("UPDATE {} SET expires_at_ms = GREATEST(expires_at_ms, ", self.path);
        self.deadline(self.dialect.statement(sql), expires_in)
            .push(") WHERE id = ")
            .bind(id.as_str())
    }

    fn deadline(&self, statement: Statement, expires_in: Duration) -> Statement {
        statement.push(self.dialect.now_ms()).push(" + ").bind(expires_in.as_millis() as i64)
    }
}

/// Reads the answer to [`Tracked::by_id`].
pub(in crate::sql) fn record_in(stock: &Rows, rows: Vec<Row>) -> Result<Option<Record>> {
    rows.first().map(|row| record(stock, row)).transpose()
}

pub(super) fn record(stock: &Rows, row: &Row) -> Result<Record> {
    use ReservationState::*;
    let read = || {
        let amount = |line: &str| {
            let (quantity, key) = line.split_once(' ')?;
            Some((key.to_owned(), quantity.parse().ok().filter(|quantity| *quantity > 0)?))
        };
        let amounts = row.text(1).split('\n').map(amount).collect::<Option<_>>()?;
        let mut states = [Reserved, Confirmed, Cancelled, Expired].into_iter();
        let left_ms = u64::try_from(row.number(3).ok()?).ok().filter(|left| *left > 0);
        Some(Record {
            id: Name::new("id", row.text(0)).ok()?,
            batch: stock.batch(amounts).ok()?,
            state: states.find(|state| state.to_string() == row.text(2))?,
            time_left: left_ms.map(Duration::from_millis),
        })
    };
    read().ok_or_else(|| {
        Error::unreadable(format!("reservation {:?} has damaged items or state", row.text(0)))
    })
}
