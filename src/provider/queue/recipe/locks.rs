//! Waiting for locks: watch the nearest earlier entry that conflicts, and look again.
//!
//! Entries ahead of a claim only leave or become shared, so a key that is clear stays clear.

use futures_util::future::try_join_all;

use super::entry::{Entry, Record, holding, revoked};
use super::session::Session;
use crate::model::limits::{SHOWN_CLAIMS_MAX, STORE_CLAIMS_PER_LOCK_MAX};
use crate::model::{Blocker, Error, ErrorKind, Lock, Mode, Obstacle, Result};
use crate::provider::queue::store::{Joined, Line, NEAR, Node, parent};

/// One key of a claim that is not yet clear.
pub(super) struct Blocked {
    lock: Lock,
    own: Node,
    nearest: Node,
    /// The whole queue ahead of it, if that was read.
    front: Option<Line>,
    total: usize,
}

/// The keys on which an earlier entry conflicts with the claim that has just `joined`.
pub(super) async fn judge(
    session: &Session,
    locks: &[Lock],
    joined: Vec<Joined>,
) -> Result<Vec<Blocked>> {
    let unclear = locks.iter().zip(joined).filter(|(_, (_, line))| {
        line.as_ref().is_none_or(|line| line.more || !line.nodes.is_empty())
    });
    let looks = unclear.map(|(lock, (own, line))| look(session, lock.clone(), own, line));
    let blocked: Vec<_> =
        try_join_all(looks.collect::<Vec<_>>()).await?.into_iter().flatten().collect();
    match blocked.iter().find(|blocked| blocked.total > STORE_CLAIMS_PER_LOCK_MAX) {
        Some(Blocked { lock, .. }) => Err(too_many(STORE_CLAIMS_PER_LOCK_MAX, &lock.key)),
        None => Ok(blocked),
    }
}

pub(super) fn too_many(limit: usize, key: &str) -> Error {
    let message = format!("{key:?} already has {limit} claims, the most that this store takes");
    Error::new(ErrorKind::Overloaded, message)
}

/// What is in the way on one key, given the `line` ahead if that has just been read.
async fn look(
    session: &Session,
    lock: Lock,
    own: Node,
    mut line: Option<Line>,
) -> Result<Option<Blocked>> {
    for limit in [NEAR, usize::MAX] {
        let line = match line.take() {
            Some(line) => line,
            // An empty queue means nothing unless our own entry is still in it.
            None => match session.ahead(&own, lock.mode, limit).await? {
                Some((own, line)) if !Record::of(&own).revoked => line,
                _ => return Err(revoked(ErrorKind::Lost)),
            },
        };
        let conflicts = |node: &&Node| lock.mode.conflicts_with(Record::of(node).mode);
        if let Some(nearest) = line.nodes.iter().rfind(conflicts).cloned() {
            let total = line.total;
            return Ok(Some(Blocked {
                lock,
                own,
                nearest,
                total,
                front: (!line.more).then_some(line),
            }));
        }
        if !line.more {
            break;
        }
    }
    Ok(None)
}

/// Waits until every key is clear.
pub(super) async fn until_clear(session: &Session, blocked: Vec<Blocked>) -> Result<()> {
    for blocked in blocked {
        let mut next = Some(blocked);
        while let Some(Blocked { lock, own, nearest, .. }) = next {
            session.until_changed(&nearest.path, Some(nearest.version)).await?;
            next = look(session, lock, own, None).await?;
        }
    }
    Ok(())
}

/// Names what is in the way of a claim that has just joined.
pub(super) async fn blocker(session: &Session, blocked: &mut Blocked) -> Result<Blocker> {
    let front = match blocked.front.take() {
        Some(front) => front,
        None => front(session, &blocked.own).await?,
    };
    Ok(describe(session, &blocked.lock, &blocked.own, front, 1))
}

/// Names what is in the way of a claim that has just left, if anything still is.
pub(super) async fn last_blocker(
    session: &Session,
    locks: &[Lock],
    nodes: &[Node],
) -> Option<Blocker> {
    for (lock, own) in locks.iter().zip(nodes) {
        let blocker = describe(session, lock, own, front(session, own).await.ok()?, 0);
        if blocker.rival.is_some() {
            return Some(blocker);
        }
    }
    None
}

/// The front of `own`'s queue, as far as its holders go.
async fn front(session: &Session, own: &Node) -> Result<Line> {
    let list = |count| session.first(parent(&own.path), count);
    let line = list(NEAR).await?;
    let shares = |node| !Record::of(node).mode.conflicts_with(Mode::Shared);
    if line.more && line.nodes.iter().all(shares) { list(SHOWN_CLAIMS_MAX).await } else { Ok(line) }
}

/// `own_count` is 1 if the line's total counts the claim itself.
fn describe(session: &Session, lock: &Lock, own: &Node, front: Line, own_count: usize) -> Blocker {
    let others = front.nodes.into_iter().filter(|node| node.path != own.path);
    let entries: Vec<Entry> = others.map(Entry::from).collect();
    let rivals = entries.iter().zip(holding(&entries)).filter(|(entry, holds)| {
        (*holds || entry.node.born < own.born) && lock.mode.conflicts_with(entry.record.mode)
    });
    let rival = rivals.min_by_key(|(_, holds)| !holds);
    let holders = holding(&entries).filter(|holds| *holds).count();
    Blocker {
        key: lock.key.clone(),
        obstacle: Obstacle::Conflict,
        rival: rival.map(|(entry, holds)| session.view.rival(entry, holds)),
        waiting: front.total.saturating_sub(holders + own_count) as u64,
    }
}
