//! What only the ZooKeeper provider does, against real ZooKeeper and Curator.

use std::process::Command;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use tenure::{Client, ErrorKind};
use test_servers::{Fleet, PATIENCE, zookeeper};

use crate::stores::*;

/// Runs one of the programs in `java/` from its source.
fn java(program: &str) -> Command {
    let mut java = zookeeper::java(&["zookeeper", "curator-recipes"]);
    java.arg(format!("{}/tests/it/java/{program}.java", env!("CARGO_MANIFEST_DIR")));
    java
}

/// Curator's locks on `/app/jobs/k`, and a client for the same.
async fn beside_curator(fleet: &Fleet, compat: &str) -> (Tool, Client) {
    let curator =
        Tool::start(java("CuratorLocks").args([fleet[0].address.as_str(), "/app/jobs/k"]));
    (curator, connect(&format!("{}/app?compat={compat}", fleet.url_with("zookeeper"))).await)
}

#[tokio::test]
async fn a_path_that_names_no_znode_is_refused() {
    assert_says(&refusal("zookeeper://127.0.0.1/a//b").await, ErrorKind::Invalid, "path");
}

/// A server takes such a create only in a race between two dead connections, which cannot be staged
/// from outside. So another session makes the entry that it would have made.
#[tokio::test(flavor = "multi_thread")]
async fn an_entry_that_arrives_after_its_join_was_given_up_is_deleted() {
    let store = Store::start(ZOOKEEPER, 1);
    let address = &store.fleet[0].address;
    let (ann, _, [late, direct]) = store.with_two_ways(LONG_TTL / 2).await;
    late.silence();
    direct.heal();
    let guard = ann.lock("late").wait(PATIENCE).await.unwrap();

    let nodes = zookeeper::dump(address);
    let own = nodes.split_whitespace().find(|path| path.contains("/late/_c_")).unwrap();
    // `_c_`, three groups for the session, the attempt, the claim, the marker and the sequence.
    let mut parts: Vec<_> = own.split('-').collect();
    assert_ne!(std::mem::replace(&mut parts[3], "0000"), "0000");
    parts[6] = "";
    let mut maker = Tool::start(java("LateEntry").args([address, &parts.join("-")]));
    assert!(maker.hear().starts_with(&parts.join("-")));

    until_counts(&ann, "late", (1, 0)).await;
    assert_eq!(maker.ask("is the session alive?"), "true");
    assert!(ann.check("late", guard.token()).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn tenure_and_curators_mutex_exclude_each_other() {
    let fleet = zookeeper::start(1);
    let (mut curator, ann) = beside_curator(&fleet, "curator").await;

    assert_eq!(curator.ask("acquire mutex"), "true");
    assert!(ann.try_lock("jobs/k").await.unwrap().is_none());
    assert!(ann.lock("/jobs/k").shared().wait(Duration::ZERO).await.is_err());
    let _above = ann.lock("jobs").await.unwrap();
    let listed: Vec<_> = ann.list("").map_ok(|it| it.key.to_string()).try_collect().await.unwrap();
    assert_eq!(listed, ["jobs", "jobs/k"]);
    let waiter = wait_for_lock(&ann, "/jobs/k");
    until_counts(&ann, "jobs/k", (1, 1)).await;
    curator.ask("release mutex");
    let guard = granted(waiter).await;

    assert_eq!(curator.ask("try mutex"), "false");
    curator.tell("acquire mutex");
    until_counts(&ann, "jobs/k", (1, 1)).await;
    guard.release().await.unwrap();
    assert_eq!(curator.hear(), "true");
    assert_says(&ann.lock("jobs//k").await.unwrap_err(), ErrorKind::Invalid, "ZooKeeper path");
}

#[tokio::test]
async fn two_spellings_of_one_path_are_one_lock() {
    let fleet = zookeeper::start(1);
    let ann = connect(&(fleet.url_with("zookeeper") + "?compat=curator")).await;
    assert_says(&ann.lock_all(["k", "/k"]).await.unwrap_err(), ErrorKind::Invalid, "slash");
    let take = async |key| {
        let guard = ann.lock(key).wait(PATIENCE).await.unwrap();
        guard.token()
    };
    for _ in 0..10 {
        let (one, other) = tokio::join!(take("k"), take("/k"));
        assert_ne!(one, other);
    }
    until_counts(&ann, "k", (0, 0)).await;
}

#[tokio::test]
async fn a_refused_key_fails_no_claim_that_shared_its_write() {
    let fleet = zookeeper::start(1);
    let url = |login| format!("zookeeper://{login}{}?compat=curator", fleet[0].address);
    let (ann, bob) = (connect(&url("")).await, connect(&url("bob:secret@")).await);
    let _private = bob.lock("k50").await.unwrap();
    let lock = |number| ann.lock(format!("k{number}")).wait(PATIENCE).into_future();
    let mut outcomes = join_all((0..100).map(lock)).await;
    assert_eq!(outcomes.remove(50).unwrap_err().kind(), ErrorKind::Denied);
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn tenure_and_curators_read_write_lock_share_and_exclude_alike() {
    let fleet = zookeeper::start(1);
    let (mut curator, ann) = beside_curator(&fleet, "curator-rw").await;
    let may_read = async || match ann.lock("jobs/k").shared().wait(Duration::ZERO).await {
        Ok(guard) => guard.release().await.is_ok(),
        Err(_) => false,
    };

    let writer = ann.lock("jobs/k").await.unwrap();
    assert_eq!([curator.ask("try read"), curator.ask("try write")], ["false", "false"]);
    writer.release().await.unwrap();
    let reader = ann.lock("jobs/k").shared().await.unwrap();
    assert_eq!([curator.ask("try write"), curator.ask("try read")], ["false", "true"]);
    reader.release().await.unwrap();
    assert!(may_read().await && ann.try_lock("jobs/k").await.unwrap().is_none());
    curator.ask("release read");
    assert_eq!(curator.ask("acquire write"), "true");
    assert!(!may_read().await);
    let waiter = wait_for_lock(&ann, "jobs/k");
    until_counts(&ann, "jobs/k", (1, 1)).await;
    curator.ask("release write");
    assert!(granted(waiter).await.is_held());
}

#[tokio::test]
async fn order_is_right_past_the_end_of_the_sequence_numbers() {
    let mut fleet = zookeeper::start(1);
    fleet[0].kill();
    let data = fleet.dir().join("zookeeper-1");
    std::fs::remove_dir_all(data.join("version-2")).unwrap();
    assert!(java("WornSequence").arg(&data).arg("/worn").status().unwrap().success());
    fleet[0].start();
    zookeeper::leader(&fleet);

    // A later session's names sort later, so the first in the queue has the last name.
    let url = fleet.url_with("zookeeper") + "?compat=curator";
    let mut clients = Vec::new();
    for _ in 0..5 {
        clients.insert(0, connect(&url).await);
    }
    let mut guard = clients[0].lock("worn").await.unwrap();
    let mut waiters = Vec::new();
    for (client, waiting) in clients[1..].iter().zip(1..) {
        waiters.push(wait_for_lock(client, "worn"));
        until_counts(&clients[0], "worn", (1, waiting)).await;
    }
    let names = zookeeper::dump(&fleet[0].address);
    assert!(
        names.matches("lock-2147483647").count() + names.matches("lock--").count() >= 3,
        "{names}"
    );
    while !waiters.is_empty() {
        assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
        let token = guard.token();
        guard.release().await.unwrap();
        guard = granted(waiters.remove(0)).await;
        assert!(guard.token() > token);
    }
}

#[tokio::test]
async fn a_guard_goes_by_the_timeout_that_the_server_granted() {
    let fleet = zookeeper::start(1);
    let builder = Client::builder(fleet.url_with("zookeeper")).ttl(Duration::from_secs(300));
    let guard = builder.connect().await.unwrap().lock("k").await.unwrap();
    // Twenty ticks is the most that a server grants by default.
    assert!(guard.is_held() && guard.time_left() <= Duration::from_secs(40));
}

#[tokio::test]
async fn a_login_keeps_others_out_of_its_chroot_and_base_path() {
    let fleet = zookeeper::start(1);
    let url =
        |login: &str| format!("zookeeper://{login}{}/apps/shop?base_path=own", fleet[0].address);
    let ann = connect(&url("ann:hunter2%2F@")).await;
    let _guard = ann.lock("a/b").await.unwrap();
    let _permit = ann.semaphore("gpu", 1).await.unwrap();
    let nodes = zookeeper::dump(&fleet[0].address);
    assert!(nodes.contains("/apps/shop/own/locks/a%2Fb/_c_"), "{nodes}");
    for login in ["ann:hunter2@", ""] {
        assert_says(&refusal(&url(login)).await, ErrorKind::Denied, "user and password");
    }
    assert!(connect(&url("ann:hunter2%2F@")).await.try_lock("a/b").await.unwrap().is_none());
}
