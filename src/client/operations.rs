//! Running a cluster: changing its members, and taking backups.

use std::time::Duration;

use super::Client;
use crate::model::{Backup, Error, ErrorKind, Member, MemberChange, Result, port_of};

/// How often a learner's progress is asked after.
const PROGRESS_POLL: Duration = Duration::from_millis(100);

impl Client {
    /// Takes in the node that runs at `address` with the id `id`, and waits until it votes.
    ///
    /// It learns the state first, for as long as that takes, and `progress` hears how far it is.
    /// If this is cancelled meanwhile, the cluster carries on; [`remove_member`](Self::remove_member)
    /// undoes it.
    pub async fn add_member(
        &self,
        id: u64,
        address: impl Into<String>,
        mut progress: impl FnMut(&Member),
    ) -> Result<()> {
        let address = address.into();
        port_of(&address)?;
        self.change_members(MemberChange::Add { id, address }).await?;
        loop {
            let status = self.status().await?;
            // The learner comes last, if it is to replace a voter with the same id.
            match status.members.iter().rfind(|member| member.id == id) {
                _ if !status.quorum => {}
                Some(member) if member.voter => return Ok(()),
                Some(member) => progress(member),
                None => {
                    let message = format!("node {id} was removed before it had caught up");
                    return Err(Error::new(ErrorKind::NotFound, message));
                }
            }
            self.on_driver(|shared| async move {
                shared.clock.sleep_until(shared.clock.now() + PROGRESS_POLL).await;
                Ok(())
            })
            .await?;
        }
    }

    /// Removes a member, unless those that remain and answer would be no majority.
    pub async fn remove_member(&self, id: u64) -> Result<()> {
        let was_member = self.status().await?.members.iter().any(|member| member.id == id);
        match self.change_members(MemberChange::Remove(id)).await {
            // The answer to an earlier attempt was lost.
            Err(error) if was_member && error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Passes the leadership to a voter. That costs no guard and no place in a queue.
    pub async fn lead(&self, id: u64) -> Result<()> {
        self.change_members(MemberChange::Lead(id)).await
    }

    /// Copies the whole cluster's state, whatever this client's prefix, while the cluster serves on.
    /// It has every write that was acknowledged before the call.
    pub async fn backup(&self) -> Result<Backup> {
        // A large state takes the leader longer to pack than the limit on a call allows.
        self.on_driver(|shared| async move { shared.provider.backup().await }).await
    }

    async fn change_members(&self, change: MemberChange) -> Result<()> {
        let doing = format!("cannot {change}");
        let attempt = move |provider: std::sync::Arc<dyn crate::provider::Provider>| {
            let change = change.clone();
            async move { provider.change_members(change).await }
        };
        self.ask(true, attempt).await.map_err(|error| error.context(doing))
    }
}
