//! A Tenure cluster of real processes.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;

use crate::{Fleet, free_address, wait_for};

/// Nodes with the ids 1, 2, ..., at the indexes 0, 1, ...
pub struct Cluster {
    fleet: Fleet,
    binary: PathBuf,
    is_secured: bool,
}

impl Cluster {
    /// Starts `size` nodes of the `tenure` program at `binary`, and waits until all serve.
    pub fn start(binary: impl Into<PathBuf>, size: usize) -> Self {
        let mut cluster = Self::plan(binary, size);
        cluster.iter_mut().for_each(|node| node.start());
        cluster.wait_until_whole();
        cluster
    }

    /// The same nodes, none of them started.
    pub fn plan(binary: impl Into<PathBuf>, size: usize) -> Self {
        let mut cluster =
            Self { fleet: Fleet::default(), binary: binary.into(), is_secured: false };
        let addresses: Vec<_> = (0..size).map(|_| free_address()).collect();
        let peers: Vec<_> =
            addresses.iter().zip(1..).map(|(address, id)| format!("{id}={address}")).collect();
        for (index, address) in addresses.into_iter().enumerate() {
            let mut serve = Command::new(&cluster.binary);
            serve.args([
                "serve",
                "--id",
                &(index + 1).to_string(),
                "--listen",
                &address,
                "--peers",
                &peers.join(","),
            ]);
            serve.arg("--dir").arg(cluster.data_dir(index));
            cluster.fleet.add(address, serve);
        }
        cluster
    }

    /// As [`start`](Self::start), from what `tenure init` writes to [`folder`](Self::folder).
    pub fn start_secured(binary: impl Into<PathBuf>, size: usize) -> Self {
        let mut cluster = Self { fleet: Fleet::default(), binary: binary.into(), is_secured: true };
        let addresses: Vec<_> = (0..size).map(|_| free_address()).collect();
        let mut init = Command::new(&cluster.binary);
        let init = init.arg("init").args(&addresses).arg("--out").arg(cluster.folder());
        let init = init.output().unwrap();
        assert!(init.status.success(), "{}", String::from_utf8_lossy(&init.stderr));
        for (index, address) in addresses.into_iter().enumerate() {
            let settings = cluster.folder().join(format!("node-{}/tenure.toml", index + 1));
            let mut serve = Command::new(&cluster.binary);
            serve.arg("serve").arg("--config").arg(settings);
            serve.arg("--dir").arg(cluster.data_dir(index));
            cluster.fleet.add(address, serve).start();
        }
        cluster.wait_until_whole();
        cluster
    }

    /// A secured cluster's certificates and settings.
    pub fn folder(&self) -> PathBuf {
        self.dir().join("init")
    }

    /// The URL that names every node. A secured cluster's has an admin's credentials.
    pub fn url(&self) -> String {
        let addresses: Vec<_> = self.iter().map(|node| node.address.clone()).collect();
        self.url_of(&addresses, "admin")
    }

    /// The URL of some `addresses`. A secured cluster's has the secret of `identity`.
    pub fn url_of(&self, addresses: &[String], identity: &str) -> String {
        let addresses = addresses.join(",");
        if !self.is_secured {
            return format!("tenure://{addresses}");
        }
        let folder = self.folder().join("clients").join(identity);
        format!("tenures://{addresses}?ca={0}/ca.crt&secret_file={0}/secret", folder.display())
    }

    /// A node's data directory.
    pub fn data_dir(&self, index: usize) -> PathBuf {
        self.dir().join(format!("node-{}", index + 1))
    }

    /// The `tenure` program, pointed at this cluster.
    pub fn cli(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("TENURE_URL", self.url());
        command
    }

    /// Waits for a quorum, and returns the leader's index.
    pub fn leader(&self) -> usize {
        wait_for("a leader", || Some(self.status()?["leader"].as_u64()? as usize - 1))
    }

    /// Waits until every node votes and is in touch with the leader.
    pub fn wait_until_whole(&self) {
        wait_for("every node to be in touch", || {
            let status = self.status()?;
            let members = status["members"].as_array()?;
            let is_well =
                |member: &serde_json::Value| member["voter"] == true && member["reachable"] == true;
            (members.len() == self.len() && members.iter().all(is_well)).then_some(())
        });
    }

    /// What `tenure status --json` prints, if there is a quorum.
    pub fn status(&self) -> Option<serde_json::Value> {
        let output = self.cli().args(["status", "--json"]).output().unwrap();
        output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap())
    }
}

impl Deref for Cluster {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut Fleet {
        &mut self.fleet
    }
}
