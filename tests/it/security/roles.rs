//! Every call and page, by every kind of caller, on the leader and on a follower.

use std::collections::BTreeSet;

use base64::Engine;
use futures_util::StreamExt;
use prost::Message;
use tenure::wire::pb;
use tenure::{Handle, SemaphoreLimits};

use super::secured::{Secured, Visitor, denied};
use crate::support::{TENURE, free_address, wait_for};

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Rank {
    Nobody,
    Viewer,
    Client,
    Admin,
    Node,
}

const API: &str = "/tenure.v1.Tenure";
const PEER: &str = "/tenure.peer.v1.Peer";

/// Each call's path, the least rank that may make it, and a well-formed message for it.
fn calls(leader: u64) -> Vec<(String, Rank, Vec<u8>)> {
    use Rank::*;
    let (key, handle) = (|| "k".to_owned(), || Handle::random().to_string());
    let items = || vec![pb::Amount { key: key(), quantity: 1 }];
    let change = || pb::ChangeStockRequest { items: items(), ..Default::default() };
    let settle = || pb::SettleRequest { ids: vec![key()], ..Default::default() };
    let origin = Some(pb::Origin { host: "test".into(), pid: 1 });
    let hello = Some(pb::Hello { protocol: 1, ttl_ms: 1000, origin, ..Default::default() });
    macro_rules! message {
        ($name:ident $(, $field:ident: $value:expr)*) => {{
            #[allow(clippy::needless_update)]
            pb::$name { $($field: $value,)* ..Default::default() }.encode_to_vec()
        }};
    }
    let api = [
        ("Acquire", Client, message!(AcquireRequest, shared_keys: vec![key()], lease_ms: Some(9))),
        ("Extend", Client, message!(ExtendRequest, handle: handle(), lease_ms: 9)),
        ("Release", Client, message!(ReleaseRequest, handle: handle(), request_id: key())),
        ("Check", Viewer, message!(CheckRequest, key: key(), token: 1)),
        ("List", Viewer, vec![]),
        ("Show", Viewer, message!(ShowRequest, key: key())),
        ("Watch", Viewer, vec![]),
        ("GetSemaphore", Viewer, message!(GetSemaphoreRequest, key: key())),
        ("Status", Viewer, vec![]),
        ("Stats", Viewer, vec![]),
        ("AddStock", Client, change().encode_to_vec()),
        ("SubtractStock", Client, change().encode_to_vec()),
        ("SetStock", Client, change().encode_to_vec()),
        ("RemoveStock", Client, message!(RemoveStockRequest, keys: vec![key()])),
        ("GetStock", Viewer, message!(GetStockRequest, keys: vec![key()])),
        ("Reserve", Client, message!(ReserveRequest, items: items())),
        ("Confirm", Client, settle().encode_to_vec()),
        ("Cancel", Client, settle().encode_to_vec()),
        (
            "ExtendReservations",
            Client,
            message!(ExtendReservationsRequest, ids: vec![key()], expires_in_ms: 9),
        ),
        ("GetReservation", Viewer, message!(GetReservationRequest, id: key())),
        ("Revoke", Admin, message!(RevokeRequest, key: "r".into(), request_id: handle())),
        ("SetSemaphore", Admin, message!(SetSemaphoreRequest, key: key())),
        ("AddMember", Admin, message!(AddMemberRequest, id: 9, address: free_address())),
        ("RemoveMember", Admin, message!(MemberRequest, id: 9)),
        ("Lead", Admin, message!(MemberRequest, id: leader)),
        ("Backup", Admin, vec![]),
        ("Session", Viewer, message!(ClientFrame, hello: hello)),
        ("Locate", Viewer, vec![]),
    ];
    let peer = ["Introduce", "Append", "Elect", "Install", "Transfer"];
    let others = [
        ("/grpc.health.v1.Health/Check", Nobody),
        ("/grpc.health.v1.Health/Watch", Nobody),
        ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Viewer),
        ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Viewer),
    ];
    (api.into_iter().map(|(name, rank, message)| (format!("{API}/{name}"), rank, message)))
        .chain(peer.map(|name| (format!("{PEER}/{name}"), Node, vec![])))
        .chain(others.map(|(path, rank)| (path.into(), rank, vec![])))
        .collect()
}

