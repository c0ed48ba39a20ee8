//! Batches in the caller's transaction: what each does, and that it is all or nothing.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use tenure::sql::{Error, Transaction};

use crate::assert_fails;
use crate::world::{Engine, World, at_gate, buy, patient, pool, table, until};

crate::cases! {
    each_call_moves_its_counts_in_the_table_and_at_the_gate,
    stock_and_the_callers_statements_commit_or_roll_back_together,
    a_failed_batch_leaves_nothing_even_if_the_caller_commits,
    a_batch_that_the_database_fails_cannot_be_committed,
    a_batch_that_is_dropped_halfway_cannot_be_committed,
    a_batch_is_whole_or_absent_wherever_its_future_is_dropped,
    a_call_that_is_dropped_while_preparing_costs_the_pool_nothing,
    a_commit_does_not_claim_what_an_ignored_error_undid,
    a_call_after_an_ignored_error_changes_nothing,
    a_dropped_begin_leaves_no_transaction_in_the_pool,
    a_deadlock_between_calls_is_retryable_and_leaves_nothing,
    crossed_batches_do_not_deadlock,
    a_transaction_can_take_what_it_has_put_in,
    a_count_stops_at_the_limit_of_its_column,
    a_batch_of_a_thousand_works_and_bad_input_does_not,
}

async fn each_call_moves_its_counts_in_the_table_and_at_the_gate<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 100), ("b", 100)]).await;
    macro_rules! step {
        ($call:ident, $a:expr, $b:expr) => {
            let mut tx = stock.begin().await.unwrap();
            tx.$call([("b", 1), ("a", 2), ("b", 4)]).await.unwrap();
            tx.commit().await.unwrap();
            world.assert_both(&stock, "a", $a).await;
            world.assert_both(&stock, "b", $b).await;
        };
    }
    // The first finds the gate empty, and must not take its amounts for the whole stock.
    step!(add, [102, 0], [105, 0]);
    step!(subtract, [100, 0], [100, 0]);
    step!(reserve, [98, 2], [95, 5]);
    step!(add_reserved, [98, 4], [95, 10]);
    step!(confirm, [98, 2], [95, 5]);
    step!(cancel, [100, 0], [100, 0]);
    assert_eq!(world.loads(), 2, "no commit needs a reload");
}

async fn stock_and_the_callers_statements_commit_or_roll_back_together<DB: Engine>(
    world: World<DB>,
) {
    let stock = world.stock(&[("a", 5)]).await;
    for (commits, left, orders) in [(false, 5, 0), (true, 3, 1)] {
        let mut own = world.pool.begin().await.unwrap();
        DB::run(&mut own, world.named("INSERT INTO ORDERS VALUES (1)")).await.unwrap();
        let mut tx = stock.adopt(own);
        tx.subtract([("a", 2)]).await.unwrap();
        assert_eq!(DB::numbers(&mut tx, world.named("SELECT available FROM ITEMS")).await, [3]);
        assert_eq!(world.row("a").await, [5, 0]);
        if commits {
            tx.commit().await.unwrap()
        } else {
            tx.rollback().await.unwrap()
        }
        world.assert_both(&stock, "a", [left, 0]).await;
        assert_eq!(world.orders().await, orders);
    }
}

