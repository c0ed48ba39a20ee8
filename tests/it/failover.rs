//! Three real processes, killed while they are in use.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use tenure::{Client, ErrorKind, Fallback};
use tokio::task::{JoinSet, block_in_place};

use crate::support::{Cluster, PATIENCE, cluster, wait_for};

async fn connect(cluster: &Cluster) -> Client {
    Client::builder(cluster.url()).connect_timeout(PATIENCE).connect().await.unwrap()
}

/// Waits until `progress` has moved on by `steps`.
fn advance(progress: &AtomicU64, steps: u64) {
    let goal = progress.load(Ordering::SeqCst) + steps;
    wait_for("the clients to make progress", || {
        (progress.load(Ordering::SeqCst) >= goal).then_some(())
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn twenty_clients_count_in_a_file_while_the_leader_is_killed_five_times() {
    let mut cluster = cluster(3);
    let file = cluster.dir().join("counter");
    fs::write(&file, "0 0").unwrap();
    let (increments, stop) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
    let mut clients = JoinSet::new();
    for _ in 0..20 {
        let (client, file, increments, stop) =
            (connect(&cluster).await, file.clone(), increments.clone(), stop.clone());
        clients.spawn(async move {
            while !stop.load(Ordering::SeqCst) {
                let guard = client.lock("counter").wait_forever().await.unwrap();
                let before = fs::read_to_string(&file).unwrap();
                let (count, last_token) = before.split_once(' ').unwrap();
                assert!(guard.token() > last_token.parse().unwrap());
                // Leaves room for a second holder to read the same count.
                tokio::time::sleep(Duration::from_millis(1)).await;
                fs::write(
                    &file,
                    format!("{} {}", count.parse::<u64>().unwrap() + 1, guard.token()),
                )
                .unwrap();
                increments.fetch_add(1, Ordering::SeqCst);
                guard.release().await.expect("no guard is lost");
            }
        });
    }
    block_in_place(|| {
        for _ in 0..5 {
            advance(&increments, 40);
            let leader = cluster.leader();
            cluster[leader].kill();
            advance(&increments, 40);
            cluster[leader].start();
            cluster.wait_until_whole();
        }
    });
    stop.store(true, Ordering::SeqCst);
    clients.join_all().await;
    let counted = fs::read_to_string(&file).unwrap();
    assert_eq!(counted.split_once(' ').unwrap().0, increments.load(Ordering::SeqCst).to_string());
}

#[tokio::test(flavor = "multi_thread")]
async fn detached_claims_stock_and_limits_survive_sigkill_of_every_node() {
    let mut cluster = cluster(3);
    let client = connect(&cluster).await;
    let claim = client.lock("report").lease(10 * PATIENCE).detached().await.unwrap();
    client.stock().add([("sku", 5)]).await.unwrap();
    client.stock().reserve([("sku", 2)]).id("order").await.unwrap();
    let limits = tenure::SemaphoreLimits { capacity: 7, ..Default::default() };
    client.set_semaphore("exports", limits.clone()).await.unwrap();
    client.close().await;

    cluster.iter_mut().for_each(|node| node.kill());
    cluster.iter_mut().for_each(|node| node.start());
    cluster.leader();
    let client = connect(&cluster).await;
    assert!(client.try_lock("report").await.unwrap().is_none());
    client.release(claim.handle()).await.unwrap();
    assert!(client.lock("report").await.unwrap().token() > claim.token());
    client.stock().confirm("order").await.unwrap();
    assert_eq!(client.stock().get("sku").await.unwrap().available, 3);
    assert_eq!(client.semaphore_info("exports").await.unwrap().limits, Some(limits));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_guards_and_their_waiters_outlast_every_kind_of_leader_change() {
    let mut cluster = cluster(3);
    let (ann, bob) = (connect(&cluster).await, connect(&cluster).await);
    let keys: Vec<_> = (0..1000).map(|number| format!("key-{number}")).collect();
    let guards = try_join_all(keys.iter().map(|key| ann.lock(key).wait(PATIENCE).into_future()))
        .await
        .unwrap();
    let waiters: JoinSet<_> =
        keys.iter().map(|key| bob.lock(key).wait_forever().into_future()).collect();
    block_in_place(|| {
        wait_for("the waiters to queue", || (cluster.status()?["claims"] == 2000).then_some(()))
    });
    // A waiter that had to queue again would come back with a later token than this.
    let latest = ann.lock("latest").await.unwrap().token();

    for fault in ["kill", "terminate", "pause"] {
        let leader = cluster.leader();
        match fault {
            "kill" => cluster[leader].kill(),
            "terminate" => assert!(cluster[leader].terminate().success()),
            _ => cluster[leader].pause(),
        }
        ann.lock(fault).wait(PATIENCE).await.unwrap().release().await.unwrap();
        if fault == "pause" {
            cluster[leader].resume()
        } else {
            cluster[leader].start()
        }
        block_in_place(|| cluster.wait_until_whole());
    }

    try_join_all(guards.into_iter().map(|guard| guard.release())).await.expect("no guard is lost");
    assert!(waiters.join_all().await.into_iter().all(|guard| guard.unwrap().token() < latest));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_node_grants_nothing_and_still_answers_stale_questions() {
    let mut cluster = cluster(3);
    let patient = connect(&cluster).await;
    let claim = patient.lock("held").lease(10 * PATIENCE).detached().await.unwrap();
    let leader = cluster.leader();
    (0..3).filter(|index| *index != leader).for_each(|index| cluster[index].kill());

    let client = Client::builder(cluster.url()).build().unwrap();
    assert_eq!(
        client.lock("new").wait(Duration::from_secs(1)).await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    assert_eq!(
        client.check("held", claim.token()).await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    assert_eq!(client.show("held").stale().await.unwrap()[0].holders[0].token, claim.token());
    assert!(!client.status().await.unwrap().quorum);

    cluster[(leader + 1) % 3].start();
    assert!(client.lock("new").wait(PATIENCE).await.unwrap().is_held());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_process_falls_back_to_one_share_until_the_cluster_is_up() {
    let mut cluster = Cluster::plan(crate::support::TENURE, 1);
    let client = || {
        Client::builder(cluster.url()).fallback(Fallback::Local { replicas: 4 }).build().unwrap()
    };
    let (ann, bob) = (client(), client());
    let degraded = ann.semaphore("s", 4).await.unwrap();
    assert!(degraded.is_degraded() && degraded.token().is_none());
    assert_eq!(
        bob.semaphore("s", 4).wait(Duration::ZERO).await.unwrap_err().kind(),
        ErrorKind::CapacityFull
    );

    drop(degraded);
    cluster[0].start();
    let recovery = async { while bob.semaphore("s", 4).await.unwrap().is_degraded() {} };
    tokio::time::timeout(PATIENCE, recovery).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_buyers_buy_exactly_a_hundred_items_while_the_leader_is_killed() {
    let mut cluster = cluster(3);
    let mut shops = Vec::new();
    for _ in 0..4 {
        shops.push(connect(&cluster).await.stock());
    }
    shops[0].add([("ticket", 100)]).await.unwrap();
    // Whoever else abandons a reservation, this one must come back for all to be sold.
    shops[0].reserve([("ticket", 1)]).expires_in(Duration::from_millis(300)).await.unwrap();
    let sold = Arc::new(AtomicU64::new(0));
    // No buyer but the first few can pay until the leader is dead, so that it dies mid-sale.
    let (killed, until_killed) = tokio::sync::watch::channel(false);
    let mut buyers = JoinSet::new();
    for (buyer, shop) in shops.iter().cycle().take(10_000).cloned().enumerate() {
        let (sold, mut until_killed) = (sold.clone(), until_killed.clone());
        buyers.spawn(async move {
            let (id, pays) = (format!("order-{buyer}"), buyer % 4 != 0);
            let hold = if pays { PATIENCE } else { Duration::from_millis(300) };
            while let Err(error) = shop.reserve([("ticket", 1)]).id(&id).expires_in(hold).await {
                match error.shortage() {
                    Some(shortage) if shortage.level.reserved == 0 => return,
                    Some(_) => {
                        tokio::time::sleep(Duration::from_millis(500 + buyer as u64 % 500)).await
                    }
                    None if error.kind() == ErrorKind::Expired && !pays => return,
                    None => assert!(error.is_retryable(), "{error}"),
                }
            }
            if !pays {
                return;
            }
            if sold.load(Ordering::SeqCst) >= 1 || buyer % 3 == 0 {
                until_killed.wait_for(|killed| *killed).await.unwrap();
            }
            shop.confirm(&id).await.unwrap();
            sold.fetch_add(1, Ordering::SeqCst);
        });
    }
    block_in_place(|| {
        wait_for("the first sale", || (sold.load(Ordering::SeqCst) > 0).then_some(()));
        let leader = cluster.leader();
        assert!(sold.load(Ordering::SeqCst) < 100);
        cluster[leader].kill();
    });
    killed.send_replace(true);
    buyers.join_all().await;

    assert_eq!(sold.load(Ordering::SeqCst), 100);
    let left = shops[0].get("ticket").await.unwrap();
    assert_eq!((left.available, left.reserved), (0, 0));
}
