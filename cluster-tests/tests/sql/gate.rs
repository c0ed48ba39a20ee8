//! Admissions, reads and loading.

use std::time::Duration;

use futures_util::future::try_join_all;
use sqlx::pool::PoolOptions;
use tenure::sql::Error;

use crate::assert_fails;
use crate::world::{Engine, World, at_gate, buy, patient, pool, table, until};

crate::cases! {
    an_item_is_loaded_once_however_many_ask,
    a_loser_needs_no_connection,
    an_item_loads_while_transactions_hold_every_connection,
    whatever_does_not_commit_gives_its_amount_back,
    an_admission_that_is_never_settled_expires,
    a_transaction_that_outlasts_its_admission_still_counts,
    evict_forces_a_reload,
    an_unknown_item_is_known_as_soon_as_it_is_inserted,
    a_wait_that_runs_out_says_so,
    gates_are_apart_unless_they_have_one_name,
}

async fn an_item_is_loaded_once_however_many_ask<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 7)]).await;
    // These share only the provider, as processes do.
    let stocks = try_join_all((0..4).map(|_| world.builder().open())).await.unwrap();
    let readers = stocks.iter().cycle().take(400).cloned();
    let readers = readers.map(|stock| tokio::spawn(async move { at_gate(&stock, "a").await }));
    assert_eq!(try_join_all(readers).await.unwrap(), [[7, 0]; 400]);
    assert_eq!(world.loads(), 1);
}

async fn a_loser_needs_no_connection<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 3), ("b", 3)]).await;
    let winner = stock.admit([("a", 1), ("b", 2)]).await.unwrap();
    assert!(winner.is_gated());
    world.pool.close().await;
    assert_fails!(
        stock.admit([("a", 1), ("b", 2)]).await,
        Error::OutOfStock { key, wanted: 2, available: 1, pending: 2 } if key == "b"
    );
    assert_eq!(stock.available_all(["b", "a", "b"]).await.unwrap(), [1, 2, 1]);
    assert_eq!((world.loads(), world.updates()), (2, 0));
}

async fn an_item_loads_while_transactions_hold_every_connection<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 3)]).await;
    let one = pool::<DB>(&world.server.url, 1).await;
    let stock = patient(&world.client, &one, table(world.number)).open().await.unwrap();
    let mut tx = stock.begin().await.unwrap();
    // On MariaDB this fixes the transaction's snapshot, which the load must not use.
    DB::numbers(&mut tx, world.named("SELECT available FROM ITEMS")).await;
    world.run("UPDATE ITEMS SET available = 10").await;
    tx.subtract([("a", 4)]).await.unwrap();
    tx.commit().await.unwrap();
    world.assert_both(&stock, "a", [6, 0]).await;
}

async fn whatever_does_not_commit_gives_its_amount_back<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 2)]).await;
    let admit = async || stock.admit([("a", 2)]).await.unwrap();
    let reserving = async || {
        let mut tx = stock.begin().await.unwrap();
        tx.reserve(admit().await).await.unwrap();
        assert_eq!(at_gate(&stock, "a").await, [0, 0]);
        tx
    };
    // Each step needs all that the one before it had.
    admit().await.cancel().await;
    drop(admit().await);
    drop(reserving().await);
    reserving().await.rollback().await.unwrap();
    world.assert_both(&stock, "a", [2, 0]).await;
    assert_eq!(world.loads(), 1);
}

async fn an_admission_that_is_never_settled_expires<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 2)]).await;
    let stock = world.builder().admission_expiry(Duration::from_millis(200)).open().await.unwrap();
    std::mem::forget(stock.admit([("a", 2)]).await.unwrap());
    until(2, async || stock.available("a").await.unwrap()).await;
    assert_eq!(world.loads(), 1);
}

