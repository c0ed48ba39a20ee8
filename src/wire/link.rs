//! A link: the way to one node, be it over gRPC or within the process.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use super::pb;
use crate::model::{
    Answer, Backup, Change, ClaimId, Event, Freshness, Leadership, MemberChange, Origin, Query,
    Request, RequestNo, Result, SessionId, Status,
};

/// Begins a session's stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hello {
    /// Opens a new session. The leader picks its id, so a repeated hello can revive nothing.
    Open {
        /// How long it lives without a renewal.
        ttl: Duration,
        /// Its process.
        origin: Arc<Origin>,
    },
    /// As `Open`, under a fresh id that the node which took the call has tied to its caller.
    OpenAs {
        /// The id.
        session: SessionId,
        /// How long it lives without a renewal.
        ttl: Duration,
        /// Its process.
        origin: Arc<Origin>,
    },
    /// Moves a session's events to this stream.
    Resume(SessionId),
}

/// What a client sends at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// The number of the first request.
    pub first: RequestNo,
    /// Valid requests.
    pub requests: Vec<Request>,
    /// The client has the replies to all requests up to this one.
    pub acked: RequestNo,
    /// Waiting claims whose grants may have been lost with an earlier stream.
    pub recheck: Vec<ClaimId>,
    /// The number of a renewal.
    pub renewal: Option<u64>,
    /// Ends the session, after the requests.
    pub close: bool,
}

/// A session's stream, once the leader has taken it.
pub(crate) struct Attached {
    pub session: SessionId,
    /// It ends when the client should attach again, or after `SessionEnded`.
    pub events: BoxStream<'static, Result<Vec<Event>>>,
}

/// Who leads.
#[derive(Clone, Debug)]
pub(crate) struct Located {
    pub leadership: Leadership,
    /// The leader's address, unless it is the node that was asked.
    pub elsewhere: Option<String>,
}

pub(crate) type Changes = BoxStream<'static, Result<Vec<Change>>>;

/// One node. A follower passes on to the leader what it cannot answer itself.
#[async_trait]
pub(crate) trait Link: Send + Sync + 'static {
    /// Waits a short time for a leader to be known, or a long time for a later one than `after`.
    async fn locate(&self, after: Option<Leadership>) -> Result<Located>;

    /// Starts a session's stream. `frames` is read only as fast as the events are.
    async fn attach(&self, hello: Hello, frames: BoxStream<'static, Frame>) -> Result<Attached>;

    async fn query(&self, query: Query, freshness: Freshness) -> Result<Answer>;

    async fn watch(&self, prefix: String) -> Result<Changes>;

    async fn status(&self) -> Result<Status>;

    /// The leader's figures. They are only ever passed on or shown, so they have no model type.
    #[cfg_attr(not(feature = "node"), allow(dead_code, reason = "only a node shows them"))]
    async fn stats(&self) -> Result<pb::StatsResponse>;

    async fn change_members(&self, change: MemberChange) -> Result<()>;

    async fn backup(&self) -> Result<Backup>;
}
