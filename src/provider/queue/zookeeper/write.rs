//! Writing to ZooKeeper, in a session.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tokio::time::Instant;
use zookeeper_client::{self as zk, CreateMode, MultiWriteError, MultiWriteResult};

use super::failure;
use super::names::Markers;
use super::read::{Tree, node};
use crate::model::{Error, Result};
use crate::provider::queue::layout::Layout;
use crate::provider::queue::store::{
    Joined, Line, Node, Place, Reader, Ticket, Write, Writer, parent,
};

/// A server hangs up on a request above 1 MiB. This leaves room for a claim's records to grow.
const CLAIM_BYTES_MAX: usize = 700_000;
/// Room for an operation's header and ACL.
const OPERATION_BYTES: usize = 150;

/// How long a join may arrive late. A server drops a connection that has been silent for the
/// session's timeout, which is far less.
const LATENESS_MAX: Duration = Duration::from_secs(15 * 60);

/// An entry that a join may yet make, though it has been given up for lost.
#[derive(Clone)]
struct Stray {
    directory: String,
    stem: String,
    since: Instant,
}

pub(super) struct Ephemerals {
    tree: Arc<Tree>,
    id: i64,
    acls: zk::Acls<'static>,
    markers: Markers,
    /// How long a follower may take to tell the leader that it has heard from a session.
    report_delay: Duration,
    strays: Mutex<Vec<Stray>>,
}

impl Ephemerals {
    /// Makes the session's own node.
    pub async fn open(
        tree: Arc<Tree>,
        layout: &Layout,
        acls: zk::Acls<'static>,
        markers: Markers,
        tick_time: Duration,
    ) -> Result<Self> {
        let client = tree.client()?;
        let id = client.session_id().0;
        let (path, options) = (layout.session(id), CreateMode::Ephemeral.with_acls(acls));
        let members = client.get_config();
        let mut made = client.create(&path, &[], &options).await;
        if made == Err(zk::Error::NoNode) {
            // Not containers: if these went when idle, their ACL would go with them.
            client
                .mkdir(parent(&path), &CreateMode::Persistent.with_acls(acls))
                .await
                .map_err(failure)?;
            made = client.create(&path, &[], &options).await;
        }
        made.map_err(failure)?;
        // Followers report every half tick, and a session lasts for at least two ticks.
        let report_delay = match members.await {
            Ok((members, _)) if members.is_empty() => Duration::ZERO,
            _ => tick_time.min(client.session_timeout() / 2).mul_f32(0.6),
        };
        Ok(Self { tree, id, acls, markers, report_delay, strays: Mutex::default() })
    }

    fn stem(&self, ticket: &Ticket, place: &Place) -> String {
        self.markers.stem(self.id, place.claim, ticket.attempt.load(Relaxed), place.mode)
    }

    /// Makes `directory` and what it lies in. The server deletes them some time after they empty.
    async fn make(&self, client: &zk::Client, directory: &str) -> Result<()> {
        client.mkdir(directory, &CreateMode::Container.with_acls(self.acls)).await.map_err(failure)
    }

    /// Joins one queue. The list follows the write at once, so the two take one round trip.
    async fn join_one(&self, client: &zk::Client, stem: &str, place: &Place) -> Result<Joined> {
        let path = format!("{}/{stem}", place.directory);
        let options = CreateMode::EphemeralSequential.with_acls(self.acls);
        loop {
            let made = client.create(&path, &place.data, &options);
            let listed = client.list_children(&place.directory);
            match made.await {
                Ok((stat, sequence)) => {
                    let is_alone = listed
                        .await
                        .is_ok_and(|names| names.len() == 1 && names[0].starts_with(stem));
                    let own = node(format!("{path}{sequence}"), place.data.clone(), &stat);
                    return Ok((own, is_alone.then(|| Line { total: 1, ..Line::default() })));
                }
                Err(zk::Error::NoNode) => self.make(client, &place.directory).await?,
                Err(cause) => return Err(failure(cause)),
            }
        }
    }

