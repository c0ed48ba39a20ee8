//! The nodes that a client knows, and finding the best of them to talk to.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::model::{Error, ErrorKind, Leadership, Result};
use crate::wire::net::{Network, channel};
use crate::wire::{Authorization, GrpcLink, Link, Located};

/// A node that has not answered a read by now is silent. One without a quorum answers sooner.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(2500);
/// How long one node has to say who leads before the next is asked as well, and how long the
/// leader has to show that it can be reached before the session goes through a follower.
const LOCATE_HEDGE: Duration = Duration::from_millis(25);
/// The pause between attempts to reach a leader directly, and between failed long polls.
const PROBE_PAUSE: Duration = Duration::from_millis(500);
/// Leaders' addresses are remembered beyond those in the URL, the oldest giving way past this many.
const LEARNED_MAX: usize = 8;

/// One node.
pub(super) struct Node {
    address: String,
    link: Mutex<Arc<dyn Link>>,
    learned: bool,
}

impl Node {
    pub fn link(&self) -> Arc<dyn Link> {
        self.link.lock().clone()
    }
}

/// A way to the leader.
#[derive(Clone)]
pub(super) struct Path {
    pub node: Arc<Node>,
    pub located: Located,
}

pub(super) struct Nodes {
    /// The one to ask first comes first.
    known: Mutex<Vec<Arc<Node>>>,
    /// None if the only node is in this process.
    way: Option<Way>,
    /// The service of `local://`, which lives as long as anything may call it.
    _service: Option<AbortOnDropHandle<()>>,
}

/// How nodes in other processes are called.
pub(super) struct Way {
    pub network: Arc<dyn Network>,
    pub authorization: Option<Authorization>,
}

impl Way {
    fn dial(&self, address: &str) -> Result<Arc<dyn Link>> {
        Ok(Arc::new(GrpcLink::new(channel(&self.network, address)?, self.authorization.clone())))
    }

    fn node(&self, address: String, learned: bool) -> Result<Arc<Node>> {
        Ok(Arc::new(Node { link: Mutex::new(self.dial(&address)?), address, learned }))
    }
}

impl Nodes {
    pub fn remote(addresses: Vec<String>, way: Way) -> Result<Self> {
        let known =
            addresses.into_iter().map(|address| way.node(address, false)).collect::<Result<_>>()?;
        Ok(Self { known: Mutex::new(known), way: Some(way), _service: None })
    }

    pub fn within_process(link: Arc<dyn Link>, service: Option<AbortOnDropHandle<()>>) -> Self {
        let node = Node {
            address: "the node in this process".into(),
            link: Mutex::new(link),
            learned: false,
        };
        Self { known: Mutex::new(vec![Arc::new(node)]), way: None, _service: service }
    }

    /// Asks the nodes in turn, moving on when one is unavailable or has had `hedge` to itself. The
    /// question must be one that is safe to ask twice.
    ///
    /// It takes most of them to deny the client: one may have a bad certificate, an old list of
    /// identities, or another version.
    pub async fn first_to_answer<T, F>(
        &self,
        hedge: Duration,
        ask: impl Fn(Arc<dyn Link>) -> F,
    ) -> Result<(Arc<Node>, T)>
    where
        F: Future<Output = Result<T>>,
    {
        let mut unasked = self.known.lock().clone().into_iter();
        let mut asked = FuturesUnordered::new();
        let (mut failures, mut refusals, count) = (Vec::new(), 0, unasked.len());
        loop {
            if let Some(node) = unasked.next() {
                let answer = ask(node.link());
                asked.push(async move { (self.within(ANSWER_TIMEOUT, &node, answer).await, node) });
            }
            tokio::select! {
                biased;
                next = asked.next() => match next {
                    Some((Ok(answer), node)) => {
                        self.prefer(&node);
                        return Ok((node, answer));
                    }
                    Some((Err(error), node)) if error.kind() == ErrorKind::Unavailable => {
                        failures.push(format!("{}: {error}", node.address));
                    }
                    Some((Err(error), node))
                        if matches!(error.kind(), ErrorKind::Denied | ErrorKind::Unsupported) =>
                    {
                        refusals += 1;
                        if 2 * refusals > count {
                            return Err(error.context(&node.address));
                        }
                        failures.push(format!("{}: {error}", node.address));
                    }
                    Some((Err(error), _)) => return Err(error),
                    None => {
                        failures.sort();
                        return Err(Error::unavailable(format!("no node is available ({})", failures.join("; "))));
                    }
                },
                () = sleep(hedge), if unasked.len() > 0 => {}
            }
        }
    }

