//! Answers to read-only questions, worked out from the entries.

use std::future::ready;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::entry::{Entry, holding};
use super::listing::Listings;
use super::permits::Roll;
use crate::clock::Clock;
use crate::model::limits::{LISTED_CLAIMS_MAX, PAGE_KEYS_MAX, SHOWN_CLAIMS_MAX};
use crate::model::{Answer, Error, ErrorKind, Freshness, Key, KeyInfo, Kind, Page, Query, Result};
use crate::provider::queue::layout::Layout;
use crate::provider::queue::store::{DIRECTORIES_AT_ONCE, Node, Reach, Reader};

pub(super) const KINDS: [Kind; 2] = [Kind::Lock, Kind::Semaphore];
/// How many requests for keys are under way at once.
const READS_AT_ONCE: usize = 4;

/// A store, as far as reading it goes.
#[derive(Clone)]
pub(in crate::provider::queue) struct View {
    pub reader: Arc<dyn Reader>,
    pub layout: Arc<Layout>,
    pub clock: Arc<dyn Clock>,
}

impl View {
    pub async fn answer(
        &self,
        query: Query,
        freshness: Freshness,
        listings: &Listings,
    ) -> Result<Answer> {
        match query {
            Query::Check { key, token } => {
                for kind in KINDS {
                    let is_it =
                        |node: &Node| self.layout.token(node.born) == token && node.owner != 0;
                    if self.nodes(kind, &key).await?.iter().any(is_it) {
                        return Ok(Answer::Live(true));
                    }
                }
                Ok(Answer::Live(false))
            }
            Query::List { prefix, after, limit } => {
                let names = match listings.kept(&prefix, freshness).filter(|_| after.is_some()) {
                    Some(names) => names,
                    None => {
                        let number = listings.begin();
                        let names = self.keys(&prefix).await?.into();
                        listings.keep(number, &prefix, freshness, &names);
                        names
                    }
                };
                let start = after.map_or(0, |after| names.partition_point(|name| *name <= after));
                let page = self.page(&names[start..], limit.clamp(1, PAGE_KEYS_MAX)).await?;
                if !page.more {
                    listings.end(&names);
                }
                Ok(Answer::Page(page))
            }
            Query::Show(key) => {
                let mut keys = Vec::new();
                for kind in KINDS {
                    let nodes = self.nodes(kind, &key).await?;
                    keys.extend(self.key_info((key.clone(), kind), nodes, SHOWN_CLAIMS_MAX)?);
                }
                Ok(Answer::Keys(keys))
            }
            Query::Semaphore { key, tenant } => {
                let roll = Roll::new(&key, self.nodes(Kind::Semaphore, &key).await?)?;
                Ok(Answer::Semaphore(roll.tally.info(tenant.as_ref())))
            }
            Query::Stock(_) | Query::Reservation(_) => {
                Err(Error::new(ErrorKind::Unsupported, "etcd and ZooKeeper keep no stock"))
            }
        }
    }

    /// All that is in a key's directory. A key that can have none has nothing.
    pub(super) async fn nodes(&self, kind: Kind, key: &Key) -> Result<Vec<Node>> {
        match self.layout.directory(kind, key) {
            Ok(directory) => Ok(self.reader.list(&directory, Reach::All).await?.nodes),
            Err(_) => Ok(Vec::new()),
        }
    }

    /// The keys that start with `prefix` and may be in use, in order.
    pub(super) async fn keys(&self, prefix: &str) -> Result<Vec<(Key, Kind)>> {
        let mut keys = Vec::new();
        for kind in KINDS {
            let (start, nested) = (self.layout.prefix(kind, prefix), self.layout.is_nested(kind));
            let directories = self.reader.directories(&start, nested).await?;
            let key = |directory: &String| Some((self.layout.key(kind, prefix, directory)?, kind));
            keys.extend(directories.iter().filter_map(key));
        }
        keys.sort_unstable();
        keys.dedup();
        Ok(keys)
    }

    /// Each of `names`, which [`keys`](Self::keys) gave, with all that is in its directory.
    pub(super) fn nodes_of_each(
        &self,
        names: &[(Key, Kind)],
    ) -> impl Stream<Item = Result<((Key, Kind), Vec<Node>)>> {
        let read = move |start: usize| async move {
            let group = &names[start..names.len().min(start + DIRECTORIES_AT_ONCE)];
            let directories: Vec<_> =
                group.iter().map(|(key, kind)| self.layout.prefix(*kind, key)).collect();
            let nodes = self.reader.list_each(&directories).await?;
            let named: Vec<_> = group.iter().cloned().zip(nodes).map(Ok).collect();
            Ok::<_, Error>(stream::iter(named))
        };
        let starts = (0..names.len()).step_by(DIRECTORIES_AT_ONCE);
        stream::iter(starts).map(read).buffered(READS_AT_ONCE).try_flatten()
    }

    async fn page(&self, names: &[(Key, Kind)], limit: usize) -> Result<Page> {
        let in_use = self
            .nodes_of_each(names)
            .try_filter_map(|(name, nodes)| ready(self.key_info(name, nodes, LISTED_CLAIMS_MAX)));
        let mut keys: Vec<_> = in_use.take(limit + 1).try_collect().await?;
        let more = keys.len() > limit;
        keys.truncate(limit);
        Ok(Page { keys, more })
    }

    fn key_info(
        &self,
        (key, kind): (Key, Kind),
        nodes: Vec<Node>,
        named: usize,
    ) -> Result<Option<KeyInfo>> {
        // Under compat a directory may hold nothing but other tools' plain data.
        if !nodes.iter().any(|node| kind == Kind::Semaphore || node.owner != 0) {
            return Ok(None);
        }
        let (entries, usage) = match kind {
            Kind::Semaphore => {
                let roll = Roll::new(&key, nodes)?;
                (roll.entries, Some(roll.tally.usage()))
            }
            _ => (nodes.into_iter().map(Entry::from).collect(), None),
        };
        let (holders, waiters): (Vec<_>, Vec<_>) =
            entries.iter().zip(holding(&entries)).partition(|(_, holds)| *holds);
        let name = |claims: &[(&Entry, bool)]| {
            claims.iter().take(named).map(|(entry, holds)| self.describe(entry, *holds)).collect()
        };
        Ok(Some(KeyInfo {
            key,
            kind,
            holders: name(&holders),
            waiters: name(&waiters),
            holder_count: holders.len() as u64,
            waiter_count: waiters.len() as u64,
            usage,
            level: None,
        }))
    }
}
