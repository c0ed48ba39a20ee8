//! Reading etcd. A directory is the keys that have its path and a slash in front, by create revision.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::pb::range_request::{SortOrder, SortTarget};
use super::pb::{self, request_op, response_op, watch_event};
use super::servers::Servers;
use crate::model::{Freshness, Result};
use crate::provider::queue::store::{Line, NEAR, Node, Reach, Reader, Sign, Signs, parent};

/// How many keys a listing fetches at a time.
const PAGE_KEYS: i64 = 10_000;
/// Few enough that a listing leaves room for the client's acquires and releases.
const LONG_READS_AT_ONCE: usize = 4;

pub(super) struct Keys {
    pub servers: Arc<Servers>,
    pub freshness: Freshness,
}

impl From<pb::KeyValue> for Node {
    fn from(kv: pb::KeyValue) -> Self {
        Self {
            path: String::from_utf8_lossy(&kv.key).into(),
            born: kv.create_revision as u64,
            version: kv.mod_revision,
            data: kv.value,
            owner: kv.lease,
            ..Self::default()
        }
    }
}

impl From<pb::RangeRequest> for pb::RequestOp {
    fn from(range: pb::RangeRequest) -> Self {
        Self { request: Some(request_op::Request::Range(range)) }
    }
}

pub(super) fn one(path: &str) -> pb::RangeRequest {
    pb::RangeRequest { key: path.into(), ..Default::default() }
}

fn starting_with(prefix: &str) -> pb::RangeRequest {
    let (key, mut range_end) = (prefix.as_bytes().to_vec(), prefix.as_bytes().to_vec());
    // UTF-8 has no byte 0xff to carry from. For no prefix, "\0" is both the first key and "no end".
    let Some(last) = range_end.last_mut() else {
        return pb::RangeRequest { key: vec![0], range_end: vec![0], ..Default::default() };
    };
    *last += 1;
    pb::RangeRequest { key, range_end, ..Default::default() }
}

fn queue(directory: &str, order: SortOrder, limit: usize) -> pb::RangeRequest {
    pb::RangeRequest {
        sort_order: order.into(),
        sort_target: SortTarget::Create.into(),
        limit: limit.try_into().unwrap_or(0),
        ..starting_with(&format!("{directory}/"))
    }
}

/// Any `limit` keys of a directory. To sort them, etcd would have to fetch them all.
pub(super) fn some(directory: &str, limit: usize) -> pb::RangeRequest {
    pb::RangeRequest { limit: limit as i64, ..starting_with(&format!("{directory}/")) }
}

/// Keys further down are left out: under compat they belong to other locks.
pub(super) fn line(directory: &str, range: pb::RangeResponse) -> Line {
    let fetched = range.kvs.len();
    let nodes = range.kvs.into_iter().map(Node::from);
    let mut nodes: Vec<_> = nodes.filter(|node| parent(&node.path) == directory).collect();
    nodes.sort_by_key(|node| node.born);
    let total = (range.count as usize).saturating_sub(fetched - nodes.len());
    Line { nodes, total, more: range.more }
}

/// The replies to a transaction's reads, nested or not, in order.
pub(super) fn ranges(reply: pb::TxnResponse) -> Vec<pb::RangeResponse> {
    let reads = reply.responses.into_iter().flat_map(|op| match op.response {
        Some(response_op::Response::Range(range)) => vec![range],
        Some(response_op::Response::Txn(nested)) => ranges(nested),
        _ => Vec::new(),
    });
    reads.collect()
}

impl Keys {
    async fn range(&self, range: pb::RangeRequest) -> Result<pb::RangeResponse> {
        let serializable = self.freshness == Freshness::Stale;
        self.servers.ask(pb::RangeRequest { serializable, ..range }, self.freshness).await
    }

