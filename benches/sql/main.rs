//! A flash sale on a real database, with the gate and without: `cargo bench --features sql --bench sql`.
//!
//! Name `mariadb` or `postgres` after `--` to run on one. `docs/sql.md` has the method and figures.

#[allow(dead_code)]
#[path = "../compare/machine.rs"]
mod machine;
mod shop;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use test_servers::Cluster;
use test_servers::sql::{Kind, Sql, Use};

use self::shop::{Job, Shops};

const SHOPS: usize = 4;
const SALE_BUYERS: usize = 10_000;
const SALE_STOCK: u64 = 100;
const SALE_ROUNDS: usize = 5;
const AMPLE_STOCK: u64 = 1_000_000_000;
const AMPLE_ROUNDS: usize = 3;
const AMPLE_TIME: Duration = Duration::from_secs(2);

const STATEMENTS_MAX: usize = 300;
const SPEED_UP_MIN: f64 = 5.0;
const COST_MAX: f64 = 0.25;

fn main() -> Result<ExitCode> {
    if shop::become_one_if_asked()? {
        return Ok(ExitCode::SUCCESS);
    }
    println!("{}; a sync takes {:.0?}", machine::describe()?, machine::sync_time()?);
    let named: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let cluster = Cluster::start(env!("CARGO_BIN_EXE_tenure"), 3);
    let mut is_met = true;
    for (name, kind) in [("mariadb", Kind::MariaDb), ("postgres", Kind::Postgres)] {
        if named.is_empty() || named.iter().any(|word| word == name) {
            is_met &= measure(kind, &cluster.url())?;
        }
    }
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints one database's figures, and says whether they meet the targets.
fn measure(kind: Kind, gate: &str) -> Result<bool> {
    let statements = count_statements(kind, gate)?;
    let server = Sql::start(kind, Use::Measuring);
    let mut shops = Shops::start(SHOPS, gate, &server.create_database("measured"))?;
    println!("\n{kind:?} {}", server.version());
    let mut is_met = true;
    let mut verdict = |is_good: bool| {
        is_met &= is_good;
        if is_good { "met" } else { "MISSED" }
    };

    let [bare, gated] = side_by_side(SALE_ROUNDS, |is_gated| {
        Ok(sale(&mut shops, is_gated)?.as_secs_f64() * 1000.0)
    })?;
    let (sooner, few) = (bare.median / gated.median, statements <= STATEMENTS_MAX);
    println!("  the sale, statements on the table: {statements} ({})", verdict(few));
    let soon = verdict(sooner >= SPEED_UP_MIN);
    println!("  the sale, ms: bare {bare}, gated {gated}: {sooner:.1} times sooner ({soon})");

    // The target is for a crowd on one item. The others show what the gate costs where it is not needed.
    let rows = [
        ("256 buyers, one item", 256, 1, false, true),
        ("the same, with an order inserted", 256, 1, true, true),
        ("256 buyers, 100 items", 256, 100, false, false),
        ("one buyer", 1, 1, false, false),
    ];
    for (name, buyers, items, has_order, has_target) in rows {
        let [bare, gated] = side_by_side(AMPLE_ROUNDS, |is_gated| {
            let first = shops.stock_up(items, AMPLE_STOCK)?;
            let (sold, time) =
                shops.run(Job { is_gated, buyers, has_order, first, items, time: AMPLE_TIME })?;
            Ok(sold as f64 / time.as_secs_f64())
        })?;
        let cost = 1.0 - gated.median / bare.median;
        println!(
            "  ample stock, {name}, sales/s: bare {bare}, gated {gated}: \
             costs {:.0}% ({})",
            100.0 * cost,
            if has_target { verdict(cost < COST_MAX) } else { "no target" }
        );
    }
    Ok(is_met)
}

/// How long it takes to answer every buyer of a new item, which the gate has yet to load.
fn sale(shops: &mut Shops, is_gated: bool) -> Result<Duration> {
    let first = shops.stock_up(1, SALE_STOCK)?;
    let job = Job {
        is_gated,
        buyers: SALE_BUYERS,
        has_order: false,
        first,
        items: 1,
        time: Duration::ZERO,
    };
    let (sold, time) = shops.run(job)?;
    ensure!(sold == SALE_STOCK, "{sold} were sold");
    Ok(time)
}

/// Counts on a server of its own, as logging every statement would slow the timed one.
fn count_statements(kind: Kind, gate: &str) -> Result<usize> {
    let server = Sql::start(kind, Use::Testing);
    let mut shops = Shops::start(SHOPS, gate, &server.create_database("counted"))?;
    let before = server.statements_with(shop::TABLE).len();
    sale(&mut shops, true)?;
    let statements = server.statements_with(shop::TABLE).len() - before;
    ensure!(statements as u64 > SALE_STOCK, "the log has only {statements} statements");
    Ok(statements)
}

struct Figure {
    median: f64,
    least: f64,
    most: f64,
}

impl std::fmt::Display for Figure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.0} ({:.0} to {:.0})", self.median, self.least, self.most)
    }
}

/// Bare and gated take turns, so that a change in the machine's speed falls on both.
fn side_by_side(rounds: usize, mut run: impl FnMut(bool) -> Result<f64>) -> Result<[Figure; 2]> {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        samples[0].push(run(false)?);
        samples[1].push(run(true)?);
    }
    Ok(samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        Figure { median: samples[rounds / 2], least: samples[0], most: samples[rounds - 1] }
    }))
}
