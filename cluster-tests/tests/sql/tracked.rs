//! Reservations with an id and a deadline.

use std::time::Duration;

use futures_util::future::try_join_all;
use tenure::sql::ReservationState::{Cancelled, Confirmed, Expired, Reserved};
use tenure::sql::{Error, Settled, SqlStock, Table};

use crate::assert_fails;
use crate::world::{Engine, World, at_gate, table, until};

crate::cases! {
    a_reservation_is_settled_once,
    reserving_again_changes_nothing_even_when_sold_out,
    a_failed_call_leaves_no_reservation_and_settles_none,
    due_reservations_expire_and_are_named,
    a_table_needs_no_reserved_column,
    a_row_that_was_edited_by_hand_does_not_block_expiry,
    a_reservation_newer_than_the_snapshot_is_found,
    racing_sweepers_buyers_and_payers_settle_each_once_without_deadlock,
    the_manual_has_the_definition,
}

const LONG: Duration = Duration::from_secs(3600);
const SHORT: Duration = Duration::from_millis(1);

/// Makes one call in a transaction of its own, and commits whatever came of it.
macro_rules! commit {
    ($stock:expr, $call:ident($($argument:expr),*)) => {{
        let mut tx = $stock.begin().await.unwrap();
        let outcome = tx.$call($($argument),*).await;
        tx.commit().await.unwrap();
        outcome
    }};
}

async fn track<DB: Engine>(world: &World<DB>, table: Table) -> SqlStock<DB> {
    let table = table.tracked(world.named("HOLDS"));
    world.run(&table.tracked_ddl::<DB>().unwrap()).await;
    world.open(table).await.unwrap()
}

async fn stock<DB: Engine>(world: &World<DB>, items: &[(&str, i64)]) -> SqlStock<DB> {
    world.fill(items).await;
    track(world, table(world.number)).await
}

async fn until_due<DB: Engine>(stock: &SqlStock<DB>, id: &str) {
    until(Expired, async || stock.reservation(id).await.unwrap().state).await;
}

async fn a_reservation_is_settled_once<DB: Engine>(world: World<DB>) {
    let stock = stock(&world, &[("a", 9), ("b c", 9)]).await;
    // These are three ids, whatever the database's collation.
    for id in ["order", "ORDER", "order "] {
        let admission = stock.admit([("b c", 1), ("a", 2)]).await.unwrap();
        commit!(stock, reserve_tracked(id, admission, LONG)).unwrap();
    }
    world.assert_both(&stock, "a", [3, 6]).await;
    let open = stock.reservation("order").await.unwrap();
    let items: Vec<_> = open.items.iter().map(|it| (it.key.as_str(), it.quantity)).collect();
    assert_eq!((open.state, items), (Reserved, vec![("a", 2), ("b c", 1)]));
    assert!((LONG / 2..=LONG).contains(&open.expires_in.unwrap()));

    for settled in [Settled::Now, Settled::Already] {
        assert_eq!(commit!(stock, confirm_tracked("order")).unwrap(), settled);
        assert_eq!(commit!(stock, cancel_tracked("ORDER")).unwrap(), settled);
        world.assert_both(&stock, "a", [5, 2]).await;
        world.assert_both(&stock, "b c", [7, 1]).await;
    }
    assert_fails!(commit!(stock, cancel_tracked("order")), Error::TooLate { state: Confirmed, .. });
    assert_fails!(
        commit!(stock, confirm_tracked("ORDER")),
        Error::TooLate { state: Cancelled, .. }
    );
    assert_fails!(commit!(stock, extend_tracked("ORDER", LONG)), Error::TooLate { .. });
    assert_fails!(commit!(stock, confirm_tracked("Order")), Error::UnknownReservation { .. });
    assert_fails!(stock.reservation("Order").await, Error::UnknownReservation { .. });

    let settled = commit!(stock, confirm_all_tracked(["order ", "order", "order "])).unwrap();
    assert_eq!(settled, [Settled::Now, Settled::Already, Settled::Already]);
    world.assert_both(&stock, "a", [5, 0]).await;
}