    /// Finds the leader, or failing that a follower that knows one.
    pub async fn find(&self) -> Result<Path> {
        let (node, located) = self
            .first_to_answer(LOCATE_HEDGE, |link| async move { link.locate(None).await })
            .await?;
        Ok(self.shortened(Path { node, located }).await)
    }

    /// `path`, or the direct one if the leader answers at once.
    async fn shortened(&self, path: Path) -> Path {
        timeout(LOCATE_HEDGE, self.direct(&path.located)).await.ok().flatten().unwrap_or(path)
    }

    /// Resolves when the leader, which `path` reaches through a follower, can be reached directly.
    pub async fn shortcut(&self, path: &Path) -> Path {
        if path.located.elsewhere.is_none() || self.way.is_none() {
            return std::future::pending().await;
        }
        loop {
            if let Some(direct) = self.direct(&path.located).await {
                return direct;
            }
            sleep(PROBE_PAUSE).await;
        }
    }

    async fn direct(&self, hearsay: &Located) -> Option<Path> {
        let (address, way) = (hearsay.elsewhere.as_ref()?, self.way.as_ref()?);
        let known = self.known.lock().iter().find(|node| node.address == *address).cloned();
        let node = known.or_else(|| way.node(address.clone(), true).ok())?;
        let located = self.within(ANSWER_TIMEOUT, &node, node.link().locate(None)).await.ok()?;
        // From here that address may lead to another cluster, whose leadership cannot be the same.
        if located.elsewhere.is_some() || located.leadership != hearsay.leadership {
            return None;
        }
        self.prefer(&node);
        Some(Path { node, located })
    }

    /// Resolves when another node knows of a later leader than `path`'s.
    pub async fn successor(&self, path: &Path) -> Path {
        let others: Vec<_> = self
            .known
            .lock()
            .iter()
            .filter(|node| !Arc::ptr_eq(node, &path.node))
            .cloned()
            .collect();
        let mut polls: FuturesUnordered<_> =
            others.into_iter().map(|node| later_than(node, path.located.leadership)).collect();
        let Some(successor) = polls.next().await else { return std::future::pending().await };
        self.prefer(&successor.node);
        self.shortened(successor).await
    }

    /// Gives `call` on `node` a time limit.
    pub async fn within<T>(
        &self,
        limit: Duration,
        node: &Arc<Node>,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        timeout(limit, call).await.unwrap_or_else(|_| Err(self.gone_silent(node, limit)))
    }

    /// Asks `node` last from now on, and on a new connection: after a cut, TCP may take minutes to
    /// try the old one again.
    pub fn gone_silent(&self, node: &Arc<Node>, silence: Duration) -> Error {
        self.known.lock().sort_by_key(|known| Arc::ptr_eq(known, node));
        if let Some(Ok(link)) = self.way.as_ref().map(|way| way.dial(&node.address)) {
            *node.link.lock() = link;
        }
        Error::unavailable(format!("no answer within {}", humantime::format_duration(silence)))
    }

    fn prefer(&self, node: &Arc<Node>) {
        let mut known = self.known.lock();
        known.retain(|other| other.address != node.address);
        known.insert(0, node.clone());
        let mut learned = 0;
        known.retain(|node| {
            learned += usize::from(node.learned);
            !node.learned || learned <= LEARNED_MAX
        });
    }
}

async fn later_than(node: Arc<Node>, leadership: Leadership) -> Path {
    loop {
        match node.link().locate(Some(leadership)).await {
            Ok(located) => return Path { node, located },
            Err(_) => sleep(PROBE_PAUSE).await,
        }
    }
}
