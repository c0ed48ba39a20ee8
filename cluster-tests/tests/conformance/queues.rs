//! Order, sharing, and claims on several keys.

use futures_util::future::join_all;
use tenure::{ErrorKind, Owner};

use crate::world::*;

crate::cases! {
    waiters_are_served_in_order_with_rising_tokens: fair,
    a_release_at_any_moment_wakes_the_waiter,
    one_release_among_a_thousand_waiters_wakes_one: fair,
    a_crowd_of_readers_is_let_in_together_and_only_as_far_as_a_writer: fair & shared,
    a_wait_that_runs_out_names_the_holder,
    a_try_does_not_pass_a_waiter: fair & shared,
    a_writer_is_served_in_its_turn_among_readers: fair & shared,
    a_cancelled_writer_lets_the_readers_behind_it_in: fair & shared,
    a_downgrade_admits_readers_and_keeps_writers_out: shared,
    releasing_a_nested_shared_claim_leaves_the_exclusive_one: shared,
    no_key_is_held_if_the_third_cannot_be_had: multi_key,
    crossed_and_repeated_keys_do_not_deadlock: multi_key,
    a_claim_mixes_exclusive_and_shared_keys: multi_key & shared,
    a_claim_that_would_close_a_cycle_is_refused: detects_deadlock,
}

async fn waiters_are_served_in_order_with_rising_tokens(world: World) {
    let clients = [world.client().await, world.client().await];
    let mut held = clients[0].lock("k").await.unwrap();
    let mut waiters = Vec::new();
    for client in clients.iter().cycle().take(8) {
        waiters.push(queued(client.lock("k")).await);
    }
    // Waiting for one out of its turn would never end.
    for waiter in waiters {
        let token = held.token();
        held.release().await.unwrap();
        held = granted(waiter).await;
        assert!(held.token() > token);
    }
}

async fn a_release_at_any_moment_wakes_the_waiter(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    for micros in (0..60).map(|step| step * 50) {
        let held = ann.lock("k").wait(MINUTE).await.unwrap();
        let release = async {
            std::thread::sleep(std::time::Duration::from_micros(micros));
            held.release().await
        };
        // Shorter than the holder's ttl, so an expiry cannot stand in for the wake-up.
        let (next, released) =
            tokio::join!(biased; bob.lock("k").wait(15 * SECOND).into_future(), release);
        released.unwrap();
        next.unwrap().release().await.unwrap();
    }
}

async fn one_release_among_a_thousand_waiters_wakes_one(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let held = ann.lock("k").await.unwrap();
    // Not by polling `show`, which on some stores reads the whole queue each time.
    let placed = std::sync::Arc::new(tokio::sync::Semaphore::new(0));
    let wait = |_| {
        let placed = placed.clone();
        bob.lock("k").wait_forever().on_wait(move |_| placed.add_permits(1)).into_future()
    };
    let mut waiters: tokio::task::JoinSet<_> = (0..1000).map(wait).collect();
    placed.acquire_many(1000).await.unwrap().forget();
    assert_eq!(counts(&ann, "k").await, (1, 1000));
    held.release().await.unwrap();
    let next = waiters.join_next().await.unwrap().unwrap().unwrap();
    assert_eq!(counts(&ann, "k").await, (1, 999));
    // Its session is renewed beside all its waiters, and meanwhile none of them is granted.
    next.deadline_after(next.deadline()).await;
    assert!(waiters.try_join_next().is_none());
    next.release().await.unwrap();
    assert!(waiters.join_next().await.unwrap().unwrap().unwrap().is_held());
}

async fn a_crowd_of_readers_is_let_in_together_and_only_as_far_as_a_writer(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let held = ann.lock("k").await.unwrap();
    let crowd = || join_all((0..100).map(|_| queued(bob.lock("k").shared())));
    let (before, writer, after) = (crowd().await, queued(bob.lock("k")).await, crowd().await);
    held.release().await.unwrap();
    let before = join_all(before.into_iter().map(granted)).await;
    assert_eq!(counts(&ann, "k").await, (100, 101));
    assert!(!writer.is_finished());
    drop(before);
    let writer = granted(writer).await;
    assert_eq!(counts(&ann, "k").await, (1, 100));
    assert!(!after.iter().any(|reader| reader.is_finished()));
    drop(writer);
    assert!(join_all(after.into_iter().map(granted)).await.iter().all(|it| it.is_held()));
}

