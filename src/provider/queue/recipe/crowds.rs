//! One read of a lock's queue for a crowd of a session's claims.
//!
//! A store goes through the whole queue to answer for any part of it. If each of a crowd asked by
//! itself, the reads of a long queue would all run out of time, and be made again for ever.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::entry::Record;
use super::session::Session;
use crate::model::{Mode, Result};
use crate::provider::queue::store::{Line, Node, Reach, parent};

/// This many reads of a part of one queue may be under way. Those who come meanwhile share one.
const OWN_READS_MAX: usize = 4;

/// The queues that are being read, by their directories, and by how many.
#[derive(Default)]
pub(super) struct Crowds(Mutex<HashMap<String, (Arc<Crowd>, usize)>>);

struct Crowd {
    own_reads: Semaphore,
    shared_reads_begun: AtomicU64,
    /// The last shared read, and its number. It is locked during the next.
    latest: tokio::sync::Mutex<Option<(u64, Whole)>>,
}

/// One claim's part in a crowd. The last to go frees what was read.
struct Member<'a> {
    crowds: &'a Crowds,
    directory: &'a str,
    crowd: Arc<Crowd>,
}

impl Crowds {
    fn join<'a>(&'a self, directory: &'a str) -> Member<'a> {
        let new = || {
            let own_reads = Semaphore::new(OWN_READS_MAX);
            Arc::new(Crowd { own_reads, shared_reads_begun: 0.into(), latest: None.into() })
        };
        let mut crowds = self.0.lock();
        let (crowd, members) = crowds.entry(directory.into()).or_insert_with(|| (new(), 0));
        *members += 1;
        Member { crowds: self, directory, crowd: crowd.clone() }
    }
}

impl Drop for Member<'_> {
    fn drop(&mut self) {
        let mut crowds = self.crowds.0.lock();
        let (_, members) = crowds.get_mut(self.directory).expect("it has this member");
        *members -= 1;
        if *members == 0 {
            crowds.remove(self.directory);
        }
    }
}

impl Session {
    /// `own` as it is now, and enough of the `limit` nodes ahead of it to have the nearest that
    /// conflicts with `mode`. None if it is gone.
    pub async fn ahead(
        &self,
        own: &Node,
        mode: Mode,
        limit: usize,
    ) -> Result<Option<(Node, Line)>> {
        let part = self.persist(|| self.view.reader.ahead(own, limit));
        self.read_queue(parent(&own.path), part, |whole| whole.ahead(own, mode)).await
    }

    /// The first `count` nodes of a queue.
    pub async fn first(&self, directory: &str, count: usize) -> Result<Line> {
        let part = self.persist(|| self.view.reader.list(directory, Reach::First(count)));
        self.read_queue(directory, part, |whole| whole.first(count)).await
    }

    /// Reads `part`, or takes it from a read of the whole that began after this call.
    async fn read_queue<T>(
        &self,
        directory: &str,
        part: impl Future<Output = Result<T>>,
        take: impl FnOnce(&Whole) -> T,
    ) -> Result<T> {
        let member = self.crowds.join(directory);
        let Crowd { own_reads, shared_reads_begun, latest } = &*member.crowd;
        if let Ok(_turn) = own_reads.try_acquire() {
            return part.await;
        }
        let begun_before = shared_reads_begun.load(SeqCst);
        let mut latest = latest.lock().await;
        if let Some((_, whole)) = latest.as_ref().filter(|(number, _)| *number > begun_before) {
            return Ok(take(whole));
        }
        let number = shared_reads_begun.fetch_add(1, SeqCst) + 1;
        let line = self.persist(|| self.view.reader.list(directory, Reach::All)).await?;
        Ok(take(&latest.insert((number, Whole::new(line.nodes))).1))
    }
}

/// A queue, indexed so that each claim finds its part at once.
struct Whole {
    nodes: Vec<Node>,
    places: HashMap<String, usize>,
    /// The places of the exclusive entries, in order.
    exclusive: Vec<usize>,
}

impl Whole {
    fn new(nodes: Vec<Node>) -> Self {
        let places = nodes.iter().map(|node| node.path.clone()).zip(0..).collect();
        let is_exclusive = |place: &usize| Record::of(&nodes[*place]).mode == Mode::Exclusive;
        Self { exclusive: (0..nodes.len()).filter(is_exclusive).collect(), places, nodes }
    }

    fn ahead(&self, own: &Node, mode: Mode) -> Option<(Node, Line)> {
        let place = *self.places.get(&own.path)?;
        let nearest = match mode {
            Mode::Exclusive => place.checked_sub(1),
            Mode::Shared => {
                self.exclusive[..self.exclusive.partition_point(|it| *it < place)].last().copied()
            }
        };
        let nodes = Vec::from_iter(nearest.map(|it| self.nodes[it].clone()));
        let line = Line { nodes, total: self.nodes.len(), more: nearest.is_some() };
        Some((self.nodes[place].clone(), line))
    }

    fn first(&self, count: usize) -> Line {
        let nodes = self.nodes.iter().take(count).cloned().collect();
        Line { nodes, total: self.nodes.len(), more: self.nodes.len() > count }
    }
}
