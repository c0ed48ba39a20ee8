//! What the recipe needs of a store.
//!
//! `Unavailable` means that a call may be made again, and that a write may or may not have taken
//! effect. `Lost` means that the session has ended.

use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use super::layout::Layout;
use crate::model::{ClaimId, Error, ErrorKind, Freshness, Mode, Result, Status};

/// A key of etcd, or a znode.
#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    pub path: String,
    /// The number of the write that made it. It rises over the whole store.
    pub born: u64,
    /// Changes with every write to it.
    pub version: i64,
    pub data: Vec<u8>,
    /// The session or timer that it ends with, or 0.
    pub owner: i64,
    /// When it was made, by the store's wall clock, if the store keeps that.
    pub created_us: Option<u64>,
    /// Whether its name says that another tool holds it shared.
    pub is_foreign_reader: bool,
}

/// Some of a directory's nodes, in queue order.
#[derive(Debug, Default)]
pub(super) struct Line {
    pub nodes: Vec<Node>,
    /// How many the directory has.
    pub total: usize,
    /// Whether the limit left out some that were asked for.
    pub more: bool,
}

/// How much of a directory to read.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    All,
    First(usize),
}

/// How many of the nodes just ahead of an entry are read at first. One of them nearly always
/// conflicts, so a long queue costs little more to join than a short one.
pub(super) const NEAR: usize = 16;

/// An entry that is to be made.
pub(super) struct Place {
    pub directory: String,
    pub claim: ClaimId,
    /// No other entry of the session in its directory has this number, though earlier ones had.
    #[cfg_attr(not(feature = "etcd"), allow(dead_code, reason = "only it uses names again"))]
    pub seat: Option<usize>,
    #[cfg_attr(not(feature = "zookeeper"), allow(dead_code, reason = "only its names tell this"))]
    pub mode: Mode,
    pub data: Vec<u8>,
}

/// Entries to be made in one write, each in a directory of its own. There is at least one.
pub(super) struct Ticket {
    /// How many joins were recovered and found to have made nothing.
    pub attempt: AtomicU16,
    pub places: Vec<Place>,
}

impl Ticket {
    pub fn new(places: Vec<Place>) -> Self {
        Self { attempt: AtomicU16::new(0), places }
    }
}

/// A new entry, and up to [`NEAR`] nodes ahead of it if the write told of those.
pub(super) type Joined = (Node, Option<Line>);

/// A countdown that the store runs. It lasts at least as long as was asked, and often longer.
pub(super) type Timer = i64;

/// What a written node ends with.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Life {
    /// Whatever it did before. A new node stays until it is deleted.
    Same,
    Session,
    Timer(Timer),
}

/// A change to one node, provided that it is at `version`, or is absent if that is none.
pub(super) struct Write {
    pub path: String,
    pub version: Option<i64>,
    /// None deletes it.
    pub data: Option<Vec<u8>>,
    #[cfg_attr(not(feature = "etcd"), allow(dead_code, reason = "only it has timers"))]
    pub life: Life,
}

impl Write {
    /// Makes or replaces the node at `path`, which was last seen as `prior`.
    pub fn set(path: String, prior: Option<&Node>, data: Vec<u8>, life: Life) -> Self {
        Self { path, version: prior.map(|node| node.version), data: Some(data), life }
    }

    pub fn update(node: &Node, data: Vec<u8>, life: Life) -> Self {
        Self::set(node.path.clone(), Some(node), data, life)
    }

    pub fn delete(node: &Node) -> Self {
        Self { data: None, ..Self::update(node, Vec::new(), Life::Same) }
    }
}

/// The most writes that every store makes all or none of.
pub(super) const ATOMIC_WRITES_MAX: usize = 64;

/// The most directories that every store reads in one request.
pub(super) const DIRECTORIES_AT_ONCE: usize = 64;

/// What a watch reports of a path.
pub(super) enum Sign {
    /// It was made or changed. Not every store says into what.
    Written(String, Option<Node>),
    /// With the number of the write that removed it, if the store says.
    Removed(String, Option<u64>),
}

