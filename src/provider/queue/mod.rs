//! Locks and semaphores on stores that keep ordered, session-bound entries: etcd and ZooKeeper.
//!
//! `recipe/` has every rule, written once over the traits of `store`. `etcd/` and `zookeeper/` only
//! translate those.

#[cfg(feature = "etcd")]
pub(super) mod etcd;
mod layout;
mod recipe;
mod store;
#[cfg(feature = "zookeeper")]
pub(super) mod zookeeper;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use self::layout::Layout;
use self::recipe::{Listings, View};
use self::store::{Backend, Reach};
use super::{Capabilities, Provider, Session};
use crate::clock::Clock;
use crate::model::{Answer, Change, Freshness, Origin, Query, Result, Status};

struct Queues<B> {
    backend: B,
    layout: Arc<Layout>,
    clock: Arc<dyn Clock>,
    listings: Listings,
}

impl<B: Backend> Queues<B> {
    fn new(backend: B, layout: Arc<Layout>, clock: Arc<dyn Clock>) -> Self {
        Self { backend, layout, clock, listings: Listings::default() }
    }

    async fn view(&self, freshness: Freshness) -> Result<View> {
        let reader = self.backend.reader(freshness).await?;
        Ok(View { reader, layout: self.layout.clone(), clock: self.clock.clone() })
    }
}

#[async_trait]
impl<B: Backend> Provider for Queues<B> {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            detached: B::HAS_TIMERS,
            minimum_hold: B::HAS_TIMERS,
            stock: false,
            detects_deadlock: false,
            ..Capabilities::all(B::NAME)
        }
    }

    async fn open(&self, ttl: Duration, origin: Arc<Origin>) -> Result<Session> {
        let opened = self.backend.open(ttl, &self.layout).await?;
        Ok(recipe::start(opened, self.layout.clone(), self.clock.clone(), origin))
    }

    async fn query(&self, query: Query, freshness: Freshness) -> Result<Answer> {
        self.view(freshness).await?.answer(query, freshness, &self.listings).await
    }

    async fn watch(&self, prefix: String) -> Result<BoxStream<'static, Result<Change>>> {
        self.view(Freshness::Current).await?.changes(prefix).await
    }

    async fn status(&self) -> Result<Status> {
        let mut status = self.backend.status().await?;
        let sessions = async {
            let reader = self.backend.reader(Freshness::Current).await?;
            reader.list(&self.layout.sessions(), Reach::First(1)).await
        };
        // A server's word is not enough: it may have been cut off. This read takes a majority.
        if std::mem::take(&mut status.quorum) {
            match sessions.await {
                Ok(line) => (status.quorum, status.sessions) = (true, line.total as u64),
                Err(error) if error.is_retryable() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(status)
    }
}
