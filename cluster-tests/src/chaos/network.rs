//! A network namespace for each host, all routed through the sandbox's own, where nftables drops
//! packets between them. The conductor sits at that hub, so it can always reach every node.

use std::fmt::{self, Display, Formatter, Write};
use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use super::Options;
use super::sandbox::call;

/// A machine of the run, by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    Node(usize),
    Client(usize),
}

impl Host {
    pub fn all(options: &Options) -> Vec<Self> {
        let clients = (0..options.clients.into()).map(Self::Client);
        (0..options.nodes.into()).map(Self::Node).chain(clients).collect()
    }

    pub fn is_node(self) -> bool {
        matches!(self, Self::Node(_))
    }

    /// Fit for a file, a link or a namespace.
    pub fn name(self) -> String {
        self.to_string().replace(' ', "-")
    }

    /// A node's `--id`.
    pub fn id(self) -> String {
        let (Self::Node(index) | Self::Client(index)) = self;
        (index + 1).to_string()
    }

    fn subnet(self) -> String {
        match self {
            Self::Node(index) => format!("10.1.{}", index + 1),
            Self::Client(index) => format!("10.2.{index}"),
        }
    }

    fn ip(self) -> String {
        format!("{}.2", self.subnet())
    }

    /// Where a node listens.
    pub fn address(self) -> String {
        format!("{}:7420", self.ip())
    }

    /// A command that becomes the program named by its next argument, on this host.
    pub fn enter(self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--net=/run/netns/{}", self.name()));
        nsenter
    }
}

impl Display for Host {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(index) => write!(f, "node {}", index + 1),
            Self::Client(index) => write!(f, "client {index}"),
        }
    }
}

/// The URL that names every node.
pub fn url(options: &Options) -> String {
    let addresses: Vec<_> = (0..options.nodes.into()).map(|n| Host::Node(n).address()).collect();
    format!("tenure://{}", addresses.join(","))
}

pub fn build(hosts: &[Host]) -> Result<()> {
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    for host in hosts {
        let (name, subnet) = (host.name(), host.subnet());
        let hub_side = format!(
            "netns add {name}
             link add name {name} type veth peer name eth0 netns {name}
             address add {subnet}.1/24 dev {name}
             link set dev {name} up\n"
        );
        call(Command::new("ip").args(["-batch", "-"]), &hub_side)?;
        let host_side = format!(
            "link set dev lo up
             address add {subnet}.2/24 dev eth0
             link set dev eth0 up
             route add default via {subnet}.1\n"
        );
        call(host.enter().args(["ip", "-batch", "-"]), &host_side)?;
    }
    nft("add table ip chaos
         add counter ip chaos dropped
         add chain ip chaos cuts { type filter hook forward priority 0; }\n")
    .map(drop)
}

/// How many packets the hub has dropped so far.
pub fn packets_dropped() -> Result<u64> {
    let listing = nft("list counter ip chaos dropped\n")?;
    let count = listing.split_whitespace().skip_while(|word| *word != "packets").nth(1);
    count.and_then(|count| count.parse().ok()).context("nft did not list its counter")
}

fn nft(script: &str) -> Result<String> {
    call(Command::new("nft").args(["-f", "-"]), script)
}

/// The packets that the hub drops. Nobody is told of a drop.
#[derive(Default)]
pub struct Cuts {
    rules: String,
}

impl Cuts {
    /// Drops what any of `from` sends to any of `to`.
    pub fn one_way(self, from: &[Host], to: &[Host]) -> Self {
        let [from, to] = [from, to]
            .map(|hosts| hosts.iter().map(|host| host.ip()).collect::<Vec<_>>().join(", "));
        self.dropping(format_args!("ip saddr {{ {from} }} ip daddr {{ {to} }}"))
    }

    /// Drops all that passes between the two sides.
    pub fn between(one: &[Host], other: &[Host]) -> Self {
        Self::default().one_way(one, other).one_way(other, one)
    }

    /// Drops `percent` of all packets.
    pub fn loss(percent: u8) -> Self {
        Self::default().dropping(format_args!("numgen random mod 100 < {percent}"))
    }

    /// Replaces the cuts in force with these, in one step.
    pub fn apply(&self) -> Result<()> {
        nft(&format!("flush chain ip chaos cuts\n{}", self.rules)).map(drop)
    }

    fn dropping(mut self, packets: fmt::Arguments<'_>) -> Self {
        _ = writeln!(self.rules, "add rule ip chaos cuts {packets} counter name dropped drop");
        self
    }
}