    async fn join_many(&self, client: &zk::Client, ticket: &Ticket) -> Result<Vec<Joined>> {
        let bytes = |place: &Place| place.directory.len() + place.data.len() + OPERATION_BYTES;
        if ticket.places.iter().map(bytes).sum::<usize>() > CLAIM_BYTES_MAX {
            return Err(Error::invalid(
                "ZooKeeper takes no request this large; claim fewer keys at once",
            ));
        }
        let options = CreateMode::EphemeralSequential.with_acls(self.acls);
        let directories: Vec<_> = ticket.places.iter().map(|place| &*place.directory).collect();
        let made = loop {
            let mut multi = client.new_multi_writer();
            for place in &ticket.places {
                let path = format!("{}/{}", place.directory, self.stem(ticket, place));
                multi.add_create(&path, &place.data, &options).map_err(failure)?;
            }
            match multi.commit().await {
                Ok(made) => break made,
                Err(MultiWriteError::OperationFailed { source: zk::Error::NoNode, .. }) => {
                    let children = self.tree.children_of_each(&directories).await?;
                    let missing = directories.iter().zip(children).filter(|(_, it)| it.is_none());
                    let making: Vec<_> = missing.map(|(path, _)| self.make(client, path)).collect();
                    try_join_all(making).await?;
                }
                Err(cause) => return Err(failure(cause.into())),
            }
        };
        let paths = made.into_iter().filter_map(|result| match result {
            MultiWriteResult::Create { path, .. } => Some(path),
            _ => None,
        });
        let paths: Vec<_> = paths.collect();
        // A multi does not tell the zxid that it was given. The entries are read after the lists,
        // so that an only child is known to be ours.
        let (lists, nodes) = tokio::join!(biased; self.tree.children_of_each(&directories), self.tree.get_all(&paths));
        // One directory that may not be read is for its own claim to find out, not for all.
        let lists = lists.unwrap_or_else(|_| vec![None; directories.len()]);
        let nodes = nodes.unwrap_or_default();
        let alone =
            |list: Option<Vec<_>>| (list?.len() == 1).then(|| Line { total: 1, ..Line::default() });
        let joined = nodes.into_iter().zip(lists).filter_map(|(own, it)| Some((own?, alone(it))));
        // Whatever has gone wrong since the write, the entries must be recovered.
        Some(joined.collect::<Vec<_>>())
            .filter(|joined| joined.len() == ticket.places.len())
            .ok_or_else(|| Error::unavailable("ZooKeeper did not show the claim's entries"))
    }

    /// Deletes what late joins have made. Whatever fails here is tried again at the next renewal.
    async fn sweep(&self) {
        self.strays.lock().retain(|stray| stray.since.elapsed() < LATENESS_MAX);
        let strays = self.strays.lock().clone();
        let sweep = |Stray { directory, stem, .. }| async move {
            let names = self.tree.children(&directory).await.ok()?;
            let name = names.into_iter().find(|name| name.starts_with(&stem))?;
            tracing::debug!("deleting an entry that arrived late");
            self.tree.client().ok()?.delete(&format!("{directory}/{name}"), None).await.ok()
        };
        join_all(strays.into_iter().map(sweep)).await;
    }

    /// Those of a ticket's entries that exist.
    async fn find(&self, ticket: &Ticket) -> Result<Vec<Node>> {
        let found = try_join_all(ticket.places.iter().map(|place| async move {
            let (stem, names) =
                (self.stem(ticket, place), self.tree.children(&place.directory).await?);
            match names.iter().find(|name| name.starts_with(&stem)) {
                Some(name) => self.tree.get(&format!("{}/{name}", place.directory)).await,
                None => Ok(None),
            }
        }));
        Ok(found.await?.into_iter().flatten().collect())
    }
}

#[async_trait]
impl Writer for Ephemerals {
    async fn join(&self, ticket: &Ticket) -> Result<Vec<Joined>> {
        let client = self.tree.client()?;
        match &ticket.places[..] {
            [place] => Ok(vec![self.join_one(&client, &self.stem(ticket, place), place).await?]),
            _ => self.join_many(&client, ticket).await,
        }
    }

