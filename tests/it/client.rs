//! The Rust API on `local://`: the real rules, service and background thread, in one process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use tenure::model::{Happened, KeyInfo, Name, ReservationState, SetBy, Settled};
use tenure::{Client, ErrorKind, Owner, SemaphoreLimits};
use tokio::sync::oneshot;

const HOUR: Duration = Duration::from_secs(3600);

fn local() -> Client {
    Client::builder("local://").build().unwrap()
}

/// An executor with no timers and no tokio.
fn block_on<F: IntoFuture>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) =
        (Arc::new(Unpark(thread::current())).into(), Box::pin(future.into_future()));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn every_kind_of_call_works_without_a_runtime() {
    let client = block_on(Client::connect("local://")).unwrap();
    let mut changes = block_on(client.watch("")).unwrap();
    let guard = block_on(client.lock("a").lease(HOUR)).unwrap();
    assert_eq!(block_on(changes.next()).unwrap().unwrap().what, Happened::Granted);
    let waited = block_on(client.lock("a").wait(Duration::from_millis(20))).unwrap_err();
    assert_eq!(waited.blocker().unwrap().rival.as_ref().unwrap().token, guard.token());
    assert!(block_on(client.check("a", guard.token())).unwrap());
    assert_eq!(block_on(client.revoke("a")).unwrap(), [guard.token()]);
    assert_eq!(block_on(guard.lost()).kind(), ErrorKind::Lost);
    block_on(client.close());
}

#[test]
fn a_guard_dropped_in_a_panic_is_released() {
    let client = local();
    let guard = block_on(client.lock("a")).unwrap();
    let panicked = thread::spawn(move || {
        let _held = guard;
        panic!("the holder fails");
    });
    assert!(panicked.join().is_err());
    assert!(block_on(client.try_lock("a")).unwrap().is_some());
}

