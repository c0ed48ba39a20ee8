//! What the database says of a table, so that one which could oversell is refused at the start.

use std::ops::RangeInclusive;

use super::database::{Dialect, Link, Statement};
use super::{Error, Result, Table};

/// What a column holds.
#[derive(Clone, Debug)]
pub(super) enum Holds {
    Integers(RangeInclusive<i128>),
    Text,
    Uuids,
    Other,
}

#[derive(Clone, Debug)]
pub(super) struct Column {
    pub name: String,
    /// As it is written in a cast.
    pub type_name: String,
    pub holds: Holds,
    /// Whether an index keeps this column unique by itself, over all rows.
    pub is_unique: bool,
}

/// A table that exists and has transactions.
pub(super) struct Catalog {
    dialect: Dialect,
    /// Its name in a statement.
    pub path: String,
    /// The same from every connection, however that names it.
    pub full_name: String,
    columns: Vec<Column>,
}

impl Catalog {
    pub async fn read(
        link: &mut dyn Link,
        dialect: Dialect,
        table: &Table,
        name: &str,
    ) -> Result<Self> {
        let path = table.path(dialect, name)?;
        let rows = link
            .read(match dialect {
                Dialect::MySql => mysql_columns(table.schema.as_deref(), name),
                Dialect::Postgres => postgres_columns(&path),
            })
            .await?;
        let Some(first) = rows.first() else {
            return Err(Error::Invalid(format!(
                "there is no table {path}, or this user cannot see it; case matters, and a schema \
                 goes in `Table::schema`"
            )));
        };
        if first.text(1) != "yes" {
            return Err(Error::Invalid(format!(
                "{path} is not a table with transactions, so a failed sale could not be undone"
            )));
        }
        let full_name = first.text(0).to_owned();
        let columns = rows.iter().map(|row| Column {
            name: row.text(2).to_owned(),
            type_name: row.text(3).to_owned(),
            holds: holds(row.text(3), row.text(4)),
            is_unique: row.text(5) == "yes",
        });
        Ok(Self { dialect, path, full_name, columns: columns.collect() })
    }

    pub fn column(&self, name: &str) -> Result<&Column> {
        let is_it = |column: &&Column| {
            self.dialect
                .pick(column.name.to_lowercase() == name.to_lowercase(), column.name == name)
        };
        self.columns.iter().find(is_it).ok_or_else(|| {
            let names: Vec<_> = self.columns.iter().map(|column| &column.name).collect();
            Error::Invalid(format!("{} has no column {name:?}, only {names:?}", self.path))
        })
    }

    /// A column whose every value names one row.
    pub fn unique_column(&self, name: &str) -> Result<&Column> {
        let column = self.column(name)?;
        if !column.is_unique {
            return Err(Error::Invalid(format!(
                "the column {name:?} of {} needs a primary key or unique index of its own",
                self.path
            )));
        }
        Ok(column)
    }

    /// The error for a column that does not hold what it should.
    pub fn misfit(&self, column: &Column, should_hold: &str) -> Error {
        let Column { name, type_name, .. } = column;
        Error::Invalid(format!(
            "the column {name:?} of {} has the type {type_name}; it must hold {should_hold}",
            self.path
        ))
    }
}

/// Without autocommit, loads would read one snapshot for ever, and a transaction that a deadlock has
/// ended could not be told from one that is open.
pub(super) async fn check_autocommit(link: &mut dyn Link, dialect: Dialect) -> Result<()> {
    let is_off = dialect.statement("SELECT 'off' FROM DUAL WHERE @@autocommit = 0");
    if dialect == Dialect::Postgres || link.read(is_off).await?.is_empty() {
        return Ok(());
    }
    let message = "the pool's connections have autocommit off; run `SET autocommit = 1` in its \
                   `after_connect`";
    Err(Error::Invalid(message.into()))
}

/// `family` is PostgreSQL's category of the type, or says whether MySQL's is unsigned.
fn holds(type_name: &str, family: &str) -> Holds {
    let bits = match type_name {
        "tinyint" => 8,
        "smallint" => 16,
        "mediumint" => 24,
        "int" | "integer" => 32,
        "bigint" => 64,
        "uuid" => return Holds::Uuids,
        "char" | "varchar" | "varbinary" | "tinytext" | "text" => return Holds::Text,
        _ if family == "S" => return Holds::Text,
        _ => return Holds::Other,
    };
    let half = 1 << (bits - 1);
    Holds::Integers(if family == "unsigned" { 0..=2 * half - 1 } else { -half..=half - 1 })
}

fn mysql_columns(schema: Option<&str>, name: &str) -> Statement {
    // Each view is narrowed by constants, or the server would open every table that it has.
    let of_table = |statement: Statement, view: &str| {
        let statement = statement.push(format!("{view}.table_schema = "));
        let statement = match schema {
            Some(schema) => statement.bind(schema),
            None => statement.push("DATABASE()"),
        };
        statement.push(format!(" AND {view}.table_name = ")).bind(name)
    };
    let statement = Dialect::MySql.statement(
        "SELECT CONCAT(t.table_schema, '.', t.table_name), LOWER(e.transactions), c.column_name, \
         c.data_type, IF(c.column_type LIKE '%unsigned%', 'unsigned', 'signed'), \
         IF(c.column_name IN (SELECT MIN(s.column_name) FROM information_schema.statistics s \
         WHERE s.non_unique = 0 AND ",
    );
    let statement = of_table(statement, "s").push(
        " GROUP BY s.index_name HAVING COUNT(*) = 1), 'yes', 'no') \
         FROM information_schema.columns c CROSS JOIN information_schema.tables t \
         LEFT JOIN information_schema.engines e ON e.engine = t.engine WHERE ",
    );
    of_table(of_table(statement, "c").push(" AND "), "t").push(" ORDER BY c.ordinal_position")
}

fn postgres_columns(path: &str) -> Statement {
    let statement = Dialect::Postgres.statement(
        "SELECT concat_ws('.', current_database(), n.nspname, c.relname), \
         CASE WHEN c.relkind IN ('r', 'p') THEN 'yes' END, a.attname::text, \
         format_type(base.oid, -1), base.typcategory::text, \
         CASE WHEN EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisunique \
         AND i.indisvalid AND i.indpred IS NULL AND i.indnkeyatts = 1 AND i.indkey[0] = a.attnum) \
         THEN 'yes' END \
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
         JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped \
         JOIN pg_type t ON t.oid = a.atttypid \
         JOIN pg_type base ON base.oid = COALESCE(NULLIF(t.typbasetype, 0), t.oid) \
         WHERE c.oid = to_regclass(",
    );
    statement.bind(path).push(") ORDER BY a.attnum")
}
