//! `deploy/compose.yaml` on a real engine, through a partition, a new address and a lost volume.

use std::fs;
use std::process::Command;

use serde_json::Value;
use test_servers::wait_for;

use crate::docker::{Lab, docker, group};
use crate::{TENURE, agent, attempt, deploy, run};

const NODES: [&str; 3] = ["tenure-1", "tenure-2", "tenure-3"];
/// A command that only waits, for an image that has no `sleep`: nothing listens there.
const IDLE: [&str; 4] = ["ready", "127.0.0.1:7420", "--wait", "10m"];

struct Project(Lab);

impl Project {
    fn compose<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Command {
        let mut command = Command::new("docker-compose");
        command.current_dir(self.0.dir()).args(["--project-name", &self.0.name]).args(arguments);
        // The engine picks the ports.
        command.envs((1..=3).map(|id| (format!("NODE_{id}_PORT"), "")));
        command.env("TENURE_IMAGE", &self.0.name).env("FILES_GROUP", group());
        command
    }

    fn client<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Command {
        self.compose(["run", "--rm", "-T", "client"].into_iter().chain(arguments))
    }

    fn container(&self, service: &str) -> String {
        run(&mut self.compose(["ps", "-q", service]))
    }

    /// Takes a lock from a new client container, and gives its token.
    fn acquire(&self, key: &str) -> u64 {
        let claim = run(&mut self.client(["acquire", key, "--lease", "1h", "-w", "1m", "--json"]));
        serde_json::from_str::<Value>(&claim).unwrap()["token"].as_u64().unwrap()
    }
}

fn inspect(container: &str, field: &str) -> String {
    run(&mut docker(["inspect", "--format", field, container]))
}

fn address(container: &str) -> String {
    inspect(container, "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}")
}

fn wait_until_healthy(container: &str) {
    // Docker's verdict may be a few seconds old.
    run(&mut docker(["exec", container, "tenure", "ready", "--wait", "1m"]));
    let is_healthy = || inspect(container, "{{.State.Health.Status}}") == "healthy";
    wait_for("a container to be healthy", || is_healthy().then_some(()));
}

/// What `tenure ARGUMENTS --json` prints in a node's container, if it succeeds.
fn ask(container: &str, arguments: &[&str]) -> Option<Value> {
    let output = attempt(docker(["exec", container, "tenure", "--json"]).args(arguments));
    output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap())
}

fn leader(container: &str) -> Option<usize> {
    Some(ask(container, &["status"])?["leader"].as_u64()? as usize - 1)
}

#[test]
fn the_cluster_survives_a_partition_a_new_address_and_a_lost_volume() {
    let project = Project(Lab::new());
    let Project(lab) = &project;
    fs::copy(deploy("compose.yaml"), lab.dir().join("compose.yaml")).unwrap();
    lab.init(NODES);
    let share = "chmod -R g+rX tenure-cluster/node-* tenure-cluster/clients";
    run(Command::new("sh").args(["-c", share]).current_dir(lab.dir()));
    run(&mut project.compose(["up", "-d"]));
    let mut nodes = NODES.map(|node| project.container(node));
    nodes.iter().for_each(|node| wait_until_healthy(node));

    assert_eq!(inspect(&nodes[0], "{{.Config.User}}"), "65532:65532");
    let published = run(&mut docker(["port", &nodes[0], "7420"]));
    assert!(published.starts_with("127.0.0.1:"), "{published}");
    run(Command::new(TENURE).args(["ready", "--wait", "1m", &published]));
    let stranger = agent().get(format!("http://{published}/api/cluster")).call().unwrap();
    assert!(stranger.status().is_client_error(), "{stranger:?}");

    let first = project.acquire("first");
    let rival = attempt(&mut project.client(["acquire", "first", "--lease", "1h", "-n"]));
    assert_eq!(rival.status.code(), Some(75), "{rival:?}");
    // This one holds under a session, which it must renew through all that follows.
    let mut hold = project.compose(["run", "-d", "client", "run", "job", "--", "tenure"]);
    let holder = run(hold.args(IDLE));
    let job = wait_for("the job to hold", || {
        ask(&nodes[0], &["show", "job"])?[0]["holders"][0]["token"].as_u64()
    });

    // Cut the leader off, and have another container take its address.
    let old = wait_for("a leader", || leader(&nodes[0]));
    let (network, old_address) = (format!("{}_default", lab.name), address(&nodes[old]));
    run(&mut docker(["network", "disconnect", &network, &nodes[old]]));
    run(docker(["run", "-d", "--no-healthcheck", "--network", &network, &lab.name]).args(IDLE));
    let [emptied, third] = [(old + 1) % 3, (old + 2) % 3];
    wait_for("another leader", || leader(&nodes[third]).filter(|new| *new != old));
    let second = project.acquire("second");
    assert!(second > first);
    wait_for("the old leader to fail its check", || {
        ask(&nodes[old], &["ready"]).is_none().then_some(())
    });

    run(&mut docker(["network", "connect", "--alias", NODES[old], &network, &nodes[old]]));
    assert_ne!(address(&nodes[old]), old_address);
    wait_until_healthy(&nodes[old]);

    run(&mut project.compose(["rm", "--stop", "--force", NODES[emptied]]));
    run(&mut docker(["volume", "rm", &format!("{}_data-{}", lab.name, emptied + 1)]));
    run(&mut project.compose(["up", "-d", "--no-deps", NODES[emptied]]));
    nodes[emptied] = project.container(NODES[emptied]);
    wait_until_healthy(&nodes[emptied]);

    // The majority is now the node that moved and the node that was emptied.
    run(&mut project.compose(["stop", NODES[third]]));
    assert_eq!(inspect(&nodes[third], "{{.State.ExitCode}}"), "0");
    assert!(project.acquire("third") > second);
    for (key, token) in [("first", first), ("second", second), ("job", job)] {
        run(&mut project.client(["check", key, &token.to_string()]));
    }
    assert_eq!(inspect(holder.lines().last().unwrap(), "{{.State.Status}}"), "running");
}