async fn callers(cluster: &Secured) -> Vec<(&'static str, Rank, Visitor)> {
    cluster
        .add_identities(&[
            "cert-viewer --role viewer --certificate",
            "cert-client --role client --certificate",
            "cert-admin --role admin --certificate",
        ])
        .await;
    let mut init = std::process::Command::new(TENURE);
    init.args(["init", "127.0.0.1", "--out"]).arg(cluster.path("foreign"));
    assert!(init.output().unwrap().status.success());
    let foreign = cluster.stranger().showing(&cluster.path("foreign/node-1/node"));
    vec![
        ("no credentials", Rank::Nobody, cluster.stranger()),
        ("a wrong secret", Rank::Nobody, cluster.stranger().with("Bearer guess")),
        ("an empty secret", Rank::Nobody, cluster.stranger().with("Basic Og==")),
        ("a secret in clear", Rank::Nobody, Visitor { ca: None, ..cluster.visitor("admin") }),
        ("another cluster's node", Rank::Nobody, foreign),
        ("a viewer", Rank::Viewer, cluster.visitor("viewer")),
        ("a viewer's certificate", Rank::Viewer, cluster.visitor("cert-viewer")),
        ("a client", Rank::Client, cluster.visitor("client")),
        ("a client's certificate", Rank::Client, cluster.visitor("cert-client")),
        ("an admin", Rank::Admin, cluster.visitor("admin")),
        ("an admin's certificate", Rank::Admin, cluster.visitor("cert-admin")),
        ("a node", Rank::Node, cluster.node(1)),
    ]
}

#[test]
fn the_table_has_every_rpc() {
    let protos = [
        (API, include_str!("../../../proto/tenure/v1/tenure.proto")),
        (PEER, include_str!("../../../proto/tenure/peer/v1/peer.proto")),
    ];
    let declared = protos.iter().flat_map(|(service, text)| {
        let rpcs =
            text.lines().filter_map(|line| line.trim().strip_prefix("rpc ")?.split_once('('));
        rpcs.map(move |(name, _)| format!("{service}/{name}"))
    });
    let listed = calls(1).into_iter().map(|call| call.0).filter(|it| it.starts_with("/tenure."));
    assert_eq!(declared.collect::<BTreeSet<_>>(), listed.collect());
}

#[tokio::test]
async fn every_rpc_takes_its_role() {
    let cluster = Secured::start(3);
    let (callers, leader) = (callers(&cluster).await, cluster.leader());
    for index in [leader, cluster.follower()] {
        for (who, rank, visitor) in &callers {
            for (path, least, message) in calls(leader as u64 + 1) {
                // A node closes a connection whose certificate it has refused.
                let channel = visitor.channel(&cluster[index].address);
                let is_denied = async |headers| {
                    let answer = visitor.call(&channel, &path, headers, &message).await;
                    answer.get("tenure-error").is_some_and(|kind| kind == "denied")
                };
                assert_eq!(is_denied(&[]).await, *rank < least, "{path} by {who}");
                // What is forwarded is not checked again, so only a node may say that it is.
                if path.starts_with(API) {
                    let is_denied = is_denied(&[("tenure-forwarded", "1")]).await;
                    assert_eq!(is_denied, *rank < Rank::Node, "{path} forwarded by {who}");
                }
            }
        }
    }
}

#[tokio::test]
async fn every_page_takes_a_viewer_and_no_probe_does() {
    let cluster = Secured::start(1);
    let address = &cluster[0].address;
    cluster.ok(&format!("ready {address} --wait 60"));
    let pages = [
        "/",
        "/assets/main.js",
        "/api/cluster",
        "/api/keys?kind=lock",
        "/api/key?key=k",
        "/metrics",
    ];
    for (who, rank, visitor) in callers(&cluster).await {
        let refusal = if visitor.ca.is_some() { 401 } else { 403 };
        let expect = |status| if rank == Rank::Nobody { refusal } else { status };
        for page in pages {
            let (status, answer) = visitor.get(address, page, "").await;
            assert_eq!(status, expect(200), "{page} by {who}");
            // A browser must not be asked for a secret in clear.
            assert_eq!(answer.contains("www-authenticate: Basic"), status == 401);
            let post = format!("POST {page} HTTP/1.1\r\nHost: {address}\r\n");
            assert_eq!(visitor.send(address, &post).await.0, 403);
        }
        for unknown in ["/nothing", "/healthz/../metrics", "//metrics", "/healthz/"] {
            assert_eq!(
                visitor.get(address, unknown, "").await.0,
                expect(404),
                "{unknown} by {who}"
            );
        }
        for probe in ["/healthz", "/readyz"] {
            assert_eq!(visitor.get(address, probe, "").await.0, 200, "{probe} by {who}");
        }
    }
    let login = format!("anyone:{}", cluster.read("clients/viewer/secret").trim());
    let login = base64::engine::general_purpose::STANDARD.encode(login);
    let browser = cluster.stranger().with(&format!("Basic {login}"));
    assert_eq!(browser.get(address, "/", "").await.0, 200);
    // A browser that is logged in sends the secret with other sites' requests too.
    assert_eq!(browser.get(address, "/", "Sec-Fetch-Site: cross-site\r\n").await.0, 403);
}

