//! Writing to etcd, under a session's lease.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::pb::request_op::Request;
use super::pb::response_op::Response;
use super::pb::{self, compare};
use super::read::{line, one, ranges, some};
use super::servers::Servers;
use crate::model::{ClaimId, Error, ErrorKind, Freshness::Current, Result};
use crate::provider::queue::layout::Layout;
use crate::provider::queue::store::{
    ATOMIC_WRITES_MAX, Joined, Life, Line, NEAR, Node, Place, Ticket, Timer, Write, Writer,
    session_ended,
};

// etcd takes 128 operations in a transaction, less those of the transactions around it. These two
// sizes fit the largest claim.
const GROUP_OPS: usize = 64;
const GROUP_TXNS: usize = 32;
/// The least silence after which a renewal moves to the next server.
const PATIENCE_MIN: Duration = Duration::from_millis(500);

pub(super) struct Lease {
    servers: Arc<Servers>,
    pub id: i64,
    pub ttl: Duration,
    /// The session's own key.
    path: String,
    /// That key's revision. A join names it, so rewriting the key voids joins that are under way.
    fence: AtomicI64,
    /// Part of each name that is used again. It rises when a delete fails, since that may still
    /// arrive, and must not meet a later claim.
    era: AtomicU64,
    /// The fence and the entries that were named by each join whose outcome is unknown, by its
    /// first claim.
    doubts: Mutex<HashMap<ClaimId, (i64, Vec<String>)>>,
}

fn op(request: Request) -> pb::RequestOp {
    pb::RequestOp { request: Some(request) }
}

fn put(path: &str, value: Vec<u8>, lease: i64) -> pb::RequestOp {
    op(Request::Put(pb::PutRequest { key: path.into(), value, lease, ignore_lease: false }))
}

fn delete(path: &str) -> pb::RequestOp {
    op(Request::Delete(pb::DeleteRangeRequest { key: path.into() }))
}

fn is_at(path: &str, revision: i64) -> pb::Compare {
    let operand = Some(compare::Operand::ModRevision(revision));
    pb::Compare { target: compare::Target::Mod.into(), key: path.into(), operand }
}

fn txn(compare: Vec<pb::Compare>, success: Vec<pb::RequestOp>) -> pb::TxnRequest {
    pb::TxnRequest { compare, success, failure: Vec::new() }
}

/// `ops`, in nested transactions of `size` if there are more than that.
fn grouped(ops: Vec<pb::RequestOp>, size: usize) -> Vec<pb::RequestOp> {
    if ops.len() <= size {
        return ops;
    }
    ops.chunks(size).map(|group| op(Request::Txn(txn(Vec::new(), group.to_vec())))).collect()
}

/// Whether every condition held and every delete found its key, at any depth.
fn is_complete(reply: &pb::TxnResponse) -> bool {
    reply.succeeded
        && reply.responses.iter().all(|op| match &op.response {
            Some(Response::Txn(nested)) => is_complete(nested),
            Some(Response::Delete(delete)) => delete.deleted > 0,
            _ => true,
        })
}

/// Whether each delete found its key, nested or not, in order.
fn deleted(reply: &pb::TxnResponse) -> Vec<bool> {
    let deletes = reply.responses.iter().flat_map(|op| match &op.response {
        Some(Response::Delete(delete)) => vec![delete.deleted > 0],
        Some(Response::Txn(nested)) => deleted(nested),
        _ => Vec::new(),
    });
    deletes.collect()
}

fn revision(reply: &pb::TxnResponse) -> i64 {
    reply.header.unwrap_or_default().revision
}

async fn grant(servers: &Servers, length: Duration) -> Result<pb::LeaseGrantResponse> {
    let ttl_s = length.as_secs() as i64 + i64::from(length.subsec_nanos() > 0);
    servers.ask(pb::LeaseGrantRequest { ttl_s, id: 0 }, Current).await
}

