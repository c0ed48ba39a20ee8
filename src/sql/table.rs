//! The names of the user's table and its columns.

use super::database::Dialect;
use super::{Error, Result};

/// Longer names are refused by MySQL, and cut short by PostgreSQL.
const MYSQL_NAME_CHARS_MAX: usize = 64;
const POSTGRES_NAME_BYTES_MAX: usize = 63;

/// Where the stock is. Names are quoted, so give them as the database stores them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Table {
    pub(super) schema: Option<String>,
    pub(super) name: String,
    pub(super) key: String,
    pub(super) available: String,
    pub(super) reserved: Option<String>,
    pub(super) tracked: Option<String>,
}

impl Table {
    /// The table `name`, in which the unique column `key` names an item and `available` counts it.
    pub fn new(
        name: impl Into<String>,
        key: impl Into<String>,
        available: impl Into<String>,
    ) -> Self {
        let (name, key, available) = (name.into(), key.into(), available.into());
        Self { schema: None, name, key, available, reserved: None, tracked: None }
    }

    /// The column that counts what is reserved.
    pub fn reserved(mut self, column: impl Into<String>) -> Self {
        self.reserved = Some(column.into());
        self
    }

    /// The schema (on MySQL, the database) of both tables, in place of the connection's own.
    pub fn schema(mut self, schema: impl Into<String>) -> Self {
        self.schema = Some(schema.into());
        self
    }

    /// The table of tracked reservations. It serves this stock table alone, and
    /// [`tracked_ddl`](Self::tracked_ddl) gives its definition.
    pub fn tracked(mut self, table: impl Into<String>) -> Self {
        self.tracked = Some(table.into());
        self
    }

    /// The name of the table `name` in a statement.
    pub(super) fn path(&self, dialect: Dialect, name: &str) -> Result<String> {
        let quoted = |name: &str| {
            let is_long = dialect.pick(
                name.chars().count() > MYSQL_NAME_CHARS_MAX,
                name.len() > POSTGRES_NAME_BYTES_MAX,
            );
            if name.is_empty() || name.contains('\0') || is_long {
                return Err(Error::Invalid(format!("{name:?} cannot name a table or a schema")));
            }
            Ok(dialect.quote(name))
        };
        let parts = self.schema.as_deref().into_iter().chain([name]).map(quoted);
        Ok(parts.collect::<Result<Vec<_>>>()?.join("."))
    }
}
