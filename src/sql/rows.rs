//! The statements on the stock table. Each touches one row, so rows are locked in our order.

use super::batch::{self, Amounts, Batch, Count, Counts, Item, Move};
use super::catalog::{Catalog, Column, Holds};
use super::database::{Dialect, Link, Row, Statement, Value};
use super::{Error, Result, Table};
use crate::model::limits::QUANTITY_MAX;

/// A column that counts.
struct Counter {
    quoted: String,
    most: i64,
}

impl Counter {
    fn new(catalog: &Catalog, dialect: Dialect, column: &Column) -> Result<Self> {
        let Holds::Integers(range) = &column.holds else {
            return Err(catalog.misfit(column, "integers"));
        };
        let most = i64::try_from(*range.end()).unwrap_or(i64::MAX);
        Ok(Self { quoted: dialect.quote(&column.name), most })
    }

    fn value(&self) -> String {
        format!("COALESCE({}, 0)", self.quoted)
    }
}

/// A stock table that has been checked.
pub(super) struct Rows {
    pub dialect: Dialect,
    /// Tells this stock from any other on the same database server.
    pub full_name: String,
    path: String,
    key: Column,
    available: Counter,
    reserved: Option<Counter>,
}

impl Rows {
    pub async fn open(link: &mut dyn Link, dialect: Dialect, table: &Table) -> Result<Self> {
        let catalog = Catalog::read(link, dialect, table, &table.name).await?;
        let key = catalog.unique_column(&table.key)?;
        if let Holds::Other = key.holds {
            return Err(catalog.misfit(key, "text, integers or UUIDs"));
        }
        let available = catalog.column(&table.available)?;
        let reserved = table.reserved.as_ref().map(|name| catalog.column(name)).transpose()?;
        let is_reserved = |column: &Column| reserved.is_some_and(|it| it.name == column.name);
        if key.name == available.name || is_reserved(key) || is_reserved(available) {
            let message = "the key, available and reserved columns must be different ones";
            return Err(Error::Invalid(message.into()));
        }
        let counter = |column| Counter::new(&catalog, dialect, column);
        Ok(Self {
            dialect,
            full_name: format!("{}.{}.{}", catalog.full_name, key.name, available.name),
            path: catalog.path.clone(),
            key: key.clone(),
            available: counter(available)?,
            reserved: reserved.map(counter).transpose()?,
        })
    }

    pub fn item(&self, key: &str) -> Result<Item> {
        Item::new(key, &self.key.holds)
    }

    pub fn batch(&self, amounts: Amounts) -> Result<Batch> {
        batch::batch(amounts, &self.key.holds)
    }