async fn a_failed_batch_leaves_nothing_even_if_the_caller_commits<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5), ("b", 5), ("c", 5), ("d", 5)]).await;
    stock.available("c").await.unwrap();
    world.run("UPDATE ITEMS SET available = 1 WHERE sku = 'c'").await;

    let mut tx = stock.begin().await.unwrap();
    tx.reserve([("a", 1)]).await.unwrap();
    DB::run(&mut tx, world.named("INSERT INTO ORDERS VALUES (1)")).await.unwrap();
    assert_fails!(
        tx.subtract([("c", 2), ("b", 2), ("a", 2)]).await,
        Error::GateDisagreed { key, wanted: 2, available: 1 } if key == "c"
    );
    assert_fails!(tx.subtract([("b", 1), ("d", 6)]).await, Error::OutOfStock { key, .. } if key == "d");
    assert_fails!(tx.add([("b", 1), ("z", 1)]).await, Error::UnknownItem { key, .. } if key == "z");
    assert_fails!(tx.subtract([("b", 1), ("z", 1)]).await, Error::UnknownItem { .. });
    assert_fails!(tx.cancel([("a", 1), ("b", 1)]).await, Error::NotReserved { reserved: 0, .. });
    tx.subtract([("d", 1)]).await.unwrap();
    tx.commit().await.unwrap();

    for (sku, counts) in [("a", [4, 1]), ("b", [5, 0]), ("c", [1, 0]), ("d", [4, 0])] {
        world.assert_both(&stock, sku, counts).await;
    }
    assert_eq!(world.orders().await, 1);
}

async fn a_batch_that_the_database_fails_cannot_be_committed<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5), ("b", 5)]).await;
    world.run("ALTER TABLE ITEMS ADD CHECK (sku <> 'b' OR available > 3)").await;
    let mut tx = stock.begin().await.unwrap();
    assert_fails!(
        tx.subtract([("a", 2), ("b", 2)]).await,
        Error::Database(error) if error.as_database_error().unwrap().is_check_violation()
    );
    assert_fails!(tx.subtract([("a", 1)]).await, Error::Aborted(_));
    assert_fails!(tx.commit().await, Error::Aborted(_));
    world.assert_both(&stock, "a", [5, 0]).await;
}

async fn a_batch_that_is_dropped_halfway_cannot_be_committed<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5), ("b", 5)]).await;
    let mut blocker = stock.begin().await.unwrap();
    blocker.subtract([("b", 1)]).await.unwrap();

    let mut tx = stock.begin().await.unwrap();
    tokio::select! {
        outcome = tx.subtract([("a", 2), ("b", 2)]) => panic!("it did not wait: {outcome:?}"),
        () = world.until_blocked("ITEMS") => {}
    }
    assert_fails!(tx.commit().await, Error::Aborted(_));
    blocker.commit().await.unwrap();

    buy(&stock, "a", 1).await.unwrap();
    world.assert_both(&stock, "a", [4, 0]).await;
    world.assert_both(&stock, "b", [4, 0]).await;
}

/// What `future` gives, unless it is dropped after so many polls.
async fn polled<F: Future>(mut polls: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|context| {
        polls -= 1;
        match future.as_mut().poll(context) {
            Poll::Pending if polls == 0 => Poll::Ready(None),
            polled => polled.map(Some),
        }
    })
    .await
}

async fn a_batch_is_whole_or_absent_wherever_its_future_is_dropped<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 500), ("b", 500)]).await;
    let (mut sold, mut dropped) = (0, 0);
    for polls in (1..=20).cycle().take(60) {
        let mut tx = stock.begin().await.unwrap();
        let ended = polled(polls, tx.subtract([("a", 1), ("b", 1)])).await.transpose().unwrap();
        assert_eq!(tx.commit().await.is_ok(), ended.is_some());
        *(if ended.is_some() { &mut sold } else { &mut dropped }) += 1;
    }
    assert!(sold > 0 && dropped > 0, "{sold} sold, {dropped} dropped");
    for sku in ["a", "b"] {
        assert_eq!(world.row(sku).await, [500 - sold, 0]);
        until([500 - sold, 0], async || at_gate(&stock, sku).await).await;
    }
}

async fn a_call_that_is_dropped_while_preparing_costs_the_pool_nothing<DB: Engine>(
    world: World<DB>,
) {
    world.fill(&[("a", 5)]).await;
    let (stock, proxy) = world.proxied().await;
    let mut tx = stock.begin().await.unwrap();
    proxy.hold_replies();
    assert!(tx.add([("a", 1)]).now_or_never().is_none());
    drop(tx);
    proxy.heal();
    buy(&stock, "a", 1).await.unwrap();
    world.assert_both(&stock, "a", [4, 0]).await;
}

