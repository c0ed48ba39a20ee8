//! Looking at keys, and elections.

use futures_util::{StreamExt, TryStreamExt};
use tenure::model::{Happened, KeyInfo, Kind};

use crate::world::*;

crate::cases! {
    show_names_holders_and_waiters: fair,
    a_listing_runs_over_pages_in_key_order,
    a_listing_counts_a_long_queue_among_short_ones: fair,
    a_watch_reports_a_grant_and_its_release: watch,
    an_observer_follows_an_election: watch,
    status_reports_a_quorum,
}

async fn show_names_holders_and_waiters(world: World) {
    let ann = world.client().await;
    assert_eq!(ann.show("k").await.unwrap(), []);
    let held = ann.lock("k").label("first").await.unwrap();
    let _waiter = queued(ann.lock("k").label("second")).await;
    let [info] = &ann.show("k").await.unwrap()[..] else { panic!("one kind is in use") };
    let ([holder], [waiter]) = (&info.holders[..], &info.waiters[..]) else { panic!("{info:?}") };
    assert_eq!((info.key.as_str(), info.kind), ("k", Kind::Lock));
    assert_eq!((holder.token, holder.origin.pid), (held.token(), std::process::id()));
    assert_eq!((holder.label.as_deref(), waiter.label.as_deref()), (Some("first"), Some("second")));
}

async fn a_listing_runs_over_pages_in_key_order(world: World) {
    let ann = world.client().await;
    let keys: Vec<_> = (0..1100).map(|number| format!("in/{number:04}")).collect();
    let claims = keys
        .iter()
        .map(String::as_str)
        .chain(["ia", "out"])
        .map(|key| ann.lock(key).wait(MINUTE).into_future());
    let _guards = futures_util::future::try_join_all(claims).await.unwrap();
    let listed: Vec<_> =
        ann.list("in/").map_ok(|info| info.key.to_string()).try_collect().await.unwrap();
    assert_eq!(listed, keys);
}

async fn a_listing_counts_a_long_queue_among_short_ones(world: World) {
    let ann = world.client().await;
    let (mut guards, mut waiters) = (Vec::new(), Vec::new());
    for (key, length) in [("a", 0), ("b", 40), ("c", 1)] {
        guards.push(ann.lock(key).await.unwrap());
        for _ in 0..length {
            waiters.push(queued(ann.lock(key)).await);
        }
    }
    let line = |info: KeyInfo| (info.holders[0].token, info.waiter_count, info.waiters.len());
    let listed: Vec<_> = ann.list("").map_ok(line).try_collect().await.unwrap();
    let token = |index: usize| guards[index].token();
    assert_eq!(listed, [(token(0), 0, 0), (token(1), 40, 5), (token(2), 1, 1)]);
}

async fn a_watch_reports_a_grant_and_its_release(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let mut changes = bob.watch("in/").await.unwrap();
    let _unseen = ann.lock("out").await.unwrap();
    let guard = ann.lock("in/k").await.unwrap();
    let grant = changes.next().await.unwrap().unwrap();
    assert_eq!((grant.key.as_str(), grant.what), ("in/k", Happened::Granted));
    assert_eq!(grant.claim.unwrap().token, guard.token());
    guard.release().await.unwrap();
    assert_eq!(changes.next().await.unwrap().unwrap().what, Happened::Released);
}

async fn an_observer_follows_an_election(world: World) {
    let (ann, bob, cy) = (world.client().await, world.client().await, world.client().await);
    let mut leaders = cy
        .election("scheduler")
        .observe()
        .map(|leader| leader.unwrap().map(|leader| leader.value.to_string()));
    assert_eq!(leaders.next().await.unwrap(), None);
    let first = ann.election("scheduler").campaign("10.0.0.5:80").await.unwrap();
    assert_eq!(leaders.next().await.unwrap().as_deref(), Some("10.0.0.5:80"));
    let second = queued(bob.election("scheduler").campaign("10.0.0.6:80")).await;
    drop(first);
    let _second = granted(second).await;
    assert_eq!(leaders.filter_map(std::future::ready).next().await.unwrap(), "10.0.0.6:80");
}

async fn status_reports_a_quorum(world: World) {
    let ann = world.client().await;
    eventually("there is a quorum", async || ann.status().await.unwrap().quorum).await;
    assert!(!ann.status().await.unwrap().members.is_empty());
}