    async fn watch(
        &self,
        pb::RangeRequest { key, range_end, .. }: pb::RangeRequest,
    ) -> Result<Signs> {
        let replies = match self
            .servers
            .watch(pb::WatchCreateRequest { key: key.clone(), range_end })
            .await
        {
            Ok(replies) => replies,
            // A refused watch does not say whether it was denied. A read does.
            Err(error) => {
                self.range(pb::RangeRequest { key, ..Default::default() }).await?;
                return Err(error);
            }
        };
        let sign = |event: pb::WatchEvent| {
            let (kind, node) = (event.kind(), Node::from(event.kv.unwrap_or_default()));
            match kind {
                watch_event::Kind::Put => Sign::Written(node.path.clone(), Some(node)),
                watch_event::Kind::Delete => Sign::Removed(node.path, Some(node.version as u64)),
            }
        };
        Ok(replies.flat_map(move |reply| stream::iter(reply.events).map(sign)).boxed())
    }
}

#[async_trait]
impl Reader for Keys {
    async fn get(&self, path: &str) -> Result<Option<Node>> {
        Ok(self.range(one(path)).await?.kvs.pop().map(Node::from))
    }

    async fn list(&self, directory: &str, reach: Reach) -> Result<Line> {
        let limit = if let Reach::First(count) = reach { count } else { 0 };
        Ok(line(directory, self.range(queue(directory, SortOrder::Ascend, limit)).await?))
    }

    async fn list_each(&self, directories: &[String]) -> Result<Vec<Vec<Node>>> {
        let serializable = self.freshness == Freshness::Stale;
        // Several long queues would not fit in one reply, so each of those is read by itself.
        let read = |it: &String| pb::RangeRequest { serializable, ..some(it, NEAR) }.into();
        let all = pb::TxnRequest {
            success: directories.iter().map(read).collect(),
            ..Default::default()
        };
        let ranges = ranges(self.servers.ask(all, self.freshness).await?);
        let whole = |(directory, range): (_, pb::RangeResponse)| async move {
            Ok(match range.more {
                true => self.list(directory, Reach::All).await?.nodes,
                false => line(directory, range).nodes,
            })
        };
        let reads: Vec<_> = directories.iter().map(String::as_str).zip(ranges).map(whole).collect();
        stream::iter(reads).buffered(LONG_READS_AT_ONCE).try_collect().await
    }

    async fn ahead(&self, own: &Node, limit: usize) -> Result<Option<(Node, Line)>> {
        let directory = parent(&own.path);
        let earlier = pb::RangeRequest {
            max_create_revision: own.born as i64 - 1,
            ..queue(directory, SortOrder::Descend, limit)
        };
        let both = pb::TxnRequest {
            success: vec![one(&own.path).into(), earlier.into()],
            ..Default::default()
        };
        let mut ranges = ranges(self.servers.ask(both, self.freshness).await?).into_iter();
        let own = ranges.next().and_then(|mut range| range.kvs.pop()).map(Node::from);
        Ok(own.zip(ranges.next().map(|range| line(directory, range))))
    }

    async fn directories(&self, prefix: &str, _nested: bool) -> Result<Vec<String>> {
        let mut page =
            pb::RangeRequest { keys_only: true, limit: PAGE_KEYS, ..starting_with(prefix) };
        let mut directories = Vec::new();
        loop {
            let reply = self.range(page.clone()).await?;
            let paths = reply.kvs.iter().filter_map(|kv| str::from_utf8(&kv.key).ok());
            directories.extend(paths.map(|path| parent(path).to_owned()));
            directories.dedup();
            match reply.kvs.last().filter(|_| reply.more) {
                Some(last) => page.key = [&last.key[..], &[0]].concat(),
                None => return Ok(directories),
            }
        }
    }

    async fn watch_node(&self, path: &str) -> Result<Signs> {
        self.watch(one(path)).await
    }

    async fn watch_prefix(&self, prefix: &str) -> Result<Signs> {
        self.watch(starting_with(prefix)).await
    }
}
