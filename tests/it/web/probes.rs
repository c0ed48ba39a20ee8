//! `/healthz`, `/readyz` and `tenure ready`.

use std::fs;
use std::process::Command;

use test_servers::Server;

use super::{builder, get, json, stock_up, try_get};
use crate::support::{Cluster, TENURE, cluster, free_address, wait_for};

fn wait_until_it_says(node: &Server, status: u16, words: &str) {
    wait_for(words, || {
        try_get(node, "/readyz").filter(|it| it.status() == status && it.body().contains(words))
    });
}

/// The exit code of `tenure ready`, and all that it printed.
fn ready(arguments: &[&str], listen: &str) -> (i32, String) {
    let mut command = Command::new(TENURE);
    let output =
        command.arg("ready").args(arguments).env("TENURE_LISTEN", listen).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), printed)
}

#[test]
fn a_node_is_alive_throughout_and_ready_only_in_a_quorum() {
    let mut cluster = Cluster::plan(TENURE, 3);
    cluster[0].start();
    assert_eq!(get(&cluster[0], "/healthz").status(), 200);
    wait_until_it_says(&cluster[0], 503, "in no cluster yet");

    cluster[1..].iter_mut().for_each(Server::start);
    cluster.iter().for_each(|node| wait_until_it_says(node, 200, "ready"));

    cluster[1..].iter_mut().for_each(Server::kill);
    wait_until_it_says(&cluster[0], 503, "knows no leader");
    assert_eq!(get(&cluster[0], "/healthz").status(), 200);
}

#[tokio::test]
async fn a_node_that_comes_back_is_not_ready_before_it_can_replace_another() {
    let mut cluster = cluster(3);
    let client = builder(&cluster).connect().await.unwrap();
    let back = (cluster.leader() + 1) % 3;
    cluster[back].kill();
    stock_up(&client, 60).await;

    for is_emptied in [false, true] {
        if is_emptied {
            cluster[back].kill();
            fs::remove_dir_all(cluster.data_dir(back)).unwrap();
        }
        cluster[back].start();
        wait_until_it_says(&cluster[back], 200, "ready");
        let other = (back + 1) % 3;
        cluster[other].kill();
        let last = json(&cluster[back], "/api/key?key=sku-059999");
        assert_eq!(last["kinds"][0]["level"]["available"], 1, "emptied: {is_emptied}");
        // This takes the vote of the node that came back.
        client.lock("after").wait(crate::support::PATIENCE).await.unwrap().release().await.unwrap();
        cluster[other].start();
        wait_until_it_says(&cluster[other], 200, "ready");
    }
}

#[test]
fn the_ready_command_asks_one_node() {
    let mut cluster = Cluster::plan(TENURE, 2);
    let address = cluster[0].address.clone();
    let (code, printed) = ready(&[], &address);
    assert!(code == 69 && printed.contains("does not answer"), "{printed}");

    cluster[0].start();
    get(&cluster[0], "/healthz");
    let (code, printed) = ready(&[&address, "--wait", "200ms"], &free_address());
    assert!(code == 69 && printed.contains("not ready: it is in no cluster yet"), "{printed}");

    cluster[1].start();
    let everywhere = address.replace("127.0.0.1", "0.0.0.0");
    assert_eq!(ready(&["--wait", "1m"], &everywhere), (0, format!("{address} is ready\n")));

    for wrong in ["node-1", "http://127.0.0.1:7420", "127.0.0.1:port"] {
        let (code, printed) = ready(&[wrong, "--wait", "1m"], &address);
        assert!(code == 2 && printed.contains("HOST:PORT"), "{printed}");
    }
}
