//! The service as a [`Link`]: it answers if this node leads, and passes calls on if another does.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::stream::{BoxStream, StreamExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::stream::deposed;
use super::{Leader, Service, watchers};
use crate::model::{
    Answer, Backup, Error, ErrorKind, Freshness, Leadership, MemberChange, Query, Result, Status,
};
use crate::wire::{Attached, Changes, Frame, Hello, Link, Located, pb};

/// How long a call waits for there to be a leader, and for a majority to confirm one. An election
/// fits, so callers ride it out; a node without a quorum says so promptly.
const PATIENCE: Duration = Duration::from_secs(1);
const REREAD_PAUSE: Duration = Duration::from_millis(20);
/// How long a leader is given to change the members.
const CHANGE_PATIENCE: Duration = Duration::from_secs(10);
/// How long a call waits for the leader to change.
const LONG_POLL: Duration = Duration::from_secs(30);

pub(super) struct Front {
    pub service: Service,
    pub forwards: bool,
}

fn no_quorum() -> Error {
    Error::unavailable("the cluster has no leader: this node cannot reach a majority")
}

async fn in_time<T>(needs_majority: impl Future<Output = T>) -> Result<T> {
    timeout(PATIENCE, needs_majority).await.map_err(|_| no_quorum())
}

impl Front {
    async fn wait_for(
        &self,
        patience: Duration,
        wanted: impl Fn(&Leader) -> bool,
    ) -> Result<Leader> {
        let mut leaders = self.service.leader.clone();
        match timeout(patience, leaders.wait_for(wanted)).await {
            Ok(Ok(leader)) => Ok(leader.clone()),
            Ok(Err(_)) => Err(Error::unavailable("the node has stopped")),
            Err(_) => Err(no_quorum()),
        }
    }

    /// A leader that this call may be given to.
    async fn leader(&self) -> Result<Leader> {
        match self.wait_for(PATIENCE, |leader| leader.leadership().is_some()).await? {
            Leader::Other { .. } if !self.forwards => Err(deposed()),
            leader => Ok(leader),
        }
    }

    /// Resolves when `leadership` no longer stands. A stalled leader would never fail a call itself.
    fn ended(&self, leadership: Leadership) -> impl Future<Output = ()> + use<> {
        let mut leaders = self.service.leader.clone();
        async move { drop(leaders.wait_for(|leader| leader.leadership() != Some(leadership)).await) }
    }

    async fn forward<T>(
        &self,
        leadership: Leadership,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            result = call => result,
            () = self.ended(leadership) => Err(deposed()),
        }
    }

    /// Makes a read again while there is patience left: a leader may be slow to be confirmed, or be
    /// replaced meanwhile. That is left to the node that the caller reached.
    async fn riding_out<T, F: Future<Output = Result<T>>>(
        &self,
        read: impl Fn() -> F,
    ) -> Result<T> {
        let until = Instant::now() + PATIENCE;
        let mut outcome = read().await;
        while self.forwards && outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Unavailable)
        {
            let again = sleep(REREAD_PAUSE).then(|()| read());
            let Ok(next) = timeout_at(until, again).await else { break };
            outcome = next;
        }
        outcome
    }

    async fn current_answer(&self, query: &Query) -> Result<Answer> {
        if let Leader::Other { leadership, link, .. } = self.leader().await? {
            return self.forward(leadership, link.query(query.clone(), Freshness::Current)).await;
        }
        // Believing that it leads proves nothing: a cut-off leader believes so too. And a holder
        // that was told early must find itself, not the one before it.
        tokio::try_join!(self.catch_up(), in_time(self.service.machine.hand_overs_applied()))?;
        self.service.machine.lock().state.query(query)
    }

    /// The status according to a leader that a majority has confirmed.
    async fn leaders_status(&self) -> Result<Status> {
        let Leader::Other { leadership, link, .. } = self.leader().await? else {
            return self.catch_up().await.map(|()| self.own_status(true));
        };
        let status = self.forward(leadership, link.status()).await?;
        if status.quorum { Ok(status) } else { Err(no_quorum()) }
    }

    async fn catch_up(&self) -> Result<()> {
        in_time(self.service.log.catch_up()).await?
    }

    fn own_status(&self, quorum: bool) -> Status {
        let status = self.service.log.status();
        let state = &self.service.machine.lock().state;
        Status { quorum, sessions: state.session_count(), claims: state.claim_count(), ..status }
    }
}

#[async_trait]
impl Link for Front {
    async fn locate(&self, after: Option<Leadership>) -> Result<Located> {
        let patience = if after.is_some() { LONG_POLL } else { PATIENCE };
        match self.wait_for(patience, |leader| leader.leadership() > after).await? {
            Leader::Me(leadership) => Ok(Located { leadership, elsewhere: None }),
            Leader::Other { leadership, address, .. } => {
                Ok(Located { leadership, elsewhere: Some(address) })
            }
            Leader::Unknown => Err(no_quorum()),
        }
    }

    async fn attach(&self, hello: Hello, frames: BoxStream<'static, Frame>) -> Result<Attached> {
        let Leader::Other { leadership, link, .. } = self.leader().await? else {
            return super::stream::attach(&self.service.machine, hello, frames).await;
        };
        let Attached { session, events } =
            self.forward(leadership, link.attach(hello, frames)).await?;
        Ok(Attached { session, events: Box::pin(events.take_until(self.ended(leadership))) })
    }

    async fn query(&self, query: Query, freshness: Freshness) -> Result<Answer> {
        match freshness {
            Freshness::Current => self.riding_out(|| self.current_answer(&query)).await,
            Freshness::Stale => self.service.machine.lock().state.query(&query),
        }
    }

    async fn watch(&self, prefix: String) -> Result<Changes> {
        self.leader().await?;
        watchers::watch(&self.service.machine, prefix)
    }

    async fn status(&self) -> Result<Status> {
        let status = self.riding_out(|| self.leaders_status()).await;
        Ok(status.unwrap_or_else(|_| self.own_status(false)))
    }

    async fn stats(&self) -> Result<pb::StatsResponse> {
        let leader = self.service.leader.borrow().clone();
        match leader {
            Leader::Other { leadership, link, .. } if self.forwards => {
                self.forward(leadership, link.stats()).await
            }
            _ => Ok(self.service.stats().await),
        }
    }

    async fn change_members(&self, change: MemberChange) -> Result<()> {
        let Leader::Other { link, .. } = self.leader().await? else {
            self.catch_up().await?;
            return self.service.log.change_members(change).await;
        };
        // Not cut short by a new leader, as that may be the very change that was asked for.
        let changed = timeout(CHANGE_PATIENCE, link.change_members(change)).await;
        changed.map_err(|_| Error::unavailable("the leader did not answer"))?
    }

    async fn backup(&self) -> Result<Backup> {
        if let Leader::Other { leadership, link, .. } = self.leader().await? {
            return self.forward(leadership, link.backup()).await;
        }
        self.catch_up().await?;
        self.service.log.backup().await
    }
}
