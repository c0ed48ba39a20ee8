//! What an operator does to the cluster while clients use it, through the command line.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::network::{self, Cuts, Host};
use super::sandbox::{SCRATCH, call};
use super::stage::{Stage, data_dir};

/// For what clients sent before they were cut off to reach the log.
const DRAIN: Duration = Duration::from_secs(1);

impl Stage<'_> {
    fn tenure(&self, args: &[&str]) -> Result<String> {
        let mut command = Command::new(&self.options.tenure);
        call(command.args(["--url", &network::url(self.options)]).args(args), "")
    }

    /// Repeats a command until it succeeds, as an operator would while nodes are still starting.
    fn insist(&mut self, args: &[&str]) -> Result<()> {
        let mut refusal = None;
        self.expect(&format!("`tenure {}`", args.join(" ")), |stage| {
            refusal = stage.tenure(args).err();
            refusal.is_none()
        })?;
        self.failures.extend(refusal.map(|refusal| refusal.to_string()));
        Ok(())
    }

    pub fn pass_lead(&mut self, node: Host) -> Result<()> {
        self.insist(&["member", "lead", &node.id()])?;
        _ = self.status();
        self.pass(self.options.ttl / 8)
    }

    /// With a `bystander`, that one dies between the two changes, and leaves no quorum for a while.
    pub fn replace_member(&mut self, node: Host, bystander: Option<Host>) -> Result<()> {
        self.insist(&["member", "remove", &node.id()])?;
        // It runs on for a while, and may still believe that it votes.
        self.pass(self.options.ttl / 4)?;
        self.empty(node)?;
        bystander.inspect(|bystander| self.kill(*bystander));
        self.revive_nodes()?;
        self.insist(&["member", "add", &node.id(), &node.address()])
    }

    /// A restore loses what was acknowledged after the backup, so clients are cut off before it.
    pub fn restore(&mut self, node: Host, unaware: Host) -> Result<()> {
        let file = Path::new(SCRATCH).join("backup");
        let file = &file.to_string_lossy();
        Cuts::between(&self.clients(), &self.nodes()).apply()?;
        self.pass(DRAIN.min(self.options.ttl / 2))?;
        self.insist(&["backup", "--force", file])?;
        self.nodes().into_iter().try_for_each(|node| self.empty(node))?;
        self.start_anew(node, &["restore", file, "--id", &node.id()], unaware)
    }

    /// The leader dies last, so that its log has all that was acknowledged.
    pub fn recover(&mut self, unaware: Host) -> Result<()> {
        let leader = self.leader();
        self.nodes().into_iter().filter(|it| *it != leader).try_for_each(|it| self.empty(it))?;
        self.kill(leader);
        self.start_anew(leader, &["recover"], unaware)
    }

    /// The client that is `unaware` goes on holding what it has, which only the pause protects.
    fn start_anew(&mut self, node: Host, command: &[&str], unaware: Host) -> Result<()> {
        Cuts::between(&[unaware], &self.nodes()).apply()?;
        // The default would allow for a ttl of five minutes.
        let pause = format!("{}ms", self.options.ttl.mul_f64(1.1).as_millis());
        let dir = data_dir(node);
        self.tenure(&[command, &["--dir", &dir.to_string_lossy(), "--pause", &pause]].concat())?;
        self.revive_nodes()?;
        for other in self.nodes().into_iter().filter(|other| *other != node) {
            self.insist(&["member", "add", &other.id(), &other.address()])?;
        }
        self.pass(self.options.ttl)
    }

    fn empty(&mut self, node: Host) -> Result<()> {
        self.kill(node);
        Ok(fs::remove_dir_all(data_dir(node))?)
    }
}
