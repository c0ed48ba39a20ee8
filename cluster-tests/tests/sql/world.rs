//! What a case starts with: a database, tables of its own, and a provider.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Executor, MySql, Pool, Postgres, Row};
use tenure::Client;
use tenure::sql::{Database, Result, SqlStock, SqlStockBuilder, Table};
use test_servers::sql::{Kind, Sql, Use};
use test_servers::{PATIENCE, Proxy};

pub const TENURE: &str = env!("CARGO_BIN_EXE_tenure-under-test");

/// Asserts that a result is an error that matches a pattern.
#[macro_export]
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {
        match $result {
            Err($pattern) $(if $guard)? => {}
            other => panic!("{other:?} is not {}", stringify!($pattern $(if $guard)?)),
        }
    };
}

/// A database on which a case can run statements of its own.
pub trait Engine: Database {
    fn run(on: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<u64>>;

    /// The columns of the one row that `sql` gives.
    fn numbers(on: &mut Self::Connection, sql: String) -> BoxFuture<'_, Vec<i64>>;

    fn pick<T>(mysql: T, postgres: T) -> T {
        if Self::NAME == <MySql as sqlx::Database>::NAME { mysql } else { postgres }
    }
}

macro_rules! engine {
    ($database:ty) => {
        impl Engine for $database {
            fn run(on: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<u64>> {
                let running = on.execute(AssertSqlSafe(sql));
                Box::pin(async { Ok(running.await?.rows_affected()) })
            }

            fn numbers(on: &mut Self::Connection, sql: String) -> BoxFuture<'_, Vec<i64>> {
                let running = on.fetch_one(AssertSqlSafe(sql));
                Box::pin(async {
                    let row = running.await.unwrap();
                    let number =
                        |column| row.get_unchecked::<String, usize>(column).parse().unwrap();
                    (0..row.len()).map(number).collect()
                })
            }
        }
    };
}

engine!(MySql);
engine!(Postgres);

pub struct Server {
    sql: Sql,
    pub kind: Kind,
    pub url: String,
}

impl Server {
    pub fn start(kind: Kind) -> Self {
        let sql = Sql::start(kind, Use::Testing);
        Self { url: sql.create_database("shop"), kind, sql }
    }
}

/// In its statements, `ITEMS`, `ORDERS` and `HOLDS` stand for its own tables.
pub struct World<DB: Engine> {
    pub server: Arc<Server>,
    pub client: Client,
    /// For the stock.
    pub pool: Pool<DB>,
    /// For the case's own statements.
    pub admin: Pool<DB>,
    pub number: usize,
}

pub async fn pool<DB: Engine>(url: &str, size: u32) -> Pool<DB> {
    PoolOptions::new().max_connections(size).acquire_timeout(PATIENCE).connect(url).await.unwrap()
}

/// `text`, with the table names of the world `number`.
pub fn named(number: usize, text: &str) -> String {
    let rename = |text: String, table: &str| {
        text.replace(table, &format!("{}_{number}_", table.to_lowercase()))
    };
    ["ITEMS", "ORDERS", "HOLDS"].into_iter().fold(text.into(), rename)
}

pub fn table(number: usize) -> Table {
    Table::new(named(number, "ITEMS"), "sku", "available").reserved("reserved")
}

/// A busy machine must not pass for an outage, or for a crash.
pub fn patient<DB: Engine>(client: &Client, pool: &Pool<DB>, table: Table) -> SqlStockBuilder<DB> {
    let builder = SqlStock::builder(client, pool, table).gate_timeout(PATIENCE).wait(PATIENCE);
    builder.admission_expiry(10 * PATIENCE).recheck_after(10 * PATIENCE)
}

impl<DB: Engine> World<DB> {
    pub async fn new(server: Arc<Server>, number: usize) -> Self {
        let (pool, admin) = (pool(&server.url, 8).await, pool(&server.url, 4).await);
        let client = Client::connect("local://").await.unwrap();
        Self { server, client, pool, admin, number }
    }

    pub fn named(&self, text: &str) -> String {
        named(self.number, text)
    }

    pub async fn run(&self, sql: &str) {
        DB::run(&mut self.admin.acquire().await.unwrap(), self.named(sql)).await.unwrap();
    }

    pub async fn numbers(&self, sql: &str) -> Vec<i64> {
        DB::numbers(&mut self.admin.acquire().await.unwrap(), self.named(sql)).await
    }

    /// Creates the usual tables, with these items.
    pub async fn fill(&self, items: &[(&str, i64)]) {
        self.run(
            "CREATE TABLE ITEMS (sku VARCHAR(40) PRIMARY KEY, available INT, reserved INT DEFAULT 0); \
             CREATE TABLE ORDERS (buyer INT PRIMARY KEY)",
        )
        .await;
        let rows: Vec<_> = items.iter().map(|(sku, count)| format!("('{sku}', {count})")).collect();
        self.run(&format!("INSERT INTO ITEMS (sku, available) VALUES {}", rows.join(", "))).await;
    }

