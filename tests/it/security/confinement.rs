//! Prefixes, tenants, and keeping each identity's sessions and ids its own.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use tenure::model::{Name, ReservationState};
use tenure::wire::pb::{self, request::Kind};
use tenure::{ErrorKind, Owner, SemaphoreLimits};

use super::secured::{Api, Secured, denied};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn prefixes_bound_what_is_written_and_read() {
    let cluster = Secured::start(1);
    let identities = [
        "ops --role admin --prefix b:",
        "ann --role client --prefix d: --prefix b: --prefix b:x --prefix f:",
    ];
    cluster.add_identities(&identities).await;
    let (all, ann) = (cluster.client("admin").await, cluster.client("ann").await);
    let mut changes = ann.watch("").await.unwrap();
    let theirs = all.lock_all(["a:1", "b:1", "b:x1", "c:1", "d:1", "e:1"]).await.unwrap();
    all.stock().add([("c:item", 5)]).await.unwrap();

    let outside = "its keys start with";
    denied(ann.lock_all(["b:2", "c:2"]).await, outside);
    denied(ann.lock("b").await, outside);
    denied(ann.semaphore("c:2", 1).await, outside);
    denied(ann.stock().add([("b:item", 1), ("c:item", 1)]).await, outside);
    denied(ann.stock().subtract([("c:item", 1)]).id("once").await, outside);
    denied(ann.stock().set([("c:item", 1)]).await, outside);
    denied(ann.stock().remove(["c:item"]).await, outside);
    denied(ann.stock().reserve([("c:item", 1)]).await, outside);
    denied(ann.stock().get("c:item").await, outside);
    denied(ann.show("c:1").await, outside);
    denied(ann.check("c:1", theirs.token()).await, outside);
    denied(ann.semaphore_info("c:1").await, outside);
    denied(ann.list("c").next().await.unwrap(), outside);
    denied(ann.watch("c").await, outside);
    assert_eq!(all.stock().get("c:item").await.unwrap().available, 5);

    // Pages of any size run through all its prefixes, and end when they do.
    let mut api = cluster.visitor("ann").api(&cluster[0].address);
    for limit in 1..=4 {
        let (mut keys, mut request) = (vec![], pb::ListRequest { limit, ..Default::default() });
        loop {
            let page = api.list(request.clone()).await.unwrap().into_inner();
            let last = page.keys.last().unwrap();
            (request.after_key, request.after_kind) = (last.key.clone(), last.kind);
            assert!(page.keys.len() <= limit as usize);
            keys.extend(page.keys.into_iter().map(|info| info.key));
            if !page.more {
                break;
            }
        }
        assert_eq!(keys, ["b:1", "b:x1", "d:1"]);
    }
    let _last = ann.lock("f:1").await.unwrap();
    let seen = changes.by_ref().take(4).map(|change| change.unwrap().key.to_string());
    assert_eq!(seen.collect::<Vec<_>>().await, ["b:1", "b:x1", "d:1", "f:1"]);

    let other = cluster.client("client").await;
    let mut waiter = Box::pin(other.lock_all(["c:1", "d:1"]).wait_forever().into_future());
    assert!(futures_util::poll!(&mut waiter).is_pending());
    other.lock("sent").await.unwrap().release().await.unwrap();
    let contended = api.stats(pb::StatsRequest {}).await.unwrap().into_inner().contended;
    assert_eq!(contended.iter().map(|it| &it.key).collect::<Vec<_>>(), ["d:1"]);

    let browser = cluster.visitor("ann");
    for page in ["/api/cluster", "/api/keys?kind=lock", "/api/keys?kind=lock&find=1"] {
        let (_, answer) = browser.get(&cluster[0].address, page, "").await;
        assert!(answer.contains("\"d:1\"") && !answer.contains("\"c:1\""), "{answer}");
    }
    for page in ["/api/key?key=c:1", "/api/keys?kind=stock&prefix=c"] {
        assert_eq!(browser.get(&cluster[0].address, page, "").await.0, 403, "{page}");
    }

    let ops = cluster.client("ops").await;
    denied(ops.revoke("c:1").await, outside);
    denied(ops.unset_semaphore("c:1").await, outside);
    denied(ops.backup().await, "it has prefixes");
    denied(ops.remove_member(1).await, "it has prefixes");
    assert_eq!(ops.revoke("b:1").await.unwrap(), [theirs.token()]);
}

#[tokio::test]
async fn a_deadlock_names_no_key_outside_the_prefixes() {
    let cluster = Secured::start(1);
    cluster.add_identities(&["ann --role client --prefix a:"]).await;
    let (all, ann) = (cluster.client("client").await, cluster.client("ann").await);
    let [first, second, hers] = [(); 3].map(|()| Owner::new());
    let _held = (
        all.lock("a:2").owner(&first).await.unwrap(),
        all.lock("hidden").owner(&second).await.unwrap(),
        ann.lock("a:1").owner(&hers).await.unwrap(),
    );
    let mut waiters = [("hidden", &first), ("a:1", &second)]
        .map(|(key, owner)| Box::pin(all.lock(key).owner(owner).wait_forever().into_future()));
    for waiter in &mut waiters {
        assert!(futures_util::poll!(waiter).is_pending());
    }
    all.lock("sent").await.unwrap().release().await.unwrap();

    let error = ann.lock("a:2").owner(&hers).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Deadlock);
    assert!(!error.to_string().contains("hidden"), "{error}");
}

