//! Making and deleting entries. Single-key claims that are ready together share one write, which
//! costs a store little more than any one of them would.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use futures_util::StreamExt;
use futures_util::future::{join, join_all};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::session::Session;
use crate::model::{ErrorKind, Result};
use crate::provider::queue::store::{ATOMIC_WRITES_MAX, Joined, Node, Place, Ticket};

/// A job waits only if this many writes of its kind are under way, and then goes with all that have.
const WRITES_AT_ONCE: usize = 4;

type Job<T, A> = (T, oneshot::Sender<A>);

/// Where a session's claims hand in their jobs.
pub(super) struct Batches {
    joins: mpsc::UnboundedSender<Job<Place, Result<Joined>>>,
    removals: mpsc::UnboundedSender<Job<Node, bool>>,
}

/// The other end of [`Batches`].
pub(super) struct Jobs {
    joins: mpsc::UnboundedReceiver<Job<Place, Result<Joined>>>,
    removals: mpsc::UnboundedReceiver<Job<Node, bool>>,
}

pub(super) fn channel() -> (Batches, Jobs) {
    let (joins, removals) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    (
        Batches { joins: joins.0, removals: removals.0 },
        Jobs { joins: joins.1, removals: removals.1 },
    )
}

/// Has `work` answer the jobs, a batch at a time and in order.
async fn serve<T, A, F: Future<Output = Vec<A>>>(
    jobs: mpsc::UnboundedReceiver<Job<T, A>>,
    work: impl Fn(Vec<T>) -> F,
) {
    let batches = UnboundedReceiverStream::new(jobs).ready_chunks(ATOMIC_WRITES_MAX);
    let answer = |batch: Vec<Job<T, A>>| {
        let (items, askers): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let answers = work(items);
        async move {
            for (asker, answer) in askers.into_iter().zip(answers.await) {
                _ = asker.send(answer);
            }
        }
    };
    batches.for_each_concurrent(WRITES_AT_ONCE, answer).await;
}

impl Session {
    /// Makes a claim's entries exactly once.
    pub async fn join(&self, places: Vec<Place>) -> Result<Vec<Joined>> {
        match <[Place; 1]>::try_from(places) {
            Ok([place]) => Ok(vec![self.hand_in(&self.batches.joins, place).await?]),
            // One such claim may be as large as a write can be.
            Err(places) => self.make(&Ticket::new(places)).await,
        }
    }

    /// Deletes a claim's entries. False if some were already gone.
    pub async fn remove(&self, nodes: Vec<Node>) -> bool {
        match <[Node; 1]>::try_from(nodes) {
            Ok([node]) => self.hand_in(&self.batches.removals, node).await,
            Err(nodes) => !self.delete(nodes).await.contains(&false),
        }
    }

    /// Does the jobs that are handed in, for as long as it is polled.
    pub async fn serve_batches(&self, Jobs { joins, removals }: Jobs) {
        let joins = serve(joins, |places| self.make_each(places));
        join(joins, serve(removals, |nodes| self.delete(nodes))).await;
    }

    async fn hand_in<T, A>(&self, jobs: &mpsc::UnboundedSender<Job<T, A>>, item: T) -> A {
        let (asker, answer) = oneshot::channel();
        _ = jobs.send((item, asker));
        match answer.await {
            Ok(answer) => answer,
            Err(_) => self.end().await,
        }
    }

    /// Makes the entries of as many claims.
    async fn make_each(&self, places: Vec<Place>) -> Vec<Result<Joined>> {
        let ticket = Ticket::new(places);
        // Claims of one write have one token, so they must not meet.
        if ticket.places.len() > 1
            && are_apart(&ticket.places)
            && let Ok(joined) = self.make(&ticket).await
        {
            return joined.into_iter().map(Ok).collect();
        }
        // A refusal may be about only one of them.
        let attempt = ticket.attempt.into_inner();
        let alone = |place| async move {
            let ticket = Ticket { attempt: attempt.into(), places: vec![place] };
            Ok(self.make(&ticket).await?.remove(0))
        };
        join_all(ticket.places.into_iter().map(alone)).await
    }

    /// If this fails, it has made nothing.
    async fn make(&self, ticket: &Ticket) -> Result<Vec<Joined>> {
        let attempt = || async {
            let error = match self.writer.join(ticket).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => error,
                outcome => return outcome,
            };
            // Entries that nobody knows of would hold for as long as the session lives.
            let Ok(made) = self.persist(|| self.writer.recover(ticket)).await else {
                return self.end().await;
            };
            if made.len() == ticket.places.len() {
                return Ok(made.into_iter().map(|node| (node, None)).collect());
            }
            self.delete(made).await;
            ticket.attempt.fetch_add(1, Ordering::Relaxed);
            Err(error)
        };
        self.persist(attempt).await
    }

    /// Whether each was there, as far as that can be known.
    async fn delete(&self, nodes: Vec<Node>) -> Vec<bool> {
        if nodes.is_empty() {
            return Vec::new();
        }
        match self.persist_counting(|| self.writer.remove(&nodes)).await {
            Ok((were_there, 0)) => were_there,
            Ok(_) => vec![true; nodes.len()],
            Err(error) => {
                tracing::warn!(%error, "cannot remove a claim, so its session is ended");
                self.end().await
            }
        }
    }
}

/// Whether no two are in one directory. Under compat, distinct keys may name the same one.
pub(super) fn are_apart(places: &[Place]) -> bool {
    let mut seen = HashSet::new();
    places.iter().all(|place| seen.insert(&place.directory))
}