    /// The counts that this table has.
    pub fn counts(&self) -> &'static [Count] {
        if self.has_reserved() { &[Count::Available, Count::Reserved] } else { &[Count::Available] }
    }

    pub fn has_reserved(&self) -> bool {
        self.reserved.is_some()
    }

    /// How much more than `counts` the available column can hold.
    pub fn room(&self, counts: &Counts) -> u64 {
        self.available.most.cast_unsigned().saturating_sub(counts.available)
    }

    /// Refuses a count that this table lacks.
    pub fn require(&self, count: Count) -> Result<()> {
        self.counter(count).map(drop)
    }

    fn counter(&self, count: Count) -> Result<&Counter> {
        match count {
            Count::Available => Ok(&self.available),
            Count::Reserved => self.reserved.as_ref().ok_or_else(|| {
                let message = "this needs a reserved column; name one with `Table::reserved`";
                Error::Invalid(message.into())
            }),
        }
    }

    fn key_text(&self) -> String {
        self.dialect.text(&self.dialect.quote(&self.key.name))
    }

    /// Narrows `statement` to the row that the column's index finds for `item`.
    fn at(&self, statement: Statement, item: &Item) -> Statement {
        let statement = statement.push(format!(" WHERE {} = ", self.dialect.quote(&self.key.name)));
        match (item.number, self.dialect) {
            (Some(number), _) => statement
                .bind(i64::try_from(number).map_or(Value::Unsigned(number as u64), Value::from)),
            (None, Dialect::MySql) => statement.bind(&*item.key),
            (None, Dialect::Postgres) => {
                let cast = format!(" AS {})", self.key.type_name);
                statement.push("CAST(").bind(&*item.key).push(cast)
            }
        }
    }

    /// Asks for what [`found`](Self::found) reads.
    pub fn select(&self, item: &Item) -> Statement {
        let count = |counter: &Counter| self.dialect.text(&counter.value());
        let reserved = self.reserved.as_ref().map_or("'0'".into(), count);
        let (key, available) = (self.key_text(), count(&self.available));
        let sql = format!("SELECT {key}, {available}, {reserved} FROM {}", self.path);
        self.at(self.dialect.statement(sql), item)
    }

    /// The counts in the answer to [`select`](Self::select), within the range that the gate has.
    pub fn found(&self, item: &Item, rows: &[Row]) -> Result<Counts> {
        let row = only_row(item, rows)?;
        let count = |column| row.number(column).map(|n| n.clamp(0, QUANTITY_MAX.into()) as u64);
        Ok(Counts { available: count(1)?, reserved: count(2)? })
    }

    async fn select_locked(&self, link: &mut dyn Link, item: &Item) -> Result<Vec<Row>> {
        link.read(self.select(item).push(self.dialect.locking())).await
    }

    /// Locks an item's row until the transaction ends.
    pub async fn lock(&self, link: &mut dyn Link, item: &Item) -> Result<Counts> {
        self.found(item, &self.select_locked(link, item).await?)
    }

    /// Moves `quantity` of one item, or changes nothing and says why.
    pub async fn shift(
        &self,
        link: &mut dyn Link,
        item: &Item,
        quantity: u64,
        how: Move,
    ) -> Result<()> {
        let update = self.update(item, quantity.cast_signed(), how)?;
        let mut changed = link.write(update.clone()).await?;
        if changed == 0 {
            let rows = self.select_locked(link, item).await?;
            self.check_room(item, only_row(item, &rows)?, quantity, how)?;
            // Stock came in between the two statements. The row is locked now, so it stays.
            changed = link.write(update).await?;
        }
        if changed == 1 {
            return Ok(());
        }
        Err(Error::Aborted(format!(
            "an update of {:?} changed {changed} rows of {}; its key must be unique, and no trigger \
             or policy may skip it",
            item.key, self.path
        )))
    }

    /// The conditional `UPDATE` that decides.
    fn update(&self, item: &Item, quantity: i64, how: Move) -> Result<Statement> {
        let mut update = self.dialect.statement(format!("UPDATE {}", self.path));
        for ((count, sign), lead) in how.changes().zip([" SET", ","]) {
            let (counter, sign) = (self.counter(count)?, if sign < 0 { '-' } else { '+' });
            let assignment = format!("{lead} {} = {} {sign} ", counter.quoted, counter.value());
            update = update.push(assignment).bind(quantity);
        }
        update = self.at(update, item);
        if let Holds::Text = self.key.holds {
            // The column's collation may ignore case, accents or trailing spaces.
            let (key, text) = (self.key_text(), &*item.key);
            update = match self.dialect {
                Dialect::MySql => {
                    let exactly = format!(" AND CAST({key} AS BINARY) = CAST(");
                    update.push(exactly).bind(text).push(" AS BINARY)")
                }
                Dialect::Postgres => update.push(format!(" AND {key} COLLATE \"C\" = ")).bind(text),
            };
        }
        if let Some(count) = how.from {
            update =
                update.push(format!(" AND {} >= ", self.counter(count)?.value())).bind(quantity);
        }
        if let Some(count) = how.to {
            // An overflow would end the transaction on PostgreSQL, and MySQL may cut it off silently.
            let counter = self.counter(count)?;
            update =
                update.push(format!(" AND {} <= ", counter.value())).bind(counter.most - quantity);
        }
        Ok(update)
    }

    /// Says which of the update's conditions `row` fails.
    fn check_room(&self, item: &Item, row: &Row, wanted: u64, how: Move) -> Result<()> {
        let key = item.key.to_string();
        let number = |count| row.number(if count == Count::Available { 1 } else { 2 });
        if let Some(count) = how.from
            && let left = number(count)?.max(0) as u64
            && left < wanted
        {
            return Err(match count {
                Count::Available => Error::OutOfStock { key, wanted, available: left, pending: 0 },
                Count::Reserved => Error::NotReserved { key, wanted, reserved: left },
            });
        }
        if let Some(count) = how.to
            && let Counter { quoted, most } = self.counter(count)?
            && number(count)? + i128::from(wanted) > i128::from(*most)
        {
            return Err(Error::Invalid(format!(
                "{wanted} more of {key:?} would take the column {quoted} past its limit of {most}"
            )));
        }
        Ok(())
    }
}

fn only_row<'a>(item: &Item, rows: &'a [Row]) -> Result<&'a Row> {
    match rows {
        [] => Err(item.unknown()),
        [row] if item.number.is_some() || row.text(0) == &*item.key => Ok(row),
        [row] => {
            Err(Error::UnknownItem { key: item.key.to_string(), spelled: Some(row.text(0).into()) })
        }
        _ => Err(Error::Invalid(format!(
            "{} rows have the key {:?}; it must be unique",
            rows.len(),
            item.key
        ))),
    }
}