#[tokio::test]
async fn a_reservation_is_out_of_reach_of_other_prefixes() {
    let cluster = Secured::start(1);
    cluster
        .add_identities(&["ann --role client --prefix a:", "bob --role client --prefix b:"])
        .await;
    let [all, ann, bob] = ["client", "ann", "bob"].map(|it| cluster.builder(it).build().unwrap());
    let [all, ann, bob] = [all.stock(), ann.stock(), bob.stock()];
    all.add([("a:item", 5), ("b:item", 5)]).await.unwrap();
    all.reserve([("a:item", 1)]).id("plain").await.unwrap();
    assert_eq!(ann.reserve([("a:item", 1)]).id("order").await.unwrap().id.as_str(), "a:order");

    for id in ["order", "a:order", "plain"] {
        let errors = [
            bob.confirm(id).await.unwrap_err(),
            bob.cancel(id).await.unwrap_err(),
            bob.extend(id, HOUR).await.unwrap_err(),
            bob.reservation(id).await.unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::NotFound; 4]);
    }
    bob.reserve([("b:item", 1)]).id("order").await.unwrap();
    all.reserve([("a:item", 1)]).id("b:odd").await.unwrap();
    denied(bob.reservation("b:odd").await, "may not see");
    let twice = ann.confirm_all(["order", "a:order"]).await.unwrap_err();
    assert!(twice.to_string().contains("named twice"), "{twice}");
    ann.confirm("order").await.unwrap();
    assert_eq!(all.reservation("a:order").await.unwrap().state, ReservationState::Confirmed);
    assert_eq!(all.reservation("b:order").await.unwrap().state, ReservationState::Reserved);
}

#[tokio::test]
async fn a_tenant_spends_and_sees_only_its_own_quota() {
    let cluster = Secured::start(3);
    let identities = ["ann --role client --tenant acme", "bob --role client --tenant bolt"];
    cluster.add_identities(&identities).await;
    let quotas = [("acme", 1), ("bolt", 2)].map(|(name, n)| (Name::new("t", name).unwrap(), n));
    let limits = SemaphoreLimits { capacity: 2, default_quota: None, quotas: quotas.into() };
    cluster.client("admin").await.set_semaphore("gpu", limits).await.unwrap();
    let (ann, bob) = (cluster.client("ann").await, cluster.client("bob").await);
    let mut changes = ann.watch("gpu").await.unwrap();
    let permit = || ann.semaphore("gpu", 2).wait(Duration::ZERO);
    let mut api = cluster.visitor("ann").api(&cluster[cluster.follower()].address);
    let unary = |tenant: &str| {
        let (key, tenant) = ("gpu".into(), tenant.into());
        let semaphore = pb::Permits { key, capacity: 2, tenant, ..Default::default() };
        let (lease_ms, wait_ms) = (Some(60_000), Some(0));
        let semaphore = Some(Box::new(semaphore));
        pb::AcquireRequest { semaphore, lease_ms, wait_ms, ..Default::default() }
    };

    let bobs = bob.semaphore("gpu", 2).permits(2).label("bobs-job").await.unwrap();
    let refusals = [permit().await.unwrap_err(), api.acquire(unary("")).await.unwrap_err().into()];
    for refusal in refusals {
        assert_eq!(refusal.kind(), ErrorKind::CapacityFull);
        assert!(!refusal.to_string().contains("bobs-job"), "{refusal}");
    }
    let shown = format!(
        "{:?} {:?}",
        ann.show("gpu").await.unwrap(),
        ann.list("").next().await.unwrap().unwrap()
    );
    let info = format!("{:?}", ann.semaphore_info("gpu").await.unwrap());
    assert!(shown.contains("holder_count: 1") && info.contains("acme"), "{shown} {info}");
    assert!(!shown.contains("bolt") && !info.contains("bolt"), "{shown} {info}");
    denied(ann.semaphore_info("gpu").tenant("bolt").await, "of the tenant \"acme\"");
    for page in ["/api/key?key=gpu", "/api/keys?kind=semaphore"] {
        let (_, answer) =
            cluster.visitor("ann").get(&cluster[cluster.leader()].address, page, "").await;
        assert!(answer.contains("\"gpu\"") && !answer.contains("bolt"), "{answer}");
    }
    bobs.release().await.unwrap();

    denied(permit().tenant("bolt", None).await, "of the tenant \"acme\", not \"bolt\"");
    denied(api.acquire(unary("bolt")).await, "not \"bolt\"");
    // Naming no tenant, or a larger quota, is no way round it.
    let _held = permit().await.unwrap();
    assert_eq!(permit().await.unwrap_err().kind(), ErrorKind::TenantQuota);
    assert_eq!(permit().tenant("acme", 2).await.unwrap_err().kind(), ErrorKind::TenantQuota);
    let refusal = tenure::Error::from(api.acquire(unary("")).await.unwrap_err());
    assert_eq!(refusal.kind(), ErrorKind::TenantQuota);
    let claims = changes.by_ref().filter_map(async |change| change.unwrap().claim);
    assert_eq!(Box::pin(claims).next().await.unwrap().tenant.unwrap().as_str(), "acme");
}

