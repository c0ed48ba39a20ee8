//! `tenure::sql` against real servers. Every case runs on MariaDB, MySQL and PostgreSQL.

mod batches;
mod correction;
mod fencing;
mod gate;
mod outages;
mod sale;
#[path = "../../../examples/sql_sale.rs"]
mod sql_sale;
mod tables;
mod tracked;
mod world;

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use futures_util::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};
use sqlx::{MySql, Postgres};
use test_servers::PATIENCE;
use test_servers::sql::Kind;
use tokio::runtime::Runtime;

use self::world::{Engine, Server, World};

/// Many cases spend their time waiting for a check or an expiry.
const THREADS: usize = 4;

/// Set for a child of this program, to what it is to be.
const ROLE: &str = "TENURE_TEST_ROLE";

pub type Case<DB> = (&'static str, fn(World<DB>) -> LocalBoxFuture<'static, ()>);

/// Lists a module's cases.
#[macro_export]
macro_rules! cases {
    ($($case:ident,)*) => {
        pub fn cases<DB: $crate::Engine>() -> Vec<$crate::Case<DB>> {
            vec![$((
                concat!(module_path!(), "::", stringify!($case)),
                |world| Box::pin($case(world)),
            )),*]
        }
    };
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// The server starts with the first case that needs it, and stops when its last case is dropped.
fn trials<DB: Engine>(kind: Kind) -> impl Iterator<Item = Trial> {
    let modules = [
        sale::cases::<DB>(),
        correction::cases(),
        outages::cases(),
        gate::cases(),
        batches::cases(),
        tables::cases(),
        tracked::cases(),
        fencing::cases(),
    ];
    let server = Arc::new(OnceLock::new());
    modules.into_iter().flatten().enumerate().map(move |(number, (name, case))| {
        let (server, name) = (server.clone(), name.trim_start_matches("sql::"));
        Trial::test(format!("{kind:?}::{name}").to_lowercase(), move || {
            let server = server.get_or_init(|| Arc::new(Server::start(kind))).clone();
            let run = async { case(World::new(server, number).await).await };
            Ok(runtime().block_on(async { tokio::time::timeout(3 * PATIENCE, run).await })?)
        })
    })
}

fn main() -> ExitCode {
    match std::env::var(ROLE).as_deref() {
        Ok("example") => sql_sale::main().unwrap(),
        Ok("MySQL buyers") => runtime().block_on(sale::buyers::<MySql>()),
        Ok("PostgreSQL buyers") => runtime().block_on(sale::buyers::<Postgres>()),
        _ => {
            let mut arguments = Arguments::from_args();
            arguments.test_threads.get_or_insert(THREADS);
            let mysql = [Kind::MariaDb, Kind::MySql].into_iter().flat_map(trials::<MySql>);
            let trials = mysql.chain(trials::<Postgres>(Kind::Postgres)).collect();
            return libtest_mimic::run(&arguments, trials).exit_code();
        }
    }
    ExitCode::SUCCESS
}
