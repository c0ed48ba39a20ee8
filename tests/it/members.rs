//! Changing the members of a cluster of real processes, and restarting them, while it is in use.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tenure::{Client, Guard};
use tokio::task::{JoinSet, block_in_place};

use crate::cli_shell::Shell;
use crate::support::{Cluster, PATIENCE, TENURE, free_address, wait_for};

/// Adds a process that runs `tenure serve` on a new address, which it returns.
pub fn serve(cluster: &mut Cluster, dir: &str, args: &str) -> String {
    let (address, mut command) = (free_address(), Command::new(TENURE));
    command.args(["serve", "--listen", &address]).args(args.split_whitespace());
    command.arg("--dir").arg(cluster.dir().join(dir));
    let node = cluster.add(address.clone(), command);
    node.start();
    wait_for("the node to listen", || node.log().contains("listens on").then_some(()));
    address
}

/// Workers with default settings, none of whose calls may fail, and a guard that must last.
struct Load {
    workers: JoinSet<()>,
    cycles: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    witness: Guard,
    client: Client,
}

impl Load {
    async fn start(url: String) -> Self {
        let client = Client::connect(url).await.unwrap();
        let (cycles, stop) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
        let last_token = Arc::new(AtomicU64::new(0));
        let work = |_| {
            let (client, cycles, stop) = (client.clone(), cycles.clone(), stop.clone());
            let last_token = last_token.clone();
            async move {
                while !stop.load(SeqCst) {
                    let guard = client.lock("hot").wait(PATIENCE).await.unwrap();
                    assert!(last_token.swap(guard.token(), SeqCst) < guard.token());
                    guard.release().await.unwrap();
                    client.stock().add([("cycles", 1)]).await.unwrap();
                    cycles.fetch_add(1, SeqCst);
                }
            }
        };
        let workers = (0..8).map(work).collect();
        Self { workers, cycles, stop, witness: client.lock("witness").await.unwrap(), client }
    }

    fn advance(&self) {
        let goal = self.cycles.load(SeqCst) + 20;
        wait_for("progress", || (self.cycles.load(SeqCst) >= goal).then_some(()));
    }

    async fn finish(self) {
        self.stop.store(true, SeqCst);
        self.workers.join_all().await;
        let counted = self.client.stock().get("cycles").await.unwrap().available;
        assert_eq!(counted, self.cycles.load(SeqCst));
        self.witness.release().await.expect("the guard has lasted");
    }
}

