//! Keys, leases, detached claims, the minimum hold, and refusals.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tenure::model::{
    Acquire, Detach, Event, Handle, Key, Lock, Locks, Mode, Name, Origin, Reply, Request,
    RequestId, Target,
};
use tenure::provider::{self, Environment, Order, Provider, Session};
use tenure::{Client, ErrorKind, Result};

use crate::world::*;

crate::cases! {
    keys_that_differ_never_meet,
    bad_input_is_refused_and_changes_nothing,
    what_is_not_declared_is_refused_as_unsupported,
    an_extend_lengthens_a_lease_and_never_shortens_it,
    a_lease_counts_from_the_grant_and_not_from_the_queue,
    a_detached_claim_outlives_its_client: detached,
    a_detached_claim_ends_with_its_lease: detached,
    a_detached_claim_that_waited_outlives_its_client: detached,
    a_detached_grant_that_nobody_took_ends_with_its_session: detached & url,
    a_retry_takes_a_detached_grant_that_its_first_asker_never_heard: detached & url,
    a_minimum_hold_outlasts_a_release: minimum_hold,
    a_minimum_hold_outlasts_its_client: minimum_hold,
}

async fn keys_that_differ_never_meet(world: World) {
    let ann = world.client().await;
    let longest = "é".repeat((1024 - world.prefix.len()) / 2);
    let keys = [
        "a", "A", "a/", "a/b", "a%2Fb", "a:b", "{a}", "}a{", "a*", "a ", ".", "..", "'\"\\",
        "锁🔒", &longest,
    ];
    let mut guards = Vec::new();
    for key in keys {
        guards.push(
            ann.try_lock(key).await.unwrap().unwrap_or_else(|| panic!("{key:?} met another key")),
        );
    }
    for key in keys {
        assert_eq!(counts(&ann, key).await, (1, 0), "{key:?}");
    }
}

async fn bad_input_is_refused_and_changes_nothing(world: World) {
    let ann = world.client().await;
    let claims = [
        ann.lock(""),
        ann.lock("a\nb"),
        ann.lock("k".repeat(1025)),
        ann.lock_all((0..1001).map(|number| number.to_string())),
        ann.lock_all([""; 0]),
        ann.lock("k").lease(Duration::ZERO),
        ann.lock("k").lease(Duration::MAX),
        ann.lock("k").wait(Duration::MAX),
        ann.lock("k").label("\u{1b}[2J"),
    ];
    for claim in claims {
        assert_eq!(refusal(claim.await), ErrorKind::Invalid);
    }
    assert!(is_free(&ann, "k").await);
}

async fn what_is_not_declared_is_refused_as_unsupported(world: World) {
    let ann = world.client().await;
    let can = ann.capabilities();
    let outcomes: [(&str, bool, Result<()>); 7] = [
        ("shared", can.shared, ann.lock("a").shared().await.map(drop)),
        ("multi_key", can.multi_key, ann.lock_all(["b", "c"]).await.map(drop)),
        ("semaphores", can.semaphores, ann.semaphore("d", 1).await.map(drop)),
        ("detached", can.detached, ann.lock("e").lease(MINUTE).detached().await.map(drop)),
        ("minimum_hold", can.minimum_hold, ann.lock("f").hold_at_least(SECOND).await.map(drop)),
        ("stock", can.stock, ann.stock().add([("g", 1)]).await.map(drop)),
        ("revoke", can.revoke, ann.revoke("h").await.map(drop)),
    ];
    for (feature, is_declared, outcome) in outcomes {
        let expected = if is_declared { Ok(()) } else { Err(ErrorKind::Unsupported) };
        assert_eq!(outcome.map_err(|error| error.kind()), expected, "{feature}");
    }
}

async fn an_extend_lengthens_a_lease_and_never_shortens_it(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let guard = ann.lock("k").lease(world.ttl).await.unwrap();
    let witness = ann.lock("witness").lease(world.ttl).await.unwrap();
    guard.extend(MINUTE).await.unwrap();
    guard.extend(Duration::from_millis(1)).await.unwrap();
    witness.lost().await;
    until_counts(&bob, "witness", (0, 0)).await;
    assert!(guard.is_held() && !is_free(&bob, "k").await);
}

async fn a_lease_counts_from_the_grant_and_not_from_the_queue(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let first = ann.lock("k").lease(2 * world.ttl).await.unwrap();
    let second = bob.lock("k").lease(world.ttl).wait_forever().await.unwrap();
    assert!(second.is_held() && !first.is_held());
    let _third = ann.lock("k").wait_forever().await.unwrap();
    assert!(!second.is_held());
}

async fn a_detached_claim_outlives_its_client(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let claim = ann.lock("k").lease(MINUTE).detached().await.unwrap();
    ann.close().await;
    assert!(bob.check("k", claim.token()).await.unwrap() && !is_free(&bob, "k").await);
    assert!(bob.extend(claim.handle(), 10 * MINUTE).await.unwrap() > 9 * MINUTE);
    bob.release(claim.handle()).await.unwrap();
    assert!(is_free(&bob, "k").await);
    assert_eq!(refusal(bob.release(claim.handle()).await), ErrorKind::NotHeld);
}