#[tokio::test]
async fn a_refusal_within_a_session_costs_nothing_else() {
    let cluster = Secured::start(3);
    let (viewer, client) = (cluster.client("viewer").await, cluster.client("client").await);
    let held = client.lock("held").await.unwrap();

    denied(viewer.lock("k").await, "takes the role client, and it has viewer");
    denied(viewer.semaphore("k", 1).await, "role client");
    denied(viewer.stock().add([("k", 1)]).id("once").await, "role client");
    denied(viewer.release(Handle::random()).await, "role client");
    // These share a frame.
    let (before, revoke, limits, after) = tokio::join!(
        client.lock("before").into_future(),
        client.revoke("held").force().into_future(),
        client.set_semaphore("k", SemaphoreLimits::default()),
        client.lock("after").into_future(),
    );
    denied(revoke, "may not revoke \"held\" by force");
    denied(limits, "role admin");
    denied(client.backup().await, "role admin");
    denied(client.lead(1).await, "role admin");

    let guards = [held, before.unwrap(), after.unwrap()];
    assert!(guards.iter().all(|guard| guard.is_held()));
    let keys: Vec<_> = viewer.list("").map(|it| it.unwrap().key.to_string()).collect().await;
    assert_eq!(keys, ["after", "before", "held"]);
    let mut api = cluster.visitor("viewer").api(&cluster[0].address);
    let stats = api.stats(pb::StatsRequest {}).await.unwrap().into_inner();
    assert_eq!(stats.refusals.get("overloaded"), None);
}

#[tokio::test]
async fn admin_actions_are_logged_once_with_who_did_them() {
    let mut cluster = Secured::start(3);
    let index = cluster.follower();
    cluster[index].terminate();
    cluster[index].command.args(["--log-format", "json"]);
    let text_bytes = cluster[index].log().len();
    cluster[index].start();
    wait_for("it to listen", || cluster[index].log()[text_bytes..].find("listens on"));
    cluster.wait_until_whole();
    cluster.add_identities(&["ops --role admin"]).await;

    let address = cluster[index].address.clone();
    let revoke = pb::RevokeRequest { key: "a \"b\"".into(), force: true, ..Default::default() };
    denied(cluster.visitor("client").api(&address).revoke(revoke.clone()).await, "role admin");
    let mut api = cluster.visitor("ops").api(&address);
    api.revoke(revoke).await.unwrap();
    api.backup(pb::BackupRequest {}).await.unwrap();
    api.remove_member(pb::MemberRequest { id: 9 }).await.unwrap_err();

    let log = cluster[index].log();
    let lines = log[text_bytes..].lines().map(|line| serde_json::from_str(line).unwrap());
    let audited: Vec<_> = lines
        .filter(|line: &serde_json::Value| line["identity"].is_string())
        .inspect(|line| assert!(line["from"].as_str().unwrap().starts_with("127.0.0.1:")))
        .map(|line| {
            let fields = ["target", "identity", "message", "action"];
            fields.map(|field| line[field].as_str().unwrap_or("-")).join(" | ")
        })
        .collect();
    assert_eq!(
        audited,
        [
            "tenure::audit | client | refused a request | -",
            r#"tenure::audit | ops | admin action asked for | revoke "a \"b\"" by force"#,
            r#"tenure::audit | ops | admin action done | revoke "a \"b\"" by force"#,
            "tenure::audit | ops | admin action asked for | take a backup",
            "tenure::audit | ops | admin action done | take a backup",
            "tenure::audit | ops | admin action asked for | remove node 9",
            "tenure::audit | ops | admin action failed | remove node 9",
        ]
    );

    // This one goes in a session's frame, to any node.
    cluster.client("ops").await.unset_semaphore("gpu").await.unwrap();
    let logs: String = cluster.iter().map(|node| node.log()).collect();
    let count =
        |words: [&str; 2]| logs.lines().filter(|it| words.iter().all(|w| it.contains(w))).count();
    assert_eq!(count(["admin action done", "take a backup"]), 1);
    assert_eq!(count(["admin action", "remove the limits"]), 2);
    assert_eq!(count(["ops", "remove the limits"]), 2);
    assert!(!logs.contains(cluster.read("clients/ops/secret").trim()));
}