async fn reserving_again_changes_nothing_even_when_sold_out<DB: Engine>(world: World<DB>) {
    let stock = stock(&world, &[("plenty", 50), ("last", 1)]).await;
    for (sku, left) in [("plenty", 49), ("last", 0)] {
        commit!(stock, reserve_tracked(sku, [(sku, 1)], LONG)).unwrap();
        let again = commit!(stock, reserve_tracked(sku, [(sku, 1)], LONG));
        assert_eq!(again.unwrap().state, Reserved);
        let other = commit!(stock, reserve_tracked(sku, [(sku, 2)], LONG));
        assert_fails!(other, Error::Invalid(why) if why.contains("other items"));
        world.assert_both(&stock, sku, [left, 1]).await;
    }
    commit!(stock, confirm_tracked("last")).unwrap();
    assert_eq!(
        commit!(stock, reserve_tracked("last", [("last", 1)], LONG)).unwrap().state,
        Confirmed
    );
    commit!(stock, cancel_tracked("plenty")).unwrap();
    let again = commit!(stock, reserve_tracked("plenty", [("plenty", 1)], LONG));
    assert_fails!(again, Error::TooLate { state: Cancelled, .. });

    let clicks =
        (0..8).map(|_| async { commit!(stock, reserve_tracked("twin", [("plenty", 1)], LONG)) });
    try_join_all(clicks).await.unwrap();
    world.assert_both(&stock, "plenty", [49, 1]).await;
}

async fn a_failed_call_leaves_no_reservation_and_settles_none<DB: Engine>(world: World<DB>) {
    let stock = stock(&world, &[("a", 5), ("b", 5)]).await;
    commit!(stock, reserve_tracked("good", [("a", 1), ("b", 1)], LONG)).unwrap();
    world.run("UPDATE ITEMS SET available = 0 WHERE sku = 'b'").await;
    let refused = commit!(stock, reserve_tracked("bad", [("a", 1), ("b", 1)], LONG));
    assert_fails!(refused, Error::GateDisagreed { .. });
    assert_fails!(
        commit!(stock, reserve_tracked("bad", [("b", 1)], LONG)),
        Error::OutOfStock { .. }
    );
    assert_fails!(
        commit!(stock, reserve_tracked("bad", [("a", 1)], Duration::ZERO)),
        Error::Invalid(_)
    );
    assert_fails!(
        commit!(stock, cancel_all_tracked(["good", "bad"])),
        Error::UnknownReservation { .. }
    );

    world.run("UPDATE ITEMS SET reserved = 0 WHERE sku = 'b'").await;
    assert_fails!(commit!(stock, confirm_tracked("good")), Error::NotReserved { .. });
    assert_eq!(stock.reservation("good").await.unwrap().state, Reserved);
    world.assert_both(&stock, "a", [4, 1]).await;
}

async fn due_reservations_expire_and_are_named<DB: Engine>(world: World<DB>) {
    let stock = stock(&world, &[("a", 10)]).await;
    commit!(stock, reserve_tracked("open", [("a", 2)], LONG)).unwrap();
    for id in ["1", "2", "3"] {
        commit!(stock, reserve_tracked(id, [("a", 2)], SHORT)).unwrap();
        until_due(&stock, id).await;
    }
    assert_fails!(commit!(stock, confirm_tracked("1")), Error::TooLate { state: Expired, .. });
    assert_fails!(commit!(stock, extend_tracked("1", LONG)), Error::TooLate { state: Expired, .. });
    commit!(stock, extend_tracked("open", 3 * LONG)).unwrap();
    commit!(stock, extend_tracked("open", SHORT)).unwrap();
    assert!(stock.reservation("open").await.unwrap().expires_in.unwrap() > 2 * LONG);

    let mut tx = stock.begin().await.unwrap();
    assert_eq!(tx.expire_due(10).await.unwrap(), ["1", "2", "3"]);
    tx.rollback().await.unwrap();
    world.assert_both(&stock, "a", [2, 8]).await;

    assert_eq!(commit!(stock, expire_due(2)).unwrap(), ["1", "2"]);
    assert_eq!(commit!(stock, expire_due(2)).unwrap(), ["3"]);
    assert!(commit!(stock, expire_due(2)).unwrap().is_empty());
    assert_eq!(commit!(stock, cancel_tracked("1")).unwrap(), Settled::Already);
    assert_fails!(commit!(stock, expire_due(0)), Error::Invalid(_));
    world.assert_both(&stock, "a", [8, 2]).await;
}

async fn a_table_needs_no_reserved_column<DB: Engine>(world: World<DB>) {
    world.fill(&[("a", 10)]).await;
    let stock = track(&world, Table::new(world.named("ITEMS"), "sku", "available")).await;
    for (id, quantity, expires_in) in [("paid", 1, LONG), ("dropped", 2, LONG), ("late", 4, SHORT)]
    {
        commit!(stock, reserve_tracked(id, [("a", quantity)], expires_in)).unwrap();
    }
    assert_eq!(stock.available("a").await.unwrap(), 3);
    until_due(&stock, "late").await;
    commit!(stock, confirm_tracked("paid")).unwrap();
    commit!(stock, cancel_tracked("dropped")).unwrap();
    assert_eq!(commit!(stock, expire_due(9)).unwrap(), ["late"]);
    assert_eq!((world.row("a").await, stock.available("a").await.unwrap()), ([9, 0], 9));
}

