//! Reading ZooKeeper. A server answers from its own copy, which is consistent but may be behind.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use zookeeper_client as zk;

use super::failure;
use super::names::{READ, WRITE, may_have_downgraded, sequence, sort};
use crate::model::{Error, ErrorKind, Result};
use crate::provider::queue::layout::Layout;
use crate::provider::queue::store::{
    Line, Node, Reach, Reader, Sign, Signs, parent, session_ended,
};

/// With the longest paths, this keeps a request below a server's limit of 1 MiB.
const READS_PER_REQUEST: usize = 200;

/// One session's view of the znodes.
pub(super) struct Tree {
    /// The library closes a session when the last copy of its client is dropped.
    client: Mutex<Option<Arc<zk::Client>>>,
    /// What the end of the session means to callers.
    when_ended: ErrorKind,
}

pub(super) fn node(path: String, data: Vec<u8>, stat: &zk::Stat) -> Node {
    Node {
        born: stat.czxid as u64,
        version: stat.version.into(),
        data,
        owner: stat.ephemeral_owner,
        created_us: Some(stat.ctime as u64 * 1000),
        is_foreign_reader: path[parent(&path).len()..].contains(READ),
        path,
    }
}

/// `directory`, as ZooKeeper spells it.
fn or_root(directory: &str) -> &str {
    if directory.is_empty() { "/" } else { directory }
}

fn misfit() -> Error {
    Error::unavailable("ZooKeeper's reply does not fit the request")
}

fn sign(event: zk::WatchedEvent) -> Option<Sign> {
    match event.event_type {
        zk::EventType::NodeDeleted => Some(Sign::Removed(event.path, None)),
        // The connection has broken, and changes meanwhile are not reported.
        zk::EventType::Session => None,
        _ => Some(Sign::Written(event.path, None)),
    }
}

impl Tree {
    pub fn new(client: zk::Client, when_ended: ErrorKind) -> Self {
        Self { client: Mutex::new(Some(Arc::new(client))), when_ended }
    }

    pub fn client(&self) -> Result<Arc<zk::Client>> {
        self.client.lock().clone().ok_or_else(session_ended)
    }

    pub fn is_live(&self) -> bool {
        self.client().is_ok_and(|client| !client.state().is_terminated())
    }

    pub async fn close(&self) {
        let client = self.client.lock().take();
        if let Some(mut states) = client.map(|client| client.state_watcher()) {
            while !states.state().is_terminated() {
                states.changed().await;
            }
        }
    }

    fn failure(&self, cause: zk::Error) -> Error {
        match failure(cause) {
            error if error.kind() == ErrorKind::Lost => {
                Error::new(self.when_ended, error.to_string())
            }
            error => error,
        }
    }

    /// Takes an empty transaction through the quorum. `sync` would ask only a leader, who may have
    /// been deposed.
    pub async fn write_nothing(&self) -> Result<()> {
        let client = self.client()?;
        let mut multi = client.new_multi_writer();
        multi.add_check_version("/", -1).map_err(failure)?;
        match multi.commit().await {
            // A refused transaction is ordered and committed like any other.
            Ok(_) | Err(zk::MultiWriteError::OperationFailed { source: zk::Error::NoAuth, .. }) => {
                Ok(())
            }
            Err(cause) => Err(self.failure(cause.into())),
        }
    }

    pub async fn children(&self, directory: &str) -> Result<Vec<String>> {
        match self.client()?.list_children(or_root(directory)).await {
            Err(zk::Error::NoNode) => Ok(Vec::new()),
            listed => listed.map_err(|cause| self.failure(cause)),
        }
    }