/// Says `hello`, sends `frame`, and gives the session's id and the first events.
async fn exchange(
    mut api: Api,
    hello: pb::Hello,
    frame: pb::ClientFrame,
) -> tonic::Result<(Bytes, String)> {
    let origin = Some(pb::Origin { host: "test".into(), pid: 1 });
    let hello = Some(pb::Hello { protocol: 1, ttl_ms: 300_000, origin, ..hello });
    let frames = stream::iter([pb::ClientFrame { hello, ..Default::default() }, frame]);
    let mut answers = api.session(frames.chain(stream::pending())).await?.into_inner();
    let session = answers.message().await?.unwrap().session;
    Ok((session, format!("{:?}", answers.message().await?.unwrap().events)))
}

#[tokio::test]
async fn no_identity_can_touch_anothers_session_or_replay_its_requests() {
    let cluster = Secured::start(3);
    let nodes = [cluster.leader(), cluster.follower()].map(|index| &cluster[index].address);
    let api = |identity, node: &String| cluster.visitor(identity).api(node);
    let lock = |key: &str| pb::AcquireRequest {
        keys: vec![key.into()],
        lease_ms: Some(600_000),
        wait_ms: Some(0),
        ..Default::default()
    };
    let close = || pb::ClientFrame { close: true, ..Default::default() };

    for (key, opened_at) in ["a", "b"].into_iter().zip(nodes) {
        let claim = pb::Claim { terms: Some(Box::new(lock(key))), ..Default::default() };
        let requests = vec![pb::Request { kind: Some(Kind::Acquire(claim)) }];
        let frame = pb::ClientFrame { first: 1, requests, ..Default::default() };
        let opened = exchange(api("client", opened_at), pb::Hello::default(), frame).await;
        let (session, events) = opened.unwrap();
        assert!(events.contains("Held"), "{events}");
        let resume = || pb::Hello { session: session.clone(), ..Default::default() };

        for node in nodes {
            for thief in ["admin", "viewer"] {
                exchange(api(thief, node), resume(), close()).await.unwrap();
                let chosen = pb::Hello { made_id: session.clone(), ..Default::default() };
                denied(exchange(api(thief, node), chosen, close()).await, "only a node");
            }
            let renew = pb::ClientFrame { renewal: 7, ..Default::default() };
            let (_, events) = exchange(api("client", node), resume(), renew).await.unwrap();
            assert!(events.contains("Renewed"), "{events}");
        }
        let viewer = cluster.client("viewer").await;
        assert_eq!(viewer.show(key).await.unwrap().len(), 1);
        exchange(api("client", opened_at), resume(), close()).await.unwrap();
        assert_eq!(viewer.show(key).await.unwrap(), []);
    }

    let once = || pb::AcquireRequest { request_id: "job-1".into(), ..lock("job") };
    let handle = api("client", nodes[0]).acquire(once()).await.unwrap().into_inner().handle;
    let (client, admin) = (cluster.client("client").await, cluster.client("admin").await);
    for node in nodes {
        assert_eq!(api("client", node).acquire(once()).await.unwrap().into_inner().handle, handle);
        let replay = tenure::Error::from(api("admin", node).acquire(once()).await.unwrap_err());
        assert_eq!(replay.kind(), ErrorKind::TimedOut);
    }
    let again = |by: &tenure::Client| {
        let lease = Duration::from_secs(600);
        by.lock("job").lease(lease).wait(Duration::ZERO).detached().request_id("job-1")
    };
    assert_eq!(again(&client).await.unwrap().handle().to_string(), handle);
    assert_eq!(again(&admin).await.unwrap_err().kind(), ErrorKind::TimedOut);
    for by in [&client, &admin, &client, &admin] {
        by.stock().add([("item", 1)]).id("delivery-1").await.unwrap();
    }
    assert_eq!(client.stock().get("item").await.unwrap().available, 2);
}

#[tokio::test]
async fn a_guard_outlives_the_leader() {
    let mut cluster = Secured::start(3);
    let client = cluster.client("client").await;
    let held = client.lock("held").await.unwrap();
    let leader = cluster.leader();
    cluster[leader].kill();
    client.lock("next").wait_forever().await.unwrap().release().await.unwrap();
    assert!(held.is_held() && client.check("held", held.token()).await.unwrap());
}
