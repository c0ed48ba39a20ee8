//! Detached claims: entries moved from their session to a timer, and found again by their handle.

use std::future::pending;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::entry::{Record, encode, not_held};
use super::session::{Session, Written};
use crate::model::limits::RETENTION;
use crate::model::{Acquire, Error, Grant, Handle, Reply, Result};
use crate::provider::queue::store::{Life, Node, Write};

/// What is kept under a handle. It ends with its entries.
#[derive(Serialize, Deserialize)]
struct Deed {
    entries: Vec<String>,
    /// Where its request id is remembered.
    request: Option<String>,
    /// Its lease, while it is still on its session because nobody has taken the grant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    untaken: Option<Duration>,
}

/// What is kept under a request id, for `RETENTION` beyond its claim's lease.
#[derive(Serialize, Deserialize)]
pub(super) struct Remembered {
    /// A hash of what was asked.
    payload: u64,
    pub handle: Handle,
}

fn decode<T: DeserializeOwned>(node: &Node) -> Result<T> {
    serde_json::from_slice(&node.data).map_err(|_| not_held())
}

fn payload(Acquire { target, lease, hold_at_least, label, .. }: &Acquire) -> u64 {
    xxh3_64(&encode(&(target, lease, hold_at_least, label)))
}

fn request_path(session: &Session, acquire: &Acquire) -> Option<String> {
    Some(session.view.layout.request(acquire.detach.as_ref()?.request_id.as_ref()?))
}

/// The grant that was made under `acquire`'s request id, if there was one.
pub(super) async fn recall(session: &Session, acquire: &Acquire) -> Result<Option<Remembered>> {
    let Some(path) = request_path(session, acquire) else { return Ok(None) };
    session.get(&path).await?.map(|node| same_request(&node, acquire)).transpose()
}

fn same_request(node: &Node, acquire: &Acquire) -> Result<Remembered> {
    let first: Remembered = decode(node)?;
    if first.payload == payload(acquire) {
        return Ok(first);
    }
    Err(Error::invalid("the request id was used for a different request; give each its own"))
}

/// Resolves if another call with the same request id is granted, which a waiter may be queued behind.
pub(super) async fn until_granted_elsewhere(
    session: &Session,
    acquire: &Acquire,
) -> Result<Remembered> {
    let Some(path) = request_path(session, acquire) else { return pending().await };
    loop {
        session.until_changed(&path, None).await?;
        if let Some(first) = recall(session, acquire).await? {
            return Ok(first);
        }
    }
}

pub(super) enum Detachment {
    /// With its handle and its lease.
    Done(Handle, Duration),
    /// Another call with the same request id was granted first.
    Forestalled(Remembered),
}

/// Records the grant of a claim whose turn has come, and moves its entries to a timer.
///
/// The asker of one that `has_waited` may have gone unheard. So it stays on its session until an
/// [`extend`] shows that somebody took the grant.
pub(super) async fn detach(
    session: &Session,
    acquire: &Acquire,
    nodes: &mut Vec<Node>,
    has_waited: bool,
) -> Result<Detachment> {
    let (Some(detach), Some(lease)) = (&acquire.detach, acquire.lease) else {
        return Err(Error::invalid("a detached claim needs a lease"));
    };
    let (handle, view) = (detach.handle, &session.view);
    let entries = nodes.iter().map(|node| node.path.clone()).collect();
    let (path, request) = (view.layout.handle(handle), request_path(session, acquire));
    let deed = Deed { entries, request, untaken: has_waited.then_some(lease) };
    let life_of = |length| async move {
        match has_waited {
            true => Ok(Life::Session),
            false => session.start_timer(length).await.map(Life::Timer),
        }
    };
    // What an attempt whose reply was lost may have written.
    let (mut own_deed, mut own_request) = (None, None);
    loop {
        let hold = match acquire.hold_at_least {
            Some(hold) => Some((session.start_timer(hold).await?, view.wall_after(hold))),
            None => None,
        };
        let life = life_of(lease).await?;
        let mut first = vec![Write::set(path.clone(), own_deed.as_ref(), encode(&deed), life)];
        if let Some(request) = &deed.request {
            let remembered = encode(&Remembered { payload: payload(acquire), handle });
            let retention = life_of(lease + RETENTION).await?;
            first.push(Write::set(request.clone(), own_request.as_ref(), remembered, retention));
        }
        let (now_us, ends_us) = (view.clock.wall_us(), Some(view.wall_after(lease)));
        let stamp = |record: &mut Record| {
            (record.waits, record.detached) = (false, !has_waited);
            (record.since_us, record.ends_us, record.hold) = (now_us, ends_us, hold);
        };
        if let Written::Yes(_) = session.try_amend(first, nodes, life, &stamp).await? {
            return Ok(Detachment::Done(handle, lease));
        }
        if let Some(request) = &deed.request {
            own_request = session.get(request).await?;
            let first = own_request.as_ref().map(|node| same_request(node, acquire)).transpose()?;
            if let Some(first) = first.filter(|first| first.handle != handle) {
                return Ok(Detachment::Forestalled(first));
            }
        }
        session.reread(nodes).await?;
        own_deed = session.get(&path).await?;
        if let Some(node) = &own_deed {
            if decode::<Deed>(node)?.entries != deed.entries {
                return Err(Error::invalid("the handle is in use; each claim needs a fresh one"));
            }
            // That attempt did go through, and a replay may since have been given the claim, and
            // extended it. So it must be extended, not written afresh, and not be ended early.
            if nodes.iter().all(|node| Record::of(node).detached) {
                let earlier = nodes.clone();
                let extended = extend(session, handle, lease).await?;
                let is_alone =
                    deed.request.is_none() && extended.version_before == earlier[0].version;
                *nodes = if is_alone { extended.nodes } else { earlier };
                return Ok(Detachment::Done(handle, lease));
            }
        }
    }
}