    /// Without the dice of self-correction, so that a case can count on what the gate says.
    pub fn builder(&self) -> SqlStockBuilder<DB> {
        patient(&self.client, &self.pool, table(self.number)).auto_adjust_rate(0)
    }

    pub async fn open(&self, table: Table) -> Result<SqlStock<DB>> {
        patient(&self.client, &self.pool, table).auto_adjust_rate(0).open().await
    }

    pub async fn stock(&self, items: &[(&str, i64)]) -> SqlStock<DB> {
        self.fill(items).await;
        self.builder().open().await.unwrap()
    }

    /// The stock, on a pool of one connection that goes through a proxy.
    pub async fn proxied(&self) -> (SqlStock<DB>, Proxy) {
        let url = &self.server.url;
        let address = url.split(['@', '/']).nth(3).unwrap();
        let proxy = Proxy::start(address);
        let pool = pool::<DB>(&url.replace(address, &proxy.address), 1).await;
        let builder = patient(&self.client, &pool, table(self.number)).auto_adjust_rate(0);
        (builder.open().await.unwrap(), proxy)
    }

    /// What the table has of `sku`: available, and reserved.
    pub async fn row(&self, sku: &str) -> [i64; 2] {
        let sql = format!("SELECT available, reserved FROM ITEMS WHERE sku = '{sku}'");
        self.numbers(&sql).await.try_into().unwrap()
    }

    pub async fn orders(&self) -> i64 {
        self.numbers("SELECT COUNT(*) FROM ORDERS").await[0]
    }

    /// Asserts that both the table and the gate have these counts.
    pub async fn assert_both(&self, stock: &SqlStock<DB>, sku: &str, counts: [i64; 2]) {
        assert_eq!(self.row(sku).await, counts, "the table's {sku}");
        assert_eq!(at_gate(stock, sku).await, counts, "the gate's {sku}");
    }

    /// How many times a gate has read the stock table, by the server's log.
    pub fn loads(&self) -> usize {
        let statements = self.server.sql.statements_with(&self.named("ITEMS"));
        statements.iter().filter(|it| it.contains("SELECT CAST(") && !it.contains(" FOR ")).count()
    }

    /// How many updates of the stock table have come from transactions of the stock.
    pub fn updates(&self) -> usize {
        let statements = self.server.sql.statements_with(&self.named("ITEMS"));
        statements.iter().filter(|it| it.contains("UPDATE ") && it.contains("COALESCE")).count()
    }

    /// Waits until a statement on `table` is waiting for a row.
    pub async fn until_blocked(&self, table: &str) {
        let sql = match self.server.kind {
            // Its view of its transactions is a cache, which stands still while it is polled.
            Kind::MariaDb => {
                "SELECT COUNT(*) FROM information_schema.processlist \
                 WHERE id <> CONNECTION_ID() AND time_ms > 200 AND LOCATE('{}', info)"
            }
            Kind::MySql => {
                "SELECT COUNT(*) FROM performance_schema.data_locks \
                 WHERE lock_status = 'WAITING' AND LOCATE('{}', object_name)"
            }
            Kind::Postgres => {
                "SELECT COUNT(*) FROM pg_stat_activity \
                 WHERE wait_event_type = 'Lock' AND strpos(query, '{}') > 0"
            }
        };
        until(1, async || self.numbers(&sql.replace("{}", table)).await[0]).await;
    }
}

pub async fn at_gate<DB: Engine>(stock: &SqlStock<DB>, sku: &str) -> [i64; 2] {
    [stock.available(sku).await, stock.reserved(sku).await].map(|count| count.unwrap() as i64)
}

/// One buyer, from the gate to the commit.
pub async fn buy<DB: Engine>(stock: &SqlStock<DB>, sku: &str, quantity: u64) -> Result<()> {
    let admission = stock.admit([(sku, quantity)]).await?;
    let mut tx = stock.begin().await?;
    tx.subtract(admission).await?;
    tx.commit().await
}

/// Sends `count` buyers at once for one each, and counts those who got it.
pub async fn rush<DB: Engine>(stock: &SqlStock<DB>, sku: &'static str, count: usize) -> usize {
    let buyers = (0..count).map(|_| {
        let stock = stock.clone();
        tokio::spawn(async move { buy(&stock, sku, 1).await })
    });
    let mut sold = 0;
    for buyer in buyers.collect::<Vec<_>>() {
        match buyer.await.unwrap() {
            Ok(()) => sold += 1,
            Err(error) => assert!(error.is_out_of_stock(), "{error:?}"),
        }
    }
    sold
}

/// Polls `probe` until it gives `wanted`.
pub async fn until<T: PartialEq + Debug>(wanted: T, mut probe: impl AsyncFnMut() -> T) {
    let began = Instant::now();
    loop {
        let found = probe().await;
        if found == wanted {
            return;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {wanted:?}; it is {found:?}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
