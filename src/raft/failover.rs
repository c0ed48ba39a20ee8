//! Replacing a leader whose process has died, without waiting for the election timers.
//!
//! A refused connection shows that nobody listens at the leader's address. Were that wrong, it would
//! cost an election at most, as nothing here relies on a leader's lease.

use std::io;
use std::time::Duration;

use openraft::raft::TransferLeaderRequest;
use tokio::time::{sleep, timeout};

use super::{Raft, Replica, Vote, metrics};

const ATTEMPT: Duration = Duration::from_millis(25);
const CAMPAIGNS_MAX: usize = 10;
/// A dying process may close its connections a moment before its listener.
const REDIAL_PAUSES_MS: [u64; 6] = [0, 1, 2, 5, 10, 25];

impl Replica {
    pub(super) async fn replace_dead_leaders(&self, raft: &Raft) {
        loop {
            self.cut_off.notified().await;
            let now = metrics(raft);
            let leader = now.vote.leader_id.node_id;
            if now.vote.committed
                && leader != now.id
                && let Some(member) = now.membership_config.get_node(&leader)
                && self.refuses(self.peers.address(member)).await
            {
                tracing::debug!("node {} refuses connections; calling an election", member.id);
                depose(raft, now.vote).await;
            }
        }
    }

    async fn refuses(&self, address: &str) -> bool {
        for pause_ms in REDIAL_PAUSES_MS {
            if pause_ms > 0 {
                sleep(Duration::from_millis(pause_ms)).await;
            }
            if let Ok(Err(error)) = timeout(ATTEMPT, self.peers.network.dial(address)).await
                && error.kind() == io::ErrorKind::ConnectionRefused
            {
                return true;
            }
        }
        false
    }
}

async fn depose(raft: &Raft, dead: Vote) {
    for _ in 0..CAMPAIGNS_MAX {
        if metrics(raft).vote != dead {
            return;
        }
        // A transfer from the leader to itself only drops its lease here, which would otherwise bar
        // this node from campaigning and from voting. openraft does not promise that; a test pins
        // it. It is repeated because a last message from the leader may have renewed the lease.
        let to_itself = TransferLeaderRequest::new(dead, dead.leader_id.node_id, None);
        _ = raft.handle_transfer_leader(to_itself).await;
        _ = raft.trigger().elect(true).await;
        sleep(ATTEMPT).await;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::future::pending;
    use std::sync::Arc;

    use tempfile::TempDir;
    use test_servers::{free_address, wait_for};
    use tokio::runtime::{Builder, Runtime};
    use tonic::service::Routes;

    use super::*;
    use crate::raft::Settings;
    use crate::service::{Leader, Machine};
    use crate::storage::DataDir;
    use crate::wire::net::{Network, Tcp};

    /// A replica whose leases and election timers outlast the test. Dropping its runtime kills it.
    fn start(id: u64, peers: &BTreeMap<u64, String>, dir: &TempDir) -> (Runtime, Arc<Replica>) {
        let hour = Duration::from_secs(3600);
        let (peers, election) = (peers.clone(), hour..2 * hour);
        let settings = Settings {
            id,
            peers,
            joins: false,
            checkpoint_bytes: u64::MAX,
            digest_interval: hour,
            election,
        };
        let storage = Arc::new(DataDir::new(dir.path().join(id.to_string())));
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let replica = runtime.block_on(async {
            let (_, incoming) = Tcp.listen(&settings.peers[&id]).await.unwrap();
            let opened = Replica::open(settings, storage, Arc::new(Tcp), Machine::default()).await;
            let (replica, instance) = opened.unwrap();
            tokio::spawn(crate::server::serve(Routes::new(replica.peer_service()), incoming));
            let running = replica.clone();
            tokio::spawn(async move { running.run(instance, pending()).await });
            replica
        });
        (runtime, replica)
    }

    #[test]
    fn a_dead_leader_is_replaced_without_any_timer() {
        let dir = tempfile::tempdir().unwrap();
        let peers = (1..=3).map(|id| (id, free_address())).collect();
        let mut nodes: Vec<_> = (1..=3).map(|id| start(id, &peers, &dir)).collect();
        wait_for("the founder to replicate to both followers", || {
            let (runtime, founder) = &nodes[0];
            let raft = founder.raft().unwrap();
            if metrics(&raft).membership_config.log_id().is_some() && !metrics(&raft).vote.committed
            {
                runtime.block_on(raft.trigger().elect(false)).unwrap();
            }
            // A stream has to be open for its end to be noticed.
            let last = runtime.block_on(raft.write_blank()).ok()?.log_id;
            let has_all = |(_, node): &(_, Arc<Replica>)| {
                metrics(&node.raft().unwrap()).last_applied == Some(last)
            };
            wait_for("the followers to apply", || nodes.iter().all(has_all).then_some(()));
            Some(())
        });

        drop(nodes.remove(0));

        let leads = |(_, node): &(_, Arc<Replica>)| matches!(*node.leader.borrow(), Leader::Me(_));
        wait_for("a successor", || nodes.iter().any(leads).then_some(()));
    }
}
