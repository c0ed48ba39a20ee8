//! The processes that buyers come to. Each is this program again, told what to do a line at a time.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::{BoxFuture, try_join_all};
use serde::{Deserialize, Serialize};
use tenure::Client;
use tenure::sql::sqlx::pool::PoolOptions;
use tenure::sql::sqlx::{self, AssertSqlSafe, MySql, Pool, Postgres};
use tenure::sql::{Database, SqlStock, Table};

pub const TABLE: &str = "stock_items";
const ORDER: &str = "INSERT INTO orders VALUES (1)";
const CONNECTIONS: u32 = 8;
const ROLE: &str = "TENURE_BENCH_SHOP";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    pub is_gated: bool,
    pub buyers: usize,
    /// Whether a purchase also inserts an order.
    pub has_order: bool,
    /// Each purchase is of one of the `items` from this id on.
    pub first: i64,
    pub items: i64,
    /// How long each buyer keeps buying, after its first try.
    pub time: Duration,
}

#[derive(Serialize, Deserialize)]
enum Order {
    Execute(String),
    Open,
    Run(Job),
}

/// The parent's end.
pub struct Shops {
    shops: Vec<(Child, Lines<BufReader<ChildStdout>>)>,
    next_item: i64,
}

impl Shops {
    pub fn start(count: usize, gate: &str, database: &str) -> Result<Self> {
        let start = |_| {
            let mut shop = Command::new(std::env::current_exe()?);
            shop.env(ROLE, "1").args([gate, database]).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut shop = shop.spawn()?;
            let answers = BufReader::new(shop.stdout.take().context("no pipe")?).lines();
            Ok((shop, answers))
        };
        let mut shops = Self { shops: (0..count).map(start).collect::<Result<_>>()?, next_item: 0 };
        let create =
            format!("CREATE TABLE {TABLE} (id BIGINT PRIMARY KEY, available INT NOT NULL)");
        shops
            .tell([Order::Execute(create), Order::Execute("CREATE TABLE orders (n INT)".into())])?;
        shops.tell((0..count).map(|_| Order::Open))?;
        Ok(shops)
    }

    /// Adds `items` new rows, and returns the first one's id.
    pub fn stock_up(&mut self, items: i64, each: u64) -> Result<i64> {
        let first = self.next_item;
        self.next_item += items;
        let rows: Vec<_> = (first..first + items).map(|id| format!("({id}, {each})")).collect();
        self.tell([Order::Execute(format!("INSERT INTO {TABLE} VALUES {}", rows.join(", ")))])?;
        Ok(first)
    }

    /// Shares the buyers out. Gives how many were sold, and the time until the last was answered.
    pub fn run(&mut self, job: Job) -> Result<(u64, Duration)> {
        let (count, began) = (self.shops.len().min(job.buyers), Instant::now());
        let share = Job { buyers: job.buyers / count, ..job };
        Ok((self.tell((0..count).map(|_| Order::Run(share)))?, began.elapsed()))
    }

    /// Gives one order to each of the first shops, and sums their answers.
    fn tell(&mut self, orders: impl IntoIterator<Item = Order>) -> Result<u64> {
        let mut answering = Vec::new();
        for ((shop, answers), order) in self.shops.iter_mut().zip(orders) {
            writeln!(
                shop.stdin.as_ref().context("no pipe")?,
                "{}",
                serde_json::to_string(&order)?
            )?;
            answering.push(answers);
        }
        let answer = |answers: &mut Lines<_>| -> Result<u64> {
            Ok(answers.next().context("a shop has failed")??.parse()?)
        };
        answering.into_iter().map(answer).sum()
    }
}

impl Drop for Shops {
    fn drop(&mut self) {
        // Waiting closes a shop's input, which ends it.
        self.shops.iter_mut().for_each(|(shop, _)| _ = shop.wait());
    }
}

/// What the buyer would do without Tenure.
trait Bare: Database {
    fn execute(pool: &Pool<Self>, sql: String) -> impl Future<Output = Result<()>>;
    fn order(on: &mut Self::Connection) -> BoxFuture<'_, Result<()>>;
    fn buy(pool: &Pool<Self>, item: i64, job: Job) -> impl Future<Output = Result<bool>> + Send;
}

