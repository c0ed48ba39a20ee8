//! Answers to read-only questions.

use std::collections::BTreeSet;
use std::ops::Bound;

use super::State;
use super::semaphores::{Semaphore, Semaphores, set_quota};
use super::slab::Slot;
use crate::model::limits::{LISTED_CLAIMS_MAX, PAGE_KEYS_MAX, SHOWN_CLAIMS_MAX, SHOWN_TENANTS_MAX};
use crate::model::{
    Answer, Key, KeyInfo, Kind, Name, Page, Query, Result, SemaphoreInfo, SetBy, Token, Usage,
};

const KINDS: [Kind; 3] = [Kind::Lock, Kind::Semaphore, Kind::Stock];

impl State {
    /// Answers from what has been applied here. Whether that is current is the caller's concern.
    pub fn query(&self, query: &Query) -> Result<Answer> {
        Ok(match query {
            Query::Check { key, token } => Answer::Live(self.find_claim(key, *token).is_some()),
            Query::List { prefix, after, limit } => {
                Answer::Page(self.page(&KINDS, prefix, after.as_ref(), *limit))
            }
            Query::Show(key) => {
                let info = |kind| self.key_info(key, kind, SHOWN_CLAIMS_MAX);
                Answer::Keys(KINDS.into_iter().filter_map(info).collect())
            }
            Query::Semaphore { key, tenant } => {
                let usage = self.semaphores.find(key).map(|found| self.usage(found));
                Answer::Semaphore(self.semaphores.info(
                    key,
                    tenant.as_ref(),
                    usage.unwrap_or_default(),
                ))
            }
            Query::Stock(keys) => {
                let level = |key| Ok(self.stock.items[self.stock.item(key)?].clone());
                Answer::Levels(keys.iter().map(level).collect::<Result<_>>()?)
            }
            Query::Reservation(id) => {
                Answer::Reservation(self.reservation(self.stock.booking(id)?))
            }
        })
    }

    /// The claim with `token`, if it holds or awaits the lock or semaphore `key`.
    pub(super) fn find_claim(&self, key: &Key, token: Token) -> Option<Slot> {
        let on_lock = || {
            let first = self.queues.claims_from(self.queues.find(key)?.front.first).next()?;
            let slot = self.followers.get(&token).copied().unwrap_or(first);
            let claim = &self.claims[slot];
            (claim.token == token && claim.mode_on(key).is_some()).then_some(slot)
        };
        on_lock().or_else(|| {
            let Semaphore { pool, waiters, .. } = self.semaphores.find(key)?;
            pool.holders.get(&token).or_else(|| waiters.get(&token)).copied()
        })
    }

    pub(super) fn lock_holders(&self, key: &Key) -> impl Iterator<Item = Slot> {
        self.queues.find(key).into_iter().flat_map(|queue| {
            let claims = self.queues.claims_from(queue.front.first);
            claims.filter(|slot| self.claims[*slot].holds()).take(queue.holding())
        })
    }

    /// One page of the keys of some `kinds`, as [`Query::List`] gives it.
    pub fn page(
        &self,
        kinds: &[Kind],
        prefix: &str,
        after: Option<&(Key, Kind)>,
        limit: usize,
    ) -> Page {
        let limit = limit.clamp(1, PAGE_KEYS_MAX);
        let start = after.map_or(prefix, |(key, _)| prefix.max(key.as_str()));
        let indexes = [&self.queues.by_key, &self.semaphores.by_key, &self.stock.by_key];
        let mut keys = Vec::new();
        for (index, kind) in indexes.into_iter().zip(KINDS).filter(|(_, kind)| kinds.contains(kind))
        {
            let from_start = index.range::<str, _>((Bound::Included(start), Bound::Unbounded));
            keys.extend(
                from_start
                    .map(|(key, _)| (key, kind))
                    .take_while(|(key, _)| key.starts_with(prefix))
                    .filter(|entry| after.is_none_or(|(key, kind)| *entry > (key, *kind)))
                    .take(limit + 1),
            );
        }
        keys.sort_unstable();
        let more = keys.len() > limit;
        let info = |(key, kind)| self.key_info(key, kind, LISTED_CLAIMS_MAX);
        Page { keys: keys.into_iter().take(limit).filter_map(info).collect(), more }
    }

    fn key_info(&self, key: &Key, kind: Kind, named: usize) -> Option<KeyInfo> {
        let name = |claims: &mut dyn Iterator<Item = Slot>| {
            claims.take(named).map(|slot| self.claim_info(&self.claims[slot], key)).collect()
        };
        let mut info = KeyInfo {
            key: key.clone(),
            kind,
            holders: Vec::new(),
            waiters: Vec::new(),
            holder_count: 0,
            waiter_count: 0,
            usage: None,
            level: None,
        };
        match kind {
            Kind::Lock => {
                let queue = self.queues.find(key)?;
                let claims = self.queues.claims_from(queue.start_of_waiters());
                let waiters = claims.filter(|slot| !self.claims[*slot].holds());
                info.holders = name(&mut self.lock_holders(key));
                info.waiters = name(&mut waiters.take(queue.waiting()));
                info.holder_count = queue.holding() as u64;
                info.waiter_count = queue.waiting() as u64;
            }
            Kind::Semaphore => {
                let semaphore @ Semaphore { pool, waiters, .. } = self.semaphores.find(key)?;
                info.holders = name(&mut pool.holders.values().copied());
                info.waiters = name(&mut waiters.values().copied());
                info.holder_count = pool.holders.len() as u64;
                info.waiter_count = waiters.len() as u64;
                info.usage = Some(self.usage(semaphore));
            }
            Kind::Stock => {
                info.level = Some(self.stock.items[*self.stock.by_key.get(key)?].clone())
            }
        }
        Some(info)
    }

    fn usage(&self, Semaphore { pool, waiters, .. }: &Semaphore) -> Usage {
        let first = waiters.values().next().and_then(|slot| self.claims[*slot].permits());
        pool.usage(waiters.len(), first.map(|permits| permits.capacity))
    }
}

impl Semaphores {
    /// A semaphore's use by tenant, beside its overall `usage`.
    pub fn info(&self, key: &Key, only: Option<&Name>, usage: Usage) -> SemaphoreInfo {
        let idle = Semaphore::default();
        let semaphore = self.find(key).unwrap_or(&idle);
        let limits = self.limits_of(semaphore);
        let names: BTreeSet<&Name> = match only {
            Some(name) => [name].into(),
            None => (semaphore.tenants.keys().flatten().take(SHOWN_TENANTS_MAX + 1))
                .chain(limits.iter().flat_map(|limits| limits.quotas.keys()))
                .collect(),
        };
        let tenant = |name: &&Name| {
            let usage = match semaphore.tenants.get(&Some(Name::clone(name))) {
                Some(slot) => self.tenants[*slot].usage(),
                None => Usage {
                    limit: set_quota(limits, Some(name)).map(|quota| (quota, SetBy::Operator)),
                    ..Usage::default()
                },
            };
            (Name::clone(name), usage)
        };
        SemaphoreInfo {
            key: key.clone(),
            usage,
            tenants: names.iter().take(SHOWN_TENANTS_MAX).map(tenant).collect(),
            more_tenants: names.len() > SHOWN_TENANTS_MAX,
            limits: limits.cloned(),
        }
    }
}