#[tokio::test]
async fn a_guard_stays_held_while_the_application_blocks_its_runtime_for_three_ttls() {
    let ttl = Duration::from_secs(4);
    let client = Client::builder("local://").ttl(ttl).connect().await.unwrap();
    let guard = client.lock("a").await.unwrap();
    thread::sleep(3 * ttl);
    assert!(guard.is_held());
    assert!(client.check("a", guard.token()).await.unwrap());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn tasks_exclude_each_other_with_rising_tokens_while_others_give_up() {
    let (client, count, last) = (local(), Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
    let tasks = (0..32).map(|task| {
        let (client, count, last) = (client.clone(), count.clone(), last.clone());
        tokio::spawn(async move {
            for _ in 0..25 {
                let mut quitter = client.lock("a").into_future();
                drop(futures_util::poll!(&mut quitter));
                drop(quitter);
                let keys = if task % 2 == 0 { ["a", "b"] } else { ["b", "a"] };
                let turn = client.lock_all(keys).wait_forever().run(async |guard| {
                    assert!(last.swap(guard.token(), SeqCst) < guard.token());
                    let seen = count.load(SeqCst);
                    tokio::task::yield_now().await;
                    count.store(seen + 1, SeqCst);
                });
                turn.await.unwrap();
            }
        })
    });
    futures_util::future::try_join_all(tasks).await.unwrap();
    assert_eq!(count.load(SeqCst), 32 * 25);
    assert_eq!(client.list("").count().await, 0);
}

#[tokio::test]
async fn a_scope_re_enters_but_a_spawned_task_or_a_sibling_scope_does_not() {
    let client = local();
    let scope = client.lock("a").run(async |outer| {
        assert_eq!(client.lock("a").run(async |inner| inner.token()).await, Ok(outer.token()));
        let stranger = tokio::spawn(client.try_lock("a").into_future());
        assert!(stranger.await.unwrap().unwrap().is_none());
        let friend = tokio::spawn(Owner::current().unwrap().scope(client.lock("a").into_future()));
        assert_eq!(friend.await.unwrap().unwrap().token(), outer.token());
        let (entered, has_entered) = oneshot::channel();
        let endless = client.lock("b").run(async |_| {
            entered.send(()).unwrap();
            std::future::pending::<()>().await
        });
        let sibling = async {
            has_entered.await.unwrap();
            client.lock("b").wait(Duration::ZERO).run(async |_| ()).await
        };
        tokio::select! {
            outcome = endless => panic!("it ended with {outcome:?}"),
            outcome = sibling => assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut),
        }
    });
    scope.await.unwrap();
    assert!(client.try_lock("a").await.unwrap().is_some());
}

#[tokio::test]
async fn owners_that_would_wait_for_each_other_get_a_deadlock() {
    let (client, ann, bob) = (local(), Owner::new(), Owner::new());
    let _a = client.lock("a").owner(&ann).await.unwrap();
    let b = client.lock("b").owner(&bob).await.unwrap();
    let mut waiting = client.lock("b").owner(&ann).wait_forever().into_future();
    assert!(futures_util::poll!(&mut waiting).is_pending());
    assert_eq!(client.lock("a").owner(&bob).await.unwrap_err().kind(), ErrorKind::Deadlock);
    drop(b);
    assert!(waiting.await.unwrap().is_held());
}

#[tokio::test]
async fn a_downgrade_lets_readers_in_and_a_minimum_hold_outlasts_the_release() {
    let client = local();
    let writer = client.lock("a").and_shared("config").await.unwrap();
    assert!(client.try_lock("config").shared().await.unwrap().is_some());
    assert!(client.try_lock("a").shared().await.unwrap().is_none());
    writer.downgrade().await.unwrap();
    assert!(client.try_lock("a").shared().await.unwrap().is_some());
    assert!(client.try_lock("a").await.unwrap().is_none());

    client.lock("cron").hold_at_least(HOUR).await.unwrap().release().await.unwrap();
    assert!(client.try_lock("cron").await.unwrap().is_none());
}

#[tokio::test]
async fn a_detached_claim_is_replayed_extended_and_released_through_its_handle() {
    let client = local();
    let acquire = || client.lock("a").lease(HOUR).detached().request_id("job-1");
    let (first, replay) = (acquire().await.unwrap(), acquire().await.unwrap());
    assert_eq!((first.handle(), first.token()), (replay.handle(), replay.token()));
    assert!(client.extend(first.handle(), 3 * HOUR).await.unwrap() > 2 * HOUR);
    client.release(first.handle()).await.unwrap();
    assert_eq!(client.release(first.handle()).await.unwrap_err().kind(), ErrorKind::NotHeld);
    assert_eq!(client.extend(first.handle(), HOUR).await.unwrap_err().kind(), ErrorKind::NotHeld);
}

#[tokio::test]
async fn observers_see_each_leader_in_turn() {
    let election = local().election("scheduler");
    let mut leaders = election.observe().map_ok(|leader| leader.map(|leader| leader.value));
    assert_eq!(leaders.next().await, Some(Ok(None)));
    let first = election.campaign("ann").await.unwrap();
    assert_eq!(leaders.next().await, Some(Ok(Some("ann".into()))));
    let (queued, is_queued) = oneshot::channel();
    let mut queued = Some(queued);
    let second = election.campaign("bob").on_wait(move |_| _ = queued.take().unwrap().send(()));
    let second = tokio::spawn(second.into_future());
    is_queued.await.unwrap();
    drop(first);
    assert_eq!(leaders.next().await, Some(Ok(Some("bob".into()))));
    drop(second.await);
    assert_eq!(leaders.next().await, Some(Ok(None)));
}

#[tokio::test]
async fn a_listing_crosses_pages_and_a_prefix_is_hidden_from_its_client() {
    let client = Client::builder("local://").prefix("shop/").build().unwrap();
    let keys: Vec<_> = (0..2500).map(|n| format!("k{n:04}")).collect();
    let mut guards = Vec::new();
    for chunk in keys.chunks(1000) {
        guards.push(client.lock_all(chunk).await.unwrap());
    }
    let listed: Vec<KeyInfo> = client.list("k").stale().try_collect().await.unwrap();
    assert!(listed.iter().map(|info| info.key.as_str()).eq(&keys));
    assert_eq!(guards[0].token_of("k0001"), Some(listed[1].holders[0].token));
    let taken = client.lock("k0001").wait(Duration::ZERO).await.unwrap_err();
    assert_eq!(taken.blocker().unwrap().key.as_str(), "k0001");

    let (stock, mut changes) = (client.stock(), client.watch("sku").await.unwrap());
    assert_eq!(stock.add([("sku", 1)]).id("once").await.unwrap()[0].key.as_str(), "sku");
    assert_eq!(changes.next().await.unwrap().unwrap().key.as_str(), "sku");
    let made = stock.reserve([("sku", 1)]).id("order").await.unwrap();
    assert_eq!((made.id.as_str(), made.items[0].key.as_str()), ("order", "sku"));
    let short = stock.subtract([("sku", 1)]).await.unwrap_err();
    assert_eq!(short.shortage().unwrap().level, stock.get("sku").await.unwrap());
    assert_eq!(stock.confirm("order").await, Ok(Settled::Now));
    let too_long = client.lock("k".repeat(1020)).await.unwrap_err().to_string();
    assert!(too_long.contains(r#"with the prefix "shop/": the key has 1025 bytes"#), "{too_long}");
}

#[tokio::test]
async fn a_refused_permit_says_which_limit_and_an_operator_overrides_it() {
    let client = local();
    let permit = |tenant| client.semaphore("gpu", 3).tenant(tenant, 2).wait(Duration::ZERO);
    let two = permit("acme").permits(2).id("job-1").await.unwrap();
    assert_eq!((two.id().as_str(), two.key(), two.tenant()), ("job-1", "gpu", Some("acme")));
    assert_eq!(permit("acme").await.unwrap_err().kind(), ErrorKind::TenantQuota);
    let _third = permit("b").await.unwrap();
    assert_eq!(permit("acme").await.unwrap_err().kind(), ErrorKind::CapacityFull);

    let quotas = BTreeMap::from([(Name::new("tenant", "acme").unwrap(), 4)]);
    let limits = SemaphoreLimits { capacity: 5, default_quota: None, quotas };
    client.set_semaphore("gpu", limits).await.unwrap();
    assert_eq!(permit("acme").run(async |permit| permit.capacity()).await, Ok(5));
    let info = client.semaphore_info("gpu").tenant("acme").await.unwrap();
    assert_eq!((info.usage.limit, info.usage.used), (Some((5, SetBy::Operator)), 3));
    assert_eq!(info.tenants.len(), 1);
    client.unset_semaphore("gpu").await.unwrap();
    assert_eq!(permit("c").await.unwrap_err().kind(), ErrorKind::CapacityFull);
}

#[tokio::test]
async fn a_repeated_reserve_gives_the_first_reservation_or_what_became_of_it() {
    let client = local();
    let stock = client.stock();
    stock.set([("sku", 2)]).await.unwrap();
    let reserve = |id| stock.reserve([("sku", 1)]).id(id);
    reserve("sold").await.unwrap();
    stock.extend("sold", HOUR).await.unwrap();
    assert_eq!(stock.confirm_all(["sold"]).await, Ok(vec![Settled::Now]));
    assert_eq!(reserve("sold").await.unwrap().state, ReservationState::Confirmed);

    reserve("undone").await.unwrap();
    assert_eq!(stock.cancel("undone").await, Ok(Settled::Now));
    assert_eq!(reserve("undone").await.unwrap_err().kind(), ErrorKind::Cancelled);

    let mut changes = client.watch("sku").await.unwrap();
    reserve("late").expires_in(Duration::from_millis(1)).await.unwrap();
    while changes.next().await.unwrap().unwrap().what != Happened::Expired {}
    assert_eq!(reserve("late").await.unwrap_err().kind(), ErrorKind::Expired);
    assert_eq!(stock.reservation("late").await.unwrap().state, ReservationState::Expired);
    assert_eq!(stock.get_all(["sku"]).await.unwrap()[0].available, 1);
    stock.remove(["sku"]).await.unwrap();
    assert_eq!(stock.get("sku").await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn bad_input_is_refused_with_its_cause_and_changes_nothing() {
    let client = local();
    let refusals = [
        (client.lock("").await.unwrap_err(), "the key is empty"),
        (client.lock_all([""; 0]).await.unwrap_err(), "0 keys"),
        (client.lock("a").label("\n").await.unwrap_err(), "control character"),
        (client.lock("a").lease(Duration::ZERO).await.unwrap_err(), "the lease is 0s"),
        (client.lock("a").wait(Duration::MAX).await.unwrap_err(), "the wait is"),
        (client.lock("a").detached().await.unwrap_err(), "needs a lease"),
        (client.semaphore("a", 1).tenant("t", 2).await.unwrap_err(), "above the capacity"),
        (client.stock().add([("a", -1)]).await.unwrap_err(), "is -1; it cannot be negative"),
        (client.stock().add([("a", 0)]).await.unwrap_err(), "is 0"),
        (client.stock().add([("a", u128::MAX)]).await.unwrap_err(), "or above"),
        (Client::builder("local://").ttl(HOUR).build().unwrap_err(), "the ttl is 1h"),
        (Client::connect("memcached://").await.unwrap_err(), "unknown URL scheme"),
    ];
    for (error, cause) in refusals {
        assert_eq!(error.kind(), ErrorKind::Invalid, "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(client.list("").count().await, 0);
}