macro_rules! bare {
    ($database:ty, $placeholder:literal) => {
        impl Bare for $database {
            async fn execute(pool: &Pool<Self>, sql: String) -> Result<()> {
                Ok(sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.map(drop)?)
            }

            fn order(on: &mut Self::Connection) -> BoxFuture<'_, Result<()>> {
                let inserting = sqlx::Executor::execute(on, sqlx::query::<Self>(ORDER));
                Box::pin(async move { Ok(inserting.await.map(drop)?) })
            }

            async fn buy(pool: &Pool<Self>, item: i64, job: Job) -> Result<bool> {
                let update = sqlx::query(concat!(
                    "UPDATE stock_items SET available = available - 1 WHERE available >= 1 AND id = ",
                    $placeholder
                ));
                let mut tx = pool.begin().await?;
                let is_sold = update.bind(item).execute(&mut *tx).await?.rows_affected() == 1;
                if job.has_order {
                    Self::order(&mut tx).await?;
                }
                if is_sold { tx.commit().await? } else { tx.rollback().await? }
                Ok(is_sold)
            }
        }
    };
}

bare!(MySql, "?");
bare!(Postgres, "$1");

async fn buy_gated<DB: Bare>(stock: &SqlStock<DB>, item: i64, job: Job) -> Result<bool> {
    let admission = match stock.admit([(item, 1)]).await {
        Err(error) if error.is_out_of_stock() => return Ok(false),
        admission => admission?,
    };
    ensure!(admission.is_gated(), "the gate was down or overloaded");
    let mut tx = stock.begin().await?;
    tx.subtract(admission).await?;
    if job.has_order {
        DB::order(&mut tx).await?;
    }
    tx.commit().await?;
    Ok(true)
}

/// Serves as a shop until its input ends, if that is what this process was started for.
pub fn become_one_if_asked() -> Result<bool> {
    if std::env::var_os(ROLE).is_none() {
        return Ok(false);
    }
    let (gate, database) =
        std::env::args().nth(1).zip(std::env::args().nth(2)).context("no URLs")?;
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    if database.starts_with("postgres") {
        runtime.block_on(serve::<Postgres>(&gate, &database))?;
    } else {
        runtime.block_on(serve::<MySql>(&gate, &database))?;
    }
    Ok(true)
}

async fn serve<DB: Bare>(gate: &str, database: &str) -> Result<()> {
    let client = Client::connect(gate).await?;
    let options =
        PoolOptions::<DB>::new().min_connections(CONNECTIONS).max_connections(CONNECTIONS);
    // The pool's ping before each use would count against the bare buyers most.
    let pool = options.test_before_acquire(false).connect(database).await?;
    let mut stock = None;
    for line in std::io::stdin().lines() {
        let mut sold = 0;
        match serde_json::from_str(&line?)? {
            Order::Execute(sql) => DB::execute(&pool, sql).await?,
            Order::Open => {
                let table = Table::new(TABLE, "id", "available");
                stock = Some(SqlStock::open(&client, &pool, table).await?);
            }
            Order::Run(job) => {
                let stock = stock.clone().context("the shop is not open")?;
                sold = tokio::spawn(crowd(pool.clone(), stock, job)).await??;
            }
        }
        println!("{sold}");
    }
    Ok(())
}

async fn crowd<DB: Bare>(pool: Pool<DB>, stock: SqlStock<DB>, job: Job) -> Result<u64> {
    let end = Instant::now() + job.time;
    let buyer = |_| {
        let (pool, stock) = (pool.clone(), stock.clone());
        tokio::spawn(async move {
            let mut sold = 0;
            loop {
                let item = job.first + fastrand::i64(0..job.items);
                sold += u64::from(match job.is_gated {
                    true => buy_gated(&stock, item, job).await?,
                    false => DB::buy(&pool, item, job).await?,
                });
                if Instant::now() >= end {
                    return Ok(sold);
                }
            }
        })
    };
    try_join_all((0..job.buyers).map(buyer)).await?.into_iter().sum()
}
