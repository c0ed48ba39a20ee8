//! The gRPC API, as a client in another language would call it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use tenure::wire::pb::{self, request::Kind, tenure_client::TenureClient};
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_request::MessageRequest,
    server_reflection_response::MessageResponse,
};

use crate::support::{Cluster, PATIENCE, cluster};

type Api = TenureClient<Channel>;

fn channel(cluster: &Cluster, index: usize) -> Channel {
    Channel::from_shared(format!("http://{}", cluster[index].address)).unwrap().connect_lazy()
}

/// A client of each node.
fn apis<const N: usize>(cluster: &Cluster) -> [Api; N] {
    std::array::from_fn(|index| TenureClient::new(channel(cluster, index)))
}

fn lock(key: &str) -> pb::AcquireRequest {
    pb::AcquireRequest {
        keys: vec![key.into()],
        lease_ms: Some(600_000),
        wait_ms: Some(600_000),
        ..Default::default()
    }
}

fn release(handle: &str, request_id: &str) -> pb::ReleaseRequest {
    pb::ReleaseRequest { handle: handle.into(), request_id: request_id.into() }
}

#[track_caller]
fn kind_of<T: std::fmt::Debug>(result: Result<T, Status>) -> (Code, String) {
    let status = result.unwrap_err();
    (status.code(), status.metadata().get("tenure-error").unwrap().to_str().unwrap().into())
}

