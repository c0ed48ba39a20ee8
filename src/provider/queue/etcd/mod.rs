//! The etcd provider: its URL, and the opening of sessions, each of which is a lease.

mod read;
mod servers;
mod write;

#[allow(dead_code, clippy::enum_variant_names, reason = "generated")]
mod pb {
    include!(concat!(env!("OUT_DIR"), "/provider/etcdserverpb.rs"));
}

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;

use self::read::Keys;
use self::servers::Servers;
use self::write::Lease;
use super::Queues;
use super::layout::{Layout, Spelling};
use super::store::{Backend, Opened, Reader};
use crate::model::{Error, Freshness, Member, Result, Status};
use crate::provider::{Environment, Provider, ServerUrl};

const DEFAULT_PORT: u16 = 2379;

/// `etcdctl lock` and Go's `concurrency.Mutex` take any text as the prefix of a queue.
const VERBATIM: Spelling = Spelling { drops_first_slash: false, fault: |_| None };

/// The provider for an `etcd://` or `etcds://` URL.
pub(in crate::provider) fn from_url(
    url: &str,
    environment: &Environment,
) -> Result<Arc<dyn Provider>> {
    let mut url = ServerUrl::parse(url, DEFAULT_PORT)?;
    let compat = url.choice("compat", &[("etcd", VERBATIM)])?;
    let prefix = url.option::<String>("prefix")?;
    let base = prefix.as_deref().unwrap_or("tenure").trim_end_matches('/');
    if base.is_empty() {
        return Err(Error::invalid("the URL's option prefix is empty; leave it out, or name one"));
    }
    let layout = Arc::new(Layout::new(&mut url, "", base, compat)?);
    let backend = Etcd(Arc::new(Servers::new(&mut url, environment.network.clone())?));
    url.finish()?;
    Ok(Arc::new(Queues::new(backend, layout, environment.clock.clone())))
}

struct Etcd(Arc<Servers>);

#[async_trait]
impl Backend for Etcd {
    const NAME: &'static str = "etcd";
    const HAS_TIMERS: bool = true;

    async fn open(&self, ttl: Duration, layout: &Layout) -> Result<Opened> {
        let lease = Lease::open(self.0.clone(), ttl, layout).await?;
        let reader = self.reader(Freshness::Current).await?;
        Ok(Opened { id: lease.id, ttl: lease.ttl, reader, writer: Arc::new(lease) })
    }

    async fn reader(&self, freshness: Freshness) -> Result<Arc<dyn Reader>> {
        Ok(Arc::new(Keys { servers: self.0.clone(), freshness }))
    }

    async fn status(&self) -> Result<Status> {
        let addresses = self.0.addresses();
        let replies = join_all((0..addresses.len()).map(|index| self.0.status(index))).await;
        let answered =
            || (1..).zip(&replies).filter_map(|(id, reply)| Some((id, reply.as_ref().ok()?)));
        let leads = |reply: &pb::StatusResponse| {
            reply.header.is_some_and(|it| it.member_id == reply.leader)
        };
        let freshest = answered().max_by_key(|(_, it)| (it.leader != 0, it.raft_term, leads(it)));
        let Some((node, view)) = freshest else {
            return Err(replies.into_iter().find_map(Result::err).expect("a URL has a server"));
        };
        let member =
            |(id, (address, reply)): (u64, (&String, &Result<pb::StatusResponse>))| Member {
                id,
                address: address.clone(),
                voter: !reply.as_ref().is_ok_and(|reply| reply.is_learner),
                reachable: reply.is_ok(),
                lag: reply
                    .as_ref()
                    .ok()
                    .map(|reply| view.raft_index.saturating_sub(reply.raft_index)),
            };
        Ok(Status {
            cluster: format!("{:x}", view.header.unwrap_or_default().cluster_id),
            node,
            leader: leads(view).then_some(node),
            term: view.raft_term,
            quorum: view.leader != 0,
            members: (1..).zip(addresses.iter().zip(&replies)).map(member).collect(),
            ..Status::default()
        })
    }
}