    /// Reads each of `paths`, in as few requests as it can, and all at once. None where there is none.
    async fn read_each<P: AsRef<str> + Sync>(
        &self,
        paths: &[P],
        add: fn(&mut zk::MultiReader<'_>, &str) -> Result<(), zk::Error>,
    ) -> Result<Vec<Option<zk::MultiReadResult>>> {
        let (client, mut requests) = (self.client()?, Vec::new());
        for group in paths.chunks(READS_PER_REQUEST) {
            let mut multi = client.new_multi_reader();
            group.iter().try_for_each(|path| add(&mut multi, path.as_ref())).map_err(failure)?;
            requests.push(multi.commit());
        }
        let replies = try_join_all(requests).await.map_err(|cause| self.failure(cause))?;
        let found = replies.into_iter().flatten().map(|result| match result {
            zk::MultiReadResult::Error { err: zk::Error::NoNode } => Ok(None),
            zk::MultiReadResult::Error { err } => Err(self.failure(err)),
            found => Ok(Some(found)),
        });
        found.collect()
    }

    pub async fn get_all(&self, paths: &[String]) -> Result<Vec<Option<Node>>> {
        let results = self.read_each(paths, |multi, path| multi.add_get_data(path)).await?;
        let found = paths.iter().zip(results).map(|(path, result)| match result {
            Some(zk::MultiReadResult::Data { data, stat }) => {
                Ok(Some(node(path.clone(), data, &stat)))
            }
            Some(_) => Err(misfit()),
            None => Ok(None),
        });
        found.collect()
    }

    /// The children of each directory. None for one that is missing.
    pub async fn children_of_each<P: AsRef<str> + Sync>(
        &self,
        directories: &[P],
    ) -> Result<Vec<Option<Vec<String>>>> {
        let results = self.read_each(directories, |multi, path| multi.add_get_children(path));
        let children = results.await?.into_iter().map(|result| match result {
            Some(zk::MultiReadResult::Children { children }) => Ok(Some(children)),
            Some(_) => Err(misfit()),
            None => Ok(None),
        });
        children.collect()
    }

    /// The entries among `names`, in queue order. None if the list must be read again.
    async fn read(&self, directory: &str, names: &[String]) -> Result<Option<Vec<Node>>> {
        let paths: Vec<_> = paths(directory, names).collect();
        self.entries(directory, names, self.get_all(&paths).await?).await
    }

    /// The same, given what was `found` at those names.
    async fn entries(
        &self,
        directory: &str,
        names: &[String],
        found: Vec<Option<Node>>,
    ) -> Result<Option<Vec<Node>>> {
        let gone =
            names.iter().zip(&found).filter(|(name, it)| it.is_none() && name.contains(WRITE));
        let gone: Vec<_> = gone.map(|(name, _)| name.as_str()).collect();
        // To start again whenever a writer has gone would never end on a long, busy queue.
        if !gone.is_empty() && may_have_downgraded(&gone, &self.children(directory).await?) {
            return Ok(None);
        }
        // Under compat, other children are the directories of other locks.
        let belongs =
            |node: &Node| node.owner != 0 || Layout::is_limits(&node.path) && !node.data.is_empty();
        let mut nodes: Vec<_> = found.into_iter().flatten().filter(belongs).collect();
        sort(&mut nodes);
        Ok(Some(nodes))
    }
}

fn paths(directory: &str, names: &[String]) -> impl Iterator<Item = String> {
    names.iter().map(move |name| format!("{directory}/{name}"))
}

/// Sorts `names` by their numbers, if all can be trusted. Only then may some be left unread.
fn sort_names(names: &mut [String]) -> bool {
    names.sort_by_cached_key(|name| sequence(name));
    names.first().is_none_or(|name| sequence(name).is_some())
}

#[async_trait]
impl Reader for Tree {
    async fn get(&self, path: &str) -> Result<Option<Node>> {
        match self.client()?.get_data(path).await {
            Ok((data, stat)) => Ok(Some(node(path.into(), data, &stat))),
            Err(zk::Error::NoNode) => Ok(None),
            Err(cause) => Err(self.failure(cause)),
        }
    }

