//! ZooKeeper, with its default, durable settings.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use crate::{Fleet, free_ports, wait_for};

/// Starts an ensemble of `size`, and waits for all of it to serve.
pub fn start(size: usize) -> Fleet {
    start_with(size, "")
}

/// The same, with a tick of 500 ms, so that it grants sessions from a second to a minute.
pub fn start_quick(size: usize) -> Fleet {
    start_with(size, "tickTime=500\ninitLimit=40\nsyncLimit=20\nmaxSessionTimeout=60000\n")
}

/// Starts an ensemble with more lines for `zoo.cfg`, which override the defaults.
fn start_with(size: usize, settings: &str) -> Fleet {
    let mut fleet = Fleet::default();
    let member = |id| format!("server.{id}=127.0.0.1:{}:{}\n", free_ports(1), free_ports(1));
    let members: String = if size > 1 { (1..=size).map(member).collect() } else { String::new() };
    for id in 1..=size {
        let (dir, port) = (fleet.dir().join(format!("zookeeper-{id}")), free_ports(1));
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("myid"), id.to_string()).unwrap();
        let config = format!(
            "tickTime=2000\ninitLimit=10\nsyncLimit=5\ndataDir={}\n\
             clientPortAddress=127.0.0.1\nclientPort={port}\nmaxClientCnxns=0\n\
             admin.enableServer=false\n4lw.commands.whitelist=*\n{members}{settings}",
            dir.display()
        );
        fs::write(dir.join("zoo.cfg"), config).unwrap();
        let mut server = java(&["zookeeper"]);
        server.arg("org.apache.zookeeper.server.quorum.QuorumPeerMain").arg(dir.join("zoo.cfg"));
        fleet.add(format!("127.0.0.1:{port}"), server).start();
    }
    for server in fleet.iter() {
        wait_for("ZooKeeper to serve", || mode(&server.address));
    }
    fleet
}

/// `java`, with these of Debian's libraries on its class path.
pub fn java(libraries: &[&str]) -> Command {
    let jars = libraries.iter().chain(&["slf4j-simple"]);
    let jars: Vec<_> = jars.map(|name| format!("/usr/share/java/{name}.jar")).collect();
    let mut java = Command::new("java");
    java.args(["-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", &jars.join(":")]);
    java
}

/// Waits for a leader, and returns its index.
pub fn leader(fleet: &Fleet) -> usize {
    let leads = |address: &str| matches!(mode(address).as_deref(), Some("leader" | "standalone"));
    wait_for("ZooKeeper to have a leader", || fleet.iter().position(|node| leads(&node.address)))
}

/// A server's answer to a four-letter command, if it gives one.
pub fn ask(address: &str, command: &str) -> Option<String> {
    let mut socket = TcpStream::connect(address).ok()?;
    socket.set_read_timeout(Some(Duration::from_secs(1))).ok()?;
    socket.write_all(command.as_bytes()).ok()?;
    let mut answer = String::new();
    socket.read_to_string(&mut answer).ok().map(|_| answer)
}

/// A server's list of sessions and their znodes.
pub fn dump(address: &str) -> String {
    wait_for("ZooKeeper to answer", || ask(address, "dump"))
}

/// A server's role, once it is serving.
fn mode(address: &str) -> Option<String> {
    Some(ask(address, "srvr")?.lines().find_map(|line| line.strip_prefix("Mode: "))?.to_owned())
}