impl Lease {
    /// Takes a lease, which etcd may make longer than `ttl`, and makes the session's key.
    pub async fn open(servers: Arc<Servers>, ttl: Duration, layout: &Layout) -> Result<Self> {
        let pb::LeaseGrantResponse { id, ttl_s } = grant(&servers, ttl).await?;
        let path = layout.session(id);
        let made = servers.ask(txn(Vec::new(), vec![put(&path, Vec::new(), id)]), Current).await;
        let made = made.map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::unavailable("etcd took longer than the ttl to answer"),
            _ => error,
        })?;
        let (ttl, fence) = (Duration::from_secs(ttl_s as u64), AtomicI64::new(revision(&made)));
        Ok(Self { servers, id, ttl, path, fence, era: AtomicU64::new(0), doubts: Mutex::default() })
    }

    fn entries(&self, ticket: &Ticket) -> Vec<String> {
        let (id, era) = (self.id, self.era.load(SeqCst));
        let path = |Place { directory, claim, seat, .. }: &Place| match seat {
            Some(seat) => format!("{directory}/{id:x}-{era}.{seat}"),
            None => format!("{directory}/{id:x}-{claim}"),
        };
        ticket.places.iter().map(path).collect()
    }

    /// Runs `ops` if the session's key is still at `fence`. Otherwise learns where it is.
    async fn fenced(&self, fence: i64, ops: Vec<pb::RequestOp>) -> Result<Option<pb::TxnResponse>> {
        let failure = vec![one(&self.path).into()];
        let request = pb::TxnRequest { failure, ..txn(vec![is_at(&self.path, fence)], ops) };
        let reply = self.servers.call(request, Current).await?;
        if reply.succeeded {
            return Ok(Some(reply));
        }
        let own = ranges(reply).pop().and_then(|mut range| range.kvs.pop());
        self.fence.fetch_max(own.ok_or_else(session_ended)?.mod_revision, SeqCst);
        Ok(None)
    }

    async fn delete_all(&self, paths: Vec<&str>) -> Result<Vec<bool>> {
        let outcome = if let [path] = paths[..] {
            // A transaction costs every member more, even if it does nothing else.
            let reply = self.servers.call(pb::DeleteRangeRequest { key: path.into() }, Current);
            reply.await.map(|reply| vec![reply.deleted > 0])
        } else {
            let deletes = grouped(paths.into_iter().map(delete).collect(), GROUP_OPS);
            self.servers.call(txn(Vec::new(), deletes), Current).await.map(|reply| deleted(&reply))
        };
        outcome.inspect_err(|_| _ = self.era.fetch_add(1, SeqCst))
    }

    fn condition_and_op(&self, write: &Write) -> (pb::Compare, pb::RequestOp) {
        let Write { path, version, data, life } = write;
        let op = match (data.clone(), *life) {
            (None, _) => delete(path),
            (Some(value), Life::Session) => put(path, value, self.id),
            (Some(value), Life::Timer(timer)) => put(path, value, timer),
            (Some(value), Life::Same) => {
                let (key, ignore_lease) = (path.clone().into(), version.is_some());
                op(Request::Put(pb::PutRequest { key, value, lease: 0, ignore_lease }))
            }
        };
        (is_at(path, version.unwrap_or(0)), op)
    }
}

#[async_trait]
impl Writer for Lease {
    async fn join(&self, ticket: &Ticket) -> Result<Vec<Joined>> {
        let paths = self.entries(ticket);
        let reply = loop {
            // Every member runs these reads, holding up all other writes, so they must be cheap.
            let reads = ticket.places.iter().map(|place| some(&place.directory, NEAR).into());
            let places = ticket.places.iter().zip(&paths);
            let puts = places.map(|(place, path)| put(path, place.data.clone(), self.id));
            let (fence, ops) =
                (self.fence.load(SeqCst), grouped(reads.chain(puts).collect(), GROUP_OPS));
            let error = match self.fenced(fence, ops).await {
                Ok(Some(reply)) => break reply,
                Ok(None) => continue,
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::Unavailable => {
                    _ = self.doubts.lock().insert(ticket.places[0].claim, (fence, paths))
                }
                ErrorKind::NotFound => return Err(session_ended()),
                // etcd makes the write that fills it up, and then refuses it.
                ErrorKind::Overloaded => {
                    let made = paths.iter().map(String::as_str).collect();
                    self.delete_all(made).await.map_err(|_| session_ended())?;
                }
                _ => {}
            }
            return Err(error);
        };
        let (version, owner) = (revision(&reply), self.id);
        let mut ranges = ranges(reply).into_iter();
        let joined = ticket.places.iter().zip(paths).map(|(place, path)| {
            let (born, data) = (version as u64, place.data.clone());
            let ahead = ranges
                .next()
                .filter(|range| !range.more)
                .map(|range| line(&place.directory, range));
            let ahead = ahead.map(|ahead| Line { total: ahead.total + 1, ..ahead });
            (Node { path, born, version, data, owner, ..Node::default() }, ahead)
        });
        Ok(joined.collect())
    }

