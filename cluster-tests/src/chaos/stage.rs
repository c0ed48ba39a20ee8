//! The run's processes and disks, and what its clients have recorded so far.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Signal;
use tenure::Client;
use tenure::model::Status;
use test_servers::{Fleet, Server};
use tokio::runtime::{self, Runtime};

use super::network::{self, Host};
use super::sandbox::{self, SCRATCH, tool};
use super::{Options, client, now};
use crate::history::{FileReader, History, Micros};

/// The size of each node's disk. It is memory, and only what is used counts.
const DISK_BYTES: u64 = 2 << 30;
/// How often records are read and processes looked at.
const POLL: Duration = Duration::from_millis(100);
/// Longer than the checker or a stopping client waits, so that they get to name what is stuck.
const PATIENCE: Duration = Duration::from_secs(75);
/// How many log entries a member may be behind and yet count as caught up.
const LAG_MAX: u64 = 200;

/// A client's place, which a new process with a new number takes after each kill.
struct Seat {
    id: u16,
    reader: FileReader,
    /// When the latest acquire that it was granted began.
    granted_from: Micros,
}

pub struct Stage<'a> {
    pub options: &'a Options,
    pub hosts: Vec<Host>,
    pub history: History,
    /// Who was seen to lead, from when.
    pub leaders: Vec<(Micros, Host)>,
    /// What went wrong that no history shows.
    pub failures: Vec<String>,
    /// The conductor's own client, which no fault cuts off.
    pub client: Client,
    pub runtime: Runtime,
    /// In the order of `hosts`.
    processes: Fleet,
    seats: Vec<Seat>,
    /// The hosts that a fault has killed or paused.
    killed: Vec<Host>,
    paused: Vec<Host>,
    full_disk: Option<Host>,
}

fn disk(node: Host) -> PathBuf {
    Path::new(SCRATCH).join(node.name())
}

pub fn data_dir(node: Host) -> PathBuf {
    disk(node).join("data")
}

fn resize_disk(node: Host, bytes: u64) -> Result<()> {
    // `mount` would repeat the old options, whose `uid` means nothing in a user namespace.
    let (options, path) = (format!("remount,size={bytes}"), disk(node));
    tool("mount", ["--options-mode", "ignore", "-o", &options, &path.to_string_lossy()])
}

impl Seat {
    fn new(id: u16) -> Result<Self> {
        let path = client::history_file(id);
        File::create(&path)?;
        Ok(Self { id, reader: FileReader::open(&path)?, granted_from: 0 })
    }
}

impl<'a> Stage<'a> {
    /// Builds the network, and starts the nodes and the clients.
    pub fn set_up(options: &'a Options) -> Result<Self> {
        sandbox::furnish()?;
        let hosts = Host::all(options);
        network::build(&hosts)?;
        let mut stage = Self {
            options,
            history: History::default(),
            leaders: Vec::new(),
            failures: Vec::new(),
            client: Client::builder(network::url(options)).build()?,
            runtime: runtime::Builder::new_current_thread().enable_all().build()?,
            processes: Fleet::default(),
            seats: (0..options.clients).map(Seat::new).collect::<Result<_>>()?,
            killed: Vec::new(),
            paused: Vec::new(),
            full_disk: None,
            hosts,
        };
        for host in stage.hosts.clone() {
            if host.is_node() {
                fs::create_dir(disk(host))?;
                let (size, path) = (format!("size={DISK_BYTES}"), disk(host));
                tool("mount", ["-t", "tmpfs", "-o", &size, "disk", &path.to_string_lossy()])?;
            }
            stage.processes.add(host.name(), host.enter());
            stage.start(host)?;
        }
        Ok(stage)
    }

    pub fn nodes(&self) -> Vec<Host> {
        self.hosts[..self.options.nodes.into()].to_vec()
    }

    pub fn clients(&self) -> Vec<Host> {
        self.hosts[self.options.nodes.into()..].to_vec()
    }

    fn process(&mut self, host: Host) -> &mut Server {
        let place = self.hosts.iter().position(|other| *other == host).expect("it is of this run");
        &mut self.processes[place]
    }

    fn start(&mut self, host: Host) -> Result<()> {
        let mut command = host.enter();
        match host {
            Host::Node(_) => {
                let peer = |(node, id): (Host, u16)| format!("{id}={}", node.address());
                let peers: Vec<_> = self.nodes().into_iter().zip(1..).map(peer).collect();
                command.arg(&self.options.tenure).args(["serve", "--insecure"]);
                command.args(["--id", &host.id(), "--peers", &peers.join(",")]);
                command.args(["--listen", &host.address(), "--dir"]).arg(data_dir(host));
            }
            Host::Client(index) => {
                command = sandbox::this_program(command)?;
                command.args(["--as-client", &self.seats[index].id.to_string()]);
            }
        }
        let process = self.process(host);
        process.command = command;
        process.start();
        Ok(())
    }

    /// SIGKILL, until the next [`heal`](Self::heal).
    pub fn kill(&mut self, host: Host) {
        self.process(host).kill();
        self.paused.retain(|other| *other != host);
        if !self.killed.contains(&host) {
            self.killed.push(host);
        }
    }

    /// SIGSTOP, until the next [`heal`](Self::heal).
    pub fn pause(&mut self, host: Host) {
        if !self.killed.contains(&host) {
            self.process(host).pause();
            self.paused.push(host);
        }
    }

    /// SIGTERM, and waits for a clean exit. The next [`heal`](Self::heal) starts it again.
    pub fn shut_down(&mut self, node: Host) {
        if !self.killed.contains(&node) {
            let status = self.process(node).terminate();
            if !status.success() {
                self.failures.push(format!("{node} ended with {status} when told to stop"));
            }
            self.killed.push(node);
        }
    }

