//! Looking at keys and at the cluster, and revoking what others hold.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Client;
use super::ledger::{closed, misfit};
use crate::model::limits::PAGE_KEYS_MAX;
use crate::model::{
    Answer, Change, Freshness, Key, KeyInfo, Query, Reply, Request, Result, Status, Token,
};
use crate::provider::Provider;

/// How many changes a watch reads ahead of its caller.
const WATCH_AHEAD_MAX: usize = 1024;

/// A question that is asked when it is awaited.
#[must_use = "nothing is asked until this is awaited"]
pub struct Inspect<T> {
    client: Client,
    pub(super) query: Result<Query>,
    freshness: Freshness,
    read: fn(Answer) -> Option<T>,
}

impl<T> Inspect<T> {
    pub(super) fn new(
        client: &Client,
        query: Result<Query>,
        read: fn(Answer) -> Option<T>,
    ) -> Self {
        Self { client: client.clone(), query, freshness: Freshness::Current, read }
    }

    /// Takes whatever one node knows. That works without a quorum, and may be out of date.
    pub fn stale(mut self) -> Self {
        self.freshness = Freshness::Stale;
        self
    }
}

impl<T: 'static> IntoFuture for Inspect<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, query, freshness, read } = self;
        async move { read(client.query(query?, freshness).await?).ok_or_else(misfit) }.boxed()
    }
}

/// The keys in use, in order, fetched a page at a time. Each page is current when it is fetched. A
/// key that comes into use meanwhile may be missed.
#[must_use = "nothing is listed until this is polled"]
pub struct Listing {
    client: Client,
    prefix: String,
    keys: BoxStream<'static, Result<KeyInfo>>,
}

impl Listing {
    fn new(client: Client, prefix: String, freshness: Freshness) -> Self {
        let first = Some(Query::List { prefix: prefix.clone(), after: None, limit: PAGE_KEYS_MAX });
        let pages =
            stream::try_unfold((client.clone(), first), move |(client, query)| async move {
                let Some(mut query) = query else { return Ok(None) };
                let Answer::Page(page) = client.query(query.clone(), freshness).await? else {
                    return Err(misfit());
                };
                if let Query::List { after, .. } = &mut query {
                    *after = page.keys.last().map(|last| (last.key.clone(), last.kind));
                }
                let next = (page.more && !page.keys.is_empty()).then_some(query);
                Ok(Some((stream::iter(page.keys).map(Ok), (client, next))))
            });
        Self { client, prefix, keys: pages.try_flatten().boxed() }
    }

    /// Lists whatever one node knows. That works without a quorum, and may be out of date.
    pub fn stale(self) -> Self {
        Self::new(self.client, self.prefix, Freshness::Stale)
    }
}

impl Stream for Listing {
    type Item = Result<KeyInfo>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.keys.poll_next_unpin(context)
    }
}

/// A revocation that is made when it is awaited. It gives the tokens of the claims that it hit.
#[must_use = "nothing is revoked until this is awaited"]
pub struct Revoke {
    client: Client,
    key: Result<Key>,
    token: Option<Token>,
    force: bool,
}

impl Revoke {
    /// Revokes only the claim with this token, held or waiting.
    pub fn token(mut self, token: Token) -> Self {
        self.token = Some(token);
        self
    }

    /// Frees the key now, without waiting for its holders to learn of it. This waives exclusion.
    pub fn force(mut self) -> Self {
        self.force = true;
        self
    }
}

impl IntoFuture for Revoke {
    type Output = Result<Vec<Token>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { client, key, token, force } = self;
        Box::pin(async move {
            match client.submit(Request::Revoke { key: key?, token, force }).await? {
                Reply::Revoked(tokens) => Ok(tokens),
                _ => Err(misfit()),
            }
        })
    }
}

fn checked_prefix(prefix: &str) -> Result<String> {
    if !prefix.is_empty() {
        Key::new(prefix).map_err(|error| error.context("as a prefix"))?;
    }
    Ok(prefix.to_owned())
}

impl Client {
    /// Whether the claim with `token` on `key` has not ended, as a quorum confirms.
    ///
    /// It may end a moment later, so this is no substitute for fencing.
    pub async fn check(&self, key: impl AsRef<str>, token: Token) -> Result<bool> {
        match self.query(Query::Check { key: Key::new(key)?, token }, Freshness::Current).await? {
            Answer::Live(live) => Ok(live),
            _ => Err(misfit()),
        }
    }

    /// The locks, semaphores and stock items in use whose keys start with `prefix`.
    pub fn list(&self, prefix: impl AsRef<str>) -> Listing {
        Listing::new(self.clone(), prefix.as_ref().to_owned(), Freshness::Current)
    }

    /// The holders and waiters of `key`: one entry for each kind that it is in use as.
    pub fn show(&self, key: impl AsRef<str>) -> Inspect<Vec<KeyInfo>> {
        Inspect::new(self, Key::new(key).map(Query::Show), |answer| match answer {
            Answer::Keys(keys) => Some(keys),
            _ => None,
        })
    }

    /// The changes to keys that start with `prefix`, from the moment this resolves. The stream ends
    /// with an error rather than miss one.
    pub async fn watch(
        &self,
        prefix: impl AsRef<str>,
    ) -> Result<BoxStream<'static, Result<Change>>> {
        self.require(self.capabilities().watch, "watching")?;
        let own = self.shared().prefix.clone();
        let prefix = checked_prefix(prefix.as_ref())?;
        let prefix = own.as_ref().map_or(prefix.clone(), |own| own.before(&prefix));
        let start = move |provider: Arc<dyn Provider>| {
            let prefix = prefix.clone();
            async move { provider.watch(prefix).await }
        };
        let mut changes = self.ask(true, start).await?;
        // The provider's stream may need the driver's runtime, and the caller may have none.
        let (sender, receiver) = mpsc::channel(WATCH_AHEAD_MAX);
        let closing = self.shared().closing.clone();
        let pump = AbortOnDropHandle::new(self.0.runtime.spawn(async move {
            let forward = async {
                while let Some(mut change) = changes.next().await {
                    if let (Some(own), Ok(change)) = (&own, &mut change)
                        && !own.strip_change(change)
                    {
                        continue;
                    }
                    _ = sender.send(change).await;
                }
            };
            if closing.run_until_cancelled(forward).await.is_none() {
                _ = sender.send(Err(closed())).await;
            }
        }));
        let state = (receiver, pump, self.clone());
        let next = |mut state: (mpsc::Receiver<_>, _, _)| async {
            state.0.recv().await.map(|change| (change, state))
        };
        Ok(stream::unfold(state, next).fuse().boxed())
    }

    /// Tells the holders of the lock or semaphore `key` that they have lost it. The key frees when
    /// they drop their guards, or at the deadline that they had.
    pub fn revoke(&self, key: impl AsRef<str>) -> Revoke {
        Revoke { client: self.clone(), key: Key::new(key), token: None, force: false }
    }

    /// The provider's members and leader. It answers without a quorum too, and says so.
    pub async fn status(&self) -> Result<Status> {
        self.ask(false, |provider| async move { provider.status().await }).await
    }
}