async fn a_commit_does_not_claim_what_an_ignored_error_undid<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5)]).await;
    let mut tx = stock.begin().await.unwrap();
    tx.subtract([("a", 2)]).await.unwrap();
    // On MariaDB it takes a deadlock to undo a transaction, which it does just like this.
    _ = DB::run(&mut tx, DB::pick("ROLLBACK", "SELECT 1 / 0").into()).await;
    assert_fails!(tx.commit().await, Error::Aborted(_));
    until([5, 0], async || at_gate(&stock, "a").await).await;
    assert_eq!(world.row("a").await, [5, 0]);
}

async fn a_call_after_an_ignored_error_changes_nothing<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5)]).await;
    let mut tx = stock.begin().await.unwrap();
    _ = DB::run(&mut tx, DB::pick("ROLLBACK", "SELECT 1 / 0").into()).await;
    assert_fails!(tx.subtract([("a", 2)]).await, Error::Aborted(_) | Error::Database(_));
    assert_fails!(tx.commit().await, Error::Aborted(_));
    world.assert_both(&stock, "a", [5, 0]).await;
}

async fn a_dropped_begin_leaves_no_transaction_in_the_pool<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 1)]).await;
    let pool = pool::<DB>(&world.server.url, 1).await;
    let stock = patient(&world.client, &pool, table(world.number)).open().await.unwrap();
    for polls in 1..=8 {
        drop(polled(polls, stock.begin()).await);
        let insert = world.named(&format!("INSERT INTO ORDERS VALUES ({polls})"));
        DB::run(&mut pool.acquire().await.unwrap(), insert).await.unwrap();
        assert_eq!(world.orders().await, polls as i64);
    }
}

async fn a_deadlock_between_calls_is_retryable_and_leaves_nothing<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5), ("b", 5)]).await;
    let holding = async |sku| {
        let mut tx = stock.begin().await.unwrap();
        tx.subtract([(sku, 1)]).await.unwrap();
        tx
    };
    let go_on = async |mut tx: Transaction<DB>, sku, buyer| {
        let outcome = tx.subtract([(sku, 1)]).await;
        // A careless caller, who does not look at the outcome.
        _ = DB::run(&mut tx, world.named(&format!("INSERT INTO ORDERS VALUES ({buyer})"))).await;
        assert_eq!(tx.commit().await.is_ok(), outcome.is_ok());
        outcome.err()
    };
    let (first, second) = (holding("a").await, holding("b").await);
    let (first, second) = tokio::join!(go_on(first, "b", 1), go_on(second, "a", 2));
    assert!(first.xor(second).unwrap().is_retryable());
    world.assert_both(&stock, "a", [4, 0]).await;
    world.assert_both(&stock, "b", [4, 0]).await;
    assert_eq!(world.orders().await, 1);
}

async fn crossed_batches_do_not_deadlock<DB: Engine>(world: World<DB>) {
    // Their bytes and MariaDB's collation put these in different orders.
    const SKUS: [&str; 5] = ["a", "B", "c", "D", "é"];
    let stock = world.stock(&SKUS.map(|sku| (sku, 1000))).await;
    let shoppers = (0..8).map(|seed| {
        let stock = stock.clone();
        tokio::spawn(async move {
            let mut random = fastrand::Rng::with_seed(seed);
            for round in 0..30 {
                let mut cart = SKUS.map(|sku| (sku, 1));
                random.shuffle(&mut cart);
                let mut tx = stock.begin().await.unwrap();
                match round % 3 {
                    0 => tx.reserve(cart),
                    1 => tx.cancel(cart),
                    _ => tx.subtract(cart),
                }
                .await
                .unwrap();
                tx.commit().await.unwrap();
            }
        })
    });
    try_join_all(shoppers).await.unwrap();
    for sku in SKUS {
        assert_eq!(world.row(sku).await, [920, 0]);
        until([920, 0], async || at_gate(&stock, sku).await).await;
    }
}