async fn a_transaction_that_outlasts_its_admission_still_counts<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 5)]).await;
    let stock = world.builder().admission_expiry(Duration::from_millis(50)).open().await.unwrap();
    let mut tx = stock.begin().await.unwrap();
    tx.reserve([("a", 2)]).await.unwrap();
    until(5, async || stock.available("a").await.unwrap()).await;
    tx.commit().await.unwrap();
    until([3, 2], async || at_gate(&stock, "a").await).await;
}

async fn evict_forces_a_reload<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5), ("b", 5)]).await;
    assert_eq!(stock.available_all(["a", "b"]).await.unwrap(), [5, 5]);
    world.run("UPDATE ITEMS SET available = 8, reserved = 1").await;
    assert_eq!(at_gate(&stock, "a").await, [5, 0], "reads come from the gate");
    stock.evict(["a", "never loaded"]).await.unwrap();
    assert_eq!(at_gate(&stock, "a").await, [8, 1]);
    assert_eq!(at_gate(&stock, "b").await, [5, 0]);

    // An open admission still counts afterwards.
    let admission = stock.admit([("b", 2)]).await.unwrap();
    stock.evict(["b"]).await.unwrap();
    assert_eq!(stock.available("b").await.unwrap(), 6);
    admission.cancel().await;
    until([8, 1], async || at_gate(&stock, "b").await).await;
}

async fn an_unknown_item_is_known_as_soon_as_it_is_inserted<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5)]).await;
    assert_fails!(stock.available("b").await, Error::UnknownItem { key, spelled: None } if key == "b");
    assert_fails!(stock.admit([("a", 1), ("b", 1)]).await, Error::UnknownItem { .. });
    world.run("INSERT INTO ITEMS VALUES ('b', 2, 0)").await;
    buy(&stock, "b", 1).await.unwrap();

    world.run("DELETE FROM ITEMS WHERE sku = 'b'").await;
    assert_fails!(buy(&stock, "b", 1).await, Error::UnknownItem { .. });
    assert_fails!(stock.available("b").await, Error::UnknownItem { .. });
    world.assert_both(&stock, "a", [5, 0]).await;
}

async fn a_wait_that_runs_out_says_so<DB: Engine>(world: World<DB>) {
    let patient_stock = world.stock(&[("a", 5)]).await;
    let stock = world.builder().wait(Duration::from_millis(200)).open().await.unwrap();
    let mut migration = world.admin.acquire().await.unwrap();
    let lock = DB::pick("LOCK TABLES ITEMS WRITE", "BEGIN; LOCK TABLE ITEMS");
    DB::run(&mut migration, world.named(lock)).await.unwrap();
    assert_fails!(stock.admit([("a", 1)]).await, error @ Error::TimedOut(_) if error.is_retryable());
    DB::run(&mut migration, DB::pick("UNLOCK TABLES", "COMMIT").into()).await.unwrap();
    buy(&patient_stock, "a", 1).await.unwrap();

    let options =
        PoolOptions::<DB>::new().max_connections(1).acquire_timeout(Duration::from_secs(2));
    let one = options.connect_lazy(&world.server.url).unwrap();
    let stock = patient(&world.client, &one, table(world.number)).open().await.unwrap();
    let _tx = stock.begin().await.unwrap();
    assert_fails!(stock.begin().await, Error::TimedOut(_));
}

async fn gates_are_apart_unless_they_have_one_name<DB: Engine>(world: World<DB>) {
    let stock = world.stock(&[("a", 5)]).await;
    let qualified =
        world.open(table(world.number).schema(DB::pick("shop", "public"))).await.unwrap();
    let apart = world.builder().gate_name("staging").open().await.unwrap();
    let admission = stock.admit([("a", 2)]).await.unwrap();
    assert_eq!(qualified.available("a").await.unwrap(), 3);
    assert_eq!(apart.available("a").await.unwrap(), 5);

    let mut tx = apart.begin().await.unwrap();
    assert_fails!(tx.subtract(admission).await, Error::Invalid(_));
    tx.commit().await.unwrap();
    assert_eq!(world.row("a").await, [5, 0]);
}
