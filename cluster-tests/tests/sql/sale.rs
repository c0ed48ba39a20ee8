//! Whole sales.

use std::process::Stdio;
use std::time::Duration;

use futures_util::future::try_join_all;
use tenure::sql::{Error, Result, SqlStock};
use tenure::{Client, Node, NodeConfig};
use test_servers::{Cluster, free_address, redis};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::ROLE;
use crate::world::{Engine, TENURE, World, at_gate, named, patient, pool, rush, table, until};

crate::cases! {
    ten_thousand_buyers_get_exactly_a_hundred_through_rollbacks_and_a_crash,
    fifty_buyers_take_fifty_items_on_every_provider_with_stock,
    only_winners_reach_the_table,
    the_example_sells_out,
}

const PROCESSES: usize = 4;
const BUYERS_EACH: usize = 2500;

async fn ten_thousand_buyers_get_exactly_a_hundred_through_rollbacks_and_a_crash<DB: Engine>(
    world: World<DB>,
) {
    world.fill(&[("ticket", 100)]).await;
    let cluster = Cluster::start(TENURE, 3);
    let client = Client::connect(cluster.url()).await.unwrap();
    let stock = patient(&client, &world.pool, table(world.number)).auto_adjust_rate(0);
    let stock = stock.open().await.unwrap();
    let start = |process: usize| {
        let mut buyers = Command::new(std::env::current_exe().unwrap());
        buyers.env(ROLE, format!("{} buyers", DB::NAME)).stdout(Stdio::piped()).kill_on_drop(true);
        buyers.args([cluster.url(), world.server.url.clone()]);
        buyers.args([world.number, process].map(|number| number.to_string())).spawn().unwrap()
    };

    // The first process stops with the row locked, and the other winners pile up behind it.
    let mut victim = start(0);
    let mut said = BufReader::new(victim.stdout.take().unwrap()).lines();
    assert_eq!(said.next_line().await.unwrap().unwrap(), "in mid-transaction");
    let others: Vec<_> = (1..PROCESSES).map(start).collect();
    until(0, async || stock.available("ticket").await.unwrap()).await;
    victim.kill().await.unwrap();

    let (mut sold, mut rollbacks) = (0, 0);
    for process in others {
        let output = process.wait_with_output().await.unwrap();
        assert!(output.status.success());
        let said = String::from_utf8(output.stdout).unwrap();
        let (bought, undone) = said.trim().split_once(' ').unwrap();
        sold += bought.parse::<i64>().unwrap();
        rollbacks += undone.parse::<i64>().unwrap();
    }
    assert_eq!((sold, world.orders().await, world.row("ticket").await), (100, 100, [0, 0]));
    assert!(rollbacks > 0);

    // The gate agrees, and has no admission left that could bring a ticket back.
    let refusal = async || stock.admit([("ticket", 1)]).await;
    until(true, async || matches!(refusal().await, Err(Error::OutOfStock { pending: 0, .. })))
        .await;
    assert_eq!(at_gate(&stock, "ticket").await, [0, 0]);
}