async fn until_counts(api: &mut Api, key: &str, wanted: (u64, u64)) {
    let look = async {
        loop {
            let shown = api
                .show(pb::ShowRequest { key: key.into(), stale: false })
                .await
                .unwrap()
                .into_inner();
            if shown.keys.first().map_or((0, 0), |info| (info.holder_count, info.waiter_count))
                == wanted
            {
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(PATIENCE, look)
        .await
        .unwrap_or_else(|_| panic!("{key} never had {wanted:?}"));
}

#[tokio::test]
async fn any_node_serves_each_step_of_a_claim() {
    let cluster = cluster(3);
    let [mut one, mut two, mut three] = apis(&cluster);
    let held = one.acquire(lock("k")).await.unwrap().into_inner();
    let check = pb::CheckRequest { key: "k".into(), token: held.token };
    assert!(two.check(check.clone()).await.unwrap().get_ref().live);
    let refused = three.acquire(pb::AcquireRequest { wait_ms: Some(0), ..lock("k") }).await;
    assert!(refused.as_ref().unwrap_err().message().contains("127.0.0.1 has held"), "{refused:?}");
    assert_eq!(kind_of(refused), (Code::Aborted, "timed_out".into()));

    let extend = pb::ExtendRequest {
        handle: held.handle.clone(),
        lease_ms: 900_000,
        request_id: String::new(),
    };
    assert_eq!(two.extend(extend.clone()).await.unwrap().get_ref().lease_left_ms, 900_000);
    let next = tokio::spawn(async move { three.acquire(lock("k")).await });
    until_counts(&mut one, "k", (1, 1)).await;
    two.release(release(&held.handle, "")).await.unwrap();
    assert!(next.await.unwrap().unwrap().get_ref().token > held.token);
    assert!(!one.check(check).await.unwrap().get_ref().live);
    assert_eq!(kind_of(one.extend(extend).await), (Code::FailedPrecondition, "not_held".into()));
}

#[tokio::test]
async fn a_write_repeated_under_its_request_id_takes_effect_once_on_any_node() {
    let cluster = cluster(3);
    let [mut one, mut two, mut three] = apis(&cluster);
    let acquire = pb::AcquireRequest { request_id: "job-1".into(), ..lock("k") };
    let first = one.acquire(acquire.clone()).await.unwrap().into_inner();
    let again = two.acquire(acquire.clone()).await.unwrap().into_inner();
    assert_eq!((&again.handle, again.token), (&first.handle, first.token));
    let other_payload = pb::AcquireRequest { request_id: "job-1".into(), ..lock("other") };
    assert_eq!(kind_of(three.acquire(other_payload).await).1, "invalid");

    for api in [&mut one, &mut two] {
        api.release(release(&first.handle, "done-1")).await.unwrap();
    }
    assert_eq!(
        kind_of(three.acquire(acquire).await).1,
        "not_held",
        "a replay reports the current state"
    );

    let second = one.acquire(lock("k")).await.unwrap().into_inner();
    let revoke =
        pb::RevokeRequest { key: "k".into(), token: None, force: true, request_id: "kick".into() };
    assert_eq!(two.revoke(revoke.clone()).await.unwrap().get_ref().tokens, [second.token]);
    let third = one.acquire(lock("k")).await.unwrap().into_inner();
    assert_eq!(three.revoke(revoke).await.unwrap().get_ref().tokens, [second.token]);
    three.release(release(&third.handle, "")).await.expect("the next holder was not revoked");
}

#[tokio::test]
async fn a_cancelled_call_leaves_the_queue() {
    let cluster = cluster(1);
    let [mut api] = apis(&cluster);
    let held = api.acquire(lock("k")).await.unwrap().into_inner();
    let mut caller = api.clone();
    let waiter = tokio::spawn(async move { caller.acquire(lock("k")).await });
    until_counts(&mut api, "k", (1, 1)).await;
    waiter.abort();
    until_counts(&mut api, "k", (1, 0)).await;
    api.release(release(&held.handle, "")).await.unwrap();
    until_counts(&mut api, "k", (0, 0)).await;
}

#[tokio::test]
async fn permits_and_stock_work_through_unary_calls() {
    let cluster = cluster(1);
    let [mut api] = apis(&cluster);
    let limits =
        pb::SemaphoreLimits { capacity: Some(4), default_quota: Some(1), ..Default::default() };
    api.set_semaphore(pb::SetSemaphoreRequest {
        key: "s".into(),
        limits: Some(limits),
        ..Default::default()
    })
    .await
    .unwrap();
    let permits =
        pb::Permits { key: "s".into(), capacity: 9, tenant: "acme".into(), ..Default::default() };
    let permit = pb::AcquireRequest {
        keys: Vec::new(),
        semaphore: Some(Box::new(permits)),
        wait_ms: Some(0),
        ..lock("")
    };
    api.acquire(permit.clone()).await.unwrap();
    assert_eq!(
        kind_of(api.acquire(permit).await),
        (Code::ResourceExhausted, "tenant_quota".into())
    );
    let info = api
        .get_semaphore(pb::GetSemaphoreRequest { key: "s".into(), ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    assert_eq!((info.usage.unwrap().free, info.tenants["acme"].free), (Some(3), Some(0)));

    let items = |quantity| vec![pb::Amount { key: "sku".into(), quantity }];
    for _ in 0..2 {
        api.add_stock(pb::ChangeStockRequest { items: items(3), request_id: "delivery".into() })
            .await
            .unwrap();
    }
    let reserve = pb::ReserveRequest { items: items(2), ..Default::default() };
    let id = api.reserve(reserve.clone()).await.unwrap().into_inner().id;
    assert_eq!(kind_of(api.reserve(reserve).await).1, "out_of_stock");
    let settle = pb::SettleRequest { ids: vec![id], ..Default::default() };
    assert_eq!(api.confirm(settle.clone()).await.unwrap().get_ref().already, [false]);
    assert_eq!(api.confirm(settle.clone()).await.unwrap().get_ref().already, [true]);
    assert_eq!(kind_of(api.cancel(settle).await).1, "already_confirmed");
    let levels = api
        .get_stock(pb::GetStockRequest { keys: vec!["sku".into()], stale: false })
        .await
        .unwrap()
        .into_inner();
    assert_eq!(levels.items, [pb::StockLevel { key: "sku".into(), available: 1, reserved: 0 }]);
}

#[tokio::test]
async fn a_bad_call_names_its_fault_and_changes_nothing() {
    let cluster = cluster(1);
    let [mut api] = apis(&cluster);
    let calls = [
        (lock(""), "the key is empty"),
        (lock("a\0b"), "control character"),
        (lock(&"k".repeat(1025)), "1025 bytes"),
        (
            pb::AcquireRequest { keys: (0..1001).map(|key| key.to_string()).collect(), ..lock("") },
            "1001 keys",
        ),
        (pb::AcquireRequest { keys: Vec::new(), ..lock("") }, "0 keys"),
        (pb::AcquireRequest { lease_ms: None, ..lock("k") }, "needs a lease"),
        (pb::AcquireRequest { lease_ms: Some(0), ..lock("k") }, "the lease is 0s"),
        (pb::AcquireRequest { lease_ms: Some(u64::MAX), ..lock("k") }, "366 days"),
        (pb::AcquireRequest { wait_ms: Some(u64::MAX), ..lock("k") }, "366 days"),
        (pb::AcquireRequest { semaphore: Some(Box::default()), ..lock("k") }, "not both"),
    ];
    for (call, cause) in calls {
        let status = api.acquire(call).await.unwrap_err();
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(cause),
            "{status}"
        );
    }
    assert_eq!(kind_of(api.release(release("nonsense", "")).await).1, "invalid");
    assert_eq!(api.acquire(lock(&"k".repeat(5 << 20))).await.unwrap_err().code(), Code::OutOfRange);
    assert_eq!(cluster.status().unwrap()["claims"], 0);
}

fn hello(protocol: u32) -> pb::ClientFrame {
    let origin = Some(pb::Origin { host: "test".into(), pid: 1 });
    pb::ClientFrame {
        hello: Some(pb::Hello { protocol, ttl_ms: 300_000, origin, ..Default::default() }),
        ..Default::default()
    }
}

fn frame(first: u64, kinds: impl IntoIterator<Item = Option<Kind>>) -> pb::ClientFrame {
    let requests = kinds.into_iter().map(|kind| pb::Request { kind }).collect();
    pb::ClientFrame { first, acked: first.saturating_sub(1), requests, ..Default::default() }
}

fn claim(key: &str) -> Option<Kind> {
    Some(Kind::Acquire(pb::Claim {
        terms: Some(Box::new(pb::AcquireRequest { wait_ms: Some(0), ..lock(key) })),
        ..Default::default()
    }))
}

#[tokio::test]
async fn a_malformed_frame_ends_its_stream_with_the_cause_and_changes_nothing() {
    let cluster = cluster(3);
    let streams = [
        (vec![frame(1, [claim("k")])], "must be a hello"),
        (vec![hello(99)], "protocol 99"),
        (vec![hello(1), hello(1)], "only the first frame"),
        (vec![hello(1), frame(1, [claim("k"), claim("")])], "the key is empty"),
        (vec![hello(1), frame(1, [claim("k"), None])], "the request is missing"),
        (vec![hello(1), frame(0, [claim("k")])], "numbers rise from 1"),
        (vec![hello(1), pb::ClientFrame { acked: 0, ..frame(7, [claim("k")]) }], "7"),
    ];
    for mut api in apis::<3>(&cluster) {
        for (frames, cause) in streams.clone() {
            let status = match api.session(stream::iter(frames)).await {
                Ok(events) => events
                    .into_inner()
                    .filter_map(|frame| std::future::ready(frame.err()))
                    .next()
                    .await
                    .unwrap(),
                Err(status) => status,
            };
            assert!(status.message().contains(cause), "{status}");
        }
    }
    assert_eq!(cluster.status().unwrap()["claims"], 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_never_reads_is_stalled_and_others_are_served() {
    // Each refusal repeats the long key. Unchecked, the flood's replies would come to 1 GB.
    const FRAMES: u64 = 10_000;
    let cluster = cluster(1);
    let [mut api] = apis(&cluster);
    let key = "k".repeat(1000);
    api.acquire(lock(&key)).await.unwrap();
    let sent = Arc::new(AtomicU64::new(0));
    let counter = sent.clone();
    let flood = (0..FRAMES).map(move |number| {
        counter.store(number, Ordering::SeqCst);
        frame(number * 100 + 1, vec![claim(&key); 100])
    });
    let [mut flooder] = apis(&cluster);
    let _unread = flooder.session(stream::iter([hello(1)].into_iter().chain(flood))).await.unwrap();

    // Each of these claims passes through the same queue as whatever the node has read of the flood.
    let (mut still, mut last) = (0, 0);
    while still < 50 {
        let held = api.acquire(lock("other")).await.unwrap().into_inner();
        api.release(release(&held.handle, "")).await.unwrap();
        let now = sent.load(Ordering::SeqCst);
        still = if std::mem::replace(&mut last, now) == now { still + 1 } else { 0 };
    }
    assert!((1..FRAMES / 20).contains(&last), "the node took {last} frames");
}

#[tokio::test(flavor = "multi_thread")]
async fn reflection_lists_the_api_and_health_follows_the_quorum() {
    let mut cluster = cluster(2);
    let list = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut answers = ServerReflectionClient::new(channel(&cluster, 0))
        .server_reflection_info(stream::iter([list]))
        .await
        .unwrap();
    let Some(MessageResponse::ListServicesResponse(listed)) =
        answers.get_mut().message().await.unwrap().unwrap().message_response
    else {
        panic!("reflection did not list the services");
    };
    assert!(listed.service.iter().any(|service| service.name == "tenure.v1.Tenure"));

    let mut health = HealthClient::new(channel(&cluster, 0))
        .watch(HealthCheckRequest::default())
        .await
        .unwrap()
        .into_inner();
    let mut until =
        async |wanted| while health.message().await.unwrap().unwrap().status() != wanted {};
    tokio::time::timeout(PATIENCE, until(ServingStatus::Serving)).await.unwrap();
    cluster[1].kill();
    tokio::time::timeout(PATIENCE, until(ServingStatus::NotServing)).await.unwrap();
}
