//! Dropped futures, lost replies, and who owns a claim.

use std::time::Duration;

use futures_util::FutureExt;
use tenure::{ErrorKind, OnLost, Owner};
use test_servers::Proxy;

use crate::holder::{self, Holder};
use crate::world::*;

crate::cases! {
    a_lost_grant_reply_makes_one_claim: wires,
    a_grant_that_was_lost_with_the_connection_still_arrives: wires,
    an_acquire_dropped_at_any_point_leaves_nothing,
    a_guard_releases_however_it_is_dropped,
    a_process_that_returns_from_main_releases_at_once: url,
    closing_a_client_releases_its_guards,
    two_tasks_on_one_thread_exclude_each_other,
    a_wait_that_runs_out_at_the_grant_gives_a_guard_or_nothing,
    an_owner_re_enters_and_nobody_else_does,
    exclusive_inside_shared_is_refused: shared,
    a_loss_cancels_the_body_unless_it_may_finish,
}

async fn a_lost_grant_reply_makes_one_claim(world: World) {
    let ((ann, wires), bob) = (world.wired(30 * SECOND).await, world.client().await);
    // A first claim sets up whatever a provider sets up once for a key.
    assert!(is_free(&ann, "k").await);
    wires.all(Proxy::hold_replies);
    let acquire = tokio::spawn(ann.lock("k").wait_forever().into_future());
    wires.pass_held_until(async || counts(&bob, "k").await == (1, 0)).await;
    wires.all(Proxy::reset);
    wires.all(Proxy::heal);
    let guard = granted(acquire).await;
    assert_eq!(counts(&bob, "k").await, (1, 0));
    guard.release().await.unwrap();
    assert_eq!(counts(&bob, "k").await, (0, 0));
}

async fn a_grant_that_was_lost_with_the_connection_still_arrives(world: World) {
    let (ann, (bob, wires)) = (world.client().await, world.wired(30 * SECOND).await);
    let held = ann.lock("k").await.unwrap();
    let waiter = queued(bob.lock("k")).await;
    wires.all(Proxy::silence);
    held.release().await.unwrap();
    wires.all(Proxy::reset);
    wires.all(Proxy::heal);
    assert!(granted(waiter).await.is_held());
}

async fn an_acquire_dropped_at_any_point_leaves_nothing(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let held = bob.lock("taken").await.unwrap();
    for key in ["free", "taken"] {
        for micros in (0..40).map(|step| step * step * 10) {
            let mut acquire = Box::pin(ann.lock(key).wait_forever().into_future());
            let early = (&mut acquire).now_or_never();
            // Blocking lets the driver get a little further each time, unseen by the future.
            std::thread::sleep(Duration::from_micros(micros));
            drop((acquire, early));
        }
    }
    held.release().await.unwrap();
    for key in ["free", "taken"] {
        ann.lock(key).wait(MINUTE).await.unwrap().release().await.unwrap();
        until_counts(&bob, key, (0, 0)).await;
    }
}

async fn a_guard_releases_however_it_is_dropped(world: World) {
    let ann = world.client().await;
    drop(ann.lock("never polled").await.unwrap().release());
    _ = ann.lock("polled once").await.unwrap().release().now_or_never();
    let guard = ann.lock("no runtime").await.unwrap();
    std::thread::spawn(move || drop(guard)).join().unwrap();
    let guard = ann.lock("panic").await.unwrap();
    let unwinding = std::thread::spawn(move || {
        let _guard = guard;
        std::panic::resume_unwind(Box::new("on purpose"));
    });
    assert!(unwinding.join().is_err());
    for key in ["never polled", "polled once", "no runtime", "panic"] {
        until_counts(&ann, key, (0, 0)).await;
    }
}

async fn a_process_that_returns_from_main_releases_at_once(world: World) {
    let bob = world.client().await;
    Holder::start(&world, 30 * SECOND).finish();
    // Renewals come every ten seconds, so an expiry would take at least twenty.
    assert!(bob.lock(holder::KEY).wait(15 * SECOND).await.unwrap().is_held());
}

async fn closing_a_client_releases_its_guards(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let guard = ann.lock("k").await.unwrap();
    ann.close().await;
    assert!(!guard.is_held());
    assert!(is_free(&bob, "k").await);
}

async fn two_tasks_on_one_thread_exclude_each_other(world: World) {
    let ann = world.client().await;
    let counter = std::cell::Cell::new(0);
    let work = async || {
        for _ in 0..20 {
            let _guard = ann.lock("k").wait(MINUTE).await.unwrap();
            let seen = counter.get();
            tokio::time::sleep(Duration::from_millis(2)).await;
            counter.set(seen + 1);
        }
    };
    tokio::join!(work(), work());
    assert_eq!(counter.get(), 40);
}

async fn a_wait_that_runs_out_at_the_grant_gives_a_guard_or_nothing(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    for release_after_ms in 0..30 {
        let held = ann.lock("k").wait(MINUTE).await.unwrap();
        let release = async {
            tokio::time::sleep(Duration::from_millis(release_after_ms)).await;
            held.release().await.unwrap();
        };
        match tokio::join!(bob.lock("k").wait(Duration::from_millis(15)).into_future(), release).0 {
            Ok(guard) => assert!(guard.is_held() && ann.check("k", guard.token()).await.unwrap()),
            Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut),
        }
        until_counts(&ann, "k", (0, 0)).await;
    }
}

async fn an_owner_re_enters_and_nobody_else_does(world: World) {
    let ann = world.client().await;
    let body = async |outer: &tenure::Guard| {
        let inner = ann.lock("k").await.unwrap();
        assert_eq!(inner.token(), outer.token());
        inner.release().await.unwrap();
        assert!(ann.check("k", outer.token()).await.unwrap());

        assert!(tokio::spawn(ann.try_lock("k").into_future()).await.unwrap().unwrap().is_none());
        let owner = Owner::current().unwrap();
        assert!(
            tokio::spawn(ann.try_lock("k").owner(&owner).into_future())
                .await
                .unwrap()
                .unwrap()
                .is_some()
        );
    };
    ann.lock("k").run(body).await.unwrap();
    assert!(is_free(&ann, "k").await);
}

async fn exclusive_inside_shared_is_refused(world: World) {
    let ann = world.client().await;
    let upgrade = ann.lock("k").shared().run(async |_| refusal(ann.lock("k").wait_forever().await));
    assert_eq!(upgrade.await.unwrap(), ErrorKind::Deadlock);
}

async fn a_loss_cancels_the_body_unless_it_may_finish(world: World) {
    let ann = world.client().await;
    let cancelled =
        ann.lock("a").lease(world.ttl).run(async |_| std::future::pending::<()>().await);
    let mut has_finished = false;
    let finished = ann.lock("b").lease(world.ttl).on_lost(OnLost::Finish).run(async |guard| {
        guard.lost().await;
        tokio::task::yield_now().await;
        has_finished = true;
    });
    let (cancelled, finished) = tokio::join!(cancelled, finished);
    assert_eq!((refusal(cancelled), refusal(finished)), (ErrorKind::Lost, ErrorKind::Lost));
    assert!(has_finished);
}
