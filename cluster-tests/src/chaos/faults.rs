//! The faults, and whom each one picks on.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;

use super::network::{Cuts, Host};
use super::now;
use super::stage::Stage;
use crate::history::{Micros, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Fault {
    /// The leader is cut off from its peers, with or without a client
    IsolateLeader,
    /// A client is cut off from every node
    IsolateHolder,
    /// Nodes and clients are split in two
    Halves,
    /// A host can send but not receive, or the reverse
    OneWay,
    /// Two sides cannot reach each other, and one node reaches both
    Bridged,
    /// A node's links come and go
    Flapping,
    /// 5 to 30% of all packets are lost
    PacketLoss,
    /// SIGKILL of a node
    KillNode,
    /// SIGSTOP of a node
    PauseNode,
    /// SIGKILL of a client
    KillHolder,
    /// SIGSTOP of a client
    PauseHolder,
    /// SIGKILL of every node
    KillAll,
    /// A node's disk is full
    FullDisk,
    /// Each node in turn is stopped with SIGTERM, and started
    RollingRestart,
    /// A node is killed, and comes back with an empty disk
    WipeNode,
    /// The leadership is passed to each node in turn
    PassLead,
    /// A node is removed, emptied and added again, at times while another node is killed
    ReplaceMember,
    /// Every node is lost, and the cluster is restored from a backup and grown again
    Restore,
    /// Every node but one is lost, and the cluster is recovered from it and grown again
    Recover,
}

impl Fault {
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().into()
    }

    /// Whether it strikes one process, and so can be added to a fault of the network.
    fn is_on_process(self) -> bool {
        matches!(self, Self::KillNode | Self::PauseNode | Self::KillHolder | Self::PauseHolder)
    }

    fn is_on_network(self) -> bool {
        use Fault::*;
        matches!(self, IsolateLeader | IsolateHolder | Halves | OneWay | Bridged | PacketLoss)
    }
}

/// A fault that was in force.
pub struct Episode {
    pub fault: Fault,
    /// Whom it struck.
    pub detail: String,
    pub span: Span,
}

/// Deals every fault once, in a seeded order, before any comes again.
pub struct Schedule {
    faults: Vec<Fault>,
    deck: Vec<Fault>,
    rng: Rng,
}

impl Schedule {
    pub fn new(chosen: &[Fault], seed: u64) -> Self {
        let faults = if chosen.is_empty() { Fault::value_variants() } else { chosen }.to_vec();
        Self { faults, deck: Vec::new(), rng: Rng::with_seed(seed) }
    }

    /// Inflicts the next fault, at times with a second one on top, and heals them.
    pub fn play_round(&mut self, stage: &mut Stage) -> Result<Vec<Episode>> {
        if self.deck.is_empty() {
            self.deck.clone_from(&self.faults);
            self.rng.shuffle(&mut self.deck);
        }
        let first = self.deck.pop().expect("there is a fault");
        // Either side of the ttl: some holders survive a fault, and some are lost to it.
        let length = stage.options.ttl.mul_f64(0.3 + 1.7 * self.rng.f64());
        let on_top: Vec<_> = self.faults.iter().copied().filter(|it| it.is_on_process()).collect();
        let second = self.rng.choice(on_top).filter(|_| first.is_on_network() && self.rng.bool());

        // Its own generator, so that what a round draws never shifts the rounds after it.
        let mut round = Round { stage, rng: self.rng.fork(), length };
        let mut begun = Vec::new();
        for fault in [first].into_iter().chain(second) {
            let from = now();
            begun.push((fault, round.begin(fault)?, from));
            if !matches!(fault, Fault::Flapping | Fault::RollingRestart) {
                round.stage.pass(if second.is_some() { length / 2 } else { length })?;
            }
        }
        stage.heal()?;
        let until = now();
        let episode = |(fault, detail, from)| Episode { fault, detail, span: Span { from, until } };
        Ok(begun.into_iter().map(episode).collect())
    }
}

struct Round<'a, 'b> {
    stage: &'a mut Stage<'b>,
    rng: Rng,
    length: Duration,
}

fn list(hosts: &[Host]) -> String {
    hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(", ")
}

fn without(mut hosts: Vec<Host>, others: &[Host]) -> Vec<Host> {
    hosts.retain(|host| !others.contains(host));
    hosts
}

impl Round<'_, '_> {
    /// The leader more often than not, as most can go wrong there.
    fn node(&mut self) -> Host {
        let any = self.rng.choice(self.stage.nodes()).expect("there are nodes");
        if self.rng.bool() { self.stage.leader() } else { any }
    }