    async fn recover(&self, ticket: &Ticket) -> Result<Vec<Node>> {
        // A join that is still on its way could otherwise land after its claim had been given up.
        let doubted = self.doubts.lock().get(&ticket.places[0].claim).cloned();
        let Some((fence, paths)) = doubted else { return Ok(Vec::new()) };
        if fence == self.fence.load(SeqCst)
            && let Some(reply) =
                self.fenced(fence, vec![put(&self.path, Vec::new(), self.id)]).await?
        {
            self.fence.fetch_max(revision(&reply), SeqCst);
        }
        let reads = paths.iter().map(|path| one(path).into()).collect();
        let reply = self.servers.call(txn(Vec::new(), grouped(reads, GROUP_OPS)), Current).await?;
        self.doubts.lock().remove(&ticket.places[0].claim);
        Ok(ranges(reply).into_iter().flat_map(|range| range.kvs).map(Node::from).collect())
    }

    async fn write(&self, writes: &[Write]) -> Result<Option<Vec<i64>>> {
        let mut steps = writes.iter().map(|write| self.condition_and_op(write));
        let (conditions, mut ops): (_, Vec<_>) = steps.by_ref().take(ATOMIC_WRITES_MAX).unzip();
        let each =
            steps.map(|(condition, step)| op(Request::Txn(txn(vec![condition], vec![step]))));
        ops.extend(grouped(each.collect(), GROUP_TXNS));
        match self.servers.call(txn(conditions, ops), Current).await {
            Ok(reply) => Ok(is_complete(&reply).then(|| vec![revision(&reply); writes.len()])),
            // A timer has ended. The caller looks again, as after any other refusal.
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn remove(&self, nodes: &[Node]) -> Result<Vec<bool>> {
        self.delete_all(nodes.iter().map(|node| node.path.as_str()).collect()).await
    }

    async fn renew(&self) -> Result<()> {
        let patience = (self.ttl / 6).max(PATIENCE_MIN);
        let renewed =
            self.servers.urge(pb::LeaseKeepAliveRequest { id: self.id }, patience).await?;
        // A leader answers that alone, even when it has been deposed. A read takes a majority, and
        // if the term is still the same, it was the real leader who restarted the countdown.
        let read = self.servers.urge(one(&self.path), patience).await?;
        if read.kvs.is_empty() {
            return Err(session_ended());
        }
        let [before, after] =
            [renewed.header, read.header].map(|it| it.unwrap_or_default().raft_term);
        if renewed.ttl_s > 0 && before == after {
            return Ok(());
        }
        Err(Error::unavailable("etcd's leader did not confirm the renewal"))
    }

    async fn close(&self) -> Result<()> {
        match self.servers.call(pb::LeaseRevokeRequest { id: self.id }, Current).await {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    async fn start_timer(&self, length: Duration) -> Result<Timer> {
        Ok(grant(&self.servers, length).await?.id)
    }

    async fn time_left(&self, timer: Timer) -> Result<Option<Duration>> {
        // Far above what an election adds to a lease.
        const ELECTION_MAX_S: i64 = 3600;
        let reply = self.servers.ask(pb::LeaseTimeToLiveRequest { id: timer }, Current).await?;
        // A member that has stopped leading says that its leases last for ever.
        if reply.ttl_s > reply.granted_ttl_s + ELECTION_MAX_S {
            return Err(Error::unavailable("etcd is changing its leader"));
        }
        Ok(u64::try_from(reply.ttl_s).ok().map(Duration::from_secs))
    }
}
