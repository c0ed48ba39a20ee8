//! What stands behind the client API, and the trait through which users add their own.
//!
//! A provider is thin. It owns connections, resending and batching. The client's driver owns
//! renewal, deadlines, wait limits and loss, so a provider can only hasten a loss, never delay one.

mod capabilities;
pub(crate) mod cluster;
#[cfg(any(feature = "etcd", feature = "zookeeper"))]
mod queue;
#[cfg(feature = "redis")]
mod redis;
mod tls;
mod url;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use tokio::sync::mpsc;

pub use self::capabilities::Capabilities;
pub(crate) use self::tls::{Credentials, Secret};
pub use self::url::{Password, ServerUrl};
use crate::clock::{Clock, SystemClock};
use crate::model::{
    Answer, Backup, Change, Error, Event, Freshness, MemberChange, Origin, Query, Request,
    RequestNo, Result, Status, no_cluster,
};
pub use crate::wire::net::{Connection, Incoming, Io, Network, Tcp};

/// A lock store. Every method is called on the driver's runtime, and may spawn tasks there.
///
/// `open`, `query` and `watch` try each server that they know, and then fail as `Unavailable`.
/// Trying again, and any time limit, is up to the caller.
#[async_trait]
pub trait Provider: Send + Sync + 'static {
    /// What it can do and what it promises.
    fn capabilities(&self) -> Capabilities;

    /// Opens a session whose countdown starts no earlier than this call.
    async fn open(&self, ttl: Duration, origin: Arc<Origin>) -> Result<Session>;

    /// Answers a question.
    async fn query(&self, query: Query, freshness: Freshness) -> Result<Answer>;

    /// Reports changes to keys that start with `prefix`, from the moment this returns. The stream
    /// ends with an error rather than miss one.
    async fn watch(&self, prefix: String) -> Result<BoxStream<'static, Result<Change>>>;

    /// Describes its servers. It answers without a quorum too.
    async fn status(&self) -> Result<Status>;

    /// Changes its members. Only a Tenure cluster can.
    async fn change_members(&self, _: MemberChange) -> Result<()> {
        Err(no_cluster())
    }

    /// Copies its state. Only a Tenure cluster can.
    async fn backup(&self) -> Result<Backup> {
        Err(no_cluster())
    }
}

/// An open session, as two channels. Dropping `orders` abandons it to expire.
pub struct Session {
    /// The ttl that the store granted.
    pub ttl: Duration,
    /// To the provider, which keeps trying each order for as long as the session lives.
    pub orders: mpsc::UnboundedSender<Vec<Order>>,
    /// From the provider. Each request is answered once, not always in order. If this closes, the
    /// session has ended.
    pub events: mpsc::UnboundedReceiver<Vec<Event>>,
}

/// What the driver tells a provider to do in a session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    /// Applies a valid request once, after those before it. Numbers rise from 1 without gaps. Once
    /// a give-up has been answered, its claim can never hold.
    Request(RequestNo, Request),
    /// Renews the session, ahead of any waiting requests, and confirms it with `Renewed`. Numbers
    /// rise from 1; a newer renewal may replace one that is not yet confirmed.
    Renew(u64),
    /// Ends the session after the requests before it, and confirms that with `SessionEnded`.
    Close,
}

/// What a provider is given to reach the world with.
#[derive(Clone)]
pub struct Environment {
    /// The client's clock.
    pub clock: Arc<dyn Clock>,
    /// Dials servers.
    pub network: Arc<dyn Network>,
}

/// The machine's own clock and network.
impl Default for Environment {
    fn default() -> Self {
        Self { clock: Arc::new(SystemClock), network: Arc::new(Tcp) }
    }
}

/// The provider that `url` names. It connects on first use. Call this inside the tokio runtime that is
/// to run its tasks.
pub fn from_url(url: &str, environment: &Environment) -> Result<Arc<dyn Provider>> {
    from_url_with(url, environment, &Credentials::default())
}

/// As [`from_url`], with `credentials` for a Tenure cluster. Other providers have theirs in the URL.
pub(crate) fn from_url_with(
    url: &str,
    environment: &Environment,
    credentials: &Credentials,
) -> Result<Arc<dyn Provider>> {
    // With the scheme left out, what stands before a later `://` may hold a password.
    match url.trim().split_once("://").filter(|(scheme, _)| !scheme.contains([':', '='])) {
        Some((scheme, rest)) => match scheme.to_ascii_lowercase().as_str() {
            "tenure" | "tenures" => cluster::remote(url, environment, credentials),
            "local" => cluster::local(rest, environment),
            #[cfg(feature = "redis")]
            "redis" | "redis+sentinel" | "redis+cluster" | "rediss" | "rediss+sentinel"
            | "rediss+cluster" => redis::from_url(url, environment),
            #[cfg(feature = "etcd")]
            "etcd" | "etcds" => queue::etcd::from_url(url, environment),
            #[cfg(feature = "zookeeper")]
            "zookeeper" => queue::zookeeper::from_url(url, environment),
            _ => Err(Error::invalid(format!(
                "unknown URL scheme {scheme:?}; use tenure://, tenures:// or local://, or with their \
                 Cargo features redis://, etcd:// or zookeeper://"
            ))),
        },
        None => {
            Err(Error::invalid("the URL has no scheme; write it as tenure://HOST:PORT or local://"))
        }
    }
}