async fn a_transaction_can_take_what_it_has_put_in<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 0)]).await;
    assert_eq!(stock.available("a").await.unwrap(), 0);
    let mut tx = stock.begin().await.unwrap();
    tx.add([("a", 5)]).await.unwrap();
    tx.reserve([("a", 2)]).await.unwrap();
    assert_fails!(tx.subtract([("a", 4)]).await, Error::OutOfStock { available: 3, .. });
    DB::run(&mut tx, world.named("INSERT INTO ITEMS VALUES ('new', 9, 0)")).await.unwrap();
    tx.subtract([("new", 1)]).await.unwrap();
    assert_eq!(stock.available("a").await.unwrap(), 0, "nothing shows before the commit");
    tx.commit().await.unwrap();
    world.assert_both(&stock, "a", [3, 2]).await;
    world.assert_both(&stock, "new", [8, 0]).await;
}

async fn a_count_stops_at_the_limit_of_its_column<DB: Engine>(world: World<DB>) {
    let most = i64::from(i32::MAX);
    let stock = world.stock(&[("a", 1), ("b", most - 1)]).await;
    let mut tx = stock.begin().await.unwrap();
    for quantity in [2, 1_i64 << 52] {
        let refusal = tx.add([("a", 1), ("b", quantity)]).await;
        assert_fails!(refusal, Error::Invalid(why) if why.contains("limit of 2147483647"));
    }
    tx.add([("b", 1)]).await.unwrap();
    tx.add_reserved([("a", most)]).await.unwrap();
    assert_fails!(tx.reserve([("a", 1)]).await, Error::Invalid(_));
    tx.commit().await.unwrap();
    world.assert_both(&stock, "a", [1, most]).await;
    world.assert_both(&stock, "b", [most, 0]).await;
}

async fn a_batch_of_a_thousand_works_and_bad_input_does_not<DB: Engine>(world: World<DB>) {
    let skus: Vec<_> = (0..1001).map(|number| format!("sku-{number}")).collect();
    let stock = world.stock(&skus.iter().map(|sku| (&**sku, 3)).collect::<Vec<_>>()).await;
    let cart = |size: usize| skus[..size].iter().map(|sku| (sku, 1));
    let mut tx = stock.begin().await.unwrap();
    let refusals = [
        (tx.subtract(cart(0)).await, "0 items"),
        (tx.subtract(cart(1001)).await, "1001 items"),
        (tx.subtract([("sku-1", 0)]).await, "is 0"),
        (tx.subtract([("sku-1", -1)]).await, "is -1"),
        (tx.add([("sku-1", u64::MAX)]).await, "is 18446744073709551615"),
        (tx.add([("sku-1", 1_u64 << 52); 2]).await, "is 9007199254740992"),
        (tx.subtract([("", 1)]).await, "empty"),
        (tx.subtract([("a\0", 1)]).await, "control character"),
        (tx.subtract([("a".repeat(513), 1)]).await, "513 bytes"),
        (tx.cancel_tracked("order-1").await.map(drop), "Table::tracked"),
    ];
    for (refusal, cause) in refusals {
        assert_fails!(refusal, Error::Invalid(why) if why.contains(cause));
    }
    tx.reserve(cart(1000)).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(
        world.numbers("SELECT SUM(available), SUM(reserved) FROM ITEMS").await,
        [2003, 1000]
    );
    assert_eq!(stock.available_all(&skus[998..]).await.unwrap(), [2, 2, 3]);
    assert_eq!(stock.reserved_all(&skus[..1000]).await.unwrap(), [1; 1000]);
}
