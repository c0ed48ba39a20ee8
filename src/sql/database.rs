//! The two kinds of database, and how a statement is put together and run on either.

use futures_util::future::BoxFuture;
use sqlx::{AssertSqlSafe, MySql, MySqlConnection, PgConnection, Postgres, Row as _};

use super::{Error, Result};

/// A database that can hold stock: [`Postgres`], or [`MySql`] for MySQL and MariaDB.
pub trait Database: sqlx::Database<Connection: Link> {
    #[doc(hidden)]
    const DIALECT: Dialect;
}

impl Database for MySql {
    const DIALECT: Dialect = Dialect::MySql;
}

impl Database for Postgres {
    const DIALECT: Dialect = Dialect::Postgres;
}

/// How a database spells things.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    MySql,
    Postgres,
}

impl Dialect {
    pub fn pick<T>(self, mysql: T, postgres: T) -> T {
        if self == Self::MySql { mysql } else { postgres }
    }

    /// A table's or column's name, which can then be nothing else.
    pub fn quote(self, name: &str) -> String {
        let mark = self.pick("`", "\"");
        format!("{mark}{}{mark}", name.replace(mark, &mark.repeat(2)))
    }

    /// `expression` as text. Everything is read that way, whatever the column's type.
    pub fn text(self, expression: &str) -> String {
        format!("CAST({expression} AS {})", self.pick("CHAR CHARACTER SET utf8mb4", "text"))
    }

    /// The database's clock, in milliseconds since 1970.
    pub fn now_ms(self) -> &'static str {
        self.pick(
            "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000)",
            "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint)",
        )
    }

    /// Makes a `SELECT` take the lock that an `UPDATE` would, and see the latest row.
    pub fn locking(self) -> &'static str {
        self.pick(" FOR UPDATE", " FOR NO KEY UPDATE")
    }

    pub fn statement(self, sql: impl Into<String>) -> Statement {
        Statement { dialect: self, sql: sql.into(), values: Vec::new() }
    }
}

/// What is bound to a statement.
#[derive(Clone, Debug)]
pub enum Value {
    Integer(i64),
    /// Only MySQL has these.
    Unsigned(u64),
    Text(String),
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

/// SQL made of constants and quoted names, with its values apart.
#[derive(Clone, Debug)]
#[must_use]
pub struct Statement {
    dialect: Dialect,
    sql: String,
    values: Vec<Value>,
}

impl Statement {
    pub fn push(mut self, sql: impl AsRef<str>) -> Self {
        self.sql.push_str(sql.as_ref());
        self
    }

    pub fn bind(mut self, value: impl Into<Value>) -> Self {
        self.values.push(value.into());
        match self.dialect {
            Dialect::MySql => self.push("?"),
            Dialect::Postgres => {
                let placeholder = format!("${}", self.values.len());
                self.push(placeholder)
            }
        }
    }
}

/// A row whose columns are all text. NULL reads as the empty string.
pub struct Row(Vec<String>);

impl Row {
    pub fn text(&self, column: usize) -> &str {
        &self.0[column]
    }

    pub fn number(&self, column: usize) -> Result<i128> {
        let text = self.text(column);
        text.parse().map_err(|_| Error::unreadable(format!("{text:?} is not a whole number")))
    }
}

/// A connection to either database.
pub trait Link: Send {
    /// Runs statements that have no values, in one round trip.
    fn script(&mut self, sql: &'static str) -> BoxFuture<'_, Result<()>>;

    /// Runs a write, and counts its rows.
    fn write(&mut self, statement: Statement) -> BoxFuture<'_, Result<u64>>;

    /// Runs a query.
    fn read(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>>>;
}

macro_rules! link {
    ($connection:ty, $database:ty, $unsigned:expr) => {
        const _: () = {
            type Query = sqlx::query::Query<'static, $database, Arguments>;
            type Arguments = <$database as sqlx::Database>::Arguments;

            fn query(Statement { sql, values, .. }: Statement) -> Query {
                let bind = |query: Query, value| match value {
                    Value::Integer(number) => query.bind(number),
                    Value::Unsigned(number) => query.bind($unsigned(number)),
                    Value::Text(text) => query.bind(text),
                };
                values.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), bind)
            }

            fn texts(row: <$database as sqlx::Database>::Row) -> Result<Row> {
                // Unchecked, as MySQL calls text with a binary collation binary.
                let text = |column| row.try_get_unchecked::<Option<String>, usize>(column);
                let texts = (0..row.len()).map(|column| Ok(text(column)?.unwrap_or_default()));
                texts.collect::<Result<_>>().map(Row)
            }

            impl Link for $connection {
                fn script(&mut self, sql: &'static str) -> BoxFuture<'_, Result<()>> {
                    let running = sqlx::Executor::execute(self, sql);
                    Box::pin(async move { Ok(running.await.map(drop)?) })
                }

                fn write(&mut self, statement: Statement) -> BoxFuture<'_, Result<u64>> {
                    let running = sqlx::Executor::execute(self, query(statement));
                    Box::pin(async move { Ok(running.await?.rows_affected()) })
                }

                fn read(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>>> {
                    let running = sqlx::Executor::fetch_all(self, query(statement));
                    Box::pin(async move { running.await?.into_iter().map(texts).collect() })
                }
            }
        };
    };
}

link!(MySqlConnection, MySql, u64::from);
// No column of PostgreSQL's holds such a number, and no row matches NULL.
link!(PgConnection, Postgres, |_| None::<i64>);