    fn client(&mut self) -> Host {
        self.rng.choice(self.stage.clients()).expect("there are clients")
    }

    fn shuffled(&mut self, mut hosts: Vec<Host>) -> Vec<Host> {
        self.rng.shuffle(&mut hosts);
        hosts
    }

    fn everyone_but(&self, hosts: &[Host]) -> Vec<Host> {
        without(self.stage.hosts.clone(), hosts)
    }

    fn split(&self, one: &[Host], other: &[Host]) -> Result<String> {
        Cuts::between(one, other).apply()?;
        Ok(format!("{} | {}", list(one), list(other)))
    }

    /// Puts `fault` in force, or plays it through if it has steps. Says whom it struck.
    fn begin(&mut self, fault: Fault) -> Result<String> {
        let (node, client, leader) = (self.node(), self.client(), self.stage.leader());
        let nodes = self.shuffled(self.stage.nodes());
        let minority = nodes.len() / 2;
        match fault {
            Fault::IsolateLeader if self.rng.bool() => {
                return self.split(&[leader], &without(self.stage.nodes(), &[leader]));
            }
            Fault::IsolateLeader => {
                return self.split(&[leader, client], &self.everyone_but(&[leader, client]));
            }
            Fault::IsolateHolder => return self.split(&[client], &self.stage.nodes()),
            Fault::Halves => {
                let clients = self.shuffled(self.stage.clients());
                let side = [&nodes[..minority], &clients[..clients.len() / 2]].concat();
                return self.split(&side, &self.everyone_but(&side));
            }
            Fault::Bridged => {
                return self.split(&nodes[..minority], &nodes[nodes.len() - minority..]);
            }
            Fault::OneWay => {
                let victim = [if self.rng.u8(..3) == 0 { client } else { node }];
                let others = self.everyone_but(&victim);
                let (from, to) = if self.rng.bool() {
                    (&victim[..], &others[..])
                } else {
                    (&others[..], &victim[..])
                };
                Cuts::default().one_way(from, to).apply()?;
                return Ok(format!("nothing from {} reaches {}", list(from), list(to)));
            }
            Fault::PacketLoss => {
                let percent = self.rng.u8(5..=30);
                Cuts::loss(percent).apply()?;
                return Ok(format!("{percent}%"));
            }
            Fault::KillHolder | Fault::PauseHolder => {
                if fault == Fault::KillHolder {
                    self.stage.kill(client)
                } else {
                    self.stage.pause(client)
                }
                return Ok(client.to_string());
            }
            Fault::KillAll => {
                nodes.iter().for_each(|node| self.stage.kill(*node));
                return Ok(list(&nodes));
            }
            Fault::RollingRestart => {
                nodes.iter().try_for_each(|node| self.restart(*node))?;
                return Ok(list(&nodes));
            }
            Fault::PassLead => {
                nodes.iter().try_for_each(|node| self.stage.pass_lead(*node))?;
                return Ok(list(&nodes));
            }
            Fault::ReplaceMember => {
                let bystander = without(nodes, &[node]).pop().filter(|_| self.rng.bool());
                self.stage.replace_member(node, bystander)?;
            }
            Fault::Restore => self.stage.restore(node, client)?,
            Fault::Recover => {
                self.stage.recover(client)?;
                return Ok(format!("from {leader}"));
            }
            Fault::Flapping => self.flap(node)?,
            Fault::KillNode => self.stage.kill(node),
            Fault::PauseNode => self.stage.pause(node),
            Fault::FullDisk => self.stage.fill_disk(node)?,
            Fault::WipeNode => self.stage.wipe(node)?,
        }
        Ok(format!("{node}{}", if node == leader { ", the leader" } else { "" }))
    }

    fn flap(&mut self, node: Host) -> Result<()> {
        let states = [Cuts::between(&[node], &self.everyone_but(&[node])), Cuts::default()];
        let end = now() + self.length.as_micros() as Micros;
        for cuts in states.iter().cycle().take_while(|_| now() < end) {
            cuts.apply()?;
            // Either side of the election timeout.
            self.stage.pass(Duration::from_millis(self.rng.u64(50..500)))?;
        }
        Ok(())
    }

    fn restart(&mut self, node: Host) -> Result<()> {
        self.stage.shut_down(node);
        self.stage.pass(self.length / 8)?;
        self.stage.heal()?;
        let since = now();
        self.stage.expect(&format!("{node} to be back"), |stage| stage.has_recovered(since))
    }
}
