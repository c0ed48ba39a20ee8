//! What only the etcd provider does, against real etcd and `etcdctl`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use tenure::{Client, ErrorKind};
use test_servers::{Fleet, PATIENCE, Proxy, etcd, free_address, wait_for};

use crate::stores::*;

const MINUTE: Duration = Duration::from_secs(60);

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn etcdctl(fleet: &Fleet, words: &str) -> String {
    run(etcd::etcdctl(&fleet[0].address).arg("--command-timeout=60s").args(words.split(' ')))
}

/// `etcdctl lock`, which says "held" once it holds, and lets go when the file `keep` is absent.
fn etcdctl_lock(fleet: &Fleet, key: &str) -> Tool {
    let script = "echo held; while [ -e keep ]; do sleep 0.05; done";
    let mut command = etcd::etcdctl(&fleet[0].address);
    Tool::start(command.current_dir(fleet.dir()).args(["lock", key, "--", "sh", "-c", script]))
}

#[tokio::test(flavor = "multi_thread")]
async fn tenure_and_etcdctl_lock_exclude_each_other() {
    let fleet = etcd::start(1);
    let ann = connect(&(fleet.url_with("etcd") + "?compat=etcd")).await;

    let keep = fleet.dir().join("keep");
    std::fs::write(&keep, "").unwrap();
    let mut tool = etcdctl_lock(&fleet, "/jobs/a.b");
    assert_eq!(tool.hear(), "held");
    assert!(ann.try_lock("/jobs/a.b").await.unwrap().is_none());
    let reader = ann.lock("/jobs/a.b").shared().wait(Duration::ZERO).await.unwrap_err();
    assert_says(&reader, ErrorKind::TimedOut, "another tool");
    assert_says(
        &ann.revoke("/jobs/a.b").await.unwrap_err(),
        ErrorKind::Unsupported,
        "another tool",
    );
    assert!(ann.try_lock("/jobs").await.unwrap().is_some());
    let waiter = wait_for_lock(&ann, "/jobs/a.b");
    until_counts(&ann, "/jobs/a.b", (1, 1)).await;
    std::fs::remove_file(keep).unwrap();
    let guard = granted(waiter).await;

    // It exits as soon as it holds, so it can only stay in the queue by waiting.
    let mut tool = etcdctl_lock(&fleet, "/jobs/a.b");
    until_counts(&ann, "/jobs/a.b", (1, 1)).await;
    let mut other = etcdctl_lock(&fleet, "/jobs/other");
    assert_eq!(other.hear(), "held");
    until_counts(&ann, "/jobs/other", (0, 0)).await;
    assert_eq!(ann.show("/jobs/a.b").await.unwrap()[0].waiter_count, 1);
    guard.release().await.unwrap();
    assert_eq!(tool.hear(), "held");
}

#[tokio::test]
async fn a_waiter_goes_on_after_the_revision_it_watched_is_compacted() {
    let fleet = etcd::start(1);
    let wire = Proxy::start(&fleet[0].address);
    let ann = connect(&fleet.url_with("etcd")).await;
    let bob = connect(&format!("etcd://{}", wire.address)).await;
    let held = ann.lock("k").await.unwrap();
    let waiter = wait_for_lock(&bob, "k");
    until_counts(&ann, "k", (1, 1)).await;
    let place = ann.show("k").await.unwrap()[0].waiters[0].token;

    wire.silence();
    held.release().await.unwrap();
    let later = ann.lock("later").await.unwrap();
    etcdctl(&fleet, &format!("compact --physical {}", later.token()));
    wire.reset();
    wire.heal();
    assert_eq!(granted(waiter).await.token(), place);
}

#[tokio::test]
async fn idle_keys_leave_only_gates_under_the_prefix() {
    let fleet = etcd::start(1);
    let ann = connect(&(fleet.url_with("etcd") + "/app?prefix=own")).await;
    let guard = ann.lock("a/b").await.unwrap();
    assert!(etcdctl(&fleet, "get --prefix --keys-only app/own/locks/a%2Fb/").contains("a%2Fb"));
    guard.release().await.unwrap();
    ann.semaphore("gpu", 2).await.unwrap().release().await.unwrap();
    let claim = ann.lock("d").lease(MINUTE).detached().await.unwrap();
    ann.release(claim.handle()).await.unwrap();
    ann.close().await;
    let keys = etcdctl(&fleet, "get --prefix --keys-only app");
    let keys: Vec<_> = keys.split_whitespace().collect();
    assert!(matches!(keys[..], [gate] if gate.starts_with("app/own/gates/")), "{keys:?}");
}

