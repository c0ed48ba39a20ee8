//! Founding a cluster, and noticing that this directory is from another one.
//!
//! The peer with the lowest id founds it, once every peer has answered that it is in no cluster. A
//! majority would not do: two emptied nodes could then start afresh while the third, cut off, still
//! had clients holding locks. The others join when the founder first addresses them.
//!
//! A cluster that has grown has members that its founders' settings do not name. So a node that
//! any cluster has called on does not found another.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::peers::{Addressee, BUDGET_MIN};
use super::{Member, Raft, Replica, metrics};
use crate::service::Leader;
use crate::storage::Identity;
use crate::wire::pb::peer::peer_client::PeerClient;
use crate::wire::pb::peer::{IntroduceRequest, Introduction};

const ROUND: Duration = Duration::from_millis(50);
/// Peers seldom start together, so say what is awaited only after this many rounds.
const QUIET_ROUNDS: u32 = 20;
const FOREIGN_CHECK: Duration = Duration::from_secs(1);

/// A founder gives the members of an older cluster this long to call. They try every 200 ms.
const LISTEN_FIRST: Duration = Duration::from_millis(500);

/// What is to become of an empty directory. The first to say so decides it for this run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    /// A member of some cluster has called at this address.
    Expected,
    Founding,
}

impl Replica {
    /// Ties the directory to `cluster` for good, unless it is in one already.
    pub(super) async fn join(&self, cluster: u64) -> io::Result<Identity> {
        self.disk.update(move |identity| _ = identity.cluster.get_or_insert(cluster)).await
    }

    /// Returns once the directory is in a cluster.
    pub(super) async fn form(&self, raft: &Raft) -> io::Result<()> {
        let (mut rounds, mut told, began) = (0, String::new(), Instant::now());
        loop {
            // A cluster takes its founder's directory id, so one that crashed half way can tell.
            let Identity { node, directory, cluster, .. } = self.disk.identity();
            let is_initialized = raft.is_initialized().await.map_err(io::Error::other)?;
            if is_initialized || cluster.is_some_and(|cluster| cluster != directory) {
                return Ok(());
            }
            let founders = if self.settings.joins {
                Err("it waits to be taken in, by `tenure member add` if it is new".into())
            } else if cluster.is_none() && self.fate.get() == Some(&Fate::Expected) {
                Err("a cluster has called on it, and takes it back if a majority is up; a new \
                     node needs `tenure member add`. If that cluster is gone for good, restart this node"
                    .into())
            } else {
                self.founders().await
            };
            match founders {
                Ok(members) if members.len() > 1 && began.elapsed() < LISTEN_FIRST => {}
                Ok(members)
                    if self.settings.peers.keys().next() == Some(&node)
                        && (cluster.is_some()
                            || *self.fate.get_or_init(|| Fate::Founding) == Fate::Founding) =>
                {
                    if self.join(directory).await?.cluster == Some(directory) {
                        tracing::info!("founding cluster {directory:016x}");
                        raft.initialize(members).await.map_err(io::Error::other)?;
                    }
                    return Ok(());
                }
                Err(obstacle) if rounds >= QUIET_ROUNDS && obstacle != told => {
                    tracing::warn!("node {node} is not in a cluster yet: {obstacle}");
                    told = obstacle;
                }
                _ => {}
            }
            rounds = rounds.saturating_add(1);
            tokio::time::sleep(ROUND).await;
        }
    }

    /// Every founding peer by its directory id, or what stands in the way.
    async fn founders(&self) -> Result<BTreeMap<u64, Member>, String> {
        let Identity { node, directory, .. } = self.disk.identity();
        let me = Member { id: node, address: self.settings.address().to_owned() };
        let mut members = BTreeMap::from([(directory, me)]);
        let answers = self.ask_configured().await;
        if answers.iter().any(|(_, there)| there.as_ref().is_some_and(|it| it.cluster.is_some())) {
            return Err("its peers have one, whose leader takes it back if a majority is up; a new node needs `tenure member add`".into());
        }
        for (Member { id, address }, there) in answers {
            let Some(there) = there else {
                return Err(format!(
                    "forming needs every peer, and node {id} at {address} does not answer"
                ));
            };
            if there.id != id {
                return Err(format!(
                    "{address} is node {}, not node {id}; correct --id or --peers",
                    there.id
                ));
            }
            if !there.peers.iter().eq(self.settings.peers.keys()) {
                return Err(format!(
                    "node {id} has the peers {:?}; give every node the same --peers",
                    there.peers
                ));
            }
            members.insert(there.directory, Member { id, address });
        }
        Ok(members)
    }

    /// Returns unless this is a cluster of one whose configured peers may be serving without it.
    /// Three nodes that were each restored from one backup would each grant the same lock.
    pub(super) async fn wait_until_unrivalled(&self, raft: &Raft) {
        let mut told = String::new();
        while metrics(raft).membership_config.nodes().count() == 1 {
            let (node, ours) = (self.settings.id, self.disk.identity().cluster);
            let others = self.settings.peers.iter().filter(|(id, _)| **id != node);
            // Asked in the cluster's name, those that are empty found none afterwards.
            let answers = join_all(others.map(|(id, address)| async move {
                let to = Addressee { cluster: ours.unwrap_or_default(), directory: 0 };
                let request = to.request(IntroduceRequest {});
                let ask = |mut peer: PeerClient<_>| async move { peer.introduce(request).await };
                ((id, address), self.peers.call(address, BUDGET_MIN, ask).await.ok())
            }));
            let obstacle = answers.await.into_iter().find_map(|((id, address), there)| {
                let fault = match there {
                    None => "does not answer",
                    Some(it) if it.cluster.is_some() && it.cluster != ours => "is in another",
                    Some(_) => return None,
                };
                Some(format!("node {id} at {address} {fault}"))
            });
            let Some(obstacle) = obstacle else { return };
            if obstacle != told {
                tracing::warn!(
                    "node {node} holds a cluster of one, and serves nothing while {obstacle}; \
                     start that node on an empty directory, or leave it out of --peers"
                );
                told = obstacle;
            }
            tokio::time::sleep(4 * ROUND).await;
        }
    }

    async fn ask_configured(&self) -> Vec<(Member, Option<Introduction>)> {
        let others = self.settings.peers.iter().filter(|(id, _)| **id != self.settings.id);
        join_all(others.map(|(&id, address)| async move {
            (Member { id, address: address.clone() }, self.peers.introduce(address).await)
        }))
        .await
    }

    /// Returns if most of the configured peers turn out to be in one cluster, and it is not this.
    pub(super) async fn found_foreign(&self) -> io::Error {
        loop {
            tokio::time::sleep(FOREIGN_CHECK).await;
            if !matches!(*self.leader.borrow(), Leader::Unknown) {
                continue;
            }
            let answers = self.ask_configured().await;
            let clusters = answers.into_iter().filter_map(|(_, there)| there?.cluster);
            if let Some(theirs) = super::audit::majority(clusters, self.settings.peers.len())
                && let Some(ours) = self.disk.identity().cluster.filter(|ours| *ours != theirs)
            {
                return io::Error::new(
                    io::ErrorKind::InvalidInput,
                    format!(
                        "its data directory is from cluster {ours:016x}, but its peers are in {theirs:016x}; \
                     pass the right --dir, or an empty one to join them"
                    ),
                );
            }
        }
    }
}