/// A handle's node, what that says, and those of its entries that are left.
async fn find(session: &Session, handle: Handle) -> Result<(Node, Deed, Vec<Node>)> {
    let node = session.get(&session.view.layout.handle(handle)).await?.ok_or_else(not_held)?;
    let deed: Deed = decode(&node)?;
    let entries = session.get_all(&deed.entries).await?;
    if entries.is_empty() { Err(not_held()) } else { Ok((node, deed, entries)) }
}

pub(super) struct Extended {
    pub grant: Grant,
    pub nodes: Vec<Node>,
    /// The version that its first entry had.
    pub version_before: i64,
}

/// Makes a detached claim last for at least `lease` from now, and never less long than it would have.
pub(super) async fn extend(session: &Session, handle: Handle, lease: Duration) -> Result<Extended> {
    loop {
        let (deed_node, mut deed, mut nodes) = find(session, handle).await?;
        if nodes.len() < deed.entries.len() {
            return Err(not_held());
        }
        let (lease, sure) = match deed.untaken.take() {
            Some(whole) => (lease.max(whole), Duration::ZERO),
            None => (lease, session.time_left(deed_node.owner).await?.ok_or_else(not_held)?),
        };
        let (record, version_before) = (Record::of(&nodes[0]), nodes[0].version);
        // The store rounds a lease up. What was asked for is reported, as far as the timer covers it.
        let asked = record.ends_us.map_or(sure, |ends_us| session.view.wall_until(ends_us));
        let (mut first, mut life) = (Vec::new(), Life::Same);
        // Timers count whole seconds, so one for longer than `sure` outlasts the one it replaces.
        if lease > sure {
            life = Life::Timer(session.start_timer(lease).await?);
            first.push(Write::update(&deed_node, encode(&deed), life));
            if let Some(node) = session.get_all(deed.request.as_slice()).await?.first() {
                let retention = Life::Timer(session.start_timer(lease + RETENTION).await?);
                first.push(Write::update(node, node.data.clone(), retention));
            }
        }
        let ends_us = record.ends_us.max(Some(session.view.wall_after(lease)));
        let stamp = |record: &mut Record| (record.detached, record.ends_us) = (true, ends_us);
        if let Written::Yes(_) = session.try_amend(first, &mut nodes, life, &stamp).await? {
            let grant = Grant {
                token: session.view.layout.token(nodes[0].born),
                lease_left: Some(lease.max(asked.min(sure))),
                handle: Some(handle),
                capacity: record.granted,
            };
            return Ok(Extended { grant, nodes, version_before });
        }
    }
}

/// Releases a detached claim, provided that it is untaken or its first entry is still at version
/// `untouched`.
pub(super) async fn release(
    session: &Session,
    handle: Handle,
    unused: bool,
    untouched: Option<i64>,
) -> Result<Reply> {
    let mut is_perhaps_done = false;
    loop {
        let (deed_node, deed, mut nodes) = match find(session, handle).await {
            Err(error) if is_perhaps_done && error == not_held() => return Ok(Reply::Done),
            found => found?,
        };
        if deed.untaken.is_none() && untouched.is_some_and(|version| version != nodes[0].version) {
            return Err(not_held());
        }
        let mut writes = vec![Write::delete(&deed_node)];
        let is_revoked = nodes.iter().any(|node| Record::of(node).revoked);
        let hold = Record::of(&nodes[0]).hold.filter(|_| !unused && !is_revoked);
        let written = match hold {
            Some((timer, _)) if session.time_left(timer).await?.is_some() => {
                session.try_amend(writes, &mut nodes, Life::Timer(timer), &Record::linger).await?
            }
            _ => {
                if unused {
                    let request = session.get_all(deed.request.as_slice()).await?;
                    writes.extend(request.iter().map(Write::delete));
                }
                writes.extend(nodes.iter().map(Write::delete));
                session.write(&writes).await?
            }
        };
        match written {
            Written::Yes(_) => return Ok(Reply::Done),
            Written::No => {}
            Written::Perhaps => is_perhaps_done = true,
        }
    }
}