/// etcd's index keeps each name until it is compacted, and every acquire would walk over them all.
#[tokio::test]
async fn a_clients_claims_on_a_key_use_the_same_few_names() {
    let fleet = etcd::start(1);
    let ann = connect(&fleet.url_with("etcd")).await;
    let names = || etcdctl(&fleet, "get --prefix --keys-only tenure/locks/k/");
    let mut held = ann.lock("k").shared().await.unwrap();
    let mut seen = BTreeSet::new();
    for _ in 0..5 {
        let next = ann.lock("k").shared().await.unwrap();
        assert!(next.token() > held.token());
        seen.insert(names());
        std::mem::replace(&mut held, next).release().await.unwrap();
    }
    assert!(
        seen.len() == 1 && seen.iter().all(|it| it.split_whitespace().count() == 2),
        "{seen:?}"
    );
}

#[tokio::test]
async fn a_guard_is_lost_as_soon_as_its_lease_is_revoked_from_outside() {
    let fleet = etcd::start(1);
    let ann = Client::builder(fleet.url_with("etcd")).ttl(5 * MINUTE).connect().await.unwrap();
    let guard = ann.lock("k").await.unwrap();
    let session = etcdctl(&fleet, "get --prefix --keys-only tenure/sessions/");
    etcdctl(&fleet, &format!("lease revoke {}", session.trim().rsplit('/').next().unwrap()));
    tokio::time::timeout(PATIENCE, guard.lost()).await.unwrap();
}

#[tokio::test]
async fn a_minimum_hold_outlasts_a_crash_and_a_live_holder_outlasts_the_hold() {
    let fleet = etcd::start(1);
    let (wire, ttl) = (Proxy::start(&fleet[0].address), Duration::from_secs(4));
    let short_lived = async |address| {
        Client::builder(format!("etcd://{address}")).ttl(ttl).connect().await.unwrap()
    };
    let (ann, bob) = (short_lived(&wire.address).await, short_lived(&fleet[0].address).await);
    let alive = bob.lock("alive").hold_at_least(ttl + ttl / 3).await.unwrap();
    let asked = Instant::now();
    let _crashed = ann.lock("crashed").hold_at_least(3 * ttl).await.unwrap();
    wire.silence();
    let _next = bob.lock("crashed").wait(PATIENCE).await.unwrap();
    assert!(asked.elapsed() >= 3 * ttl);
    assert!(alive.is_held() && bob.check("alive", alive.token()).await.unwrap());
}

#[tokio::test]
async fn a_request_id_gets_the_same_detached_claim_from_any_client() {
    let fleet = etcd::start(1);
    let (ann, bob) =
        (connect(&fleet.url_with("etcd")).await, connect(&fleet.url_with("etcd")).await);
    let ask = |client: &Client, key| {
        tokio::spawn(
            client
                .lock(key)
                .wait_forever()
                .lease(MINUTE)
                .detached()
                .request_id("job")
                .into_future(),
        )
    };
    // The retry queues behind the call that it repeats.
    let held = ann.lock("k").await.unwrap();
    let first = ask(&ann, "k");
    until_counts(&ann, "k", (1, 1)).await;
    let retry = ask(&bob, "k");
    until_counts(&ann, "k", (1, 2)).await;
    drop(held);
    let first = first.await.unwrap().unwrap();
    for replay in [retry, ask(&bob, "k")] {
        let replay = replay.await.unwrap().unwrap();
        assert_eq!((replay.handle(), replay.token()), (first.handle(), first.token()));
        assert!(!replay.lease_left().is_zero() && replay.lease_left() <= MINUTE);
    }
    until_counts(&ann, "k", (1, 0)).await;
    assert_says(
        &ask(&bob, "other").await.unwrap().unwrap_err(),
        ErrorKind::Invalid,
        "different request",
    );
    bob.release(first.handle()).await.unwrap();
    assert!(ask(&bob, "k").await.unwrap().is_err());
    until_counts(&ann, "k", (0, 0)).await;
}