async fn a_row_that_was_edited_by_hand_does_not_block_expiry<DB: Engine>(world: World<DB>) {
    let stock = stock(&world, &[("deleted", 5), ("edited", 5), ("fine", 5), ("full", 5)]).await;
    let cart = [("deleted", 3), ("edited", 3), ("fine", 3), ("full", 3)];
    commit!(stock, reserve_tracked("garbled", [("fine", 1)], SHORT)).unwrap();
    commit!(stock, reserve_tracked("order", cart, SHORT)).unwrap();
    world.run("UPDATE HOLDS SET items = 'one', expires_at_ms = 0 WHERE id = 'garbled'").await;
    world.run("UPDATE ITEMS SET available = 2147483646 WHERE sku = 'full'").await;
    world.run("DELETE FROM ITEMS WHERE sku = 'deleted'").await;
    world.run("UPDATE ITEMS SET reserved = 1 WHERE sku = 'edited'").await;
    until_due(&stock, "order").await;
    assert!(commit!(stock, expire_due(1)).unwrap().is_empty());
    assert_eq!(commit!(stock, expire_due(1)).unwrap(), ["order"]);
    assert_eq!((world.row("edited").await, world.row("fine").await), ([3, 0], [4, 1]));
    assert_eq!(world.row("full").await, [i32::MAX.into(), 2]);
}

async fn a_reservation_newer_than_the_snapshot_is_found<DB: Engine>(world: World<DB>) {
    let stock = stock(&world, &[("a", 5)]).await;
    commit!(stock, reserve_tracked("old", [("a", 1)], LONG)).unwrap();
    let mut tx = stock.begin().await.unwrap();
    DB::numbers(&mut tx, world.named("SELECT COUNT(*) FROM HOLDS")).await;
    commit!(stock, reserve_tracked("new", [("a", 1)], LONG)).unwrap();
    commit!(stock, cancel_tracked("old")).unwrap();

    assert_fails!(tx.confirm_tracked("old").await, Error::TooLate { state: Cancelled, .. });
    assert_fails!(tx.reserve_tracked("old", [("a", 1)], LONG).await, Error::TooLate { .. });
    assert_eq!(tx.confirm_tracked("new").await.unwrap(), Settled::Now);
    tx.commit().await.unwrap();
    world.assert_both(&stock, "a", [4, 0]).await;
}

async fn racing_sweepers_buyers_and_payers_settle_each_once_without_deadlock<DB: Engine>(
    world: World<DB>,
) {
    let stock = stock(&world, &[("a", 1000), ("b", 1000)]).await;
    let workers = (0..6).map(|worker| {
        let stock = stock.clone();
        tokio::spawn(async move {
            let (mut random, mut ended, mut paid) = (fastrand::Rng::with_seed(worker), vec![], 0);
            let id = |round: u32| format!("{round:02}-{worker}");
            for round in 0..25 {
                let (mut cart, life) = ([("a", 1), ("b", 1)], random.u64(1..80));
                random.shuffle(&mut cart);
                // It has the items' rows locked when it turns to the reservation before this one.
                let mut tx = stock.begin().await.unwrap();
                tx.reserve_tracked(id(round), cart, Duration::from_millis(life)).await.unwrap();
                if round > 0 && random.bool() {
                    match tx.confirm_tracked(id(round - 1)).await {
                        Ok(_) => {
                            ended.push(id(round - 1));
                            paid += 1;
                        }
                        late => assert_fails!(late, Error::TooLate { state: Expired, .. }),
                    }
                }
                tx.commit().await.unwrap();
                ended.extend(commit!(stock, expire_due(5)).unwrap());
            }
            (ended, paid)
        })
    });
    let (ended, paid): (Vec<_>, Vec<i64>) =
        try_join_all(workers).await.unwrap().into_iter().unzip();
    let (mut ended, paid) = (ended.concat(), paid.iter().sum::<i64>());
    until(0, async || {
        ended.extend(commit!(stock, expire_due(1000)).unwrap());
        world.row("a").await[1]
    })
    .await;
    assert_eq!(ended.len(), 150);
    assert_eq!(std::collections::BTreeSet::from_iter(ended).len(), 150);
    for sku in ["a", "b"] {
        assert_eq!(world.row(sku).await, [1000 - paid, 0]);
        until([1000 - paid, 0], async || at_gate(&stock, sku).await).await;
    }
}

async fn the_manual_has_the_definition<DB: Engine>(_: World<DB>) {
    let table = Table::new("items", "sku", "available").tracked("reservations");
    assert!(include_str!("../../../docs/sql.md").contains(&table.tracked_ddl::<DB>().unwrap()));
}
