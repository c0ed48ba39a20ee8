//! Stock in your own SQL table, behind a fast gate.
//!
//! The table stays the truth, and a conditional `UPDATE` in the caller's transaction decides every
//! sale. In front of it stands the gate: a copy of the counts in Tenure's own stock, which turns away
//! the buyers who cannot win before they reach the database. It may be wrong for a while, and
//! corrects itself.
//!
//! ```no_run
//! use tenure::sql::sqlx::{self, PgPool};
//! use tenure::sql::{SqlStock, Table};
//!
//! # async fn buy(client: tenure::Client, pool: PgPool) -> tenure::sql::Result<()> {
//! let stock = SqlStock::open(&client, &pool, Table::new("items", "sku", "available")).await?;
//!
//! let admission = stock.admit([("ticket", 1)]).await?;
//! let mut tx = stock.begin().await?;
//! tx.subtract(admission).await?;
//! sqlx::query("INSERT INTO orders (sku) VALUES ('ticket')").execute(&mut *tx).await?;
//! tx.commit().await?;
//! # Ok(()) }
//! ```

mod admission;
mod batch;
mod builder;
mod catalog;
mod connection;
mod database;
mod error;
mod gate;
mod rows;
mod side;
mod stock;
mod table;
mod tracked;
mod transaction;
mod work;

pub use sqlx;

pub use self::admission::{Admission, Wanted};
pub use self::builder::SqlStockBuilder;
pub use self::database::Database;
pub use self::error::{Error, Result};
pub use self::stock::SqlStock;
pub use self::table::Table;
pub use self::transaction::Transaction;
pub use crate::model::{Reservation, ReservationState, Settled};
