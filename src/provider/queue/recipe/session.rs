//! What a session's tasks share: its store, with calls that are tried for as long as it lives.

use std::collections::{BTreeSet, HashMap};
use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::View;
use super::batches::Batches;
use super::crowds::Crowds;
use super::entry::{Record, encode, not_held, revoked};
use super::permits::Usher;
use super::seats::Seats;
use crate::clock::Moment;
use crate::model::{ClaimId, ErrorKind, Event, Key, Origin, Reply, RequestNo, Result};
use crate::provider::queue::store::{Life, Node, Timer, Write, Writer};

pub(super) struct Session {
    pub id: i64,
    pub ttl: Duration,
    pub origin: Arc<Origin>,
    pub view: View,
    pub writer: Arc<dyn Writer>,
    pub events: mpsc::UnboundedSender<Vec<Event>>,
    /// Cancelled once the store says that the session has ended, or it cannot go on.
    pub ended: CancellationToken,
    /// Changes when somebody may have revoked one of its claims.
    pub bell: watch::Sender<()>,
    /// Claims whose entries are on a timer, not the session, and until when that is sure to run.
    pub off_session: watch::Sender<BTreeSet<(Moment, ClaimId)>>,
    pub ushers: Mutex<HashMap<Key, Weak<Usher>>>,
    pub seats: Mutex<Seats>,
    pub batches: Batches,
    pub crowds: Crowds,
}

/// What came of a conditional write.
pub(super) enum Written {
    /// With the new versions.
    Yes(Vec<i64>),
    No,
    /// It was refused, perhaps only because an earlier attempt had succeeded.
    Perhaps,
}

impl Session {
    pub fn tell(&self, event: Event) {
        _ = self.events.send(vec![event]);
    }

    pub fn reply(&self, number: RequestNo, outcome: Result<Reply>) {
        self.tell(Event::Reply(number, outcome));
    }

    pub fn now(&self) -> Moment {
        self.view.clock.now()
    }

    /// Makes `attempt` until the store answers. If the session has ended, this never returns.
    pub async fn persist<T, F>(&self, attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.persist_counting(attempt).await.map(|(value, _)| value)
    }

    /// The same, with the number of attempts that failed.
    pub async fn persist_counting<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<(T, u32)>
    where
        F: Future<Output = Result<T>>,
    {
        let mut failures: u32 = 0;
        loop {
            match self.unless_ended(attempt()).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    tracing::debug!(%error, "trying again");
                    failures = failures.saturating_add(1);
                    let pause = Duration::from_millis((2 << failures.min(6)).min(100));
                    self.view.clock.sleep_until(self.now() + pause).await;
                }
                outcome => return outcome.map(|value| (value, failures)),
            }
        }
    }

    async fn unless_ended<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        match call.await {
            Err(error) if error.kind() == ErrorKind::Lost => self.end().await,
            outcome => outcome,
        }
    }

    /// Ends the session, which drops the caller.
    pub async fn end<T>(&self) -> T {
        self.ended.cancel();
        pending().await
    }

    pub async fn get(&self, path: &str) -> Result<Option<Node>> {
        self.persist(|| self.view.reader.get(path)).await
    }

    /// Those of `paths` that exist.
    pub async fn get_all(&self, paths: &[String]) -> Result<Vec<Node>> {
        let nodes = try_join_all(paths.iter().map(|path| self.get(path))).await?;
        Ok(nodes.into_iter().flatten().collect())
    }

    /// Reads a claim's entries again. Fails as `NotHeld`, and keeps them, if any is gone.
    pub async fn reread(&self, nodes: &mut Vec<Node>) -> Result<()> {
        let paths: Vec<_> = nodes.iter().map(|node| node.path.clone()).collect();
        let fresh = self.get_all(&paths).await?;
        if fresh.len() < nodes.len() {
            return Err(not_held());
        }
        *nodes = fresh;
        Ok(())
    }

    pub async fn write(&self, writes: &[Write]) -> Result<Written> {
        Ok(match self.persist_counting(|| self.writer.write(writes)).await? {
            (Some(versions), _) => Written::Yes(versions),
            (None, 0) => Written::No,
            (None, _) => Written::Perhaps,
        })
    }

    /// Changes the records of a claim's entries, together with the `first` writes, if none has
    /// changed since it was read. Fails as `NotHeld` if the claim was revoked.
    pub async fn try_amend(
        &self,
        mut first: Vec<Write>,
        nodes: &mut [Node],
        life: Life,
        change: &(impl Fn(&mut Record) + Sync),
    ) -> Result<Written> {
        let skipped = first.len();
        for node in nodes.iter() {
            let mut record = Record::of(node);
            if record.revoked {
                return Err(revoked(ErrorKind::NotHeld));
            }
            change(&mut record);
            first.push(Write::update(node, encode(&record), life));
        }
        let written = self.write(&first).await?;
        if let Written::Yes(versions) = &written {
            for (node, (write, version)) in
                nodes.iter_mut().zip(first.into_iter().zip(versions).skip(skipped))
            {
                (node.data, node.version) = (write.data.unwrap_or_default(), *version);
            }
        }
        Ok(written)
    }

    /// Changes the records of a claim's entries. Fails as `NotHeld` if it has ended or was revoked.
    pub async fn amend(
        &self,
        nodes: &mut Vec<Node>,
        life: Life,
        change: impl Fn(&mut Record) + Sync,
    ) -> Result<()> {
        while !matches!(self.try_amend(Vec::new(), nodes, life, &change).await?, Written::Yes(_)) {
            if let Life::Timer(timer) = life {
                self.time_left(timer).await?.ok_or_else(not_held)?;
            }
            self.reread(nodes).await?;
        }
        Ok(())
    }

    pub async fn start_timer(&self, length: Duration) -> Result<Timer> {
        self.persist(|| self.writer.start_timer(length)).await
    }

    pub async fn time_left(&self, timer: Timer) -> Result<Option<Duration>> {
        self.persist(|| self.writer.time_left(timer)).await
    }

    pub async fn renew(&self) -> Result<()> {
        self.persist(|| self.writer.renew()).await
    }

    /// Waits until the node at `path` may no longer be at `version`.
    pub async fn until_changed(&self, path: &str, version: Option<i64>) -> Result<()> {
        // The watch starts first and from the present, so that no change falls before it, and it
        // needs no history that the store may have compacted.
        let mut signs = self.persist(|| self.view.reader.watch_node(path)).await?;
        if self.get(path).await?.map(|node| node.version) == version {
            signs.next().await;
        }
        Ok(())
    }
}