/// A watch. It ends as soon as it may have missed something.
pub(super) type Signs = BoxStream<'static, Sign>;

/// Reads. Those of a session see its own writes, and all that came before them.
#[async_trait]
pub(super) trait Reader: Send + Sync {
    async fn get(&self, path: &str) -> Result<Option<Node>>;

    async fn list(&self, directory: &str, reach: Reach) -> Result<Line>;

    /// All the nodes of each of up to [`DIRECTORIES_AT_ONCE`] directories, in queue order.
    async fn list_each(&self, directories: &[String]) -> Result<Vec<Vec<Node>>>;

    /// `own` as it is now, and the `limit` nodes just ahead of it. None if it is gone.
    async fn ahead(&self, own: &Node, limit: usize) -> Result<Option<(Node, Line)>>;

    /// The directories whose paths start with `prefix`. Unless they are `nested`, it may stop at
    /// the next slash.
    async fn directories(&self, prefix: &str, nested: bool) -> Result<Vec<String>>;

    /// Reports at least the next change to one node, from the moment this returns.
    async fn watch_node(&self, path: &str) -> Result<Signs>;

    /// Reports every change to a path that starts with `prefix`, from the moment this returns.
    async fn watch_prefix(&self, prefix: &str) -> Result<Signs>;
}

/// Writes, in a session.
#[async_trait]
pub(super) trait Writer: Send + Sync {
    /// Puts entries at the ends of their queues, in one write.
    async fn join(&self, ticket: &Ticket) -> Result<Vec<Joined>>;

    /// After a `join` whose outcome is unknown: returns the entries that it made, and sees to it
    /// that it makes none later, or that those do not stay.
    async fn recover(&self, ticket: &Ticket) -> Result<Vec<Node>>;

    /// Returns the new versions, or none if some node was not as expected. Past
    /// [`ATOMIC_WRITES_MAX`], the writes beyond it may then have been made in part.
    async fn write(&self, writes: &[Write]) -> Result<Option<Vec<i64>>>;

    /// Deletes nodes, and says of each whether it was there. However late this arrives, it spares a
    /// later node at the same path.
    async fn remove(&self, nodes: &[Node]) -> Result<Vec<bool>>;

    /// Once this succeeds, the session is sure to last for its ttl from when this was called.
    async fn renew(&self) -> Result<()>;

    /// Makes the session's later reads see every write that was acknowledged to anybody before this.
    async fn catch_up(&self) -> Result<()> {
        Ok(())
    }

    /// Ends the session, and the nodes that end with it.
    async fn close(&self) -> Result<()>;

    async fn start_timer(&self, _length: Duration) -> Result<Timer> {
        Err(no_timers())
    }

    /// What is sure to be left of a timer: up to a second less than the truth. None once it has ended.
    async fn time_left(&self, _timer: Timer) -> Result<Option<Duration>> {
        Err(no_timers())
    }
}

fn no_timers() -> Error {
    Error::new(ErrorKind::Unsupported, "this store cannot keep a claim beyond its session")
}

/// The error of a call in a session that has ended.
pub(super) fn session_ended() -> Error {
    Error::new(ErrorKind::Lost, "the session has ended")
}

/// A new session. Its node, at [`Layout::session`], has been made.
pub(super) struct Opened {
    pub id: i64,
    pub ttl: Duration,
    pub reader: Arc<dyn Reader>,
    pub writer: Arc<dyn Writer>,
}

/// A store's servers.
#[async_trait]
pub(super) trait Backend: Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether it can count time for a client that has gone.
    const HAS_TIMERS: bool;

    async fn open(&self, ttl: Duration, layout: &Layout) -> Result<Opened>;

    async fn reader(&self, freshness: Freshness) -> Result<Arc<dyn Reader>>;

    /// What its servers say of themselves. They are numbered from 1, as the URL lists them.
    async fn status(&self) -> Result<Status>;
}

/// The directory that `path` is in.
pub(super) fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(directory, _)| directory)
}
