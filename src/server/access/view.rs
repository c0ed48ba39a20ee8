//! What a caller may read: the keys under its prefixes, and of tenants' claims only its own.

use super::Caller;
use crate::model::limits::PAGE_KEYS_MAX;
use crate::model::{
    Answer, Blocker, Change, ClaimInfo, Error, ErrorKind, Event, KeyInfo, Kind, Obstacle, Page,
    Query, Reply, Result,
};

impl Caller {
    /// Refuses a question that it may not ask, and narrows any other. A listing is [`Self::page`]'s.
    pub(super) fn admit_query(&self, query: &mut Query) -> Result<()> {
        match query {
            Query::Check { key, .. } | Query::Show(key) => self.require_key(key),
            Query::List { prefix, .. } => self.require_key(prefix),
            Query::Semaphore { key, tenant } => {
                self.require_key(key)?;
                self.bind_tenant(tenant)
            }
            Query::Stock(keys) => keys.iter().try_for_each(|key| self.require_key(key)),
            Query::Reservation(id) => self.bind_reservation_id(id).map(drop),
        }
    }

    /// The prefixes that cover what it may see under `prefix`: at least one, in order, none within
    /// another.
    pub(super) fn spans(&self, prefix: &str) -> Result<Vec<String>> {
        if self.may_see(prefix) {
            return Ok(vec![prefix.into()]);
        }
        let own = self.identity().prefixes.iter();
        let mut spans: Vec<_> =
            own.filter(|own| own.starts_with(prefix)).map(ToString::to_string).collect();
        spans.sort_unstable();
        spans.dedup_by(|later, earlier| later.starts_with(earlier.as_str()));
        if spans.is_empty() { Err(self.refuse_key(prefix)) } else { Ok(spans) }
    }

    /// Up to `limit` of the keys under `prefix` that it may see. `list` gives a page of any prefix,
    /// up to a limit.
    pub async fn page<F: Future<Output = Result<Page>>>(
        &self,
        prefix: &str,
        limit: usize,
        list: impl Fn(String, usize) -> F,
    ) -> Result<Page> {
        let limit = limit.clamp(1, PAGE_KEYS_MAX);
        let mut page = Page::default();
        for span in self.spans(prefix)? {
            // Once the page is full, one more key is looked for, to say whether more follow.
            let Page { keys, more } = list(span, (limit - page.keys.len()).max(1)).await?;
            page.keys.extend(keys);
            page.more = more || page.keys.len() > limit;
            if page.more {
                break;
            }
        }
        page.keys.truncate(limit);
        page.keys.iter_mut().for_each(|info| self.trim_key(info));
        Ok(page)
    }

    pub(super) fn trim_answer(&self, answer: &mut Answer) -> Result<()> {
        match answer {
            Answer::Live(_) | Answer::Levels(_) => {}
            Answer::Page(Page { keys, .. }) | Answer::Keys(keys) => {
                keys.iter_mut().for_each(|info| self.trim_key(info));
            }
            Answer::Semaphore(info) => {
                if let Some((own, limits)) =
                    self.identity().tenant.as_ref().zip(info.limits.as_mut())
                {
                    limits.quotas.retain(|tenant, _| tenant == own);
                }
            }
            Answer::Reservation(found) => {
                if !found.items.iter().all(|item| self.may_see(&item.key)) {
                    let id = &found.id;
                    return Err(self.refuse(format_args!("may not see all that {id:?} reserves")));
                }
            }
        }
        Ok(())
    }

    fn trim_key(&self, info: &mut KeyInfo) {
        let kind = info.kind;
        for claims in [&mut info.holders, &mut info.waiters] {
            claims.retain(|claim| self.may_see_claim(kind, claim));
        }
    }

    fn may_see_claim(&self, kind: Kind, claim: &ClaimInfo) -> bool {
        let own = &self.identity().tenant;
        kind != Kind::Semaphore || own.is_none() || claim.tenant == *own
    }

    pub(super) fn may_see_change(&self, change: &Change) -> bool {
        self.may_see(&change.key)
            && change.claim.as_ref().is_none_or(|claim| self.may_see_claim(change.kind, claim))
    }

    pub(super) fn trim_event(&self, event: &mut Event) {
        match event {
            Event::Reply(_, Ok(Reply::Waiting(blocker) | Reply::Blocked(blocker))) => {
                self.trim_blocker(blocker);
            }
            Event::Reply(_, Err(error)) | Event::Ended(_, error) => {
                *error = self.trim_error(error.clone());
            }
            _ => {}
        }
    }

    /// On a semaphore, the claim in the way may be any tenant's.
    fn trim_blocker(&self, blocker: &mut Blocker) {
        if self.identity().tenant.is_some() && blocker.obstacle != Obstacle::Conflict {
            blocker.rival = None;
        }
    }

    pub fn trim_error(&self, error: Error) -> Error {
        // A cycle may lead through any key.
        if error.kind() == ErrorKind::Deadlock && !self.identity().prefixes.is_empty() {
            return Error::new(ErrorKind::Deadlock, "waiting would deadlock");
        }
        let Some(whole) = error.blocker() else { return error };
        let mut blocker = whole.clone();
        self.trim_blocker(&mut blocker);
        let message = error.to_string().replace(&whole.to_string(), &blocker.to_string());
        Error::new(error.kind(), message).with_blocker(blocker)
    }
}
