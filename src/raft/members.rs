//! An operator's changes to the members, and the reasons to refuse them.
//!
//! Adding a node only makes it a learner. [`rejoin`](super::rejoin) has it vote once it has caught up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use openraft::{ChangeMembers, Precondition};

use super::leader::is_reachable;
use super::{Member, Metrics, Raft, Replica, metrics};
use crate::model::limits::MEMBERS_MAX;
use crate::model::{Error, ErrorKind, MemberChange, Result, check_reachable};

pub(super) type Change = ChangeMembers<u64, Member>;

/// A change that no majority takes would otherwise be waited on for ever.
const COMMIT_PATIENCE: Duration = Duration::from_secs(5);

/// Makes `change`, if the membership is still the one in `now`.
pub(super) async fn commit(raft: &Raft, now: &Metrics, change: Change) -> Result<()> {
    let unchanged = Precondition::LastMembershipLogId {
        last_membership_log_id: *now.membership_config.log_id(),
    };
    let changed = raft.change_membership_if(change, false, [unchanged]);
    match tokio::time::timeout(COMMIT_PATIENCE, changed).await {
        Ok(Ok(_)) => Ok(()),
        _ => Err(Error::unavailable("the members or their leader changed meanwhile")),
    }
}

/// The directories of the node `id`: two, while an emptied one replaces its old self.
fn directories(now: &Metrics, id: u64) -> Result<BTreeSet<u64>> {
    let nodes = now.membership_config.nodes().filter(|(_, member)| member.id == id);
    let found: BTreeSet<_> = nodes.map(|(directory, _)| *directory).collect();
    if found.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, "it is not a member; see `tenure status`"));
    }
    Ok(found)
}

impl Replica {
    pub(super) async fn change(&self, change: MemberChange) -> Result<()> {
        let raft = &self.raft()?;
        let now = &metrics(raft);
        if now.membership_config != now.committed_membership_config
            || now.membership_config.membership().get_joint_config().len() > 1
        {
            return Err(Error::unavailable("another change to the members is under way"));
        }
        match change {
            MemberChange::Add { id, address } => self.add(raft, now, Member { id, address }).await,
            MemberChange::Remove(id) => self.remove(raft, now, id).await,
            MemberChange::Lead(id) => self.lead(raft, now, id).await,
        }
    }

    async fn add(&self, raft: &Raft, now: &Metrics, new: Member) -> Result<()> {
        let Member { id, address } = &new;
        let refuse = |why: String| Err(Error::invalid(why));
        check_reachable(address)?;
        for (_, member) in now.membership_config.nodes() {
            match (member.id == *id, self.peers.address(member)) {
                (true, known) if known == address => return Ok(()),
                (true, known) => {
                    return refuse(format!("it is a member already, at {known}; use another id"));
                }
                (false, known) if known == address => {
                    return refuse(format!("that is the address of node {}", member.id));
                }
                _ => {}
            }
        }
        if now.membership_config.nodes().count() >= MEMBERS_MAX {
            return refuse(format!("a cluster has at most {MEMBERS_MAX} nodes"));
        }
        let me = Member { id: self.settings.id, address: self.settings.address().to_owned() };
        if self.settings.founds_alone() {
            return refuse(format!(
                "node {} would found a second cluster if it lost its disk; restart it with --join",
                me.id
            ));
        }
        if let Err(error) = check_reachable(&me.address) {
            return refuse(format!("{error}; restart node {} with --advertise", me.id));
        }
        if self.peers.address(&new) != address {
            return refuse(format!(
                "the leader's --peers has node {id} at {}; correct that, or use another id",
                self.peers.address(&new)
            ));
        }
        let Some(there) = self.peers.introduce(address).await else {
            return refuse(self.peers.refusal(address).unwrap_or_else(|| {
                format!("no node answers the leader there; first start it with --id {id} --join")
            }));
        };
        if there.id != *id {
            return refuse(format!("the node there has the id {}", there.id));
        }
        if there.cluster.is_some() && there.cluster != self.disk.identity().cluster {
            return refuse(
                "it is in another cluster; start it with --join and an empty --dir".into(),
            );
        }
        // A node that began alone has not been reached at the address on record.
        let is_alone = now.membership_config.nodes().count() == 1;
        let nodes = [(there.directory, new)].into_iter().chain(is_alone.then_some((now.id, me)));
        commit(raft, now, Change::SetNodes(BTreeMap::from_iter(nodes))).await
    }

    async fn remove(&self, raft: &Raft, now: &Metrics, id: u64) -> Result<()> {
        let leaving = directories(now, id)?;
        let voters: BTreeSet<_> = now.membership_config.voter_ids().collect();
        let staying = &voters - &leaving;
        if staying.is_empty() {
            return Err(Error::invalid("it is the only voter"));
        }
        let answers = join_all(staying.iter().map(|voter| self.serves(now, *voter))).await;
        let serving = answers.into_iter().filter(|serves| *serves).count();
        if 2 * serving <= staying.len() {
            return Err(Error::invalid(format!(
                "only {serving} of the {} voters that would remain are up, which is no majority; \
                 bring back or remove those that are down first",
                staying.len()
            )));
        }
        if leaving.contains(&now.id) {
            self.hand_over(raft).await;
            return Err(Error::unavailable("it led, and has handed over; ask again"));
        }
        let learners = Change::RemoveNodes(&leaving - &voters);
        commit(raft, now, Change::Batch(vec![learners, Change::ReplaceAllVoters(staying)])).await
    }

    async fn lead(&self, raft: &Raft, now: &Metrics, id: u64) -> Result<()> {
        let own = directories(now, id)?;
        let heir = now.membership_config.voter_ids().find(|voter| own.contains(voter));
        let heir =
            heir.ok_or_else(|| Error::invalid("it is a learner, and has yet to catch up"))?;
        if heir == now.id {
            return Ok(());
        }
        if !self.serves(now, heir).await {
            return Err(Error::invalid("it does not answer the leader"));
        }
        if self.pass_to(raft, heir).await != Some(heir) {
            return Err(Error::unavailable("it did not win the election"));
        }
        Ok(())
    }

    /// Whether a member is in service just now. Its last heartbeat alone may be from before it died.
    async fn serves(&self, now: &Metrics, directory: u64) -> bool {
        let Some(member) = now.membership_config.get_node(&directory) else { return false };
        directory == now.id
            || is_reachable(now, directory)
                && (self.peers.introduce(self.peers.address(member)).await)
                    .is_some_and(|there| there.directory == directory && there.in_service)
    }
}
