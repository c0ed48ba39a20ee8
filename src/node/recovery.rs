//! Starting a new cluster from a backup, or from what one node has left.

use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::storage_error;
use crate::model::limits::{WAIT, check_duration};
use crate::model::{Error, Result, Token};
use crate::raft::Rebuild;
use crate::storage::{DataDir, Storage};

/// How to make a data directory a new cluster of one, while no node runs on it.
///
/// The new cluster has another id and no sessions. Stop every node of the old one first: the two
/// know nothing of each other. Its methods block.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// The data directory.
    pub dir: PathBuf,
    /// How long the cluster grants nothing once it has started. By default that is the longest ttl
    /// there can be, or the longest detached lease that the saved state has seen. Anything shorter
    /// than a forgotten guard lasts waives exclusion.
    pub pause: Option<Duration>,
    /// New tokens are above this, whatever the clocks say.
    pub token_floor: Token,
}

/// What a [`Recovery`] has left in the directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovered {
    /// The id to start the node with.
    pub node: u64,
    /// The new cluster's id.
    pub cluster: String,
    /// The cluster that the state is from, and how recent it is, for people to check.
    pub source: String,
    /// How long it will grant nothing.
    pub pause: Duration,
    /// How many claims still hold: detached ones, and those within a minimum hold.
    pub claims: u64,
}

impl Recovery {
    /// With the safe pause, and no floor.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { dir: dir.into(), pause: None, token_floor: 0 }
    }

    /// Fills an empty directory, for the node `id`, from what [`Client::backup`](crate::Client::backup)
    /// gave. A backup that is damaged or cut short is refused, and nothing is written.
    pub fn restore(&self, id: u64, backup: impl Read) -> Result<Recovered> {
        self.rebuild(id, |storage| Rebuild::from_backup(storage, id, backup))
            .map_err(|error| error.context(format_args!("cannot restore into {:?}", self.dir)))
    }

    /// Keeps all that the directory holds, and forgets the node's peers.
    pub fn recover(&self) -> Result<Recovered> {
        let recover = || {
            let id = DataDir::new(&self.dir).owner().map_err(storage_error)?;
            let id = id.ok_or_else(|| Error::invalid("it is not a node's data directory"))?;
            self.rebuild(id, |storage| Rebuild::from_log(storage, id))
        };
        recover().map_err(|error| error.context(format_args!("cannot recover {:?}", self.dir)))
    }

    fn rebuild<F: Future<Output = io::Result<Rebuild>>>(
        &self,
        node: u64,
        load: impl FnOnce(Arc<dyn Storage>) -> F,
    ) -> Result<Recovered> {
        self.pause.map(|pause| check_duration("pause", pause, &WAIT)).transpose()?;
        let storage = Arc::new(DataDir::new(&self.dir));
        let outcome = pollster::block_on(async {
            let mut rebuild = load(storage.clone()).await.map_err(storage_error)?;
            let pause = self.pause.unwrap_or_else(|| rebuild.state.forgotten_guards_last());
            rebuild.state.start_anew(pause, self.token_floor)?;
            let (claims, source) = (rebuild.state.claim_count(), rebuild.source.clone());
            let cluster = rebuild.finish().await.map_err(storage_error)?;
            Ok(Recovered { node, cluster: format!("{cluster:016x}"), source, pause, claims })
        });
        storage.close();
        outcome
    }
}