    async fn recover(&self, ticket: &Ticket) -> Result<Vec<Node>> {
        self.tree.write_nothing().await?;
        let found = self.find(ticket).await?;
        // The leader refuses a join that is still on its way from the old connection, unless an
        // equally late attempt to reconnect has just moved the session back to that server.
        // It may even land between the listings of two directories.
        if found.len() < ticket.places.len() {
            let since = Instant::now();
            self.strays.lock().extend(ticket.places.iter().map(|place| Stray {
                directory: place.directory.clone(),
                stem: self.stem(ticket, place),
                since,
            }));
        }
        Ok(found)
    }

    async fn write(&self, writes: &[Write]) -> Result<Option<Vec<i64>>> {
        let client = self.tree.client()?;
        let (mut multi, mut steps) = (client.new_multi_writer(), Vec::new());
        let options = CreateMode::Persistent.with_acls(self.acls);
        if writes.iter().flat_map(|write| &write.data).any(|data| data.len() > CLAIM_BYTES_MAX) {
            return Err(Error::invalid("ZooKeeper takes no record this large; set fewer quotas"));
        }
        for (index, Write { path, version, data, .. }) in writes.iter().enumerate() {
            let version = version.map(|version| version as i32);
            // A gate's count would go on to -1, which matches any version, so it is made anew.
            let is_worn = version.is_some_and(|version| version < 0);
            if data.is_none() || is_worn {
                multi.add_delete(path, version).map_err(failure)?;
                steps.push((index, false));
            }
            if let Some(data) = data {
                let is_new = version.is_none() || is_worn;
                let added = match is_new {
                    true => multi.add_create(path, data, &options),
                    false => multi.add_set_data(path, data, version),
                };
                added.map_err(failure)?;
                steps.push((index, is_new));
            }
        }
        match multi.commit().await {
            Ok(results) => {
                let mut versions = vec![0; writes.len()];
                for ((index, _), result) in steps.into_iter().zip(results) {
                    if let MultiWriteResult::SetData { stat } = result {
                        versions[index] = stat.version.into();
                    }
                }
                Ok(Some(versions))
            }
            Err(MultiWriteError::OperationFailed { index, source }) => {
                match (source, steps.get(index)) {
                    (zk::Error::NoNode, Some(&(index, true))) => {
                        self.make(&client, parent(&writes[index].path)).await.map(|()| None)
                    }
                    (zk::Error::NoNode | zk::Error::NodeExists | zk::Error::BadVersion, _) => {
                        Ok(None)
                    }
                    (cause, _) => Err(failure(cause)),
                }
            }
            Err(cause) => Err(failure(cause.into())),
        }
    }

    async fn remove(&self, nodes: &[Node]) -> Result<Vec<bool>> {
        let client = &self.tree.client()?;
        if nodes.len() > 1 {
            let mut multi = client.new_multi_writer();
            for node in nodes {
                multi.add_delete(&node.path, None).map_err(failure)?;
            }
            match multi.commit().await {
                Ok(_) => return Ok(vec![true; nodes.len()]),
                // One that is gone fails them all.
                Err(MultiWriteError::OperationFailed { source: zk::Error::NoNode, .. }) => {}
                Err(cause) => return Err(failure(cause.into())),
            }
        }
        let deleted = try_join_all(nodes.iter().map(|node| async move {
            match client.delete(&node.path, None).await {
                Err(zk::Error::NoNode) => Ok(false),
                deleted => deleted.map(|()| true).map_err(failure),
            }
        }));
        deleted.await
    }

    async fn renew(&self) -> Result<()> {
        self.tree.write_nothing().await?;
        if self.report_delay.is_zero() {
            self.sweep().await;
            return Ok(());
        }
        // Only the leader ends sessions, and a write does not restart its countdown: a follower's
        // next report does. A second write, down the same ordered link, proves that this arrived.
        tokio::join!(tokio::time::sleep(self.report_delay), self.sweep());
        loop {
            // Connecting anew restarts the countdown too, so the wait need not be repeated.
            match self.tree.write_nothing().await {
                Err(error) if error.is_retryable() => {
                    tokio::time::sleep(Duration::from_millis(10)).await
                }
                outcome => return outcome,
            }
        }
    }

    async fn catch_up(&self) -> Result<()> {
        self.tree.write_nothing().await
    }

    async fn close(&self) -> Result<()> {
        self.tree.close().await;
        Ok(())
    }
}