async fn a_wait_that_runs_out_names_the_holder(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let held = ann.lock("k").label("billing").await.unwrap();
    let error = bob.lock("k").wait(BRIEF).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.is_retryable() && error.to_string().contains("billing@"), "{error}");
    let rival = error.blocker().unwrap().rival.as_ref().unwrap();
    assert_eq!(
        (rival.token, rival.origin.pid, rival.holds),
        (held.token(), std::process::id(), true)
    );
    until_counts(&ann, "k", (1, 0)).await;
}

async fn a_try_does_not_pass_a_waiter(world: World) {
    let ann = world.client().await;
    let _reader = ann.lock("k").shared().await.unwrap();
    assert!(ann.try_lock("k").shared().await.unwrap().is_some());
    let _writer = queued(ann.lock("k")).await;
    assert!(ann.try_lock("k").shared().await.unwrap().is_none());
}

async fn a_writer_is_served_in_its_turn_among_readers(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let early = [ann.lock("k").shared().await.unwrap(), bob.lock("k").shared().await.unwrap()];
    let writer = queued(bob.lock("k")).await;
    let late = [queued(ann.lock("k").shared()).await, queued(bob.lock("k").shared()).await];
    drop(early);
    let writer = granted(writer).await;
    assert_eq!(counts(&ann, "k").await, (1, 2));
    writer.release().await.unwrap();
    assert!(join_all(late.map(granted)).await.iter().all(|reader| reader.is_held()));
}

async fn a_cancelled_writer_lets_the_readers_behind_it_in(world: World) {
    let ann = world.client().await;
    let first = ann.lock("k").shared().await.unwrap();
    let writer = queued(ann.lock("k")).await;
    let second = queued(ann.lock("k").shared()).await;
    writer.abort();
    assert!(granted(second).await.is_held() && first.is_held());
}

async fn a_downgrade_admits_readers_and_keeps_writers_out(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let guard = ann.lock("k").await.unwrap();
    let reader = queued(bob.lock("k").shared()).await;
    guard.downgrade().await.unwrap();
    granted(reader).await.release().await.unwrap();
    assert!(guard.is_held() && ann.check("k", guard.token()).await.unwrap());
    assert!(!is_free(&bob, "k").await);
}

async fn releasing_a_nested_shared_claim_leaves_the_exclusive_one(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let body = async |outer: &tenure::Guard| {
        ann.lock("k").shared().await.unwrap().release().await.unwrap();
        assert!(outer.is_held());
        assert!(bob.try_lock("k").shared().await.unwrap().is_none());
    };
    ann.lock("k").run(body).await.unwrap();
}

async fn no_key_is_held_if_the_third_cannot_be_had(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let _third = bob.lock("c").await.unwrap();
    let error = ann.lock_all(["a", "b", "c"]).wait(BRIEF).await.unwrap_err();
    assert_eq!((error.kind(), error.blocker().unwrap().key.as_str()), (ErrorKind::TimedOut, "c"));
    for (key, left) in [("a", (0, 0)), ("b", (0, 0)), ("c", (1, 0))] {
        until_counts(&bob, key, left).await;
    }
}

async fn crossed_and_repeated_keys_do_not_deadlock(world: World) {
    let holders_of_a = std::cell::Cell::new(0);
    let work = async |keys: [&str; 2]| {
        let client = world.client().await;
        for _ in 0..30 {
            let _guard = client.lock_all(keys).wait(MINUTE).await.unwrap();
            assert_eq!(holders_of_a.replace(1), 0);
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            holders_of_a.set(0);
        }
    };
    join_all([["a", "b"], ["b", "a"], ["a", "a"]].map(work)).await;
}

async fn a_claim_mixes_exclusive_and_shared_keys(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let _guard = ann.lock_all(["user", "order"]).and_shared("config").await.unwrap();
    assert!(bob.try_lock("config").shared().await.unwrap().is_some());
    assert!(!is_free(&bob, "config").await);
    assert!(bob.try_lock("order").shared().await.unwrap().is_none());
}

async fn a_claim_that_would_close_a_cycle_is_refused(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let (anns, bobs) = (Owner::new(), Owner::new());
    let _left = ann.lock("left").owner(&anns).await.unwrap();
    let right = bob.lock("right").owner(&bobs).await.unwrap();
    let waiter = queued(ann.lock("right").owner(&anns)).await;
    let error = bob.lock("left").owner(&bobs).wait_forever().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Deadlock);
    assert!(["left", "right"].iter().all(|key| error.to_string().contains(key)), "{error}");
    drop(right);
    assert!(granted(waiter).await.is_held());
}