#[tokio::test]
async fn a_login_is_checked_and_survives_a_restart() {
    let mut fleet = etcd::start(1);
    for words in [
        "user add root:root",
        "user add ann:hunter2/@",
        "role add locks",
        "role grant-permission locks --prefix readwrite tenure/",
        "user grant-role ann locks",
        "user grant-role root root",
        "auth enable",
    ] {
        etcdctl(&fleet, words);
    }
    let address = fleet[0].address.clone();
    let url = |login: &str, rest: &str| format!("etcd://{login}{address}{rest}");
    assert_says(
        &refusal(&url("ann:hunter2@", "")).await,
        ErrorKind::Denied,
        "user name or password",
    );
    assert_says(&refusal(&url("", "")).await, ErrorKind::Denied, "needs a login");
    assert_says(
        &refusal(&url("ann:hunter2%2F%40@", "/else")).await,
        ErrorKind::Denied,
        "readwrite",
    );

    let ann = connect(&url("ann:hunter2%2F%40@", "")).await;
    assert!(!format!("{ann:?}").contains("hunter2"));
    let held = ann.lock("k").await.unwrap();
    let waiter = wait_for_lock(&ann, "k");
    until_counts(&ann, "k", (1, 1)).await;
    fleet[0].kill();
    fleet[0].start();
    drop(held);
    assert!(granted(waiter).await.is_held());
    assert!(ann.status().await.unwrap().quorum);
}

/// Makes `NAME.pem` and `NAME.key`: a certificate for 127.0.0.1 from `issuer`, or else an authority.
fn certify(dir: &Path, name: &str, issuer: Option<&str>) {
    let mut words = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
         -keyout {name}.key -out {name}.pem"
    );
    if let Some(ca) = issuer {
        words += &format!(
            " -CA {ca}.pem -CAkey {ca}.key -addext subjectAltName=IP:127.0.0.1 \
             -addext basicConstraints=CA:FALSE"
        );
    }
    run(Command::new("openssl").current_dir(dir).args(words.split(' ')));
}

#[tokio::test]
async fn tls_checks_the_server_and_presents_a_certificate() {
    let (mut fleet, address) = (Fleet::default(), free_address());
    let dir = fleet.dir().to_owned();
    for (name, issuer) in
        [("ca", None), ("other", None), ("server", Some("ca")), ("ann", Some("ca"))]
    {
        certify(&dir, name, issuer);
    }
    let (clients, peers) = (format!("https://{address}"), format!("http://{}", free_address()));
    let words = format!(
        "--listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers} \
         --initial-advertise-peer-urls {peers} --initial-cluster default={peers} \
         --cert-file server.pem --key-file server.key --client-cert-auth --trusted-ca-file ca.pem"
    );
    let mut server = Command::new("etcd");
    server.current_dir(&dir).args(words.split(' '));
    fleet.add(address.clone(), server).start();
    wait_for("etcd to serve", || fleet[0].log().contains("serving client requests").then_some(()));

    let dir = dir.display();
    let identity = format!("cert={dir}/ann.pem&key={dir}/ann.key");
    let ann = connect(&format!("etcds://{address}?ca={dir}/ca.pem&{identity}")).await;
    assert!(ann.lock("k").await.unwrap().is_held());
    let stranger = refusal(&format!("etcds://{address}?ca={dir}/other.pem&{identity}")).await;
    assert_says(&stranger, ErrorKind::Denied, "TLS with etcd");
    // The server refuses after the handshake, and may hang up before its reason has been read.
    let anonymous = refusal(&format!("etcds://{address}?ca={dir}/ca.pem")).await;
    assert!(anonymous.to_string().contains("cert"), "{anonymous}");
    assert_says(&refusal(&format!("etcd://{address}")).await, ErrorKind::Unavailable, "etcds://");
}