async fn a_detached_claim_ends_with_its_lease(world: World) {
    let ann = world.client().await;
    let asked = Instant::now();
    let claim = ann.lock("k").lease(world.ttl).detached().await.unwrap();
    let next = ann.lock("k").wait_forever().await.unwrap();
    assert!(asked.elapsed() >= world.ttl);
    assert_eq!(refusal(ann.extend(claim.handle(), MINUTE).await), ErrorKind::NotHeld);
    assert_eq!(refusal(ann.release(claim.handle()).await), ErrorKind::NotHeld);
    assert!(ann.check("k", next.token()).await.unwrap());
}

async fn a_detached_claim_that_waited_outlives_its_client(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let held = bob.lock("k").await.unwrap();
    let waiter = queued(ann.lock("k").lease(MINUTE).detached()).await;
    held.release().await.unwrap();
    let claim = granted(waiter).await;
    ann.close().await;
    assert!(claim.lease_left() > MINUTE / 2);
    assert!(bob.show("k").await.unwrap()[0].holders[0].detached);
    bob.release(claim.handle()).await.unwrap();
    assert!(is_free(&bob, "k").await);
}

/// A session without a client, so that nothing follows up a grant.
struct Bare {
    session: Session,
    _provider: Arc<dyn Provider>,
}

impl Bare {
    /// Asks for a detached claim on `k`, under a request id that is the same each time.
    async fn ask(world: &World) -> Self {
        let provider = provider::from_url(world.url(), &Environment::default()).unwrap();
        let origin = Arc::new(Origin { host: Name::new("host", "bare").unwrap(), pid: 0 });
        let session = provider.open(5 * MINUTE, origin).await.unwrap();
        let lock =
            Lock { key: Key::new(world.prefix.clone() + "k").unwrap(), mode: Mode::Exclusive };
        let request_id = Some(RequestId(Name::new("id", &world.prefix).unwrap()));
        let acquire = Acquire {
            lease: Some(10 * MINUTE),
            detach: Some(Box::new(Detach { handle: Handle::random(), request_id, origin: None })),
            ..Acquire::new(Target::Locks(Locks::new([lock]).unwrap()))
        };
        session.orders.send(vec![Order::Request(1, Request::Acquire(acquire))]).unwrap();
        Self { session, _provider: provider }
    }

    /// The same, and returns once the claim has waited behind `rival` and been granted.
    async fn granted_after(rival: &Client, world: &World) -> Self {
        let held = rival.lock("k").await.unwrap();
        let mut bare = Self::ask(world).await;
        bare.hear(|event| matches!(event, Event::Reply(1, Ok(Reply::Waiting(_))))).await;
        held.release().await.unwrap();
        bare.hear(|event| matches!(event, Event::Granted(1, _))).await;
        bare
    }

    async fn hear(&mut self, is_awaited: fn(&Event) -> bool) {
        while !self.session.events.recv().await.unwrap().iter().any(is_awaited) {}
    }

    async fn close(mut self) {
        self.session.orders.send(vec![Order::Close]).unwrap();
        self.hear(|event| *event == Event::SessionEnded).await;
    }
}

async fn a_detached_grant_that_nobody_took_ends_with_its_session(world: World) {
    let ann = world.client().await;
    let asker = Bare::granted_after(&ann, &world).await;
    assert!(!is_free(&ann, "k").await);
    asker.close().await;
    assert!(is_free(&ann, "k").await);
}

async fn a_retry_takes_a_detached_grant_that_its_first_asker_never_heard(world: World) {
    let ann = world.client().await;
    let asker = Bare::granted_after(&ann, &world).await;
    let token = ann.show("k").await.unwrap()[0].holders[0].token;
    let mut retry = Bare::ask(&world).await;
    retry.hear(|event| matches!(event, Event::Reply(1, Ok(Reply::Held(_))))).await;
    asker.close().await;
    retry.close().await;
    let holder = ann.show("k").await.unwrap().remove(0).holders.remove(0);
    assert!(holder.token == token && holder.detached && holder.ends_in > Some(9 * MINUTE));
}

async fn a_minimum_hold_outlasts_a_release(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let asked = Instant::now();
    ann.lock("cron").hold_at_least(world.ttl).await.unwrap().release().await.unwrap();
    let _next = bob.lock("cron").wait_forever().await.unwrap();
    assert!(asked.elapsed() >= world.ttl);
}

async fn a_minimum_hold_outlasts_its_client(world: World) {
    let (ann, bob) = (world.client().await, world.client().await);
    let _guard = ann.lock("cron").hold_at_least(10 * MINUTE).await.unwrap();
    ann.close().await;
    assert!(!is_free(&bob, "cron").await);
}
