//! A thousand buyers want fifty tickets, which are counted in a SQL table:
//!
//! ```sh
//! DATABASE_URL=postgres://user@localhost/scratch cargo run --features sql --example sql_sale
//! ```
//!
//! A `mysql://` URL works too. It creates the tables `example_items` and `example_orders` there, and
//! drops them at the end.

use anyhow::{Context, Result};
use futures_util::future::join_all;
use tenure::Client;
use tenure::sql::sqlx::{self, AssertSqlSafe, Executor, MySqlPool, PgPool, Pool};
use tenure::sql::{self, Database, SqlStock, Table};

const CREATE: &str = "
    CREATE TABLE example_items (sku VARCHAR(40) PRIMARY KEY, available INT NOT NULL);
    CREATE TABLE example_orders (buyer INT PRIMARY KEY);
    INSERT INTO example_items VALUES ('ticket', 50)";

// The bounds let one example serve both databases. A shop would write `SqlStock<Postgres>`.
async fn buy<DB: Database>(stock: &SqlStock<DB>, buyer: u32) -> sql::Result<()>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    // All but fifty leave here, and never take a connection.
    let admission = stock.admit([("ticket", 1)]).await?;

    let mut tx = stock.begin().await?;
    tx.subtract(admission).await?;
    let order = AssertSqlSafe(format!("INSERT INTO example_orders VALUES ({buyer})"));
    sqlx::raw_sql(order).execute(&mut *tx).await?;
    tx.commit().await
}

async fn sale<DB: Database>(client: &Client, pool: Pool<DB>) -> Result<()>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    pool.execute(CREATE).await?;
    let table = Table::new("example_items", "sku", "available");
    let stock = SqlStock::open(client, &pool, table).await?;
    // A cluster's gate may remember the last run.
    stock.evict(["ticket"]).await?;

    let mut sold = 0;
    for outcome in join_all((0..1000).map(|buyer| buy(&stock, buyer))).await {
        match outcome {
            Ok(()) => sold += 1,
            Err(error) if error.is_out_of_stock() => {}
            Err(error) => return Err(error.into()),
        }
    }
    let orders = pool.fetch_all("SELECT buyer FROM example_orders").await?.len();
    println!("{sold} sold, {orders} orders, {} left", stock.available("ticket").await?);

    pool.execute("DROP TABLE example_items, example_orders").await?;
    Ok(())
}

#[tokio::main]
pub async fn main() -> Result<()> {
    let url =
        std::env::var("DATABASE_URL").context("set DATABASE_URL to postgres://.. or mysql://..")?;
    let client = Client::connect(std::env::var("TENURE_URL").unwrap_or("local://".into())).await?;
    if url.starts_with("postgres") {
        sale(&client, PgPool::connect(&url).await?).await
    } else {
        sale(&client, MySqlPool::connect(&url).await?).await
    }
}
