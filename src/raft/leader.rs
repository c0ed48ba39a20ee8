//! Who leads: telling the service, describing the cluster, and handing over.

use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, LogIdOptionExt, LogIndexOptionExt};
use tokio::time::{Instant, MissedTickBehavior};

use super::{HEARTBEAT, Metrics, Raft, Replica, SILENCE, metrics};
use crate::model::{self, Leadership, Status};
use crate::service::Leader;
use crate::wire::GrpcLink;

const HAND_OVER_PATIENCE: Duration = Duration::from_secs(1);

/// Whether this node is the member, or leads and has heard from it lately.
pub(super) fn is_reachable(now: &Metrics, member: u64) -> bool {
    let heard = now.heartbeat.as_ref().and_then(|heard| heard.get(&member)?.as_ref());
    member == now.id || heard.is_some_and(|at| at.elapsed() < SILENCE)
}

/// The leadership that this node's vote names, if it still shows signs of life. openraft lets a
/// cut-off leader keep its role, and a cut-off follower its leader, for ever.
fn live_leadership(now: &Metrics, confirmed: Instant) -> Option<Leadership> {
    let leader = now.vote.leader_id;
    let is_live = if leader.node_id == now.id {
        now.state.is_leader()
            && (confirmed.elapsed() < SILENCE || now.membership_config.voter_ids().eq([now.id]))
    } else {
        now.last_leader_contact.is_some_and(|at| at.elapsed() < SILENCE)
    };
    (now.vote.committed && is_live)
        .then_some(Leadership { term: leader.term, node: leader.node_id })
}

impl Replica {
    /// Keeps the service told, until Raft stops.
    pub(super) async fn follow_leadership(&self, raft: &Raft) {
        let (all, mut changes) = (raft.metrics(), raft.server_metrics());
        let mut ticks = tokio::time::interval(HEARTBEAT);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut seen, mut confirmed, mut told) = (None, Instant::now(), None);
        loop {
            {
                let now = all.borrow_watched();
                // Count from when an acknowledgement arrives. openraft dates it by its request,
                // which on a slow disk is long past.
                let latest = Some((now.vote, now.last_quorum_acked));
                if std::mem::replace(&mut seen, latest) != latest {
                    confirmed = Instant::now();
                }
                let leadership = live_leadership(&now, confirmed);
                if leadership != told {
                    let leader = leadership.and_then(|it| self.leader_for(&now, it));
                    // A learner may hear from a leader before it has a membership to look it up in.
                    let known = leadership.filter(|_| leader.is_some());
                    if std::mem::replace(&mut told, known) != known {
                        if known.is_none() {
                            tracing::info!("node {} knows of no leader", self.settings.id);
                        }
                        self.leader.send_replace(leader.unwrap_or_default());
                    }
                }
            }
            tokio::select! {
                biased;
                changed = changes.changed() => if changed.is_err() { return },
                _ = ticks.tick() => {}
            }
        }
    }

    fn leader_for(&self, now: &Metrics, leadership: Leadership) -> Option<Leader> {
        let member = now.membership_config.get_node(&leadership.node)?;
        tracing::info!(term = leadership.term, "node {} leads", member.id);
        if leadership.node == now.id {
            return Some(Leader::Me(leadership));
        }
        let address = self.peers.address(member).to_owned();
        let link = Arc::new(GrpcLink::forwarding(self.peers.connect(&address).ok()?));
        Some(Leader::Other { leadership, address, link })
    }

    /// If this node leads, passes that to the voter that is furthest along.
    pub(super) async fn hand_over(&self, raft: &Raft) {
        let now = metrics(raft);
        let Some(matched) = now.replication.as_ref().filter(|_| now.state.is_leader()) else {
            return;
        };
        let heirs =
            now.membership_config.voter_ids().filter(|it| *it != now.id && is_reachable(&now, *it));
        let Some(heir) = heirs.max_by_key(|heir| matched.get(heir).copied().flatten()) else {
            return;
        };
        if self.pass_to(raft, heir).await.is_none() {
            tracing::warn!("no successor took over in time; the others will hold an election");
        }
    }

    /// Gives up the leadership in favour of `heir`, and says who has it next.
    pub(super) async fn pass_to(&self, raft: &Raft, heir: u64) -> Option<u64> {
        let mine = metrics(raft).vote;
        _ = raft.trigger().transfer_leader(heir).await;
        let has_passed = |then: &Metrics| then.vote.committed && then.vote != mine;
        let then = raft.wait(Some(HAND_OVER_PATIENCE)).metrics(has_passed, "hand-over").await;
        Some(then.ok()?.vote.leader_id.node_id)
    }

    pub(super) fn describe(&self) -> Status {
        let cluster = self.disk.identity().cluster.map(|id| format!("{id:016x}"));
        let now = self.raft().ok().map(|raft| metrics(&raft));
        let leader = match &*self.leader.borrow() {
            Leader::Unknown => None,
            Leader::Me(leadership) | Leader::Other { leadership, .. } => Some(leadership.node),
        };
        let mut members = now.as_ref().map_or_else(Vec::new, |now| self.members(now, leader));
        if members.is_empty() {
            members.extend(self.settings.peers.iter().map(|(&id, address)| model::Member {
                id,
                address: address.clone(),
                reachable: id == self.settings.id,
                ..Default::default()
            }));
        }
        members.sort_by_key(|member| (member.id, !member.voter));
        Status {
            cluster: cluster.unwrap_or_default(),
            node: self.settings.id,
            leader: now.as_ref().and_then(|now| Some(now.membership_config.get_node(&leader?)?.id)),
            term: now.map_or(0, |now| now.current_term),
            members,
            ..Default::default()
        }
    }

    fn members(&self, now: &Metrics, leader: Option<u64>) -> Vec<model::Member> {
        // Until the change that brings a voter in is committed whole, the old voters' majority is
        // needed too, and an operator who counted on the new one could lose the quorum.
        let committed = now.committed_membership_config.membership().get_joint_config();
        let old_voters = committed.first().filter(|_| now.state.is_leader());
        let describe = |(&directory, member): (&u64, &super::Member)| {
            let matched = now.replication.as_ref().and_then(|matched| *matched.get(&directory)?);
            let lag = matched
                .map(|_| now.last_log_index.next_index().saturating_sub(matched.next_index()));
            model::Member {
                id: member.id,
                address: self.peers.address(member).to_owned(),
                voter: now.membership_config.voter_ids().any(|voter| voter == directory)
                    && old_voters.is_none_or(|voters| voters.contains(&directory)),
                reachable: is_reachable(now, directory) || leader == Some(directory),
                lag: if leader == Some(directory) { Some(0) } else { lag },
            }
        };
        now.membership_config.nodes().map(describe).collect()
    }
}