    async fn list(&self, directory: &str, reach: Reach) -> Result<Line> {
        loop {
            let mut names = self.children(directory).await?;
            let listed = names.len();
            if let (Reach::First(count), true) = (reach, sort_names(&mut names)) {
                names.truncate(count);
            }
            if let Some(nodes) = self.read(directory, &names).await? {
                let unread = listed - names.len();
                return Ok(Line { total: nodes.len() + unread, more: unread > 0, nodes });
            }
        }
    }

    async fn list_each(&self, directories: &[String]) -> Result<Vec<Vec<Node>>> {
        let children = self.children_of_each(directories).await?;
        let listed: Vec<_> =
            directories.iter().zip(children.into_iter().map(Option::unwrap_or_default)).collect();
        let all: Vec<_> = listed.iter().flat_map(|(it, names)| paths(it, names)).collect();
        let (mut found, mut queues) = (self.get_all(&all).await?.into_iter(), Vec::new());
        for (directory, names) in listed {
            let found = found.by_ref().take(names.len()).collect();
            queues.push(match self.entries(directory, &names, found).await? {
                Some(nodes) => nodes,
                None => self.list(directory, Reach::All).await?.nodes,
            });
        }
        Ok(queues)
    }

    async fn ahead(&self, own: &Node, limit: usize) -> Result<Option<(Node, Line)>> {
        let directory = parent(&own.path);
        loop {
            let (mut names, now) =
                tokio::try_join!(biased; self.children(directory), self.get(&own.path))?;
            let Some(own) = now else { return Ok(None) };
            let (total, mut more) = (names.len(), false);
            let is_sorted = sort_names(&mut names);
            names.retain(|name| *name != own.path[directory.len() + 1..]);
            if is_sorted {
                let place = sequence(&own.path);
                names.truncate(names.partition_point(|name| sequence(name) <= place));
                more = names.drain(..names.len().saturating_sub(limit)).count() > 0;
            }
            let Some(mut nodes) = self.read(directory, &names).await? else { continue };
            nodes.push(own.clone());
            sort(&mut nodes);
            nodes.truncate(nodes.iter().take_while(|node| node.path != own.path).count());
            return Ok(Some((own, Line { nodes, total, more })));
        }
    }

    async fn directories(&self, prefix: &str, nested: bool) -> Result<Vec<String>> {
        let (mut level, mut found) = (vec![parent(prefix).to_owned()], Vec::new());
        while !level.is_empty() {
            let listed = try_join_all(level.iter().map(|directory| async move {
                match self.children(directory).await {
                    // Under compat the walk passes other applications' znodes.
                    Err(error) if nested && error.kind() == ErrorKind::Denied => Ok(Vec::new()),
                    listed => listed,
                }
            }));
            let listed = listed.await?;
            let mut below = Vec::new();
            for (directory, names) in level.into_iter().zip(listed) {
                below.extend(names.iter().map(|name| format!("{directory}/{name}")));
                found.extend((nested && !names.is_empty()).then_some(directory));
            }
            below.retain(|path| path.starts_with(prefix));
            if !nested {
                return Ok(below);
            }
            level = below;
        }
        Ok(found)
    }

    async fn watch_node(&self, path: &str) -> Result<Signs> {
        let watched = self.client()?.check_and_watch_stat(path).await;
        let (_, watcher) = watched.map_err(|cause| self.failure(cause))?;
        Ok(stream::once(watcher.changed())
            .filter_map(|event| std::future::ready(sign(event)))
            .boxed())
    }

    async fn watch_prefix(&self, prefix: &str) -> Result<Signs> {
        let client = self.client()?;
        let watched = client.watch(or_root(parent(prefix)), zk::AddWatchMode::PersistentRecursive);
        let watcher = watched.await.map_err(|cause| self.failure(cause))?;
        let next = |mut watcher: zk::PersistentWatcher| async move {
            Some((sign(watcher.changed().await)?, watcher))
        };
        Ok(stream::unfold(watcher, next).fuse().boxed())
    }
}
