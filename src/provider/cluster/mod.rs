//! Tenure's own provider. Remote, embedded and local differ only in their links: gRPC, a service
//! over Raft in this process, a service over memory.

mod nodes;
mod session;
mod window;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio_util::task::AbortOnDropHandle;

use self::nodes::{Nodes, Way};
use super::{Capabilities, Credentials, Environment, Provider, ServerUrl, Session};
use crate::model::{
    Answer, Backup, Change, Error, Freshness, MemberChange, Origin, Query, Result, Status,
};
use crate::service::{Machine, MemoryLog, Service};
use crate::wire::Link;

pub(crate) const DEFAULT_PORT: u16 = 7420;
/// How long a read is left to one node before the next is asked as well.
const READ_HEDGE: Duration = Duration::from_millis(200);

struct Cluster {
    name: &'static str,
    nodes: Arc<Nodes>,
}

/// The provider for `tenure://HOST:PORT,...` and `tenures://HOST:PORT,...`.
pub(crate) fn remote(
    url: &str,
    environment: &Environment,
    credentials: &Credentials,
) -> Result<Arc<dyn Provider>> {
    let mut url = ServerUrl::parse(url, DEFAULT_PORT)?;
    if !url.path.is_empty() {
        let scheme = url.scheme;
        let message = format!("a {scheme}:// URL takes no path, only HOST:PORT,HOST:PORT");
        return Err(Error::invalid(message));
    }
    let (network, authorization) = credentials.apply(&mut url, environment.network.clone())?;
    let nodes = Nodes::remote(url.addresses, Way { network, authorization })?;
    Ok(Arc::new(Cluster { name: "cluster", nodes: Arc::new(nodes) }))
}

/// The provider for a node in this process.
#[cfg(feature = "node")]
pub(crate) fn embedded(link: Arc<dyn Link>) -> Arc<dyn Provider> {
    Arc::new(Cluster { name: "embedded", nodes: Arc::new(Nodes::within_process(link, None)) })
}

/// The provider for `local://`, given what follows the scheme. Each one has its own keys.
pub(crate) fn local(rest: &str, environment: &Environment) -> Result<Arc<dyn Provider>> {
    if !rest.is_empty() {
        return Err(Error::invalid("local:// takes no host, path or options"));
    }
    let machine = Machine::default();
    let (service, run) =
        Service::new(machine.clone(), Arc::new(MemoryLog::new(machine)), environment.clock.clone());
    let task = AbortOnDropHandle::new(tokio::spawn(run));
    Ok(Arc::new(Cluster {
        name: "local",
        nodes: Arc::new(Nodes::within_process(service.link(), Some(task))),
    }))
}

#[async_trait]
impl Provider for Cluster {
    fn capabilities(&self) -> Capabilities {
        Capabilities::all(self.name)
    }

    async fn open(&self, ttl: Duration, origin: Arc<Origin>) -> Result<Session> {
        session::open(self.nodes.clone(), ttl, origin).await
    }

    async fn query(&self, query: Query, freshness: Freshness) -> Result<Answer> {
        let ask = |link: Arc<dyn Link>| {
            let query = query.clone();
            async move { link.query(query, freshness).await }
        };
        Ok(self.nodes.first_to_answer(READ_HEDGE, ask).await?.1)
    }

    async fn watch(&self, prefix: String) -> Result<BoxStream<'static, Result<Change>>> {
        let ask = |link: Arc<dyn Link>| {
            let prefix = prefix.clone();
            async move { link.watch(prefix).await }
        };
        let (_, changes) = self.nodes.first_to_answer(READ_HEDGE, ask).await?;
        Ok(changes.map_ok(|changes| stream::iter(changes).map(Ok)).try_flatten().boxed())
    }

    async fn status(&self) -> Result<Status> {
        // One node's lack of a quorum is the answer only if no other has one.
        let without_quorum = &parking_lot::Mutex::new(None);
        let ask = |link: Arc<dyn Link>| async move {
            let status = link.status().await?;
            if status.quorum {
                return Ok(status);
            }
            without_quorum.lock().get_or_insert(status);
            Err(Error::unavailable("no quorum"))
        };
        match self.nodes.first_to_answer(READ_HEDGE, ask).await {
            Ok((_, status)) => Ok(status),
            Err(error) => without_quorum.lock().take().ok_or(error),
        }
    }

    async fn change_members(&self, change: MemberChange) -> Result<()> {
        self.nodes.find().await?.node.link().change_members(change).await
    }

    async fn backup(&self) -> Result<Backup> {
        self.nodes.find().await?.node.link().backup().await
    }
}
