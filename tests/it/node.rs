//! Embedded nodes: forming, restarting, catching up, rejoining, and the faults of a disk.

mod faulty;
mod nodes;

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tenure::storage::{DataDir, Storage};
use tenure::{ErrorKind, Node, NodeConfig};

use self::nodes::{HOUR, Nodes, eventually, failure, hold, refusal};
use crate::support::{PATIENCE, free_address};

#[tokio::test]
async fn a_cluster_forms_in_any_order_but_only_with_every_peer() {
    let mut nodes = Nodes::plan(3);
    nodes.start([3, 1]).await;
    let status = nodes.client().status().await.unwrap();
    assert_eq!((status.quorum, &*status.cluster, status.members.len()), (false, "", 3));

    nodes.start([2]).await;
    for node in nodes.running.values() {
        node.ready().await.unwrap();
    }
    let guard = nodes.running[&1].client().lock("key").wait(PATIENCE).await.unwrap();
    for id in [2, 3] {
        assert!(nodes.running[&id].client().try_lock("key").await.unwrap().is_none());
    }
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_rolling_restart_costs_no_guard_and_the_leader_hands_over() {
    let mut nodes = Nodes::plan(3);
    nodes.start(1..=3).await;
    let client = nodes.client();
    let guard = client.lock("key").wait(PATIENCE).await.unwrap();
    let mut hand_overs = 0;
    for _ in 0..3 {
        let before = nodes.settled().await;
        let leader = before.leader.unwrap();
        nodes.stop([leader]).await;

        // Only a hand-over lets the old leader see a later term before it stops.
        let disk = DataDir::new(nodes.dir(leader));
        disk.open(leader).unwrap();
        hand_overs += u32::from(disk.log_state().unwrap().vote.unwrap().term > before.term);
        disk.close();

        nodes.start([leader]).await;
    }
    // On a stalled machine a leader may give up on one.
    assert!(hand_overs > 0);
    assert!(guard.is_held() && client.check("key", guard.token()).await.unwrap());
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_restarted_leader_does_not_resume_its_term() {
    let mut nodes = Nodes::plan(1);
    nodes.start([1]).await;
    let before = nodes.settled().await;
    nodes.stop([1]).await;
    nodes.start([1]).await;
    let after = nodes.settled().await;
    assert!(after.term > before.term && after.cluster == before.cluster);
}

#[tokio::test]
async fn claims_survive_a_restart_of_every_node_from_checkpoints_and_on_new_ports() {
    let mut nodes = Nodes::plan(3).with_checkpoints();
    nodes.start(1..=3).await;
    let early = hold(&nodes.client(), "early").await;
    nodes.outrun_log(1).await;
    let late = hold(&nodes.client(), "late").await;
    nodes.stop(1..=3).await;

    nodes.template.peers.values_mut().for_each(|address| *address = free_address());
    nodes.start(1..=3).await;
    let client = nodes.client();
    assert!(
        client.check("early", early).await.unwrap() && client.check("late", late).await.unwrap()
    );
    assert!(hold(&client, "next").await > late);
}

#[tokio::test]
async fn a_node_that_the_log_has_left_behind_catches_up_from_a_checkpoint() {
    let mut nodes = Nodes::plan(3).with_checkpoints();
    nodes.start(1..=3).await;
    nodes.settled().await;
    nodes.stop([3]).await;
    let first_file = |id| nodes.dir(id).join(format!("log/{:020}.wal", 0));
    assert!(first_file(3).exists());
    // Enough for the checkpoint to travel in several parts.
    let (client, padding) = (nodes.client(), "x".repeat(1000));
    for claim in 0..2 {
        let keys = (0..1000).map(|key| format!("{claim}/{key}/{padding}"));
        _ = client.lock_all(keys).wait(PATIENCE).lease(HOUR).detached().await.unwrap();
    }
    let leader = nodes.settled().await.leader.unwrap();
    let purged = nodes.checkpoints(leader).pop().unwrap_or(0);
    eventually("the log to be purged", async || {
        let keys = (0..1000).map(|key| format!("churn/{key}/{padding}"));
        client.lock_all(keys).wait(PATIENCE).await.unwrap().release().await.unwrap();
        (!first_file(leader).exists() && nodes.checkpoints(leader).first() > Some(&purged))
            .then_some(())
    })
    .await;

    nodes.start([3]).await;
    nodes.has_applied(3, &format!("1/999/{padding}")).await;
    nodes.stop([3]).await;
    nodes.start([3]).await;
    nodes.has_applied(3, &format!("0/0/{padding}")).await;
}

#[tokio::test]
async fn each_node_in_turn_can_be_emptied_and_replaces_its_old_self() {
    let mut nodes = Nodes::plan(3).with_checkpoints();
    nodes.start(1..=3).await;
    let client = nodes.client();
    let guard = client.lock("key").wait(PATIENCE).await.unwrap();
    nodes.outrun_log(1).await;
    let cluster = nodes.settled().await.cluster;
    for id in 1..=3 {
        nodes.empty(id).await;
        nodes.start([id]).await;
        nodes.has_applied(id, "key").await;
        let status = eventually("the old self to go", async || {
            Some(nodes.settled().await).filter(|status| status.members.len() == 3)
        });
        assert_eq!(status.await.cluster, cluster);
    }
    assert!(client.check("key", guard.token()).await.unwrap());
}

#[tokio::test]
async fn an_empty_directory_never_votes() {
    let mut nodes = Nodes::plan(3);
    nodes.start(1..=3).await;
    nodes.settled().await;
    nodes.stop([3]).await;
    let token = hold(&nodes.client(), "key").await;
    // Now only node 2 has the claim, and with a vote from node 1, node 3 would lead without it.
    nodes.stop([2]).await;
    nodes.empty(1).await;
    nodes.start([1, 3]).await;
    let client = nodes.client();
    let error = client.lock("key").wait(Duration::from_secs(2)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);

    nodes.start([2]).await;
    nodes.has_applied(1, "key").await;
    assert!(client.check("key", token).await.unwrap());
}

#[tokio::test]
async fn a_damaged_checkpoint_is_passed_over_until_none_is_left() {
    let mut nodes = Nodes::plan(1).with_checkpoints();
    nodes.start([1]).await;
    hold(&nodes.client(), "early").await;
    nodes.outrun_log(1).await;
    let late = hold(&nodes.client(), "late").await;
    nodes.stop([1]).await;

    nodes.template.checkpoint_bytes = u64::MAX;
    let [previous, newest] = nodes.checkpoints(1)[..] else { panic!("two generations are kept") };
    nodes.damage_checkpoint(1, newest);
    nodes.start([1]).await;
    nodes.has_applied(1, "early").await;
    assert!(nodes.client().check("late", late).await.unwrap());
    nodes.stop([1]).await;

    nodes.damage_checkpoint(1, previous);
    assert!(refusal(nodes.config(1)).await.contains("damaged or missing; if the other nodes"));
}

#[tokio::test]
async fn a_replica_that_diverges_stops_and_stays_out_until_it_is_emptied() {
    let mut nodes = Nodes::plan(3);
    nodes.template.digest_interval = Duration::from_millis(100);
    nodes.start([1, 2]).await;
    nodes.start_faulty(3).await;
    nodes.settled().await;
    let token = hold(&nodes.client(), "canary").await;

    assert!(failure(&nodes.running[&3]).await.contains("diverged"));
    assert!(refusal(nodes.config(3)).await.contains("diverged"));
    assert!(nodes.client().check("canary", token).await.unwrap());

    fs::remove_dir_all(nodes.dir(3)).unwrap();
    nodes.start([3]).await;
    nodes.has_applied(3, "canary").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_leader_whose_disk_fills_steps_aside_and_returns_when_there_is_room() {
    let mut nodes = Nodes::plan(3).with_checkpoints();
    let mut disks = BTreeMap::new();
    for id in 1..=3 {
        disks.insert(id, nodes.start_faulty(id).await);
    }
    let client = nodes.client();
    let guard = client.lock("before").wait(PATIENCE).await.unwrap();
    let leader = nodes.settled().await.leader.unwrap();

    disks[&leader].is_full.store(true, SeqCst);
    hold(&client, "meanwhile").await;
    let is_waiting = async || (disks[&leader].disappointments.load(SeqCst) > 0).then_some(());
    eventually("the node to wait for room", is_waiting).await;
    assert_ne!(client.status().await.unwrap().leader, Some(leader));

    disks[&leader].is_full.store(false, SeqCst);
    nodes.has_applied(leader, "meanwhile").await;
    nodes.has_applied(leader, "before").await;
    guard.release().await.unwrap();
    nodes.stop(1..=3).await;
}

#[tokio::test]
async fn a_failed_disk_stops_the_node_and_frees_its_port_and_directory() {
    let mut nodes = Nodes::plan(1);
    let disk = nodes.start_faulty(1).await;
    let client = nodes.running[&1].client();
    let token = hold(&client, "before").await;
    disk.is_broken.store(true, SeqCst);
    client.lock("after").wait(Duration::from_millis(200)).await.unwrap_err();
    assert_eq!(failure(&nodes.running[&1]).await, "node 1 has stopped: the disk is on fire");

    nodes.start([1]).await;
    assert!(nodes.client().check("before", token).await.unwrap());
}

#[tokio::test]
async fn a_directory_from_another_cluster_is_refused() {
    let (mut ours, mut theirs, mut single) = (Nodes::plan(3), Nodes::plan(3), Nodes::plan(1));
    for nodes in [&mut ours, &mut theirs, &mut single] {
        nodes.start(nodes.template.peers.clone().into_keys()).await;
        nodes.settled().await;
        nodes.stop([1]).await;
    }
    for dir in [single.dir(1), theirs.dir(1)] {
        let stranger = Node::start(NodeConfig { dir, ..ours.config(1) }).await.unwrap();
        stranger.ready().await.expect_err("it should never serve");
        assert!(failure(&stranger).await.contains("but its peers are in"));
    }
}

#[tokio::test]
async fn a_bad_configuration_is_refused_and_changes_nothing() {
    let mut nodes = Nodes::plan(3);
    nodes.start([1]).await;
    let (taken, good) = (nodes.config(1), nodes.config(2));
    let listen = |listen: &str| NodeConfig { listen: listen.into(), ..good.clone() };
    let peer = |id, address: &str| {
        let mut config = good.clone();
        config.peers.insert(id, address.into());
        config
    };
    for (config, complaint) in [
        (listen(&taken.listen), "is already in use"),
        (listen("0.0.0.0:7420"), "pass --insecure"),
        (listen("7420"), "write it as HOST:PORT"),
        (listen("127.0.0.1:0"), "port 0"),
        (peer(3, "no port"), "write it as HOST:PORT"),
        (peer(3, &taken.listen), "nodes 1 and 3 share"),
        (NodeConfig { id: 4, ..good.clone() }, "has no node 4"),
        (NodeConfig { dir: taken.dir.clone(), ..good.clone() }, "in use by another node"),
        (NodeConfig { digest_interval: Duration::ZERO, ..good.clone() }, "digest interval"),
    ] {
        let error = refusal(config).await;
        assert!(error.starts_with("cannot start node") && error.contains(complaint), "{error}");
    }
    assert!(!good.dir.exists());
}