    /// Kills `node` and deletes its data.
    pub fn wipe(&mut self, node: Host) -> Result<()> {
        self.kill(node);
        fs::remove_dir_all(data_dir(node))?;
        // Until its old self is missed the cluster looks whole, and a second wipe would be fatal.
        let is_missed =
            |status: Status| status.quorum && status.members.iter().any(|member| !member.reachable);
        self.expect(&format!("{node} to be missed"), |stage| stage.status().is_ok_and(is_missed))
    }

    /// Leaves no room on `node`'s disk, until the next [`heal`](Self::heal).
    pub fn fill_disk(&mut self, node: Host) -> Result<()> {
        // Shrinking it first spares the memory. The margin is for what the node writes meanwhile.
        let usage = rustix::fs::statvfs(disk(node))?;
        resize_disk(node, (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (32 << 20))?;
        self.full_disk = Some(node);
        match io::copy(&mut io::repeat(0), &mut File::create(disk(node).join("filler"))?) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => Ok(()),
            other => other.map(drop).context("cannot fill a disk"),
        }
    }

    /// Starts the nodes that were killed, and leaves every other fault in force.
    pub fn revive_nodes(&mut self) -> Result<()> {
        let nodes: Vec<_> = self.killed.extract_if(.., |host| host.is_node()).collect();
        nodes.into_iter().try_for_each(|node| self.start(node))
    }

    /// Ends every fault.
    pub fn heal(&mut self) -> Result<()> {
        network::Cuts::default().apply()?;
        if let Some(node) = self.full_disk.take() {
            fs::remove_file(disk(node).join("filler"))?;
            resize_disk(node, DISK_BYTES)?;
        }
        for host in std::mem::take(&mut self.paused) {
            self.process(host).resume();
        }
        self.read_records()?;
        for host in std::mem::take(&mut self.killed) {
            if let Host::Client(index) = host {
                let id = self.seats[index].id;
                fs::remove_file(client::history_file(id))?;
                self.seats[index] = Seat::new(id + self.options.clients)?;
            }
            self.start(host)?;
        }
        Ok(())
    }

    fn read_records(&mut self) -> Result<()> {
        for Seat { reader, granted_from, .. } in &mut self.seats {
            reader.read_new(|op| {
                *granted_from = op.hold().map_or(0, |_| op.invoked).max(*granted_from);
                self.history.push(op);
            })?;
        }
        Ok(())
    }

    /// Lets `duration` pass, reading records and noticing any process that ends by itself.
    pub fn pass(&mut self, duration: Duration) -> Result<()> {
        let end = now() + duration.as_micros() as Micros;
        while now() < end {
            thread::sleep(POLL.min(Duration::from_micros(end.saturating_sub(now()))));
            self.read_records()?;
            for host in self.hosts.clone() {
                if let Some(status) = self.process(host).try_exited() {
                    self.failures.push(format!("{host} ended by itself, with {status}"));
                    self.kill(host);
                }
            }
        }
        Ok(())
    }

    /// Lets time pass until `is_met`, which is a failure if it never is.
    pub fn expect(&mut self, what: &str, mut is_met: impl FnMut(&mut Self) -> bool) -> Result<()> {
        let end = now() + PATIENCE.as_micros() as Micros;
        while self.failures.is_empty() && !is_met(self) {
            if now() > end {
                let status = self.status();
                self.failures.push(format!("waited {PATIENCE:?} for {what}; status: {status:?}"));
            }
            self.pass(POLL)?;
        }
        Ok(())
    }

    /// What the cluster says of itself. It notes who leads.
    pub fn status(&mut self) -> tenure::Result<Status> {
        let status = self.runtime.block_on(self.client.status())?;
        let leader = status.leader.filter(|_| status.quorum).map(|id| Host::Node(id as usize - 1));
        self.leaders.extend(leader.map(|leader| (now(), leader)));
        Ok(status)
    }

    /// The node that was last seen to lead.
    pub fn leader(&self) -> Host {
        self.leaders.last().expect("faults begin once the cluster is whole").1
    }

    /// Whether every node votes and is up to date, and every client has been granted a claim that
    /// it made after `since`.
    pub fn has_recovered(&mut self, since: Micros) -> bool {
        let is_whole = |status: Status, nodes: usize| {
            let members = status.members.iter();
            let well = members
                .filter(|it| it.voter && it.reachable && it.lag.is_some_and(|lag| lag <= LAG_MAX));
            status.quorum && status.members.len() == nodes && well.count() == nodes
        };
        self.seats.iter().all(|seat| seat.granted_from > since)
            && self.status().is_ok_and(|status| is_whole(status, self.options.nodes.into()))
    }

    /// Tells the clients to give up all they have, and waits for that. They keep their sessions.
    pub fn stop_workloads(&mut self) -> Result<()> {
        let clients = self.clients();
        clients.iter().for_each(|client| self.process(*client).signal(Signal::TERM));
        let have_stopped = |stage: &mut Self| {
            clients.iter().all(|client| stage.process(*client).log().contains(client::STOPPED))
        };
        self.expect("the clients to stop", have_stopped)?;
        self.read_records()
    }

    /// Kills everything, and saves what each host printed.
    pub fn strike(&mut self) -> Result<()> {
        self.hosts.clone().into_iter().for_each(|host| self.kill(host));
        for host in self.hosts.clone() {
            let log = self.process(host).log();
            if let Some(line) = log.lines().find(|line| line.contains("panicked at")) {
                self.failures.push(format!("{host}: {line}"));
            }
            fs::write(self.options.out.join(host.name() + ".log"), log)?;
        }
        self.read_records()
    }
}