/// One process of that sale. It prints how many bought, and how many rolled back.
pub async fn buyers<DB: Engine>() {
    let [_, gate, database, world, process] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("the arguments are two URLs and two numbers");
    };
    let [world, process] = [world, process].map(|number| number.parse::<usize>().unwrap());
    let (client, connections) =
        (Client::connect(gate).await.unwrap(), pool::<DB>(database, 8).await);
    let stock =
        patient(&client, &connections, table(world)).admission_expiry(Duration::from_secs(4));
    let stock = stock.open().await.unwrap();

    let mut stuck = None;
    if process == 0 {
        let tx = stuck.insert(stock.begin().await.unwrap());
        tx.subtract([("ticket", 1)]).await.unwrap();
        DB::run(tx, named(world, "INSERT INTO ORDERS VALUES (-1)")).await.unwrap();
        println!("in mid-transaction");
    }

    let (sold_out, is_sold_out) = watch::channel(false);
    let buyers = (process * BUYERS_EACH..).take(BUYERS_EACH).map(|buyer| {
        let (stock, is_sold_out) = (stock.clone(), is_sold_out.clone());
        tokio::spawn(async move {
            let (mut random, mut rollbacks) = (fastrand::Rng::with_seed(buyer as u64), 0);
            while !*is_sold_out.borrow() {
                match attempt(&stock, world, buyer, random.u8(0..6)).await {
                    Ok(true) => return (1, rollbacks),
                    Ok(false) => rollbacks += 1,
                    Err(error) => assert!(error.is_out_of_stock(), "{error:?}"),
                }
                sleep(Duration::from_millis(random.u64(200..1500))).await;
            }
            (0, rollbacks)
        })
    });
    let buyers = try_join_all(buyers);
    let mut watcher = pool::<DB>(database, 1).await.acquire().await.unwrap();
    let left = named(world, "SELECT available FROM ITEMS");
    until(0, async || DB::numbers(&mut watcher, left.clone()).await[0]).await;
    sold_out.send_replace(true);
    let (bought, rollbacks): (Vec<u32>, Vec<u32>) = buyers.await.unwrap().into_iter().unzip();
    println!("{} {}", bought.iter().sum::<u32>(), rollbacks.iter().sum::<u32>());
    client.close().await;
}

/// Whether it was committed: two faces of the `die` undo it.
async fn attempt<DB: Engine>(
    stock: &SqlStock<DB>,
    world: usize,
    buyer: usize,
    die: u8,
) -> Result<bool> {
    let admission = stock.admit([("ticket", 1)]).await?;
    let mut tx = stock.begin().await?;
    tx.subtract(admission).await?;
    DB::run(&mut tx, named(world, &format!("INSERT INTO ORDERS VALUES ({buyer})"))).await?;
    match die {
        0 => tx.rollback().await?,
        1 => drop(tx),
        _ => tx.commit().await?,
    }
    Ok(die > 1)
}

async fn fifty_buyers_take_fifty_items_on_every_provider_with_stock<DB: Engine>(world: World<DB>) {
    world.fill(&[("ticket", 0)]).await;
    let (cluster, redis) = (Cluster::start(TENURE, 1), redis::start(&[]));
    let dir = tempfile::tempdir().unwrap();
    let config =
        NodeConfig { listen: free_address(), dir: dir.path().into(), ..Default::default() };
    let node = Node::start(config).await.unwrap();
    node.ready().await.unwrap();
    let clients = [
        world.client.clone(),
        node.client(),
        Client::builder(cluster.url()).prefix("shop/").connect().await.unwrap(),
        Client::connect(redis.url_with("redis")).await.unwrap(),
    ];
    for client in clients {
        world.run("UPDATE ITEMS SET available = 50").await;
        let stock = patient(&client, &world.pool, table(world.number)).auto_adjust_rate(10);
        let stock = stock.open().await.unwrap();
        assert_eq!(rush(&stock, "ticket", 50).await, 50, "{client:?}");
        world.assert_both(&stock, "ticket", [0, 0]).await;

        let mut tx = stock.begin().await.unwrap();
        tx.add([("ticket", 3)]).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(rush(&stock, "ticket", 20).await, 3, "{client:?}");

        world.run("UPDATE ITEMS SET available = 2").await;
        until(true, async || stock.admit([("ticket", 2)]).await.is_ok()).await;
    }
}

async fn only_winners_reach_the_table<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("ticket", 100)]).await;
    assert_eq!(rush(&stock, "ticket", 5000).await, 100);
    assert_eq!((world.loads(), world.updates()), (1, 100));
    world.assert_both(&stock, "ticket", [0, 0]).await;
}

async fn the_example_sells_out<DB: Engine>(world: World<DB>) {
    let mut example = Command::new(std::env::current_exe().unwrap());
    example.env(ROLE, "example").env("DATABASE_URL", &world.server.url).env_remove("TENURE_URL");
    let output = example.stderr(Stdio::inherit()).kill_on_drop(true).output().await.unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "50 sold, 50 orders, 0 left\n");
}
