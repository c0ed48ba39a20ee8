//! The recipes of `docs/fencing.md`, run as they are printed, against a holder that has lost its lock.

use tenure::Guard;

use crate::world::{Engine, World};

crate::cases! {
    a_late_write_to_a_row_is_refused,
    a_late_write_between_the_next_holders_read_and_write_is_refused,
    a_late_transaction_is_refused_and_one_under_way_is_waited_for,
}

/// The statement that follows the comment `-- name` in the manual.
fn recipe(name: &str) -> String {
    let manual = include_str!("../../../docs/fencing.md");
    let (_, rest) = manual.split_once(&format!("-- {name}\n")).expect(name);
    let statement = rest.split_once(';').unwrap().0;
    statement.replace("accounts", "ITEMS").replace("fences", "HOLDS")
}

/// Runs a recipe as the holder of `guard`, and counts its rows.
async fn follow<DB: Engine>(
    world: &World<DB>,
    on: &mut DB::Connection,
    name: &str,
    guard: &Guard,
    balance: i64,
) -> u64 {
    let sql = recipe(name).replace(":token", &guard.token().to_string());
    let sql = sql.replace(":balance", &balance.to_string()).replace(":id", "1");
    DB::run(on, world.named(&sql.replace(":key", "'account:1'"))).await.unwrap()
}

/// A holder that has lost its lock without having looked, and the one that came after it.
async fn two_holders<DB: Engine>(world: &World<DB>) -> (Guard, Guard) {
    world.run("CREATE TABLE ITEMS (id INT PRIMARY KEY, balance INT)").await;
    world.run("INSERT INTO ITEMS VALUES (1, 100)").await;
    world.run(&recipe("prepare the row")).await;
    let client = &world.client;
    let old = client.lock("account:1").await.unwrap();
    client.revoke("account:1").force().await.unwrap();
    (old, client.lock("account:1").await.unwrap())
}

async fn balance<DB: Engine>(world: &World<DB>) -> i64 {
    world.numbers("SELECT balance FROM ITEMS").await[0]
}

async fn a_late_write_to_a_row_is_refused<DB: Engine>(world: World<DB>) {
    let (old, new) = two_holders(&world).await;
    let on = &mut *world.pool.acquire().await.unwrap();
    for balance in [70, 70, 60] {
        assert_eq!(follow(&world, on, "write", &new, balance).await, 1);
    }
    assert_eq!(follow(&world, on, "write", &old, 90).await, 0);
    assert_eq!(balance(&world).await, 60);
}

async fn a_late_write_between_the_next_holders_read_and_write_is_refused<DB: Engine>(
    world: World<DB>,
) {
    let (old, new) = two_holders(&world).await;
    let on = &mut *world.pool.acquire().await.unwrap();
    assert_eq!(follow(&world, on, "claim the row", &old, 0).await, 1);
    assert_eq!(follow(&world, on, "claim the row", &new, 0).await, 1);
    let read = balance(&world).await;
    assert_eq!(follow(&world, on, "write", &old, 90).await, 0);
    assert_eq!(follow(&world, on, "claim the row", &old, 0).await, 0);
    assert_eq!(follow(&world, on, "write", &new, read - 30).await, 1);
    assert_eq!(balance(&world).await, 70);
}

async fn a_late_transaction_is_refused_and_one_under_way_is_waited_for<DB: Engine>(
    world: World<DB>,
) {
    let (old, new) = two_holders(&world).await;
    let database = DB::pick("MySQL", "PostgreSQL");
    world.run(&recipe(&format!("prepare the fences on {database}"))).await;
    let add = &format!("add a fence on {database}");
    let enter = async |guard| {
        follow(&world, &mut world.pool.acquire().await.unwrap(), add, guard, 0).await;
        let mut tx = world.pool.begin().await.unwrap();
        (follow(&world, &mut tx, "enter", guard, 0).await == 1).then_some(tx)
    };

    let mut under_way = enter(&old).await.unwrap();
    let finishing = async {
        DB::run(&mut under_way, world.named("UPDATE ITEMS SET balance = 90")).await.unwrap();
        world.until_blocked("HOLDS").await;
        under_way.commit().await.unwrap();
    };
    let (next, ()) = tokio::join!(enter(&new), finishing);
    let mut next = next.unwrap();
    assert_eq!(DB::numbers(&mut next, world.named("SELECT balance FROM ITEMS")).await, [90]);
    next.commit().await.unwrap();

    assert!(enter(&old).await.is_none());
    assert!(enter(&new).await.is_some());
}
