//! Changes to keys, worked out by keeping a copy of their queues and applying the store's signs.

use std::collections::HashMap;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use super::View;
use super::entry::{Entry, holding};
use super::inspect::KINDS;
use crate::model::{Change, Error, Happened, Key, Kind, Result};
use crate::provider::queue::layout::Layout;
use crate::provider::queue::store::{Node, Sign, parent};

impl View {
    /// Reports changes to keys that start with `prefix`.
    pub async fn changes(self, prefix: String) -> Result<BoxStream<'static, Result<Change>>> {
        let mut watches = Vec::new();
        for kind in KINDS {
            let signs = self.reader.watch_prefix(&self.layout.prefix(kind, &prefix)).await?;
            let broke = Error::unavailable("the watch was interrupted; start it again");
            watches.push(
                signs.map(move |sign| Ok((kind, sign))).chain(stream::iter([Err(broke)])).boxed(),
            );
        }
        let claims = |(name, nodes): (_, Vec<Node>)| {
            (name, nodes.into_iter().filter(|node| node.owner != 0).map(Entry::from).collect())
        };
        let names = self.keys(&prefix).await?;
        let queues = self.nodes_of_each(&names).map_ok(claims).try_collect().await?;
        let start = (Mirror { view: self, prefix, queues }, stream::select_all(watches));
        let batches = stream::try_unfold(start, |(mut mirror, mut signs)| async move {
            let Some((kind, sign)) = signs.try_next().await? else { return Ok::<_, Error>(None) };
            let changes = mirror.apply(kind, sign).await?;
            Ok(Some((stream::iter(changes).map(Ok), (mirror, signs))))
        });
        Ok(batches.try_flatten().boxed())
    }
}

struct Mirror {
    view: View,
    prefix: String,
    /// An entry that was gone before it could be read stands here as born at 0.
    queues: HashMap<(Key, Kind), Vec<Entry>>,
}

impl Mirror {
    async fn apply(&mut self, kind: Kind, sign: Sign) -> Result<Vec<Change>> {
        let (Sign::Written(path, _) | Sign::Removed(path, _)) = &sign;
        let Some(key) = self.view.layout.key(kind, &self.prefix, parent(path)) else {
            return Ok(Vec::new());
        };
        let change = |what, claim| Change {
            key: key.clone(),
            kind,
            what,
            claim,
            reservation: None,
            level: None,
        };
        if kind == Kind::Semaphore && Layout::is_limits(path) {
            let is_set = matches!(sign, Sign::Written(..));
            return Ok(vec![change(
                if is_set { Happened::Updated } else { Happened::Removed },
                None,
            )]);
        }
        let path = path.clone();
        let removed_at = if let Sign::Removed(_, at) = sign { at } else { None };
        let written = match sign {
            Sign::Written(_, Some(node)) => Some(node),
            Sign::Written(_, None) => {
                let unread = || Node { path: path.clone(), owner: -1, ..Node::default() };
                Some(self.view.reader.get(&path).await?.unwrap_or_else(unread))
            }
            Sign::Removed(..) => None,
        };
        if written.as_ref().is_some_and(|node| node.owner == 0) {
            return Ok(Vec::new());
        }
        let mut entries = self.queues.remove(&(key.clone(), kind)).unwrap_or_default();
        let index = entries.iter().position(|entry| entry.node.path == path);
        let mut held: Vec<bool> = holding(&entries).collect();
        let describe =
            |entry: &Entry, holds| (entry.node.born != 0).then(|| self.view.describe(entry, holds));
        let mut changes = Vec::new();
        match (index, written.map(Entry::from)) {
            (None, Some(entry)) => {
                entries.push(entry);
                held.push(false);
                if let Some((entry, false)) = entries.iter().zip(holding(&entries)).last() {
                    changes.push(change(Happened::Queued, describe(entry, false)));
                }
            }
            (Some(index), Some(new)) if new.node.version > entries[index].node.version => {
                let old = &entries[index].record;
                let news = [
                    (new.record.mode != old.mode, Happened::Downgraded),
                    (new.record.revoked && !old.revoked, Happened::Revoked),
                    (new.record.waits && held[index], Happened::Queued),
                ];
                let news = news.into_iter().filter(|(happened, _)| *happened);
                changes.extend(news.map(|(_, what)| change(what, describe(&new, held[index]))));
                entries[index] = new;
            }
            (Some(index), None) if removed_at.is_none_or(|at| at > entries[index].node.born) => {
                let (entry, holds) = (entries.remove(index), held.remove(index));
                let is_due = |ends_us| self.view.wall_until(ends_us).is_zero();
                let what = match holds {
                    true if entry.record.ends_us.is_some_and(is_due) => Happened::Expired,
                    true => Happened::Released,
                    false => Happened::Cancelled,
                };
                changes.push(change(what, describe(&entry, holds)));
            }
            // The copy was read after the watch began, and already has this.
            _ => {}
        }
        let now = entries.iter().zip(holding(&entries)).zip(held);
        let granted = now.filter(|((_, holds), held)| *holds && !held);
        changes.extend(
            granted.map(|((entry, _), _)| change(Happened::Granted, describe(entry, true))),
        );
        if !entries.is_empty() {
            self.queues.insert((key, kind), entries);
        }
        Ok(changes)
    }
}
