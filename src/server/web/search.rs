//! Finding keys by what holds or awaits them. No index serves that, so it reads a bounded stretch
//! of this node's own copy, and says where to go on.

use std::future::ready;

use crate::model::limits::SHOWN_CLAIMS_MAX;
use crate::model::{Answer, ClaimInfo, Freshness, Key, KeyInfo, Kind, Name, Query, Result};
use crate::server::Caller;
use crate::service::Service;
use crate::wire::Link;

/// One request stops once it has read this many keys and claims.
const READS_MAX: usize = 40_000;
/// The keys that are read between two turns of the node's real work.
const STEP: usize = 500;

pub(super) struct Search {
    pub kind: Kind,
    pub prefix: String,
    /// In lower case. Empty matches all.
    pub text: String,
    pub needs_waiters: bool,
}

#[derive(Default)]
pub(super) struct Found {
    pub keys: Vec<KeyInfo>,
    pub examined: usize,
    /// The key to go on after, unless the end was reached.
    pub next: Option<Key>,
}

impl Search {
    /// Whether it may have to read more keys than it finds.
    pub fn sifts(&self) -> bool {
        self.needs_waiters || !self.text.is_empty()
    }

    /// Up to `limit` of the keys that `caller` may see.
    pub async fn run(
        &self,
        service: &Service,
        caller: &Caller,
        after: Option<Key>,
        limit: usize,
    ) -> Result<Found> {
        let (mut found, mut reads) = (Found { next: after, ..Found::default() }, 0);
        loop {
            let after = found.next.take().map(|key| (key, self.kind));
            let list = |prefix: String, limit: usize| {
                ready(Ok(service.page(&[self.kind], &prefix, after.as_ref(), limit)))
            };
            let step = if self.sifts() { STEP } else { limit };
            let page = caller.page(&self.prefix, step, list).await?;
            let mut keys = page.keys.into_iter();
            while let Some(info) = keys.next() {
                found.examined += 1;
                found.next = (page.more || keys.len() > 0).then(|| info.key.clone());
                reads += 1 + info.holders.len() + info.waiters.len();
                let is_eligible = !self.needs_waiters || info.waiter_count > 0;
                let mut is_match = is_eligible && self.matches(&info);
                if is_eligible && !is_match && is_abridged(&info) {
                    let shown = show(service, caller, info.key.clone()).await?;
                    // Other tenants' claims were read too, before they were left out.
                    let read = |it: &KeyInfo| (it.holder_count + it.waiter_count) as usize;
                    reads += shown.iter().map(read).sum::<usize>().min(2 * SHOWN_CLAIMS_MAX);
                    is_match = shown.iter().any(|it| it.kind == self.kind && self.matches(it));
                    tokio::task::yield_now().await;
                }
                if is_match {
                    found.keys.push(info);
                }
                if found.keys.len() == limit || reads >= READS_MAX {
                    return Ok(found);
                }
            }
            if found.next.is_none() {
                return Ok(found);
            }
            tokio::task::yield_now().await;
        }
    }

    fn matches(&self, info: &KeyInfo) -> bool {
        let has_text = |name: &str| name.to_lowercase().contains(&self.text);
        let number = self.text.parse::<u64>().ok().filter(|number| *number != 0);
        let is_match = |claim: &ClaimInfo| {
            let names = [&claim.label, &claim.tenant, &claim.id].into_iter().flatten();
            names.chain([&claim.origin.host]).map(Name::as_str).any(has_text)
                || number.is_some_and(|it| it == claim.token || it == u64::from(claim.origin.pid))
        };
        has_text(&info.key) || claims(info).any(is_match)
    }
}

fn claims(info: &KeyInfo) -> impl Iterator<Item = &ClaimInfo> {
    info.holders.iter().chain(&info.waiters)
}

/// Whether the key has claims that a listing does not name.
fn is_abridged(info: &KeyInfo) -> bool {
    info.holder_count + info.waiter_count > claims(info).count() as u64
}

/// `key` in each kind that it is in use as, from this node's own copy.
pub(super) async fn show(service: &Service, caller: &Caller, key: Key) -> Result<Vec<KeyInfo>> {
    match caller.link(service.link()).query(Query::Show(key), Freshness::Stale).await? {
        Answer::Keys(kinds) => Ok(kinds),
        _ => unreachable!("`Show` is answered with `Keys`"),
    }
}