fn voters(shell: &Shell) -> Vec<u64> {
    let status = shell.json("tenure status --json");
    let members = status["members"].as_array().unwrap();
    assert!(members.iter().all(|member| member["voter"] == true), "{status}");
    members.iter().map(|member| member["id"].as_u64().unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_loses_no_guard_and_fails_no_call() {
    let mut cluster = crate::support::cluster(3);
    let load = Load::start(cluster.url()).await;
    block_in_place(|| {
        for node in [0, 1, 2, 0, 1, 2] {
            assert!(cluster[node].terminate().success());
            load.advance();
            cluster[node].start();
            cluster.wait_until_whole();
        }
    });
    load.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn members_are_added_removed_and_made_to_lead_under_load() {
    let mut shell = Shell::with_cluster(3);
    let load = Load::start(shell.cluster.as_ref().unwrap().url()).await;
    block_in_place(|| {
        let address = serve(shell.cluster.as_mut().unwrap(), "4", "--id 4 --join");
        let by_name = address.replace("127.0.0.1", "localhost");
        for _ in 0..2 {
            shell.ok(&format!("tenure member add 4 {by_name}"));
            assert_eq!(voters(&shell), [1, 2, 3, 4]);
        }
        for id in [4, 2] {
            let node = &shell.cluster.as_ref().unwrap()[id - 1];
            let terms = || node.log().matches(&format!("node {id} leads")).count();
            let (before, led) = (terms(), shell.json("tenure status --json")["leader"] == id);
            shell.ok(&format!("tenure member lead {id}"));
            // Not by the status: on a busy machine another election may follow.
            wait_for("it to lead", || (led || terms() > before).then_some(()));
            load.advance();
        }
        shell.ok("tenure member lead 2 && tenure member remove 2");
        assert_eq!(voters(&shell), [1, 3, 4]);
        load.advance();

        // The newcomer now makes the majority.
        let cluster = shell.cluster.as_mut().unwrap();
        cluster[1].kill();
        cluster[0].kill();
        load.advance();
    });
    load.finish().await;
}

#[test]
fn a_change_that_would_do_harm_is_refused_and_changes_nothing() {
    let mut shell = Shell::with_cluster(3);
    let cluster = shell.cluster.as_mut().unwrap();
    let (taken, nobody) = (cluster[0].address.clone(), free_address());
    let (joiner, loner) = (serve(cluster, "4", "--id 4 --join"), serve(cluster, "5", "--id 5"));
    wait_for("it to found", || cluster[4].log().contains("node 5 leads").then_some(()));
    for (change, cause) in [
        (format!("add 4 {nobody}"), "no node answers"),
        (format!("add 6 {joiner}"), "has the id 4"),
        (format!("add 5 {loner}"), "is in another cluster"),
        (format!("add 4 {taken}"), "the address of node 1"),
        (format!("add 1 {joiner}"), "a member already"),
        ("add 4 nowhere".into(), "HOST:PORT"),
        ("remove 9".into(), "not a member"),
        ("lead 9".into(), "not a member"),
    ] {
        shell.fails(&format!("tenure member {change}"), 2, cause);
    }

    shell.ok("tenure member lead 1");
    shell.cluster.as_mut().unwrap()[2].kill();
    shell.fails("tenure member lead 3", 2, "does not answer");
    shell.fails("tenure member remove 2", 2, "no majority");
    shell.fails("tenure member remove 1", 2, "no majority");
    assert_eq!(voters(&shell), [1, 2, 3]);
    shell.ok("tenure member remove 3 && tenure member remove 2");
    shell.fails("tenure member remove 1", 2, "the only voter");
    shell.ok("tenure run key -- true");
    Shell::offline().fails("tenure member lead 1", 2, "only a Tenure cluster");
}

#[test]
fn a_node_that_would_found_a_second_cluster_neither_grows_nor_restarts_with_peers() {
    let mut shell = Shell::with_cluster(1);
    let joiner = serve(shell.cluster.as_mut().unwrap(), "2", "--id 2 --join");
    let add = format!("tenure member add 2 {joiner}");
    shell.fails(&add, 2, "restart it with --join");

    let cluster = shell.cluster.as_mut().unwrap();
    cluster[0].terminate();
    let advertised = cluster[0].address.replace("127.0.0.1", "localhost");
    cluster[0].command.args(["--join", "--advertise", &advertised]);
    cluster[0].start();
    cluster.leader();
    shell.ok(&add);
    assert_eq!(voters(&shell), [1, 2]);
    shell.ok("tenure member lead 2");
    assert_eq!(shell.json("tenure status --json")["members"][0]["address"], advertised);

    let cluster = shell.cluster.as_mut().unwrap();
    cluster[1].terminate();
    let dir = cluster.dir().join("2");
    let alone = format!("tenure serve --id 2 --listen {joiner} --dir {}", dir.display());
    shell.fails(&alone, 2, "pass --peers or --join");
}

#[test]
fn emptied_founders_found_no_second_cluster_beside_a_later_member() {
    let mut shell = Shell::with_cluster(2);
    let joiner = serve(shell.cluster.as_mut().unwrap(), "3", "--id 3 --join");
    shell.ok(&format!("tenure member add 3 {joiner} && tenure member lead 3"));
    let cluster = shell.cluster.as_mut().unwrap();
    for founder in 0..2 {
        cluster[founder].kill();
    }
    for founder in 0..2 {
        std::fs::remove_dir_all(cluster.data_dir(founder)).unwrap();
        cluster[founder].start();
    }
    wait_for("it to say why", || cluster[0].log().contains("has called on it").then_some(()));
    assert_eq!(cluster.status(), None);
}
