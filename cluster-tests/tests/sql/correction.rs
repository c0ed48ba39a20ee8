//! A gate that is wrong: it never oversells, and it puts itself right.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tenure::sql::{Error, SqlStock};

use crate::assert_fails;
use crate::world::{Engine, World, at_gate, buy, rush, table, until};

crate::cases! {
    a_gate_that_is_too_high_cannot_oversell_and_is_reloaded,
    a_restock_in_the_table_is_noticed_at_the_rate_that_is_set,
    a_restock_is_noticed_by_reads_alone,
    reads_do_not_trust_an_item_for_ever,
    a_sold_out_item_is_read_about_once_a_second_over_all_processes,
    a_reload_does_not_hand_out_what_is_admitted,
    reloads_in_the_midst_of_commits_leave_the_gate_right,
    a_commit_that_is_dropped_leaves_the_gate_right,
}

async fn a_gate_that_is_too_high_cannot_oversell_and_is_reloaded<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 500), ("b", 500)]).await;
    stock.available_all(["a", "b"]).await.unwrap();
    world.run("UPDATE ITEMS SET available = 10").await;

    assert_fails!(buy(&stock, "a", 11).await, Error::GateDisagreed { available: 10, .. });
    world.assert_both(&stock, "a", [10, 0]).await;
    assert_fails!(buy(&stock, "a", 11).await, Error::OutOfStock { available: 10, .. });

    assert_eq!(rush(&stock, "b", 100).await, 10);
    assert_eq!(world.row("b").await, [0, 0]);
    until([0, 0], async || at_gate(&stock, "b").await).await;
}

async fn a_restock_in_the_table_is_noticed_at_the_rate_that_is_set<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 0), ("b", 0)]).await;
    stock.available_all(["a", "b"]).await.unwrap();
    world.run("UPDATE ITEMS SET available = 5").await;
    assert_eq!(rush(&stock, "a", 200).await, 0);
    assert_eq!(world.loads(), 2, "at a rate of 0, a shortage is believed");

    assert_fails!(stock.set_auto_adjust_rate(11), Error::Invalid(_));
    stock.clone().set_auto_adjust_rate(10).unwrap();
    buy(&stock, "a", 1).await.expect("the buyer who has it checked gets it");

    let builder = SqlStock::builder(&world.client, &world.pool, table(world.number));
    let stock = builder.open().await.unwrap();
    assert_eq!(stock.auto_adjust_rate(), 3);
    until(true, async || buy(&stock, "b", 1).await.is_ok()).await;
}

async fn a_restock_is_noticed_by_reads_alone<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 0)]).await;
    assert_eq!(stock.available("a").await.unwrap(), 0);
    world.run("UPDATE ITEMS SET available = 5").await;
    stock.set_auto_adjust_rate(3).unwrap();
    until(5, async || stock.available("a").await.unwrap()).await;
}

async fn reads_do_not_trust_an_item_for_ever<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 9)]).await;
    let builder = world.builder().auto_adjust_rate(1).recheck_after(Duration::from_millis(100));
    let stock = builder.open().await.unwrap();
    assert_eq!(at_gate(&stock, "a").await, [9, 0]);
    world.run("UPDATE ITEMS SET available = 4, reserved = 5").await;
    until([4, 5], async || at_gate(&stock, "a").await).await;
}

async fn a_sold_out_item_is_read_about_once_a_second_over_all_processes<DB: Engine>(
    world: World<DB>,
) {
    world.fill(&[("a", 0)]).await;
    let began = Instant::now();
    let stocks = (0..8).map(|_| world.builder().auto_adjust_rate(10).open());
    let stocks = try_join_all(stocks).await.unwrap();
    until(true, async || {
        for stock in &stocks {
            assert_eq!(rush(stock, "a", 20).await, 0);
            assert_eq!(stock.available("a").await.unwrap(), 0);
        }
        world.loads() >= 4
    })
    .await;
    // The first load, a check at once, and one for each second since.
    let (loads, most) = (world.loads(), 2 + began.elapsed().as_secs() as usize);
    assert!(loads <= most, "{loads} reads, where {most} would do");
}

async fn a_reload_does_not_hand_out_what_is_admitted<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 3)]).await;
    stock.set_auto_adjust_rate(10).unwrap();
    let waiting = stock.admit([("a", 1)]).await.unwrap();
    let mut tx = stock.begin().await.unwrap();
    tx.subtract([("a", 2)]).await.unwrap();

    // Both of these read the table, which still says 3.
    assert_fails!(stock.admit([("a", 1)]).await, Error::OutOfStock { pending: 3, .. });
    stock.evict(["a"]).await.unwrap();
    assert!(world.loads() >= 3);
    assert_eq!(stock.available("a").await.unwrap(), 0);

    tx.commit().await.unwrap();
    waiting.cancel().await;
    world.assert_both(&stock, "a", [1, 0]).await;
}

async fn reloads_in_the_midst_of_commits_leave_the_gate_right<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 1000)]).await;
    let shoppers = (0..6).map(|seed| {
        let stock = stock.clone();
        tokio::spawn(async move {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..60 {
                let (mut tx, one) = (stock.begin().await.unwrap(), [("a", 1)]);
                let outcome = match random.u8(0..6) {
                    0 => tx.add(one),
                    1 => tx.subtract(one),
                    2 => tx.confirm(one),
                    3 => tx.cancel(one),
                    _ => tx.reserve(one),
                };
                match outcome.await {
                    Ok(()) if random.u8(0..5) > 0 => tx.commit().await.unwrap(),
                    Ok(()) | Err(Error::NotReserved { .. }) => tx.rollback().await.unwrap(),
                    Err(error) => panic!("{error:?}"),
                }
            }
        })
    });
    let shoppers = tokio::spawn(try_join_all(shoppers));
    let other_process = world.builder().open().await.unwrap();
    while !shoppers.is_finished() {
        other_process.evict(["a"]).await.unwrap();
    }
    // With it go its doubts, which would mend whatever its reloads had spoilt.
    drop(other_process);
    shoppers.await.unwrap().unwrap();
    assert!(world.loads() > 3);
    until(world.row("a").await, async || at_gate(&stock, "a").await).await;
}

async fn a_commit_that_is_dropped_leaves_the_gate_right<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 5)]).await;
    let (stock, proxy) = world.proxied().await;

    let mut tx = stock.begin().await.unwrap();
    tx.reserve([("a", 2)]).await.unwrap();
    proxy.hold_replies();
    tokio::select! {
        outcome = tx.commit() => panic!("it was answered: {outcome:?}"),
        () = until([3, 2], async || world.row("a").await) => {}
    }
    proxy.heal();
    until([3, 2], async || at_gate(&stock, "a").await).await;
}
