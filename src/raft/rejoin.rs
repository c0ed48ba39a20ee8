//! The leader's duty towards learners: a node that has come back empty becomes one, and any that has
//! caught up votes, in place of its old self if it had one.
//!
//! Each step follows from the membership alone, so a new leader carries on where the last left off.
//! The leader only believes what it finds at a member's own address, so a process that was started
//! elsewhere with the same id evicts nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use openraft::LogIdOptionExt;

use super::leader::is_reachable;
use super::members::{Change, commit};
use super::{Metrics, Raft, Replica, metrics};

const ROUND: Duration = Duration::from_millis(100);

impl Replica {
    pub(super) async fn take_back_emptied_nodes(&self, raft: &Raft) {
        let mut committed_before = 0;
        loop {
            tokio::time::sleep(ROUND).await;
            let now = metrics(raft);
            // Under load a learner is always a little behind, so judge it by the round before.
            let committed = now.local_committed.next_index();
            let goal = std::mem::replace(&mut committed_before, committed);
            if !now.state.is_leader() || now.membership_config != now.committed_membership_config {
                continue;
            }
            let change = match promotion(&now, goal) {
                None => self.newcomer(&now).await,
                promotion => promotion,
            };
            let Some(change) = change else { continue };
            if let Err(error) = commit(raft, &now, change).await {
                tracing::debug!(%error, "a membership change failed and will be tried again");
            }
        }
    }

    /// Makes a learner of a new directory that answers in a silent member's place.
    async fn newcomer(&self, now: &Metrics) -> Option<Change> {
        let membership = now.membership_config.membership();
        let silent = membership.nodes().filter(|(directory, _)| !is_reachable(now, **directory));
        let answers = join_all(silent.map(|(_, member)| async move {
            Some((member, self.peers.introduce(self.peers.address(member)).await?))
        }));
        let (member, there) = answers.await.into_iter().flatten().find(|(member, there)| {
            there.id == member.id
                && membership.get_node(&there.directory).is_none()
                && (there.cluster.is_none() || there.cluster == self.disk.identity().cluster)
        })?;
        tracing::info!("node {} is back with a new directory, and joins as a learner", member.id);
        // It may have been emptied again while it was still learning.
        let is_same_node =
            |learner: &u64| membership.get_node(learner).is_some_and(|it| it.id == member.id);
        Some(Change::Batch(vec![
            Change::RemoveNodes(membership.non_write_voter_ids().filter(is_same_node).collect()),
            Change::AddNodes(BTreeMap::from([(there.directory, member.clone())])),
        ]))
    }
}

/// Makes a voter of a learner that has the first `goal` entries, in place of any silent voter with
/// the same id, or completes a change that was interrupted.
fn promotion(now: &Metrics, goal: u64) -> Option<Change> {
    let membership = now.membership_config.membership();
    if let [_, new] = &membership.get_joint_config()[..] {
        return Some(Change::ReplaceAllVoters(new.clone()));
    }
    let id = |directory: u64| membership.get_node(&directory).map(|member| member.id);
    membership.non_write_voter_ids().find_map(|learner| {
        let old = membership.voter_ids().find(|voter| id(*voter) == id(learner));
        let matched = (*now.replication.as_ref()?.get(&learner)?)?;
        if matched.index + 1 < goal
            || !is_reachable(now, learner)
            || old.is_some_and(|old| is_reachable(now, old))
        {
            return None;
        }
        tracing::info!("node {} has caught up, and votes", id(learner)?);
        let others = membership.voter_ids().filter(|voter| Some(*voter) != old);
        Some(Change::ReplaceAllVoters(others.chain([learner]).collect::<BTreeSet<_>>()))
    })
}
